"""Printing stored data, in which no markup or control character may take effect."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any

from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from langgraph_nappai.checkpoint.metadata import SECRET_NAMES, MetadataRules
from langgraph_nappai.operating.showing import Shower

# Control characters, line separators, what reorders text on the screen, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
SHOW = Shower(MetadataRules(SECRET_NAMES, set()).is_secret)


def escape(text: str) -> str:
    """Newlines stay: they cannot move text out of its cell of a table."""
    safe = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def as_text(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    return value if isinstance(value, str) else json.dumps(_plain(value), ensure_ascii=False)


def pairs(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in values.items())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_json(value: object) -> None:
    print(json.dumps(_plain(value), indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Blank headers make a list of labels and values."""
    cells = ([escape(as_text(cell)) for cell in row] for row in rows)
    if not sys.stdout.isatty():
        return _print_lines([list(headers), *cells] if any(headers) else list(cells))
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=None, pad_edge=False, show_header=any(headers))
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def _print_lines(rows: list[list[str]]) -> None:
    """In a pipe no line is broken up, and the last column is not padded."""
    widths = [max(map(len, column)) for column in zip(*(row[:-1] for row in rows), strict=True)]
    for row in rows:
        for *first, last in zip_longest(*(cell.split("\n") for cell in row), fillvalue=""):
            print("  ".join([*map(str.ljust, first, widths), last]).rstrip())


def _plain(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=repr)
