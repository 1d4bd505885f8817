"""What a checkpointer offers beyond LangGraph's contract: threads, locks and named states."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from langgraph_nappai import inputs
from langgraph_nappai.checkpoint import named
from langgraph_nappai.checkpoint.metadata import thread_matches
from langgraph_nappai.checkpoint.named import OperationStatus, StateResult
from langgraph_nappai.checkpoint.records import ROOT
from langgraph_nappai.checkpoint.saver import Saver
from langgraph_nappai.checkpoint.status import ThreadInfo, describe, parse_status
from langgraph_nappai.checkpoint.storage import ThreadLog, retrying
from langgraph_nappai.errors import NamedStateError, NappaiError
from langgraph_nappai.steps import Closing, Steps, arun, run, together, twins

logger = logging.getLogger("langgraph_nappai")
_THREADS_AT_ONCE = 64


class Checkpointer(Saver, Closing):
    def _get_thread(self, thread_id: inputs.Id) -> Steps[ThreadInfo | None]:
        """A thread's status, interrupts, errors and metadata, or None if it is unknown."""
        name = inputs.identifier(thread_id, "thread_id")

        def attempt() -> Steps[ThreadInfo | None]:
            log, entry = yield from self._storage.read(name, ROOT, None, use=False)
            return entry and (yield from describe(self._codec, log, entry))

        return retrying(attempt)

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
        thread_ids = yield from self._storage.thread_ids(wanted, None if filter else most)
        found: list[ThreadInfo] = []
        stale: set[str] = set()
        done = 0
        while done < len(thread_ids) and (most is None or len(found) < most):
            size = _THREADS_AT_ONCE if filter or most is None else most - len(found)
            names, done = thread_ids[done : done + size], done + size
            threads = yield from together(map(self._get_thread, names))
            for name, thread in zip(names, threads, strict=True):
                if thread is None or wanted not in (None, thread.status):
                    stale.add(name)
                elif thread_matches(thread.metadata, filter or {}):
                    found.append(thread)
        if wanted and stale:
            yield from self._storage.unlist(wanted, stale)
        return sorted(found, key=lambda thread: thread.updated_at, reverse=True)[:most]

    @contextmanager
    def lock(
        self, thread_id: inputs.Id, timeout: inputs.Duration | None = 30
    ) -> Iterator[ThreadInfo | None]:
        """Hold a thread's lock, and yield the thread as it is then. Not reentrant."""
        release = run(self._acquire(thread_id, timeout))
        try:
            yield self.get_thread(thread_id)
        finally:
            run(release())

    @asynccontextmanager
    async def alock(
        self,
        thread_id: inputs.Id,
        timeout: inputs.Duration | None = 30,  # noqa: ASYNC109
    ) -> AsyncIterator[ThreadInfo | None]:
        """The async twin of `lock`. Both take the same lock."""
        release = await arun(self._acquire(thread_id, timeout))
        try:
            yield await self.aget_thread(thread_id)
        finally:
            await arun(release())

    def _acquire(
        self, thread_id: inputs.Id, timeout: inputs.Duration | None
    ) -> Steps[Callable[[], Steps[None]]]:
        name = inputs.identifier(thread_id, "thread_id")
        seconds = inputs.seconds(timeout, "timeout", allow_zero=True)
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        try:
            # Rivals in this process queue here, which spares a database their contention.
            yield from self._locks.enter(name, seconds)
            try:
                hold = yield from self._storage.lease(name, deadline)
            except BaseException:
                self._locks.leave(name)
                raise
        except TimeoutError:
            raise TimeoutError(f"thread {name!r} is still locked after {seconds:g} s") from None

        if hold:
            self._runs.holds[name] = hold

        def release() -> Steps[None]:
            try:
                if hold:
                    del self._runs.holds[name]
                    yield from hold.release()
            finally:
                self._locks.leave(name)

        return release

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
        name = named.new_key() if inputs.is_blank(key) else named.clean_key(key)
        describe = named.describer(metadata)
        owner = named.owner(thread_id, shared)
        in_flight = self._runs.find(named.running_config(), owner or "")

        def save(log: ThreadLog | None) -> Steps[StateResult]:
            if log and in_flight:
                in_flight.check(log)
            if log and (hold := self._runs.hold(in_flight, log.thread_id)):
                hold.fence(log)
            stored = yield from self._storage.save_state(self._codec, log, name, state, describe)
            if in_flight:
                in_flight.involved = True
            return StateResult(OperationStatus.SAVED, name, self, stored, _state=state)

        result = yield from self._report("save", name, owner, save)
        if result.error:
            logger.warning("%s", result.error)
        return result

    def _load(
        self, key: str, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[StateResult]:
        """A copy of exactly what was saved under `key`."""
        name = named.clean_key(key)

        def load(log: ThreadLog | None) -> Steps[StateResult]:
            found = yield from self._storage.load_state(self._codec, log, name)
            if found is None:
                raise NamedStateError("nothing is saved under that key")
            return StateResult(OperationStatus.LOADED, name, self, found[1], _state=found[0])

        return self._report("load", name, named.owner(thread_id, shared), load)

    def _clear(
        self, key: str, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[StateResult]:
        """Remove what is saved under `key`, if anything is."""
        name = named.clean_key(key)

        def clear(log: ThreadLog | None) -> Steps[StateResult]:
            yield from self._storage.clear_state(log, name)
            return StateResult(OperationStatus.SUCCESS, name, self)

        return self._report("clear", name, named.owner(thread_id, shared), clear)

    def _list_keys(
        self, *, thread_id: inputs.Id | None = None, shared: bool = False
    ) -> Steps[list[str]]:
        """The keys of one scope, sorted."""
        log = yield from self._scope(named.owner(thread_id, shared))
        return sorted((yield from self._storage.state_keys(log)))

    def _scope(self, owner: str | None) -> Steps[ThreadLog | None]:
        if owner is None:
            return None
        return (yield from self._storage.read(owner, ROOT, None, use=False))[0]

    def _report(
        self,
        verb: str,
        key: str,
        owner: str | None,
        operation: Callable[[ThreadLog | None], Steps[StateResult]],
    ) -> Steps[StateResult]:
        def attempt() -> Steps[StateResult]:
            return (yield from operation((yield from self._scope(owner))))

        try:
            return (yield from retrying(attempt))
        except NappaiError as cause:
            error = f"cannot {verb} {key!r} in {named.scope_name(owner)}: {cause}"
            return StateResult(OperationStatus.ERROR, key, self, error=error, _cause=cause)

    def _flush(self) -> Steps[None]:
        """Write whatever the transcripts still lack, or raise `StorageError`."""
        if self._mirror:
            yield from self._mirror.flush()

    def _close(self) -> Steps[None]:
        """Flush, then release connections. The chat memory stays open: it is the caller's."""
        try:
            if self._mirror:
                yield from self._mirror.close()
        finally:
            yield from self._storage.close()

    get_thread, aget_thread = twins(_get_thread)
    list_threads, alist_threads = twins(_list_threads)
    save, asave = twins(_save)
    load, aload = twins(_load)
    clear, aclear = twins(_clear)
    list_keys, alist_keys = twins(_list_keys)
    flush, aflush = twins(_flush)
