"""Stored values as a person should see them: plain, of a bounded size, and without secrets."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from enum import Enum
from itertools import islice
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from langgraph_nappai.core.paths import subscript
from langgraph_nappai.core.secrets import MASK, masked

ABSENT = object()
CUT = "…"
_LONGEST_LIST = 30  # of a longer one, a preview has the end
_DEEPEST = 40
# What would reorder the text around it, or show as nothing.
_UNSEEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_TOKEN = re.compile(r"[\w+=-]{20,200}")
_QUOTED_PAIR = re.compile(r"""(["']([\w.-]{1,60})["']\s*:\s*(["']))(?:\\.|(?!\3)[^\\])*+""")


class Preview(NamedTuple):
    text: str
    is_cut: bool


class Change(NamedTuple):
    keys: tuple[Any, ...]  # that lead to it
    before: Any  # or `ABSENT`
    after: Any

    @property
    def path(self) -> str:
        return "".join([*map(str, self.keys[:1]), *map(subscript, self.keys[1:])])


class Shower:
    def __init__(self, is_secret: Callable[[str, object], bool]) -> None:
        self._rule = is_secret

    def _is_secret(self, name: str, value: object) -> bool:
        """In a state or a tool's arguments, a bare `key` mostly finds something."""
        if value is None or isinstance(value, bool):
            return False
        if name.lower() == "key":
            return isinstance(value, str) and _TOKEN.fullmatch(value) is not None
        return self._rule(name[-100:], None)

    def hides(self, value: Any) -> bool:
        return MASK in self.preview(value, 100_000).text

    def whole(self, value: Any) -> Any:
        """What `json.dumps` takes."""
        return _Walk(self._is_secret, math.inf).plain(value)

    def at(self, keys: tuple[Any, ...], value: Any) -> Any:
        """A part is a secret if anything that holds it is named as one."""
        return MASK if any(self._is_secret(str(key), value) for key in keys) else value

    def preview(self, value: Any, size: int = 4000, name: str = "", indent: int = 2) -> Preview:
        """About `size` characters, at a cost that does not grow with the value."""
        walk = _Walk(self._is_secret, size)
        plain = walk.named(name, value)
        if not isinstance(plain, str):
            plain = json.dumps(plain, ensure_ascii=False, indent=indent or None)
        return Preview(visible(plain), walk.is_cut)

    def line(self, value: Any, name: str = "", size: int = 120) -> str:
        """A message stands for its words and its calls."""
        last = value[-1] if isinstance(value, list) and value else value
        if isinstance(last, BaseMessage):
            calls = [f"calls {call['name']}" for call in getattr(last, "tool_calls", ())]
            value = f"{last.type}: {' '.join([last.text[:size], *calls[:size]])}"
        text = " ".join(self.preview(value, size, name, indent=0).text.split())
        return text if len(text) <= size else text[:size] + CUT


class _Walk:
    def __init__(self, is_secret: Callable[[str, object], bool], room: float) -> None:
        self.is_cut = False
        self._is_secret = is_secret
        self._room = room

    def named(self, name: str, value: Any, depth: int = 0) -> Any:
        return MASK if self._is_secret(name, value) else self.plain(value, depth)

    def plain(self, value: Any, depth: int = 0) -> Any:
        self._room -= 4
        value = _fields_of(value)
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, Mapping) and depth < _DEEPEST:
            return dict(self._entries(value, depth + 1))
        if isinstance(value, list | tuple | set | frozenset | deque) and depth < _DEEPEST:
            return self._items(value, depth + 1)
        if isinstance(value, bytes | bytearray):
            value = base64.urlsafe_b64encode(
                value[: int(min(len(value), max(self._room, 1)))]
            ).decode()
        return self._text(value.isoformat() if isinstance(value, datetime) else str(value))

    def _entries(self, value: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
        for index, (key, part) in enumerate(value.items()):
            if self._room <= 0:
                self.is_cut = True
                yield CUT, f"{len(value) - index:,} more"
                return
            yield self._text(str(key)), self.named(str(key), part, depth)

    def _items(self, value: Any, depth: int) -> list[Any]:
        """From the end, where a chat's news is."""
        kept: list[Any] = []
        for item in reversed(value if isinstance(value, list) else list(value)):
            if self._room <= 0 or (len(kept) == _LONGEST_LIST and self._room < math.inf):
                self.is_cut = True
                kept.append(f"{CUT} {len(value) - len(kept):,} earlier")
                break
            kept.append(self.plain(item, depth))
        return kept[::-1]

    def _text(self, text: str) -> str:
        size = int(min(len(text), max(self._room, 40)))
        self._room -= size
        # A secret that the cut would halve is recognized by what follows it.
        shown = masked(_QUOTED_PAIR.sub(self._masked_pair, text[: size + 200]))
        if size == len(text):
            return shown
        self.is_cut = True
        return shown[:size] + CUT

    def _masked_pair(self, found: re.Match[str]) -> str:
        return found[1] + MASK if self._is_secret(found[2], found[0][len(found[1]) :]) else found[0]


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def changes(before: Any, after: Any, keys: tuple[Any, ...] = ()) -> Iterator[Change]:
    """The innermost parts that differ. A message counts as one part."""
    if _is_same(before, after):
        return
    old, new = (one if isinstance(one, BaseMessage) else _fields_of(one) for one in (before, after))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from changes(old.get(key, ABSENT), new.get(key, ABSENT), (*keys, key))
    elif isinstance(new, list) and new and (old is ABSENT or isinstance(old, list)):
        yield from _list_changes(old if isinstance(old, list) else [], new, keys)
    else:
        yield Change(keys, before, after)


def _list_changes(old: list[Any], new: list[Any], keys: tuple[Any, ...]) -> Iterator[Change]:
    if len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from changes(*pair, (*keys, index))
        return
    kept = 0  # items of `new` that `old` has in the same order
    for index, item in enumerate(old):
        if kept < len(new) and _is_same(item, new[kept]):
            kept += 1
        else:
            yield Change((*keys, index), item, ABSENT)
    for index, item in islice(enumerate(new), kept, None):
        yield Change((*keys, index), ABSENT, item)


def _is_same(one: Any, other: Any) -> bool:
    with suppress(ValueError, TypeError):  # arrays do not compare to one truth
        return type(one) is type(other) and bool(one == other)
    return repr(one) == repr(other)


def _fields_of(value: Any) -> Any:
    if isinstance(value, BaseMessage):
        return {"type": value.type} | {name: part for name, part in value if part}
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {one.name: getattr(value, one.name, None) for one in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    return value.value if isinstance(value, Enum) else value
