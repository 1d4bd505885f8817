"""Reading and writing this store's items as they are stored."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.cassandra.connection.database import Database
from langgraph_nappai.core.steps import run
from langgraph_nappai.store import cleaning, reading, writing
from langgraph_nappai.store.items import AT_ONCE, Name, StoredItem
from langgraph_nappai.store.listing import Listings
from langgraph_nappai.store.records import VALUE, VECTORS, Entry, Namespace, Record


class CassandraItems:
    def __init__(self, database: Database, listings: Listings, serde: SerializerProtocol) -> None:
        self._database = database
        self._listings = listings
        self._serde = serde

    def exist(self) -> bool:
        return run(self._database.has_tables())

    def times(self, prefix: Namespace) -> dict[Name, int]:
        return {(one.namespace, one.key): one.updated for one in self._entries(prefix)}

    def read(self, prefix: Namespace) -> Iterator[StoredItem]:
        places = [reading.place_of(entry) for entry in self._entries(prefix)]
        for start in range(0, len(places), AT_ONCE):
            some = places[start : start + AT_ONCE]
            found = run(reading.read(self._database, some, VALUE, VECTORS))
            yield from map(self._opened, found.values())

    def write(self, items: Sequence[StoredItem]) -> None:
        changes = (
            writing.Change(
                one.namespace,
                one.key,
                one.value,
                one.ttl,
                texts=[""] * len(one.vectors),
                vectors=b"".join(map(_of_unit_length, one.vectors)),
                serde=self._serde,
                times=(one.created, one.updated),
            )
            for one in items
        )
        run(writing.apply(self._database, changes))

    def erase(self, prefix: Namespace) -> None:
        run(cleaning.erase(self._database, prefix))

    def _entries(self, prefix: Namespace) -> list[Entry]:
        return [entry for one in run(self._listings.under(prefix, None)) for entry in one.entries]

    def _opened(self, record: Record) -> StoredItem:
        entry, vectors = record.entry, record.open(VECTORS, self._serde)
        size = 4 * entry.dims
        return StoredItem(
            entry.namespace,
            entry.key,
            record.open(VALUE, self._serde),
            entry.created,
            entry.updated,
            entry.ttl,
            entry.expires,
            [vectors[size * number : size * (number + 1)] for number in range(entry.vectors)],
        )


def _of_unit_length(vector: bytes) -> bytes:
    """A search takes that for granted, and LangGraph's stores keep vectors as they came."""
    numbers = array("f", vector)
    length = math.hypot(*numbers)
    if length == 0 or math.isclose(length, 1, abs_tol=1e-5):
        return vector
    return array("f", (one / length for one in numbers)).tobytes()
