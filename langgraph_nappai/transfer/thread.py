"""Copying one thread, unless the target has it already or has moved on."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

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


class _Copied(NamedTuple):
    """What the last copy left in the target, by which a change made there is told."""

    stamp: int = 0  # of the last checkpoint or write
    labels: int = 0  # their checksum
    ended: int = -1  # the time of the transcript's last row, which format 2 did not note

    def __str__(self) -> str:
        return " ".join(map(str, self))


class ThreadCopy:
    def __init__(self, source: Checkpointer | SaverReader, target: Checkpointer, id: str) -> None:
        self._source, self._target, self._id = source, target, id
        self._transcript = TranscriptCopy(source, target, id)
        self._keys: list[str] = []
        self._last_use = 0  # when the source last stored anything under this id

    def run(self) -> Steps[bool]:
        """Say whether the target was changed."""
        source, target, id = self._source, self._target, self._id
        if isinstance(source, SaverReader):
            taken = yield from importing.rebuild(source, id, target)
        else:
            taken = yield from snapshot.take(source, id, target.serde)
            self._keys = yield from source.threads.backend.state_keys(id)
            self._last_use = yield from states.last_saved(source, id, self._keys)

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
        self._last_use = max(self._last_use, taken.header.stamp, transcript.ended)
        codec, is_partial = thread.codec(self._target.serde), thread.header.is_copying
        own = yield from thread.survey()
        stopped = [w.payload for entry in entries_of(own) for w in entry.writes if w.stopped]
        yield from thread.load(stopped, codec.cipher)
        is_same = _outline(own, codec) == _outline(taken.survey, codec)
        metadata = yield from metadata_of(codec, thread)
        if head := thread.latest and thread.latest.record:
            yield from thread.load([head.body], codec.cipher)
            codec.chunker.join(head.body)  # a thread under another key must not pass for copied

        latest = 0 if self._is_only_refilled(own) else last_stamp(own)
        is_outdated = self._is_outdated(thread, latest)
        if (transcript.exists and transcript.surplus and not is_outdated) or (
            head and transcript.was_cleared and not is_partial
        ):
            return False
        if not (is_same or is_outdated or _is_behind(thread, latest, own, taken.survey)):
            if isinstance(self._source, SaverReader) and _has_news(thread, own, taken.survey):
                raise DivergedError
            return False
        is_there = head or not (has_checkpoints or is_partial)
        if is_there and metadata != taken.metadata and _checksum(thread) != _copied(thread).labels:
            return False
        is_new_use = self._is_new_use(taken, thread, is_outdated)
        if not (taken.header.stamp or is_new_use):  # the source has lost whose thread it is
            taken = taken._replace(metadata=metadata)
        is_mirrored = transcript.exists or transcript.position(taken.header.mirrored)
        starts_anew = is_new_use or bool(is_outdated and transcript.surplus and is_mirrored)
        if not (
            is_partial
            or starts_anew
            or transcript.is_due
            or (has_checkpoints and not is_same)
            or (metadata != taken.metadata and (has_checkpoints or transcript.exists))
        ):
            return (yield from self._copy_states())
        yield from self._replace(taken, hold, is_same, starts_anew, is_new_use)
        return True

    def _replace(
        self,
        taken: Snapshot,
        hold: Hold,
        keeps_checkpoints: bool,
        clears_transcript: bool,
        clears_states: bool,
    ) -> Steps[None]:
        """The checkpoints go last. Until then, readers get the old ones."""
        threads, serde, transcript = self._target.threads, self._target.serde, self._transcript
        indexed = yield from threads.backend.indexed_keys()
        yield from threads.upgrade(hold.thread.codec(serde), hold, is_used=True)
        labels = dict.fromkeys(hold.thread.labels) | labels_of(serde, taken.metadata, indexed)
        with hold.thread.guard:  # first, so that erasing its user finds it
            hold.add(hold.thread.header._replace(is_copying=True), labels=labels)
        own = hold.thread.header
        hold.change(copied=str(_copied(hold.thread)._replace(labels=_checksum(hold.thread))))
        yield from hold.confirm()
        if clears_transcript and threads.mirror:
            yield from threads.mirror.clear(self._id)
            yield from transcript.plan()
        for key in (yield from threads.backend.state_keys(self._id)) if clears_states else ():
            yield from threads.backend.write_state(self._id, key, lambda _: None)
        yield from transcript.write()
        yield from self._copy_states()
        stamp = last_stamp(taken.survey) or taken.header.stamp
        header = taken.header._replace(
            mirrored=transcript.position(taken.header.mirrored) or "",
            kept_for=own.kept_for,
            copied=str(_Copied(stamp, _checksum(hold.thread), transcript.ended)),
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

    def _is_only_refilled(self, own: Survey) -> bool:
        """Whether all that the target has is what a read made of its transcript."""
        first, *others = [entry.record for entry in entries_of(own)] or [None]
        is_bare = first and [*first.channels] == [self._target.threads.messages_key]
        return bool(self._transcript.shares_rows and is_bare and not others)

    def _is_outdated(self, thread: Thread, latest: int) -> bool:
        """Whether the target is as a copy left it, and the source has been used since."""
        copied, transcript = _copied(thread), self._transcript
        brought = transcript.began if copied.ended < 0 else copied.ended
        is_untouched = latest in (0, copied.stamp) and transcript.surplus <= brought
        is_later = self._last_use > max(copied.stamp, copied.ended)
        return bool(thread.header.copied) and is_untouched and is_later

    def _is_new_use(self, taken: Snapshot, thread: Thread, is_outdated: bool) -> bool:
        """Whether the source has erased the thread that was copied, and used its id again."""
        if self._transcript.shares_rows or not thread.header.copied:
            return False
        if taken.header.born:
            return taken.header.born != thread.header.born
        # A source with `history=` remembers a thread that has only expired.
        return not taken.header.stamp and is_outdated and self._transcript.surplus > 0

    def _copy_states(self) -> Steps[bool]:
        source, target, id = self._source, self._target, self._id
        if isinstance(source, SaverReader):
            return False
        changed = yield from states.drop_cleared(target, id, self._keys, self._last_use)
        for key in self._keys:
            changed |= yield from states.copy_state(source, target, id, key)
        return changed


def _has_checkpoints(survey: Survey) -> bool:
    return any(entry.record for entry in entries_of(survey))


def _copied(thread: Thread) -> _Copied:
    return _Copied(*map(int, thread.header.copied.split()))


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
    return not is_known and last_stamp(source) > _copied(thread).stamp


def _is_behind(thread: Thread, latest: int, own: Survey, source: Survey) -> bool:
    """Whether the target's last write came from the source, which has nothing older to offer."""
    if not (latest and _has_checkpoints(own)):
        return True
    # A copy out to another saver and back keeps no stamp.
    if _ids(own) < _ids(source) and _ended(own) <= _ended(source):
        return True
    known = {
        one.stamp for entry in entries_of(source) for one in (entry.record, *entry.writes) if one
    }
    return latest <= last_stamp(source) and latest in {_copied(thread).stamp, *known}
