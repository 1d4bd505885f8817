"""A search's `filter`, checked before anything is read."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from langgraph_nappai.core import inputs

_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
_OPERATORS = ("$eq", "$ne", *_ORDERINGS)


def clean(given: object) -> dict[str, Any]:
    """The filter as plain JSON, with operators that we know."""
    fields = {name: _plain(wanted) for name, wanted in inputs.entries(given, "filter")}
    if misplaced := fields.keys() & {"$and", "$or", "$nor", "$not", *_OPERATORS}:
        raise ValueError(
            f"filter has no operator {min(misplaced)} at its top: it names fields, "
            "all of which must match, as in {'stars': {'$gt': 3}}"
        )
    _check_operators(list(fields.values()))
    return fields


def matches(value: Mapping[str, Any], fields: Mapping[str, Any]) -> bool:
    return all(_fits(_field(value, name), wanted) for name, wanted in fields.items())


def _field(value: Any, name: str) -> Any:
    """A name with dots is a path, unless there is a key of that very name."""
    if not isinstance(value, Mapping):
        return None
    if name in value or "." not in str(name):
        return value.get(name)
    first, _, rest = name.partition(".")
    return _field(value.get(first), rest)


def _plain(wanted: object) -> Any:
    if isinstance(wanted, Mapping):
        return {name: _plain(one) for name, one in wanted.items()}
    if isinstance(wanted, list | tuple):
        return [_plain(one) for one in wanted]
    if wanted is None or isinstance(wanted, str | int | float):
        return wanted
    if isinstance(wanted, UUID):
        return str(wanted)
    raise TypeError(f"filter holds a {type(wanted).__name__}, which no stored JSON can equal")


def _has_operators(wanted: dict[str, Any]) -> bool:
    return any(str(name).startswith("$") for name in wanted)


def _check_operators(wanted: object) -> None:
    if isinstance(wanted, dict) and _has_operators(wanted):
        for name, operand in wanted.items():
            if name not in _OPERATORS:
                raise ValueError(f"filter has no operator {name}; it has {', '.join(_OPERATORS)}")
            if name in _ORDERINGS and not isinstance(operand, str | int | float):
                raise TypeError(f"filter: {name} needs a number or a string, not {operand!r}")
    elif isinstance(wanted, dict | list):
        for one in wanted.values() if isinstance(wanted, dict) else wanted:
            _check_operators(one)


def _fits(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        if _has_operators(wanted):
            return all(_holds(found, name, operand) for name, operand in wanted.items())
        return isinstance(found, dict) and matches(found, wanted)
    if isinstance(wanted, list):
        is_alike = isinstance(found, list) and len(found) == len(wanted)
        return is_alike and all(map(_fits, found, wanted))
    return bool(found == wanted)


def _holds(found: Any, name: str, operand: Any) -> bool:
    if name not in _ORDERINGS:
        return bool(found == operand) == (name == "$eq")
    left, right = _number(found), _number(operand)
    if left is not None and right is not None:
        return _ORDERINGS[name](left, right)
    are_texts = isinstance(found, str) and isinstance(operand, str)
    return are_texts and _ORDERINGS[name](found, operand)  # such as dates in ISO format


def _number(value: object) -> float | None:
    if isinstance(value, str):
        with suppress(ValueError):
            return inputs.number(value, "a filter's operand")
    return value if isinstance(value, int | float) else None
