"""The base of the public checkpointers: a saver, with threads, locks and named states."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import deletion, inbox
from langgraph_nappai.checkpoint.hooks import TranscriptHooks
from langgraph_nappai.checkpoint.locks import Hold
from langgraph_nappai.checkpoint.log.backend import Backend
from langgraph_nappai.checkpoint.saver import Saver
from langgraph_nappai.checkpoint.status import ThreadInfo, parse_status
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import NamedStateError, NappaiError
from langgraph_nappai.core.steps import Closing, Steps, arun, retrying, run, twins
from langgraph_nappai.mirror.mirror import HistoryFactory, Mirror
from langgraph_nappai.states import results
from langgraph_nappai.states.results import OperationStatus, StateResult
from langgraph_nappai.states.scope import Scope

logger = logging.getLogger("langgraph_nappai")


class Checkpointer(Saver, Closing):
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
        max_threads: inputs.Count | None = None,
    ) -> None:
        threads = Threads(
            backend,
            inputs.seconds(ttl, "ttl") or 0,
            inputs.optional_count(keep_last, "keep_last", 1),
            inputs.optional_count(max_threads, "max_threads", 1),
        )
        hooks = TranscriptHooks() if history is None else Mirror(history, messages_key, threads)
        super().__init__(threads, hooks, serde, secret_names)

    def _get_thread(self, thread_id: inputs.Id) -> Steps[ThreadInfo | None]:
        """A thread's status, interrupts, errors and metadata, or None if it is unknown."""
        name = inputs.identifier(thread_id, "thread_id")
        return inbox.get_thread(self.serde, self._threads, name)

    def _list_threads(
        self,
        *,
        status: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: inputs.Count | None = None,
    ) -> Steps[list[ThreadInfo]]:
        """Threads with this status and these metadata values, the last written first."""
        if filter and not isinstance(filter, Mapping):
            raise TypeError(f"filter must be a dict, not {type(filter).__name__}")
        wanted = None if inputs.is_blank(status) else parse_status(str(status))
        most = inputs.optional_count(limit, "limit")
        return inbox.list_threads(self.serde, self._threads, wanted, filter or {}, most)

    @contextmanager
    def lock(
        self, thread_id: inputs.Id, timeout: inputs.Duration | None = 30
    ) -> Iterator[ThreadInfo | None]:
        """Hold a thread's lock, and yield the thread as it is then. Not reentrant."""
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
        """The async twin of `lock`. Both take the same lock."""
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
        """Keep a copy of `state` under `key`, which is generated if blank."""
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
        """A copy of exactly what was saved under `key`."""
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

    def _list_keys(
        self, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[list[str]]:
        """The keys of one scope, sorted."""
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
    save, asave = twins(_save)
    load, aload = twins(_load)
    clear, aclear = twins(_clear)
    list_keys, alist_keys = twins(_list_keys)
    flush, aflush = twins(_flush)
