"""The time of day, and checkpoint ids, which are times too. The greatest id is the latest."""

from __future__ import annotations

import re
import threading
import time
from datetime import UTC, datetime, timedelta

from langgraph.checkpoint.base.id import uuid6

from langgraph_nappai.core import private

_EPOCH = datetime.fromtimestamp(0, UTC)
_TICKS_AT_1970 = 0x01B21DD213814000
_TIME_ORDERED = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-[89ab][0-9a-f]{3}-.{12}")
_MANY_AHEAD = 1000

_ahead: dict[str, int] = {}  # the latest ticks of each thread that a faster clock has written
_guard = threading.RLock()


def now() -> int:
    """Microseconds since 1970."""
    return time.time_ns() // 1000


def ticks_at(microseconds: int) -> int:
    """A UUID's time: ticks of 100 ns since 1582."""
    return microseconds * 10 + _TICKS_AT_1970


def date_of(ticks: int) -> datetime:
    return _EPOCH + timedelta(microseconds=(ticks - _TICKS_AT_1970) // 10)


def ticks_of(id: str) -> int:
    """When a checkpoint id was made, or 0 if it is not one of LangGraph's."""
    parts = _TIME_ORDERED.fullmatch(id)
    return int("".join(parts.groups()), 16) if parts else 0


def time_of(id: str) -> int:
    """When an id was made, in microseconds since 1970, rounded up."""
    return (ticks_of(id) - _TICKS_AT_1970) // 10 + 1


def stay_after(thread_id: str, *seen: str | None) -> None:
    """Make every id that this process creates for a thread greater than those it has read of it.

    The ids of other threads keep to this machine's clock.
    """
    ticks, present = ticks_of(max(filter(None, seen), default="")), ticks_at(now())
    if ticks >= present:
        private.pass_checkpoint_ids_through(_later)
        with _guard:
            if len(_ahead) > _MANY_AHEAD:
                for passed in [name for name, last in _ahead.items() if last < present]:
                    del _ahead[passed]
            _ahead[thread_id] = max(ticks, _ahead.get(thread_id, 0))


def new_id(thread_id: str) -> str:
    return _later(thread_id, str(uuid6()))


def _later(thread_id: str | None, id: str) -> str:
    """Where the thread is not known, the id must be later than that of any."""
    with _guard:
        names = [*_ahead] if thread_id is None else [thread_id]
        ticks = max((_ahead.get(name, 0) for name in names), default=0) + 1
        if ticks <= ticks_of(id):
            return id
        _ahead.update(dict.fromkeys(names, ticks))
    return f"{ticks >> 28:08x}-{ticks >> 12 & 0xFFFF:04x}-6{ticks & 0xFFF:03x}{id[18:]}"
