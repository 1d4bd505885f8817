"""Copying a named state. Of two saves of a key, the later one stands."""

from __future__ import annotations

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.steps import Steps, retrying


def copy_state(
    source: Checkpointer, target: Checkpointer, thread_id: str | None, key: str
) -> Steps[bool]:
    """Say whether the target was changed."""
    old, new = source.threads.backend, target.threads.backend
    state = yield from retrying(lambda: old.read_state(thread_id, key))
    own = yield from retrying(lambda: new.read_state(thread_id, key))
    if state is None:
        return False
    saved = state.saved_at(source.serde), state.saves
    if own and (own.saved_at(target.serde), own.saves) >= saved:
        return False
    converted = state.converted(source.serde, new.state_form, target.serde)
    yield from new.write_state(thread_id, key, lambda _: converted)
    return True
