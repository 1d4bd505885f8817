"""The two ways to keep a named state: as a copy in RAM, or as bytes anywhere else."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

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
_PAIR = b"\x92"  # begins a MessagePack list of two


@dataclass(frozen=True)
class SavedState(ABC):
    saves: int  # how often its key has been saved

    @classmethod
    @abstractmethod
    def of(cls, serde: SerializerProtocol, saves: int, state: Any, metadata: Any) -> Self: ...

    @abstractmethod
    def open(self, serde: SerializerProtocol) -> tuple[Any, dict[str, Any]]:
        """A new copy of the state and of its metadata."""

    @abstractmethod
    def saved_at(self, serde: SerializerProtocol) -> str:
        """This needs none of the state's classes."""

    def converted(
        self, old: SerializerProtocol, form: type[SavedState], new: SerializerProtocol
    ) -> SavedState:
        return form.of(new, self.saves, *self.open(old))


@dataclass(frozen=True)
class CopiedState(SavedState):
    state: Any
    metadata: dict[str, Any]

    @classmethod
    def of(cls, serde: SerializerProtocol, saves: int, state: Any, metadata: Any) -> Self:
        return cls(saves, _copied(state, "state"), _copied(metadata, "metadata"))

    def open(self, serde: SerializerProtocol) -> tuple[Any, dict[str, Any]]:
        return _copied(self.state, "state"), _copied(self.metadata, "metadata")

    def saved_at(self, serde: SerializerProtocol) -> str:
        return str(self.metadata["last_updated"])


@dataclass(frozen=True)
class SerializedState(SavedState):
    kind: str  # the serializer's name for the bytes
    data: bytes

    @classmethod
    def of(cls, serde: SerializerProtocol, saves: int, state: Any, metadata: Any) -> Self:
        objects = _objects(serde)
        trees = [_tree(state, "state", objects), _tree(metadata, "metadata", objects)]
        try:
            type_, data = dump_whole(serde, _PAIR + b"".join(trees))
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
            state, metadata = ormsgpack.unpackb(self._trees(serde))
            return exact.put_together(state, objects), exact.put_together(metadata, objects)
        except NappaiError:
            raise
        except Exception as error:
            cause = type(error).__name__
            raise NamedStateError(f"this serializer cannot read it ({cause})") from error

    def saved_at(self, serde: SerializerProtocol) -> str:
        _, tree = ormsgpack.unpackb(self._trees(serde))
        return str(exact.put_together(tree, _objects(serde))["last_updated"])

    def converted(
        self, old: SerializerProtocol, form: type[SavedState], new: SerializerProtocol
    ) -> SavedState:
        if form is SerializedState and reads_same_bytes(old, new):
            return SerializedState(self.saves, *dump_whole(new, self._trees(old)))
        return super().converted(old, form, new)

    def _trees(self, serde: SerializerProtocol) -> Any:
        if "pickle" in self.kind:
            raise NamedStateError("a named state is never unpickled")
        return load_whole(serde, (self.kind, self.data))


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
