"""Finding the messages in a checkpoint, and putting other messages in their place."""

from __future__ import annotations

from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, empty_checkpoint

from langgraph_nappai.checkpoint import transcripts
from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.ids import next_version
from langgraph_nappai.checkpoint.metadata import DELTA_COUNTERS
from langgraph_nappai.checkpoint.records import ROOT, Record
from langgraph_nappai.checkpoint.status import is_trigger
from langgraph_nappai.checkpoint.storage import ThreadLog
from langgraph_nappai.checkpoint.writing import Put
from langgraph_nappai.history.items import CLOSURE_PREFIX
from langgraph_nappai.steps import Steps

_CHECKPOINT_FORMAT = 4
_ROLES = ("user", "human", "assistant", "ai", "system")


def check(key: str, put: Put) -> None:
    """Refuse a graph whose messages cannot be mirrored, rather than store nothing."""
    values = put.checkpoint["channel_values"]
    value = values.get(key)
    if isinstance(value, (list, *transcripts.TYPES)):
        return
    if key in put.metadata.get(DELTA_COUNTERS, ()) or type(value).__name__ == "_DeltaSnapshot":
        problem = (
            "it is a DeltaChannel, whose value a checkpointer never sees. Use add_messages: "
            "this checkpointer stores only what is new in it anyway"
        )
    elif value is not None:
        problem = f"it holds a {type(value).__name__}, not a list of messages"
    elif others := [name for name, other in values.items() if _holds_messages(other)]:
        problem = f"the state has no such key. Did you mean messages_key={others[0]!r}?"
    elif key in put.checkpoint["channel_versions"] and key not in values:
        problem = "the state has no such key"
    else:
        return
    raise ValueError(f"history= cannot mirror {key!r}: {problem}")


def _holds_messages(value: Any) -> bool:
    if isinstance(value, transcripts.TYPES):
        return True
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict):
        return "content" in first and ("role" in first or "type" in first)
    if isinstance(first, tuple) and len(first) == 2:
        return isinstance(first[0], str) and first[0] in _ROLES
    return isinstance(first, BaseMessage)


def added(given: Any, only_grew: bool, length: int) -> list[Any] | None:
    """What a put appends to a list of `length` messages, or None if it does more than that."""
    if isinstance(given, list):
        return given[length:] if only_grew else None
    if getattr(given, "base", None) == length and given.parent_transcript_id is None:
        return [entry.value for entry in given.entries]
    return None


def stored(codec: Codec, log: ThreadLog, record: Record | None, key: str) -> Steps[list[Any]]:
    value = record.value(key) if record else None
    if value is None:
        return []
    yield from log.fill([value])
    if transcripts.pointer(value):
        return [entry.value for entry in transcripts.entries_of(codec, value)]
    messages = codec.unpack(value)
    return messages if isinstance(messages, list) else []


def is_between_steps(head: CheckpointTuple | None, messages: list[Any]) -> bool:
    """Whether an `update_state` left nodes due that other messages would not upset."""
    if head is None or head.pending_writes or head.metadata.get("source") != "update":
        return False
    return not any(str(getattr(one, "id", "")).startswith(CLOSURE_PREFIX) for one in messages)


def seed(key: str, messages: list[Any], head: CheckpointTuple | None, finished: bool) -> Put:
    """A checkpoint with these messages, and the rest of the state as `head` has it."""
    checkpoint: Checkpoint = empty_checkpoint()
    checkpoint["v"] = _CHECKPOINT_FORMAT
    checkpoint.pop("pending_sends", None)  # type: ignore[typeddict-item]
    metadata: dict[str, Any] = {"source": "update", "step": 0, "parents": {}}
    if head is not None:
        old = head.checkpoint
        checkpoint["channel_versions"] = old["channel_versions"]
        checkpoint["versions_seen"] = old["versions_seen"]
        checkpoint["channel_values"] = old["channel_values"]
        metadata["step"] = head.metadata.get("step", -1) + 1
        if counters := dict(head.metadata).get(DELTA_COUNTERS):
            metadata[DELTA_COUNTERS] = counters
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    triggers = [name for name in values if finished and is_trigger(name)]
    for name in triggers:
        del values[name]
    values[key] = messages
    changed = dict.fromkeys([key, *triggers], next_version(max(versions.values(), default=None)))
    versions.update(changed)
    return Put(ROOT, head.checkpoint["id"] if head else None, checkpoint, metadata, {}, changed)
