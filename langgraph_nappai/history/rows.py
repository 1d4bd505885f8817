"""Messages as rows, in the form that langchain-community's Cassandra history has them."""

from __future__ import annotations

import base64
import json
import os
from functools import reduce
from operator import getitem
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, convert_to_messages, messages_from_dict

from langgraph_nappai.core.errors import UnreadableMessageError
from langgraph_nappai.core.paths import culprit
from langgraph_nappai.history.backend import Row

LARGEST_MESSAGE = 32 * 1024 * 1024  # bytes of JSON
LARGEST_ROW = 4 * 1024 * 1024  # Astra DB takes values of up to 5 MB
PLACEHOLDER = "nappai_placeholder"  # in the `additional_kwargs` of what stands for a message
_BYTES = os.urandom(16).hex()  # tags base64 while a message is encoded, and is never stored
_SPARE_DEPTH = 100  # a reader's call stack may be deeper than the writer's
GAP = 10  # ticks from one row to the next, which leaves room to put a row between them
BY_GRAPH = 0x2A17  # the clock sequence in the id of a row that a checkpointer wrote
_STAND_IN = "row-"
_KINDS = ("Human", "AI", "System", "Chat", "Function", "Tool")
_READABLE = {"remove", *(k.lower() for k in _KINDS), *(f"{k}MessageChunk" for k in _KINDS)}


def as_message(item: Any, label: str) -> BaseMessage:
    if isinstance(item, BaseMessage):
        return item
    try:
        return convert_to_messages([item])[0]
    except Exception:
        raise ValueError(f"{label}, of type {type(item).__name__}, is not a message") from None


def without_new_id(item: Any, label: str) -> BaseMessage:
    """`as_message`, but with no id that was made up just now, as it would differ each time."""
    message = as_message(item, label)
    if message is not item and not (isinstance(item, dict) and item.get("id")):
        message.id = None
    return message


class TooLargeError(ValueError):
    """A message would be stored if it were smaller."""


def encode(item: Any, label: str, spare: int = 0) -> str:
    """The body of a row. A refusal names the message and the part at fault, never its text."""
    message = as_message(item, label)
    refusal = f"{label} ({type(message).__name__}, id {message.id!r}) cannot be stored"
    if message.type not in _READABLE:
        raise ValueError(f"{refusal}: LangChain cannot read back its type, {message.type!r}")
    try:
        body = as_json({"type": message.type, "data": message.model_dump(warnings="error")})
        if _BYTES in body:
            row, paths = json.loads(body), list[Any]()
            body = json.dumps(_untagged(row, [], paths) | {"bytes": paths})
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"{refusal}: {_fault(message, label)}") from None
    if len(body) + spare > LARGEST_MESSAGE:
        size = f"it has {len(body):,} bytes, the limit is {LARGEST_MESSAGE:,}"
        raise TooLargeError(f"{refusal}: {size}")
    return body


def as_json(part: object) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes | bytearray):
            return _BYTES + base64.b64encode(value).decode()
        if hasattr(value, "model_dump"):
            return value.model_dump()
        raise TypeError

    text = json.dumps(part, default=plain)
    if text.count("[") + text.count("{") > _SPARE_DEPTH:
        json.loads("[" * _SPARE_DEPTH + text + "]" * _SPARE_DEPTH)
    return text


def _fault(message: BaseMessage, label: str) -> str:
    try:
        as_json(dict(message))
    except RecursionError:
        return f"{culprit(message, label, as_json, deepest=1)}, is nested too deeply"
    except (TypeError, ValueError):
        return f"{culprit(message, label, as_json)}, is not JSON"
    return "one of its fields has the wrong type or is nested too deeply"


def _untagged(value: Any, path: list[Any], paths: list[Any]) -> Any:
    """Bytes are stored as plain base64, which any reader takes. `paths` gets where they are."""
    if isinstance(value, dict):
        return {key: _untagged(part, [*path, key], paths) for key, part in value.items()}
    if isinstance(value, list):
        return [_untagged(part, [*path, index], paths) for index, part in enumerate(value)]
    if isinstance(value, str) and value.startswith(_BYTES):
        paths.append(path)
        return value.removeprefix(_BYTES)
    return value


def decode(row: Row, session: str) -> BaseMessage:
    try:
        stored = json.loads(row.body)
        for *path, last in stored.get("bytes", ()):
            holder = reduce(getitem, path, stored)
            holder[last] = base64.b64decode(holder[last])
        return messages_from_dict([stored])[0]
    except Exception as error:
        raise UnreadableMessageError(
            f"row {row.id} of session {session!r} is not a message ({type(error).__name__}); "
            "pass skip_unreadable=True to read around it"
        ) from None


def row_id(ticks: int, tail: int) -> UUID:
    """A version 1 UUID: a time in ticks of 100 ns, and 62 bits that tell writers apart."""
    clock = (ticks & 0xFFFFFFFF) << 32 | (ticks >> 32 & 0xFFFF) << 16 | 0x1000 | ticks >> 48
    return UUID(int=clock << 64 | 1 << 63 | tail)


def id_after(ticks: int) -> UUID:
    """An id between the rows of this time and those of the next."""
    # Cassandra compares the last bytes as signed, so a row of the next time can rarely be below.
    return row_id(min(ticks + 1, 2**60 - 1), 0)


def is_by_graph(id: UUID) -> bool:
    return id.clock_seq == BY_GRAPH


def stand_in_id(id: UUID) -> str:
    """The id that a message without one gets from its row."""
    return f"{_STAND_IN}{id}"


def row_of_stand_in(message_id: str) -> UUID | None:
    try:
        id = UUID(message_id.removeprefix(_STAND_IN))
    except ValueError:
        return None
    return id if message_id == stand_in_id(id) else None
