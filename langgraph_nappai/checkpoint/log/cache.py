"""The threads that a process knows: one log for each, kept within a count and a size."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict

from langgraph_nappai.checkpoint.log.backend import Backend
from langgraph_nappai.checkpoint.log.writer import ThreadLog

CACHED_THREADS = 2000
CACHED_BYTES = 256 * 1024 * 1024
_DELETES_REMEMBERED = 256


class LogCache:
    def __init__(self, backend: Backend, ttl: float, caches_all: bool) -> None:
        self._backend = backend
        self._ttl = ttl
        self._caches_all = caches_all
        self._guard = threading.RLock()
        # A log stays the only one for its thread while anyone uses it, kept or not.
        self._in_use: weakref.WeakValueDictionary[str, ThreadLog] = weakref.WeakValueDictionary()
        self._kept: OrderedDict[str, tuple[ThreadLog, int]] = OrderedDict()
        self._weight = 0
        self._deleted: OrderedDict[str, str] = OrderedDict()

    def get(self, thread_id: str) -> ThreadLog:
        """The thread's log. A new one has read nothing yet."""
        kept = self._kept.get(thread_id)
        if kept and not kept[0].gone:
            return kept[0]
        with self._guard:
            log = self._in_use.get(thread_id)
            if log is None or log.gone:
                self.discard(thread_id)
                log = ThreadLog(self._backend, thread_id, self._ttl, self._weigh, self._caches_all)
                log.header.deleted_up_to = self._deleted.get(thread_id)
                self._in_use[thread_id] = log
            return log

    def keep(self, log: ThreadLog) -> None:
        """Count a log as used. That of a thread with no rows is not worth keeping."""
        if log.header.format and not log.gone:
            with self._guard:
                if self._kept.setdefault(log.thread_id, (log, 0))[0] is log:
                    self._kept.move_to_end(log.thread_id)
                    self._weigh(log)

    def note_delete(self, thread_id: str, deleted_up_to: str) -> None:
        """In RAM, a marker row for each delete would grow without bound, so a few are kept here."""
        with self._guard:
            self._deleted.pop(thread_id, None)
            self._deleted[thread_id] = deleted_up_to
            if len(self._deleted) > _DELETES_REMEMBERED:
                self._deleted.popitem(last=False)

    def discard(self, thread_id: str) -> None:
        with self._guard:
            self._weight -= self._kept.pop(thread_id, (None, 0))[1]
            if not self._kept:
                self._kept.clear()  # a dict keeps its largest table until it is cleared

    def clear(self) -> None:
        with self._guard:
            self._kept, self._weight = OrderedDict(), 0
            self._in_use.clear()

    def _weigh(self, changed: ThreadLog) -> None:
        with self._guard:
            log, before = self._kept.get(changed.thread_id, (None, 0))
            if log is not changed:
                return
            weight = changed.entries.weight + changed.chunks.weight
            weight += changed.transcript.weight if changed.transcript else 0
            self._kept[changed.thread_id] = changed, weight
            self._weight += weight - before
            while len(self._kept) > CACHED_THREADS or self._weight > CACHED_BYTES:
                self.discard(next(iter(self._kept)))
