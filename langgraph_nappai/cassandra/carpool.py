"""A task's writes are nearly always followed at once by a put. They travel in its batch.

A request costs the client and the server far more than one more statement in it does.
"""

from __future__ import annotations

import threading
from concurrent.futures import Future
from contextlib import suppress

from langgraph_nappai.cassandra.database import Call, Database, size_of
from langgraph_nappai.steps import Steps, outcome, promise

_PATIENCE = 0.003  # seconds
_SEATS = 8
_LARGEST_RIDER = 20_000


class Carpool:
    """For the writes to one partition."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._guard = threading.Lock()
        self._riders: dict[Future[bool], list[Call]] = {}

    def drive(self, calls: list[Call]) -> Steps[None]:
        """Write now, and take along whatever waits."""
        with self._guard:
            riders, self._riders = self._riders, {}
        arrived = False
        try:
            yield from self._database.write(
                [*calls, *(c for some in riders.values() for c in some)]
            )
            arrived = True
        finally:
            for seat in riders:
                seat.set_result(arrived)

    def ride(self, calls: list[Call]) -> Steps[None]:
        """Write with the next batch that leaves, or alone if none does soon."""
        if len(self._riders) < _SEATS and sum(map(size_of, calls)) <= _LARGEST_RIDER:
            seat = promise()
            with self._guard:
                self._riders[seat] = calls
            try:
                with suppress(TimeoutError):
                    yield from outcome(seat, _PATIENCE)
            finally:
                with self._guard:
                    taken = self._riders.pop(seat, None) is None
            if taken and (yield from outcome(seat)):
                return
        yield from self.drive(calls)
