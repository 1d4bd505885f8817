"""`history=`: keeping each thread's transcript in step with its root checkpoints, both ways.

The checkpoint is always stored first, and the transcript follows from it. A failure there
never breaks a run: the thread joins a backlog, and is replayed from its checkpoints later.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from langchain_core.chat_history import BaseChatMessageHistory

from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.reading import as_tuple
from langgraph_nappai.checkpoint.records import ROOT, Entry, Record
from langgraph_nappai.checkpoint.status import status_of
from langgraph_nappai.checkpoint.storage import OutdatedError, Storage, ThreadLog, retrying
from langgraph_nappai.checkpoint.writing import Put, store_checkpoint
from langgraph_nappai.errors import StorageError
from langgraph_nappai.history import channel
from langgraph_nappai.history.foreign import ForeignTranscript, call
from langgraph_nappai.history.items import Item, describe, repaired
from langgraph_nappai.history.ledger import Ledger
from langgraph_nappai.history.memory import ChatHistory, ChatMemory
from langgraph_nappai.history.session import Transcript
from langgraph_nappai.steps import DONE, Steps, run
from langgraph_nappai.turnstile import Turnstile

logger = logging.getLogger("langgraph_nappai")

HistoryFactory = Callable[[str], BaseChatMessageHistory]
_TURN_TIMEOUT = 30
_LONGEST_PAUSE = 30


class Step(NamedTuple):
    """A put that has just been stored, with the messages as the graph handed them over."""

    record: Record
    given: Any
    only_grew: bool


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
        self._name = factory._storage.name if isinstance(factory, ChatMemory) else "other:"
        self._key = key.strip()
        self._storage = storage
        self._turns = Turnstile()
        self._backlog: dict[str, Codec] = {}
        self._quiet_until = 0.0
        self._guard = threading.Lock()
        self._timer: threading.Timer | None = None
        self._closed = False

    def position(self, log: ThreadLog) -> str | None:
        """The checkpoint that the transcript is in step with.

        What went to another memory does not count: here its absence would pass for a clear.
        """
        name, _, id = (log.mirrored or "").partition(" ")
        return id if name == self._name else None

    def in_step(self, log: ThreadLog) -> bool:
        return log.head is None or self.position(log) == log.head.id

    def store(self, codec: Codec, log: ThreadLog, put: Put) -> Steps[None]:
        """Store a root checkpoint, then mirror it."""
        channel.check(self._key, put)
        given = put.checkpoint["channel_values"].get(self._key, [])
        given = given.copy() if isinstance(given, list) else given
        self._storage.pinned.add(log.thread_id)
        try:
            record, appended = yield from store_checkpoint(codec, log, put)
            if self._key not in put.new_versions:
                given = []
            if not record.scheduled and self._key not in record.channels and put.run:
                logger.warning("history= found no %r in thread %r", self._key, log.thread_id)
            yield from self.catch_up(codec, log, Step(record, given, self._key in appended))
        finally:
            if log.thread_id not in self._backlog:
                self._storage.pinned.discard(log.thread_id)

    def catch_up(self, codec: Codec, log: ThreadLog, step: Step | None = None) -> Steps[None]:
        """Bring the transcript in step, or leave the thread in the backlog."""
        done = False
        try:
            done = yield from self._leniently(log, self._sync(codec, log, step))
        finally:
            if not done:
                self._put_off(codec, log.thread_id)

    def refresh(
        self, codec: Codec, log: ThreadLog, entry: Entry | None
    ) -> Steps[tuple[ThreadLog, Entry | None]]:
        """The latest root entry, after taking in what has happened to the transcript."""
        steps = self._refresh(codec, log, entry)
        if entry is None:  # nothing to fall back on, and the thread must not start empty
            yield from self._in_turn(log.thread_id, steps)
        elif not (yield from self._leniently(log, steps)) and not self.in_step(log):
            self._put_off(codec, log.thread_id)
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
        def attempt(thread_id: str, codec: Codec) -> Steps[None]:
            log, _ = yield from self._storage.read(thread_id, ROOT, None, use=False)
            yield from self._in_turn(thread_id, self._sync(codec, log, None))

        failure = None
        for thread_id, codec in self._backlog.copy().items():
            began = time.monotonic()
            try:
                yield from retrying(lambda: attempt(thread_id, codec))  # noqa: B023
            except StorageError as error:
                failure = error
                if time.monotonic() - began > 1:
                    break  # every other thread would wait as long
        if failure is not None:
            raise StorageError(
                f"the transcripts of {len(self._backlog)} threads are not yet stored: {failure}"
            ) from failure
        self._quiet_until = 0.0

    def close(self) -> Steps[None]:
        with self._guard:
            was_closed, self._closed = self._closed, True
            if self._timer is not None:
                self._timer.cancel()
        return DONE if was_closed else self.flush()

    def _sync(self, codec: Codec, log: ThreadLog, step: Step | None) -> Steps[None]:
        while (head := log.head) and not log.gone and (step or not self.in_step(log)):
            ledger = log.ledger
            if ledger is None or ledger.noted != self.position(log):
                ledger, _ = yield from self._load(codec, log)
            yield from ledger.send()
            if step and self._try_append(ledger, step):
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
            yield from self._note(log, ledger, due[-1].id)
            step = None
        self._settle(log.thread_id)

    def _try_append(self, ledger: Ledger, step: Step) -> bool:
        """The usual step, whose cost must not grow with the conversation."""
        if ledger.length is None or step.record.parent_id != ledger.cursor:
            return False
        added = channel.added(step.given, step.only_grew, ledger.length)
        items = describe(added or (), ledger.state)
        if added is None or any(ledger.knows(item.key) for item in items):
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
        ledger = log.ledger
        if (
            ledger is not None
            and ledger.noted == self.position(log)
            and ledger.put_off in ((), moment)
            and not (yield from ledger.has_changed())
        ):
            return
        ledger, news = yield from self._load(codec, log)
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
        yield from self._note(log, ledger, seeded.id)

    def _load(self, codec: Codec, log: ThreadLog) -> Steps[tuple[Ledger, list[Any] | None]]:
        """A new ledger, and the messages that should replace the mirrored ones, if any should."""
        old: Ledger | None = log.ledger
        if old is not None:
            yield from old.send()
        transcript = old.transcript if old else (yield from self._open(log.thread_id))
        ledger = Ledger(transcript, self.position(log))
        base = (yield from log.recall(ROOT, ledger.noted)) if ledger.noted else None
        state = yield from channel.stored(codec, log, base and base.record, self._key)
        items = describe(state)
        known = {item.digest: message for item, message in zip(items, state, strict=True)}
        view = yield from ledger.load(known)
        if old is None and isinstance(transcript, ForeignTranscript) and items:
            view = yield from _recall_changes(ledger, view, items, known)
        ledger.adopt(items)
        ledger.put_off = None  # nothing is taken in yet
        log.ledger = ledger
        log.grew()
        for messages in (view, news := repaired(view)):
            if [(i.key, i.digest) for i in describe(messages)] == [
                (i.key, i.digest) for i in items
            ]:
                ledger.put_off = ()
                return ledger, None
        return ledger, news

    def _note(self, log: ThreadLog, ledger: Ledger, id: str) -> Steps[None]:
        yield from log.note_mirrored(f"{self._name} {id}")
        ledger.noted = id

    def _open(self, thread_id: str) -> Steps[Transcript]:
        if isinstance(self._factory, ChatMemory):
            return self._factory(thread_id)._session
        history = yield from call(lambda: self._factory(thread_id))
        if isinstance(history, ChatHistory):
            return history._session
        return ForeignTranscript(history, thread_id)

    def _in_turn(self, thread_id: str, steps: Steps[None]) -> Steps[None]:
        try:
            yield from self._turns.enter(thread_id, _TURN_TIMEOUT)
        except TimeoutError:
            raise StorageError(f"the transcript of thread {thread_id!r} stays busy") from None
        try:
            yield from steps
        finally:
            self._turns.leave(thread_id)

    def _leniently(self, log: ThreadLog, steps: Steps[None]) -> Steps[bool]:
        began = time.monotonic()
        if began < self._quiet_until:
            return False
        try:
            yield from self._in_turn(log.thread_id, steps)
        except OutdatedError:
            raise
        except StorageError as error:
            # A failure that took a timeout to show must not be paid for at every step.
            if (took := time.monotonic() - began) > 1:
                self._quiet_until = time.monotonic() + min(3 * took, _LONGEST_PAUSE)
            logger.warning("thread %r goes on without its transcript: %s", log.thread_id, error)
            return False
        return True

    def _put_off(self, codec: Codec, thread_id: str) -> None:
        self._backlog[thread_id] = codec
        self._storage.pinned.add(thread_id)
        self._retry_after(1)

    def _settle(self, thread_id: str) -> None:
        if self._backlog.pop(thread_id, None):
            self._storage.pinned.discard(thread_id)

    def _retry_after(self, pause: float) -> None:
        with self._guard:
            if self._backlog and not self._closed and not (self._timer and self._timer.is_alive()):
                self._timer = threading.Timer(pause, self._retry, [pause])
                self._timer.daemon = True
                self._timer.start()

    def _retry(self, pause: float) -> None:
        try:
            run(self.flush())
        except StorageError as error:
            logger.warning("%s", error)
        finally:
            self._timer = None
            self._retry_after(min(2 * pause, _LONGEST_PAUSE))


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
