"""The command that moves, backs up and restores."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from langgraph_nappai.cli import serializers, stores
from langgraph_nappai.cli.app import command
from langgraph_nappai.cli.options import (
    AsJson,
    ThreadIds,
)
from langgraph_nappai.cli.output import counted, print_json, print_table
from langgraph_nappai.cli.sources import Source, open_sources
from langgraph_nappai.cli.storage import NoTablesError, Storage
from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.core.steps import run
from langgraph_nappai.transfer.copier import CopyReport, copy_threads
from langgraph_nappai.transfer.stores import copy_items
from langgraph_nappai.transfer.transcripts import memory_of


@command
def copy(
    storage: Storage,
    thread_ids: ThreadIds = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="PLACE",
            help="A file or a postgresql:// URL, ours or LangGraph's, or cassandra:KEYSPACE.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--to", metavar="PLACE", help="A file, a URL or cassandra:KEYSPACE."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy all threads and the store, or only the threads named.

    Without --from or --to, that side is the usual storage.
    """
    if source is None and target is None:
        raise ValueError("give --from, --to or both")
    origin, into = storage.at(source), storage.at(target)
    report, items = CopyReport(), None
    try:
        report = _copy_threads(origin, into, thread_ids)
    except NoTablesError:
        if thread_ids or not stores.has_store(origin, serializers.for_copying()):
            raise
    if not thread_ids:
        items = _copy_store(origin, into)
    if as_json:
        more = {"diverged": report.diverged or None, "items": items}
        done = {"copied": report.copied, "skipped": report.skipped, "failed": report.failed}
        print_json(done | {name: one for name, one in more.items() if one is not None})
    else:
        print(f"Copied {counted(len(report.copied), 'thread')}, skipped {len(report.skipped):,}.")
        if items is not None:
            print(f"Copied {counted(items, 'item')} of the store.")
        if report.failed:
            print_table(["Failed", "Reason"], report.failed.items())
    if report.failed:
        raise NappaiError(f"{counted(len(report.failed), 'thread')} could not be copied")


def _copy_threads(origin: Storage, into: Storage, thread_ids: ThreadIds) -> CopyReport:
    serde = serializers.for_copying(serializers.TARGET_KEY)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        open_sources(origin, serializers.for_copying(), into) as sources,
        into.create(serde, False, _has_chats(sources, into)) as (saver, _),
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        run(saver.threads.backend.has_tables())  # or else each thread would fail to connect
        if memory := memory_of(saver):
            run(memory.backend.has_tables())
        task, report = bar.add_task("Copying", total=None), CopyReport()
        for source, only in sources:
            wanted = thread_ids or only
            if thread_ids and only is not None:
                wanted = [name for name in thread_ids if name in only]
            part = copy_threads(
                source,
                saver,
                wanted,
                lambda _, done, total: bar.update(task, completed=done, total=total),
            )
            for name in (*part.copied, *part.skipped):  # the first source did not have it
                report.failed.pop(name, None)
            report.copied.extend(part.copied)
            report.skipped.extend(part.skipped)
            report.diverged.extend(part.diverged)
            report.failed.update(part.failed)
    return report


def _has_chats(sources: list[Source], into: Storage) -> bool:
    """A target that has transcripts gets them for a stock saver's threads too."""
    if any(memory_of(one.saver) for one in sources):
        return True
    with suppress(StorageError):
        return into.has_transcripts()
    return False


def _copy_store(origin: Storage, into: Storage) -> int | None:
    old, new = serializers.for_copying(), serializers.for_copying(serializers.TARGET_KEY)
    if origin == into or not stores.has_store(origin, old):
        return None
    if any(one.postgres and not one.store_sqlite for one in (origin, into)):
        print("The store is not copied to or from PostgreSQL: use pg_dump.", file=sys.stderr)
        return None
    with (
        stores.open_store(origin, old, True) as source,
        stores.open_store(into, new, False) as target,
    ):
        return copy_items(source, target)
