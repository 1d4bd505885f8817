"""The two ways to keep a named state: as a copy in RAM, or as bytes anywhere else."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Self, TypeVar, cast

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core import private
from langgraph_nappai.core.errors import NamedStateError, NappaiError
from langgraph_nappai.core.paths import culprit
from langgraph_nappai.format import exact
from langgraph_nappai.format.layout import LARGEST_STATE
from langgraph_nappai.format.serializer import (
    ExactSerializer,
    Through,
    dump_whole,
    load_whole,
    pack_tree,
    reads_same_bytes,
    split_serde,
)

T = TypeVar("T")
_TRIPLE = b"\x93"  # begins a MessagePack list of three


class Origin(NamedTuple):
    stamp: int  # microseconds; when it was saved
    is_copy: bool  # `copy_threads` brought it


@dataclass(frozen=True)
class SavedState(ABC):
    saves: int  # how often its key has been saved

    @classmethod
    @abstractmethod
    def of(
        cls, serde: SerializerProtocol, saves: int, state: Any, metadata: Any, origin: Origin
    ) -> Self: ...

    @abstractmethod
    def open(self, serde: SerializerProtocol) -> tuple[Any, dict[str, Any]]:
        """A new copy of the state and of its metadata."""

    @abstractmethod
    def origin(self, serde: SerializerProtocol) -> Origin:
        """This needs none of the state's classes."""

    def copied(
        self, old: SerializerProtocol, form: type[SavedState], new: SerializerProtocol
    ) -> SavedState:
        state, metadata = self.open(old)
        return form.of(new, self.saves, state, metadata, Origin(self.origin(old).stamp, True))


@dataclass(frozen=True)
class CopiedState(SavedState):
    state: Any
    metadata: dict[str, Any]
    _origin: Origin

    @classmethod
    def of(
        cls, serde: SerializerProtocol, saves: int, state: Any, metadata: Any, origin: Origin
    ) -> Self:
        return cls(saves, _copied(state, "state"), _copied(metadata, "metadata"), origin)

    def open(self, serde: SerializerProtocol) -> tuple[Any, dict[str, Any]]:
        return _copied(self.state, "state"), _copied(self.metadata, "metadata")

    def origin(self, serde: SerializerProtocol) -> Origin:
        return self._origin


@dataclass(frozen=True)
class SerializedState(SavedState):
    kind: str  # the serializer's name for the bytes
    data: bytes

    @classmethod
    def of(
        cls, serde: SerializerProtocol, saves: int, state: Any, metadata: Any, origin: Origin
    ) -> Self:
        objects = _objects(serde)
        trees = _tree(state, "state", objects) + _tree(metadata, "metadata", objects)
        try:
            type_, data = dump_whole(serde, _head(origin) + trees)
        except Exception as error:
            raise NamedStateError(f"it cannot be serialized: {error}") from None
        if "pickle" in type_:
            raise NamedStateError("the serializer pickles, and a named state is never unpickled")
        if len(data) > LARGEST_STATE:
            raise NamedStateError(f"it takes {len(data):,} bytes, the limit is {LARGEST_STATE:,}")
        return cls(saves, type_, data)

    def open(self, serde: SerializerProtocol) -> tuple[Any, dict[str, Any]]:
        objects = _objects(serde)
        try:
            *_, state, metadata = ormsgpack.unpackb(self._plain(serde))
            return exact.put_together(state, objects), exact.put_together(metadata, objects)
        except NappaiError:
            raise
        except Exception as error:
            cause = type(error).__name__
            raise NamedStateError(f"this serializer cannot read it ({cause})") from error

    def origin(self, serde: SerializerProtocol) -> Origin:
        *noted, _, metadata = ormsgpack.unpackb(self._plain(serde))
        if noted:
            return Origin(*noted[0])
        text = exact.put_together(metadata, _objects(serde))["last_updated"]  # in format 1
        return Origin(int(datetime.fromisoformat(text).timestamp()) * 10**6, False)

    def copied(
        self, old: SerializerProtocol, form: type[SavedState], new: SerializerProtocol
    ) -> SavedState:
        if not (form is SerializedState and reads_same_bytes(old, new)):
            return super().copied(old, form, new)
        plain, origin = self._plain(old), self.origin(old)
        trees = plain[len(_head(origin)) if plain.startswith(_TRIPLE) else 1 :]
        head = _head(Origin(origin.stamp, True))
        return SerializedState(self.saves, *dump_whole(new, head + trees))

    def _plain(self, serde: SerializerProtocol) -> Any:
        if "pickle" in self.kind:
            raise NamedStateError("a named state is never unpickled")
        return load_whole(serde, (self.kind, self.data))


def _head(origin: Origin) -> bytes:
    """What comes before the two trees."""
    return _TRIPLE + ormsgpack.packb([*origin])


def _objects(serde: SerializerProtocol) -> exact.Objects:
    inner, _ = split_serde(serde)
    is_exact = isinstance(inner, ExactSerializer) and not private.has_allowlist(inner)
    return cast(ExactSerializer, inner) if is_exact else Through(inner)


def _tree(value: Any, name: str, objects: exact.Objects) -> bytes:
    try:
        return pack_tree(value, objects)
    except exact.RefusedError as refusal:
        refusal.root = name
        raise NamedStateError(str(refusal)) from None


def _copied(value: T, name: str) -> T:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        where = culprit(value, name, copy.deepcopy)
        raise NamedStateError(f"{where}, cannot be copied ({type(error).__name__})") from error
