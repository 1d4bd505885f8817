"""The threads that a worker used last, within a count and a number of bytes."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict

from langgraph_nappai.cassandra.thread_log import CassandraLog
from langgraph_nappai.cassandra.thread_reader import ThreadReader

CACHED_THREADS = 2000
CACHED_BYTES = 256 * 1024 * 1024


class ThreadCache:
    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._logs: OrderedDict[str, tuple[CassandraLog, int]] = OrderedDict()
        self._weight = 0

    def get(self, thread_id: str) -> CassandraLog | None:
        with self._guard:
            log, _ = self._logs.get(thread_id, (None, 0))
            if log and (log.gone or time.monotonic() > log.facts.trusted_until):
                self.evict(thread_id)
                return None
            return log

    def keep(self, log: CassandraLog) -> CassandraLog:
        """Count a log as used, unless another one has taken its place; return the one in use."""
        with self._guard:
            log, _ = self._logs.setdefault(log.thread_id, (log, 0))
            self._logs.move_to_end(log.thread_id)
            self.weigh(log)
        return log

    def weigh(self, changed: ThreadReader) -> None:
        """Count what a log holds now, if it is cached, and make room for that."""
        with self._guard:
            log, before = self._logs.get(changed.thread_id, (None, 0))
            if log is not changed:
                return
            self._logs[log.thread_id] = log, (weight := log.weight)
            self._weight += weight - before
            while len(self._logs) > CACHED_THREADS or self._weight > CACHED_BYTES:
                self.evict(next(iter(self._logs)))

    def evict(self, thread_id: str) -> None:
        with self._guard:
            self._weight -= self._logs.pop(thread_id, (None, 0))[1]

    def clear(self) -> None:
        with self._guard:
            self._logs, self._weight = OrderedDict(), 0
