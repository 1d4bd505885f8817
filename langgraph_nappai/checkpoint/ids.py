"""Checkpoint ids are timestamps, and the greatest is the latest. A slow clock must not matter."""

from __future__ import annotations

import re
from typing import Any

from langgraph.checkpoint.base import id as generator

from langgraph_nappai.core import private
from langgraph_nappai.core.clock import ticks_at

_TIME_ORDERED = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-[89ab][0-9a-f]{3}-.{12}")


def new_id() -> str:
    return str(generator.uuid6())


def next_version(current: Any) -> Any:
    if not isinstance(current, str):
        return (current or 0) + 1
    counter = current.partition(".")[0]  # a thread that another saver began
    return str(int(counter) + 1).zfill(len(counter))


def is_time_ordered(id: str) -> bool:
    return _TIME_ORDERED.fullmatch(id) is not None


def ticks_of(id: str) -> int:
    parts = _TIME_ORDERED.fullmatch(id)
    return int("".join(parts.groups()), 16) if parts else 0


def time_of(id: str) -> int:
    """When an id was made, in microseconds since 1970, rounded up."""
    return (ticks_of(id) - ticks_at(0)) // 10 + 1


def stay_after(*seen: str | None) -> None:
    """Make every id that this process creates from now on greater than those it has read."""
    private.advance_checkpoint_ids(ticks_of(max(filter(None, seen), default="")))
