"""Copying the named states of one scope. Of two saves of a key, the later one stands."""

from __future__ import annotations

from typing import Any

import ormsgpack

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.steps import Steps, retrying
from langgraph_nappai.format import exact
from langgraph_nappai.format.codec import split_serde
from langgraph_nappai.states import encoding
from langgraph_nappai.states.scope import Scope
from langgraph_nappai.transfer.snapshot import reads_same_bytes


def copy_state(
    source: Checkpointer, old: Scope, target: Checkpointer, new: Scope, key: str
) -> Steps[bool]:
    """Say whether the target was changed."""
    saves, stored = yield from retrying(lambda: old.read(key))
    own_saves, own = yield from retrying(lambda: new.read(key))
    if not saves:
        return False
    if own_saves and (_saved_at(target, own), own_saves) >= (_saved_at(source, stored), saves):
        return False
    yield from new.restore(key, saves, _converted(source, target, stored))
    return True


def _is_bytes(saver: Checkpointer) -> bool:
    return saver._threads.backend.is_shared


def _saved_at(saver: Checkpointer, stored: Any) -> str:
    """Only the metadata is opened, so the state's classes are not needed."""
    metadata = stored[1]
    if _is_bytes(saver):
        _, tree = ormsgpack.unpackb(exact.load(saver.serde, *stored))
        metadata = exact.put_together(tree, split_serde(saver.serde)[0])
    return str(metadata["last_updated"])


def _converted(source: Checkpointer, target: Checkpointer, stored: Any) -> Any:
    if _is_bytes(source) and _is_bytes(target) and reads_same_bytes(source.serde, target.serde):
        return target.serde.dumps_typed(exact.load(source.serde, *stored))
    objects = encoding.from_bytes(source.serde, *stored) if _is_bytes(source) else stored
    # What a checkpointer keeps in RAM is never changed, so two can share it.
    return encoding.to_bytes(target.serde, *objects) if _is_bytes(target) else objects
