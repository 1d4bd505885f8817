"""Running a command so that whatever goes wrong is one line, without secrets."""

from __future__ import annotations

import logging
import sys

import typer

from langgraph_nappai.cli.output import escape
from langgraph_nappai.cli.serializers import KEY
from langgraph_nappai.core.errors import NappaiError
from langgraph_nappai.core.secrets import without_passwords


class _Warnings(logging.Handler):
    """Keeps our own warnings. Those of other packages, such as the driver's, are dropped."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.addFilter(logging.Filter("langgraph_nappai"))
        self.first, self.count = "", 0

    def emit(self, record: logging.LogRecord) -> None:
        self.first, self.count = self.first or record.getMessage(), self.count + 1


def run(app: typer.Typer, arguments: list[str]) -> int:
    warnings = _Warnings()
    logging.root.addHandler(warnings)
    try:
        status: int = app(arguments or ["--help"], prog_name="nappai", standalone_mode=False) or 0
    except Exception as error:
        _report(_describe(error), arguments)
        return getattr(error, "exit_code", 1)
    finally:
        logging.root.removeHandler(warnings)
    if warnings.count:  # a script must not take a list that skipped a thread for a complete one
        more = f" (and {warnings.count - 1:,} more warnings)" if warnings.count > 1 else ""
        _report(warnings.first + more, arguments)
    return status or int(warnings.count > 0)


def _describe(error: Exception) -> str:
    if isinstance(error, typer.Abort):
        return "not confirmed, so nothing was changed; in a script, pass --yes"
    if hasattr(error, "format_message"):  # Typer does not export the class of its usage errors
        return str(error.format_message())
    if isinstance(error, NappaiError | ValueError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _report(message: str, arguments: list[str]) -> None:
    message = message.replace("pass its EncryptedSerializer as serde", f"set {KEY}")
    message = message.replace("Pass that as history=", "Give --chat-table or --chat-sqlite")
    message = message.replace("transcript_is_gone=True", "--transcript-is-gone")
    line = " ".join(without_passwords(message, arguments).split())
    print(f"nappai: {escape(line)}", file=sys.stderr)
