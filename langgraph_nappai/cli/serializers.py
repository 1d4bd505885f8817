"""Reading stored values without the application's classes.

Only the standard library's and a fixed few are built. Any other object is shown as the data that
it was made from, or copied as the bytes that it is.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import ormsgpack
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Interrupt

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core import private
from langgraph_nappai.core.errors import WrongKeyError
from langgraph_nappai.format import classes, exact, messages
from langgraph_nappai.format.serializer import EXACT, ExactSerializer, Serialized

KEY = "LANGGRAPH_AES_KEY"
TARGET_KEY = "NAPPAI_TARGET_AES_KEY"

_BUILT = {(cls.__module__, cls.__name__): cls for cls in (Interrupt, UUID, *messages.KNOWN)}


@dataclass(frozen=True)
class _Undecoded:
    """A whole value in a format that cannot be opened safely, such as a pickle."""

    type: str
    data: bytes


@dataclass(frozen=True, eq=False)
class _Unbuilt:
    """An object of the application's, as the parts of its tree."""

    parts: list[Any]


class _Serializer(ExactSerializer):
    def __init__(self, lossless: bool) -> None:
        super().__init__()
        self._lossless = lossless

    def dumps_typed(self, obj: Any) -> Serialized:
        return (obj.type, obj.data) if type(obj) is _Undecoded else super().dumps_typed(obj)

    def loads_typed(self, data: Serialized) -> Any:
        type_, body = data
        if type_ == "msgpack":
            return self._unpack(body)
        if type_ in (EXACT, "null", "bytes", "bytearray", "json"):
            return super().loads_typed(data)
        if "+" in type_:
            raise WrongKeyError(f"this data is encrypted: set {KEY}")
        return _Undecoded(*data) if self._lossless else f"<{type_}, {len(body):,} bytes>"

    def take_apart(self, value: Any) -> list[Any]:
        if type(value) is ormsgpack.Ext:
            return ["object", None, "msgpack", ormsgpack.packb(value), None]
        if type(value) is _Unbuilt:
            return [exact.take_apart(part, self) for part in value.parts]
        return super().take_apart(value)

    def put_together(self, tag: str, parts: list[Any]) -> Any:
        if tag == "instance" and (parts[0], parts[1]) in private.SAFE_TYPES:
            return super().put_together(tag, parts)
        if self._lossless:
            return _Unbuilt([tag, *parts])
        if tag == "object":
            return self.loads_typed((parts[1], parts[2]))
        return classes.as_data(parts[2])

    def _unpack(self, data: bytes) -> Any:
        return ormsgpack.unpackb(data, ext_hook=self._object, option=ormsgpack.OPT_NON_STR_KEYS)

    def _object(self, code: int, data: bytes) -> Any:
        parts = self._unpack(data)
        if code == jsonplus.EXT_DELTA_SNAPSHOT:
            return private.DeltaSnapshot(parts)
        if code == getattr(jsonplus, "EXT_TRANSCRIPT_REF", None):
            return private.TranscriptRef(*parts)
        if code == jsonplus.EXT_NUMPY_ARRAY:
            shown = f"<array of shape {parts[1]}>"
        else:
            module, name, shown, *_ = parts
            build: Callable[..., Any] | None = _BUILT.get((module, name))
            if build:
                return build(**shown) if isinstance(shown, dict) else build(shown)
            if name in ("SecretStr", "SecretBytes"):
                shown = "***"
        return ormsgpack.Ext(code, data) if self._lossless else shown


# One for both sides of a copy: `copy_threads` then moves bytes without decoding them.
_LOSSLESS = _Serializer(lossless=True)


def for_showing() -> SerializerProtocol:
    return _encrypting(_Serializer(lossless=False), KEY)


def for_copying(variable: str = KEY) -> SerializerProtocol:
    """What this loads, it stores again unchanged. `variable` holds the key, or else `KEY` does."""
    return _encrypting(_LOSSLESS, variable if os.environ.get(variable) else KEY)


def for_running(own: Checkpointer | None) -> SerializerProtocol:
    """With the application's classes: as its checkpointer reads them, or else by default."""
    return own.serde if own and own.has_own_serde else _encrypting(ExactSerializer(), KEY)


def _encrypting(serde: SerializerProtocol, variable: str) -> SerializerProtocol:
    key = os.environ.get(variable, "").encode()
    if not key:
        return serde
    if len(key) not in (16, 24, 32):
        raise ValueError(f"{variable} must have 16, 24 or 32 bytes")
    return EncryptedSerializer.from_pycryptodome_aes(serde, key=key)
