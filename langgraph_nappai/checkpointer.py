"""The base of the public checkpointers: a saver, with threads, locks and named states."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import deletion, inbox, updating
from langgraph_nappai.checkpoint.catalog import Catalog
from langgraph_nappai.checkpoint.hooks import TranscriptHooks
from langgraph_nappai.checkpoint.locks import Hold
from langgraph_nappai.checkpoint.log.backend import THREAD, Backend
from langgraph_nappai.checkpoint.status import ThreadInfo, parse_status
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import NamedStateError, NappaiError, StorageError
from langgraph_nappai.core.steps import Closing, Steps, arun, ready, retrying, run, together, twins
from langgraph_nappai.format.layout import STATES
from langgraph_nappai.history.memory import ChatMemory
from langgraph_nappai.mirror.mirror import HistoryFactory, Mirror
from langgraph_nappai.mirror.saver import RewindingSaver
from langgraph_nappai.states import results
from langgraph_nappai.states.results import OperationStatus, StateResult
from langgraph_nappai.states.scope import Scope

logger = logging.getLogger("langgraph_nappai")

INDEXED_METADATA = ("user_id",)
_PROBE = "nappai-health"


@dataclass(frozen=True, slots=True)
class Health:
    """What `health` found.

    Attributes:
        ok: Whether the checkpointer's storage and its chat memory both answered.
        latency: The seconds that they took.
        backlog: The number of threads whose transcript could not be written yet.
        error: Why it is not `ok`, or None.
    """

    ok: bool
    latency: float
    backlog: int
    error: str | None


def _mapping(given: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(given).__name__}")
    if not all(isinstance(key, str) for key in given):
        raise TypeError(f"the keys of {name} must be strings")
    return given


class Checkpointer(RewindingSaver, Closing):
    def __init__(
        self,
        backend: Backend,
        *,
        serde: SerializerProtocol | None,
        history: HistoryFactory | None,
        messages_key: str,
        keep_last: inputs.Count | None,
        ttl: inputs.Duration | None,
        secret_names: Iterable[str],
        indexed_metadata: Iterable[str],
        max_threads: inputs.Count | None = None,
    ) -> None:
        if isinstance(serde, ChatMemory):
            raise TypeError("serde must be a serializer; pass the chat memory as history=")
        # A transcript may be added to without a run, so its metadata is given time to spare.
        kept_for = 2 * history._backend.ttl if isinstance(history, ChatMemory) else None
        threads = Threads(
            backend,
            inputs.seconds(ttl, "ttl") or 0,
            inputs.optional_count(keep_last, "keep_last", 1),
            inputs.optional_count(max_threads, "max_threads", 1),
            Catalog(backend, inputs.names(indexed_metadata, "indexed_metadata"), kept_for),
        )
        hooks = TranscriptHooks() if history is None else Mirror(history, messages_key, threads)
        super().__init__(threads, hooks, serde, secret_names)
        self._messages_key = str(messages_key).strip()

    def _get_thread(
        self, thread_id: inputs.Id, *, include_expired: bool = False
    ) -> Steps[ThreadInfo | None]:
        """A thread's status, interrupts, errors and metadata, or None if it is unknown.

        Args:
            include_expired: Also find a thread of which only the transcript is left.
        """
        name = inputs.identifier(thread_id, "thread_id")
        expired_too = inputs.flag(include_expired, "include_expired")
        return inbox.get_thread(self.serde, self._threads, name, include_expired=expired_too)

    def _list_threads(
        self,
        *,
        status: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: inputs.Count | None = None,
        before: str | None = None,
        locked: bool | None = None,
        include_expired: bool = False,
    ) -> Steps[list[ThreadInfo]]:
        """Threads with this status and these metadata values, the last written first.

        Args:
            status: "finished", "interrupted", "error" or "pending".
            filter: Metadata values that must all be equal, such as `{"user_id": "ana"}`.
            limit: The most threads to return. By default there is no limit.
            before: The `cursor` of the last thread of the page before.
            locked: Only threads whose lock is held or, if False, free.
            include_expired: Also those of which only a transcript is left.
        """
        query = inbox.ThreadQuery(
            None if inputs.is_blank(status) else parse_status(str(status)),
            _mapping(filter or {}, "filter"),
            inputs.optional_count(limit, "limit"),
            None if inputs.is_blank(before) else inbox.parse_cursor(before),
            None if inputs.is_blank(locked) else inputs.flag(locked, "locked"),
            self._hooks.has_transcript if inputs.flag(include_expired, "include_expired") else None,
        )
        return inbox.Search(self.serde, self._threads, query).run()

    def _update_thread(self, thread_id: inputs.Id, metadata: Mapping[str, Any]) -> Steps[None]:
        """Set keys of a thread's metadata, or with None remove them. No checkpoint is made."""
        name, given = inputs.identifier(thread_id, "thread_id"), _mapping(metadata, "metadata")
        values = {k: str(v) if isinstance(v, UUID) else v for k, v in given.items()}
        return retrying(lambda: updating.update(self.serde, self._threads, name, values))

    def _delete_threads(self, *, filter: Mapping[str, Any]) -> Steps[list[str]]:
        """Erase every thread with these metadata values, expired ones too; return their ids."""
        if not _mapping(filter or {}, "filter"):
            raise ValueError("filter must not be empty, as that would erase every thread")
        query = inbox.ThreadQuery(metadata=filter, include_expired=lambda _: ready(True))
        search = inbox.Search(self.serde, self._threads, query)
        found = yield from search.run()
        yield from together(self._delete_thread(info.thread_id) for info in found)
        if search.unreadable:
            raise StorageError(
                f"{len(found)} threads were erased, but {len(search.unreadable)} unreadable ones "
                f"may match too, such as {search.unreadable[0]!r}: delete those by their ids"
            )
        return [info.thread_id for info in found]

    def _reindex(self) -> Steps[int]:
        """Enter every thread in the index, and return their number. It is safe during runs."""
        return updating.reindex(self.serde, self._threads)

    def _health(self) -> Steps[Health]:
        """Whether the checkpointer's storage and its chat memory answer. This never raises."""
        began, error = time.monotonic(), None
        try:
            reading = self._threads.backend.read_keys(THREAD + _PROBE, STATES, "", 1)
            yield from together([reading, self._hooks.has_transcript(_PROBE)])
        except Exception as cause:
            error = str(cause) if isinstance(cause, NappaiError) else type(cause).__name__
        return Health(error is None, time.monotonic() - began, self._hooks.backlog(), error)

    @contextmanager
    def lock(
        self, thread_id: inputs.Id, timeout: inputs.Duration | None = 30
    ) -> Iterator[ThreadInfo | None]:
        """For a `with` block: hold a thread's lock, and give the thread as it is then, or None.

        Do not take the lock again while you hold it.

        Args:
            timeout: Seconds to wait before raising `TimeoutError`, or None to wait for ever.
        """
        hold = run(self._acquire(thread_id, timeout))
        try:
            yield run(inbox.get_thread(self.serde, self._threads, hold.thread_id, hold))
        finally:
            run(self._release(hold))

    @asynccontextmanager
    async def alock(
        self,
        thread_id: inputs.Id,
        timeout: inputs.Duration | None = 30,  # noqa: ASYNC109
    ) -> AsyncIterator[ThreadInfo | None]:
        """The async form of `lock`. Both take the same lock."""
        hold = await arun(self._acquire(thread_id, timeout))
        try:
            yield await arun(inbox.get_thread(self.serde, self._threads, hold.thread_id, hold))
        finally:
            await arun(self._release(hold))

    def _acquire(self, thread_id: inputs.Id, timeout: inputs.Duration | None) -> Steps[Hold]:
        name = inputs.identifier(thread_id, "thread_id")
        seconds = inputs.seconds(timeout, "timeout", allow_zero=True)
        return self._threads.locks.acquire(name, seconds)

    def _release(self, hold: Hold) -> Steps[None]:
        try:
            yield from self._hooks.before_unlock(hold.thread_id)
        finally:
            yield from self._threads.locks.release(hold)

    def _save(
        self,
        state: Any,
        key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        thread_id: inputs.Id | None = None,
        shared: bool = False,
    ) -> Steps[StateResult]:
        """Keep a copy of `state` under `key`, which is generated if blank.

        During a run, a key belongs to the run's thread. Outside a run, it is shared.

        Args:
            metadata: Stored with the state, and returned when it is loaded.
            thread_id: Use this thread's keys, wherever the call is made.
            shared: Use the shared keys, even during a run.
        """
        name = results.new_key() if inputs.is_blank(key) else results.clean_key(key)
        make_metadata = results.metadata_maker(metadata)
        owner = results.owner(thread_id, shared)
        in_run, hold = self._threads.writer(results.running_config(), owner or "")

        def save(scope: Scope) -> Steps[StateResult]:
            if scope.log and in_run:
                deletion.check_run(scope.log, in_run)
            if scope.log and hold:
                hold.fence(scope.log)
            stored = yield from scope.save(name, state, make_metadata)
            if scope.log and in_run:
                in_run.has_begun = True
            return StateResult(OperationStatus.SAVED, name, self, stored, _state=state)

        result = yield from self._report("save", name, owner, save)
        if result.error:
            logger.warning("%s", result.error)
        return result

    def _load(
        self, key: str, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[StateResult]:
        """A copy of exactly what was saved under `key`. If nothing was, the status is `error`."""
        name = results.clean_key(key)

        def load(scope: Scope) -> Steps[StateResult]:
            found = yield from scope.load(name)
            if found is None:
                raise NamedStateError("nothing is saved under that key")
            return StateResult(OperationStatus.LOADED, name, self, found[1], _state=found[0])

        return self._report("load", name, results.owner(thread_id, shared), load)

    def _clear(
        self, key: str, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[StateResult]:
        """Remove what is saved under `key`, if anything is."""
        name = results.clean_key(key)

        def clear(scope: Scope) -> Steps[StateResult]:
            yield from scope.clear(name)
            return StateResult(OperationStatus.SUCCESS, name, self)

        return self._report("clear", name, results.owner(thread_id, shared), clear)

    def _clear_all(
        self, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[list[str]]:
        """Remove every named state of one thread, or every shared one, and return their keys."""

        def attempt() -> Steps[list[str]]:
            scope = yield from self._scope(owner)
            keys = yield from scope.keys()
            yield from together(map(scope.clear, keys))
            return keys

        owner = results.owner(thread_id, shared)
        return retrying(attempt)

    def _list_keys(
        self, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[list[str]]:
        """The keys of one thread's named states, or of the shared ones, sorted."""
        scope = yield from self._scope(results.owner(thread_id, shared))
        return (yield from scope.keys())

    def _scope(self, owner: str | None) -> Steps[Scope]:
        log = None
        if owner is not None:
            log, _ = yield from self._threads.read(owner, use=False)
        return Scope(self._threads.backend, self._threads.ttl, self.serde, log)

    def _report(
        self, verb: str, key: str, owner: str | None, act: Callable[[Scope], Steps[StateResult]]
    ) -> Steps[StateResult]:
        def attempt() -> Steps[StateResult]:
            scope = yield from self._scope(owner)
            return (yield from act(scope))

        try:
            return (yield from retrying(attempt))
        except NappaiError as cause:
            error = f"cannot {verb} {key!r} in {results.scope_name(owner)}: {cause}"
            return StateResult(OperationStatus.ERROR, key, self, error=error, _cause=cause)

    def _flush(self) -> Steps[None]:
        """Write whatever the transcripts still lack, or raise `StorageError`."""
        return self._hooks.flush()

    def _close(self) -> Steps[None]:
        """Flush, then release connections. The chat memory stays open: it is the caller's."""
        try:
            yield from self._hooks.close()
        finally:
            if self._threads.backend.is_shared:
                self._threads.cache.clear()
            yield from self._threads.backend.close()

    get_thread, aget_thread = twins(_get_thread)
    list_threads, alist_threads = twins(_list_threads)
    update_thread, aupdate_thread = twins(_update_thread)
    delete_threads, adelete_threads = twins(_delete_threads)
    reindex, areindex = twins(_reindex)
    health, ahealth = twins(_health)
    clear_all, aclear_all = twins(_clear_all)
    save, asave = twins(_save)
    load, aload = twins(_load)
    clear, aclear = twins(_clear)
    list_keys, alist_keys = twins(_list_keys)
    flush, aflush = twins(_flush)
