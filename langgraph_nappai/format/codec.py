"""From objects to stored values and back, by the rules of the user's serializer."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_nappai.core import private
from langgraph_nappai.core.paths import culprit, subscript
from langgraph_nappai.format import messages, nesting
from langgraph_nappai.format.chunks import Branch, Cipher
from langgraph_nappai.format.values import INLINE, Chunker, Match, Target, Value

_MESSAGES = "nappai:messages"
_NESTED = "nappai:nested"
_WRITES = "nappai:writes"
# Only format 1 wrote these two: a list, then the rest, then the length of the rest.
_WRITES_AFTER_LIST = "nappai:list+writes"
_DICT_AFTER_LIST = "nappai:list+dict"
_ANY_CHANNEL = Target("")
_SCALARS = {type(None), bool, int, float, str}

Serialized = tuple[str, bytes]


def split_serde(serde: SerializerProtocol) -> tuple[SerializerProtocol, Cipher]:
    """Ciphertexts never match, so bytes are shared first and encrypted afterwards."""
    return (serde.serde, serde.cipher) if type(serde) is EncryptedSerializer else (serde, None)


def reads_same_bytes(old: SerializerProtocol, new: SerializerProtocol) -> bool:
    """If so, a copy makes no objects, and needs none of the application's classes."""
    (old, _), (new, _) = split_serde(old), split_serde(new)
    if type(old) is JsonPlusSerializer and type(new) is JsonPlusSerializer:
        return new.pickle_fallback or not old.pickle_fallback
    return old is new


def refusal(
    serde: SerializerProtocol, values: Iterable[tuple[str, Any]], error: Exception
) -> Exception:
    """`error`, or one that names the part of these channels that cannot be serialized."""
    dump = split_serde(serde)[0].dumps_typed
    for name, value in values:
        try:
            dump(value)
        except Exception:
            where = culprit(value, f"state{subscript(name)}", dump)
            return TypeError(f"{where}, cannot be serialized")
    return error


class Codec:
    """One serializer, and the chains of one thread."""

    def __init__(
        self, serde: SerializerProtocol, shareable: dict[Branch, int], guard: threading.RLock
    ) -> None:
        self.serde = serde
        self.inner, self.cipher = split_serde(serde)
        self.chunker = Chunker(self.cipher, shareable, guard)
        is_stock = type(self.inner) is JsonPlusSerializer
        self._quick = is_stock and not private.has_custom_unpacking(self.inner)

    @functools.cached_property
    def none(self) -> Value:
        return self.pack(None)

    def pack(self, obj: object) -> Value:
        """A small part of a record, such as its metadata."""
        return self.chunker.store(*self._dump_plainly(obj), _ANY_CHANNEL)

    def pack_channel(self, obj: Any, target: Target) -> tuple[Value, bool]:
        """The value, and whether it only appends to the version before."""
        match = None
        if self._quick and nesting.is_messages(obj):
            type_, (data, match) = _MESSAGES, self._dump_messages(obj, target)
        else:
            type_, data = self._dump(obj)
            if type(obj) is list:
                match = self.chunker.match(data, target)
        appended = match and match.appended and target.previous and target.previous.type == type_
        return self.chunker.store(type_, data, target, match), bool(appended)

    def pack_writes(self, writes: Sequence[tuple[str, Any]], ns: str) -> Value:
        dumped = [(channel, self._dump(value)) for channel, value in writes]
        data = ormsgpack.packb(dumped)
        target = _ANY_CHANNEL
        if len(data) > INLINE:  # new bytes go where the channel's next version will look for them
            target = Target(f"{ns}|{max(dumped, key=lambda write: len(write[1][1]))[0]}")
        return self.chunker.store(_WRITES, data, target)

    def unpack(self, value: Value) -> Any:
        if value.type != _DICT_AFTER_LIST:
            return self.load((value.type, self.chunker.join(value)))
        items, (key, (type_, data)) = self._split_after_list(value)
        return self.load((type_, data)) | {key: self.load(items)}

    def unpack_writes(self, value: Value) -> list[tuple[str, Serialized]]:
        """Each channel with its value, still serialized: most are never needed."""
        if value.type == _WRITES_AFTER_LIST:
            items, writes = self._split_after_list(value)
        else:
            items, writes = ("", b""), ormsgpack.unpackb(self.chunker.join(value))
        return [(channel, (one[0], one[1]) if one else items) for channel, one in writes]

    def load(self, serialized: Serialized) -> Any:
        type_, data = serialized
        if type_ == _MESSAGES:
            return messages.unpack(data, self.inner)
        if type_ != _NESTED:
            return self.inner.loads_typed(serialized)
        lists, rest = ormsgpack.unpackb(data)
        value = self.inner.loads_typed(tuple(rest))
        for path, packed in lists:
            value = nesting.put_back(value, path, messages.unpack(packed, self.inner))
        return value

    def may_contain(self, value: Value, text: str) -> bool:
        """False only if no string in the value is this text. Nothing is deserialized."""
        return not self._quick or text.encode(errors="replace") in self.chunker.join(value)

    def entries(self, items: list[Any]) -> list[Any]:
        """Items in the form that `messages.rebuild` takes."""
        if not self._quick:
            return [messages.serialized(item, self.inner) for item in items]
        entries, data = messages.as_entries(items, self.inner)
        messages.prove(items, entries, len(data), Match([]), self.inner)
        return entries

    def _dump(self, obj: Any) -> Serialized:
        if not self._quick or type(obj) in _SCALARS:
            return self._dump_plainly(obj)
        if nesting.is_messages(obj):
            return _MESSAGES, self._dump_messages(obj, _ANY_CHANNEL)[0]
        found: list[tuple[nesting.Path, list[Any]]] = []
        rest = self._dump_plainly(nesting.take_out(obj, (), found))
        if not found:
            return rest
        lists = [(path, self._dump_messages(items, _ANY_CHANNEL)[0]) for path, items in found]
        return _NESTED, ormsgpack.packb((lists, rest))

    def _dump_plainly(self, obj: object) -> Serialized:
        type_, data = self.inner.dumps_typed(obj)
        return type_, data if type(data) is bytes else bytes(data)  # a bytearray is the caller's

    def _dump_messages(self, given: list[Any], target: Target) -> tuple[bytes, Match]:
        items = given.copy()
        entries, data = messages.as_entries(items, self.inner)
        match = self.chunker.match(data, target)
        if not messages.prove(items, entries, len(data), match, self.inner):
            data = messages.pack(entries)
            match = self.chunker.match(data, target)
        return data, match

    def _split_after_list(self, value: Value) -> tuple[Serialized, Any]:
        whole = self.chunker.join(value)
        end = len(whole) - 4 - int.from_bytes(whole[-4:])
        type_, rest = ormsgpack.unpackb(whole[end:-4])
        return (type_, whole[:end]), rest
