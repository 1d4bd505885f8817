"""Arguments that several commands share."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from langgraph_nappai.cli.storage import Storage

Command = Callable[..., None]
ThreadId = Annotated[str, typer.Argument(metavar="ID", help="A thread id.")]
ThreadIds = Annotated[list[str] | None, typer.Argument(metavar="ID", help="Thread ids.")]
GraphName = Annotated[
    str | None, typer.Option("--graph", metavar="MODULE:NAME", help="The application's graph.")
]
Namespaces = Annotated[
    list[str] | None,
    typer.Option(
        "--namespace",
        metavar="LABELS",
        help="Also the store's items in and below this namespace, such as memories.ana.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Filters = Annotated[
    list[str] | None,
    typer.Option(
        "--filter",
        metavar="KEY=VALUE",
        help="Only threads with this metadata. Repeat it for more keys. KEY:=VALUE takes JSON.",
    ),
]

_STORAGE = inspect.signature(Storage, eval_str=True).parameters


def with_storage(command: Command) -> Command:
    """Replace a function's first parameter, a `Storage`, with an option for each of its fields."""

    @functools.wraps(command)
    def call(**given: Any) -> None:
        command(Storage(**{name: given.pop(name) for name in _STORAGE}), **given)

    _, *own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [*own, *_STORAGE.values()]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {one.name: one.annotation for one in parameters}
    return call


def parse_filters(filters: list[str] | None) -> dict[str, Any]:
    wanted: dict[str, Any] = {}
    for text in filters or ():
        name, equals, given = (part.strip() for part in text.partition("="))
        key = name.removesuffix(":").strip()
        if not (key and equals):
            raise ValueError(f"--filter takes KEY=VALUE, not {text!r}")
        try:
            value = json.loads(given) if name.endswith(":") else given
        except ValueError:
            raise ValueError(f"--filter {key}:= takes JSON, not {given!r}") from None
        if wanted.setdefault(key, value) != value:
            raise ValueError(f"--filter has two values for {key}, and a thread must match all")
    return wanted
