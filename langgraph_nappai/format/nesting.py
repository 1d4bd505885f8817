"""Taking lists of messages out of the values that carry them, and putting them back.

A subgraph's input or a `Send` holds the same messages as a channel does. Serialized apart, they
give the same bytes as there, so they can share them.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Send
from pydantic import BaseModel

from langgraph_nappai.format.messages import KNOWN

Path = tuple[str | int, ...]

_SHORTEST_LIST = 4
_DEEPEST = 5
_WIDEST = 64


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
