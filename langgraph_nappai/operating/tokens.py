"""Counting each message's tokens once, though nodes write old messages again."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from langgraph_nappai.mirror.channel import listed


class Tokens:
    """It is given writes oldest first."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._unnamed: set[str] = set()  # older LangGraph gives a message its id only later
        self._knows_state = False

    def needs_state(self, writes: Iterable[Any]) -> bool:
        """A reply comes first in its write. One further down may be from before the page."""
        later = (one for write in writes for one in listed(write)[1:])
        return not self._knows_state and any(_usage(one) and self._is_new(one) for one in later)

    def note_state(self, values: Iterable[Any]) -> None:
        self._knows_state = True
        self.count(values)

    def count(self, writes: Iterable[Any]) -> int:
        total = 0
        for messages in map(listed, writes):
            for message in filter(_usage, messages):
                is_lone = len(messages) == 1 and not message.id  # a model may repeat itself
                total += _usage(message) if is_lone or self._is_new(message) else 0
                if message.id:
                    self._ids.add(message.id)
                    self._unnamed.discard(_mark(message))
                else:
                    self._unnamed.add(_mark(message))
        return total

    def _is_new(self, message: Any) -> bool:
        return message.id not in self._ids and _mark(message) not in self._unnamed


def _usage(message: Any) -> int:
    return int((getattr(message, "usage_metadata", None) or {}).get("total_tokens", 0))


def _mark(message: Any) -> str:
    return repr((message.text[:200], sorted(message.usage_metadata.items())))
