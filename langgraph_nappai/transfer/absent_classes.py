"""Reading another saver's objects whose classes this process cannot build.

LangGraph's serializer gives a dict or None for one, and a copy would keep that for good.
"""

from __future__ import annotations

import copy
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_nappai.core import private
from langgraph_nappai.core.errors import UnreadableError
from langgraph_nappai.format import classes
from langgraph_nappai.format.serializer import (
    ExactSerializer,
    Serialized,
    Unbuilt,
    is_known,
    named_classes,
    split_serde,
)


def keeping_them(saver: Any, target: SerializerProtocol) -> Any:
    """A view of one of LangGraph's savers that gives such an object as its bytes."""
    is_encrypted = type(saver.serde) is EncryptedSerializer
    inner = saver.serde.serde if is_encrypted else saver.serde
    if not is_known(inner):
        return saver
    keeping = _Keeping(inner, isinstance(split_serde(target)[0], ExactSerializer))
    view = copy.copy(saver)
    view.serde = EncryptedSerializer(saver.serde.cipher, keeping) if is_encrypted else keeping
    return view


class _Keeping(SerializerProtocol):
    def __init__(self, inner: JsonPlusSerializer, can_store_bytes: bool) -> None:
        self._inner = inner
        self._can_store_bytes = can_store_bytes

    def dumps_typed(self, obj: Any) -> Serialized:
        return self._inner.dumps_typed(obj)

    def loads_typed(self, data: Serialized) -> Any:
        type_, body = data
        absent = self._absent(body) if type_ == "msgpack" else None
        if absent is None:
            return self._inner.loads_typed(data)
        if not self._can_store_bytes:
            raise UnreadableError(f"it needs the class {absent}: copy where that can be loaded")
        return ormsgpack.unpackb(body, ext_hook=self._object, option=ormsgpack.OPT_NON_STR_KEYS)

    def _object(self, code: int, data: bytes) -> Any:
        body = ormsgpack.packb(ormsgpack.Ext(code, data))
        return Unbuilt(body) if self._absent(body) else self._inner.loads_typed(("msgpack", body))

    def _absent(self, body: bytes) -> str | None:
        for module, name in named_classes(body):
            if not (private.is_listed(self._inner, module, name) and classes.find(module, name)):
                return f"{module}.{name}"
        return None
