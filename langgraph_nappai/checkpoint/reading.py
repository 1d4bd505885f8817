"""Turning entries back into what LangGraph expects."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
)
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import Interrupt

from langgraph_nappai.checkpoint import transcript_channel
from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.core import private
from langgraph_nappai.core.errors import OutdatedError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Entry, Record, Writes
from langgraph_nappai.format.values import Value

# For each ancestor, nearest first: its writes, and the channels that replay them.
Trail = list[tuple[Sequence[Writes], set[str]]]


def config_of(thread_id: str, ns: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id}}


def as_tuple(
    codec: Codec, thread: Thread, ns: str, entry: Entry, *, retrying: bool = False
) -> Steps[CheckpointTuple]:
    record, batches = entry.record, entry.writes
    assert record is not None
    yield from thread.load(
        [*record.values(), *(writes.payload for writes in batches)], codec.cipher
    )
    checkpoint = codec.unpack(record.body)
    checkpoint["id"] = record.id
    channels = record.channels.items()
    checkpoint["channel_versions"] = {
        name: version for name, (version, _) in channels if version is not None
    }
    checkpoint["channel_values"] = {name: opened(codec, v) for name, (_, v) in channels if v}
    return CheckpointTuple(
        config_of(thread.id, ns, record.id),
        checkpoint,
        codec.unpack(record.metadata),
        config_of(thread.id, ns, record.parent_id) if record.parent_id else None,
        pending_writes(codec, batches, retrying=retrying),
    )


def with_versions_of(
    wrapper: Any, read: Steps[CheckpointTuple | None]
) -> Steps[CheckpointTuple | None]:
    """A wrapper, such as that of LangGraph's server, compares the versions with its own."""
    found = yield from read
    wants_text = isinstance(wrapper.get_next_version(None, None), str)
    if found:
        checkpoint = found.checkpoint
        for versions in (checkpoint["channel_versions"], *checkpoint["versions_seen"].values()):
            for name, version in versions.items():
                if isinstance(version, str) != wants_text:
                    counter = int(str(version).partition(".")[0])
                    versions[name] = f"{counter:032}" if wants_text else counter
    return found


def opened(codec: Codec, value: Value) -> Any:
    if value.type.startswith(transcript_channel.PREFIX):
        return transcript_channel.pointer(value)
    return codec.unpack(value)


def pending_writes(
    codec: Codec,
    batches: Sequence[Writes],
    channels: Collection[str] | None = None,
    *,
    retrying: bool = False,
) -> list[PendingWrite]:
    """Of two ordinary writes in one place the first wins; of two special ones, the last.

    What a task wrote before its router failed gives way to its next attempt. LangGraph would take
    the task for finished, so a run that is `retrying` does not get those writes either.
    """
    chosen: dict[tuple[str, int], tuple[str, str, int, str, tuple[str, bytes]]] = {}
    last_attempts = {batch.task_id: batch for batch in batches}
    for batch in batches:
        writes, task_id = codec.unpack_writes(batch.payload), batch.task_id
        has_failed = batch.stopped == "error" and private.HANDLED_ERROR_CHANNEL not in dict(writes)
        gives_way = has_failed and (retrying or last_attempts[task_id] is not batch)
        for position, (channel, data) in enumerate(writes):
            index = WRITES_IDX_MAP.get(channel, position)
            if index < 0 or not (gives_way or (task_id, index) in chosen):
                chosen[task_id, index] = (batch.task_path, task_id, index, channel, data)
    return [
        (task_id, channel, _as_langgraph_reads(channel, codec.load(data)))
        for _, task_id, _, channel, data in sorted(chosen.values())
        if channels is None or channel in channels
    ]


def _as_langgraph_reads(channel: str, written: Any) -> Any:
    """LangGraph 0.2 stored a question by itself, where later releases expect a list."""
    return [written] if channel == INTERRUPT and isinstance(written, Interrupt) else written


def writes_before(child: Record, parent: Entry) -> list[Writes]:
    """The writes that led from a checkpoint to its child."""
    return [writes for writes in parent.writes if not child.outranks(writes)]


def ancestry(
    thread: Thread, ns: str, target: Record | None, channels: Sequence[str]
) -> Steps[tuple[dict[str, Value], Trail]]:
    """Each channel's nearest stored value among the ancestors, and the way there."""
    seeds: dict[str, Value] = {}
    trail: Trail = []
    unseeded = set(channels)
    page: dict[str, Entry] = {}
    size = max(((target and target.delta_depths) or {}).values(), default=1) + 1
    record = target
    while unseeded and record and record.parent_id:
        # From the child down, which joins up with what is cached; then over any gap.
        for top in (record.id, record.parent_id):
            if record.parent_id not in page:
                entries = yield from thread.scan(ns, top=top, limit=size)
                page = {entry.id: entry for entry in entries}
                size *= 2
        entry = page.get(record.parent_id)
        if entry is None or entry.record is None:
            if lost := unseeded.intersection(record.delta_depths or ()):
                raise OutdatedError(
                    f"thread {thread.id!r} has lost checkpoint {record.parent_id}, "
                    f"which delta channel {min(lost)!r} needs"
                )
            break
        trail.append((writes_before(record, entry), unseeded))
        record = entry.record
        seeds |= {name: value for name in unseeded if (value := record.value(name))}
        unseeded = unseeded - seeds.keys()
    return seeds, trail


def delta_history(
    codec: Codec, thread: Thread, ns: str, target: Record | None, channels: Sequence[str]
) -> Steps[dict[str, DeltaChannelHistory]]:
    seeds, trail = yield from ancestry(thread, ns, target, channels)
    payloads = [writes.payload for batches, _ in trail for writes in batches]
    yield from thread.load([*seeds.values(), *payloads], codec.cipher)
    histories = {name: DeltaChannelHistory(writes=[]) for name in channels}
    for batches, names in reversed(trail):
        for write in pending_writes(codec, batches, names):
            histories[write[1]]["writes"].append(write)
    for name, seed in seeds.items():
        histories[name]["seed"] = opened(codec, seed)
    return histories
