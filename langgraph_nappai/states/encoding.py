"""The two ways to keep a named state: as a copy in RAM, or as bytes anywhere else."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core.errors import NamedStateError, NappaiError
from langgraph_nappai.core.paths import culprit
from langgraph_nappai.format import exact
from langgraph_nappai.format.codec import reads_same_bytes, split_serde
from langgraph_nappai.format.layout import LARGEST_STATE

T = TypeVar("T")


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
        inner, _ = split_serde(serde)
        parts = {"state": state, "metadata": metadata}
        trees = [exact.take_apart(part, name, inner) for name, part in parts.items()]
        try:
            type_, data = serde.dumps_typed(ormsgpack.packb(trees))
        except Exception as error:
            raise NamedStateError(f"it cannot be serialized: {error}") from None
        if "pickle" in type_:
            raise NamedStateError("the serializer pickles, and a named state is never unpickled")
        if len(data) > LARGEST_STATE:
            raise NamedStateError(f"it takes {len(data):,} bytes, the limit is {LARGEST_STATE:,}")
        return cls(saves, type_, data)

    def open(self, serde: SerializerProtocol) -> tuple[Any, dict[str, Any]]:
        inner, _ = split_serde(serde)
        try:
            state, metadata = ormsgpack.unpackb(exact.load(serde, self.kind, self.data))
            return exact.put_together(state, inner), exact.put_together(metadata, inner)
        except NappaiError:
            raise
        except Exception as error:
            cause = type(error).__name__
            raise NamedStateError(f"this serializer cannot read it ({cause})") from error

    def saved_at(self, serde: SerializerProtocol) -> str:
        _, tree = ormsgpack.unpackb(exact.load(serde, self.kind, self.data))
        return str(exact.put_together(tree, split_serde(serde)[0])["last_updated"])

    def converted(
        self, old: SerializerProtocol, form: type[SavedState], new: SerializerProtocol
    ) -> SavedState:
        if form is SerializedState and reads_same_bytes(old, new):
            trees = exact.load(old, self.kind, self.data)
            return SerializedState(self.saves, *new.dumps_typed(trees))
        return super().converted(old, form, new)


def _copied(value: T, name: str) -> T:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        where = culprit(value, name, copy.deepcopy)
        raise NamedStateError(f"{where}, cannot be copied ({type(error).__name__})") from error
