"""Opening a thread: the one way from a thread id to its log."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import Any

from langgraph_nappai.checkpoint import deletion
from langgraph_nappai.checkpoint.capacity import Capacity
from langgraph_nappai.checkpoint.catalog import Catalog
from langgraph_nappai.checkpoint.locks import Hold, Locks
from langgraph_nappai.checkpoint.log.backend import ALL_THREADS, Backend
from langgraph_nappai.checkpoint.log.cache import LogCache
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.runs import Run, Runs
from langgraph_nappai.checkpoint.status import guess_status
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import ticks_at
from langgraph_nappai.core.steps import Steps, retrying
from langgraph_nappai.format.records import ROOT

logger = logging.getLogger("langgraph_nappai")


class Threads:
    def __init__(
        self,
        backend: Backend,
        ttl: float,
        keep_last: int | None,
        max_threads: int | None,
        catalog: Catalog,
    ) -> None:
        self.backend = backend
        self.ttl = ttl
        self.keep_last = keep_last
        self.catalog = catalog
        self.runs = Runs()
        self.locks = Locks(backend)
        self.pinned: set[str] = set()  # threads whose transcript is still to be made from them
        # With no other process to agree with, threads are erased on time instead of running out.
        is_alone = not backend.is_shared
        self._capacity = Capacity(max_threads, ttl) if is_alone and (ttl or max_threads) else None
        self.cache = LogCache(backend, 0 if is_alone else ttl, keep_last is not None)

    def read(
        self,
        thread_id: str,
        ns: str = ROOT,
        id: str | None = None,
        *,
        use: bool = True,
        just_read: ThreadLog | None = None,
    ) -> Steps[tuple[ThreadLog, Entry | None]]:
        """A visible checkpoint as it is now, by default the latest. A listing does not `use` it."""

        def attempt() -> Steps[tuple[ThreadLog, Entry | None]]:
            log = self.cache.get(thread_id)
            entry = yield from log.current(ns, id, log is just_read)
            return log, entry

        if self._capacity:
            yield from self.expire()
        log, entry = yield from retrying(attempt)
        if self.backend.is_shared:
            # A put that timed out may still land. Even a slow clock's next id must be above it.
            shared_time = yield from self.backend.clock()
            private.advance_checkpoint_ids(ticks_at(shared_time))
        if use:
            self.cache.keep(log)
            if self._capacity:
                self._capacity.used(thread_id)
        return log, entry

    def open(self, thread_id: str) -> Steps[ThreadLog]:
        """The thread's log, as this process last saw it."""
        log = self.cache.get(thread_id)
        if self._capacity or time.monotonic() > log.expiry.trusted_until:
            log, _ = yield from self.read(thread_id)
        return log

    def open_for_writing(self, thread_id: str) -> Steps[ThreadLog]:
        log = yield from self.open(thread_id)
        log.check_not_reserved()
        if log.expired:
            yield from self.erase(log, with_states=False)
            log, _ = yield from self.read(thread_id)
        yield from self.catalog.prepare_to_write()
        log.catalog, log.queues_status = self.catalog, ALL_THREADS not in self.catalog.complete
        if time.monotonic() >= log.expiry.renew_by:
            yield from log.renew()
        if self._capacity and not log.header.format:
            yield from self._make_room(self._capacity, thread_id)
        return log

    def writer(
        self, configurable: Mapping[str, Any], thread_id: str
    ) -> tuple[Run | None, Hold | None]:
        """The run that a write belongs to, and the hold of the lock under which it is made."""
        run = self.runs.find(configurable, thread_id)
        return run, run.hold if run else self.locks.holds.get(thread_id)

    def written(self, log: ThreadLog) -> None:
        """To be called after each write to a log from `open_for_writing`, even a failed one."""
        self.cache.keep(log)
        if self._capacity and not log.gone:
            with log.guard:
                latest = log.entries.latest()
            status = guess_status(latest) if latest else "pending" if log.header.format else None
            self._capacity.written(log.thread_id, status)

    def check_room(self, thread_id: str) -> None:
        """Raise if a first write to this thread would be refused."""
        if self._capacity:
            self._capacity.admit(thread_id, self.pinned, reserve=False)

    def erase(
        self, log: ThreadLog, *, with_states: bool, deleted_up_to: str | None = None
    ) -> Steps[None]:
        if deleted_up_to:
            self.runs.stop(log.thread_id)
        if deleted_up_to and log.header.format and not self.backend.is_shared:
            self.cache.note_delete(log.thread_id, deleted_up_to)
        if self._capacity:
            self._capacity.written(log.thread_id, None)
        try:
            yield from deletion.erase(log, with_states=with_states, deleted_up_to=deleted_up_to)
        finally:
            self.cache.discard(log.thread_id)

    def pin(self, log: ThreadLog, pinned: bool) -> Steps[None]:
        """Keep a thread whatever `ttl` and `max_threads` say, or let it go again."""
        (self.pinned.add if pinned else self.pinned.discard)(log.thread_id)
        if log.header.format and not log.gone:
            log.expiry.pin(pinned)
            if time.monotonic() >= log.expiry.renew_by:
                yield from log.renew()

    def expire(self) -> Steps[None]:
        while (
            self._capacity and (thread_id := self._capacity.next_expired(self.pinned)) is not None
        ):
            yield from self._drop(thread_id, with_states=False)

    def _make_room(self, capacity: Capacity, thread_id: str) -> Steps[None]:
        victim = capacity.admit(thread_id, self.pinned, reserve=True)
        if victim is not None:
            logger.info("max_threads is reached: dropped thread %r", victim)
            yield from self._drop(victim, with_states=True)

    def _drop(self, thread_id: str, with_states: bool) -> Steps[None]:
        log = self.cache.get(thread_id)
        yield from log.refresh()
        yield from self.erase(log, with_states=with_states)
