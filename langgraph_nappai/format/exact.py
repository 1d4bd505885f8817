"""Serializing a named state so that it comes back exactly as it was, or is refused.

LangGraph's serializer turns a tuple into a list and a zone into an offset. So built-in values
are written here, as lists that begin with a tag. Only the serializer builds other classes,
which keeps its allowlist in force; their fields are then set to what they were.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

from langchain_core.messages.base import TextAccessor
from langgraph.checkpoint.serde.base import SerializerProtocol
from pydantic import BaseModel

from langgraph_nappai.core.errors import NamedStateError
from langgraph_nappai.core.paths import subscript
from langgraph_nappai.core.private import PYDANTIC_SLOTS


def _time_parts(value: datetime | time) -> tuple[Any, ...]:
    return value.fold, value.hour, value.minute, value.second, value.microsecond, value.tzinfo


def _paired(parts: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(*[iter(parts)] * 2, strict=True)


# For each type, how to take a value apart and how to put it together again.
_BUILT_IN: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[[list[Any]], Any]]] = {
    int: (lambda v: [hex(v)], lambda p: int(p[0], 16)),
    str: (
        lambda v: [v.encode(errors="surrogatepass")],
        lambda p: p[0].decode(errors="surrogatepass"),
    ),
    TextAccessor: (lambda v: [str(v)], lambda p: TextAccessor(*p)),  # a message's `text`
    list: (iter, list),
    tuple: (iter, tuple),
    set: (iter, set),
    frozenset: (iter, frozenset),
    dict: (lambda v: chain(*v.items()), lambda p: dict(_paired(p))),
    OrderedDict: (lambda v: chain(*v.items()), lambda p: OrderedDict(_paired(p))),
    deque: (lambda v: [*v, v.maxlen], lambda p: deque(p[:-1], p[-1])),
    bytearray: (lambda v: [bytes(v)], lambda p: bytearray(*p)),
    complex: (lambda v: (v.real, v.imag), lambda p: complex(*p)),
    range: (lambda v: (v.start, v.stop, v.step), lambda p: range(*p)),
    Decimal: (lambda v: [str(v)], lambda p: Decimal(*p)),
    UUID: (lambda v: [v.hex], lambda p: UUID(*p)),
    timedelta: (lambda v: (v.days, v.seconds, v.microseconds), lambda p: timedelta(*p)),
    date: (lambda v: (v.year, v.month, v.day), lambda p: date(*p)),
    time: (_time_parts, lambda p: time(*p[1:], fold=p[0])),
    datetime: (lambda v: (v.date(), v.timetz()), lambda p: datetime.combine(*p)),
}
_BY_TAG = {type_.__name__: build for type_, (_, build) in _BUILT_IN.items()}


class _RefusedError(Exception):
    """Gathers the path on its way out, so that a value that is fine pays nothing for it."""

    def __init__(self, value: object, reason: str) -> None:
        self.detail = f", of type {type(value).__name__}, {reason}"


def take_apart(value: Any, name: str, serde: SerializerProtocol) -> Any:
    try:
        return _encode(value, serde)
    except _RefusedError as refusal:
        raise NamedStateError(name + refusal.detail) from None
    except RecursionError:
        raise NamedStateError(f"{name} contains itself, or is nested too deeply") from None


def put_together(tree: Any, serde: SerializerProtocol) -> Any:
    if type(tree) is not list:
        return tree
    tag, *parts = tree
    parts = [put_together(part, serde) for part in parts]
    if tag in _BY_TAG:
        return _BY_TAG[tag](parts)
    name, type_, data, fields = parts
    value = load(serde, type_, data)
    if type(value).__name__ != name:
        raise NamedStateError(f"the serializer cannot load its {name}, or is not allowed to")
    return value if fields is None else _with_fields(value, fields)


def load(serde: SerializerProtocol, type_: str, data: bytes) -> Any:
    if "pickle" in type_:
        raise NamedStateError("a named state is never unpickled")
    return serde.loads_typed((type_, data))


def _encode(value: Any, serde: SerializerProtocol) -> Any:
    kind = type(value)
    if (
        value is None
        or kind in (bool, float, bytes)
        or (kind is int and -(2**63) <= value < 2**63)
        or (kind is str and (value.isascii() or value.isprintable()))
    ):
        return value
    if kind not in _BUILT_IN:
        return _encode_object(value, serde)
    tree = [kind.__name__]
    try:
        for part in _BUILT_IN[kind][0](value):
            tree.append(_encode(part, serde))
    except _RefusedError as refusal:
        index = len(tree) - 1
        if isinstance(value, dict | list | tuple | deque):
            key = list(value)[index // 2] if isinstance(value, dict) else index
            refusal.detail = subscript(key) + refusal.detail
        raise
    return tree


def _encode_object(value: Any, serde: SerializerProtocol) -> list[Any]:
    fields = _fields_of(value)
    tree: list[Any] | None = None if fields is None else ["dict"]
    for name, field in (fields or {}).items():
        try:
            tree += [name, _encode(field, serde)]  # type: ignore[operator]
        except _RefusedError as refusal:
            refusal.detail = f".{name}{refusal.detail}"
            raise
    try:
        type_, data = serde.dumps_typed(value)
        back = load(serde, type_, data)
        same = type(back) is type(value) and (
            fields is not None or (bool(back == value) and repr(back) == repr(value))
        )
    except Exception:
        raise _RefusedError(value, "cannot be serialized") from None
    if not same:
        raise _RefusedError(value, "would come back changed, or the serializer may not load it")
    return ["object", type(value).__name__, type_, data, tree]


def _fields_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return vars(value) | {name: getattr(value, name) for name in PYDANTIC_SLOTS}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        declared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return declared | getattr(value, "__dict__", {})
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


def _with_fields(value: Any, fields: dict[str, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), fields.values())
    for name, field in fields.items():
        object.__setattr__(value, name, field)
    return value
