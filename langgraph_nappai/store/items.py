"""Items with all that is stored of them, vectors and times too, as a backup needs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from langgraph_nappai.store.records import Namespace

AT_ONCE = 100
Name = tuple[Namespace, str]  # with the item's key


class StoredItem(NamedTuple):
    """Times are in microseconds, and a vector is 32-bit floats."""

    namespace: Namespace
    key: str
    value: bytes  # JSON
    created: int
    updated: int
    ttl: int = 0
    expires: int = 0
    vectors: Sequence[bytes] = ()
    is_langgraphs: bool = False  # its own store wrote it, and cannot read it encrypted


class Items(Protocol):
    """A prefix means that namespace and all below it. Nothing here renews a `ttl`."""

    def exist(self) -> bool:
        """Whether the store's tables do."""

    def times(self, prefix: Namespace) -> dict[Name, int]:
        """When each item was last updated. This needs no key."""

    def read(self, prefix: Namespace) -> Iterator[StoredItem]: ...

    def write(self, items: Sequence[StoredItem]) -> None: ...

    def erase(self, prefix: Namespace) -> None: ...
