"""A lock for each key, shared by OS threads and asyncio tasks, that costs nothing when free."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future

from langgraph_nappai.steps import Steps, outcome, promise


class Turnstile:
    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._queues: dict[str, deque[Future[None]]] = {}

    def enter(self, key: str, timeout: float | None) -> Steps[None]:
        """Wait for the key, first come first served, or raise `TimeoutError`."""
        with self._guard:
            queue = self._queues.get(key)
            if queue is None:
                self._queues[key] = deque()
                return
            turn = promise()
            queue.append(turn)
        try:
            yield from outcome(turn, timeout)
        except BaseException:
            with self._guard:
                if turn.done():
                    self.leave(key)
                else:
                    queue.remove(turn)
            raise

    def leave(self, key: str) -> None:
        with self._guard:
            if queue := self._queues[key]:
                queue.popleft().set_result(None)
            else:
                del self._queues[key]
