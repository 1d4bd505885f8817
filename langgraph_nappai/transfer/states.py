"""Copying named states. Of two saves of a key, the later one stands."""

from __future__ import annotations

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.steps import Steps, retrying
from langgraph_nappai.states.encoding import SavedState


def read(saver: Checkpointer, thread_id: str | None, key: str) -> Steps[SavedState | None]:
    return retrying(lambda: saver.threads.backend.read_state(thread_id, key))


def last_saved(saver: Checkpointer, thread_id: str, keys: list[str]) -> Steps[int]:
    latest = 0
    for key in keys:
        if state := (yield from read(saver, thread_id, key)):
            latest = max(latest, state.origin(saver.serde).stamp)
    return latest


def copy_state(
    source: Checkpointer, target: Checkpointer, thread_id: str | None, key: str
) -> Steps[bool]:
    """Say whether the target was changed."""
    state = yield from read(source, thread_id, key)
    own = yield from read(target, thread_id, key)
    if state is None:
        return False
    saved = state.origin(source.serde).stamp, state.saves
    if own and (own.origin(target.serde).stamp, own.saves) >= saved:
        return False
    backend = target.threads.backend
    copy = state.copied(source.serde, backend.state_form, target.serde)
    yield from backend.write_state(thread_id, key, lambda _: copy)
    return True


def drop_cleared(target: Checkpointer, thread_id: str, kept: list[str], at: int) -> Steps[bool]:
    """Remove the copies of keys that the source has since lost, as it had only `kept` `at` then."""
    backend, changed = target.threads.backend, False
    for key in sorted({*(yield from backend.state_keys(thread_id))} - {*kept}):
        own = yield from read(target, thread_id, key)
        if own and (origin := own.origin(target.serde)).is_copy and origin.stamp < at:
            yield from backend.write_state(thread_id, key, lambda _: None)
            changed = True
    return changed
