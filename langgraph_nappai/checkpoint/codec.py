"""From objects to stored values and back, by the rules of the user's serializer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_nappai.checkpoint import messages
from langgraph_nappai.checkpoint.pieces import Cutter, Value

_MESSAGES = "nappai:messages"
_WRITES = "nappai:writes"
# What no later checkpoint will share stays in its row, up to this size.
INLINE = 16 * 1024


class Codec:
    def __init__(self, serde: SerializerProtocol) -> None:
        self.serde = serde
        # Ciphertexts never match, so bytes are shared first and encrypted afterwards.
        if type(serde) is EncryptedSerializer:
            self.inner, self.cutter = serde.serde, Cutter(serde.cipher)
        else:
            self.inner, self.cutter = serde, Cutter(None)
        self._quick = type(self.inner) is JsonPlusSerializer and not getattr(
            self.inner, "_custom_unpack_ext_hook", True
        )

    def pack(self, obj: object) -> Value:
        type_, data = self.inner.dumps_typed(obj)
        return self.cutter.cut(type_, _frozen(data), None, INLINE)

    def pack_channel(self, obj: Any, previous: Value | None) -> tuple[Value, bool]:
        """The value, sharing what it can with `previous`, and whether it only appends."""
        if type(obj) is list and obj and self._quick and type(obj[0]) in messages.KNOWN:
            type_, items = _MESSAGES, obj.copy()
            entries, data = messages.as_entries(items, self.inner)
            match = self.cutter.match(previous, type_, data)
            if not messages.prove(items, entries, len(data) - match.unchanged, self.inner):
                data = messages.pack(entries)
                match = self.cutter.match(previous, type_, data)
        else:
            type_, data = self.inner.dumps_typed(obj)
            data = _frozen(data)
            if previous is None or (previous.piece is None and type(obj) is not list):
                return self.cutter.cut(type_, data), False
            match = self.cutter.match(previous, type_, data)
        return self.cutter.cut(type_, data, match.base), match.appended

    def unpack(self, value: Value) -> Any:
        data = self.cutter.join(value)
        if value.type == _MESSAGES:
            return messages.unpack(data, self.inner)
        return self.inner.loads_typed((value.type, data))

    def entries(self, items: list[Any]) -> list[Any]:
        """Items in the form that `messages.rebuild` takes."""
        if not self._quick:
            return [messages.serialized(item, self.inner) for item in items]
        entries, data = messages.as_entries(items, self.inner)
        messages.prove(items, entries, len(data), self.inner)
        return entries

    def pack_writes(self, writes: Sequence[tuple[str, Any]]) -> Value:
        dump = self.inner.dumps_typed
        data = ormsgpack.packb([(channel, dump(value)) for channel, value in writes])
        return self.cutter.cut(_WRITES, data, None, INLINE)

    def unpack_writes(self, value: Value) -> list[tuple[str, tuple[str, bytes]]]:
        """Each channel with its value, still serialized: most are never needed."""
        writes = ormsgpack.unpackb(self.cutter.join(value))
        return [(channel, (type_, data)) for channel, (type_, data) in writes]


def _frozen(data: bytes) -> bytes:
    return data if type(data) is bytes else bytes(data)  # a bytearray is still the caller's
