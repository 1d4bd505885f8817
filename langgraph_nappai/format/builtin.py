"""The standard library's values, and LangGraph's own, as lists of simpler ones."""

from __future__ import annotations

import ipaddress
import pathlib
import re
import sys
from array import array
from collections import (
    ChainMap,
    Counter,
    OrderedDict,
    UserDict,
    UserList,
    UserString,
    defaultdict,
    deque,
)
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from langchain_core.messages.base import TextAccessor
from langchain_core.runnables import AddableDict
from langgraph.store.base import Item, SearchItem
from langgraph.types import Send
from pydantic import ByteSize, SecretBytes, SecretStr, networks
from pydantic_core import TzInfo, Url

from langgraph_nappai.core import private
from langgraph_nappai.format import foreign_zones


class Form(NamedTuple):
    """How to take a value apart, and how to put it together again."""

    parts: Callable[[Any], Iterable[Any]]
    build: Callable[[list[Any]], Any]


def paired(parts: Iterable[Any]) -> dict[Any, Any]:
    return dict(zip(*[iter(parts)] * 2, strict=True))


def _items(value: Mapping[Any, Any]) -> Iterable[Any]:
    return chain.from_iterable(value.items())


def _mapping(kind: Callable[..., Any]) -> Form:
    return Form(_items, lambda parts: kind(paired(parts)))


def _text(kind: type) -> Form:
    return Form(lambda value: [str(value)], lambda parts: kind(*parts))


def _attributes(kind: Callable[..., Any], *names: str) -> Form:
    return Form(lambda value: [getattr(value, name) for name in names], lambda parts: kind(*parts))


def _keywords(kind: type, *names: str) -> Form:
    parts = _attributes(kind, *names).parts
    return Form(parts, lambda parts: kind(**dict(zip(names, parts, strict=True))))


def _secret(kind: type) -> Form:
    return Form(lambda value: [value.get_secret_value()], lambda parts: kind(*parts))


def _default_parts(value: defaultdict[Any, Any]) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise ValueError("has a default_factory that is no built-in type")
    return [*_items(value), factory and factory.__name__]


def _zone_parts(value: ZoneInfo) -> list[str]:
    if value.key is None:
        raise ValueError("has no key")
    return [value.key]


_FACTORY_TYPES = (bool, int, float, str, bytes, list, tuple, set, frozenset, dict, deque)
_FACTORIES = {kind.__name__: kind for kind in (*_FACTORY_TYPES, Counter, OrderedDict, Decimal)}
_PATHS = (pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath)
_ADDRESSES = [
    getattr(ipaddress, f"IPv{version}{kind}")
    for version in (4, 6)
    for kind in ("Address", "Interface", "Network")
]
_URLS = [
    kind
    for name, kind in vars(networks).items()
    if name.endswith(("Url", "Dsn")) and name in networks.__all__ and isinstance(kind, type)
]
_ITEM_FIELDS = ("namespace", "key", "value", "created_at", "updated_at")

# Each is stored under the name of its type.
FORMS: dict[type, Form] = {
    int: Form(lambda v: [hex(v)], lambda p: int(p[0], 16)),
    str: Form(
        lambda v: [v.encode(errors="surrogatepass")], lambda p: p[0].decode(errors="surrogatepass")
    ),
    bytearray: Form(lambda v: [bytes(v)], lambda p: bytearray(*p)),
    **{kind: Form(iter, kind) for kind in (list, tuple, set, frozenset, UserList)},
    **{kind: _mapping(kind) for kind in (dict, OrderedDict, Counter, UserDict, MappingProxyType)},
    defaultdict: Form(
        _default_parts, lambda p: defaultdict(p[-1] and _FACTORIES[p[-1]], paired(p[:-1]))
    ),
    ChainMap: Form(lambda v: v.maps, lambda p: ChainMap(*p)),
    deque: Form(lambda v: [*v, v.maxlen], lambda p: deque(p[:-1], p[-1])),
    array: Form(lambda v: (v.typecode, v.tolist()), lambda p: array(*p)),
    SimpleNamespace: Form(lambda v: _items(vars(v)), lambda p: SimpleNamespace(**paired(p))),
    complex: _attributes(complex, "real", "imag"),
    Fraction: _attributes(Fraction, "numerator", "denominator"),
    range: _attributes(range, "start", "stop", "step"),
    slice: _attributes(slice, "start", "stop", "step"),
    re.Pattern: _attributes(re.compile, "pattern", "flags"),
    UUID: _attributes(UUID, "hex"),
    **{kind: _text(kind) for kind in (Decimal, UserString, *_PATHS, *_ADDRESSES, Url, *_URLS)},
    ByteSize: Form(lambda v: [int(v)], lambda p: ByteSize(*p)),
    timedelta: _attributes(timedelta, "days", "seconds", "microseconds"),
    date: _attributes(date, "year", "month", "day"),
    time: _keywords(time, "fold", "hour", "minute", "second", "microsecond", "tzinfo"),
    datetime: Form(lambda v: (v.date(), v.timetz()), lambda p: datetime.combine(*p)),
    timezone: Form(lambda v: v.__getinitargs__(), lambda p: timezone(*p)),
    ZoneInfo: Form(_zone_parts, lambda p: ZoneInfo(*p)),
    TzInfo: Form(lambda v: v.__reduce__()[1], lambda p: TzInfo(*p)),  # of a time that pydantic read
    SecretStr: _secret(SecretStr),
    SecretBytes: _secret(SecretBytes),
    TextAccessor: _text(TextAccessor),  # a message's `text`
    AddableDict: _mapping(AddableDict),
    Send: _keywords(Send, "node", "arg", "timeout"),
    Item: _keywords(Item, *_ITEM_FIELDS),
    SearchItem: _keywords(SearchItem, *_ITEM_FIELDS, "score"),
    private.DeltaSnapshot: _attributes(private.DeltaSnapshot, "value"),
}


def _numpy_parts(value: Any) -> tuple[Any, ...]:
    if value.dtype.hasobject or value.dtype.fields:
        raise ValueError("holds objects or records")
    shape = value.shape if type(value).__name__ == "ndarray" else None
    array = value.__array__()  # an empty string has no size, but an array of one has
    return array.dtype.str, shape, array.tobytes()


def _numpy_value(parts: list[Any]) -> Any:
    import numpy

    dtype, shape, data = parts
    values = numpy.frombuffer(data, dtype)
    return values[0] if shape is None else values.reshape(shape).copy()


_BY_TYPE = {kind: (kind.__name__, form) for kind, form in FORMS.items()}
_NUMPY = "numpy", Form(_numpy_parts, _numpy_value)
_ZONE = "zone", Form(foreign_zones.parts, foreign_zones.build)
BY_TAG = dict([*_BY_TYPE.values(), _NUMPY, _ZONE])


def form_of(kind: type) -> tuple[str, Form] | None:
    """A type's tag and form."""
    numpy = sys.modules.get("numpy")
    if numpy and (kind is numpy.ndarray or issubclass(kind, numpy.generic)):
        return _NUMPY
    return _BY_TYPE.get(kind) or (_ZONE if foreign_zones.is_zone(kind) else None)
