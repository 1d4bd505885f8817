"""From objects to stored values and back, by the rules of the user's serializer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_nappai.checkpoint import messages
from langgraph_nappai.checkpoint.pieces import Cutter, Match, Value
from langgraph_nappai.checkpoint.records import depth_of
from langgraph_nappai.paths import culprit, subscript

_MESSAGES = "nappai:messages"
_WRITES = "nappai:writes"
# A subgraph's input and output each repeat a whole list of its caller's. Such a value is stored
# as that list, on the pieces it already has, followed by the rest and the length of the rest.
_WRITES_AFTER_LIST = "nappai:list+writes"
_DICT_AFTER_LIST = "nappai:list+dict"
_SHORTEST_BORROWED = 4
# What no later checkpoint will share stays in its row, up to this size.
_INLINE = 16 * 1024

Serialized = tuple[str, bytes]


def may_borrow(obj: object) -> bool:
    return type(obj) is list and len(obj) >= _SHORTEST_BORROWED


class Codec:
    def __init__(self, serde: SerializerProtocol, depth: int = 0) -> None:
        self.serde = serde
        # Ciphertexts never match, so bytes are shared first and encrypted afterwards.
        if type(serde) is EncryptedSerializer:
            self.inner, self.cutter = serde.serde, Cutter(serde.cipher, depth)
        else:
            self.inner, self.cutter = serde, Cutter(None, depth)
        self._quick = type(self.inner) is JsonPlusSerializer and not getattr(
            self.inner, "_custom_unpack_ext_hook", True
        )

    def within(self, ns: str) -> Codec:
        return Codec(self.serde, depth_of(ns)) if ns else self

    def pack(self, obj: object) -> Value:
        return self.cutter.cut(*self._dump(obj), None, _INLINE)

    def pack_channel(self, obj: Any, previous: Value | None) -> tuple[Value, bool]:
        """The value, sharing what it can with `previous`, and whether it only appends."""
        if type(obj) is not list and (previous is None or previous.piece is None):
            return self.cutter.cut(*self._dump(obj)), False
        type_, data, match = self._dump_like(obj, previous)
        return self.cutter.cut(type_, data, match.base), match.appended

    def pack_input(self, given: Any, lent: Mapping[str, Value]) -> Value:
        if type(given) is dict and (found := self._borrow(given.items(), lent)):
            key = list(given)[found[0]]
            rest = (key, self._dump(given | {key: None}))
            return self._after_list(_DICT_AFTER_LIST, *found[1:], rest)
        return self.pack_channel(given, None)[0]

    def pack_writes(self, writes: Sequence[tuple[str, Any]], lent: Mapping[str, Value]) -> Value:
        found = self._borrow(writes, lent) if lent else None
        rest = [
            (channel, None if found and position == found[0] else self._dump(value))
            for position, (channel, value) in enumerate(writes)
        ]
        if found:
            return self._after_list(_WRITES_AFTER_LIST, *found[1:], rest)
        return self.cutter.cut(_WRITES, ormsgpack.packb(rest), None, _INLINE)

    def unpack(self, value: Value) -> Any:
        if value.type != _DICT_AFTER_LIST:
            return self.load((value.type, self.cutter.join(value)))
        borrowed, (key, (type_, data)) = self._split(value)
        return self.load((type_, data)) | {key: self.load(borrowed)}

    def unpack_writes(self, value: Value) -> list[tuple[str, Serialized]]:
        """Each channel with its value, still serialized: most are never needed."""
        if value.type == _WRITES:
            borrowed, writes = ("", b""), ormsgpack.unpackb(self.cutter.join(value))
        else:
            borrowed, writes = self._split(value)
        return [(channel, (one[0], one[1]) if one else borrowed) for channel, one in writes]

    def load(self, serialized: Serialized) -> Any:
        if serialized[0] == _MESSAGES:
            return messages.unpack(serialized[1], self.inner)
        return self.inner.loads_typed(serialized)

    def refusal(self, values: Iterable[tuple[str, Any]], error: Exception) -> Exception:
        """`error`, or one that names the part of these channels that cannot be serialized."""
        for name, value in values:
            try:
                self.inner.dumps_typed(value)
            except Exception:
                where = culprit(value, f"state{subscript(name)}", self.inner.dumps_typed)
                return TypeError(f"{where}, cannot be serialized")
        return error

    def entries(self, items: list[Any]) -> list[Any]:
        """Items in the form that `messages.rebuild` takes."""
        if not self._quick:
            return [messages.serialized(item, self.inner) for item in items]
        entries, data = messages.as_entries(items, self.inner)
        messages.prove(items, entries, len(data), self.inner)
        return entries

    def _dump(self, obj: object) -> Serialized:
        type_, data = self.inner.dumps_typed(obj)
        return type_, data if type(data) is bytes else bytes(data)  # a bytearray is the caller's

    def _dump_like(self, obj: Any, previous: Value | None) -> tuple[str, bytes, Match]:
        if not (type(obj) is list and obj and self._quick and type(obj[0]) in messages.KNOWN):
            type_, data = self._dump(obj)
            return type_, data, self.cutter.match(previous, type_, data)
        items = obj.copy()
        entries, data = messages.as_entries(items, self.inner)
        match = self.cutter.match(previous, _MESSAGES, data)
        if not messages.prove(items, entries, len(data) - match.unchanged, self.inner):
            data = messages.pack(entries)
            match = self.cutter.match(previous, _MESSAGES, data)
        return _MESSAGES, data, match

    def _borrow(
        self, named: Iterable[tuple[Any, Any]], lent: Mapping[str, Value]
    ) -> tuple[int, str, bytes, Match] | None:
        """The first list that begins as the value lent under its name does."""
        for position, (name, obj) in enumerate(named):
            if may_borrow(obj) and (held := lent.get(name)) and held.piece:
                type_, data, match = self._dump_like(obj, held)
                if match.base is not None:
                    return position, type_, data, match
        return None

    def _after_list(self, kind: str, type_: str, data: bytes, match: Match, rest: Any) -> Value:
        trailer = ormsgpack.packb((type_, rest))
        whole = b"".join((data, trailer, len(trailer).to_bytes(4)))
        return self.cutter.graft(kind, whole, match.base, _INLINE)

    def _split(self, value: Value) -> tuple[Serialized, Any]:
        whole = self.cutter.join(value)
        end = len(whole) - 4 - int.from_bytes(whole[-4:])
        type_, rest = ormsgpack.unpackb(whole[end:-4])
        return (type_, whole[:end]), rest
