"""Copying a thread of ours into any other saver, through LangGraph's contract alone."""

from __future__ import annotations

import zlib
from collections import defaultdict
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple

from langgraph_nappai.checkpoint import reading, retention, transcript_channel
from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.clock import time_of
from langgraph_nappai.core.errors import DivergedError, NappaiError
from langgraph_nappai.core.steps import Steps, retrying
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry, Place, Survey, values_of
from langgraph_nappai.transfer.savers import either


class Export:
    def __init__(self, source: Checkpointer, target: BaseCheckpointSaver[Any], id: str) -> None:
        self._source, self._target, self._id = source, target, id
        self._versions: dict[Place, dict[str, str]] = {}

    def run(self) -> Steps[bool]:
        """Say whether the target was changed."""
        thread, survey = yield from retrying(self._read)
        codec, target = thread.codec(self._source.serde), self._target
        if thread.latest is None:
            raise NappaiError("the source has no such thread")
        config: Any = {"configurable": {"thread_id": self._id, "checkpoint_ns": ROOT}}
        own = yield from either(lambda: target.get_tuple(config), lambda: target.aget_tuple(config))
        ids = [entry.id for entry in survey[ROOT] if entry.record]
        if own and own.checkpoint["id"] not in ids:
            if time_of(own.checkpoint["id"]) < thread.header.born:
                raise DivergedError  # it is of an earlier use of the id, perhaps by another user
            ours = reading.config_of(self._id, ROOT, thread.latest.id)
            if own.checkpoint["id"] > min(ids) and not (
                yield from either(lambda: target.get_tuple(ours), lambda: target.aget_tuple(ours))
            ):
                raise DivergedError
        if own and own.checkpoint["id"] >= thread.latest.id:
            tasks = {write[:2] for write in reading.pending_writes(codec, thread.latest.writes)}
            is_behind = not tasks <= {write[:2] for write in own.pending_writes or ()}
            if own.checkpoint["id"] > thread.latest.id or not is_behind:
                return False
        # The latest checkpoint goes last, so that a copy which is cut short is made again.
        places = [(ns, entry) for ns, some in survey.items() for entry in retention.needed(some)]
        places.sort(key=lambda place: (place[0] == ROOT, place[1].id))
        for ns, entry in places:
            yield from self._put(codec, thread, ns, entry)
        return True

    def _read(self) -> Steps[tuple[Thread, Survey]]:
        turns = self._source.threads.turns
        thread = yield from turns.read(self._id, use=False)
        yield from turns.backend.check_is_whole(thread)
        survey = yield from thread.survey()
        yield from thread.load(values_of(survey), thread.codec(self._source.serde).cipher)
        return thread, survey

    def _put(self, codec: Codec, thread: Thread, ns: str, entry: Entry) -> Steps[None]:
        assert entry.record is not None
        found, target = (yield from reading.as_tuple(codec, thread, ns, entry)), self._target
        parent = (
            (yield from thread.entry(ns, entry.record.parent_id))
            if entry.record.parent_id
            else None
        )
        changed = self._give_versions(found, (ns, entry.id), (ns, entry.record.parent_id or ""))
        values = found.checkpoint["channel_values"]
        for name, (_, value) in entry.record.channels.items():
            if value and (ref := transcript_channel.pointer(value)) and name in changed:
                whole = transcript_channel.entries_of(codec, value)
                before = parent and parent.record and parent.record.value(name)
                values[name] = transcript_channel.as_write(ref.transcript_id, whole, before)
        base = found.parent_config or {"configurable": {"thread_id": self._id, "checkpoint_ns": ns}}
        put: Any = (base, found.checkpoint, found.metadata, changed)
        yield from either(lambda: target.put(*put), lambda: target.aput(*put))
        # A write's position is its key, so the special ones must not stand among the others.
        calls: dict[tuple[str, str], list[tuple[str, Any]]] = defaultdict(list)
        for task_id, channel, value in found.pending_writes or ():
            calls[task_id, channel if channel in WRITES_IDX_MAP else ""].append((channel, value))
        paths = {writes.task_id: writes.task_path for writes in entry.writes}
        for (task_id, _), writes in calls.items():
            yield from self._put_writes(found.config, writes, task_id, paths[task_id])

    def _put_writes(self, *call: Any) -> Steps[None]:
        target = self._target
        return either(lambda: target.put_writes(*call), lambda: target.aput_writes(*call))

    def _give_versions(self, found: CheckpointTuple, place: Place, parent: Place) -> dict[str, str]:
        """Other savers keep a value under its version, so no two branches may have the same."""
        checkpoint, inherited = found.checkpoint, self._versions.get(parent, {})
        versions, changed = dict[str, str](), {}
        for name, version in checkpoint["channel_versions"].items():
            counter = _counter(version)
            if not inherited.get(name, "").startswith(counter):
                changed[name] = f"{counter}.0.{zlib.crc32(place[1].encode()):010}"
            versions[name] = changed.get(name) or inherited[name]
        checkpoint["channel_versions"].update(versions)
        for seen in checkpoint["versions_seen"].values():  # above every version with that counter
            seen.update({name: f"{_counter(version)}.1" for name, version in seen.items()})
        self._versions[place] = versions
        return changed


def _counter(version: object) -> str:
    return str(version).partition(".")[0].zfill(32)
