"""Waiting for each other and for time, in ways that OS threads, greenlets and tasks can share."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from langgraph_nappai.core.steps import DONE, Steps, in_thread, is_blocking, promise, signal

Owner = TypeVar("Owner")


class _Place(NamedTuple, Generic[Owner]):
    owner: Owner
    event_loop: object  # the one that it runs on, if any
    turn: Future[None] | None  # wakes it, unless it found the key free


class KeyedLock(Generic[Owner]):
    """A fair lock for each key, which costs nothing while it is free."""

    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._queues: dict[Hashable, list[_Place[Owner]]] = {}  # the holder, then the waiters

    def owners(self, key: Hashable) -> list[Owner]:
        """The holder, then the waiters."""
        with self._guard:
            return [place.owner for place in self._queues.get(key, ())]

    def holders(self) -> list[Owner]:
        with self._guard:
            return [queue[0].owner for queue in self._queues.values()]

    def enter(
        self, key: Hashable, owner: Owner, timeout: float | None, *, goes_next: bool = False
    ) -> Steps[None]:
        """Queue at once. The result waits for the key, or raises `TimeoutError`.

        In either case `owner` must call `leave`.
        """
        event_loop = asyncio._get_running_loop()
        with self._guard:
            queue = self._queues.setdefault(key, [])
            turn = promise() if queue else None
            ahead = queue[:1] if goes_next else queue.copy()
            queue.insert(len(ahead), _Place(owner, event_loop, turn))
        if turn is None:
            return DONE
        shares_event_loop = any(event_loop and one.event_loop is event_loop for one in ahead)
        return _wait(turn, timeout, shares_event_loop)

    def leave(self, key: Hashable, owner: Owner) -> None:
        """Stop holding the key or waiting for it, if `owner` does either."""
        with self._guard:
            queue = [place for place in self._queues.get(key, ()) if place.owner is not owner]
            if queue:
                self._queues[key] = queue
                if queue[0].turn and not queue[0].turn.done():
                    queue[0].turn.set_result(None)
            else:
                self._queues.pop(key, None)


def _wait(turn: Future[None], timeout: float | None, shares_event_loop: bool) -> Steps[None]:
    if shares_event_loop and (yield from is_blocking()):
        timeout = 0  # a blocking wait would stop the very task that it waits for
    yield from signal(turn, timeout)


class Alarm:
    """A call that is made later, on an OS thread of its own, unless it is cancelled first."""

    __slots__ = ("call",)

    def __init__(self, seconds: float, call: Callable[[], object]) -> None:
        self.call: Callable[[], object] | None = call
        _clock.add(time.monotonic() + seconds, self)

    def cancel(self) -> None:
        self.call = None


class _AlarmClock:
    """One OS thread waits for all alarms, so they go off even while an event loop is blocked."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.RLock()  # entered directly, as Ctrl-C could leave a condition held
        self._changed = threading.Condition(self._guard)
        self._alarms: list[tuple[float, int, Alarm]] = []
        self._numbers = itertools.count()
        self._is_running = False

    def add(self, due: float, alarm: Alarm) -> None:
        with self._guard:
            heapq.heappush(self._alarms, (due, next(self._numbers), alarm))
            if not self._is_running:
                with suppress(RuntimeError):  # the interpreter is shutting down
                    threading.Thread(target=self._serve, name="nappai-alarms", daemon=True).start()
                    self._is_running = True
            elif self._alarms[0][2] is alarm:
                self._changed.notify()

    def _serve(self) -> None:
        with self._guard:
            while self._alarms:
                if (left := self._alarms[0][0] - time.monotonic()) > 0:
                    self._changed.wait(left)
                elif call := heapq.heappop(self._alarms)[2].call:
                    in_thread(call)
            self._is_running = False


def after_fork(reset: Callable[[], None]) -> None:
    """Have a forked child make this call, as it has neither its parent's threads nor its locks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


_clock = _AlarmClock()
after_fork(_clock.reset)
