"""When a transcript is written and read, and what happens if that fails.

The checkpoint is always stored first, and the transcript follows from it. A failure there
never breaks a run: the thread joins a backlog, and is replayed from its checkpoints later.
Until then it is *pinned*: its checkpoints neither expire nor are evicted.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory

from langgraph_nappai.checkpoint.hooks import TranscriptHooks
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.status import how_it_stopped
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.checkpoint.writing import PutRequest, WritesRequest, store_checkpoint
from langgraph_nappai.core.errors import NappaiError, OutdatedError, StorageError
from langgraph_nappai.core.keyed_lock import KeyedLock
from langgraph_nappai.core.shield import shielded
from langgraph_nappai.core.steps import DONE, Steps, outcome, retrying, run, together
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Record
from langgraph_nappai.history.memory import ChatHistory, ChatMemory
from langgraph_nappai.history.session import Transcript
from langgraph_nappai.mirror import channel
from langgraph_nappai.mirror.backlog import LONGEST_PAUSE, Backlog, BacklogEntry
from langgraph_nappai.mirror.channel import StoredPut
from langgraph_nappai.mirror.foreign import ForeignTranscript, call
from langgraph_nappai.mirror.thread_mirror import HandoverError, ThreadMirror

logger = logging.getLogger("langgraph_nappai")

HistoryFactory = Callable[[str], BaseChatMessageHistory]
_BUSY_TIMEOUT = 30
_FLUSHED_AT_ONCE = 64


class Mirror(TranscriptHooks):
    has_memory = True

    def __init__(self, factory: HistoryFactory, key: str, threads: Threads) -> None:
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
        self._memory = factory if isinstance(factory, ChatMemory) else None
        self._key = key.strip()
        self._threads = threads
        self._busy = KeyedLock()
        self._backlog = Backlog(lambda due: run(self._flush(due)))
        self._cancelled_puts: set[Future[Any]] = set()

    def needed_from(self, log: ThreadLog) -> str | None:
        mirror: ThreadMirror | None = log.transcript
        if log.head is None or (mirror and mirror.is_synced(log)):
            return None
        return (mirror and mirror.position(log)) or ""

    def store(self, codec: Codec, log: ThreadLog, put: PutRequest) -> Steps[Record]:
        channel.check(self._key, put)
        thread_id, is_new = log.thread_id, self._key in put.new_versions
        given = put.checkpoint["channel_values"].get(self._key, []) if is_new else []
        given = given.copy() if isinstance(given, list) else given
        self._threads.pinned.add(thread_id)
        try:
            storing = store_checkpoint(codec, log, put)
            record, appended = yield from shielded(storing, self._cancelled_puts)
        except BaseException as error:
            if isinstance(error, StorageError) or not isinstance(error, Exception):
                self._backlog.add(thread_id, codec.serde)  # it may be stored all the same
            elif thread_id not in self._backlog.threads:
                self._threads.pinned.discard(thread_id)
            raise
        if not record.scheduled and self._key not in record.channels and put.run:
            logger.warning("history= found no %r in thread %r", self._key, thread_id)
        # Under the lock, whoever ends the run or releases the lock writes the whole turn at once.
        may_defer = bool(record.grant and record.scheduled and put.run)
        stored = StoredPut(record, given, self._key in appended, may_defer)
        yield from self.catch_up(codec, log, stored)
        return record

    def store_writes(
        self, codec: Codec, log: ThreadLog, request: WritesRequest, storing: Steps[None]
    ) -> Steps[None]:
        is_latest = log.head is None or request.id >= log.head.id
        if is_latest and any(name == self._key for name, _ in request.writes):
            # The run may be cancelled before these messages are in a checkpoint.
            behind = self._backlog.add(log.thread_id, codec.serde)
            behind.writes_after = max(behind.writes_after, request.id)
        yield from storing
        if request.hold and how_it_stopped(request.writes, request.task_id):
            request.hold.fence(log)  # a holder that has lost the lock must not write its turn
            yield from self.catch_up(codec, log)

    def before_unlock(self, thread_id: str) -> Steps[None]:
        behind = self._backlog.threads.get(thread_id)
        if behind and behind.is_deferred:
            with suppress(StorageError):  # it stays in the backlog
                # If the lock was lost, the cached head may be one that the next holder has fenced.
                log, _ = yield from self._threads.read(thread_id, use=False)
                yield from self.catch_up(log.codec(behind.serde), log)

    def refresh(
        self, codec: Codec, log: ThreadLog, entry: Entry | None, starts_run: bool
    ) -> Steps[tuple[ThreadLog, Entry | None]]:
        record = entry and entry.record

        def push_and_pull() -> Steps[None]:
            with suppress(HandoverError):  # the lock's new holder will see to the transcript
                mirror = yield from self._write(codec, log)
                # A run needs the whole transcript in any case, to tell which messages are new.
                is_untouched = False if starts_run else (yield from mirror.is_untouched(log))
                if not (is_untouched or log.gone) and log.head is record:
                    yield from mirror.pull(codec, self._threads, log, entry)
                if starts_run and entry and log.head is record and mirror.has_announced_rows(log):
                    yield from mirror.push_task_writes(codec, log, entry)

        if entry is None:  # a failure must be raised, or the thread would start empty
            yield from self._exclusively(log.thread_id, push_and_pull())
        else:
            done = yield from self._best_effort(codec, log, push_and_pull())
            if not done and self.needed_from(log) is not None:
                yield from self._retry_later(codec, log)
        if log.head is record:
            return log, entry
        return (yield from self._threads.read(log.thread_id))

    def delete(self, thread_id: str, erase: Callable[[], Steps[None]]) -> Steps[None]:
        def both() -> Steps[None]:
            transcript = yield from self._open(thread_id)
            yield from transcript.clear()  # first, or a worker would refill the thread from it
            yield from erase()
            self._leave_backlog(thread_id)
            yield from transcript.clear()  # what a run that began in between has added

        return self._exclusively(thread_id, both())

    def has_transcript(self, thread_id: str) -> Steps[bool]:
        if self._memory is None:
            return True
        newest = yield from self._memory(thread_id)._session.newest()
        return bool(newest.ticks)

    def backlog(self) -> int:
        return sum(entry.has_failed for entry in self._backlog.threads.copy().values())

    def flush(self) -> Steps[None]:
        for put in self._cancelled_puts.copy():
            with suppress(Exception):
                yield from outcome(put)
        yield from self._flush(self._backlog.threads.copy())

    def close(self) -> Steps[None]:
        return self.flush() if self._backlog.close() else DONE

    def _flush(self, due: dict[str, BacklogEntry]) -> Steps[None]:
        # Sessions that keep failing come last, so that no other waits for their timeouts.
        names = sorted(due, key=lambda name: due[name].failures)
        attempts = (self._try_to_flush(name, due[name]) for name in names)
        results = yield from together(attempts, _FLUSHED_AT_ONCE)
        if failures := [error for error in results if error]:
            raise StorageError(
                f"the transcripts of {len(failures)} threads are not yet stored: {failures[0]}"
            ) from failures[0]

    def _try_to_flush(self, thread_id: str, behind: BacklogEntry) -> Steps[StorageError | None]:
        def write(codec: Codec, log: ThreadLog, entry: Entry | None) -> Steps[None]:
            mirror = yield from self._write(codec, log)
            if entry and entry.id == behind.writes_after:
                yield from mirror.push_task_writes(codec, log, entry)
            if mirror.is_synced(log):
                self._leave_backlog(thread_id)

        def attempt() -> Steps[None]:
            log, entry = yield from self._threads.read(thread_id, use=False)
            codec = log.codec(behind.serde)
            try:
                yield from self._exclusively(thread_id, write(codec, log, entry))
            except StorageError:
                yield from self._retry_later(codec, log)
                raise

        try:
            yield from retrying(attempt)
        except StorageError as error:
            behind.failures += 1
            return error
        return None

    def catch_up(self, codec: Codec, log: ThreadLog, put: StoredPut | None = None) -> Steps[None]:
        try:
            done = yield from self._best_effort(codec, log, self._write(codec, log, put))
        except BaseException:
            self._backlog.add(log.thread_id, codec.serde)
            raise
        if not done:
            yield from self._retry_later(codec, log)

    def _write(
        self, codec: Codec, log: ThreadLog, put: StoredPut | None = None
    ) -> Steps[ThreadMirror]:
        """Sync the transcript or, if the write may be deferred, only plan its rows."""
        if log.transcript is None:
            log.transcript = yield from self._new_thread_mirror(log)
        mirror: ThreadMirror = log.transcript
        thread_id = log.thread_id
        behind = self._backlog.threads.get(thread_id)
        if put and put.may_defer and self._memory and not _has_stopped(log, put.record):
            planned = yield from mirror.plan(codec, log, put)
            if planned:
                self._backlog.add(thread_id, codec.serde).is_deferred = True
                self._memory._deferred[thread_id] = partial(self.before_unlock, thread_id)
                return mirror
        # If the checkpoints expired in an outage, the backlog has the only copy of the messages.
        has_expired = behind and log.head is None and behind.messages
        if behind and has_expired and log.header.deleted_up_to in (None, behind.deleted_up_to):
            yield from mirror.push_missing(behind.messages)
        was_behind = behind or not (put or mirror.is_synced(log))
        yield from mirror.push(codec, log, put)
        if was_behind:
            yield from self._threads.pin(log, False)
        behind, head_id = self._backlog.threads.get(thread_id), log.head.id if log.head else ""
        self._leave_backlog(thread_id)
        # Messages that tasks wrote after the latest checkpoint are still to be written.
        if behind and behind.writes_after and behind.writes_after >= head_id:
            self._backlog.add(thread_id, codec.serde).writes_after = behind.writes_after
        return mirror

    def _new_thread_mirror(self, log: ThreadLog) -> Steps[ThreadMirror]:
        transcript = yield from self._open(log.thread_id)
        memory = yield from transcript.identity()
        mirror = ThreadMirror(transcript, memory, self._key, self._threads.locks)
        name, _, position = (log.header.mirrored or "").partition("\t")[0].partition(" ")
        # Format 1 knew a memory by its table's name, which another keyspace's may have too.
        if name == (self._memory._backend.name if self._memory else "other:") != memory:
            _, _, last_write = yield from transcript.load()
            if last_write:  # it has the session, or has cleared it, so it is the memory meant
                yield from mirror.save_position(log, position)
        return mirror

    def _open(self, thread_id: str) -> Steps[Transcript]:
        if self._memory:
            return self._memory(thread_id)._session
        history = yield from call(lambda: self._factory(thread_id))
        if isinstance(history, ChatHistory):
            return history._session
        return ForeignTranscript(history, thread_id)

    def _exclusively(self, thread_id: str, steps: Steps[Any]) -> Steps[Any]:
        deadlocks = yield from self._busy.would_deadlock(thread_id)
        if deadlocks:  # go ahead without the lock, as another process would
            return (yield from steps)
        try:
            yield from self._busy.enter(thread_id, _BUSY_TIMEOUT)
        except TimeoutError:
            raise StorageError(f"the transcript of thread {thread_id!r} stays busy") from None
        try:
            yield from steps
        finally:
            self._busy.leave(thread_id)

    def _best_effort(self, codec: Codec, log: ThreadLog, steps: Steps[Any]) -> Steps[bool]:
        """Run `steps` unless the memory fails or is known to hang, and say whether they ran."""
        began, behind = time.monotonic(), self._backlog.threads.get(log.thread_id)
        deadlocks = yield from self._busy.would_deadlock(log.thread_id)
        if deadlocks or (behind and began < behind.skip_until):
            return False
        try:
            yield from self._exclusively(log.thread_id, steps)
        except OutdatedError:
            raise
        except StorageError as error:
            # A failure that took a timeout to show must not be paid for at every put.
            if (took := time.monotonic() - began) > 1:
                behind = self._backlog.add(log.thread_id, codec.serde)
                behind.skip_until = time.monotonic() + min(3 * took, LONGEST_PAUSE)
            logger.warning("thread %r goes on without its transcript: %s", log.thread_id, error)
            return False
        return True

    def _retry_later(self, codec: Codec, log: ThreadLog) -> Steps[None]:
        """Leave a thread in the backlog, and keep what its transcript is to be made from."""
        behind = self._backlog.add(log.thread_id, codec.serde)
        behind.has_failed = True
        self._threads.pinned.add(log.thread_id)
        with suppress(NappaiError):  # each retry tries this again
            if log.head:
                behind.messages = yield from channel.stored(codec, log, log.head, self._key)
                behind.deleted_up_to = log.header.deleted_up_to
                yield from self._threads.pin(log, True)

    def _leave_backlog(self, thread_id: str) -> None:
        self._backlog.threads.pop(thread_id, None)
        self._threads.pinned.discard(thread_id)
        if self._memory:
            self._memory._deferred.pop(thread_id, None)


def _has_stopped(log: ThreadLog, record: Record) -> bool:
    """A task's interrupt or error can be stored before its checkpoint is."""
    entry = log.entries.get(ROOT, record.id)
    return entry is None or any(writes.stopped for writes in entry.writes)
