"""When a transcript is written and read, and what happens if that fails.

The holder of a thread *absorbs* what others did to the transcript when it begins, and *projects*
its checkpoints onto the transcript once they count. A failure there never breaks a run: the thread
joins a backlog, and is projected later. Until then it is *pinned*, and does not expire.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.backend import Hold, Thread
from langgraph_nappai.checkpoint.turns import Turn, Turns
from langgraph_nappai.checkpoint.writing import PutRequest, add_checkpoint
from langgraph_nappai.core.concurrency import KeyedLock
from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.core.private import has_work
from langgraph_nappai.core.steps import DONE, Steps, run, together
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Record
from langgraph_nappai.history.memory import ChatHistory, ChatMemory
from langgraph_nappai.history.session import Session, Transcript
from langgraph_nappai.mirror import channel, left_calls
from langgraph_nappai.mirror.backlog import LONGEST_PAUSE, Backlog, BacklogEntry
from langgraph_nappai.mirror.channel import StoredPut
from langgraph_nappai.mirror.foreign import ForeignTranscript, call
from langgraph_nappai.mirror.thread_mirror import ThreadMirror, noted

logger = logging.getLogger("langgraph_nappai")

HistoryFactory = Callable[[str], BaseChatMessageHistory]
_FLUSHED_AT_ONCE = 64


class Mirror:
    def __init__(
        self, factory: HistoryFactory, key: str, turns: Turns, serde: SerializerProtocol
    ) -> None:
        if ChatMemory in getattr(factory, "__mro__", ()):
            raise TypeError("history must be an instance of a chat memory, not its class")
        if not isinstance(key, str):
            raise TypeError(f"messages_key must be a string, not {type(key).__name__}")
        if not callable(factory):
            raise TypeError(
                "history must be a chat memory, or a function from a session id to its history, "
                f"not a {type(factory).__name__}"
            )
        self.memory = factory if isinstance(factory, ChatMemory) else None
        # A transcript may be added to without a run, so a thread's labels get time to spare.
        self.kept_for = 2 * self.memory.backend.ttl if self.memory else 0
        if self.memory:
            self.memory.keys_for(serde)
        self._serde = serde
        self._factory = factory
        self._key = key.strip()
        self._turns = turns
        self._busy: KeyedLock[object] = KeyedLock()
        self._backlog = Backlog(lambda: run(self.flush(gives_way=True)))

    def absorb(self, codec: Codec, hold: Hold) -> Steps[None]:
        """Catch up, and store a checkpoint if others have changed the transcript."""

        def both() -> Steps[None]:
            mirror = yield from self._project(codec, hold)
            yield from mirror.absorb(codec, hold)

        if hold.thread.latest is None:  # a failure must be raised, or the chat would start empty
            return both()
        return self._best_effort(codec, hold, both())

    def messages_of(self, thread: Thread, put: PutRequest) -> Any:
        """What `plan` needs of a put, before a node can change it."""
        channel.check(self._key, put)
        values, versions = put.checkpoint["channel_values"], put.checkpoint["channel_versions"]
        if put.is_by_run and versions and self._key not in versions and not has_work(values):
            logger.warning("history= found no %r in thread %r", self._key, thread.id)
        given = values.get(self._key, []) if self._key in put.new_versions else []
        return given.copy() if isinstance(given, list) else given

    def plan(
        self, codec: Codec, thread: Thread, record: Record, given: Any, appended: set[str]
    ) -> Steps[None]:
        """Prepare a put's rows while its messages are at hand. This writes nothing."""
        mirror: ThreadMirror | None = thread.transcript
        put = StoredPut(record, given, self._key in appended)
        if mirror:
            with suppress(TimeoutError):  # then the put is compared in full when it is projected
                yield from self._exclusively(thread, mirror.plan(codec, thread, put), 0)

    def project(self, codec: Codec, hold: Hold) -> Steps[None]:
        """Bring the transcript in step with checkpoints that count, or have that done later."""
        return self._best_effort(codec, hold, self._project(codec, hold))

    def answer_left_calls(
        self, codec: Codec, hold: Hold, found: CheckpointTuple, given: Any
    ) -> Steps[str | None]:
        """Give a result to each tool call that new input leaves behind, in a new checkpoint."""
        put = yield from left_calls.with_results(codec, hold.thread, self._key, found, given)
        if put is None:
            return None
        record, _ = yield from add_checkpoint(codec, hold, put)
        return record.id

    def is_out_of_step(self, thread: Thread) -> Steps[bool]:
        """Whether a reader has reason to take the thread. This reads no transcript whole."""
        behind = self._backlog.threads.get(thread.id)
        if thread.latest and behind and time.monotonic() < behind.skip_until:
            return False
        try:
            mirror = thread.transcript or (yield from self._new_thread_mirror(thread))
            return not (yield from mirror.is_untouched(thread))
        except StorageError:
            if thread.latest is None:
                raise
            return False

    def needed_from(self, thread: Thread) -> str | None:
        """The id from which checkpoints must stay, because the transcript has yet to see them."""
        mirror: ThreadMirror | None = thread.transcript
        if thread.latest is None or (mirror and mirror.is_synced(thread)):
            return None
        return (mirror and mirror.position(thread)) or ""

    def retry_later(self, serde: SerializerProtocol, thread: Thread) -> BacklogEntry:
        return self._backlog.add(thread.id, serde)

    def clear(self, thread_id: str) -> Steps[None]:
        transcript = yield from self._open(thread_id)
        yield from transcript.clear()
        self._backlog.threads.pop(thread_id, None)

    def has_transcript(self, thread_id: str) -> Steps[bool]:
        transcript = yield from self._open(thread_id)
        return (yield from transcript.has_rows())

    def session(self, thread_id: str) -> Steps[Session | None]:
        """None if the history is another library's."""
        transcript = yield from self._open(thread_id)
        return transcript if isinstance(transcript, Session) else None

    def is_in(self, memory: str, thread_id: str) -> Steps[bool]:
        """Whether this is the memory that a thread has noted, or a table of the same name."""
        own = yield from (yield from self._open(thread_id)).identity()
        table, is_table = own.partition(":")[0], "." in own
        names = (table, table.partition(".")[2]) if is_table else ()  # the second is format 1's
        return memory in ("", own) or memory.partition(":")[0] in names

    def backlog(self) -> int:
        return len(self._backlog.threads)

    def flush(self, *, gives_way: bool = False) -> Steps[None]:
        """With `gives_way`, a thread that a run has is not waited for."""
        due = self._backlog.threads.copy()
        # Sessions that keep failing come last, so that no other waits for their timeouts.
        names = sorted(due, key=lambda name: due[name].failures)
        attempts = (self._try_to_flush(name, due[name], gives_way) for name in names)
        results = yield from together(attempts, _FLUSHED_AT_ONCE)
        if failures := [error for error in results if error]:
            raise StorageError(
                f"the transcripts of {len(failures)} threads are not yet stored: {failures[0]}"
            ) from failures[0]

    def close(self) -> Steps[None]:
        return self.flush() if self._backlog.close() else DONE

    def _try_to_flush(
        self, thread_id: str, behind: BacklogEntry, gives_way: bool
    ) -> Steps[NappaiError | None]:
        def project(turn: Turn) -> Steps[None]:
            if not turn.is_inside_run:
                yield from self._project(turn.hold.thread.codec(behind.serde), turn.hold)

        turns = self._turns
        try:
            yield from turns.during(
                thread_id, "write", project, turns.write_timeout, gives_way=gives_way
            )
        except NappaiError as error:
            behind.failures += 1
            return error
        return None

    def _project(self, codec: Codec, hold: Hold) -> Steps[ThreadMirror]:
        thread, behind = hold.thread, self._backlog.threads.get(hold.thread.id)
        has_expired = behind and not thread.latest and behind.deleted_up_to == thread.deleted_up_to
        if behind and has_expired and behind.mirror:
            yield from behind.mirror.send()
        if thread.transcript is None:
            thread.transcript = yield from self._new_thread_mirror(thread)
            yield from self._recognize_format_1(hold)
        mirror: ThreadMirror = thread.transcript
        yield from mirror.project(codec, hold)
        if thread.header.is_pinned:
            hold.change(is_pinned=False)
        self._backlog.threads.pop(thread.id, None)
        return mirror

    def _new_thread_mirror(self, thread: Thread) -> Steps[ThreadMirror]:
        transcript = yield from self._open(thread.id)
        return ThreadMirror(transcript, (yield from transcript.identity()), self._key)

    def _recognize_format_1(self, hold: Hold) -> Steps[None]:
        """It knew a memory by its table's name, which another keyspace's may have too."""
        mirror, (name, position, _) = hold.thread.transcript, noted(hold.thread.header)
        if self.memory and name and name == self.memory.backend.name != mirror.memory:
            _, _, last_write = yield from mirror.transcript.load()
            if last_write:  # it has the session, or has cleared it, so it is the memory meant
                mirror.save_position(hold, position)

    def _open(self, thread_id: str) -> Steps[Transcript]:
        if self.memory:
            return self.memory.open_session(thread_id, self.memory.keys_for(self._serde))
        history = yield from call(lambda: self._factory(thread_id))
        if isinstance(history, ChatHistory):
            memory = history.memory
            return memory.open_session(history.session_id, memory.keys_for(self._serde))
        return ForeignTranscript(history, thread_id)

    def _exclusively(self, thread: Thread, steps: Steps[Any], timeout: float | None) -> Steps[None]:
        """A run shares its hold with the runs that are begun from inside it."""
        try:
            yield from self._busy.enter(thread, steps, timeout)
            yield from steps
        finally:
            self._busy.leave(thread, steps)

    def _best_effort(self, codec: Codec, hold: Hold, steps: Steps[Any]) -> Steps[None]:
        """Run `steps`, unless the memory is known to hang. If it fails, the thread goes on."""
        thread, began = hold.thread, time.monotonic()
        behind = self._backlog.threads.get(thread.id)
        if not (behind and began < behind.skip_until):
            try:
                yield from self._exclusively(thread, steps, None)
                return
            except (StorageError, TimeoutError) as error:
                hold.check()
                logger.warning("thread %r goes on without its transcript: %s", thread.id, error)
        if self.needed_from(thread) is not None:
            behind = self.retry_later(codec.serde, thread)
            behind.mirror, behind.deleted_up_to = thread.transcript, thread.deleted_up_to
            # A failure that took a timeout to show must not be paid for in every turn.
            if (took := time.monotonic() - began) > 1:
                behind.skip_until = time.monotonic() + min(3 * took, LONGEST_PAUSE)
            hold.change(is_pinned=True)
