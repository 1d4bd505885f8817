"""From objects to stored values and back, by the rules of the user's serializer."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR

from langgraph_nappai.core import private
from langgraph_nappai.core.paths import culprit, subscript
from langgraph_nappai.core.secrets import masked
from langgraph_nappai.format import messages
from langgraph_nappai.format.chunks import Branch
from langgraph_nappai.format.exact import RefusedError
from langgraph_nappai.format.serializer import (
    ExactSerializer,
    Serialized,
    is_known,
    load,
    reader_for,
    split_serde,
)
from langgraph_nappai.format.values import INLINE, Chunker, Match, Target, Value

_MESSAGES = "nappai:messages"
_SNAPSHOT = "nappai:snapshot"  # of a delta channel of messages
_NESTED = "nappai:nested"
_WRITES = "nappai:writes"
# Only format 1 wrote these two: a list, then the rest, then the length of the rest.
_WRITES_AFTER_LIST = "nappai:list+writes"
_DICT_AFTER_LIST = "nappai:list+dict"
_ANY_CHANNEL = Target("")
_SCALARS = {type(None), bool, int, float, str}


def refusal(
    serde: SerializerProtocol, values: Iterable[tuple[str, Any]], error: Exception
) -> Exception:
    """`error`, or one that names the part of these channels that cannot be serialized."""
    dump = split_serde(serde)[0].dumps_typed
    for name, value in values:
        root = "state" if name == private.INPUT_CHANNEL else f"state{subscript(name)}"
        try:
            dump(value)
        except RefusedError as refused:
            refused.root = root
            return TypeError(str(refused))
        except Exception:
            where = culprit(value, root, dump)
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
        self.is_exact = isinstance(self.inner, ExactSerializer)
        self._quick = is_known(self.inner)

    @functools.cached_property
    def none(self) -> Value:
        return self.pack(None)

    @functools.cached_property
    def objects(self) -> ExactSerializer:
        """What keeps the values inside a transcript's messages."""
        return reader_for(self.inner)

    def pack(self, obj: object) -> Value:
        """A small part of a record, such as its metadata."""
        return self.chunker.store(*self._dump_plainly(obj), _ANY_CHANNEL)

    def pack_channel(self, obj: Any, target: Target) -> tuple[Value, bool]:
        """The value, and whether it only appends to the version before."""
        match = None
        if self._quick and messages.is_messages(obj):
            type_, (data, match) = _MESSAGES, self._dump_messages(obj, target)
        elif self._quick and type(obj) is private.DeltaSnapshot and messages.is_messages(obj.value):
            type_, (data, match) = _SNAPSHOT, self._dump_messages(obj.value, target)
        else:
            type_, data = self._dump(obj)
            if type(obj) is list:
                match = self.chunker.match(data, target)
        appended = match and match.appended and target.previous and target.previous.type == type_
        return self.chunker.store(type_, data, target, match), bool(appended) and type_ != _SNAPSHOT

    def pack_writes(self, writes: Sequence[tuple[str, Any]], ns: str) -> Value:
        dumped = [(channel, self._dump(self._written(channel, one))) for channel, one in writes]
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
        if type_ == _SNAPSHOT:
            return private.DeltaSnapshot(messages.unpack(data, self.inner))
        if type_ != _NESTED:
            return load(self.inner, serialized)
        lists, rest = ormsgpack.unpackb(data)
        value = load(self.inner, tuple(rest))
        for path, packed in lists:
            value = messages.put_back(value, path, messages.unpack(packed, self.inner))
        return value

    def finder(self, text: str) -> Callable[[Value], bool]:
        """It is False only for a value in which no string is this text. Nothing is deserialized."""
        return self.chunker.finder(text.encode(errors="replace")) if self._quick else lambda _: True

    def entries(self, items: list[Any]) -> list[Any]:
        """Items in the form that `messages.rebuild` takes."""
        if not self._quick:
            return [messages.serialized(item, self.inner) for item in items]
        entries, data = messages.as_entries(items, self.inner)
        messages.prove(items, entries, len(data), Match([]), self.inner)
        return entries

    def _written(self, channel: str, value: Any) -> Any:
        """A task's error is kept as its text, as by LangGraph's serializer, less any secret."""
        is_error = channel == ERROR and isinstance(value, BaseException)
        return masked(repr(value)) if is_error and self.is_exact else value

    def _dump(self, obj: Any) -> Serialized:
        if not self._quick or type(obj) in _SCALARS:
            return self._dump_plainly(obj)
        if messages.is_messages(obj):
            return _MESSAGES, self._dump_messages(obj, _ANY_CHANNEL)[0]
        found: list[tuple[messages.Path, list[Any]]] = []
        rest = self._dump_plainly(messages.take_out(obj, (), found, self.is_exact))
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
