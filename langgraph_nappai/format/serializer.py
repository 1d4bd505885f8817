"""The default serializer, and how any other is used."""

from __future__ import annotations

import copy
import copyreg
import gc
import inspect
import re
from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeGuard

import ormsgpack
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import SearchItem
from pydantic import SecretBytes, SecretStr

from langgraph_nappai.core import private
from langgraph_nappai.core.errors import UnreadableError, WrongKeyError
from langgraph_nappai.format import classes, exact
from langgraph_nappai.format.chunks import Cipher, decrypt

Serialized = tuple[str, bytes]

EXACT = "nappai:exact"
# With these, MessagePack refuses all that it would change, but for a bytearray or a memoryview.
PLAIN_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_BIG_INT
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_PLAIN = {type(None), bool, int, float, str, bytes, list, dict}
MAY_BE_BINARY = re.compile(rb"[\xc4-\xc9\xd4-\xd8]")  # how bytes and extensions begin
_HOW_TO_ALLOW = "pass serde=ExactSerializer(allow=[{}])"
# What an `EncryptedSerializer` wraps when its caller has chosen only a key.
_UNCHOSEN = [
    inspect.signature(make).parameters["serde"].default
    for make in (EncryptedSerializer, EncryptedSerializer.from_pycryptodome_aes)
]


class Unbuilt:
    """An object as LangGraph's serializer wrote it, to be stored again without its class."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class ExactSerializer(JsonPlusSerializer, exact.Objects):
    """The default `serde`. A value comes back exactly as it was, or is refused by its path.

    It rebuilds data and calls nothing else: the standard library's containers, numbers and times,
    LangGraph's own types, NumPy's arrays, pydantic models, dataclasses, enums and named tuples.

    Args:
        allow: Further classes. Each is taken apart and built as `copy.copy` does it.
    """

    def __init__(self, allow: Iterable[type] = ()) -> None:
        super().__init__()
        allowed = (
            list(allow) if isinstance(allow, Iterable) and not isinstance(allow, type) else [allow]
        )
        if not all(isinstance(kind, type) for kind in allowed):
            raise TypeError("allow must be a list of classes, and not of their names")
        self._allowed = {classes.name_of(kind): kind for kind in allowed}

    def dumps_typed(self, obj: Any) -> Serialized:
        if obj is None:
            return "null", b""
        if type(obj) is bytes:
            return "bytes", obj
        try:
            data = ormsgpack.packb(obj, option=PLAIN_ONLY)
            if is_plain(obj, data):
                return "msgpack", data
        except TypeError:
            pass
        return EXACT, pack_tree(obj, self)

    def loads_typed(self, data: Serialized) -> Any:
        type_, body = data
        if type_ == EXACT:
            return exact.put_together(ormsgpack.unpackb(body), self)
        if type_ != "msgpack":
            return super().loads_typed(data)
        try:
            return ormsgpack.unpackb(body)
        except ValueError:  # it has objects, as LangGraph's serializer writes them
            return self._load_objects(body)

    def take_apart(self, value: Any) -> list[Any]:
        kind = type(value)
        if classes.is_data(kind):
            fields = exact.fields_apart(classes.fields_of(value), self, value)
            return ["instance", *classes.name_of(kind), fields]
        if kind is Unbuilt:
            return ["object", None, "msgpack", value.data, None]
        if classes.is_data(value):
            return ["class", *classes.name_of(value), {}]
        reduced = _reduced(value)
        if kind not in self._allowed.values():
            remedy = _HOW_TO_ALLOW.format(kind.__name__)
            raise exact.RefusedError(value, f"cannot be serialized exactly; to allow it, {remedy}")
        return ["allowed", *classes.name_of(kind), exact.fields_apart(reduced, self)]

    def put_together(self, tag: str, parts: list[Any]) -> Any:
        if tag == "object":
            return Through(self).put_together(tag, parts)
        module, name, fields = parts
        if (module, name) in self._allowed and tag == "allowed":
            return _rebuilt(self._allowed[module, name], **fields)
        is_named = tag == "class" or (module, name) in self._allowed
        if not (is_named or private.is_listed(self, module, name.rpartition(".")[2])):
            return classes.as_data(fields)  # as LangGraph does in its strict mode
        kind = classes.find(module, name) if tag != "allowed" else None
        if not classes.is_data(kind):
            raise _refusal(module, name, is_gone=tag != "allowed" and kind is None)
        try:
            return kind if tag == "class" else classes.build(kind, fields)
        except Exception as error:
            raise UnreadableError(
                f"a stored {module}.{name} does not fit that class any more "
                f"({type(error).__name__}): give its new fields a default"
            ) from error

    def _load_objects(self, body: bytes) -> Any:
        """LangGraph builds them, once each class that they name has been checked."""
        allowed = [name for name in named_classes(body) if self._may_call(*name)]
        return JsonPlusSerializer(allowed_msgpack_modules=allowed).loads_typed(("msgpack", body))

    def _may_call(self, module: str, name: str) -> bool:
        """If not, LangGraph gives the data instead, as it does where a class is gone."""
        if (module, name) in self._allowed:
            return True
        found = classes.find(module, name) if private.is_listed(self, module, name) else None
        if found is None or classes.is_data(found) or found in (SecretStr, SecretBytes, SearchItem):
            return found is not None
        raise _refusal(module, name, is_gone=False)


class Through(exact.Objects):
    """Has a serializer build each object, which keeps its allowlist in force."""

    def __init__(self, serde: SerializerProtocol) -> None:
        self._serde = serde

    def take_apart(self, value: Any) -> list[Any]:
        has_fields = classes.is_data(type(value)) and not isinstance(value, Enum)
        fields = exact.fields_apart(classes.fields_of(value), self, value) if has_fields else None
        try:
            type_, data = self._serde.dumps_typed(value)
            back = self._load(type_, data)
            is_same = type(back) is type(value) and (
                has_fields or (bool(back == value) and repr(back) == repr(value))
            )
        except Exception:
            raise exact.RefusedError(value, "cannot be serialized") from None
        if not is_same:
            reason = "would come back changed, or the serializer may not load it"
            raise exact.RefusedError(value, reason)
        return ["object", type(value).__name__, type_, data, fields]

    def put_together(self, tag: str, parts: list[Any]) -> Any:
        if tag != "object":
            return reader_for(self._serde).put_together(tag, parts)
        name, type_, data, fields = parts
        value = self._load(type_, data)
        if name not in (None, type(value).__name__):
            raise UnreadableError(f"the serializer cannot load its {name}, or is not allowed to")
        return value if fields is None else classes.with_fields(value, fields)

    def _load(self, type_: str, data: bytes) -> Any:
        if "pickle" in type_:
            raise UnreadableError("a named state is never unpickled")
        return load(self._serde, (type_, data))


DEFAULT = ExactSerializer()


def checked(serde: SerializerProtocol | None) -> SerializerProtocol | None:
    if isinstance(serde, type) or not (serde is None or hasattr(serde, "dumps_typed")):
        raise TypeError(f"serde must be a serializer, not a {type(serde).__name__}")
    return serde


def split_serde(serde: SerializerProtocol) -> tuple[SerializerProtocol, Cipher]:
    """Ciphertexts never match, so bytes are shared first and encrypted afterwards."""
    if type(serde) is not EncryptedSerializer:
        return serde, None
    return DEFAULT if serde.serde in _UNCHOSEN else serde.serde, serde.cipher


def encrypts(serde: object) -> bool:
    return isinstance(serde, EncryptedSerializer)


def hides(serde: SerializerProtocol) -> bool:
    """Whether it stores bytes as anything but themselves."""
    return encrypts(serde) or dump_whole(serde, b"plain") != ("bytes", b"plain")


def reads_same_bytes(old: SerializerProtocol, new: SerializerProtocol) -> bool:
    """If so, a copy makes no objects, and needs none of the application's classes."""
    (old, _), (new, _) = split_serde(old), split_serde(new)
    if is_known(old) and is_known(new):
        return new.pickle_fallback or not old.pickle_fallback
    return old is new


def is_known(serde: SerializerProtocol) -> TypeGuard[JsonPlusSerializer]:
    """Whether it writes plain data as MessagePack, and reads that back unchanged."""
    is_ours_or_stock = type(serde) in (ExactSerializer, JsonPlusSerializer)
    return is_ours_or_stock and not private.has_custom_unpacking(serde)


def reader_for(serde: SerializerProtocol) -> ExactSerializer:
    """What the default has stored stays readable under any other serializer, by its allowlist."""
    if isinstance(serde, ExactSerializer):
        return serde
    return private.with_allowlist_of(serde, ExactSerializer())


def with_classes_of(other: ExactSerializer, serde: ExactSerializer) -> ExactSerializer:
    if other._allowed.items() <= serde._allowed.items():
        return serde
    both = copy.copy(serde)
    both._allowed = serde._allowed | other._allowed
    return both


def load(serde: SerializerProtocol, serialized: Serialized) -> Any:
    return (reader_for(serde) if serialized[0] == EXACT else serde).loads_typed(serialized)


def dump_whole(serde: SerializerProtocol, value: object) -> Serialized:
    """For what shares no bytes, and is encrypted in one piece."""
    inner, cipher = split_serde(serde)
    type_, data = inner.dumps_typed(value)
    if cipher is None:
        return type_, data
    name, data = cipher.encrypt(data)
    return f"{type_}+{name}", data


def load_whole(serde: SerializerProtocol, serialized: Serialized) -> Any:
    (type_, data), (inner, cipher) = serialized, split_serde(serde)
    if "+" in type_ and (cipher or isinstance(inner, JsonPlusSerializer)):
        type_, _, name = type_.partition("+")
        data = decrypt((name, data), cipher)
    try:
        return load(inner, (type_, data))
    except (ValueError, NotImplementedError) as error:
        raise WrongKeyError("this data was stored with another key or serializer") from error


def named_classes(body: bytes) -> set[tuple[str, str]]:
    """Those that LangGraph's serializer would call to load this, but for its safe ones."""
    named: set[tuple[str, str]] = set()

    def note(code: int, data: bytes) -> None:
        parts = ormsgpack.unpackb(data, ext_hook=note, option=ormsgpack.OPT_NON_STR_KEYS)
        if code <= jsonplus.EXT_PYDANTIC_V2:
            named.add((parts[0], parts[1]))

    ormsgpack.unpackb(body, ext_hook=note, option=ormsgpack.OPT_NON_STR_KEYS)
    return named - private.SAFE_TYPES


def pack_tree(value: Any, objects: exact.Objects) -> bytes:
    try:
        return ormsgpack.packb(exact.take_apart(value, objects))
    except exact.RefusedError:
        raise
    except (RecursionError, TypeError):
        raise exact.RefusedError(value, "contains itself, or is nested too deeply") from None


def is_plain(packed: object, data: bytes) -> bool:
    """Whether what MessagePack made `data` of is only dicts, lists and scalars, at C speed."""
    if not MAY_BE_BINARY.search(data):
        return True
    level = [packed]
    while level and _PLAIN.issuperset(map(type, level)):
        level = gc.get_referents(*level)
    return not level


def _refusal(module: str, name: str, is_gone: bool) -> UnreadableError:
    if is_gone:
        return UnreadableError(f"stored data needs the class {module}.{name}, which is not there")
    return UnreadableError(
        f"stored data names {module}.{name}, which is not data. If it is a class that you trust, "
        + _HOW_TO_ALLOW.format(name)
    )


def _reduced(value: Any) -> dict[str, Any]:
    """The arguments of `_rebuilt`."""
    try:
        make, arguments, *rest = value.__reduce_ex__(4)
    except Exception:
        raise exact.RefusedError(value, "cannot be serialized") from None
    state, items, pairs = [*rest, None, None, None][:3]
    is_new = make is copyreg.__newobj__ and arguments[0] is type(value)  # type: ignore[attr-defined]
    if not (is_new or make is type(value)):
        raise exact.RefusedError(value, "cannot be serialized, as its class does not build it")
    return {
        "is_new": is_new,
        "arguments": arguments[1:] if is_new else arguments,
        "state": state,
        "items": list(items or ()),
        "pairs": list(pairs or ()),
    }


def _rebuilt(
    kind: Any, is_new: bool, arguments: Any, state: Any, items: list[Any], pairs: list[Any]
) -> Any:
    value = kind.__new__(kind, *arguments) if is_new else kind(*arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for fields in state if isinstance(state, tuple) else [state]:
            classes.with_fields(value, fields or {})
    for item in items:
        value.append(item)
    for key, item in pairs:
        value[key] = item
    return value
