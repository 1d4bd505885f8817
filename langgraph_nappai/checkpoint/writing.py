"""Turning a put into a record, and refusing one that would harm the thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import ChannelVersions, Checkpoint

from langgraph_nappai.checkpoint import ids, transcripts
from langgraph_nappai.checkpoint.codec import Codec, may_borrow
from langgraph_nappai.checkpoint.metadata import DELTA_COUNTERS
from langgraph_nappai.checkpoint.pieces import Value
from langgraph_nappai.checkpoint.reading import ancestry
from langgraph_nappai.checkpoint.records import ROOT, Place, Record, Writes
from langgraph_nappai.checkpoint.runs import Run, deleted
from langgraph_nappai.checkpoint.status import INPUT, has_work, trouble_in
from langgraph_nappai.checkpoint.storage import Hold, ThreadLog
from langgraph_nappai.errors import MissingCheckpointError
from langgraph_nappai.steps import Steps


class Put(NamedTuple):
    ns: str
    parent_id: str | None
    checkpoint: Checkpoint
    metadata: dict[str, Any]
    passed: dict[str, Any]  # what the caller's config adds to the thread's metadata
    new_versions: ChannelVersions
    run: Run | None = None
    hold: Hold | None = None


class PutWrites(NamedTuple):
    ns: str
    id: str
    writes: Sequence[tuple[str, Any]]
    task_id: str
    task_path: str
    callers: dict[str, str] | None  # the checkpoint of each enclosing namespace
    run: Run | None
    hold: Hold | None


def missing(thread_id: str, id: str) -> MissingCheckpointError:
    return MissingCheckpointError(
        f"thread {thread_id!r} has no checkpoint {id}: it was pruned, has expired or never existed"
    )


def store_checkpoint(codec: Codec, log: ThreadLog, put: Put) -> Steps[tuple[Record, set[str]]]:
    """Store a checkpoint; also return the channels that at most append to the parent's."""
    ns, parent_id, checkpoint, metadata, passed, new_versions, run, hold = put
    anchor = _anchor(ns, metadata.get("parents")) if ns else None
    if run is not None:
        run.check(log)
    elif anchor is not None:
        yield from _refuse_if_deleted(log, *anchor)
    parent = None
    if parent_id:
        entry = yield from log.recall(ns, parent_id)
        parent = entry.visible if entry else None
        if parent is None:
            _check_orphan(log, put, parent_id)
        else:
            _check_order(checkpoint["id"], parent_id)
            yield from log.fill(parent.values())

    codec, lent = codec.within(ns), {}
    builds_on = (ns, parent_id) if parent and parent_id else None
    if (caller := _caller(ns, anchor)) and metadata.get("step") in (-1, 0):
        lent = yield from _lent(log, caller)
        if lent and not log.lends_freely:
            builds_on = builds_on or caller

    before = parent.channels if parent else {}
    values = checkpoint["channel_values"]
    channels: dict[str, tuple[Any, Value | None]] = {}
    appended = set()
    for name, version in checkpoint["channel_versions"].items():
        old = before.get(name)
        if old is not None and old[0] == version and name not in new_versions:
            channels[name] = old
            appended.add(name)
        elif name not in values:
            channels[name] = (version, None)
        elif isinstance(given := values[name], transcripts.TYPES):
            value = yield from transcripts.write(
                codec, log, ns, checkpoint["id"], parent, given, name in new_versions
            )
            channels[name] = (version, value)
        elif name == INPUT:
            own = {channel: value for channel, (_, value) in before.items() if value}
            channels[name] = (version, codec.pack_input(given, lent | own))
        elif name in lent and not (old and old[1]):
            channels[name] = (version, codec.pack_channel(given, lent[name])[0])
        else:
            previous = old and old[1]
            if parent and parent.replays and name in parent.replays:
                # A delta channel's snapshot shares with the snapshot before it.
                seeds, _ = yield from ancestry(log, ns, parent, [name])
                yield from log.fill(seeds.values())
                previous = seeds.get(name)
            value, only_grew = codec.pack_channel(given, previous)
            channels[name] = (version, value)
            if only_grew:
                appended.add(name)

    body: dict[str, Any] = dict(checkpoint)
    del body["id"], body["channel_values"], body["channel_versions"]
    run_id = metadata.get("run_id")
    gathered = log.head.thread_metadata if log.head and not ns else None
    if (passed or gathered) and not ns:
        gathered = yield from _gather(codec, log, gathered, passed)
    fence = hold.fence(log) if hold else None
    record = Record(
        checkpoint["id"],
        parent_id or None,
        log.next_stamp(ids.time_of(checkpoint["id"])),
        codec.pack(body),
        codec.pack(metadata),
        channels,
        _replays(metadata, parent, channels),
        anchor,
        None if run_id is None else str(run_id),
        has_work(values),
        gathered,
        fence and fence.grant,
        fence.stamp if fence else 0,
    )
    log.next_fence = fence
    yield from log.add_checkpoint(ns, record, parent, builds_on)
    if hold:
        hold.fence(log)  # a write that was held up for long must not pass for stored
    if run is not None:
        run.involved = True
    return record, appended


def store_writes(codec: Codec, log: ThreadLog, put: PutWrites) -> Steps[None]:
    ns, id, writes, task_id, task_path, callers, run, hold = put
    lent = {}
    if any(may_borrow(value) for _, value in writes):
        lent = yield from _lent(log, _caller(ns, _anchor(ns, callers)), (ns, id))
    payload = codec.within(ns).pack_writes(writes, lent)
    fence, trouble = hold.fence(log) if hold else None, trouble_in(writes, task_id)
    batch = Writes(log.next_stamp(), task_id, task_path, trouble, payload, fence and fence.grant)
    if run is not None:
        run.check(log)
    else:
        yield from _refuse_if_deleted(log, ns, id)
    yield from log.add_writes(ns, id, batch, run is not None)


def _caller(ns: str, anchor: Place | None) -> Place | None:
    """The anchor, if this subgraph call is sure to go before it does."""
    return anchor if anchor and all(":" in call for call in ns.split("|")) else None


def _lent(log: ThreadLog, *places: Place | None) -> Steps[dict[str, Value]]:
    """The values of those of these checkpoints that are stored. Each outlives its borrowers."""
    records = [log.head] if log.lends_freely else []
    for place in filter(None, places):
        entry = yield from log.recall(*place)
        records.append(entry and entry.visible)
    lent = {name: value for r in records if r for name, (_, value) in r.channels.items() if value}
    yield from log.fill(lent.values())
    return lent


def _refuse_if_deleted(log: ThreadLog, ns: str, id: str) -> Steps[None]:
    if log.deleted_up_to and id <= log.deleted_up_to and not (yield from log.recall(ns, id)):
        raise deleted(log.thread_id)


def _check_orphan(log: ThreadLog, put: Put, parent_id: str) -> None:
    """A put without its parent is stored whole, unless it needed what the parent had."""
    marker = log.deleted_up_to
    if put.run is None and marker and (parent_id <= marker or log.head is None):
        raise deleted(log.thread_id)
    step, source = put.metadata.get("step"), put.metadata.get("source")
    began_empty = step == -1 or (step, source) == (0, "update")
    counters = put.metadata.get(DELTA_COUNTERS, ())
    lost_deltas = put.run and any(name in put.checkpoint["channel_versions"] for name in counters)
    if (began_empty and put.ns == ROOT) or lost_deltas:
        raise missing(log.thread_id, parent_id)


def _check_order(id: str, parent_id: str) -> None:
    if id <= parent_id and ids.is_time_ordered(id) and ids.is_time_ordered(parent_id):
        raise ValueError(f"checkpoint {id} is not later than its parent {parent_id}")


def _anchor(ns: str, callers: dict[str, str] | None) -> Place | None:
    """The checkpoint that called a subgraph. One that keeps its state between calls has none."""
    callers = callers or {}
    enclosing = [caller for caller in callers if caller == ROOT or ns.startswith(caller + "|")]
    if ":" not in ns or not enclosing:
        return None
    caller = max(enclosing, key=len)
    return caller, callers[caller]


def _replays(
    metadata: dict[str, Any], parent: Record | None, channels: dict[str, tuple[Any, Value | None]]
) -> dict[str, int] | None:
    """The delta channels whose value must be replayed from ancestors."""
    counters = metadata.get(DELTA_COUNTERS)
    inherited = parent.replays if parent else None
    if not counters and not inherited:
        return None
    # Older LangGraph leaves the counters out of an update_state.
    depths = {name: depth + 1 for name, depth in (inherited or {}).items()}
    depths |= {name: supersteps for name, (_, supersteps) in (counters or {}).items()}
    return {
        name: depth for name, depth in depths.items() if name in channels and not channels[name][1]
    } or None


def _gather(
    codec: Codec, log: ThreadLog, gathered: Value | None, passed: dict[str, Any]
) -> Steps[Value | None]:
    if gathered is None:
        return codec.pack(passed)
    yield from log.fill([gathered])
    known = codec.unpack(gathered) if passed else {}
    merged = known | passed
    return gathered if merged == known else codec.pack(merged)
