"""Turning a put into a record, and refusing one that would harm the thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import ChannelVersions, Checkpoint

from langgraph_nappai.checkpoint import catalog, deletion, ids, retention, transcript_channel
from langgraph_nappai.checkpoint.locks import Hold
from langgraph_nappai.checkpoint.log.backend import Change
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
    thread_metadata, gathered = None, dict[str, Any]()
    if ns == ROOT:
        # LangGraph's server passes an empty `user_id` with each run that names no user.
        passed = {k: v for k, v in passed.items() if not (k in log.catalog.keys and v == "")}
        thread_metadata, gathered = yield from _merge_metadata(codec, log, passed)
    scheduled, hide = has_work(checkpoint["channel_values"]), []
    if keep_last:
        hide = yield from retention.beyond_last(log, keep_last, id, not scheduled)
    fence = hold.fence(log) if hold else None
    fence_stamp = hold.fence_stamp(log, ns, parent_id or "") if hold and fence else 0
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
        fence_stamp,
    )
    # A run moves its thread up the list as it begins and ends, and once a second in between.
    relists = run is None or not (scheduled or ns) or record.stamp > run.listed_at + 10**6
    listing: list[Change] = []
    if ns == ROOT and (relists or not log.header.listing) and (not log.head or id >= log.head.id):
        yield from _replace_updates(codec, log, passed, run)
        listing = yield from _listing(codec, log, record, gathered)
    updates = log.header.updates
    yield from log.add_checkpoint(ns, record, parent, codec.cipher, fence, hide, relists, listing)
    if listing and updates is not log.header.updates:  # one was made while this was on its way
        changes = yield from _listing(codec, log, record, gathered)
        yield from log.write_header(changes)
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
    listing: list[Change] = []
    if stopped and (log.head is None or id >= log.head.id or ns != ROOT):
        if log.is_stale():
            yield from log.refresh()
        gathered = None if log.header.listing else (yield from catalog.gathered(codec, log))
        gathered = None if log.header.listing else gathered  # a put may have come first after all
        listing = log.catalog.move(codec, log, batch.stamp, stopped, gathered)
    yield from log.add_writes(ns, id, batch, codec.cipher, run is not None, listing)


def build_on(codec: Codec, log: ThreadLog, ns: str, id: str) -> Steps[Record | None]:
    """Let new values share the chunks of this checkpoint, and return it, if it is visible."""
    generation = log.chunks.generation
    entry = yield from log.recall(ns, id)
    record = entry and entry.visible
    if record:
        yield from log.share(record.values(), codec.cipher, generation)
    return record


def _parent(codec: Codec, log: ThreadLog, put: PutRequest, parent_id: str) -> Steps[Record | None]:
    parent = yield from build_on(codec, log, put.ns, parent_id)
    id = put.checkpoint["id"]
    if parent is None:
        _check_orphan(log, put, parent_id)
        return None
    if id <= parent_id and ids.is_time_ordered(id) and ids.is_time_ordered(parent_id):
        raise ValueError(f"checkpoint {id} is not later than its parent {parent_id}")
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
    id = callers[max(enclosing, key=len)]
    # A `@task` adds a namespace that has no checkpoints, and repeats the id of its graph's.
    return min((caller for caller in enclosing if callers[caller] == id), key=len), id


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
    codec: Codec, log: ThreadLog, passed: dict[str, Any]
) -> Steps[tuple[Value | None, dict[str, Any]]]:
    """What all the thread's runs have passed, as a value and as it is."""
    stored = log.head and log.head.thread_metadata
    known = yield from catalog.gathered(codec, log)
    merged = known | passed
    if merged and not (stored and merged == known):
        stored = codec.pack(merged)
    return stored, merged


def _replace_updates(
    codec: Codec, log: ThreadLog, passed: dict[str, Any], run: Run | None
) -> Steps[None]:
    """What a run passes takes the place of what `update_thread` had set before it began."""
    if updates := log.header.updates:
        earlier, current = run.updates if run else updates, catalog.with_updates(codec, log, {})
        parts = {
            part for part, (_, note) in earlier.items() if note == updates.get(part, (0, ""))[1]
        }
        keys = [
            k for k in passed if catalog.update_part(k) in parts and current.get(k) != passed[k]
        ]
        yield from log.write_header(log.catalog.updates(codec, log, {k: passed[k] for k in keys}))


def _listing(
    codec: Codec, log: ThreadLog, record: Record, gathered: dict[str, Any]
) -> Steps[list[Change]]:
    """What a new head changes in the index."""
    if log.is_stale() and not record.scheduled:
        yield from log.refresh()
    entry = log.entries.get(ROOT, record.id)  # a task's writes may have come first
    is_finished = not (record.scheduled or (entry and any(w.stopped for w in entry.writes)))
    if not (is_finished or log.catalog.is_outdated(codec, log, gathered)):
        return []
    status = "finished" if is_finished else "pending"
    return log.catalog.move(codec, log, record.stamp, status, gathered)
