"""Connections of our own, between their uses.

Whoever finds none connects, and so learns why that fails. A pool of psycopg only logs the reason.
"""

from __future__ import annotations

import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from psycopg import errors

from langgraph_nappai.backends.postgres.wire import Connection, LostConnectionError

LONGEST_IDLE = 300  # seconds


class Spares:
    def __init__(self) -> None:
        self._idle: deque[tuple[float, Connection]] = deque()  # with the time of its last use
        self._pid = os.getpid()
        self._closings = 0
        weakref.finalize(self, _close_idle, self._pid, self._idle, math.inf)

    @contextmanager
    def lend(self, connect: Callable[[], Connection]) -> Iterator[Connection]:
        closings, db = self._closings, None
        with suppress(IndexError):
            _, db = self._idle.pop()
        db = db or connect()
        try:
            yield db
        except (LostConnectionError, errors.ReadOnlySqlTransaction):
            self.close()  # after a restart or a failover, the others are no better
            raise
        finally:
            if db.closed or closings != self._closings:
                db.pgconn.finish()
            else:
                self._idle.append((time.monotonic(), db))
            self.trim()

    def trim(self) -> None:
        _close_idle(self._pid, self._idle, time.monotonic() - LONGEST_IDLE)

    def close(self) -> None:
        """Those that are lent are closed when they come back."""
        self._closings += 1
        _close_idle(self._pid, self._idle, math.inf)


def _close_idle(pid: int, idle: deque[tuple[float, Connection]], before: float) -> None:
    """In a forked child, to close them would cut the parent off."""
    with suppress(IndexError):
        while pid == os.getpid() and idle[0][0] < before:
            _, db = idle.popleft()
            db.pgconn.finish()
