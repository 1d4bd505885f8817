"""A lock for each key, shared by OS threads and asyncio tasks, that costs nothing when free."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future

from langgraph_nappai.core.steps import Steps, Wait, outcome, promise


class KeyedLock:
    def __init__(self) -> None:
        self._guard = threading.RLock()
        # The holder, then the waiters: each with its OS thread, and the future that wakes it.
        self._queues: dict[str, deque[tuple[int, Future[None] | None]]] = {}

    def enter(self, key: str, timeout: float | None) -> Steps[None]:
        """Wait for the key, first come first served, or raise `TimeoutError`."""
        with self._guard:
            queue = self._queues.get(key)
            if queue is None:
                self._queues[key] = deque([(threading.get_ident(), None)])
                return
            turn = promise()
            queue.append(place := (threading.get_ident(), turn))
        try:
            yield from outcome(turn, timeout)
        except BaseException:
            with self._guard:
                if turn.done():
                    self.leave(key)
                else:
                    queue.remove(place)
            raise

    def leave(self, key: str) -> None:
        with self._guard:
            queue = self._queues[key]
            queue.popleft()
            if not queue:
                del self._queues[key]
            elif turn := queue[0][1]:
                turn.set_result(None)

    def would_deadlock(self, key: str) -> Steps[bool]:
        """Whether the caller would block the event loop on which a task ahead of it runs."""
        with self._guard:
            ahead = [thread for thread, _ in self._queues.get(key, ())]
        if threading.get_ident() not in ahead:
            return False
        is_blocking: bool = yield Wait(lambda: True, _no)  # tells `run` from `arun`
        return is_blocking


async def _no() -> bool:
    return False
