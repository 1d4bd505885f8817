"""What the commands need to know of a thread beyond the public API. No state is opened."""

from __future__ import annotations

from typing import Any

from langgraph_nappai.checkpoint import inbox
from langgraph_nappai.checkpoint.status import ThreadInfo
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.errors import UnreadableError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.records import Header, entries_of


def size_of(saver: Checkpointer, thread_id: str) -> Steps[dict[str, int]]:
    thread = yield from saver.threads.backend.read(thread_id, use=False)
    survey = yield from thread.survey()
    checkpoints = sum(1 for entry in entries_of(survey) if entry.visible)
    return {"checkpoints": checkpoints, "stored_bytes": (yield from thread.stored_bytes(survey))}


def matching(saver: Checkpointer, metadata: dict[str, Any]) -> Steps[list[str]]:
    """The threads that `delete_threads` would erase."""
    names, unreadable = yield from inbox.to_erase(saver.serde, saver.threads.turns, metadata)
    if unreadable and not names:
        raise UnreadableError(
            "no thread matches, and {!r} cannot be read: {}".format(*min(unreadable.items()))
        )
    return names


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


def described(thread: ThreadInfo) -> dict[str, Any]:
    names = ("thread_id", "status", "locked", "expired", "updated_at", "metadata", "errors")
    interrupts = [{"id": one.id, "value": one.value} for one in thread.interrupts]
    fields = {name: getattr(thread, name) for name in names}
    return fields | {"interrupts": interrupts, "cursor": thread.cursor}
