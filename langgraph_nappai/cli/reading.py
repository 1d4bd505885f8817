"""The commands that list and show threads."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import fields
from typing import Annotated, Any

import typer
from langchain_core.messages import BaseMessage
from rich import filesize

from langgraph_nappai.checkpoint.status import STATUSES, ThreadInfo
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.cli import inspection, serializers
from langgraph_nappai.cli.app import command
from langgraph_nappai.cli.inspection import described
from langgraph_nappai.cli.options import (
    AsJson,
    Filters,
    ThreadId,
    parse_filters,
)
from langgraph_nappai.cli.output import SHOW, as_text, counted, pairs, print_json, print_table
from langgraph_nappai.cli.storage import Storage
from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.core.steps import retrying, run
from langgraph_nappai.operating.showing import duration
from langgraph_nappai.operating.steps import Step, Task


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
    older_than: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Only those not written for so long.")
    ] = None,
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
            older_than=older_than,
            include_expired=expired,
        )
    if as_json:
        return print_json(SHOW.whole([described(one) for one in found]))
    print_table(
        ["Thread", "Status", "Updated (UTC)", "Metadata"],
        (
            [one.thread_id, _status(one), one.updated_at, pairs(SHOW.whole(one.metadata))]
            for one in found
        ),
    )
    if limit and len(found) == limit:
        print(f"There may be more: add --before={found[-1].cursor}", file=sys.stderr)


@command
def show(
    storage: Storage,
    thread_id: ThreadId,
    steps: Annotated[int, typer.Option(min=0, help="How many of the latest steps.")] = 20,
    state: Annotated[bool, typer.Option("--state", help="Also its whole latest state.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a thread's status, questions, errors, stored size, and what each step did."""
    with storage.open(serializers.for_showing()) as (saver, _):
        thread = saver.get_thread(thread_id)
        if thread is None:
            raise NappaiError(f"there is no thread {thread_id!r}")
        details = run(retrying(lambda: inspection.size_of(saver, thread_id)))
        keys = saver.list_keys(thread_id=thread_id)
        listed = _steps(saver, thread_id, saver.list_steps(thread_id, limit=steps))
        more: dict[str, Any] = {"steps": listed, "named_states": keys}
        if state:
            more["state"] = saver.get_values(thread_id)
    if as_json:
        return print_json(SHOW.whole(described(thread) | details | more))
    size = filesize.decimal(details["stored_bytes"])
    facts = [
        ("Thread", thread.thread_id),
        ("Status", _status(thread)),
        ("Updated (UTC)", thread.updated_at),
        *(("Metadata", pairs(SHOW.whole({key: one}))) for key, one in thread.metadata.items()),
        *(("Question", SHOW.line(one.value, size=2000)) for one in thread.interrupts),
        *(("Error", SHOW.preview(str(one)).text) for one in thread.errors),
        *(("Named state", key) for key in keys),
        ("Stored", f"{size} in {counted(details['checkpoints'], 'checkpoint')}"),
    ]
    print_table(["", ""], facts)
    print()
    rows = (row for step in listed for row in _rows(step))
    print_table(["Step", "Ended (UTC)", "Node", "Took", "Tokens", "What happened"], rows)
    if state:
        print()
        print_json(SHOW.whole(more["state"]))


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
        return print_json(SHOW.whole([message.model_dump() for message in found]))
    print_table(["From", "Message"], ([one.type, _said(one)] for one in found))


def _called(saver: Checkpointer, thread_id: str, step: Step, task: Task) -> list[Step]:
    """The steps that its subgraphs took, newest first."""
    return [
        inner
        for ns in task.subgraphs
        for inner in saver.list_steps(thread_id, checkpoint_ns=ns, limit=20, **step.span)
    ]


def _steps(saver: Checkpointer, thread_id: str, steps: list[Step]) -> list[dict[str, Any]]:
    return [
        {
            "step": step.number,
            "source": step.source,
            "written_at": step.at,
            "checkpoint_id": step.id,
            "is_fork": step.is_fork,
            "abandoned_by": step.abandoned_by,
            "tasks": [
                {one.name: getattr(task, one.name) for one in fields(task)}
                | {"steps": _steps(saver, thread_id, _called(saver, thread_id, step, task))}
                for task in step.tasks
            ],
        }
        for step in reversed(steps)
    ]


def _rows(step: dict[str, Any], indent: str = "") -> Iterator[list[Any]]:
    start = [f"{indent}{step['step']}{' (fork)' if step['is_fork'] else ''}", step["written_at"]]
    if not step["tasks"] or step["source"] == "abandon":
        by = f"by {step['abandoned_by']}" if step["abandoned_by"] else ""
        yield [*start, f"{indent}({step['source']})", "", "", by]
    for task in step["tasks"]:
        happened = [
            {
                "interrupted": "waits for an answer",
                "pending": "due",
                "dropped": "never answered",
            }.get(task["status"]),
            task["error"] and SHOW.line(task["error"], size=300),
            *(f"answered by {name}" for name in task["answered_by"]),
            *(f"{key}: {SHOW.line(one, key)}" for key, one in task["writes"].items()),
        ]
        node = task["node"] + (f" ({task['tool']})" if task["tool"] else "")
        took = "" if task["seconds"] is None else duration(task["seconds"])
        yield [*start, indent + node, took, task["tokens"] or "", "\n".join(filter(None, happened))]
        for inner in task["steps"]:
            yield from _rows(inner, indent + "  ")


def _status(thread: ThreadInfo) -> str:
    return thread.status + ", locked" * thread.locked + ", expired" * thread.expired


def _said(message: BaseMessage) -> str:
    """Its text, with the type in place of any other content, and then its tool calls."""
    blocks = [message.content] if isinstance(message.content, str) else message.content
    lines = [
        one if isinstance(one, str) else as_text(one.get("text", f"<{one.get('type')}>"))
        for one in blocks
    ]
    calls = [
        f"{one['name']}({pairs(SHOW.whole(one['args']))})"
        for one in getattr(message, "tool_calls", ())
    ]
    return "\n".join(filter(None, [*SHOW.whole(lines), *calls]))
