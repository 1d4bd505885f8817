"""Syncing one thread with its transcript: `push` writes its messages, `pull` reads others'.

The thread's header holds the *position*: the checkpoint that the transcript is synced with. Row
ids follow from the checkpoints, so any worker can go on from there, and a repeat does no harm.
A message that a task wrote can be mirrored ahead of its checkpoint, under another row id. That is
announced in the header, so that the next run writes the same rows if they have yet to land.
"""

from __future__ import annotations

from typing import Any

from langgraph_nappai.checkpoint.locks import Locks, unfenced_records
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.reading import as_tuple
from langgraph_nappai.checkpoint.status import guess_status, is_paused
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.checkpoint.writing import store_checkpoint
from langgraph_nappai.core.errors import OutdatedError, StorageError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.layout import MIRRORED
from langgraph_nappai.format.records import ROOT, Record
from langgraph_nappai.history.session import Session, Transcript
from langgraph_nappai.mirror import channel
from langgraph_nappai.mirror.branches import Fork
from langgraph_nappai.mirror.channel import StoredPut
from langgraph_nappai.mirror.foreign import ForeignTranscript
from langgraph_nappai.mirror.items import Item, as_items, loadable, repaired
from langgraph_nappai.mirror.rewind import REPLACES
from langgraph_nappai.mirror.sync_state import SyncState, is_unchanged

_ANNOUNCED = "ahead"  # in place of a fingerprint, while the rows of task writes are on their way


class HandoverError(StorageError):
    """What a new holder of the lock may yet void must wait, as a row cannot be taken back."""

    def __init__(self, thread_id: str) -> None:
        super().__init__(f"the lock on thread {thread_id!r} has just passed to another worker")


class ThreadMirror:
    """It is cached with the thread's log. `Mirror` lets only one call run at a time."""

    def __init__(self, transcript: Transcript, memory: str, key: str, locks: Locks) -> None:
        self.transcript = transcript
        self.memory = memory  # the identity of the chat memory that holds the transcript
        self._key = key
        self._locks = locks
        self._state: SyncState | None = None

    @property
    def weight(self) -> int:
        return self._state.weight if self._state else 0

    def position(self, log: ThreadLog) -> str | None:
        """None if it was synced with another memory, as this one would then seem cleared."""
        memory, position, _ = _noted(log)
        return position if memory == self.memory else None

    def is_synced(self, log: ThreadLog) -> bool:
        return log.head is None or self.position(log) == log.head.id

    def has_announced_rows(self, log: ThreadLog) -> bool:
        """A foreign history has no row ids, so writing its rows again would double them."""
        return _noted(log)[2] == _ANNOUNCED and isinstance(self.transcript, Session)

    def save_position(self, log: ThreadLog, position: str, fingerprint: str = "") -> Steps[None]:
        fingerprint = self._state.fingerprint() if self._state else fingerprint
        note = f"{self.memory} {position}\t{fingerprint}"
        yield from log.set_note(MIRRORED, note)
        if self._state:
            self._state.note = note

    def plan(self, codec: Codec, log: ThreadLog, put: StoredPut | None) -> Steps[bool]:
        """Prepare the rows for a put that only appends, without reading the older messages."""
        state = self._current(log)
        if not (put and state) or state.length is None or put.record.parent_id != state.cursor:
            return False
        added = yield from channel.added(codec, log, self._key, put, state.length)
        items = as_items(added or (), () if put.record.delta_depths else state.digests)
        if added is None or any(state.has_seen(item.key) for item in items):
            return False
        state.append(items, put.record.stamp)
        state.cursor = put.record.id
        return True

    def push(self, codec: Codec, log: ThreadLog, put: StoredPut | None) -> Steps[None]:
        """Sync the transcript with the latest checkpoint."""
        while (head := log.head) and not log.gone and (put or not self.is_synced(log)):
            if not put:
                may_be_voided = yield from self._locks.may_void(log, head)
                if log.head is not head or self.is_synced(log):
                    continue
                if may_be_voided:
                    raise HandoverError(log.thread_id)
            state = self._current(log)
            if state is None:
                state, _ = yield from self._load(codec, log)
            planned = yield from self.plan(codec, log, put)
            due = [head]
            if state.cursor != head.id or (put and not planned):
                due = yield from _records_after(log, state.cursor, head)
                if put and put.record.id < (state.cursor or "") and not planned:
                    due.insert(0, put.record)  # an overlapping run overtook it
            yield from state.send()
            for record in due:
                if record.id != state.cursor:
                    messages = yield from channel.stored(codec, log, record, self._key)
                    fork = yield from self._fork(codec, log, record, state.cursor)
                    if fork and _is_sibling(log, record, state.cursor):
                        state.note_cleared(fork.after)  # a pull may have crossed a live run
                    state.replace(as_items(messages), record.stamp, fork)
                    state.cursor = record.id
                    yield from state.send()
            yield from self.save_position(log, due[-1].id)
            put = None

    def push_task_writes(self, codec: Codec, log: ThreadLog, entry: Entry) -> Steps[None]:
        """Add the messages that tasks wrote after the latest checkpoint, unless it is paused.

        Those that were written under the lock are added only under the lock.
        """
        record, hold = entry.record, self._locks.valid_hold(log.thread_id)
        if not (record and entry.writes) or guess_status(entry) == "interrupted":
            return
        stored = yield from channel.stored(codec, log, record, self._key)
        messages = yield from channel.with_task_writes(codec, log, entry, self._key, stored)
        if len(messages) == len(stored) or (hold and hold.voids_writes(log, entry)):
            return
        state = self._current(log)
        if state is None or (yield from state.has_changed()):
            state, _ = yield from self._load(codec, log)
        items = as_items(messages)
        if state.is_cleared() or all(state.has_place(item.key) for item in items[len(stored) :]):
            return
        adding = self._add_ahead(log, record, state, items, len(items) - len(stored))
        if hold or not any(writes.grant for writes in entry.writes):
            return (yield from adding)
        try:  # another holder may have begun without these writes, and be redoing their tasks
            hold = yield from self._locks.acquire(log.thread_id, 0)
        except TimeoutError:
            raise HandoverError(log.thread_id) from None
        try:
            yield from adding
        finally:
            yield from self._locks.release(hold)

    def push_missing(self, messages: list[Any]) -> Steps[None]:
        """Add what the transcript lacks of a thread whose checkpoints have expired."""
        state, self._state = SyncState(self.transcript, None, None), None
        yield from state.load({})
        state.append([item for item in as_items(messages) if not state.has_row(item.key)], 0)
        yield from state.send()

    def is_untouched(self, log: ThreadLog) -> Steps[bool]:
        """Whether a look at the thread can do without reading its transcript whole."""
        _, _, fingerprint = _noted(log)
        if self._current(log) or not (log.head and self.is_synced(log)):
            return False
        if fingerprint in ("", _ANNOUNCED) or not isinstance(self.transcript, Session):
            return False
        return (yield from is_unchanged(self.transcript, fingerprint))

    def pull(
        self, codec: Codec, threads: Threads, log: ThreadLog, entry: Entry | None
    ) -> Steps[None]:
        """If others have changed the transcript, store a checkpoint with their messages."""
        moment = (entry.id, len(entry.writes)) if entry else ("", 0)
        state = self._current(log)
        if state and (state.is_pulled or state.pull_postponed_at == moment):
            changed = yield from state.has_changed()
            if not changed:
                return
        state, pulled = yield from self._load(codec, log)
        if not self.is_synced(log):  # the memory turned out to be a new one
            yield from self.push(codec, log, None)
            state, pulled = yield from self._load(codec, log)
        if pulled is None:
            return
        head, is_finished, is_waiting = None, True, False
        if entry:
            head = yield from as_tuple(codec, log, ROOT, entry)
            is_finished = entry.is_finished
            is_waiting = yield from is_paused(codec, log, entry)
        # A new checkpoint would end an unfinished run, so it waits unless that run was abandoned.
        ends_run = is_finished or not pulled or state.has_turn_of_another_worker()
        may_store = ends_run or channel.is_between_steps(head, pulled)
        if is_waiting or not may_store:
            state.pull_postponed_at = moment
            return
        # The new rows may be of a checkpoint that another worker has just stored. Look again.
        _, latest = yield from threads.read(log.thread_id)
        writable = yield from threads.open_for_writing(log.thread_id)
        if writable is not log or (latest and latest.id) != (entry and entry.id):
            raise OutdatedError(f"thread {log.thread_id!r} keeps changing")
        before = yield from channel.stored(codec, log, entry and entry.record, self._key)
        request = channel.with_messages(self._key, before, pulled, head, ends_run)
        record, _ = yield from store_checkpoint(codec, log, request)
        threads.written(log)
        state.adopt(as_items(pulled))
        state.cursor, state.is_pulled = record.id, True
        yield from self.save_position(log, record.id)

    def _add_ahead(
        self, log: ThreadLog, record: Record, state: SyncState, items: list[Item], ahead: int
    ) -> Steps[None]:
        yield from log.refresh()
        if not (log.head and log.head.id == record.id == state.cursor):
            return
        if state is not self._current(log):
            raise OutdatedError(f"the transcript of thread {log.thread_id!r} keeps changing")
        state.replace(items, record.stamp)
        state.adopt(items, ahead)
        self._state = None  # rows that fail are planned anew, as the thread may go on first
        yield from self.save_position(log, record.id, _ANNOUNCED)
        yield from state.send()
        self._state = state
        yield from self.save_position(log, record.id)

    def _fork(
        self, codec: Codec, log: ThreadLog, record: Record, cursor: str | None
    ) -> Steps[Fork | None]:
        """Where a checkpoint branches off, unless it goes on from the one that was last synced."""
        at: Record | None = record
        while at and cursor:
            yield from log.load_chunks([at.metadata], codec.cipher)
            before = codec.unpack(at.metadata).get(REPLACES)
            if at is record and not before and not "" < (record.parent_id or "") < cursor:
                return None
            if before or at is not record:
                messages = yield from channel.stored(codec, log, at, self._key)
                keys = [item.key for item in as_items(messages) if not item.hidden]
                # An empty state does not say which messages came before it, but an ancestor does.
                if before or keys or not at.parent_id:
                    return Fork(before, keys)
            parent = yield from log.recall(ROOT, at.parent_id or "")
            at = parent and parent.record
        return None

    def _current(self, log: ThreadLog) -> SyncState | None:
        """What is known of the transcript, unless another worker has written to it since."""
        state = self._state
        return state if state and state.note == log.header.mirrored else None

    def _load(self, codec: Codec, log: ThreadLog) -> Steps[tuple[SyncState, list[Any] | None]]:
        """Read the transcript whole. Also return its messages, if they differ from the thread's."""
        old = self._state
        if old is not None:
            yield from old.send()
        state = SyncState(self.transcript, log.header.mirrored, self.position(log))
        base = None
        if state.cursor:
            base = yield from log.recall(ROOT, state.cursor)
        messages = yield from channel.stored(codec, log, base and base.record, self._key)
        length = len(messages)
        if base:
            messages = yield from channel.with_task_writes(codec, log, base, self._key, messages)
        items = as_items(messages)
        known = {item.digest: message for item, message in zip(items, messages, strict=True)}
        found = yield from state.load(known)
        memory = yield from self.transcript.identity()
        if memory != self.memory:  # its table was dropped and made again
            self.memory, self._state = memory, None
            return (yield from self._load(codec, log))
        items[length:] = [item for item in items[length:] if state.has_place(item.key)]
        if old is None and isinstance(self.transcript, ForeignTranscript) and items:
            found = yield from _reapply_changes(state, found, items, known)
        found = loadable(found, codec.inner.dumps_typed)
        state.adopt(items, ahead=len(items) - length)
        self._state = state
        log.grew()
        usable = repaired(found)
        state.is_pulled = any(_is_same(as_items(some), items) for some in (found, usable))
        return state, None if state.is_pulled else usable


def _noted(log: ThreadLog) -> tuple[str, str, str]:
    """The memory, the position and the transcript's fingerprint, from the thread's header."""
    memory, _, rest = (log.header.mirrored or "").partition(" ")
    position, _, fingerprint = rest.partition("\t")
    return memory, position, fingerprint


def _is_sibling(log: ThreadLog, record: Record, other_id: str | None) -> bool:
    other = log.entries.get(ROOT, other_id or "")
    return bool(other and other.record and other.record.parent_id == record.parent_id)


def _is_same(items: list[Item], others: list[Item]) -> bool:
    return [(i.key, i.digest) for i in items] == [(i.key, i.digest) for i in others]


def _records_after(log: ThreadLog, cursor: str | None, head: Record) -> Steps[list[Record]]:
    """Oldest first. Those that `keep_last` has hidden stay whole until the transcript has them."""
    entries = yield from log.scan_cached(ROOT, top=head.id, bottom=cursor or "")
    records = unfenced_records(
        entry.record
        for entry in entries
        if entry.record and not entry.void
        if cursor or not (entry.hidden and entry.record.delta_depths)
    )
    return records[::-1] or [head]


def _reapply_changes(
    state: SyncState, found: list[Any], items: list[Item], known: dict[bytes, Any]
) -> Steps[list[Any]]:
    """A foreign history stores no edits or removals, so after a restart plan them anew."""
    stored = as_items(found)
    keys = {item.key for item in items}
    last = max((index for index, item in enumerate(stored) if item.key in keys), default=None)
    if last is None:
        return found
    state.adopt(stored[: last + 1])
    state.replace([item for item in items if item.hidden or state.has_row(item.key)], 0)
    yield from state.send()
    return (yield from state.load(known))
