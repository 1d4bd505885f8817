"""Which threads must go so that a checkpointer in RAM stays within `max_threads` and `ttl`."""

from __future__ import annotations

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Container

from langgraph_nappai.checkpoint.status import STATUSES
from langgraph_nappai.core.errors import ThreadLimitError
from langgraph_nappai.format.records import Status


class Capacity:
    def __init__(self, max_threads: int | None, ttl: float) -> None:
        self._max_threads = max_threads
        self._ttl = ttl
        self._guard = threading.Lock()
        self._threads: OrderedDict[str, tuple[float, Status]] = OrderedDict()  # by last write
        self._finished: OrderedDict[str, None] = OrderedDict()  # by last use

    def admit(self, thread_id: str, pinned: Container[str], reserve: bool) -> str | None:
        """The thread that must go before this one can be written to, or `ThreadLimitError`."""
        with self._guard:
            victim = None
            is_full = self._max_threads is not None and len(self._threads) >= self._max_threads
            if is_full and thread_id not in self._threads:
                victim = next((id for id in self._finished if id not in pinned), None)
                if victim is None:
                    raise self._refusal()
            if reserve:
                self._remove(victim)
                self._note(thread_id, "pending")
            return victim

    def written(self, thread_id: str, status: Status | None) -> None:
        with self._guard:
            if status is None:
                self._remove(thread_id)
            else:
                self._note(thread_id, status)

    def used(self, thread_id: str) -> None:
        with self._guard:
            if thread_id in self._finished:
                self._finished.move_to_end(thread_id)

    def next_expired(self, pinned: Container[str]) -> str | None:
        with self._guard:
            while self._ttl and self._threads:
                thread_id, (written_at, status) = next(iter(self._threads.items()))
                if written_at + self._ttl > time.monotonic():
                    break
                if thread_id not in pinned:
                    self._remove(thread_id)
                    return thread_id
                self._note(thread_id, status)
            return None

    def _note(self, thread_id: str, status: Status) -> None:
        self._remove(thread_id)
        self._threads[thread_id] = time.monotonic(), status
        if status == "finished":
            self._finished[thread_id] = None

    def _remove(self, thread_id: str | None) -> None:
        if thread_id is not None:
            self._threads.pop(thread_id, None)
            self._finished.pop(thread_id, None)

    def _refusal(self) -> ThreadLimitError:
        counts = Counter(status for _, status in self._threads.values())
        shown = ", ".join(f"{counts[status]} {status}" for status in STATUSES)
        return ThreadLimitError(
            f"max_threads={self._max_threads} is reached and no thread can be dropped ({shown}). "
            "Only a finished thread whose transcript is stored can: resume or delete some."
        )
