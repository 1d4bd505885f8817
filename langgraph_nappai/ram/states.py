"""Named states in RAM. The caller holds the lock."""

from __future__ import annotations

import copy
import time
from collections import OrderedDict
from typing import Any, NamedTuple, TypeVar

from langgraph_nappai.checkpoint.storage import Describe
from langgraph_nappai.errors import NamedStateError
from langgraph_nappai.paths import culprit

T = TypeVar("T")


def copied(value: T, name: str) -> T:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        where = culprit(value, name, copy.deepcopy)
        raise NamedStateError(f"{where}, cannot be copied ({type(error).__name__})") from error


class Held(NamedTuple):
    state: Any
    metadata: dict[str, Any]
    saves: int


class RamStates:
    def __init__(self, ttl: float | None) -> None:
        self._ttl = ttl
        self._scopes: dict[str | None, dict[str, Held]] = {}
        self._deadlines: OrderedDict[tuple[str | None, str], float] = OrderedDict()

    def save(self, owner: str | None, key: str, state: Any, describe: Describe) -> dict[str, Any]:
        saves = before.saves + 1 if (before := self.find(owner, key)) else 1
        metadata = describe(saves)
        held = Held(state, copied(metadata, "metadata"), saves)
        self._scopes.setdefault(owner, {})[key] = held
        if self._ttl is not None:
            self._deadlines[owner, key] = time.monotonic() + self._ttl
            self._deadlines.move_to_end((owner, key))
        return metadata

    def find(self, owner: str | None, key: str) -> Held | None:
        return self._scopes.get(owner, {}).get(key)

    def keys(self, owner: str | None) -> list[str]:
        return list(self._scopes.get(owner, ()))

    def clear(self, owner: str | None, key: str) -> None:
        self._deadlines.pop((owner, key), None)
        scope = self._scopes.get(owner, {})
        if scope.pop(key, None) and not scope:
            del self._scopes[owner]

    def drop_scope(self, owner: str) -> bool:
        keys = self.keys(owner)
        for key in keys:
            self.clear(owner, key)
        return bool(keys)

    def expire(self) -> None:
        now = time.monotonic()
        while self._deadlines and (oldest := next(iter(self._deadlines.items())))[1] <= now:
            self.clear(*oldest[0])
