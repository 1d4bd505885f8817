"""The two ways to keep a named state: as a copy in RAM, or as bytes anywhere else."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core.errors import NamedStateError, NappaiError
from langgraph_nappai.core.paths import culprit
from langgraph_nappai.format import exact
from langgraph_nappai.format.codec import split_serde
from langgraph_nappai.format.layout import LARGEST_STATE

T = TypeVar("T")


def copied(value: T, name: str) -> T:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        where = culprit(value, name, copy.deepcopy)
        raise NamedStateError(f"{where}, cannot be copied ({type(error).__name__})") from error


def to_bytes(serde: SerializerProtocol, state: Any, metadata: Any) -> tuple[str, bytes]:
    inner, _ = split_serde(serde)
    trees = [exact.take_apart(state, "state", inner), exact.take_apart(metadata, "metadata", inner)]
    try:
        type_, data = serde.dumps_typed(ormsgpack.packb(trees))
    except Exception as error:
        raise NamedStateError(f"it cannot be serialized: {error}") from None
    if "pickle" in type_:
        raise NamedStateError("the serializer pickles, and a named state is never unpickled")
    if len(data) > LARGEST_STATE:
        raise NamedStateError(f"it takes {len(data):,} bytes, the limit is {LARGEST_STATE:,}")
    return type_, data


def from_bytes(serde: SerializerProtocol, type_: str, data: bytes) -> tuple[Any, Any]:
    inner, _ = split_serde(serde)
    try:
        state, metadata = ormsgpack.unpackb(exact.load(serde, type_, data))
        return exact.put_together(state, inner), exact.put_together(metadata, inner)
    except NappaiError:
        raise
    except Exception as error:
        raise NamedStateError(f"this serializer cannot read it ({type(error).__name__})") from error
