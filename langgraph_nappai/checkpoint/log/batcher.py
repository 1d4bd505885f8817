"""A task's writes are nearly always followed at once by a put, so they go in its batch.

A request or a commit costs far more than one more row in it does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from langgraph_nappai.checkpoint.log.backend import Change, Put
from langgraph_nappai.core.steps import Steps, outcome, promise

Send = Callable[[list[Change]], Steps[None]]

_LONGEST_WAIT = 0.003  # seconds
_MOST_WAITING = 8
_LARGEST_WAITING = 20_000  # bytes


def size_of(change: Change) -> int:
    return len(change.body or b"") if isinstance(change, Put) else 0


class WriteBatcher:
    """For the writes to one thread."""

    __slots__ = ("_guard", "_waiting")

    def __init__(self, guard: threading.RLock) -> None:
        self._guard = guard
        self._waiting: dict[Future[bool], list[Change]] = {}

    def write_now(self, changes: list[Change], send: Send) -> Steps[None]:
        """Write at once, together with whatever waits."""
        if not self._waiting:
            return send(changes)
        return self._write_all(changes, send)

    def write_soon(self, changes: list[Change], send: Send) -> Steps[None]:
        """Write with the next batch, or alone if none leaves soon."""
        if len(self._waiting) < _MOST_WAITING and sum(map(size_of, changes)) <= _LARGEST_WAITING:
            sent = promise()
            with self._guard:
                self._waiting[sent] = changes
            try:
                with suppress(TimeoutError):
                    yield from outcome(sent, _LONGEST_WAIT)
            finally:
                with self._guard:
                    taken = self._waiting.pop(sent, None) is None
            if taken:
                stored = yield from outcome(sent)
                if stored:
                    return
        yield from self.write_now(changes, send)

    def _write_all(self, changes: list[Change], send: Send) -> Steps[None]:
        with self._guard:
            waiting, self._waiting = self._waiting, {}
        stored = False
        try:
            # Both may carry a chunk that neither knew to be stored.
            merged = {c[1:4] if isinstance(c, Put) else id(c): c for c in _all(waiting, changes)}
            yield from send(list(merged.values()))
            stored = True
        finally:
            for sent in waiting:
                sent.set_result(stored)


def _all(waiting: dict[Future[bool], list[Change]], changes: list[Change]) -> list[Change]:
    return sorted((c for some in (*waiting.values(), changes) for c in some), key=lambda c: c.at)
