"""What the commands need to know of a thread beyond the public API. No state is opened."""

from __future__ import annotations

from typing import Any

from langgraph_nappai.checkpoint import inbox
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import date_of, ticks_at
from langgraph_nappai.core.errors import UnreadableError
from langgraph_nappai.core.steps import Steps, ready
from langgraph_nappai.format.records import ROOT, Entry, Header, entries_of


def details(saver: Checkpointer, thread_id: str, most_steps: int) -> Steps[dict[str, Any]]:
    thread = yield from saver.threads.backend.read(thread_id, use=False)
    survey = yield from thread.survey()
    size = yield from thread.stored_bytes(survey)
    latest = [(entry, entry.visible) for entry in survey[ROOT] if entry.visible][:most_steps]
    codec = thread.codec(saver.serde)
    yield from thread.load([record.metadata for _, record in latest], codec.cipher)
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
    checkpoints = sum(1 for entry in entries_of(survey) if entry.visible)
    return {"checkpoints": checkpoints, "stored_bytes": size, "steps": steps}


def matching(saver: Checkpointer, metadata: dict[str, Any]) -> Steps[list[str]]:
    """The threads that `delete_threads` would erase."""
    query = inbox.ThreadQuery(metadata=metadata, include_expired=lambda _: ready(True))
    found = yield from inbox.Search(saver.serde, saver.threads.turns, query).run()
    return [thread.thread_id for thread in found]


def has_rows(saver: Checkpointer, thread_id: str) -> Steps[bool]:
    """Whether there is anything to delete. This needs no key, as it opens no value."""
    backend = saver.threads.backend
    try:
        thread = yield from backend.read(thread_id, use=False)
        yield from backend.check_is_whole(thread)
    except UnreadableError:
        return True
    if thread.latest or thread.labels or thread.header != Header():
        return True
    return bool((yield from backend.state_keys(thread_id)))


def _tasks(entry: Entry) -> list[str]:
    """The nodes that have written from this checkpoint. The path of a `Send` names no node."""
    paths = {writes.task_id: writes.task_path for writes in entry.writes if writes.task_path}
    prefix = private.NODE_PATH_PREFIX
    return [p.removeprefix(prefix) if p.startswith(prefix) else "(task)" for p in paths.values()]
