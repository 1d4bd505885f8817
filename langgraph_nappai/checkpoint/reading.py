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

from langgraph_nappai.checkpoint import transcript_channel
from langgraph_nappai.checkpoint.locks import unfenced
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.core.errors import OutdatedError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Record, Writes
from langgraph_nappai.format.values import Value

# For each ancestor, nearest first: its writes, and the channels that replay them.
Trail = list[tuple[Sequence[Writes], set[str]]]


def config_of(thread_id: str, ns: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id}}


def as_tuple(codec: Codec, log: ThreadLog, ns: str, entry: Entry) -> Steps[CheckpointTuple]:
    record, batches = entry.record, entry.writes
    assert record is not None
    yield from log.load_chunks(
        [*record.values(), *(writes.payload for writes in batches)], codec.cipher
    )
    checkpoint = codec.unpack(record.body)
    checkpoint["id"] = record.id
    channels = record.channels.items()
    checkpoint["channel_versions"] = {name: version for name, (version, _) in channels}
    checkpoint["channel_values"] = {name: _open(codec, v) for name, (_, v) in channels if v}
    return CheckpointTuple(
        config_of(log.thread_id, ns, record.id),
        checkpoint,
        codec.unpack(record.metadata),
        config_of(log.thread_id, ns, record.parent_id) if record.parent_id else None,
        pending_writes(codec, batches),
    )


def _open(codec: Codec, value: Value) -> Any:
    return transcript_channel.pointer(value) or codec.unpack(value)


def pending_writes(
    codec: Codec, batches: Sequence[Writes], channels: Collection[str] | None = None
) -> list[PendingWrite]:
    """Of two ordinary writes in one place the first wins; of two special ones, the last."""
    chosen: dict[tuple[str, int], tuple[str, str, int, str, tuple[str, bytes]]] = {}
    for batch in batches:
        for position, (channel, data) in enumerate(codec.unpack_writes(batch.payload)):
            index = WRITES_IDX_MAP.get(channel, position)
            if index < 0 or (batch.task_id, index) not in chosen:
                chosen[batch.task_id, index] = (
                    batch.task_path,
                    batch.task_id,
                    index,
                    channel,
                    data,
                )
    return [
        (task_id, channel, codec.load(data))
        for _, task_id, _, channel, data in sorted(chosen.values())
        if channels is None or channel in channels
    ]


def ancestry(
    log: ThreadLog, ns: str, target: Record | None, channels: Sequence[str]
) -> Steps[tuple[dict[str, Value], Trail]]:
    """Each channel's nearest stored value among the ancestors, and the way there."""
    seeds: dict[str, Value] = {}
    trail: Trail = []
    unseeded = set(channels)
    page: dict[str, Entry] = {}
    size = max(((target and target.delta_depths) or {}).values(), default=0) + 2
    record = target
    while unseeded and record and record.parent_id:
        # From the child down, which joins up with what is cached; then over any gap.
        for top in (record.id, record.parent_id):
            if record.parent_id not in page:
                entries = yield from log.scan_cached(ns, top=top, limit=size)
                page = {entry.id: entry for entry in entries}
                size *= 2
        entry = page.get(record.parent_id)
        if entry is None or entry.record is None:
            if lost := unseeded.intersection(record.delta_depths or ()):
                log.forget()
                raise OutdatedError(
                    f"thread {log.thread_id!r} has lost checkpoint {record.parent_id}, "
                    f"which delta channel {min(lost)!r} needs"
                )
            break
        trail.append((unfenced(record, entry.writes), unseeded))
        record = entry.record
        seeds |= {name: value for name in unseeded if (value := record.value(name))}
        unseeded = unseeded - seeds.keys()
    return seeds, trail


def delta_history(
    codec: Codec, log: ThreadLog, ns: str, target: Record | None, channels: Sequence[str]
) -> Steps[dict[str, DeltaChannelHistory]]:
    seeds, trail = yield from ancestry(log, ns, target, channels)
    payloads = [writes.payload for batches, _ in trail for writes in batches]
    yield from log.load_chunks([*seeds.values(), *payloads], codec.cipher)
    histories = {name: DeltaChannelHistory(writes=[]) for name in channels}
    for batches, names in reversed(trail):
        for write in pending_writes(codec, batches, names):
            histories[write[1]]["writes"].append(write)
    for name, seed in seeds.items():
        histories[name]["seed"] = _open(codec, seed)
    return histories
