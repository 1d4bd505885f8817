"""Turning a put into a record, and refusing one that would harm the thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import ChannelVersions, Checkpoint

from langgraph_nappai.checkpoint import deletion, ids, retention, transcript_channel
from langgraph_nappai.checkpoint.locks import Hold
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.metadata import DELTA_COUNTERS
from langgraph_nappai.checkpoint.reading import ancestry
from langgraph_nappai.checkpoint.runs import Run
from langgraph_nappai.checkpoint.status import has_work, how_it_stopped, is_trigger
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import MissingCheckpointError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Channels, Place, Record, Writes
from langgraph_nappai.format.values import Target, Value


class PutRequest(NamedTuple):
    ns: str
    parent_id: str | None
    checkpoint: Checkpoint
    metadata: dict[str, Any]
    passed: dict[str, Any]  # what the caller's config adds to the thread's metadata
    new_versions: ChannelVersions
    keep_last: int | None = None
    run: Run | None = None
    hold: Hold | None = None


class WritesRequest(NamedTuple):
    ns: str
    id: str
    writes: Sequence[tuple[str, Any]]
    task_id: str
    task_path: str
    run: Run | None
    hold: Hold | None


def missing(thread_id: str, id: str) -> MissingCheckpointError:
    return MissingCheckpointError(
        f"thread {thread_id!r} has no checkpoint {id}: it was pruned, has expired or never existed"
    )


def store_checkpoint(
    codec: Codec, log: ThreadLog, put: PutRequest
) -> Steps[tuple[Record, set[str]]]:
    """Store a checkpoint; also return the channels that at most append to the parent's."""
    ns, parent_id, checkpoint, metadata, passed, _, keep_last, run, hold = put
    id = checkpoint["id"]
    caller = _caller(ns, metadata.get("parents")) if ns else None
    base = (ns, parent_id) if parent_id else caller
    yield from deletion.refuse_if_deleted(log, run, base, is_stored=bool(parent_id))
    parent = (yield from _parent(codec, log, put, parent_id)) if parent_id else None
    channels, appended = yield from _channels(codec, log, put, parent)
    body: dict[str, Any] = dict(checkpoint)
    del body["id"], body["channel_values"], body["channel_versions"]
    run_id = metadata.get("run_id")
    thread_metadata = log.head.thread_metadata if log.head and not ns else None
    if (passed or thread_metadata) and not ns:
        thread_metadata = yield from _merge_metadata(codec, log, thread_metadata, passed)
    scheduled, hide = has_work(checkpoint["channel_values"]), []
    if keep_last:
        hide = yield from retention.beyond_last(log, keep_last, id, not scheduled)
    fence = hold.fence(log) if hold else None
    record = Record(
        id,
        parent_id or None,
        log.next_stamp(max(now(), ids.time_of(id))),
        codec.pack(body),
        codec.pack(metadata),
        channels,
        _delta_depths(metadata, parent, channels),
        caller,
        None if run_id is None else str(run_id),
        scheduled,
        thread_metadata,
        fence and fence.grant,
        fence.stamp if fence else 0,
    )
    # A run moves its thread up the list as it begins and ends, and once a second in between.
    relists = run is None or not (scheduled or ns) or record.stamp > run.listed_at + 10**6
    yield from log.add_checkpoint(ns, record, parent, codec.cipher, fence, hide, relists)
    if hold:
        hold.fence(log)  # a write that was held up for long must not pass for stored
    if run is not None:
        run.has_begun, run.log = True, None
        if relists:
            run.listed_at = record.stamp if scheduled or ns else 0
    return record, appended


def store_writes(codec: Codec, log: ThreadLog, request: WritesRequest) -> Steps[None]:
    ns, id, writes, task_id, task_path, run, hold = request
    yield from deletion.refuse_if_deleted(log, run, (ns, id), is_stored=False)
    payload = codec.pack_writes(writes, ns)
    fence, stopped = hold.fence(log) if hold else None, how_it_stopped(writes, task_id)
    batch = Writes(
        log.next_stamp(now()), task_id, task_path, stopped, payload, fence and fence.grant
    )
    yield from log.add_writes(ns, id, batch, codec.cipher, put_follows=run is not None)


def _parent(codec: Codec, log: ThreadLog, put: PutRequest, parent_id: str) -> Steps[Record | None]:
    generation = log.chunks.generation
    entry = yield from log.recall(put.ns, parent_id)
    parent, id = entry and entry.visible, put.checkpoint["id"]
    if parent is None:
        _check_orphan(log, put, parent_id)
        return None
    if id <= parent_id and ids.is_time_ordered(id) and ids.is_time_ordered(parent_id):
        raise ValueError(f"checkpoint {id} is not later than its parent {parent_id}")
    yield from log.share(parent.values(), codec.cipher, generation)
    return parent


def _channels(
    codec: Codec, log: ThreadLog, put: PutRequest, parent: Record | None
) -> Steps[tuple[Channels, set[str]]]:
    ns, checkpoint, new_versions = put.ns, put.checkpoint, put.new_versions
    before, values = parent.channels if parent else {}, checkpoint["channel_values"]
    channels: Channels = {}
    appended = set()
    for name, version in checkpoint["channel_versions"].items():
        old = before.get(name)
        if old is not None and old[0] == version and name not in new_versions:
            channels[name] = old
            appended.add(name)
            continue
        if name not in values:
            channels[name] = version, None
            continue
        given, is_state = values[name], not is_trigger(name)
        previous = old[1] if old and is_state else None
        if parent and parent.delta_depths and name in parent.delta_depths:
            previous = yield from _last_snapshot(codec, log, ns, parent, name)
        target = Target(f"{ns}|{name}", previous, is_state and ":" not in ns)
        if isinstance(given, transcript_channel.TYPES):
            where = (ns, checkpoint["id"], parent, name in new_versions)
            value = yield from transcript_channel.write(codec, log, *where, given, target)
        else:
            value, only_grew = codec.pack_channel(given, target)
            if only_grew:
                appended.add(name)
        channels[name] = version, value
    return channels, appended


def _last_snapshot(
    codec: Codec, log: ThreadLog, ns: str, parent: Record, name: str
) -> Steps[Value | None]:
    """A delta channel's snapshot shares with the snapshot before it."""
    generation = log.chunks.generation
    seeds, _ = yield from ancestry(log, ns, parent, [name])
    yield from log.share([*seeds.values()], codec.cipher, generation)
    return seeds.get(name)


def _check_orphan(log: ThreadLog, put: PutRequest, parent_id: str) -> None:
    """A put without its parent is stored whole, unless it needed what the parent had."""
    step, source = put.metadata.get("step"), put.metadata.get("source")
    began_empty = step == -1 or (step, source) == (0, "update")
    counters = put.metadata.get(DELTA_COUNTERS, ())
    lost_deltas = put.run and any(name in put.checkpoint["channel_versions"] for name in counters)
    if (began_empty and put.ns == ROOT) or lost_deltas:
        raise missing(log.thread_id, parent_id)


def _caller(ns: str, callers: dict[str, str] | None) -> Place | None:
    """The checkpoint that called a subgraph. One that keeps its state between calls has none."""
    callers = callers or {}
    enclosing = [caller for caller in callers if caller == ROOT or ns.startswith(caller + "|")]
    if ":" not in ns or not enclosing:
        return None
    caller = max(enclosing, key=len)
    return caller, callers[caller]


def _delta_depths(
    metadata: dict[str, Any], parent: Record | None, channels: Channels
) -> dict[str, int] | None:
    """The delta channels whose value must be replayed from ancestors."""
    counters = metadata.get(DELTA_COUNTERS)
    inherited = parent.delta_depths if parent else None
    if not counters and not inherited:
        return None
    # Older LangGraph leaves the counters out of an update_state.
    depths = {name: depth + 1 for name, depth in (inherited or {}).items()}
    depths |= {name: supersteps for name, (_, supersteps) in (counters or {}).items()}
    return {
        name: depth for name, depth in depths.items() if name in channels and not channels[name][1]
    } or None


def _merge_metadata(
    codec: Codec, log: ThreadLog, stored: Value | None, passed: dict[str, Any]
) -> Steps[Value | None]:
    if stored is None:
        return codec.pack(passed)
    yield from log.load_chunks([stored], codec.cipher)
    known = codec.unpack(stored) if passed else {}
    merged = known | passed
    return stored if merged == known else codec.pack(merged)
