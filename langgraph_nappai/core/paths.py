"""Naming the part of a nested value that is at fault, as in `state["rows"][3]`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def subscript(key: object) -> str:
    return f"[{json.dumps(key, ensure_ascii=False) if type(key) is str else repr(key)}]"


def culprit(value: object, path: str, attempt: Callable[[Any], object], deepest: int = 50) -> str:
    """Describe the innermost part of `value` on which `attempt` raises."""
    for _ in range(deepest):
        for step, part in _parts(value):
            try:
                attempt(part)
            except Exception:
                value, path = part, path + step
                break
        else:
            break
    return f"{path}, of type {type(value).__name__}"


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((subscript(key), part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((subscript(index), part) for index, part in enumerate(value))
    else:
        yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
