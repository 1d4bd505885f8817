"""Messages as rows, in the form that langchain-community's Cassandra history has them."""

from __future__ import annotations

import json
import random
import threading
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, convert_to_messages, messages_from_dict

from langgraph_nappai.clock import now, ticks_at
from langgraph_nappai.errors import UnreadableMessageError
from langgraph_nappai.history.storage import Row
from langgraph_nappai.paths import culprit

LARGEST_MESSAGE = 4 * 1024 * 1024  # bytes of JSON; Astra DB takes values of up to 5 MB
GAP = 10  # ticks from one row to the next, which leaves room to put a row between them
_KINDS = ("Human", "AI", "System", "Chat", "Function", "Tool")
_READABLE = {"remove", *(k.lower() for k in _KINDS), *(f"{k}MessageChunk" for k in _KINDS)}


def as_message(item: Any, label: str) -> BaseMessage:
    if isinstance(item, BaseMessage):
        return item
    try:
        return convert_to_messages([item])[0]
    except Exception:
        raise ValueError(f"{label}, of type {type(item).__name__}, is not a message") from None


def encode(item: Any, label: str, spare: int = 0) -> str:
    """The body of a row. A refusal names the message and the part at fault, never its text."""
    message = as_message(item, label)
    refusal = f"{label} ({type(message).__name__}, id {message.id!r}) cannot be stored"
    if message.type not in _READABLE:
        raise ValueError(f"{refusal}: LangChain cannot read back its type, {message.type!r}")
    try:
        data = message.model_dump(warnings="error")
    except ValueError:
        raise ValueError(f"{refusal}: one of its fields has the wrong type") from None
    try:
        body = json.dumps({"type": message.type, "data": data})
    except (TypeError, ValueError):
        raise ValueError(f"{refusal}: {culprit(message, label, _as_json)}, is not JSON") from None
    if len(body) + spare > LARGEST_MESSAGE:
        raise ValueError(f"{refusal}: it has {len(body):,} bytes, the limit is {LARGEST_MESSAGE:,}")
    return body


def _as_json(part: object) -> str:
    return json.dumps(part, default=lambda model: model.model_dump())


def decode(row: Row, session: str) -> BaseMessage:
    try:
        return messages_from_dict([json.loads(row.body)])[0]
    except Exception as error:
        raise UnreadableMessageError(
            f"row {row.id} of session {session!r} is not a message ({type(error).__name__}); "
            "pass skip_unreadable=True to read around it"
        ) from None


def row_id(ticks: int, tail: int) -> UUID:
    """A version 1 UUID: a time in ticks of 100 ns, and 62 bits that tell writers apart."""
    clock = (ticks & 0xFFFFFFFF) << 32 | (ticks >> 32 & 0xFFFF) << 16 | 0x1000 | ticks >> 48
    return UUID(int=clock << 64 | 1 << 63 | tail)


class RowIds:
    """Hands out runs of ids, so that two turns written at once do not interleave."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._next = 0
        self._random = random.SystemRandom()

    def after(self, newest: int, count: int) -> list[UUID]:
        with self._guard:
            start = max(self._next, ticks_at(now()))
            self._next = start + count * GAP
        if start <= newest:  # the last writer's clock is ahead of ours
            start = newest + GAP * self._random.randint(1, 1000)
        tail = self._random.getrandbits(62)
        return [row_id(start + index * GAP, tail) for index in range(count)]
