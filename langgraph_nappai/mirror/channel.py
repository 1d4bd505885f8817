"""Finding the messages in a checkpoint, and putting other messages in their place."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, PendingWrite, empty_checkpoint
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from langgraph_nappai.checkpoint import transcript_channel
from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.metadata import DELTA_COUNTERS
from langgraph_nappai.checkpoint.reading import delta_history, pending_writes, writes_before
from langgraph_nappai.checkpoint.writing import PutRequest, next_version
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import new_id, stay_after
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry, Record
from langgraph_nappai.history import rows
from langgraph_nappai.mirror.items import as_items, digest, is_fallback
from langgraph_nappai.mirror.items import id_of as id_of

_ROLES = ("user", "human", "assistant", "ai", "system")


class StoredPut(NamedTuple):
    """A put that has just been stored, with the messages as the graph handed them over."""

    record: Record
    given: Any
    only_grew: bool  # they are the parent checkpoint's messages, and then some more


def check(key: str, put: PutRequest) -> None:
    """Refuse a graph whose messages cannot be mirrored, rather than store nothing."""
    values = put.checkpoint["channel_values"]
    value = _unwrapped(values.get(key))
    if isinstance(value, (list, *transcript_channel.TYPES)):
        return
    if value is None and key in put.metadata.get(DELTA_COUNTERS, ()):
        return
    if value is not None:
        problem = f"it holds a {type(value).__name__}, not a list of messages"
    elif others := [name for name, other in values.items() if _holds_messages(other)]:
        problem = f"the state has no such key. Did you mean messages_key={others[0]!r}?"
    elif key in put.checkpoint["channel_versions"] and put.metadata.get("source") != "update":
        problem = "the state has no such key"
    else:
        return
    raise ValueError(f"history= cannot mirror {key!r}: {problem}")


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, private.DeltaSnapshot) else value


def _holds_messages(value: Any) -> bool:
    if isinstance(value, transcript_channel.TYPES):
        return True
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict):
        return "content" in first and ("role" in first or "type" in first)
    if isinstance(first, tuple) and len(first) == 2:
        return isinstance(first[0], str) and first[0] in _ROLES
    return isinstance(first, BaseMessage)


def added(
    codec: Codec, thread: Thread, key: str, put: StoredPut, length: int
) -> Steps[list[Any] | None]:
    """What a put appends to a list of `length` messages, or None if it does more than that."""
    record, given, only_grew = put
    if key in (record.delta_depths or ()):
        parent = yield from thread.entry(ROOT, record.parent_id or "")
        batches = writes_before(record, parent) if parent else []
        yield from thread.load([batch.payload for batch in batches], codec.cipher)
        writes = _with_ids(pending_writes(codec, batches, [key]))
        return None if any(map(_replaces, writes)) else replay([], writes)
    if isinstance(given, list):
        return given[length:] if only_grew or not length else None
    if getattr(given, "base", None) == length and given.parent_transcript_id is None:
        return [entry.value for entry in given.entries]
    return None


def stored(codec: Codec, thread: Thread, record: Record | None, key: str) -> Steps[list[Any]]:
    """The messages of a stored checkpoint, in any kind of channel."""
    if record and key in (record.delta_depths or ()):
        histories = yield from delta_history(codec, thread, ROOT, record, [key])
        seed, writes = histories[key].get("seed"), histories[key]["writes"]
        return replay(_unwrapped(seed) or [], _with_ids(writes))
    value = record.value(key) if record else None
    if value is None:
        return []
    yield from thread.load([value], codec.cipher)
    if transcript_channel.pointer(value):
        return [entry.value for entry in transcript_channel.entries_of(codec, value)]
    messages = _unwrapped(codec.unpack(value))
    return messages if isinstance(messages, list) else []


def with_task_writes(
    codec: Codec, thread: Thread, entry: Entry, key: str, messages: list[Any]
) -> Steps[list[Any]]:
    """`messages`, and those that the checkpoint's finished tasks add, as `get_state` shows them."""
    yield from thread.load([batch.payload for batch in entry.writes], codec.cipher)
    result = list(messages)
    writes = pending_writes(codec, entry.writes, [key])
    is_delta = entry.record and key in (entry.record.delta_depths or ())
    for write in _with_ids(writes) if is_delta else [value for *_, value in writes]:
        new = [] if _replaces(write) else listed(write)
        if new[: len(messages)] == messages:  # a key without a reducer is written whole
            new = new[len(messages) :]
        known = set(filter(None, map(id_of, result)))
        result += [item for item in new if id_of(item) not in known]
    return result


def replay(seed: list[Any], writes: list[Any]) -> list[Any]:
    """A `DeltaChannel`'s messages. Its reducer is out of reach; this merges as `add_messages`."""
    state: dict[object, Any] = {}
    for write in (seed, *writes):
        if (whole := _overwrite(write)) is not None:
            state, write = {}, whole
        for item in listed(write):
            id, removes = id_of(item), _is_removal(item)
            if not removes:
                state[id or object()] = _as_message(item)
            elif id == REMOVE_ALL_MESSAGES:
                state = {}
            else:
                state.pop(id, None)
    return list(state.values())


def _with_ids(writes: list[PendingWrite]) -> list[Any]:
    """A delta channel's writes. A message without an id gets one from where it was written.

    The reducer makes up another at each replay, until a snapshot keeps one.
    """
    counts: Counter[str] = Counter()

    def with_id(given: Any, task_id: str) -> Any:
        message = _as_message(given)
        if not isinstance(message, BaseMessage) or message.id or task_id == private.NULL_TASK_ID:
            return message
        counts[task_id] += 1
        [item] = as_items([message])
        place = digest(f"{task_id} {counts[task_id]}").hex()
        return message.model_copy(update={"id": f"{item.key}~{place}"})

    return [
        write if _overwrite(write) is not None else [with_id(one, task_id) for one in listed(write)]
        for task_id, _, write in writes
    ]


def _as_message(item: Any) -> Any:
    """A delta reducer turns pairs and dicts into messages, but only those that are writes."""
    try:
        return rows.without_new_id(item, "an item")
    except ValueError:
        return item


def _replaces(write: Any) -> bool:
    return _overwrite(write) is not None or any(map(_is_removal, listed(write)))


def _overwrite(write: Any) -> list[Any] | None:
    """The messages of an `Overwrite`, which a JSON client sends as a dict."""
    if isinstance(write, Overwrite):
        return write.value or []
    if isinstance(write, dict) and private.OVERWRITE_KEY in (*write, write.get("type")):
        return write.get(private.OVERWRITE_KEY) or write.get("value") or []
    return None


def listed(write: Any) -> list[Any]:
    return write if isinstance(write, list) else [write]


def _is_removal(item: Any) -> bool:
    if isinstance(item, dict):
        return "remove" in (item.get("type"), item.get("role"))
    return isinstance(item, RemoveMessage)


def is_between_steps(head: CheckpointTuple | None, messages: list[Any]) -> bool:
    """Whether nodes are due only after an `update_state`, and no tool call awaits them."""
    if head is None or head.pending_writes or head.metadata.get("source") != "update":
        return False
    return not any(map(is_fallback, messages))


def with_messages(
    thread: Thread,
    key: str,
    before: list[Any],
    messages: list[Any],
    head: CheckpointTuple | None,
    finished: bool,
) -> PutRequest:
    """A child of `head` with `messages` in place of `before`. If `finished`, no node is due."""
    names = head.checkpoint["channel_values"] if head else {}
    dropped = [name for name in names if finished and private.is_trigger(name)]
    # A deep agent's summary stands for messages by their number, so it outlasts only an append.
    if private.DEEP_AGENT_SUMMARY in names and messages[: len(before)] != before:
        dropped.append(private.DEEP_AGENT_SUMMARY)
    return _child(thread, head, {key: messages}, dropped)


def without_work(thread: Thread, head: CheckpointTuple) -> PutRequest:
    """A child of `head` in which no node is due."""
    return _child(
        thread, head, {}, [*filter(private.is_trigger, head.checkpoint["channel_values"])]
    )


def with_values(put: PutRequest, values: dict[str, Any]) -> PutRequest:
    versions = put.checkpoint["channel_versions"]
    changed = dict.fromkeys(values, next_version(max(versions.values(), default=None)))
    put.checkpoint["channel_values"].update(values)
    versions.update(changed)
    return put._replace(new_versions={**put.new_versions, **changed})


def _child(
    thread: Thread, head: CheckpointTuple | None, updates: dict[str, Any], dropped: list[str]
) -> PutRequest:
    checkpoint: Checkpoint = empty_checkpoint()
    stay_after(thread.id, thread.deleted_up_to, thread.latest and thread.latest.id)
    checkpoint["id"], checkpoint["v"] = new_id(thread.id), private.CHECKPOINT_VERSION
    checkpoint.pop("pending_sends", None)  # type: ignore[typeddict-item]
    metadata: dict[str, Any] = {"source": "update", "step": 0, "parents": {}}
    if head is not None:
        old = head.checkpoint
        checkpoint["v"] = old["v"]  # by which LangGraph migrates the channels of an older release
        checkpoint["channel_versions"] = old["channel_versions"]
        checkpoint["versions_seen"] = old["versions_seen"]
        checkpoint["channel_values"] = old["channel_values"]
        metadata["step"] = head.metadata.get("step", -1) + 1
        counters: Any = dict(head.metadata).get(DELTA_COUNTERS, {})
        if others := {name: counters[name] for name in counters if name not in updates}:
            metadata[DELTA_COUNTERS] = others
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    for name in dropped:
        del values[name]
    values.update(updates)
    changed = dict.fromkeys(
        [*updates, *dropped], next_version(max(versions.values(), default=None))
    )
    versions.update(changed)
    parent_id = head.checkpoint["id"] if head else None
    return PutRequest(ROOT, parent_id, checkpoint, metadata, changed)
