"""The server's clock, and the lifetimes that it takes."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from uuid import UUID

import cassandra

from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import now, ticks_at

_LONGEST_TTL = 10 * 365 * 86400
# Many servers refuse an expiry after 19 January 2038. An hour less allows for nodes' clocks.
_LAST_EXPIRY = 2**31 - 3600
_LARGEST_DRIFT = 500_000  # microseconds


class ServerClock(NamedTuple):
    """The server's time, in microseconds, when each of this machine's two clocks was at 0."""

    by_monotonic: int
    by_time_of_day: int

    @staticmethod
    def of(moment: UUID) -> ServerClock:
        server = (moment.time - ticks_at(0)) // 10
        return ServerClock(server - time.monotonic_ns() // 1000, server - now())

    def read(self) -> int | None:
        """None if the two disagree: the machine has slept, or its time of day was set."""
        estimate = self.by_monotonic + time.monotonic_ns() // 1000
        return estimate if abs(self.by_time_of_day + now() - estimate) < _LARGEST_DRIFT else None


def ttl_seconds(ttl: inputs.Duration | None, lifetimes: int = 1) -> int:
    """Whole seconds, or 0 for never, for rows that live up to `lifetimes` times `ttl`."""
    whole = math.ceil(inputs.seconds(ttl, "ttl") or 0)
    if whole * lifetimes > _LONGEST_TTL:
        raise ValueError(f"ttl must be {10 // lifetimes} years at most")
    return whole


def expires_too_late(error: Exception) -> bool:
    return isinstance(
        error, cassandra.InvalidRequest
    ) and "maximum supported expiration date" in str(error)


def with_ttl_capped(prepared: Any, values: Sequence[Any]) -> list[Any]:
    longest = _LAST_EXPIRY - int(time.time())
    return [
        longest
        if column.name == "[ttl]" and isinstance(value, int) and value > longest > 0
        else value
        for column, value in zip(prepared.column_metadata, values, strict=True)
    ]
