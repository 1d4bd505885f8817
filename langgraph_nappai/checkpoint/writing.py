"""Turning a put into a record, and adding it to a thread that is held."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from langgraph_nappai.checkpoint import transcript_channel
from langgraph_nappai.checkpoint.backend import Hold, Thread
from langgraph_nappai.checkpoint.metadata import DELTA_COUNTERS
from langgraph_nappai.checkpoint.reading import ancestry
from langgraph_nappai.core.clock import now, ticks_of, time_of
from langgraph_nappai.core.errors import MissingCheckpointError, deleted
from langgraph_nappai.core.private import NULL_TASK_ID, has_work, is_trigger
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec, refusal
from langgraph_nappai.format.records import ROOT, Channels, Entry, Place, Record, Status, Writes
from langgraph_nappai.format.values import Target, Value


class PutRequest(NamedTuple):
    ns: str
    parent_id: str | None
    checkpoint: Checkpoint
    metadata: dict[str, Any]
    new_versions: ChannelVersions
    is_by_run: bool = False
    has_node_due: bool = False  # though its channels do not show it


def missing(thread_id: str, id: str) -> MissingCheckpointError:
    return MissingCheckpointError(
        f"thread {thread_id!r} has no checkpoint {id}: it was pruned, has expired or never existed"
    )


def next_version(current: Any) -> Any:
    if not isinstance(current, str):
        return (current or 0) + 1
    counter = current.partition(".")[0]  # a thread that another saver began
    return str(int(counter) + 1).zfill(len(counter))


def add_checkpoint(
    codec: Codec, hold: Hold, put: PutRequest, status_if_due: Status = "paused"
) -> Steps[tuple[Record, set[str]]]:
    """Add a checkpoint; also return the channels that at most append to the parent's."""
    thread, ns, checkpoint, metadata = hold.thread, put.ns, put.checkpoint, put.metadata
    parent = (yield from _parent(codec, thread, put, put.parent_id)) if put.parent_id else None
    try:
        channels, appended = yield from _channels(codec, thread, put, parent)
    except TypeError as error:
        raise refusal(codec.serde, checkpoint["channel_values"].items(), error) from None
    body: dict[str, Any] = dict(checkpoint)
    del body["id"], body["channel_values"], body["channel_versions"]
    counters = metadata.get(DELTA_COUNTERS)
    if counters and codec.is_exact:  # as LangGraph gets them back from its own serializer
        metadata = metadata | {DELTA_COUNTERS: {name: [*one] for name, one in counters.items()}}
    packed_body, packed_metadata = codec.pack(body), codec.pack(metadata)
    id, run_id = checkpoint["id"], metadata.get("run_id")
    caller = caller_of(ns, metadata)
    is_same_call = parent and parent.caller == caller
    with thread.guard:
        header = thread.header
        record = Record(
            id=id,
            parent_id=put.parent_id,
            stamp=max(now(), 0 if put.is_by_run else time_of(id), header.stamp + 1),
            body=packed_body,
            metadata=packed_metadata,
            channels=channels,
            delta_depths=_delta_depths(metadata, parent, channels),
            caller=parent.caller if parent and is_same_call else caller,
            run_id=None if run_id is None else str(run_id),
            scheduled=put.has_node_due or has_work(checkpoint["channel_values"]),
        )
        entries, status = [(ns, Entry(id, record))], header.status
        if ns == ROOT:
            if thread.latest is None and not header.born:
                header = header._replace(born=record.stamp)
            if thread.latest is None or id >= thread.latest.id:
                status = status_if_due if record.scheduled else "finished"
        elif record.caller is None:
            header = header._replace(namespaces=tuple(dict.fromkeys([*header.namespaces, ns])))
        elif not is_same_call:
            caller_ns, caller_id = record.caller
            entries.append((caller_ns, Entry(caller_id, children=(ns,))))
        hold.add(header._replace(status=status, stamp=record.stamp), entries, cipher=codec.cipher)
        thread.last_added = record if thread.latest and thread.latest.id == id else None
    return record, appended


def add_writes(
    codec: Codec,
    hold: Hold,
    place: Place,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
    resumed: list[Any] | None,
) -> Writes:
    """Add what a task wrote after a checkpoint."""
    thread, (ns, id) = hold.thread, place
    try:
        payload = codec.pack_writes(writes, ns)
    except TypeError as error:
        raise refusal(codec.serde, writes, error) from None
    with thread.guard:
        stamp = max(now(), thread.header.stamp + 1)
        stopped = how_it_stopped(writes, task_id)
        added = Writes(
            stamp,
            task_id,
            sys.intern(task_path),
            stopped,
            payload,
            resumed=codec.pack(resumed) if resumed else None,
        )
        entries = [(ns, Entry(id, writes=(added,)))]
        hold.add(thread.header._replace(stamp=stamp), entries, cipher=codec.cipher)
    return added


def how_it_stopped(writes: Sequence[tuple[str, Any]], task_id: str) -> Status | None:
    """Whether a task failed or paused. Only `progress.py` knows what that means for the thread."""
    channels = () if task_id == NULL_TASK_ID else [channel for channel, _ in writes]
    return "error" if ERROR in channels else "interrupted" if INTERRUPT in channels else None


def refuse_if_deleted(thread: Thread, base: Place | None, is_stored: bool) -> Steps[None]:
    """Raise if a write outside any run builds on a checkpoint from before the thread's delete.

    Unless that checkpoint is known to have been stored, it may still be on its way.
    """
    marker = thread.deleted_up_to
    if marker and base and (base[1] <= marker or (is_stored and thread.latest is None)):
        entry = yield from thread.entry(*base)
        if entry is None:
            raise deleted(thread.id)


def caller_of(ns: str, metadata: dict[str, Any]) -> Place | None:
    """The checkpoint that called a subgraph. One that keeps its state between calls has none."""
    if ":" not in ns:
        return None
    callers = metadata.get("parents") or {}
    enclosing = [caller for caller in callers if caller == ROOT or ns.startswith(caller + "|")]
    if not enclosing:
        return None
    id = callers[max(enclosing, key=len)]
    # A `@task` adds a namespace that has no checkpoints, and repeats the id of its graph's.
    return min((caller for caller in enclosing if callers[caller] == id), key=len), id


def _parent(codec: Codec, thread: Thread, put: PutRequest, parent_id: str) -> Steps[Record | None]:
    parent = yield from thread.record(put.ns, parent_id)
    id = put.checkpoint["id"]
    if parent is None:
        removed = yield from thread.entry(put.ns, parent_id)
        _check_orphan(thread, put, parent_id, bool(removed and removed.hidden))
        return None
    if id <= parent_id and ticks_of(id) and ticks_of(parent_id):
        raise ValueError(f"checkpoint {id} is not later than its parent {parent_id}")
    if parent is not thread.last_added:
        yield from thread.share(parent.values(), codec.cipher)
    return parent


def _check_orphan(thread: Thread, put: PutRequest, parent_id: str, is_hidden: bool) -> None:
    """A put without its parent is stored whole, unless it needed what the parent had."""
    step, source = put.metadata.get("step"), put.metadata.get("source")
    began_empty = step == -1 or (step, source) == (0, "update")
    versions, counters = put.checkpoint["channel_versions"], put.metadata.get(DELTA_COUNTERS, ())
    lost_deltas = (put.is_by_run or is_hidden) and any(name in versions for name in counters)
    # Older LangGraph does not say whether an update_state needs its parent.
    if (began_empty and put.ns == ROOT) or lost_deltas or (is_hidden and source == "update"):
        raise missing(thread.id, parent_id)


def _channels(
    codec: Codec, thread: Thread, put: PutRequest, parent: Record | None
) -> Steps[tuple[Channels, set[str]]]:
    ns, checkpoint, new_versions = put.ns, put.checkpoint, put.new_versions
    before, values = parent.channels if parent else {}, checkpoint["channel_values"]
    channels: Channels = {}
    appended = set()
    versions: dict[str, Any] = checkpoint["channel_versions"]
    if not versions.keys() >= values.keys():
        versions = dict.fromkeys(values) | versions
    for name, version in versions.items():
        old = before.get(name)
        is_same = old and version is not None and old[0] == version and name not in new_versions
        # The trigger of a node that the graph has lost must not stay for ever.
        if old and is_same and (name in values or old[1] is None or not is_trigger(name)):
            channels[name] = old
            appended.add(name)
            continue
        if values.get(name) is None:  # as most triggers are
            channels[name] = (version, codec.none) if name in values else _emptied(version)
            continue
        given, is_state = values[name], not is_trigger(name)
        previous = old[1] if old and is_state else None
        if parent and parent.delta_depths and name in parent.delta_depths:
            previous = yield from _last_snapshot(codec, thread, ns, parent, name)
        target = Target(f"{ns}|{name}", previous, is_state and ":" not in ns)
        if isinstance(given, transcript_channel.TYPES):
            where = (ns, checkpoint["id"], parent, name in new_versions)
            value = yield from transcript_channel.write(codec, thread, *where, given, target)
        else:
            value, only_grew = codec.pack_channel(given, target)
            if only_grew:
                appended.add(name)
        channels[name] = version, value
    return channels, appended


@functools.lru_cache(256, typed=True)
def _emptied(version: Any) -> tuple[Any, None]:
    """All threads and subgraph calls count from the same versions, so they can share these."""
    return version, None


def _last_snapshot(
    codec: Codec, thread: Thread, ns: str, parent: Record, name: str
) -> Steps[Value | None]:
    """A delta channel's snapshot shares with the snapshot before it."""
    seeds, _ = yield from ancestry(thread, ns, parent, [name])
    yield from thread.share([*seeds.values()], codec.cipher)
    return seeds.get(name)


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
