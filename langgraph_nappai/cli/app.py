"""The application to which each command adds itself. A docstring is a command's help."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

import typer

import langgraph_nappai
from langgraph_nappai.cli.options import (
    AsJson,
    with_storage,
)
from langgraph_nappai.cli.storage import Storage

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def command(function: Callable[..., None]) -> Callable[..., None]:
    return app.command()(with_storage(function))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(langgraph_nappai.__version__)
        raise typer.Exit


@app.callback()
@with_storage
def nappai(
    storage: Storage,
    context: typer.Context,
    as_json: AsJson = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """See, answer, export, erase and copy LangGraph threads: in SQLite, PostgreSQL or Cassandra.

    Without --sqlite or --postgres, the CASSANDRA_* or ASTRA_DB_* variables name the cluster.
    """
    # So these options may come before the command's name as well as after it.
    context.default_map = {str(context.invoked_subcommand): asdict(storage) | {"as_json": as_json}}
