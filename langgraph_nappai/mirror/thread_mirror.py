"""Keeping one thread and its transcript in step. Only the thread's holder changes anything here.

The thread's header holds the *position*: the checkpoint that the transcript is in step with. Row
ids follow from the checkpoints, so any worker can go on from there, and a repeat does no harm.
"""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from langgraph_nappai.checkpoint.backend import Hold, Thread
from langgraph_nappai.checkpoint.progress import progress_of
from langgraph_nappai.checkpoint.reading import as_tuple
from langgraph_nappai.checkpoint.writing import add_checkpoint
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.steps import DONE, Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Header, Record
from langgraph_nappai.history.session import Session, Transcript
from langgraph_nappai.mirror import channel
from langgraph_nappai.mirror.branches import Fork
from langgraph_nappai.mirror.channel import StoredPut
from langgraph_nappai.mirror.foreign import ForeignTranscript
from langgraph_nappai.mirror.items import Item, as_items, loadable, repaired
from langgraph_nappai.mirror.originals import Originals
from langgraph_nappai.mirror.rewind import REPLACES
from langgraph_nappai.mirror.sync_state import EMPTY, SyncState, is_unchanged


def noted(header: Header) -> tuple[str, str, str]:
    """The memory, the position and the transcript's fingerprint."""
    place, _, fingerprint = header.mirrored.partition("\t")
    memory, _, position = place.partition(" ")
    return memory, position, fingerprint


class ThreadMirror:
    def __init__(self, transcript: Transcript, memory: str, key: str) -> None:
        self.transcript = transcript
        self.memory = memory  # the identity of the chat memory that holds the transcript
        self._key = key
        self._state: SyncState | None = None

    @property
    def weight(self) -> int:
        return self._state.weight if self._state else 0

    def position(self, thread: Thread) -> str | None:
        """None if it was synced with another memory, as this one would then seem cleared."""
        memory, position, _ = noted(thread.header)
        return position if memory == self.memory and position else None

    def is_synced(self, thread: Thread) -> bool:
        return thread.latest is None or self.position(thread) == thread.latest.id

    def is_untouched(self, thread: Thread) -> Steps[bool]:
        """Whether there is surely nothing to project or absorb."""
        fingerprint = noted(thread.header)[2] if thread.latest else EMPTY
        if not (self.is_synced(thread) and isinstance(self.transcript, Session)):
            return False
        return (yield from is_unchanged(self.transcript, fingerprint))

    def save_position(self, hold: Hold, position: str) -> None:
        state = self._state
        note = f"{self.memory} {position}\t{state.fingerprint() if state else ''}"
        hold.change(mirrored=note)
        if state:
            state.note = note

    def plan(self, codec: Codec, thread: Thread, put: StoredPut) -> Steps[None]:
        """Prepare the rows for a put that only appends, without reading the older messages."""
        state, record = self._current(thread), put.record
        if state is None or state.length is None or record.parent_id != state.cursor:
            return
        added = yield from channel.added(codec, thread, self._key, put, state.length)
        items = as_items(added or (), codec.objects, () if record.delta_depths else state.digests)
        if added is not None and not any(state.has_seen(item.key) for item in items):
            state.append(items, record.stamp)
            state.cursor = record.id

    def send(self) -> Steps[None]:
        return self._state.send() if self._state else DONE

    def project(self, codec: Codec, hold: Hold) -> Steps[None]:
        """Bring the transcript in step with the latest checkpoint."""
        thread = hold.thread
        head = thread.latest and thread.latest.record
        if head is None or self.is_synced(thread):
            return
        state = self._current(thread)
        if state is None:
            state, _ = yield from self._load(codec, thread)
        before = None
        for record in (yield from _records_after(thread, state.cursor, head)):
            if not (before and self._keeps_messages(before, record)):
                messages = yield from channel.stored(codec, thread, record, self._key)
                fork = yield from self._fork(codec, thread, record, state.cursor)
                state.replace(as_items(messages, codec.objects), record.stamp, fork)
            state.cursor, before = record.id, record
        yield from state.send()
        self.save_position(hold, head.id)

    def absorb(self, codec: Codec, hold: Hold) -> Steps[None]:
        """If others have changed the transcript, store a checkpoint with their messages."""
        thread = hold.thread
        entry, state = thread.latest, self._current(thread)
        if state and (state.is_absorbed or state.postponed_at == thread.header.stamp):
            has_changed = yield from state.has_changed()
            if not has_changed:
                return
        state, found = yield from self._load(codec, thread)
        if not self.is_synced(thread):  # the memory turned out to be a new one
            yield from self.project(codec, hold)
            state, found = yield from self._load(codec, thread)
        if found is None:
            if entry:
                self.save_position(hold, entry.id)  # so that readers know it to be unchanged
            return
        head = (yield from as_tuple(codec, thread, ROOT, entry)) if entry else None
        progress = yield from progress_of(codec, thread)
        # A new checkpoint would end an unfinished run, so it waits unless that run was abandoned.
        is_finished = entry is None or entry.is_finished
        ends_run = is_finished or not found or state.has_turn_of_another_worker()
        if progress.waiting or not (ends_run or channel.is_between_steps(head, found)):
            state.postponed_at = thread.header.stamp
            return
        before = yield from channel.stored(codec, thread, entry and entry.record, self._key)
        put = channel.with_messages(thread, self._key, before, found, head, ends_run)
        record, _ = yield from add_checkpoint(codec, hold, put)
        state.adopt(as_items(found, codec.objects))
        state.cursor, state.is_absorbed = record.id, True
        self.save_position(hold, record.id)

    def _keeps_messages(self, parent: Record, child: Record) -> bool:
        is_same = parent.channels.get(self._key) == child.channels.get(self._key)
        return is_same and child.parent_id == parent.id and not child.delta_depths

    def _fork(
        self, codec: Codec, thread: Thread, record: Record, cursor: str | None
    ) -> Steps[Fork | None]:
        """Where a checkpoint branches off, unless it goes on from the one that was last synced."""
        at: Record | None = record
        while at and cursor:
            yield from thread.load([at.metadata], codec.cipher)
            before = codec.unpack(at.metadata).get(REPLACES)
            if at is record and not before and (record.parent_id or "") >= cursor:
                return None
            if before or at is not record or not at.parent_id:
                messages = yield from channel.stored(codec, thread, at, self._key)
                keys = [item.key for item in as_items(messages, codec.objects) if not item.hidden]
                # An empty state does not say which messages came before it, but an ancestor does.
                if before or keys or not at.parent_id:
                    return Fork(before, keys)
            parent = yield from thread.entry(ROOT, at.parent_id or "")
            at = parent and parent.record
        return None

    def _current(self, thread: Thread) -> SyncState | None:
        """What is known of the transcript, unless another worker has written to it since."""
        state = self._state
        return state if state and state.note == thread.header.mirrored else None

    def _load(self, codec: Codec, thread: Thread) -> Steps[tuple[SyncState, list[Any] | None]]:
        """Read the transcript whole. Also return its messages, if they differ from the thread's."""
        state = SyncState(self.transcript, thread.header.mirrored, self.position(thread))
        base = (yield from thread.entry(ROOT, state.cursor)) if state.cursor else None
        messages = yield from channel.stored(codec, thread, base and base.record, self._key)
        length = len(messages)
        if base and base.writes:  # format 2 gave rows to the messages of a step that never ended
            messages = yield from channel.with_task_writes(codec, thread, base, self._key, messages)
        items = as_items(messages, codec.objects)
        if isinstance(self.transcript, ForeignTranscript):
            self.transcript.own = items[:length]
        found = yield from state.load(Originals(items, messages))
        # The table may be a new one, in which an empty session is no sign of a clear.
        memory = yield from self.transcript.identity(fresh=bool(state.cursor and not found))
        if memory != self.memory:  # its table was dropped and made again
            self.memory, self._state = memory, None
            return (yield from self._load(codec, thread))
        items[length:] = [item for item in items[length:] if state.has_place(item.key)]
        if self.transcript.ttl and base:
            found = _expired_instructions(state, items, messages, base.last_stamp) + found
        found = loadable(found, codec.inner.dumps_typed)
        state.adopt(items, ahead=len(items) - length)
        self._state = state
        usable = repaired(found)
        state.is_absorbed = any(
            _is_same(as_items(some, codec.objects), items) for some in (found, usable)
        )
        return state, None if state.is_absorbed else usable


def _is_same(items: list[Item], others: list[Item]) -> bool:
    return [(i.key, i.digest) for i in items] == [(i.key, i.digest) for i in others]


def _records_after(thread: Thread, cursor: str | None, head: Record) -> Steps[list[Record]]:
    """Oldest first. Those that `keep_last` has hidden stay whole until the transcript has them."""
    if cursor == head.id:
        return []
    entries = yield from thread.scan(ROOT, top=head.id, bottom=cursor or "")
    records: list[Record] = []
    fences: dict[int | None, Record] = {}  # of format 2, the oldest record of each later holder
    for entry in entries:
        record = entry.record
        if (
            not record
            or entry.id == cursor
            or (entry.hidden and record.delta_depths and not cursor)
        ):
            continue
        if not any(later.outranks(record) for later in fences.values()):
            records.append(record)
            fences[record.grant] = record
    return records[::-1] or [head]


def _expired_instructions(
    state: SyncState, items: list[Item], messages: list[Any], written: int
) -> list[Any]:
    """The leading system messages whose rows a `ttl` has taken, and not a clear."""
    leading = list(takewhile(lambda item: item.is_instruction, items))
    is_old = written < now() - state.transcript.ttl * 10**6
    if any(state.has_row(item.key) for item in items) or (
        not state.was_cleared and (is_old or len(leading) == len(items))
    ):
        return [messages[n] for n, item in enumerate(leading) if not state.has_row(item.key)]
    return []
