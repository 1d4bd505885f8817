"""Copying one thread, unless the target has it already or has moved on."""

from __future__ import annotations

import zlib
from typing import Any

from langgraph_nappai.checkpoint import catalog, copying, updating
from langgraph_nappai.checkpoint.copying import entries_of, last_stamp, values_of
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.reader import Survey
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.status import guess_status
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.layout import COPIED, MIRRORED
from langgraph_nappai.format.records import ROOT, tips_of
from langgraph_nappai.states.scope import Scope
from langgraph_nappai.transfer import importing, snapshot, states
from langgraph_nappai.transfer.savers import SaverReader
from langgraph_nappai.transfer.snapshot import Snapshot
from langgraph_nappai.transfer.transcripts import TranscriptCopy, memory_of

_LOCK_TIMEOUT = 1  # seconds; a thread that is in use is moving on, so waiting gains little


class ThreadCopy:
    def __init__(self, source: Checkpointer | SaverReader, target: Checkpointer, id: str) -> None:
        self._source, self._target, self._id = source, target, id
        self._transcript = TranscriptCopy(memory_of(source), memory_of(target), id)
        self._keys: list[str] = []

    def run(self) -> Steps[bool]:
        """Say whether the target was changed."""
        source, target, id = self._source, self._target, self._id
        if isinstance(source, SaverReader):
            taken = yield from importing.rebuild(source, id, target)
        else:
            taken = yield from snapshot.take(source, id, target.serde)
            self._keys = yield from source._list_keys(thread_id=id)
        hold = yield from target._acquire(id, _LOCK_TIMEOUT)
        try:
            return (yield from self._store(taken))
        finally:
            target._threads.cache.discard(id)
            yield from target._release(hold)

    def _store(self, taken: Snapshot) -> Steps[bool]:
        target, transcript = self._target, self._transcript
        yield from transcript.plan()
        has_checkpoints = _has_checkpoints(taken.thread)
        if not (has_checkpoints or self._keys or transcript.exists):
            raise NappaiError("the source has no such thread")
        log, _ = yield from target._threads.read(self._id, use=False)
        codec = log.codec(target.serde)
        own = yield from log.survey()
        stopped = [w.payload for entry in entries_of(own) for w in entry.writes if w.stopped]
        yield from log.load_chunks(stopped, codec.cipher)
        is_same = _outline(own, codec) == _outline(taken.thread, codec)
        passed = yield from catalog.gathered(codec, log)
        is_relabelled = catalog.with_updates(codec, log, passed) != taken.metadata
        if log.head:  # a thread under another key must not pass for copied
            yield from log.load_chunks([log.head.body], codec.cipher)
            codec.chunker.join(log.head.body)

        if transcript.has_moved_on or (log.head and transcript.was_cleared):
            return False
        if not (is_same or _is_behind(log, own, taken.thread)):
            return False
        is_there = log.head or not (has_checkpoints or log.is_reserved)
        if is_there and is_relabelled and _was_updated(log):
            return False
        if not is_same or log.is_reserved or (transcript.is_due and not has_checkpoints):
            yield from self._replace(taken, log)
            return True
        changed = yield from self._copy_the_rest(taken, log)
        if is_relabelled and (has_checkpoints or transcript.exists):
            yield from self._list(taken, log)
            yield from updating.settle(self._target.serde, self._target._threads, log)
            return True
        return changed

    def _replace(self, taken: Snapshot, log: ThreadLog) -> Steps[None]:
        def complete(hidden: ThreadLog) -> Steps[None]:
            yield from self._list(taken, hidden)  # first, so that erasing its user finds it
            yield from self._copy_the_rest(taken, hidden)

        threads, thread = self._target._threads, taken.thread
        cipher = log.codec(self._target.serde).cipher
        chunks = taken.log.chunks.unsent(tips_of(values_of(thread)), {}, cipher, 0, 0)
        namespaces = taken.log.header.namespaces
        log = yield from copying.replace(threads, log, thread, chunks, namespaces, complete)
        if not _has_checkpoints(thread):  # its rows only kept it from being used too early
            return (yield from threads.erase(log, with_states=False))
        if log.head is None and _latest(thread):
            raise StorageError("it was deleted in the target while it was being copied")
        yield from updating.settle(self._target.serde, self._target._threads, log)
        yield from self._target._in_step(self._id)

    def _list(self, taken: Snapshot, log: ThreadLog) -> Steps[None]:
        """Give the thread its metadata, and enter it in the index at the time of its original."""
        known, codec = self._target._threads.catalog, log.codec(self._target.serde)
        latest, listing = _latest(taken.thread), taken.log.header.listing
        if latest or listing:
            yield from known.prepare_to_write()
            shown, wanted = catalog.with_updates(codec, log, taken.passed), taken.metadata
            values = {k: wanted.get(k) for k in shown | wanted if shown.get(k) != wanted.get(k)}
            yield from log.write_header(known.updates(codec, log, values))
            stamp = listing.stamp if listing and not latest else last_stamp(taken.thread)
            status = latest and guess_status(latest)
            yield from log.write_header(known.move(codec, log, stamp, status, taken.passed))
        yield from log.set_note(COPIED, f"{last_stamp(taken.thread)} {_checksum(log)}")

    def _copy_the_rest(self, taken: Snapshot, log: ThreadLog) -> Steps[bool]:
        """Add what belongs to the thread besides its checkpoints, and say whether any was new."""
        source, target = self._source, self._target
        changed = self._transcript.is_due
        yield from self._transcript.write()
        position = self._transcript.position(taken.log.header.mirrored)
        if position and (changed or not log.header.mirrored):
            yield from log.set_note(MIRRORED, position)
        if isinstance(source, Checkpointer) and self._keys:
            old = yield from source._scope(self._id)
            new = Scope(log.backend, target._threads.ttl, target.serde, log)
            for key in self._keys:
                changed |= yield from states.copy_state(source, old, target, new, key)
        return changed


def _has_checkpoints(thread: Survey) -> bool:
    return any(entry.record for entry in entries_of(thread))


def _latest(thread: Survey) -> Entry | None:
    return next((entry for entry in thread[ROOT] if entry.visible), None)


def _as_copied(log: ThreadLog) -> tuple[int, int]:
    """The thread's last stamp and the checksum of its updates, when it was last copied here."""
    note = next((note for part, _, note in log.header.notes() if part == COPIED), "0 0")
    stamp, checksum = note.split(" ")
    return int(stamp), int(checksum)


def _checksum(log: ThreadLog) -> int:
    return zlib.crc32("".join(sorted(note for _, note in log.header.updates.values())).encode())


def _was_updated(log: ThreadLog) -> bool:
    return _checksum(log) != _as_copied(log)[1]


def _outline(thread: Survey, codec: Codec) -> set[tuple[Any, ...]]:
    """What tells two states of one thread apart. Only an interrupt or an error is ever replaced."""
    outline: set[tuple[Any, ...]] = set()
    for entry in (entry for entry in entries_of(thread) if entry.visible):
        outline.add((entry.id,))
        for writes in entry.writes:
            content = codec.chunker.join(writes.payload) if writes.stopped else None
            outline.add((entry.id, writes.task_id, content))
    return outline


def _is_behind(log: ThreadLog, own: Survey, thread: Survey) -> bool:
    """Whether the target's last write came from the source, which has nothing older to offer."""
    latest = last_stamp(own)
    if not _has_checkpoints(own):
        return True
    known = {
        one.stamp for entry in entries_of(thread) for one in (entry.record, *entry.writes) if one
    }
    return latest <= last_stamp(thread) and latest in {_as_copied(log)[0], *known}
