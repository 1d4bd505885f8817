"""The base of the public checkpointers: a saver, with threads, locks and named states."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any
from uuid import UUID

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import inbox
from langgraph_nappai.checkpoint.backend import Backend, Thread, ThreadSearch
from langgraph_nappai.checkpoint.metadata import MetadataRules, labels_of, metadata_of, scope_of
from langgraph_nappai.checkpoint.status import ThreadInfo, parse_status
from langgraph_nappai.checkpoint.turns import DEFAULT_TIMEOUT, Turn
from langgraph_nappai.core import inputs, private
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import (
    DONE,
    Closing,
    Steps,
    arun,
    ready,
    retrying,
    run,
    together,
    twins,
)
from langgraph_nappai.format.serializer import DEFAULT
from langgraph_nappai.health import Health, HealthCheck
from langgraph_nappai.history.memory import ChatMemory
from langgraph_nappai.mirror.mirror import HistoryFactory
from langgraph_nappai.named_states import NamedStates
from langgraph_nappai.operating.agents import Graph
from langgraph_nappai.operating.driving import DrivingSaver
from langgraph_nappai.threads import Threads

if TYPE_CHECKING:
    from langgraph_nappai.ui.server import Page


INDEXED_METADATA = ("user_id",)
_LARGEST_LABEL = 16_000  # characters, as every read of the thread brings them along


class Checkpointer(DrivingSaver, NamedStates, Closing):
    def __init__(
        self,
        backend: Backend,
        *,
        serde: SerializerProtocol | None,
        history: HistoryFactory | None,
        messages_key: str,
        keep_last: inputs.Count | None,
        busy_timeout: inputs.Duration | None,
        secret_names: Iterable[str],
    ) -> None:
        if isinstance(serde, ChatMemory):
            raise TypeError("serde must be a serializer; pass the chat memory as history=")
        threads = Threads(
            backend,
            serde or DEFAULT,
            history,
            messages_key,
            inputs.optional_count(keep_last, "keep_last", 1),
            inputs.seconds(busy_timeout, "busy_timeout", allow_zero=True),
        )
        super().__init__(threads, serde, MetadataRules(secret_names, backend.indexed))
        self.health_check = HealthCheck(self.serde, threads)

    def _get_thread(
        self, thread_id: inputs.Id, *, include_expired: bool = True
    ) -> Steps[ThreadInfo | None]:
        """A thread's status, interrupts, errors and metadata, or None if it is unknown.

        Args:
            include_expired: With False, a thread of which only the transcript is left gives None.
        """
        name = inputs.identifier(thread_id, "thread_id")
        expired_too = inputs.flag(include_expired, "include_expired")

        def attempt() -> Steps[ThreadInfo | None]:
            thread = yield from self.threads.turns.read(name, use=False)
            return (yield from self._describe(thread)) if thread.latest or expired_too else None

        return retrying(attempt)

    def _describe(self, thread: Thread) -> Steps[ThreadInfo | None]:
        """An id whose messages are kept must not look free."""
        if not thread.header.is_copying:
            yield from self.threads.backend.check_is_whole(thread)
        is_known = thread.latest or (yield from self._has_transcript(thread))
        return (yield from inbox.describe(self.serde, thread)) if is_known else None

    def _list_threads(
        self,
        *,
        status: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: inputs.Count | None = None,
        before: str | None = None,
        locked: bool | None = None,
        include_expired: bool = False,
        older_than: inputs.Duration | None = None,
        oldest_first: bool = False,
    ) -> Steps[list[ThreadInfo]]:
        """Threads with this status and these metadata values, the last written first.

        Args:
            status: "finished", "interrupted", "error", "paused" or "pending".
            filter: Metadata values that must all be equal, such as `{"user_id": "ana"}`.
            limit: The most threads to return. By default there is no limit.
            before: The `cursor` of the last thread of the page before.
            locked: Only threads that a run or a `lock` has or, if False, that are free.
            include_expired: Also those of which only a transcript is left.
            older_than: Only threads that were last written so many seconds ago, or a `timedelta`.
            oldest_first: Reverse the order. Pages then follow in that order too.
        """
        age = inputs.seconds(older_than, "older_than", allow_zero=True)
        query = inbox.ThreadQuery(
            None if inputs.is_blank(status) else parse_status(str(status)),
            inputs.metadata_filter(filter),
            inputs.optional_count(limit, "limit"),
            None if inputs.is_blank(before) else inbox.parse_cursor(before),
            None if inputs.is_blank(locked) else inputs.flag(locked, "locked"),
            self._has_transcript if inputs.flag(include_expired, "include_expired") else None,
            None if age is None else max(now() - int(age * 10**6), 0),
            inputs.flag(oldest_first, "oldest_first"),
        )
        return inbox.Search(self.serde, self.threads.turns, query).run()

    def _count_threads(
        self, *, filter: Mapping[str, Any] | None = None, limit: inputs.Count = 1000
    ) -> Steps[dict[str, int] | None]:
        """The number of threads with each status, counted up to `limit`, from the index alone.

        It is None where the index cannot tell: on Cassandra, and for a `filter` of other than one
        indexed key.
        """
        scopes = {
            key: scope_of(key, one) or "" for key, one in inputs.metadata_filter(filter).items()
        }
        if len(scopes) > 1 or not all(scopes.values()):
            return None
        yield from self.threads.turns.commit_all()
        return (
            yield from self.threads.backend.count(
                ThreadSearch(scopes=scopes), inputs.count(limit, "limit")
            )
        )

    def serve(
        self, graph: Graph | None = None, port: inputs.Count = 0, **invoke_options: Any
    ) -> Page:
        """Start the web page on loopback, in the background. It needs the `ui` extra.

        Open the result's `url`, which has the token. `close()` or a `with` block stops it.

        Args:
            graph: With it, the page answers, retries and abandons. Without, it only reads.
            port: By default any that is free.
            **invoke_options: For the runs that the page starts, as for `answer`.
        """
        try:
            from langgraph_nappai.ui.server import Page
        except ImportError as error:
            raise ImportError(
                'the page needs an extra: pip install "langgraph-nappai[ui]"'
            ) from error
        bound = None if graph is None else self._bound(graph)
        return Page(self, bound, inputs.count(port, "port"), invoke_options)

    def _has_transcript(self, thread: Thread) -> Steps[bool]:
        if thread.header.kept_for is None:
            return ready(False)
        return self.threads.mirror.has_transcript(thread.id) if self.threads.mirror else ready(True)

    def _update_thread(self, thread_id: inputs.Id, metadata: Mapping[str, Any]) -> Steps[None]:
        """Set keys of a thread's metadata, or with None remove them. No checkpoint is made."""
        name, given = (
            inputs.identifier(thread_id, "thread_id"),
            inputs.mapping(metadata, "metadata"),
        )
        values = {k: str(v) if isinstance(v, UUID) else v for k, v in given.items()}
        thread = yield from self.threads.turns.read(name, use=False)
        if not (thread.latest or thread.labels or thread.header.kept_for is not None):
            raise ValueError(f"thread {name!r} does not exist; pass metadata in its first run")
        yield from metadata_of(thread.codec(self.serde), thread)  # which needs the thread's key
        labels = labels_of(self.serde, values, (yield from self.threads.backend.indexed_keys()))
        if any(len(label.note) > _LARGEST_LABEL for label in labels.values()):
            raise ValueError("a value in a thread's metadata may take 10,000 bytes at most")
        yield from self.threads.backend.label(thread, labels)

    def _delete_threads(
        self,
        thread_ids: Iterable[inputs.Id] | None = None,
        *,
        filter: Mapping[str, Any] | None = None,
        transcript_is_gone: bool = False,
    ) -> Steps[list[str]]:
        """Erase every thread with these metadata values, expired ones too; return their ids.

        Args:
            thread_ids: Erase these, in place of a `filter`.
            transcript_is_gone: As for `delete_thread`.
        """
        if thread_ids is not None:
            if filter is not None:
                raise ValueError("give either thread_ids or filter")
            names = inputs.identifiers(thread_ids, "thread_ids")
            yield from self._erase(names, transcript_is_gone)
            return names
        if not inputs.metadata_filter(filter):
            raise ValueError("filter must not be empty, as that would erase every thread")
        wanted = inputs.metadata_filter(filter)
        names, unreadable = yield from inbox.to_erase(self.serde, self.threads.turns, wanted)
        yield from self._erase(names, transcript_is_gone)
        if unreadable:
            raise StorageError(
                f"{len(names)} threads were erased, but {len(unreadable)} unreadable ones "
                f"may match too, such as {min(unreadable)!r}: delete those by their ids"
            )
        return names

    def _reindex(self) -> Steps[int]:
        """Enter every thread in the index, and return their number. It is safe during runs."""
        threads, turns = self.threads, self.threads.turns

        def enter(turn: Turn) -> Steps[bool]:
            return threads.reindex(turn.hold.thread.codec(self.serde), turn.hold)

        keys = yield from threads.backend.indexed_keys()
        names = yield from inbox.all_thread_ids(turns, include_expired=True)
        # Nodes of two runs would wait for each other's thread for ever.
        timeout = turns.write_timeout if private.is_in_runnable() else None
        found = yield from together(turns.during(name, "write", enter, timeout) for name in names)
        yield from threads.backend.mark_indexed(keys)
        return sum(found)

    def _health(self) -> Steps[Health]:
        """Whether storage and the chat memory answer, and the key fits. This never raises."""
        return self.health_check.run()

    @contextmanager
    def lock(
        self, thread_id: inputs.Id, timeout: inputs.Duration | None = DEFAULT_TIMEOUT
    ) -> Iterator[ThreadInfo | None]:
        """For a `with` block: hold a thread as a run does, and give it as it is then, or None.

        Runs of this checkpointer use the hold meanwhile, one at a time. Do not take the lock again
        while you hold it.

        Args:
            timeout: Seconds to wait before raising `ThreadBusyError`, or None to wait for ever.
        """
        turn = self._turn_to_lock(thread_id)
        try:
            yield run(self._lock(turn, timeout))
            run(self.threads.turns.give_up(turn))
        except BaseException as error:
            run(self.threads.turns.give_up_after(turn, error))
            raise

    @asynccontextmanager
    async def alock(
        self,
        thread_id: inputs.Id,
        timeout: inputs.Duration | None = DEFAULT_TIMEOUT,  # noqa: ASYNC109
    ) -> AsyncIterator[ThreadInfo | None]:
        """The async form of `lock`. Both take the same lock."""
        turn = self._turn_to_lock(thread_id)
        try:
            yield await arun(self._lock(turn, timeout))
            await arun(self.threads.turns.give_up(turn))
        except BaseException as error:
            await arun(self.threads.turns.give_up_after(turn, error))
            raise

    def _turn_to_lock(self, thread_id: inputs.Id) -> Turn:
        return Turn(self.threads.turns, inputs.identifier(thread_id, "thread_id"), "lock")

    def _lock(self, turn: Turn, timeout: inputs.Duration | None) -> Steps[ThreadInfo | None]:
        yield from self.threads.turns.take(
            turn, inputs.seconds(timeout, "timeout", allow_zero=True)
        )
        return (yield from self._describe(turn.hold.thread))

    def _flush(self) -> Steps[None]:
        """Write whatever the transcripts still lack, or raise `StorageError`."""
        return self.threads.mirror.flush() if self.threads.mirror else DONE

    def _close(self) -> Steps[None]:
        """Flush, then release connections. The chat memory stays open: it is the caller's."""
        try:
            yield from self.threads.turns.commit_all()
            if self.threads.mirror:
                yield from self.threads.mirror.close()
        finally:
            yield from self.threads.backend.close()

    get_thread, aget_thread = twins(_get_thread)
    list_threads, alist_threads = twins(_list_threads)
    count_threads, acount_threads = twins(_count_threads)
    update_thread, aupdate_thread = twins(_update_thread)
    delete_threads, adelete_threads = twins(_delete_threads)
    reindex, areindex = twins(_reindex)
    health, ahealth = twins(_health)
    flush, aflush = twins(_flush)
