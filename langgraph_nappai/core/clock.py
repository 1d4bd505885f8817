"""The time of day, in the units that Cassandra and UUIDs count it in."""

from __future__ import annotations

import time
from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)
_TICKS_AT_1970 = 0x01B21DD213814000


def now() -> int:
    """Microseconds since 1970."""
    return time.time_ns() // 1000


def ticks_at(microseconds: int) -> int:
    """A UUID's time: ticks of 100 ns since 1582."""
    return microseconds * 10 + _TICKS_AT_1970


def date_of(ticks: int) -> datetime:
    return _EPOCH + timedelta(microseconds=(ticks - _TICKS_AT_1970) // 10)
