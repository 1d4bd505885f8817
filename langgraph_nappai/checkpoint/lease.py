"""A fair lock across processes, over any backend that can compare and set a text that expires.

The text is a queue: the holder, then the waiters in order of arrival. Only the first in the
queue gives it a new lifetime, so it expires if that one dies, and the others queue again.
"""

from __future__ import annotations

import asyncio
import logging
import os
import random
import threading
import time
from contextlib import suppress

from langgraph_nappai.checkpoint.log.backend import Backend
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, arun, in_thread, run, sleep

logger = logging.getLogger("langgraph_nappai")

LEASE = 10  # seconds
_HANDOVER = 3  # seconds for the next in the queue to claim the lock
_LONGEST_POLL = 0.5  # seconds, well within a handover
_TICK = 0.1  # seconds between looks for leases to renew
_ROUNDING = 1  # a backend may count a lease in whole seconds
_ATTEMPTS = 3
_PREFIX = "2 "  # any other text is a holder of another format, and is never rewritten


def _queue(text: str | None) -> list[str]:
    if text is None:
        return []
    return text.split(" ")[2:] if text.startswith(_PREFIX) else [text]


def _text(queue: list[str]) -> str | None:
    # No two texts are equal, so a waiter cannot write back a lifetime from before a renewal.
    return _PREFIX + " ".join([os.urandom(6).hex(), *queue]) if queue else None


def holder_of(backend: Backend, thread_id: str) -> Steps[str | None]:
    leases = yield from backend.read_leases([thread_id])
    return _queue(leases[thread_id][0])[0] if leases else None


class Lease:
    """One hold of one thread's lock."""

    def __init__(self, backend: Backend, thread_id: str) -> None:
        self._backend = backend
        self._name = thread_id
        self.id = os.urandom(12).hex()
        self._written: str | None = None
        self._good_until = 0.0
        self._ended = False

    def take(self, deadline: float) -> Steps[None]:
        """Wait for the lock until `deadline` on the monotonic clock, or raise `TimeoutError`."""
        try:
            taken = yield from self._wait(deadline)
        except BaseException:
            in_thread(lambda: run(self._abandon()))
            raise
        if not taken:
            yield from self._leave(None)
            raise TimeoutError
        _renewer.add(self)

    def check(self) -> None:
        """Raise unless the lock has surely been held ever since it was taken. This does no I/O."""
        if not self.is_held():
            raise StorageError(
                f"the lock on thread {self._name!r} was released or could not be renewed, "
                "so another worker may have held it meanwhile"
            )

    def release(self) -> Steps[None]:
        """Pass the lock on, and raise as `check` would have."""
        held_throughout, self._ended = self.is_held(), True
        _renewer.discard(self)
        try:
            yield from self._leave(self._written)
        except BaseException:
            in_thread(lambda: run(self._abandon()))
            raise
        if not held_throughout:
            self.check()

    def is_held(self) -> bool:
        if time.monotonic() >= self._good_until:
            self._ended = True
        return not self._ended

    def _wait(self, deadline: float) -> Steps[bool]:
        began, failures, pause = time.monotonic(), 0, None
        while True:
            try:
                text, life = None, 0  # the first try takes the lock to be free
                if pause is not None:
                    yield from sleep(pause)
                    text, life = yield from self._read()
                queue = _queue(text)
                if queue[:1] in ([], [self.id]):
                    asked_at = time.monotonic()
                    granted = yield from self._claim(text)
                    if granted and time.monotonic() - asked_at < LEASE / 2:
                        self._good_until = asked_at + LEASE - _ROUNDING
                        return True
                    if granted:  # a slow answer, as on first connecting, may leave little lease
                        pause = 0.0
                        continue
                elif text and text.startswith(_PREFIX) and self.id not in queue:
                    yield from self._backend.swap_lease(
                        self._name, text, _text([*queue, self.id]), life
                    )
            except StorageError:  # it may have been granted; asking again tells
                failures, pause = failures + 1, random.uniform(0, _TICK)
                if failures == _ATTEMPTS:
                    raise
                continue
            failures, now = 0, time.monotonic()
            if now >= deadline:
                return False
            # A waiter that is far back in the queue, or has waited long, polls less often.
            ahead = queue.index(self.id) if self.id in queue else random.random()
            pause = min(0.02 * ahead + (now - began) / 20, _LONGEST_POLL, deadline - now)

    def _read(self) -> Steps[tuple[str | None, int]]:
        leases = yield from self._backend.read_leases([self._name])
        return leases.get(self._name, (None, 1))

    def _claim(self, text: str | None) -> Steps[bool]:
        """Give the queue a whole lease if this one is first in it. None stands for a free lock."""
        queue = _queue(text) or [self.id]
        while queue[:1] == [self.id]:
            new = _text(queue)
            text = yield from self._backend.swap_lease(self._name, text, new, LEASE)
            if text == new:
                self._written = new
                return True
            queue = _queue(text)
        return False

    def _renew(self) -> Steps[None]:
        while self.is_held():
            asked_at = time.monotonic()
            try:
                granted = yield from self._claim(self._written)
            except StorageError as error:
                logger.warning("cannot renew the lock on thread %r: %s", self._name, error)
                yield from sleep(2 * _TICK)
                continue
            if not granted:
                self._ended = True
            elif self.is_held():
                self._good_until = asked_at + LEASE - _ROUNDING
                yield from sleep(LEASE / 5)

    def _leave(self, text: str | None) -> Steps[None]:
        """Get out of the queue. `text` saves a read if this one is known to be first in it."""
        for _ in range(_ATTEMPTS):
            with suppress(StorageError):  # at worst the queue expires by itself
                while True:
                    life = _HANDOVER
                    if _queue(text)[:1] != [self.id]:
                        text, life = yield from self._read()
                    queue = _queue(text)
                    if self.id not in queue:
                        return
                    life = _HANDOVER if queue[0] == self.id else life
                    new = _text([other for other in queue if other != self.id])
                    text = yield from self._backend.swap_lease(self._name, text, new, life)
                    if self.id not in _queue(text):
                        return

    def _abandon(self) -> Steps[None]:
        for pause in (0, _LONGEST_POLL):  # a request in flight may be applied in between
            yield from sleep(pause)
            yield from self._leave(None)


class _Renewer:
    """Renews leases side by side on an OS thread, so that they outlast a blocked event loop."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.RLock()
        self._due: dict[Lease, float] = {}  # leases that wait for their first renewal
        self._running = False

    def add(self, lease: Lease) -> None:
        with self._guard:
            self._due[lease] = time.monotonic() + LEASE / 5
            if not self._running:
                threading.Thread(
                    target=lambda: asyncio.run(self._serve()), name="nappai-lease", daemon=True
                ).start()
                self._running = True

    def discard(self, lease: Lease) -> None:
        with self._guard:
            self._due.pop(lease, None)

    async def _serve(self) -> None:
        tasks: list[asyncio.Task[None]] = []
        while True:
            await asyncio.sleep(_TICK)
            tasks = [task for task in tasks if not task.done()]
            with self._guard:
                for lease, due in list(self._due.items()):
                    if due <= time.monotonic():
                        self.discard(lease)
                        tasks.append(asyncio.create_task(arun(lease._renew())))
                if not tasks and not self._due:
                    self._running = False
                    return


_renewer = _Renewer()
if hasattr(os, "register_at_fork"):  # a child has neither its parent's thread nor its leases
    os.register_at_fork(after_in_child=_renewer.reset)
