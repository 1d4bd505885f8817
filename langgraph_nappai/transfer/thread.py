"""Copying one thread, unless the target has it already or has moved on."""

from __future__ import annotations

from typing import Any

from langgraph_nappai.checkpoint import copying
from langgraph_nappai.checkpoint.copying import entries_of, last_stamp, values_of
from langgraph_nappai.checkpoint.log.reader import Survey
from langgraph_nappai.checkpoint.log.writer import ThreadLog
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
        threads, thread, transcript = self._target._threads, taken.thread, self._transcript
        yield from transcript.plan()
        has_checkpoints = any(entry.record for entry in entries_of(thread))
        if not (has_checkpoints or self._keys or transcript.exists):
            raise NappaiError("the source has no such thread")
        log, _ = yield from threads.read(self._id, use=False)
        own = yield from log.survey()
        codec = log.codec(self._target.serde)
        stopped = [w.payload for entry in entries_of(own) for w in entry.writes if w.stopped]
        newest = [log.head.body] if log.head else []
        yield from log.load_chunks([*stopped, *newest], codec.cipher)
        for value in newest:  # a thread under another key must not pass for copied
            codec.chunker.join(value)
        is_same = _outline(own, codec) == _outline(thread, codec)
        has_moved_on = transcript.has_moved_on or (log.head and transcript.was_cleared)
        if has_moved_on or not (is_same or _is_behind(log, own, thread)):
            return False
        if is_same and not log.is_reserved:
            return (yield from self._copy_the_rest(taken, log))

        def complete(hidden: ThreadLog) -> Steps[None]:
            yield from self._copy_the_rest(taken, hidden)
            yield from hidden.set_note(COPIED, str(last_stamp(thread)))

        chunks = taken.log.chunks.unsent(tips_of(values_of(thread)), {}, codec.cipher, 0, 0)
        namespaces = taken.log.header.namespaces
        log = yield from copying.replace(threads, log, thread, chunks, namespaces, complete)
        if log.head is None and any(entry.visible for entry in thread[ROOT]):
            raise StorageError("it was deleted in the target while it was being copied")
        yield from self._target._in_step(self._id)
        return True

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
    if not any(entry.record for entry in entries_of(own)):
        return True
    copied = {int(note) for part, _, note in log.header.notes() if part == COPIED}
    known = {
        one.stamp for entry in entries_of(thread) for one in (entry.record, *entry.writes) if one
    }
    return latest <= last_stamp(thread) and latest in copied | known
