"""Checkpoint ids are timestamps, and the greatest is the latest. A slow clock must not matter."""

from __future__ import annotations

import re
from typing import Any

from langgraph.checkpoint.base import id as generator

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


def stay_after(*seen: str | None) -> None:
    """Make every id that this process creates from now on greater than those it has read."""
    if parts := _TIME_ORDERED.fullmatch(max(filter(None, seen), default="")):
        advance_to(int("".join(parts.groups()), 16))


def advance_to(ticks: int) -> None:
    # Private to LangGraph, so a test pins it, and a put below its parent is refused.
    if ticks > (generator._last_v6_timestamp or 0):
        generator._last_v6_timestamp = ticks  # type: ignore[assignment]
