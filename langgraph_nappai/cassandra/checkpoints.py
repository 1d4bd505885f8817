"""The storage of a checkpointer on Cassandra."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from langgraph_nappai import inputs
from langgraph_nappai.cassandra import layout, states
from langgraph_nappai.cassandra.database import Database, about_tombstones
from langgraph_nappai.cassandra.index import Index
from langgraph_nappai.cassandra.locks import Lease
from langgraph_nappai.cassandra.thread_cache import ThreadCache
from langgraph_nappai.cassandra.thread_list import ThreadList
from langgraph_nappai.cassandra.thread_log import CassandraLog
from langgraph_nappai.checkpoint import ids
from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.records import ROOT, Entry, Status
from langgraph_nappai.checkpoint.storage import (
    Describe,
    Hold,
    OutdatedError,
    Storage,
    ThreadLog,
    retrying,
)
from langgraph_nappai.clock import ticks_at
from langgraph_nappai.errors import StorageError
from langgraph_nappai.steps import Steps, together

_INDEXED: tuple[Status, ...] = ("interrupted", "error")


class CassandraStorage(Storage):
    def __init__(self, database: Database, ttl: int, always_pruned: bool) -> None:
        super().__init__()
        self._database = database
        self._ttl = ttl
        self._always_pruned = always_pruned
        self._index = Index(database, layout.life_of(ttl))
        self._threads = ThreadList(database, expiring=bool(ttl))
        self._cache = ThreadCache()

    def open(self, thread_id: str) -> Steps[ThreadLog]:
        if log := self._cache.get(thread_id):
            return self._cache.keep(log)
        return (yield from self.read(thread_id, ROOT, None))[0]

    def read(
        self, thread_id: str, ns: str, id: str | None, *, use: bool = True
    ) -> Steps[tuple[CassandraLog, Entry | None]]:
        def attempt() -> Steps[tuple[CassandraLog, Entry | None]]:
            log = self._cache.get(thread_id)
            if log is None:
                inputs.check_key(thread_id, "thread_id")
                log = CassandraLog(
                    self._database, thread_id, self._ttl, self._cache.weigh, self._always_pruned
                )
            entry = yield from log.current(ns, id)
            # A put that timed out may still land. Even a slow clock's next id must be above it.
            ids.advance_to((yield from self._database.server_ticks()))
            if use and self._cache.keep(log) is not log:
                raise OutdatedError(f"thread {thread_id!r} was opened twice at once")
            return log, entry

        return retrying(attempt)

    def erase(self, thread_id: str, deleted_up_to: str | None) -> Steps[None]:
        log, _ = yield from self.read(thread_id, ROOT, None, use=False)
        if deleted_up_to or log.facts.born:
            try:
                yield from log.erase(deleted_up_to)
            finally:
                self._cache.evict(thread_id)

    def thread_ids(self, status: Status | None, limit: int | None) -> Steps[list[str]]:
        if status in _INDEXED:
            # A subgraph's progress can turn one of these into the other without a new entry.
            try:
                found = yield from together(self._index.threads_with(one) for one in _INDEXED)
                return list(dict.fromkeys(name for names in found for name in names))
            except StorageError as error:
                if not about_tombstones(error):  # if it is, the caller checks every thread
                    raise
        rows = yield from self._threads.rows()
        return [thread_id for thread_id, summary in rows if status != "pending" or summary % 2]

    def unlist(self, status: Status, thread_ids: Collection[str]) -> Steps[None]:
        if status in _INDEXED:
            with suppress(StorageError):  # the listing is right without it
                yield from self._index.unlist(status, thread_ids)

    def threads_of_run(self, run_id: str) -> Steps[Collection[str]]:
        return self._index.threads_of_run(run_id)

    def lease(self, thread_id: str, deadline: float) -> Steps[Hold]:
        inputs.check_key(thread_id, "thread_id")
        lease = Lease(self._database, thread_id)
        yield from lease.take(deadline)
        ticks = yield from self._database.server_ticks()
        return Hold(lease, (ticks - ticks_at(0)) // 10)

    def save_state(
        self, codec: Codec, log: ThreadLog | None, key: str, state: Any, describe: Describe
    ) -> Steps[dict[str, Any]]:
        return self._state(log, key).save(codec, state, describe)

    def load_state(
        self, codec: Codec, log: ThreadLog | None, key: str
    ) -> Steps[tuple[Any, dict[str, Any]] | None]:
        return self._state(log, key).load(codec)

    def clear_state(self, log: ThreadLog | None, key: str) -> Steps[None]:
        return self._state(log, key).clear()

    def state_keys(self, log: ThreadLog | None) -> Steps[list[str]]:
        return states.list_keys(self._database, log)

    def close(self) -> Steps[None]:
        self._cache.clear()
        return self._database.close()

    def _state(self, log: ThreadLog | None, key: str) -> states.NamedState:
        return states.NamedState(self._database, self._ttl, log, key)
