"""Arguments as people and flow editors give them: numbers as text, ids as numbers or UUIDs."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias
from uuid import UUID

LONGEST_KEY = 1024  # bytes
_HUGE = 2**53  # means all, and leaves room to add to it in 64 bits

Id: TypeAlias = str | int | UUID
Count: TypeAlias = int | str
Duration: TypeAlias = float | str | timedelta
Dictionary: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]] | str | None


class InvalidJSONError(ValueError, TypeError):
    """Text that is not JSON is a wrong value, and to a caller who expects a dict a wrong type."""


def identifier(value: object, name: str) -> str:
    """The text of an id. It is not trimmed or folded: LangGraph tells such ids apart."""
    if type(value) is str:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    # Any other object passes by its text, as in LangGraph; but a `ThreadInfo` is a mistake.
    is_no_id = isinstance(value, bool | bytes | list | tuple | set | dict)
    if value is None or is_no_id or hasattr(value, "thread_id"):
        raise TypeError(f"{name} must be a string, a number or a UUID, not {type(value).__name__}")
    return str(value)


def message_id(value: object, name: str) -> str:
    if hasattr(value, "content"):
        raise TypeError(f"{name} must be the id of a message, not the message; pass its .id")
    return identifier(value, name)


def identifiers(values: Iterable[object], name: str) -> list[str]:
    if isinstance(values, Mapping):
        raise TypeError(f"{name} must be a list of ids, not a dict")
    if isinstance(values, str | int | UUID):
        raise TypeError(f"{name} must be a list of ids; write [{values!r}] for one")
    return [identifier(value, f"each of {name}") for value in values]


def names(given: Iterable[str] | None, name: str) -> set[str]:
    """A list of names, or one text with commas between them."""
    parts: Any = given.split(",") if isinstance(given, str) else given or ()
    parts = list(parts) if isinstance(parts, Iterable) else [parts]
    if not all(isinstance(part, str) for part in parts):
        raise TypeError(f"{name} must be a list of names")
    return {part.strip() for part in parts} - {""}


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def number(value: object, name: str) -> float:
    try:
        parsed = float(str(value))
    except ValueError:
        parsed = math.nan
    if not math.isfinite(parsed):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return parsed


def count(value: object, name: str, least: int = 0) -> int:
    parsed = number(value, name)
    if parsed < least or not parsed.is_integer():
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return min(int(parsed), _HUGE)


def optional_count(value: object, name: str, least: int = 0) -> int | None:
    return None if is_blank(value) else count(value, name, least)


def seconds(value: object, name: str, *, allow_zero: bool = False) -> float | None:
    if is_blank(value):
        return None
    parsed = value.total_seconds() if isinstance(value, timedelta) else number(value, name)
    if parsed < 0 or (parsed == 0 and not allow_zero):
        raise ValueError(f"{name} must be a positive number of seconds or None, not {value!r}")
    return parsed


def flag(value: object, name: str) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError(f"{name} must be true or false, not {value!r}")


def entries(value: object, name: str) -> list[tuple[Any, Any]]:
    """The items of a dict, a list of dicts, or either as JSON. Errors do not echo the text."""
    try:
        parsed = json.loads(value.strip() or "{}") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidJSONError(f"{name} is not valid JSON: {error}") from None
    parts: Any = parsed if isinstance(parsed, list | tuple) else [parsed or {}]
    if not all(isinstance(part, Mapping) for part in parts):
        raise TypeError(f"{name} must be a dict, a list of dicts, or either as JSON")
    return [item for part in parts for item in part.items()]


def mapping(given: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(given).__name__}")
    if not all(isinstance(key, str) for key in given):
        raise TypeError(f"the keys of {name} must be strings")
    return given


def metadata_filter(given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    wanted = mapping(given or {}, "filter")
    _refuse_operators(wanted)
    return wanted


def _refuse_operators(wanted: Mapping[Any, Any]) -> None:
    for name, value in wanted.items():
        if str(name).startswith("$"):
            raise ValueError(f"filter has no operator {name}: each value must be equal")
        if isinstance(value, Mapping):
            _refuse_operators(value)


def check_key(text: str, name: str) -> None:
    """Refuse what cannot be part of a database key, without echoing it."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{name} has a lone surrogate, which is not valid Unicode") from None
    if size > LONGEST_KEY:
        raise ValueError(f"{name} has {size:,} bytes, the limit is {LONGEST_KEY}")
