"""The time of day, and checkpoint ids, which are times too. The greatest id is the latest."""

from __future__ import annotations

import re
import time
from datetime import UTC, datetime, timedelta

from langgraph.checkpoint.base.id import uuid6

from langgraph_nappai.core import private

_EPOCH = datetime.fromtimestamp(0, UTC)
_TICKS_AT_1970 = 0x01B21DD213814000
_TIME_ORDERED = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-[89ab][0-9a-f]{3}-.{12}")


def now() -> int:
    """Microseconds since 1970."""
    return time.time_ns() // 1000


def ticks_at(microseconds: int) -> int:
    """A UUID's time: ticks of 100 ns since 1582."""
    return microseconds * 10 + _TICKS_AT_1970


def date_of(ticks: int) -> datetime:
    return _EPOCH + timedelta(microseconds=(ticks - _TICKS_AT_1970) // 10)


def new_id() -> str:
    return str(uuid6())


def ticks_of(id: str) -> int:
    """When a checkpoint id was made, or 0 if it is not one of LangGraph's."""
    parts = _TIME_ORDERED.fullmatch(id)
    return int("".join(parts.groups()), 16) if parts else 0


def time_of(id: str) -> int:
    """When an id was made, in microseconds since 1970, rounded up."""
    return (ticks_of(id) - _TICKS_AT_1970) // 10 + 1


def stay_after(*seen: str | None) -> None:
    """Make every id that this process creates from now on greater than those it has read."""
    private.advance_checkpoint_ids(ticks_of(max(filter(None, seen), default="")))
