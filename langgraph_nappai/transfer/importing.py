"""Another saver's thread, rebuilt as one of ours in RAM.

Other savers merge all attempts at a task, so an answered interrupt lies beside the task's
result. A thread's status rests on the order of the attempts, which is worked out again here.
"""

from __future__ import annotations

from datetime import datetime
from typing import Any, NamedTuple

from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from langgraph_nappai.backends.ram.backend import RamBackend
from langgraph_nappai.checkpoint import transcript_channel
from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.copying import Snapshot, last_stamp
from langgraph_nappai.checkpoint.metadata import OWNER_KEY, MetadataRules, merged, passed_in
from langgraph_nappai.checkpoint.progress import progress_of
from langgraph_nappai.checkpoint.writing import PutRequest, add_checkpoint, how_it_stopped
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import ticks_of, time_of
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry, Place, Writes
from langgraph_nappai.transfer.old_checkpoints import has_node_due
from langgraph_nappai.transfer.savers import SaverReader

# An attempt is stamped this many microseconds after its checkpoint. That is before anything a
# subgraph stored, so the subgraph decides whether its caller's interrupt is still open.
_RETRIED, _PAUSED, _ENDED = 1, 2, 3
_AS_CALL = "~~"  # in a path, gives the depth of a `@task`


class _Task(NamedTuple):
    place: Place
    asked: set[object]  # the ids of its interrupts
    is_answered: bool
    paused: Writes | None
    failed: Writes | None
    ended: Writes | None


def rebuild(reader: SaverReader, thread_id: str, target: Checkpointer) -> Steps[Snapshot]:
    hold = RamBackend(0, None, set()).hold(thread_id, "copy")
    yield from hold.take(None, False)
    thread, codec = hold.thread, hold.thread.codec(target.serde)
    places = yield from reader.places(thread_id)
    paths = yield from reader.task_paths(thread_id)
    stamps: dict[str, int] = {}
    metadata: dict[str, Any] = {}
    tasks: list[_Task] = []
    born = 0
    for ns, id in sorted(places, key=lambda place: place[1]):
        found = yield from reader.checkpoint(thread_id, (ns, id))
        if found is None:
            raise StorageError(f"checkpoint {id} was removed while it was being copied")
        put, passed = yield from _as_put(reader, thread, ns, found, target.metadata_rules)
        record, _ = yield from add_checkpoint(codec, hold, put)
        stamps[id] = _time_of(found.checkpoint)
        hold.add(thread.header, [(ns, Entry(id, record._replace(stamp=stamps[id])))])
        if ns == ROOT:
            if metadata.get(OWNER_KEY) not in (None, ""):
                passed.pop(OWNER_KEY, None)
            metadata |= {
                k: v for k, v in passed.items() if v not in (None, "") or k not in metadata
            }
            if not (born or put.parent_id) and put.metadata.get("step") == -1:
                born = stamps[id]
        tasks += _tasks(codec, (ns, id), found, paths)
    for (ns, id), writes in sorted(_attempts(tasks, stamps), key=lambda one: one[1].stamp):
        hold.add(thread.header, [(ns, Entry(id, writes=(writes,)))])
    progress, survey = (yield from progress_of(codec, thread)), (yield from thread.survey())
    header = thread.header._replace(status=progress.status, stamp=last_stamp(survey), born=born)
    return Snapshot(header, survey, {k: v for k, v in metadata.items() if v is not None})


def _time_of(checkpoint: Checkpoint) -> int:
    if ticks_of(checkpoint["id"]):
        return time_of(checkpoint["id"])
    return int(datetime.fromisoformat(checkpoint["ts"]).timestamp() * 10**6)


def _as_put(
    reader: SaverReader, thread: Thread, ns: str, found: CheckpointTuple, rules: MetadataRules
) -> Steps[tuple[PutRequest, dict[str, Any]]]:
    """Also what its run passed as metadata."""
    checkpoint = found.checkpoint.copy()
    parent_id = (found.parent_config or {}).get("configurable", {}).get("checkpoint_id")
    parent = (yield from thread.entry(ns, parent_id)) if parent_id else None
    values = checkpoint["channel_values"] = dict(checkpoint["channel_values"])
    for name, ref in values.items():
        if isinstance(ref, transcript_channel.TYPES):
            whole = yield from reader.transcript(found.config, ref)
            before = parent and parent.record and parent.record.value(name)
            values[name] = transcript_channel.as_write(whole.transcript_id, whole.entries, before)
    # Other savers copy the scalars of `configurable` into the metadata, secrets included.
    scalars = {k: v for k, v in found.metadata.items() if isinstance(v, str | int | float)}
    offered = rules.offered({"configurable": scalars})
    metadata, passed = merged(offered, found.metadata), passed_in(offered, found.metadata)
    passed.pop("writes", None)  # the step's output, before LangGraph 0.5
    put = PutRequest(ns, parent_id, checkpoint, metadata, checkpoint["channel_versions"])
    return put._replace(has_node_due=(yield from has_node_due(reader, checkpoint))), passed


def _tasks(
    codec: Codec, place: Place, found: CheckpointTuple, paths: dict[str, str]
) -> list[_Task]:
    by_task: dict[str, list[tuple[str, Any]]] = {}
    for task_id, channel, value in found.pending_writes or ():
        by_task.setdefault(str(task_id), []).append((channel, value))
    # Where a path is not known, a number keeps the tasks in their order.
    calls = _failed_calls(found.checkpoint, by_task)
    numbers = {id: f"{n:08d}{_AS_CALL if id in calls else ''}" for n, id in enumerate(by_task)}
    return [
        _task(codec, place, task_id, paths.get(task_id) or numbers[task_id], writes)
        for task_id, writes in by_task.items()
    ]


def _failed_calls(checkpoint: Checkpoint, by_task: dict[str, list[tuple[str, Any]]]) -> list[str]:
    """Without paths: where one node runs, any other task that failed is a `@task` of that node."""
    values = checkpoint["channel_values"]
    shows_all_nodes = (
        checkpoint["v"] >= private.CHECKPOINT_VERSION or private.INPUT_CHANNEL in values
    )
    if not shows_all_nodes or len([*private.due_nodes(values)]) != 1:
        return []
    written = {id: dict(writes) for id, writes in by_task.items()}
    errors = {id: repr(one[ERROR]) for id, one in written.items() if ERROR in one}
    if any(INTERRUPT in one and one.keys() <= {INTERRUPT, RESUME} for one in written.values()):
        return [*errors]  # the node caught them, and went on to ask
    first = {error: id for id, error in reversed(errors.items())}
    return [id for id, error in errors.items() if id != first[error]]


def _task(codec: Codec, place: Place, id: str, path: str, writes: list[tuple[str, Any]]) -> _Task:
    def attempt(some: list[tuple[str, Any]]) -> Writes:
        return Writes(0, id, path, how_it_stopped(some, id), codec.pack_writes(some, place[0]))

    special = {channel: value for channel, value in writes if channel in WRITES_IDX_MAP}
    results = [write for write in writes if write[0] not in WRITES_IDX_MAP]
    raised = special.get(INTERRUPT, ())
    asked = {
        getattr(one, "id", id) for one in (raised if isinstance(raised, list | tuple) else [raised])
    }
    paused = [(INTERRUPT, special.pop(INTERRUPT))] if INTERRUPT in special else []
    failed = [(ERROR, special.pop(ERROR))] if ERROR in special else []
    is_answered = bool(results or (failed and RESUME in special))
    ended = [*special.items(), *results]
    if results and id != private.NULL_TASK_ID and isinstance(special.get(RESUME), list):
        # LangGraph writes once for each answer, and a replay must find the results in their places.
        ended[:0] = [(RESUME, special[RESUME])] * (len(special[RESUME]) - 1)
    elif not results and (last := failed or paused):
        last += ended
        ended = []
    attempts = (attempt(some) if some else None for some in (paused, failed, ended))
    return _Task(place, asked, is_answered, *attempts)


def _attempts(tasks: list[_Task], stamps: dict[str, int]) -> list[tuple[Place, Writes]]:
    """Each attempt, with a stamp that puts it in order."""
    answered = set().union(*(task.asked for task in tasks if task.is_answered))
    # An error that stands is stamped after the errors of the subgraphs that it came from.
    outwards = sorted({task.place[0] for task in tasks if task.failed}, key=len, reverse=True)
    end = max(stamps.values(), default=0) + _ENDED
    attempts: list[tuple[Place, Writes]] = []
    for task in tasks:
        start = stamps[task.place[1]]
        failed_at = start + _RETRIED
        is_waiting = task.asked and answered.isdisjoint(task.asked)
        if task.failed and not (task.ended or is_waiting):
            failed_at = end + 1 + outwards.index(task.place[0])
        timed = (
            (task.failed, failed_at),
            (task.paused, start + _PAUSED),
            (task.ended, start + _ENDED),
        )
        attempts += [(task.place, one._replace(stamp=at)) for one, at in timed if one]
    return attempts
