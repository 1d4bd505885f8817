"""Messages as rows, in the form that langchain-community's Cassandra history has them."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple
from uuid import UUID

import ormsgpack
from langchain_core.messages import BaseMessage, convert_to_messages, messages_from_dict
from langgraph.checkpoint.serde.base import SerializerProtocol
from pydantic_core import to_jsonable_python

from langgraph_nappai.core.errors import UnreadableError, UnreadableMessageError
from langgraph_nappai.core.paths import culprit
from langgraph_nappai.format.exact import Objects, RefusedError
from langgraph_nappai.format.serializer import DEFAULT, EXACT, MAY_BE_BINARY, PLAIN_ONLY, pack_tree
from langgraph_nappai.history.backend import Row

LARGEST_MESSAGE = 32 * 1024 * 1024  # bytes of JSON
LARGEST_ROW = 4 * 1024 * 1024  # Astra DB takes values of up to 5 MB
LARGEST_SEALED = LARGEST_ROW * 3 // 4  # before base64
PLACEHOLDER = "nappai_placeholder"  # in the `additional_kwargs` of what stands for a message
DAMAGED = "is damaged, and fails its checksum"  # stands for the body of such a row
_SCALARS = {type(None), bool, int, float, str}
_SPARE_DEPTH = 100  # a reader's call stack may be deeper than the writer's
GAP = 10  # ticks from one row to the next, which leaves room to put a row between them
BY_GRAPH = 0x2A17  # the clock sequence in the id of a row that a checkpointer wrote
_STAND_IN = "row-"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # which would make each reading of a message an edit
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


def encode(item: Any, label: str, objects: Objects = DEFAULT, spare: int = 0) -> str:
    """The body of a row. A refusal names the message and the part at fault, never its text."""
    message = as_message(item, label)
    refusal = f"{label} ({type(message).__name__}, id {message.id!r}) cannot be stored"
    if message.type not in _READABLE:
        raise ValueError(f"{refusal}: LangChain cannot read back its type, {message.type!r}")
    try:
        data, notes = message.model_dump(warnings="error"), _Notes([], [])
        fields = {name: getattr(message, name, dumped) for name, dumped in data.items()}
        if not _is_json(fields):
            data = _readable(fields, ["data"], notes, objects)
        row = {"type": message.type, "data": data}
        body = _dumps(row | {name: some for name, some in notes._asdict().items() if some})
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"{refusal}: {_fault(message, label)}") from None
    if len(body) + spare > LARGEST_MESSAGE:
        size = f"it has {len(body):,} bytes, the limit is {LARGEST_MESSAGE:,}"
        raise TooLargeError(f"{refusal}: {size}")
    return body


def as_json(part: object) -> str:
    """Raises on what no row can hold."""
    notes = _Notes([], [])
    return _dumps([_readable(part, [], notes, DEFAULT), notes])


def _is_json(value: object) -> bool:
    """A quick check, which may say no where the answer is yes."""
    try:
        return not MAY_BE_BINARY.search(ormsgpack.packb(value, option=PLAIN_ONLY))
    except TypeError:
        return False


def _dumps(plain: object) -> str:
    text = json.dumps(plain)
    if text.count("[") + text.count("{") > _SPARE_DEPTH:
        json.loads("[" * _SPARE_DEPTH + text + "]" * _SPARE_DEPTH)
    return text


class _Notes(NamedTuple):
    """What makes the values exact again, for which a row has only a readable form."""

    bytes: list[Any]  # the path of each that is base64
    exact: list[Any]  # for each of the others, its path, and its serialized form in base64


def _readable(value: Any, path: list[Any], notes: _Notes, objects: Objects) -> Any:
    def inner(part: Any, *step: Any) -> Any:
        return _readable(part, [*path, *step], notes, objects)

    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is bytes:
        notes.bytes.append(path)
        return base64.b64encode(value).decode()
    if not (kind is list or (kind is dict and all(type(key) is str for key in value))):
        with suppress(RefusedError):  # then as much of it is kept as JSON can hold
            exact = base64.b64encode(pack_tree(value, objects)).decode()
            notes.exact.append([path, exact])
            return _jsonable(value)
    if isinstance(value, dict):
        return {key: inner(part, _key(key)) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [inner(part, index) for index, part in enumerate(value)]
    return inner(value.model_dump()) if hasattr(value, "model_dump") else value


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key)


def _jsonable(value: Any) -> Any:
    def other(part: Any) -> Any:
        if isinstance(part, Mapping):
            return dict(part)
        return part.tolist() if hasattr(part, "tolist") else _ADDRESS.sub("", str(part))

    try:
        return to_jsonable_python(value, by_alias=False, bytes_mode="base64", fallback=other)
    except (TypeError, ValueError):
        return _ADDRESS.sub("", ascii(value))


def _fault(message: BaseMessage, label: str) -> str:
    try:
        as_json(dict(message))
    except RecursionError:
        return f"{culprit(message, label, as_json, deepest=1)}, is nested too deeply"
    except (TypeError, ValueError):
        return f"{culprit(message, label, as_json)}, is not JSON, nor other data that can be stored"
    return "one of its fields has the wrong type or is nested too deeply"


def decode(row: Row, session: str, reader: SerializerProtocol = DEFAULT) -> BaseMessage:
    try:
        stored = json.loads(row.body)
        for *path, last in stored.get("bytes", ()):
            holder = reduce(getitem, path, stored)
            holder[last] = base64.b64decode(holder[last])
        for (*path, last), exact in stored.get("exact", ()):
            with suppress(UnreadableError):  # a reader without its class gets the readable form
                value = reader.loads_typed((EXACT, base64.b64decode(exact)))
                reduce(getitem, path, stored)[last] = value
        return messages_from_dict([stored])[0]
    except Exception as error:
        cause = DAMAGED if row.body == DAMAGED else f"is not a message ({type(error).__name__})"
        raise UnreadableMessageError(
            f"row {row.id} of session {session!r} {cause}; "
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
