"""`history=`: keeping each thread's transcript in step with its root checkpoints, both ways.

The checkpoint is always stored first, and the transcript follows from it. A failure there
never breaks a run: the thread joins a backlog, and is replayed from its checkpoints later.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory

from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.reading import as_tuple
from langgraph_nappai.checkpoint.records import ROOT, Entry
from langgraph_nappai.checkpoint.status import status_of
from langgraph_nappai.checkpoint.storage import OutdatedError, Storage, ThreadLog, retrying
from langgraph_nappai.checkpoint.writing import Put, PutWrites, store_checkpoint
from langgraph_nappai.errors import NappaiError, StorageError
from langgraph_nappai.history import channel
from langgraph_nappai.history.backlog import LONGEST_PAUSE, Backlog, Overdue
from langgraph_nappai.history.channel import Step
from langgraph_nappai.history.foreign import ForeignTranscript, call
from langgraph_nappai.history.items import Item, describe, loadable, repaired
from langgraph_nappai.history.ledger import Ledger
from langgraph_nappai.history.memory import ChatHistory, ChatMemory
from langgraph_nappai.history.session import Transcript
from langgraph_nappai.shield import shielded
from langgraph_nappai.steps import DONE, Steps, outcome, run, together
from langgraph_nappai.turnstile import Turnstile

logger = logging.getLogger("langgraph_nappai")

HistoryFactory = Callable[[str], BaseChatMessageHistory]
_TURN_TIMEOUT = 30
_FLUSHED_AT_ONCE = 64
_WITH_WRITES = " +"  # ends a position that includes the messages of the checkpoint's tasks


class Link:
    """What this process knows of one thread's transcript."""

    def __init__(self, transcript: Transcript, memory: str) -> None:
        self.transcript = transcript
        self.memory = memory  # the identity of the chat memory that holds it
        self.ledger: Ledger | None = None

    @property
    def weight(self) -> int:
        return self.ledger.weight if self.ledger else 0


class Mirror:
    def __init__(self, factory: HistoryFactory, key: str, storage: Storage) -> None:
        if ChatMemory in getattr(factory, "__mro__", ()):
            raise TypeError("history must be an instance of a chat memory, not its class")
        if not isinstance(key, str):
            raise TypeError(f"messages_key must be a string, not {type(key).__name__}")
        if not callable(factory):
            raise TypeError(
                "history must be a chat memory, or a function from a session id to its history, "
                f"not a {type(factory).__name__}"
            )
        self._factory = factory
        # Format 1 noted a memory by this name, which another keyspace's may have too.
        self._old_name = factory._storage.name if isinstance(factory, ChatMemory) else "other:"
        self._key = key.strip()
        self._storage = storage
        self._turns = Turnstile()
        self._backlog = Backlog(lambda: run(self.flush()))
        self._cancelled_puts: set[Future[Any]] = set()

    def position(self, log: ThreadLog) -> str | None:
        """The checkpoint that the transcript is in step with.

        What went to another memory does not count: here its absence would pass for a clear.
        """
        name, _, id = (log.mirrored or "").partition(" ")
        return id.removesuffix(_WITH_WRITES) if log.ledger and name == log.ledger.memory else None

    def in_step(self, log: ThreadLog) -> bool:
        return log.head is None or self.position(log) == log.head.id

    def store(self, codec: Codec, log: ThreadLog, put: Put) -> Steps[None]:
        """Store a root checkpoint, then mirror it."""
        channel.check(self._key, put)
        thread_id = log.thread_id
        given = put.checkpoint["channel_values"].get(self._key, [])
        given = given.copy() if isinstance(given, list) else given
        self._storage.pinned.add(thread_id)
        try:
            try:
                storing = store_checkpoint(codec, log, put)
                record, appended = yield from shielded(storing, self._cancelled_puts)
            except BaseException as error:
                if isinstance(error, StorageError) or not isinstance(error, Exception):
                    self._backlog.add(thread_id, codec)  # the checkpoint may land all the same
                raise
            if self._key not in put.new_versions:
                given = []
            if not record.scheduled and self._key not in record.channels and put.run:
                logger.warning("history= found no %r in thread %r", self._key, thread_id)
            yield from self.catch_up(codec, log, Step(record, given, self._key in appended))
        finally:
            if self.in_step(log) or thread_id not in self._backlog.threads:
                self._storage.pinned.discard(thread_id)

    def expect_put(self, codec: Codec, log: ThreadLog, put: PutWrites) -> None:
        """A run may be cancelled between a task's writes and the checkpoint that takes them in."""
        is_latest = log.head is None or put.id >= log.head.id
        if is_latest and any(name == self._key for name, _ in put.writes):
            overdue = self._backlog.add(log.thread_id, codec)
            overdue.writes_after = max(overdue.writes_after, put.id)

    def catch_up(self, codec: Codec, log: ThreadLog, step: Step | None = None) -> Steps[None]:
        """Bring the transcript in step, or leave the thread in the backlog."""
        try:
            done = yield from self._leniently(codec, log, self._sync(codec, log, step))
        except BaseException:
            self._backlog.add(log.thread_id, codec)
            raise
        if not done:
            yield from self._put_off(codec, log)

    def refresh(
        self, codec: Codec, log: ThreadLog, entry: Entry | None
    ) -> Steps[tuple[ThreadLog, Entry | None]]:
        """The latest root entry, after taking in what has happened to the transcript."""
        steps = self._refresh(codec, log, entry)
        if entry is None:  # nothing to fall back on, and the thread must not start empty
            yield from self._in_turn(log.thread_id, steps)
        else:
            done = yield from self._leniently(codec, log, steps)
            if not done and not self.in_step(log):
                yield from self._put_off(codec, log)
        if log.head is (entry and entry.record):
            return log, entry
        return (yield from self._storage.read(log.thread_id, ROOT, None))

    def delete(self, thread_id: str, erase: Callable[[], Steps[None]]) -> Steps[None]:
        def both() -> Steps[None]:
            transcript = yield from self._open(thread_id)
            yield from transcript.clear()  # first, or a worker would refill the thread from it
            yield from erase()
            self._settle(thread_id)
            yield from transcript.clear()  # what a run that began in between has added

        return self._in_turn(thread_id, both())

    def flush(self) -> Steps[None]:
        def attempt(thread_id: str, overdue: Overdue) -> Steps[None]:
            log, entry = yield from self._storage.read(thread_id, ROOT, None, use=False)
            try:
                yield from self._in_turn(thread_id, self._sync(overdue.codec, log, None))
                yield from self._in_turn(thread_id, self._sync_writes(overdue, log, entry))
            except StorageError:
                yield from self._put_off(overdue.codec, log)
                raise

        def one(thread_id: str, overdue: Overdue) -> Steps[StorageError | None]:
            try:
                yield from retrying(lambda: attempt(thread_id, overdue))
            except StorageError as error:
                overdue.failures += 1
                return error
            return None

        for put in self._cancelled_puts.copy():
            with suppress(Exception):
                yield from outcome(put)
        # Sessions that keep failing come last, so that no other waits for their timeouts.
        due = sorted(self._backlog.threads.copy().items(), key=lambda pair: pair[1].failures)
        results = yield from together((one(*pair) for pair in due), _FLUSHED_AT_ONCE)
        if failures := [error for error in results if error]:
            raise StorageError(
                f"the transcripts of {len(failures)} threads are not yet stored: {failures[0]}"
            ) from failures[0]

    def close(self) -> Steps[None]:
        return self.flush() if self._backlog.close() else DONE

    def _sync(self, codec: Codec, log: ThreadLog, step: Step | None) -> Steps[None]:
        link = yield from self._link(log)
        overdue = self._backlog.threads.get(log.thread_id)
        if overdue and log.head is None and log.deleted_up_to in (None, overdue.deleted_up_to):
            yield from self._rescue(link, overdue.messages)
        was_behind = overdue or not (step or self.in_step(log))
        while (head := log.head) and not log.gone and (step or not self.in_step(log)):
            ledger = link.ledger
            if ledger is None or ledger.noted != self.position(log):
                ledger, _ = yield from self._load(codec, log, link)
            yield from ledger.send()
            appended = yield from self._try_append(codec, log, ledger, step)
            if appended:
                due = [head]
            else:
                entries = yield from log.scan(ROOT, top=head.id, bottom=ledger.cursor or "")
                due = [e.record for e in reversed(entries) if e.visible and e.record] or [head]
                if step and step.record.id < (ledger.cursor or ""):
                    due.insert(0, step.record)  # an overlapping run overtook it
            yield from ledger.send()
            for record in due:
                if record.id != ledger.cursor:
                    messages = yield from channel.stored(codec, log, record, self._key)
                    ledger.replace(describe(messages), record.stamp)
                    ledger.cursor = record.id
                    yield from ledger.send()
            yield from self._note(log, link, ledger, due[-1].id)
            step = None
        if was_behind:
            yield from log.pin(False)
        if not (overdue := self._backlog.threads.get(log.thread_id)):
            return
        if overdue.writes_after and overdue.writes_after >= (log.head.id if log.head else ""):
            overdue.skip_until = 0
            self._storage.pinned.discard(log.thread_id)
        else:
            self._settle(log.thread_id)

    def _sync_writes(self, overdue: Overdue, log: ThreadLog, entry: Entry | None) -> Steps[None]:
        """Add the messages that tasks wrote after the latest checkpoint, unless a person is due."""
        codec, link = overdue.codec, log.ledger
        if (
            entry
            and entry.record
            and entry.id == overdue.writes_after == self.position(log)
            and not any(writes.trouble == "interrupted" for writes in entry.writes)
        ):
            ledger, _ = yield from self._load(codec, log, link)
            messages = yield from channel.stored(codec, log, entry.record, self._key)
            messages = yield from channel.with_task_writes(codec, log, entry, self._key, messages)
            ledger.replace(describe(messages), entry.record.stamp)
            ledger.length = None
            yield from ledger.send()
            yield from log.note_mirrored(f"{link.memory} {entry.id}{_WITH_WRITES}")
        self._settle(log.thread_id)

    def _rescue(self, link: Link, messages: list[Any]) -> Steps[None]:
        """Add what the transcript lacks of a thread whose checkpoints have expired."""
        if messages:
            ledger, link.ledger = Ledger(link.transcript, None), None
            yield from ledger.load({})
            ledger.append([item for item in describe(messages) if not ledger.knows(item.key)], 0)
            yield from ledger.send()

    def _try_append(
        self, codec: Codec, log: ThreadLog, ledger: Ledger, step: Step | None
    ) -> Steps[bool]:
        """The usual step, whose cost must not grow with the conversation."""
        if step is None or ledger.length is None or step.record.parent_id != ledger.cursor:
            return False
        added = yield from channel.added(codec, log, self._key, step, ledger.length)
        items = describe(added or (), () if step.record.replays else ledger.state)
        if added is None or any(ledger.knows(i.key) or i.key in ledger.state for i in items):
            return False
        ledger.append(items, step.record.stamp)
        ledger.cursor = step.record.id
        return True

    def _refresh(self, codec: Codec, log: ThreadLog, entry: Entry | None) -> Steps[None]:
        record = entry and entry.record
        yield from self._sync(codec, log, None)
        if log.gone or log.head is not record:
            return
        moment = (record and record.id, entry and len(entry.writes))
        link: Link = log.ledger
        ledger = link.ledger
        if ledger and ledger.noted == self.position(log) and ledger.put_off in ((), moment):
            changed = yield from ledger.has_changed()
            if not changed:
                return
        ledger, news = yield from self._load(codec, log, link)
        if not self.in_step(log):  # the memory turned out to be a new one
            yield from self._sync(codec, log, None)
            ledger, news = yield from self._load(codec, log, link)
        if news is None:
            return
        head = (yield from as_tuple(codec, log, ROOT, entry)) if entry else None
        status = status_of(record, entry) if entry and record else "finished"
        # News would end an unfinished run, so it waits, unless that run has been left behind.
        ends_run = status == "finished" or not news or ledger.has_turn_from_elsewhere()
        if status == "interrupted" or not (ends_run or channel.is_between_steps(head, news)):
            ledger.put_off = moment
            return
        # Another worker stores its checkpoint before its rows, so look once more.
        _, now = yield from self._storage.read(log.thread_id, ROOT, None)
        if (now and now.id) != (entry and entry.id):
            raise OutdatedError(f"thread {log.thread_id!r} keeps changing")
        seed = channel.seed(self._key, news, head, ends_run)
        seeded, _ = yield from store_checkpoint(codec, log, seed)
        ledger.adopt(describe(news))
        ledger.cursor, ledger.put_off = seeded.id, ()
        yield from self._note(log, link, ledger, seeded.id)

    def _load(
        self, codec: Codec, log: ThreadLog, link: Link
    ) -> Steps[tuple[Ledger, list[Any] | None]]:
        """A new ledger, and the messages that should replace the mirrored ones, if any should."""
        old = link.ledger
        if old is not None:
            yield from old.send()
        ledger = Ledger(link.transcript, self.position(log))
        base = (yield from log.recall(ROOT, ledger.noted)) if ledger.noted else None
        state = yield from channel.stored(codec, log, base and base.record, self._key)
        with_writes = base and (log.mirrored or "").endswith(_WITH_WRITES)
        if base and with_writes:
            state = yield from channel.with_task_writes(codec, log, base, self._key, state)
        items = describe(state)
        known = {item.digest: message for item, message in zip(items, state, strict=True)}
        view = yield from ledger.load(known)
        memory = yield from link.transcript.identity()
        if memory != link.memory:  # its table was dropped and made again
            link.memory, link.ledger = memory, None
            return (yield from self._load(codec, log, link))
        if old is None and isinstance(link.transcript, ForeignTranscript) and items:
            view = yield from _recall_changes(ledger, view, items, known)
        view = loadable(view, codec.inner.dumps_typed)
        ledger.adopt(items)
        ledger.length = None if with_writes else ledger.length
        ledger.put_off = None  # nothing is taken in yet
        link.ledger = ledger
        log.grew()
        for messages in (view, news := repaired(view)):
            if [(i.key, i.digest) for i in describe(messages)] == [
                (i.key, i.digest) for i in items
            ]:
                ledger.put_off = ()
                return ledger, None
        return ledger, news

    def _link(self, log: ThreadLog) -> Steps[Link]:
        link: Link | None = log.ledger
        if link is None:
            transcript = yield from self._open(log.thread_id)
            memory = yield from transcript.identity()
            link = log.ledger = log.ledger or Link(transcript, memory)
        name, _, id = (log.mirrored or "").partition(" ")
        if name == self._old_name != link.memory:
            _, _, last_write = yield from link.transcript.load()
            if last_write:  # it has the session, or has cleared it, so it is the memory meant
                yield from log.note_mirrored(f"{link.memory} {id}")
        return link

    def _note(self, log: ThreadLog, link: Link, ledger: Ledger, id: str) -> Steps[None]:
        yield from log.note_mirrored(f"{link.memory} {id}")
        ledger.noted = id

    def _open(self, thread_id: str) -> Steps[Transcript]:
        if isinstance(self._factory, ChatMemory):
            return self._factory(thread_id)._session
        history = yield from call(lambda: self._factory(thread_id))
        if isinstance(history, ChatHistory):
            return history._session
        return ForeignTranscript(history, thread_id)

    def _in_turn(self, thread_id: str, steps: Steps[None]) -> Steps[None]:
        deadlocks = yield from self._turns.would_deadlock(thread_id)
        if deadlocks:  # so go ahead, as another process would
            return (yield from steps)
        try:
            yield from self._turns.enter(thread_id, _TURN_TIMEOUT)
        except TimeoutError:
            raise StorageError(f"the transcript of thread {thread_id!r} stays busy") from None
        try:
            yield from steps
        finally:
            self._turns.leave(thread_id)

    def _leniently(self, codec: Codec, log: ThreadLog, steps: Steps[None]) -> Steps[bool]:
        began, overdue = time.monotonic(), self._backlog.threads.get(log.thread_id)
        deadlocks = yield from self._turns.would_deadlock(log.thread_id)
        if deadlocks or (overdue and began < overdue.skip_until):
            return False
        try:
            yield from self._in_turn(log.thread_id, steps)
        except OutdatedError:
            raise
        except StorageError as error:
            # A failure that took a timeout to show must not be paid for at every step.
            if (took := time.monotonic() - began) > 1:
                overdue = self._backlog.add(log.thread_id, codec)
                overdue.skip_until = time.monotonic() + min(3 * took, LONGEST_PAUSE)
            logger.warning("thread %r goes on without its transcript: %s", log.thread_id, error)
            return False
        return True

    def _put_off(self, codec: Codec, log: ThreadLog) -> Steps[None]:
        """Leave a thread in the backlog, and keep what its transcript is to be made from."""
        overdue = self._backlog.add(log.thread_id, codec)
        self._storage.pinned.add(log.thread_id)
        with suppress(NappaiError):  # each retry tries this again
            if log.head:
                overdue.messages = yield from channel.stored(codec, log, log.head, self._key)
                overdue.deleted_up_to = log.deleted_up_to
                yield from log.pin(True)

    def _settle(self, thread_id: str) -> None:
        if self._backlog.threads.pop(thread_id, None):
            self._storage.pinned.discard(thread_id)


def _recall_changes(
    ledger: Ledger, view: list[Any], items: list[Item], known: dict[bytes, Any]
) -> Steps[list[Any]]:
    """An append-only history forgets edits and removals, but a durable checkpoint has them."""
    stored = describe(view)
    keys = {item.key for item in items}
    last = max((index for index, item in enumerate(stored) if item.key in keys), default=None)
    if last is None:
        return view
    ledger.adopt(stored[: last + 1])
    ledger.replace([item for item in items if item.hidden or ledger.knows(item.key)], 0)
    yield from ledger.send()
    return (yield from ledger.load(known))
