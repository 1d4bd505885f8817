"""What the commands need to know of a thread beyond the public API. No state is opened."""

from __future__ import annotations

from typing import Any

from langgraph_nappai.checkpoint import inbox
from langgraph_nappai.checkpoint.log.backend import LAST
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import date_of, ticks_at
from langgraph_nappai.core.steps import Steps, ready
from langgraph_nappai.format.layout import CHECKPOINTS, CHUNKS
from langgraph_nappai.format.records import ROOT, tips_of

_ROWS_PER_READ = 64  # a chunk may take 256 KiB


def details(saver: Checkpointer, thread_id: str, most_steps: int) -> Steps[dict[str, Any]]:
    log, _ = yield from saver._threads.read(thread_id, use=False)
    thread = yield from log.survey()
    entries = [entry for some in thread.values() for entry in some]
    chains = {tip.chain for entry in entries for tip in tips_of(entry.values())}
    size = 0
    for section in (*(CHECKPOINTS + ns for ns in thread), *(CHUNKS + chain for chain in chains)):
        size += yield from _size(log, section)
    latest = [(entry, entry.visible) for entry in thread[ROOT] if entry.visible][:most_steps]
    codec = log.codec(saver.serde)
    yield from log.load_chunks([record.metadata for _, record in latest], codec.cipher)
    steps = [
        {
            "step": metadata.get("step"),
            "source": metadata.get("source"),
            "written_at": date_of(ticks_at(record.stamp)),
            "tasks": _tasks(entry),
            "checkpoint_id": entry.id,
        }
        for entry, record in reversed(latest)
        for metadata in [codec.unpack(record.metadata)]
    ]
    checkpoints = sum(1 for entry in entries if entry.visible)
    return {"checkpoints": checkpoints, "stored_bytes": size, "steps": steps}


def matching(saver: Checkpointer, metadata: dict[str, Any]) -> Steps[list[str]]:
    """The threads that `delete_threads` would erase."""
    query = inbox.ThreadQuery(metadata=metadata, include_expired=lambda _: ready(True))
    found = yield from inbox.Search(saver.serde, saver._threads, query).run()
    return [thread.thread_id for thread in found]


def has_rows(saver: Checkpointer, thread_id: str) -> Steps[bool]:
    """Whether there is anything to delete. This needs no key, as it opens no value."""
    log, _ = yield from saver._threads.read(thread_id, use=False)
    if log.header.format or log.header.listing or log.expired:
        return True
    return bool((yield from saver._list_keys(thread_id=thread_id)))


def _size(log: ThreadLog, section: str) -> Steps[int]:
    size, cursor = 0, None
    while True:
        rows, cursor = yield from log.backend.read(
            log.owner, section, LAST, "", _ROWS_PER_READ, cursor
        )
        size += sum(len(row.body or b"") for row in rows)
        if cursor is None:
            return size


def _tasks(entry: Entry) -> list[str]:
    """The nodes that have written from this checkpoint. The path of a `Send` names no node."""
    paths = {writes.task_id: writes.task_path for writes in entry.writes if writes.task_path}
    prefix = private.NODE_PATH_PREFIX
    return [p.removeprefix(prefix) if p.startswith(prefix) else "(task)" for p in paths.values()]
