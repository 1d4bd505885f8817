"""One thread and its transcript: writing the thread's messages out, and taking changes in.

The thread's header notes the checkpoint that the transcript is in step with, its *position*. Row
ids follow from the checkpoints, so any worker can go on from there, and a repeat does no harm.
"""

from __future__ import annotations

from typing import Any

from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.reading import as_tuple
from langgraph_nappai.checkpoint.status import guess_status
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.checkpoint.writing import store_checkpoint
from langgraph_nappai.core.errors import OutdatedError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.layout import MIRRORED
from langgraph_nappai.format.records import ROOT, Record
from langgraph_nappai.history.session import Transcript
from langgraph_nappai.mirror import channel
from langgraph_nappai.mirror.channel import Step
from langgraph_nappai.mirror.foreign import ForeignTranscript
from langgraph_nappai.mirror.items import Item, as_items, loadable, repaired
from langgraph_nappai.mirror.sync_state import SyncState

_WITH_WRITES = " +"  # ends a position that includes the messages of the checkpoint's tasks


class Link:
    """It lives on the thread's log, which each method is handed. One call runs at a time."""

    def __init__(self, transcript: Transcript, memory: str, key: str) -> None:
        self.transcript = transcript
        self.memory = memory  # the identity of the chat memory that holds the transcript
        self._key = key
        self._state: SyncState | None = None

    @property
    def weight(self) -> int:
        return self._state.weight if self._state else 0

    def position(self, log: ThreadLog) -> str | None:
        """What went to another memory does not count: here its absence would pass for a clear."""
        memory, _, id = (log.header.mirrored or "").partition(" ")
        return id.removesuffix(_WITH_WRITES) if memory == self.memory else None

    def is_in_step(self, log: ThreadLog) -> bool:
        return log.head is None or self.position(log) == log.head.id

    def note(self, log: ThreadLog, position: str) -> Steps[None]:
        yield from log.set_note(MIRRORED, f"{self.memory} {position}")
        if self._state:
            self._state.position = position.removesuffix(_WITH_WRITES)

    def plan(self, codec: Codec, log: ThreadLog, step: Step | None) -> Steps[bool]:
        """Prepare the rows for a step that only appends, without opening the older messages."""
        state = self._current(log)
        if not (step and state) or state.length is None or step.record.parent_id != state.cursor:
            return False
        added = yield from channel.added(codec, log, self._key, step, state.length)
        items = as_items(added or (), () if step.record.delta_depths else state.digests)
        if added is None or any(state.knows(i.key) or i.key in state.digests for i in items):
            return False
        state.append(items, step.record.stamp)
        state.cursor = step.record.id
        return True

    def write_out(self, codec: Codec, log: ThreadLog, step: Step | None) -> Steps[None]:
        """Bring the transcript in step with the latest checkpoint."""
        while (head := log.head) and not log.gone and (step or not self.is_in_step(log)):
            state = self._current(log)
            if state is None:
                state, _ = yield from self._load(codec, log)
            planned = yield from self.plan(codec, log, step)
            due = [head]
            if state.cursor != head.id or (step and not planned):
                due = yield from _records_after(log, state.cursor, head)
                if step and step.record.id < (state.cursor or "") and not planned:
                    due.insert(0, step.record)  # an overlapping run overtook it
            yield from state.send()
            for record in due:
                if record.id != state.cursor:
                    messages = yield from channel.stored(codec, log, record, self._key)
                    state.replace(as_items(messages), record.stamp)
                    state.cursor = record.id
                    yield from state.send()
            yield from self.note(log, due[-1].id)
            step = None

    def write_out_tasks(self, codec: Codec, log: ThreadLog, entry: Entry) -> Steps[None]:
        """Add the messages that tasks wrote after the latest checkpoint, unless a person is due."""
        if entry.record and entry.id == self.position(log) and guess_status(entry) != "interrupted":
            state, _ = yield from self._load(codec, log)
            messages = yield from channel.stored(codec, log, entry.record, self._key)
            messages = yield from channel.with_task_writes(codec, log, entry, self._key, messages)
            state.replace(as_items(messages), entry.record.stamp)
            state.length = None
            yield from state.send()
            yield from self.note(log, entry.id + _WITH_WRITES)

    def write_missing(self, messages: list[Any]) -> Steps[None]:
        """Add what the transcript lacks of a thread whose checkpoints have expired."""
        state, self._state = SyncState(self.transcript, None), None
        yield from state.load({})
        state.append([item for item in as_items(messages) if not state.knows(item.key)], 0)
        yield from state.send()

    def take_in(
        self, codec: Codec, threads: Threads, log: ThreadLog, entry: Entry | None
    ) -> Steps[None]:
        """If others have changed the transcript, store a checkpoint with their messages."""
        moment = (entry.id, len(entry.writes)) if entry else ("", 0)
        state = self._current(log)
        if state and (state.is_taken_in or state.postponed_at == moment):
            changed = yield from state.has_changed()
            if not changed:
                return
        state, changed_messages = yield from self._load(codec, log)
        if not self.is_in_step(log):  # the memory turned out to be a new one
            yield from self.write_out(codec, log, None)
            state, changed_messages = yield from self._load(codec, log)
        if changed_messages is None:
            return
        head = (yield from as_tuple(codec, log, ROOT, entry)) if entry else None
        status = guess_status(entry) if entry else "finished"
        # A new checkpoint would end an unfinished run, so it waits unless that run was abandoned.
        ends_run = status == "finished" or not changed_messages or state.has_turn_from_elsewhere()
        may_store = ends_run or channel.is_between_steps(head, changed_messages)
        if status == "interrupted" or not may_store:
            state.postponed_at = moment
            return
        # Another worker stores its checkpoint before its rows, so look once more.
        _, latest = yield from threads.read(log.thread_id)
        writable = yield from threads.open_for_writing(log.thread_id)
        if writable is not log or (latest and latest.id) != (entry and entry.id):
            raise OutdatedError(f"thread {log.thread_id!r} keeps changing")
        before = yield from channel.stored(codec, log, entry and entry.record, self._key)
        put = channel.seed(self._key, before, changed_messages, head, ends_run)
        record, _ = yield from store_checkpoint(codec, log, put)
        threads.written(log)
        state.adopt(as_items(changed_messages))
        state.cursor, state.is_taken_in = record.id, True
        yield from self.note(log, record.id)

    def _current(self, log: ThreadLog) -> SyncState | None:
        """What is known of the transcript, unless another worker has written to it since."""
        state = self._state
        return state if state and state.position == self.position(log) else None

    def _load(self, codec: Codec, log: ThreadLog) -> Steps[tuple[SyncState, list[Any] | None]]:
        """Read the transcript whole. Also return its messages, if they differ from the thread's."""
        old = self._state
        if old is not None:
            yield from old.send()
        state = SyncState(self.transcript, self.position(log))
        base = (yield from log.recall(ROOT, state.position)) if state.position else None
        messages = yield from channel.stored(codec, log, base and base.record, self._key)
        with_writes = (log.header.mirrored or "").endswith(_WITH_WRITES)
        if base and with_writes:
            messages = yield from channel.with_task_writes(codec, log, base, self._key, messages)
        items = as_items(messages)
        known = {item.digest: message for item, message in zip(items, messages, strict=True)}
        found = yield from state.load(known)
        memory = yield from self.transcript.identity()
        if memory != self.memory:  # its table was dropped and made again
            self.memory, self._state = memory, None
            return (yield from self._load(codec, log))
        if old is None and isinstance(self.transcript, ForeignTranscript) and items:
            found = yield from _recall_changes(state, found, items, known)
        found = loadable(found, codec.inner.dumps_typed)
        state.adopt(items)
        state.length = None if with_writes else state.length
        self._state = state
        log.grew()
        usable = repaired(found)
        state.is_taken_in = any(_is_same(as_items(some), items) for some in (found, usable))
        return state, None if state.is_taken_in else usable


def _is_same(items: list[Item], others: list[Item]) -> bool:
    return [(i.key, i.digest) for i in items] == [(i.key, i.digest) for i in others]


def _records_after(log: ThreadLog, cursor: str | None, head: Record) -> Steps[list[Record]]:
    """Oldest first. Those that `keep_last` has hidden stay whole until the transcript has them."""
    entries = yield from log.scan_cached(ROOT, top=head.id, bottom=cursor or "")
    records = [
        entry.record
        for entry in reversed(entries)
        if entry.record and not entry.void
        if cursor or not (entry.hidden and entry.record.delta_depths)
    ]
    return records or [head]


def _recall_changes(
    state: SyncState, found: list[Any], items: list[Item], known: dict[bytes, Any]
) -> Steps[list[Any]]:
    """An append-only history forgets edits and removals, but a durable checkpoint has them."""
    stored = as_items(found)
    keys = {item.key for item in items}
    last = max((index for index, item in enumerate(stored) if item.key in keys), default=None)
    if last is None:
        return found
    state.adopt(stored[: last + 1])
    state.replace([item for item in items if item.hidden or state.knows(item.key)], 0)
    yield from state.send()
    return (yield from state.load(known))
