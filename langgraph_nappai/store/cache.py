"""What searches have read, bounded in bytes. Its callers tell by versions what is stale."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from cachetools import LRUCache

from langgraph_nappai.core.steps import Steps, in_thread, outcome, run

T = TypeVar("T")

_OVERHEAD = 400  # bytes that Python spends on a key and its place in the cache


class Cache:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.clear()

    def clear(self) -> None:
        self._guard = threading.Lock()
        self._held: LRUCache[Hashable, tuple[Any, int]] = LRUCache(
            self._most_bytes, getsizeof=lambda held: held[1]
        )
        self._loading: dict[Hashable, Future[Any]] = {}
        self._pid = os.getpid()

    def get(self, key: Hashable) -> Any:
        with self._lock():
            held = self._held.get(key)
        return None if held is None else held[0]

    def put(self, key: Hashable, value: object, size: int = 0) -> None:
        with self._lock():
            self._held.pop(key, None)
            if size + _OVERHEAD <= self._most_bytes:
                self._held[key] = (value, size + _OVERHEAD)

    def load_once(self, key: Hashable, steps: Steps[T]) -> Steps[T]:
        """Run `steps`, or wait for the same load if another caller has started it.

        It has a thread of its own, so no event loop does its work and no caller can cancel it.
        """

        def load() -> T:
            try:
                return run(steps)
            finally:
                with self._lock():
                    self._loading.pop(key, None)

        with self._lock():
            if key not in self._loading:
                self._loading[key] = in_thread(load)
            loading = self._loading[key]
        return outcome(loading)

    def _lock(self) -> threading.Lock:
        if self._pid != os.getpid():  # a fork copies a held lock, but not the thread that holds it
            self.clear()
        return self._guard
