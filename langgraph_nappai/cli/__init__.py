"""The `nappai` command."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if not (find_spec("typer") and find_spec("rich")):
        print('nappai: install the extra: pip install "langgraph-nappai[cli]"', file=sys.stderr)
        return 1
    from langgraph_nappai.cli import app, copying, operating, reading, running, users  # noqa: F401

    return running.run(app.app, list(sys.argv[1:] if arguments is None else arguments))
