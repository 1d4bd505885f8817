"""Copying one thread, unless the target has it already or has moved on."""

from __future__ import annotations

import zlib
from typing import Any

from langgraph_nappai.checkpoint.backend import Hold, Thread
from langgraph_nappai.checkpoint.copying import Snapshot, last_stamp
from langgraph_nappai.checkpoint.metadata import labels_of, metadata_of
from langgraph_nappai.checkpoint.turns import Turn
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.errors import DivergedError, NappaiError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Survey, entries_of
from langgraph_nappai.transfer import importing, snapshot, states
from langgraph_nappai.transfer.savers import SaverReader
from langgraph_nappai.transfer.transcripts import TranscriptCopy


class ThreadCopy:
    def __init__(self, source: Checkpointer | SaverReader, target: Checkpointer, id: str) -> None:
        self._source, self._target, self._id = source, target, id
        self._transcript = TranscriptCopy(source, target, id)
        self._keys: list[str] = []

    def run(self) -> Steps[bool]:
        """Say whether the target was changed."""
        source, target, id = self._source, self._target, self._id
        if isinstance(source, SaverReader):
            taken = yield from importing.rebuild(source, id, target)
        else:
            taken = yield from snapshot.take(source, id, target.serde)
            self._keys = yield from source.threads.backend.state_keys(id)

        def store(turn: Turn) -> Steps[bool]:
            return self._store(taken, turn.hold)

        turns = target.threads.turns
        return (yield from turns.during(id, "copy", store, turns.busy_timeout))

    def _store(self, taken: Snapshot, hold: Hold) -> Steps[bool]:
        thread, transcript = hold.thread, self._transcript
        yield from transcript.plan()
        has_checkpoints = _has_checkpoints(taken.survey)
        if not (has_checkpoints or self._keys or transcript.exists):
            raise NappaiError("the source has no such thread")
        codec, is_partial = thread.codec(self._target.serde), thread.header.is_copying
        own = yield from thread.survey()
        stopped = [w.payload for entry in entries_of(own) for w in entry.writes if w.stopped]
        yield from thread.load(stopped, codec.cipher)
        is_same = _outline(own, codec) == _outline(taken.survey, codec)
        is_relabelled = (yield from metadata_of(codec, thread)) != taken.metadata
        if head := thread.latest and thread.latest.record:
            yield from thread.load([head.body], codec.cipher)
            codec.chunker.join(head.body)  # a thread under another key must not pass for copied

        if transcript.has_moved_on or (head and transcript.was_cleared and not is_partial):
            return False
        if not (is_same or _is_behind(thread, own, taken.survey)):
            if isinstance(self._source, SaverReader) and _has_news(thread, own, taken.survey):
                raise DivergedError
            return False
        is_there = head or not (has_checkpoints or is_partial)
        if is_there and is_relabelled and _checksum(thread) != _as_copied(thread)[1]:
            return False
        is_relabelled &= has_checkpoints or transcript.exists
        if (
            is_partial
            or self._is_new_use(taken, thread)
            or is_relabelled
            or transcript.is_due
            or not is_same
        ):
            yield from self._replace(taken, hold, is_same)
            return True
        return (yield from self._copy_states())

    def _replace(self, taken: Snapshot, hold: Hold, keeps_checkpoints: bool) -> Steps[None]:
        """The checkpoints go last. Until then, readers get the old ones."""
        threads, serde = self._target.threads, self._target.serde
        is_new_use = self._is_new_use(taken, hold.thread)
        indexed = yield from threads.backend.indexed_keys()
        yield from threads.upgrade(hold.thread.codec(serde), hold, is_used=True)
        labels = dict.fromkeys(hold.thread.labels) | labels_of(serde, taken.metadata, indexed)
        with hold.thread.guard:  # first, so that erasing its user finds it
            hold.add(hold.thread.header._replace(is_copying=True), labels=labels)
        own = hold.thread.header
        hold.change(copied=f"{_as_copied(hold.thread)[0]} {_checksum(hold.thread)}")
        yield from hold.confirm()
        if is_new_use:
            yield from self._forget_earlier_use()
        yield from self._transcript.write()
        yield from self._copy_states()
        header = taken.header._replace(
            mirrored=self._transcript.position(taken.header.mirrored) or "",
            kept_for=own.kept_for,
            copied=f"{last_stamp(taken.survey) or taken.header.stamp} {_checksum(hold.thread)}",
        )
        if not _has_checkpoints(taken.survey):
            hold.change(
                stamp=header.stamp or own.stamp,
                born=header.born,
                mirrored=header.mirrored,
                copied=header.copied,
                is_copying=False,
            )
            return (yield from hold.erase(None))
        if keeps_checkpoints:
            hold.change(
                mirrored=header.mirrored or own.mirrored,
                born=header.born,
                copied=header.copied,
                is_copying=False,
            )
        else:
            yield from hold.replace(header, taken.survey, {}, hold.thread.codec(serde).cipher)
        yield from threads.project(hold.thread.codec(serde), hold)

    def _is_new_use(self, taken: Snapshot, thread: Thread) -> bool:
        """Whether the source has erased the thread that was copied, and used its id again."""
        is_other = taken.header.born not in (0, thread.header.born)
        return is_other and _as_copied(thread)[0] > 0 and not self._transcript.shares_rows

    def _forget_earlier_use(self) -> Steps[None]:
        threads = self._target.threads
        if threads.mirror:
            yield from threads.mirror.clear(self._id)
            yield from self._transcript.plan()
        for key in (yield from threads.backend.state_keys(self._id)):
            yield from threads.backend.write_state(self._id, key, lambda _: None)

    def _copy_states(self) -> Steps[bool]:
        changed = False
        for key in self._keys:
            assert isinstance(self._source, Checkpointer)
            changed |= yield from states.copy_state(self._source, self._target, self._id, key)
        return changed


def _has_checkpoints(survey: Survey) -> bool:
    return any(entry.record for entry in entries_of(survey))


def _as_copied(thread: Thread) -> tuple[int, int]:
    """The thread's last stamp and the checksum of its labels, when it was last copied here."""
    stamp, checksum = (thread.header.copied or "0 0").split(" ")
    return int(stamp), int(checksum)


def _checksum(thread: Thread) -> int:
    return zlib.crc32("".join(sorted(label.note for label in thread.labels.values())).encode())


def _outline(survey: Survey, codec: Codec) -> set[tuple[Any, ...]]:
    """What tells two states of one thread apart. Only an interrupt or an error is ever replaced."""
    outline: set[tuple[Any, ...]] = set()
    for entry in (entry for entry in entries_of(survey) if entry.visible):
        outline.add((entry.id,))
        for writes in entry.writes:
            content = codec.chunker.join(writes.payload) if writes.stopped else None
            outline.add((entry.id, writes.task_id, content))
    return outline


def _ids(survey: Survey) -> set[str]:
    return {entry.id for entry in entries_of(survey) if entry.visible}


def _ended(survey: Survey) -> set[tuple[str, str]]:
    return {(e.id, one.task_id) for e in entries_of(survey) for one in e.writes if not one.stopped}


def _has_news(thread: Thread, own: Survey, source: Survey) -> bool:
    """Whether the source has gone on since it was copied, to a checkpoint that the target lacks."""
    latest = max((entry.id for entry in source[ROOT] if entry.visible), default="")
    is_known = any(entry.id == latest for entry in own[ROOT])
    return not is_known and last_stamp(source) > _as_copied(thread)[0]


def _is_behind(thread: Thread, own: Survey, source: Survey) -> bool:
    """Whether the target's last write came from the source, which has nothing older to offer."""
    latest = last_stamp(own)
    if not _has_checkpoints(own):
        return True
    # A copy out to another saver and back keeps no stamp.
    if _ids(own) < _ids(source) and _ended(own) <= _ended(source):
        return True
    known = {
        one.stamp for entry in entries_of(source) for one in (entry.record, *entry.writes) if one
    }
    return latest <= last_stamp(source) and latest in {_as_copied(thread)[0], *known}
