"""Operations as callers give them, checked and made plain before anything is read or written."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from langgraph.store.base import (
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    SearchOp,
    TTLConfig,
)

from langgraph_nappai.core import inputs
from langgraph_nappai.store import filters
from langgraph_nappai.store.records import Namespace

LARGEST_VALUE = 32 * 1024 * 1024  # bytes of JSON
_LONGEST_TTL = 5 * 365 * 24 * 60  # minutes
_DEEPEST = 200  # well within what Python's parser takes


def operation(op: Op) -> Op:
    if isinstance(op, GetOp):
        return GetOp(namespace(op.namespace), _key(op.key), _refreshes(op))
    if isinstance(op, PutOp):
        name = namespace(op.namespace)
        if not name and op.value is not None:
            raise InvalidNamespaceError("an item needs a namespace of at least one label")
        return op._replace(namespace=name, key=_key(op.key), ttl=minutes(op.ttl, "ttl"))
    if isinstance(op, SearchOp):
        if not isinstance(op.query, str | None):
            raise TypeError(f"query must be a string, not {type(op.query).__name__}")
        prefix, fields = namespace(op.namespace_prefix), filters.clean(op.filter)
        query = None if inputs.is_blank(op.query) else op.query
        return SearchOp(prefix, fields, *_page(op), query, _refreshes(op))
    if isinstance(op, ListNamespacesOp):
        conditions = tuple(map(_condition, op.match_conditions or ()))
        return ListNamespacesOp(
            conditions, inputs.optional_count(op.max_depth, "max_depth"), *_page(op)
        )
    raise TypeError(f"{type(op).__name__} is not an operation of a store")


def namespace(given: object) -> Namespace:
    if not isinstance(given, tuple | list):
        hint = f"; write ({given!r},) for one label" if isinstance(given, str) else ""
        raise InvalidNamespaceError(
            f"a namespace must be a tuple of strings, not {type(given).__name__}{hint}"
        )
    for label in given:
        if not isinstance(label, str) or not label or "." in label or "\0" in label:
            raise InvalidNamespaceError(
                f"a namespace's label must be a string that is not empty and has no '.' or NUL, "
                f"not {label!r}"
            )
    inputs.check_key(".".join(given), "namespace")
    return tuple(inputs.identifier(label, "label") for label in given)


def minutes(given: object, name: str) -> float | None:
    """A TTL in LangGraph's unit for stores."""
    if inputs.is_blank(given):
        return None
    found = (
        given.total_seconds() / 60 if isinstance(given, timedelta) else inputs.number(given, name)
    )
    if found <= 0:
        raise ValueError(f"{name} must be a positive number of minutes or None, not {given!r}")
    if found > _LONGEST_TTL:
        raise ValueError(f"{name} counts in minutes, and must be 5 years at most, not {given!r}")
    return found


def settings(given: object, name: str, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict, as in {name}={{{known[0]!r}: ...}}")
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{name} has no setting {unknown[0]!r}; it has {', '.join(known)}")
    return dict(given)


def ttl_config(given: object) -> TTLConfig:
    # The last two are accepted and not needed: expired items are never returned, and the
    # server removes them.
    known = ("default_ttl", "refresh_on_read", "omit_expired", "sweep_interval_minutes")
    found = settings(given, "ttl", known)
    refreshes = found.get("refresh_on_read")
    return {
        "default_ttl": minutes(found.get("default_ttl"), "default_ttl"),
        "refresh_on_read": refreshes is None or inputs.flag(refreshes, "refresh_on_read"),
    }


def to_json(value: object, key: str) -> bytes:
    """Refuses whatever would not come back as it was given, tuples aside."""
    what = f"the value of {key!r}"
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict, not {type(value).__name__}")
    path: list[object] = []
    if fault := _fault_in(value, path):
        where = "".join(f"[{step!r}]" for step in path[:8])
        raise inputs.InvalidJSONError(f"{what} is not JSON: value{where} {fault}")
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=dict)
    encoded = text.encode(errors="surrogatepass")
    if len(encoded) > LARGEST_VALUE:
        raise ValueError(f"{what} has {len(encoded):,} bytes as JSON, and the limit is 32 MiB")
    return encoded


def _fault_in(container: Any, path: list[object]) -> str | None:
    """What keeps a dict or a list from being JSON. `path` is left leading to it."""
    if len(path) > _DEEPEST:
        return f"holds itself, or is nested more than {_DEEPEST} deep"
    is_list = isinstance(container, (list, tuple))
    for step, one in enumerate(container) if is_list else container.items():
        if not (is_list or isinstance(step, str)):
            return f"has a key of type {type(step).__name__}"
        if one is None or isinstance(one, (str, int)):
            continue
        path.append(step)
        if isinstance(one, float):
            if not math.isfinite(one):
                return f"is {one}"
        elif not isinstance(one, (dict, list, tuple, Mapping)):
            return f"is of type {type(one).__name__}"
        elif fault := _fault_in(one, path):
            return fault
        path.pop()
    return None


def _key(given: object) -> str:
    key = inputs.identifier(given, "key")
    inputs.check_key(key, "key")
    return key


def _refreshes(op: GetOp | SearchOp) -> bool:
    return op.refresh_ttl is not None and inputs.flag(op.refresh_ttl, "refresh_ttl")


def _page(op: SearchOp | ListNamespacesOp) -> tuple[int, int]:
    return inputs.count(op.limit, "limit"), inputs.count(op.offset, "offset")


def _condition(given: MatchCondition) -> MatchCondition:
    if given.match_type not in ("prefix", "suffix"):
        raise ValueError(f"match_type must be 'prefix' or 'suffix', not {given.match_type!r}")
    return MatchCondition(given.match_type, namespace(given.path))
