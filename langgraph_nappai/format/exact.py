"""Taking a value apart so that it comes back exactly as it was, or refusing it by its path.

The result is a *tree* of what MessagePack keeps as it is. Each list in it begins with a tag.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import UserList, deque
from collections.abc import Iterable, Mapping
from typing import Any

from langgraph_nappai.core.paths import subscript
from langgraph_nappai.format import builtin, classes

_UNCHANGED = {type(None), bool, float, bytes}


class RefusedError(TypeError):
    """Gathers the path on its way out, so that a value that is fine pays nothing for it."""

    def __init__(self, value: object, reason: str) -> None:
        super().__init__()
        self.root, self.path = "a value", ""
        self._reason = f", of type {type(value).__name__}, {reason}"

    def __str__(self) -> str:
        return self.root + self.path + self._reason

    def __repr__(self) -> str:
        return f"TypeError({str(self)!r})"


class Objects(ABC):
    """Takes apart and builds the values that have no form in `builtin`."""

    @abstractmethod
    def take_apart(self, value: Any) -> list[Any]:
        """A tree whose tag is not one of `builtin`'s."""

    @abstractmethod
    def put_together(self, tag: str, parts: list[Any]) -> Any: ...


def take_apart(value: Any, objects: Objects) -> Any:
    kind = type(value)
    if (
        (kind is str and (value.isascii() or value.isprintable()))
        or kind in _UNCHANGED
        or (kind is int and -(2**63) <= value < 2**63)
    ):
        return value
    found = builtin.form_of(kind)
    if found is None:
        return objects.take_apart(value)
    tag, form = found
    try:
        parts = form.parts(value)
    except ValueError as reason:
        raise RefusedError(value, str(reason)) from None
    tree = [tag]
    try:
        for part in parts:
            tree.append(take_apart(part, objects))
    except RefusedError as refusal:
        refusal.path = _step(value, len(tree) - 1) + refusal.path
        raise
    # As a map, it has the bytes that it has in plain data, and so can share them.
    is_map = kind is dict and all(type(key) is str for key in tree[1::2])
    return builtin.paired(tree[1:]) if is_map else tree


def fields_apart(fields: Mapping[str, Any], objects: Objects, of: object = None) -> dict[str, Any]:
    trees = {}
    for name, field in fields.items():
        try:
            trees[name] = take_apart(field, objects)
        except RefusedError as refusal:
            if not classes.is_derived(of, name):
                refusal.path = f".{name}{refusal.path}"
                raise
    return trees


def put_together(tree: Any, objects: Objects) -> Any:
    if type(tree) is dict:
        return dict(zip(tree, _each(tree.values(), objects), strict=True))
    if type(tree) is not list:
        return tree
    tag, parts = tree[0], _each(tree[1:], objects)
    form = builtin.BY_TAG.get(tag)
    return form.build(parts) if form else objects.put_together(tag, parts)


def _each(trees: Iterable[Any], objects: Objects) -> list[Any]:
    return [put_together(one, objects) if type(one) in (list, dict) else one for one in trees]


def _step(container: Any, index: int) -> str:
    if isinstance(container, dict):
        return subscript(list(container)[index // 2])
    return subscript(index) if isinstance(container, list | tuple | deque | UserList) else ""
