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

_LONGEST_WAIT = 0.003  # seconds, for the next put
_LONGEST_DELAY = 2  # seconds, for the batch that is on its way before it
_MOST_WAITING = 8
_LARGEST_WAITING = 20_000  # bytes


def size_of(change: Change) -> int:
    return len(change.body or b"") if isinstance(change, Put) else 0


class WriteBatcher:
    """For the writes to one thread."""

    __slots__ = ("_guard", "_in_flight", "_waiting")

    def __init__(self, guard: threading.RLock) -> None:
        self._guard = guard
        self._waiting: dict[Future[bool], list[Change]] = {}
        self._in_flight: Future[None] | None = None

    def write_now(self, changes: list[Change], send: Send) -> Steps[None]:
        """Write at once, together with whatever waits."""
        with self._guard:
            waiting, self._waiting = self._waiting, {}
            ended = self._in_flight = promise()
        stored = False
        try:
            yield from send(_merged([*waiting.values(), changes]) if waiting else changes)
            stored = True
        finally:
            if self._in_flight is ended:
                self._in_flight = None
            ended.set_result(None)
            for sent in waiting:
                sent.set_result(stored)

    def write_soon(self, changes: list[Change], send: Send) -> Steps[None]:
        """Write with the next batch, or alone if none leaves soon."""
        if len(self._waiting) < _MOST_WAITING and sum(map(size_of, changes)) <= _LARGEST_WAITING:
            sent = promise()
            with self._guard:
                self._waiting[sent] = changes
            try:
                yield from self._wait_for_put(sent)
            finally:
                with self._guard:
                    taken = self._waiting.pop(sent, None) is None
            if taken:
                stored = yield from outcome(sent)
                if stored:
                    return
        yield from self.write_now(changes, send)

    def _wait_for_put(self, sent: Future[bool]) -> Steps[None]:
        """LangGraph starts a put only when the one before has ended, so the wait begins then.

        Otherwise a worker would batch least, and send most, when it is busiest.
        """
        with suppress(TimeoutError):
            if in_flight := self._in_flight:
                yield from outcome(in_flight, _LONGEST_DELAY)
            yield from outcome(sent, _LONGEST_WAIT)


def _merged(batches: list[list[Change]]) -> list[Change]:
    """Two of them may carry a chunk that neither knew to be stored."""
    changes = sorted((change for batch in batches for change in batch), key=lambda c: c.at)
    return list({c[1:4] if isinstance(c, Put) else id(c): c for c in changes}.values())
