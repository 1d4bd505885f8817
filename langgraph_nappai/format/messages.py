"""A quick way to serialize lists of LangChain's own messages.

LangGraph's serializer calls `model_dump()` on every old message at every step, and validates
each again at every load. Here a message's fields are packed as they stand and rebuilt without
validation. That gives the same result because each message is validated once, when it is
new; one that validation would change, or that holds more than plain data, goes through the
serializer instead.

A subgraph's input or a `Send` holds the same messages as a channel does. Taken out of it and
serialized apart, they give the same bytes as there, so they can share them.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import gc
from typing import Any

import ormsgpack
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic import BaseModel

from langgraph_nappai.core.concurrency import after_fork
from langgraph_nappai.format.serializer import PLAIN_ONLY, ExactSerializer, is_plain, load
from langgraph_nappai.format.values import Match

_CLASSES: dict[str, type[BaseMessage]] = {
    "human": HumanMessage,
    "ai": AIMessage,
    "tool": ToolMessage,
    "system": SystemMessage,
    "chat": ChatMessage,
    "function": FunctionMessage,
}
KNOWN = frozenset(_CLASSES.values())
_FIELDS = {cls: set(cls.model_fields) for cls in KNOWN}
_BLANKS = {"content": "", "id": "", "response_metadata": {}}
_lately_valid: set[tuple[type, int]] = set()
pack = functools.partial(ormsgpack.packb, option=PLAIN_ONLY)
_readers_pausing_gc: list[object] = []

Path = tuple[str | int, ...]

_SHORTEST_LIST = 4
_DEEPEST = 5
_WIDEST = 64


def as_entries(items: list[Any], serde: SerializerProtocol) -> tuple[list[Any], bytes]:
    """For each item its fields or the serializer's output, not yet proven, and their bytes."""
    entries = [
        item.__dict__
        if type(item) in KNOWN and not item.__pydantic_extra__
        else serialized(item, serde)
        for item in items
    ]
    try:
        return entries, pack(entries)
    except TypeError:
        entries = [
            entry if _can_pack(entry) else serialized(item, serde)
            for item, entry in zip(items, entries, strict=True)
        ]
        return entries, pack(entries)


def prove(
    items: list[Any], entries: list[Any], size: int, match: Match, serde: SerializerProtocol
) -> bool:
    """Check the entries that are new among these `size` bytes; say whether all of them passed."""
    slices, intact = match.slices.copy(), True
    proven = max(match.unchanged, slices[0].stop if slices and slices[0].at <= 5 else 0)
    for index in reversed(range(len(entries))):
        if size <= proven:
            break
        entry, stop = entries[index], size
        size -= len(packed := pack(entry))
        while slices and slices[-1].at > size:
            slices.pop()
        is_new = type(entry) is dict and not (slices and slices[-1].stop >= stop)
        if is_new and not _comes_back(type(items[index]), entry, packed, serde):
            entries[index] = serialized(items[index], serde)
            intact = False
    return intact


def unpack(data: bytes, serde: SerializerProtocol) -> list[Any]:
    # None of these thousands of new objects is garbage. Collecting among them would take most
    # of the time, and would age them until they set off collections of the whole heap.
    if collecting := gc.isenabled():
        _readers_pausing_gc.append(None)
        gc.disable()
    try:
        return rebuild(ormsgpack.unpackb(data), serde)
    finally:
        if collecting:
            gc.enable()
            del _readers_pausing_gc[-1:]


def _resume_gc() -> None:
    """A forked child has none of the OS threads that would turn the collector on again."""
    if _readers_pausing_gc:
        _readers_pausing_gc.clear()
        gc.enable()


after_fork(_resume_gc)


def rebuild(entries: list[Any], serde: SerializerProtocol) -> list[Any]:
    items = []
    assign = object.__setattr__
    # A set for each message would be a fifth of a saver's work. One that already names every
    # field can serve a whole list: a name added to it changes no other message's data.
    fields_of = {cls: fields.copy() for cls, fields in _FIELDS.items()}
    for entry in entries:
        if type(entry) is not dict:
            items.append(load(serde, (entry[0], entry[1]))[0])
            continue
        cls = _CLASSES[entry["type"]]
        fields = fields_of[cls]
        if entry.keys() != fields:  # stored by a LangChain with other fields
            items.append(cls(**entry))
            continue
        message = object.__new__(cls)
        assign(message, "__dict__", entry)
        assign(message, "__pydantic_fields_set__", fields)
        assign(message, "__pydantic_extra__", {})
        assign(message, "__pydantic_private__", None)
        items.append(message)
    return items


def serialized(item: object, serde: SerializerProtocol) -> list[str | bytes]:
    return [*serde.dumps_typed([item])]  # in a list, where the serializer would have met it


def _can_pack(entry: object) -> bool:
    try:
        pack(entry)
    except TypeError:
        return False
    return True


def _comes_back(
    cls: type[BaseMessage], fields: dict[str, Any], packed: bytes, serde: SerializerProtocol
) -> bool:
    """Whether `rebuild` gives what the serializer would. Ours does not validate either."""
    if not is_plain(fields, packed):
        return False
    if type(serde) is ExactSerializer:
        return _CLASSES.get(str(fields.get("type"))) is cls and fields.keys() == _FIELDS[cls]
    return _survives_validation(cls, fields)


def _survives_validation(cls: type[BaseMessage], fields: dict[str, Any]) -> bool:
    """Validation keeps any text and any metadata, so messages that differ in those fare alike."""
    fields = fields.copy()
    for name, blank in _BLANKS.items():
        if type(fields.get(name)) is type(blank):
            fields[name] = blank
    packed = pack(fields)
    if (key := (cls, hash(packed))) not in _lately_valid:
        try:
            if pack(cls(**ormsgpack.unpackb(packed)).__dict__) != packed:
                return False
        except Exception:
            return False
        if len(_lately_valid) > 1000:
            _lately_valid.clear()
        _lately_valid.add(key)
    return True


def is_messages(value: Any, shortest: int = 1) -> bool:
    return type(value) is list and len(value) >= shortest and type(value[0]) in KNOWN


def take_out(value: Any, path: Path, found: list[tuple[Path, list[Any]]], is_exact: bool) -> Any:
    """`value`, or a copy of it with an empty list in place of each that is added to `found`."""
    if is_messages(value, 1 if is_exact else _SHORTEST_LIST):
        found.append((path, value))
        return []
    result = value
    for key, part in _children(value, is_exact) if len(path) < _DEEPEST else ():
        if (
            type(part) is not str
            and (rest := take_out(part, (*path, key), found, is_exact)) is not part
        ):
            result = copy.copy(value) if result is value else result
            _assign(result, key, rest)
    return result


def put_back(value: Any, path: Path, items: list[Any]) -> Any:
    if not path:
        return items
    key = path[0]
    part = value[key] if isinstance(value, dict | list) else getattr(value, str(key))  # type: ignore[index]
    _assign(value, key, put_back(part, path[1:], items))
    return value


def _children(value: Any, is_exact: bool) -> list[tuple[str | int, Any]]:
    kind = type(value)
    if kind is dict and len(value) <= _WIDEST:
        return [(key, part) for key, part in value.items() if type(key) is str]
    if kind is list and value and type(value[0]) is Send:
        return list(enumerate(value))
    if kind is Send:
        return [("arg", value.arg)]
    if is_exact and isinstance(value, BaseModel) and not isinstance(value, BaseMessage):
        return list(vars(value).items())
    # Any other serializer must build a class that checks or derives its fields with the real ones.
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__"):
        is_plain = not hasattr(kind, "__pydantic_validator__") and not hasattr(kind, "model_dump")
        fields = dataclasses.fields(kind) if is_plain else ()
        return [(field.name, getattr(value, field.name)) for field in fields]
    return []


def _assign(holder: Any, key: Any, part: Any) -> None:
    if isinstance(holder, dict | list):  # a class that the serializer may not load is a dict too
        holder[key] = part
    else:
        object.__setattr__(holder, key, part)
