"""Which of an application's classes are data, and finding them again by a name that was stored.

A stored name is not trusted. It leads only to a class that is data, or that the caller has allowed.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
import re
import sys
import weakref
from collections.abc import Iterator
from enum import Enum
from importlib.machinery import PathFinder
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from pydantic import BaseModel

from langgraph_nappai.core.private import PYDANTIC_SLOTS

_EXTRA, _FIELDS_SET, _PRIVATE = PYDANTIC_SLOTS
_PYDANTIC_1_SLOT = "__fields_set__"
_ENUM_NAME, _ENUM_VALUE = "_name_", "_value_"
_ABSENT = "__absent__"  # the fields that a value lacked, as after `model_construct`

# A class that a function defines cannot be reached by its name.
_stored: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()


def is_data(kind: object) -> bool:
    """Whether it is a pydantic model, a dataclass, an enum or a named tuple."""
    if not isinstance(kind, type):
        return False
    if issubclass(kind, BaseModel | Enum) or _is_named_tuple(kind) or _is_pydantic_1(kind):
        return True
    return dataclasses.is_dataclass(kind) and not _has_builtin_base(kind)


def name_of(kind: type) -> tuple[str, str]:
    name = kind.__module__, kind.__qualname__
    if _stored.get(name) is not kind:
        _stored[name] = kind
    return name


def find(module: str, name: str) -> object:
    """What bears this name, or None."""
    found = _reach(module, name)
    if is_data(found):
        return found
    if (module, name) not in _stored and re.search(r"[<\[]", name):
        alike = [one for one in _classes() if (one.__module__, one.__qualname__) == (module, name)]
        if alike:
            _stored[module, name] = alike[-1]
    generic = _reach(module, name.partition("[")[0])
    return _stored.get((module, name)) or found or generic


def fields_of(value: Any) -> dict[str, Any]:
    """The whole state of a value whose class `is_data`."""
    if isinstance(value, Enum):
        name = {} if type(value.value) in (int, str) else {_ENUM_NAME: value.name}
        return name | {_ENUM_VALUE: value.value}
    kind: Any = type(value)
    fields = _state(value)
    absent = sorted(_declared(kind).keys() - _names(fields))
    return fields | {_ABSENT: absent} if absent else fields


def is_derived(value: object, name: str) -> bool:
    """Whether the value is whole without this entry of its `fields_of`."""
    if isinstance(value, Enum):
        return name == _ENUM_VALUE
    is_cached = isinstance(getattr(type(value), name, None), functools.cached_property)
    return is_cached or name == "__orig_class__"  # which `Box[int](1)` sets


def _state(value: Any) -> dict[str, Any]:
    kind: Any = type(value)
    if isinstance(value, tuple):
        return dict(zip(kind._fields, value, strict=True)) | getattr(value, "__dict__", {})
    if dataclasses.is_dataclass(value):
        names = (*(field.name for field in dataclasses.fields(value)), *_slots(kind))
        declared = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return declared | getattr(value, "__dict__", {})
    if isinstance(value, BaseModel):
        slots = {name: getattr(value, name, None) for name in PYDANTIC_SLOTS}
        return vars(value) | {name: one for name, one in slots.items() if one is not None}
    old_slots = (_PYDANTIC_1_SLOT, *value.__private_attributes__)
    own = {name: getattr(value, name) for name in old_slots if hasattr(value, name)}
    return dict(vars(value)) | own


def as_data(fields: dict[str, Any]) -> Any:
    """What stands for a value whose class is not to be built."""
    if fields and fields.keys() <= {_ENUM_NAME, _ENUM_VALUE}:
        return fields.get(_ENUM_VALUE, fields.get(_ENUM_NAME))
    return _without_slots(fields)


def _without_slots(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields as a constructor takes them."""
    own = {name: one for name, one in fields.items() if not name.startswith("__")}
    return own | (fields.get(_EXTRA) or {})


def build(kind: Any, fields: dict[str, Any]) -> Any:
    """The reverse of `fields_of`. No constructor runs, unless the class has gained a field."""
    if issubclass(kind, Enum):
        name = fields.get(_ENUM_NAME)
        return kind[name] if name in kind.__members__ else kind(fields[_ENUM_VALUE])
    declared = _declared(kind)
    if not declared.keys() <= {*_names(fields), *fields.get(_ABSENT, ())}:
        value = _constructed(kind, _without_slots(fields))
        if _PRIVATE in fields:
            fields = fields | {_PRIVATE: (getattr(value, _PRIVATE, None) or {}) | fields[_PRIVATE]}
        return with_fields(value, fields)
    if _is_named_tuple(kind):
        return with_fields(tuple.__new__(kind, map(fields.get, declared)), fields)
    if issubclass(kind, BaseModel):
        extra: Any = {} if kind.model_config.get("extra") == "allow" else None
        fields = {_EXTRA: extra, _FIELDS_SET: set(), _PRIVATE: None} | fields
    return with_fields(object.__new__(kind), fields)


def _constructed(kind: Any, given: dict[str, Any]) -> Any:
    """It serves only for the fields that are new, as a constructor may change the others."""
    try:
        return kind(**_arguments(kind, given))
    except Exception:  # nor need it take what it has made
        value = _of_defaults(kind, given)
        needed = [name for name, is_argument in _declared(kind).items() if is_argument]
        if value is None or not all(name in given or hasattr(value, name) for name in needed):
            raise
        return value


def _arguments(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    if dataclasses.is_dataclass(kind) or _is_named_tuple(kind):
        return {name: one for name, one in given.items() if _declared(kind).get(name)}
    known = kind.model_fields if issubclass(kind, BaseModel) else {}
    aliases = {name: one.validation_alias for name, one in known.items()}
    keys = {name: alias for name, alias in aliases.items() if isinstance(alias, str)}
    return {keys.get(name, name): one for name, one in given.items()}


def _of_defaults(kind: Any, given: dict[str, Any]) -> Any:
    if not dataclasses.is_dataclass(kind):
        return kind.model_construct(**given) if issubclass(kind, BaseModel) else None
    defaults = {}
    for one in dataclasses.fields(kind):
        if one.default is not dataclasses.MISSING:
            defaults[one.name] = one.default
        elif one.default_factory is not dataclasses.MISSING:
            defaults[one.name] = one.default_factory()
    return with_fields(object.__new__(kind), defaults)  # type: ignore[arg-type]


def _names(fields: dict[str, Any]) -> set[str]:
    return {*fields, *fields.get(_PRIVATE, ())}


def with_fields(value: Any, fields: dict[str, Any]) -> Any:
    """Set fields without calling a setter. One that the class has no room for is left out."""
    kind: Any = type(value)
    if _is_named_tuple(kind):
        fields = fields.copy()
        value = tuple.__new__(kind, map(fields.pop, kind._fields, value))
    slots, attributes = _slots(kind), getattr(value, "__dict__", {})
    for name, field in fields.items():
        if name in slots:
            slots[name].__set__(value, field)
        elif name != _ABSENT:
            attributes[name] = field
    return value


@functools.lru_cache(512)
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    members = (member for base in reversed(kind.__mro__) for member in vars(base).items())
    return {name: one for name, one in members if isinstance(one, MemberDescriptorType)}


@functools.lru_cache(512)
def _declared(kind: Any) -> dict[str, bool]:
    """The fields that its constructor sets, and whether it takes each."""
    if _is_named_tuple(kind):
        return dict.fromkeys(kind._fields, True)
    if dataclasses.is_dataclass(kind):
        missing = dataclasses.MISSING
        return {
            one.name: one.init
            for one in dataclasses.fields(kind)
            if one.init or one.default is not missing or one.default_factory is not missing
        }
    public = kind.model_fields if issubclass(kind, BaseModel) else kind.__fields__
    return dict.fromkeys(public, True) | dict.fromkeys(kind.__private_attributes__, False)


@functools.lru_cache(512)
def _has_builtin_base(kind: type) -> bool:
    """Such as `dict` or `Exception`, which hold more than their fields."""
    makers = (vars(base).get("__new__") for base in kind.__mro__[:-1])
    return any(isinstance(make, BuiltinFunctionType) for make in makers)


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_asdict")


def _is_pydantic_1(kind: type) -> bool:
    old = sys.modules.get("pydantic.v1.main")
    return old is not None and issubclass(kind, old.BaseModel)


def _classes() -> Iterator[type]:
    due: list[type] = [object]
    while due:
        yield (kind := due.pop(0))
        due += type.__subclasses__(kind)


def _reach(module: str, name: str) -> object:
    outermost, *inner = name.split(".")
    if module not in sys.modules and _defines(module, outermost):
        importlib.import_module(module)
    found = getattr(sys.modules.get(module), "__dict__", {}).get(outermost)
    for part in inner:
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _defines(module: str, name: str) -> bool:
    """Importing runs a module, so its source must first show that it makes such a class."""
    top, *parts = module.split(".")
    if not all(part.isidentifier() and part != "__main__" for part in (top, *parts)):
        return False
    spec = importlib.util.find_spec(top)
    for part in parts:
        places = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(places)) if places else None
    read = getattr(spec and spec.loader, "get_source", None)
    source = read(spec.name) if spec and read else None
    name = re.escape(name)
    definition = rf"""^\s*(class {name}\b|{name} = [\w.]+\(\s*["']{name}["'])"""
    return bool(re.search(definition, source or "", re.MULTILINE))
