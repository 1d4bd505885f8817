"""The commands of `nappai`. Each docstring is a command's help."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer
from langchain_core.messages import BaseMessage
from rich import filesize
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import langgraph_nappai
from langgraph_nappai.checkpoint.status import STATUSES, ThreadInfo
from langgraph_nappai.cli import inspection, serializers
from langgraph_nappai.cli.options import AsJson, Filters, ThreadId, parse_filters, with_storage
from langgraph_nappai.cli.output import as_text, counted, escape, pairs, print_json, print_table
from langgraph_nappai.cli.sources import open_sources
from langgraph_nappai.cli.storage import Storage
from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.core.steps import retrying, run
from langgraph_nappai.transfer.copier import CopyReport, copy_threads
from langgraph_nappai.transfer.transcripts import memory_of

_NAMED = 5  # how many threads a question or an error names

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
    """List, inspect, delete and copy LangGraph threads: in SQLite, PostgreSQL or Cassandra.

    Without --sqlite or --postgres, the CASSANDRA_* or ASTRA_DB_* variables name the cluster.
    """
    # So these options may come before the command's name as well as after it.
    context.default_map = {str(context.invoked_subcommand): asdict(storage) | {"as_json": as_json}}


@command
def threads(
    storage: Storage,
    status: Annotated[str | None, typer.Option(help=f"One of {', '.join(STATUSES)}.")] = None,
    filters: Filters = None,
    locked: Annotated[
        bool | None, typer.Option("--locked/--unlocked", help="Whether a run or a lock has it.")
    ] = None,
    expired: Annotated[
        bool, typer.Option("--include-expired", help="Also those with only a transcript left.")
    ] = False,
    limit: Annotated[int, typer.Option(min=0, help="How many at most; 0 for all.")] = 50,
    before: Annotated[
        str | None, typer.Option(metavar="CURSOR", help="Go on after this thread of a list.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List threads, the last written first."""
    wanted = parse_filters(filters)
    with storage.open(serializers.for_showing(), transcripts=expired) as (saver, _):
        found = saver.list_threads(
            status=status,
            filter=wanted,
            limit=limit or None,
            before=before,
            locked=locked,
            include_expired=expired,
        )
    if as_json:
        return print_json([_described(one) for one in found])
    print_table(
        ["Thread", "Status", "Updated (UTC)", "Metadata"],
        ([one.thread_id, _status(one), one.updated_at, pairs(one.metadata)] for one in found),
    )
    if limit and len(found) == limit:
        print(f"There may be more: add --before={found[-1].cursor}", file=sys.stderr)


@command
def show(
    storage: Storage,
    thread_id: ThreadId,
    steps: Annotated[int, typer.Option(min=0, help="How many of the latest steps.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show a thread's status, questions, errors, steps and stored size."""
    with storage.open(serializers.for_showing()) as (saver, _):
        thread = saver.get_thread(thread_id)
        if thread is None:
            raise NappaiError(f"there is no thread {thread_id!r}")
        details = run(retrying(lambda: inspection.details(saver, thread_id, steps)))
        keys = saver.list_keys(thread_id=thread_id)
    if as_json:
        return print_json(_described(thread) | details | {"named_states": keys})
    size = filesize.decimal(details["stored_bytes"])
    facts = [
        ("Thread", thread.thread_id),
        ("Status", _status(thread)),
        ("Updated (UTC)", thread.updated_at),
        *(("Metadata", pairs({key: value})) for key, value in thread.metadata.items()),
        *(("Question", _question(one)["value"]) for one in thread.interrupts),
        *(("Error", one) for one in thread.errors),
        *(("Named state", key) for key in keys),
        ("Stored", f"{size} in {counted(details['checkpoints'], 'checkpoint')}"),
    ]
    print_table(["", ""], facts)
    print()
    print_table(
        ["Step", "Source", "Written (UTC)", "Tasks"],
        (
            [one["step"], one["source"], one["written_at"], ", ".join(one["tasks"])]
            for one in details["steps"]
        ),
    )


@command
def transcript(
    storage: Storage,
    thread_id: ThreadId,
    limit: Annotated[int, typer.Option(min=0, help="Only the last so many; 0 for all.")] = 0,
    replaced: Annotated[
        bool, typer.Option("--include-replaced", help="Also what an edit has replaced.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print a thread's messages, oldest first."""
    if not storage.has_transcripts():
        raise StorageError("there are no transcripts here; see --chat-table and --chat-sqlite")
    with storage.memory(skip_unreadable=True, serde=serializers.for_showing()) as memory:
        history = memory(thread_id)
        if history.last_added() is None:
            raise NappaiError(f"there is no transcript {thread_id!r}")
        found = history.messages[-limit:] if replaced else history.page(limit or sys.maxsize)
    if as_json:
        return print_json([message.model_dump() for message in found])
    print_table(["From", "Message"], ([one.type, _said(one)] for one in found))


@command
def delete(
    storage: Storage,
    thread_ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="Thread ids.")
    ] = None,
    filters: Filters = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    is_gone: Annotated[
        bool, typer.Option("--transcript-is-gone", help="Their chat memory no longer exists.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Erase threads, with their named states and transcripts."""
    wanted, given = parse_filters(filters), list(dict.fromkeys(thread_ids or ()))
    if bool(wanted) == bool(given):
        raise ValueError("give either thread ids or --filter")
    with storage.open(serializers.for_copying(), read_only=False, transcripts=True) as opened:
        saver, memory = opened
        deleted = run(inspection.matching(saver, wanted)) if wanted else []
        for name in given:
            if run(inspection.has_rows(saver, name)) or (memory and memory(name).last_added()):
                deleted.append(name)
        if deleted and not yes:
            question = f"Erase {counted(len(deleted), 'thread')} ({_some(deleted)}) in {storage}?"
            typer.confirm(escape(question), abort=True, err=True)
        # Only those that were confirmed, even if more match by now.
        saver.delete_threads(deleted, transcript_is_gone=is_gone)
    if as_json:
        print_json({"deleted": deleted, "transcripts": memory is not None})
    else:
        print(f"Erased {counted(len(deleted), 'thread')}.")
    if unknown := sorted({*given} - {*deleted}):
        raise NappaiError(f"there is no thread {_some(unknown)}")


@command
def copy(
    storage: Storage,
    thread_ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="Thread ids.")
    ] = None,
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
    """Copy all threads, or those named. Without --from or --to, that side is the usual storage."""
    if source is None and target is None:
        raise ValueError("give --from, --to or both")
    into, serde = storage.at(target), serializers.for_copying(serializers.TARGET_KEY)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        open_sources(storage, source, serializers.for_copying(), into) as sources,
        into.create(serde, False, any(memory_of(one.saver) for one in sources)) as (saver, _),
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        run(saver.threads.backend.has_tables())  # or else each thread would fail to connect
        if memory := memory_of(saver):
            run(memory.backend.has_tables())
        task, report = bar.add_task("Copying", total=None), CopyReport()
        for origin, only in sources:
            wanted = thread_ids or only
            if thread_ids and only is not None:
                wanted = [name for name in thread_ids if name in only]
            part = copy_threads(
                origin,
                saver,
                wanted,
                lambda _, done, total: bar.update(task, completed=done, total=total),
            )
            for name in (*part.copied, *part.skipped):  # the first source did not have it
                report.failed.pop(name, None)
            report.copied.extend(part.copied)
            report.skipped.extend(part.skipped)
            report.failed.update(part.failed)
    if as_json:
        print_json({"copied": report.copied, "skipped": report.skipped, "failed": report.failed})
    else:
        print(f"Copied {counted(len(report.copied), 'thread')}, skipped {len(report.skipped):,}.")
        if report.failed:
            print_table(["Failed", "Reason"], report.failed.items())
    if report.failed:
        raise NappaiError(f"{counted(len(report.failed), 'thread')} could not be copied")


@command
def reindex(storage: Storage, as_json: AsJson = False) -> None:
    """Index the threads that were stored before a key was added to indexed_metadata."""
    with storage.open(serializers.for_copying(), read_only=False) as (saver, _):
        count = saver.reindex()
    if as_json:
        return print_json({"indexed": count})
    print(f"Indexed {counted(count, 'thread')}.")


@command
def schema(storage: Storage, as_json: AsJson = False) -> None:
    """Print the statements that create the tables on a server. This does not connect."""
    statements = storage.statements()
    if as_json:
        return print_json(statements.split("\n\n"))
    print(statements)


@command
def check(storage: Storage, as_json: AsJson = False) -> None:
    """Check that the storage answers and has its tables."""
    result: dict[str, Any] = {"ok": False, "latency": None, "transcripts": None, "error": None}
    try:
        with storage.open(serializers.for_showing(), transcripts=True) as (saver, memory):
            saver.health()  # this connects, which is no part of the latency
            health = saver.health()
        result["transcripts"] = memory is not None
        result |= {"ok": health.ok, "latency": health.latency, "error": health.error}
    except StorageError as error:
        result["error"] = str(error)
    if as_json:
        print_json(result)
    if not result["ok"]:
        raise NappaiError(result["error"])
    if not as_json:
        chat = "with" if result["transcripts"] else "without"
        print(escape(f"OK: {storage}, {chat} chat tables, {result['latency'] * 1000:.1f} ms"))


def _described(thread: ThreadInfo) -> dict[str, Any]:
    names = ("thread_id", "status", "locked", "expired", "updated_at", "metadata", "errors")
    interrupts = [_question(one) for one in thread.interrupts]
    fields = {name: getattr(thread, name) for name in names}
    return fields | {"interrupts": interrupts, "cursor": thread.cursor}


def _question(interrupt: Any) -> dict[str, Any]:
    return {"id": getattr(interrupt, "id", None), "value": getattr(interrupt, "value", interrupt)}


def _status(thread: ThreadInfo) -> str:
    return thread.status + ", locked" * thread.locked + ", expired" * thread.expired


def _said(message: BaseMessage) -> str:
    """Its text, with the type in place of any other content, and then its tool calls."""
    blocks = [message.content] if isinstance(message.content, str) else message.content
    lines = [
        one if isinstance(one, str) else as_text(one.get("text", f"<{one.get('type')}>"))
        for one in blocks
    ]
    calls = [f"{one['name']}({pairs(one['args'])})" for one in getattr(message, "tool_calls", ())]
    return "\n".join(filter(None, [*lines, *calls]))


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_NAMED])) + ", ..." * (len(names) > _NAMED)
