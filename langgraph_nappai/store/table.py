"""The store's one table and its CQL. A namespace is a partition."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from langgraph_nappai.backends.cassandra.connection import database as db
from langgraph_nappai.backends.cassandra.connection.scans import in_ranges
from langgraph_nappai.backends.cassandra.connection.schema import Table
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.layout import in_batches
from langgraph_nappai.store.records import HEADER, Namespace, partition_of

MOST_ROWS = 24  # that one request names. Astra refuses an IN of more than 25 combinations.
FIRST_SLOT, LAST_SLOT = bytes(16), b"\xff" * 16
_PAGE = 2000

_WHERE = "WHERE namespace = ? AND section"
_READ = f"SELECT section, slot, body FROM {{store}} {_WHERE} IN ? AND slot IN ?"
_SCAN = f"SELECT slot, body FROM {{store}} {_WHERE} = ? AND slot > ? AND slot <= ? LIMIT ?"
_READ_HEADER = f"SELECT slot, body, writetime(body) FROM {{store}} {_WHERE} = '{HEADER}'"
_INSERT = (
    "INSERT INTO {store} (namespace, section, slot, body) VALUES (?, ?, ?, ?) "
    "USING TIMESTAMP ? AND TTL ?"
)
_DELETE_WHERE = f"DELETE FROM {{store}} USING TIMESTAMP ? {_WHERE}"
_DELETE = f"{_DELETE_WHERE} = ? AND slot = ?"
_DELETE_BETWEEN = f"{_DELETE_WHERE} = ? AND slot > ? AND slot < ?"
_DELETE_FROM = f"{_DELETE_WHERE} >= ?"
STATEMENTS = (_READ, _SCAN, _READ_HEADER, _INSERT, _DELETE, _DELETE_BETWEEN, _DELETE_FROM)


def tables(prefix: str) -> dict[str, Table]:
    columns = {"namespace": "blob", "section": "text", "slot": "blob", "body": "blob"}
    return {"store": Table(f"{prefix}_store", columns, ("ASC", "ASC"))}


class Cell(NamedTuple):
    body: bytes
    written: int


class Partition:
    """Reads one namespace's rows, and makes the calls that write them."""

    def __init__(self, database: db.Database, namespace: Namespace) -> None:
        self.database = database
        self.namespace = namespace
        self._key = partition_of(namespace)

    def header_rows(self) -> Steps[dict[bytes, Cell]]:
        rows = yield from self.database.query(_READ_HEADER, self._key)
        return {slot: Cell(body, written) for slot, body, written in rows}

    def read(
        self, sections: Sequence[str], slots: Sequence[bytes], all_replicas: bool = False
    ) -> Steps[dict[tuple[str, bytes], bytes]]:
        values = (self._key, sections, slots)
        rows = yield from self.database.query(_READ, *values, all_replicas=all_replicas)
        return {(section, slot): body for section, slot, body in rows}

    def first(self, section: str) -> Steps[db.Rows]:
        return self.database.query(_SCAN, self._key, section, FIRST_SLOT, LAST_SLOT, 1)

    def scan(self, section: str, visit: Callable[[db.Rows], None]) -> Steps[float]:
        """Pass each page of a section to `visit`. Return how many tombstones were met."""
        dead = 0.0

        def read(low: int, high: int, limit: int) -> Steps[db.Rows]:
            nonlocal dead
            warnings: list[str] = []
            values = (self._key, section, low.to_bytes(16), high.to_bytes(16), limit)
            before, dead = dead, math.inf  # if the server refuses the range
            rows = yield from self.database.query(
                _SCAN, *values, page_size=_PAGE + 1, warnings=warnings
            )
            counts = map(int, re.findall(r"(\d+) tombstone", " ".join(warnings)))
            dead = before + max(counts, default=0)
            return rows

        after = FIRST_SLOT
        while True:
            rows = yield from in_ranges(
                read, int.from_bytes(after), int.from_bytes(LAST_SLOT), _PAGE
            )
            visit(rows)
            if len(rows) < _PAGE:
                return dead
            after = rows[-1][0]

    def insert(self, section: str, slot: bytes, body: bytes, stamp: int, ttl: int = 0) -> db.Call:
        return _INSERT, (self._key, section, slot, body, stamp, ttl)

    def delete(self, section: str, slot: bytes, stamp: int) -> db.Call:
        return _DELETE, (stamp, self._key, section, slot)

    def delete_between(self, section: str, low: bytes, high: bytes, stamp: int) -> db.Call:
        return _DELETE_BETWEEN, (stamp, self._key, section, low, high)

    def delete_from(self, section: str, stamp: int) -> db.Call:
        """Delete this section and all that sort after it."""
        return _DELETE_FROM, (stamp, self._key, section)

    def write(self, groups: Sequence[list[db.Call]], each: Sequence[db.Call] = ()) -> Steps[None]:
        """Send groups of calls in few requests, with `each` in all. A group lands whole or not."""
        batches = in_batches(groups, lambda group: sum(map(db.size_of, group)))
        yield from together(
            (
                self.database.write([*(call for group in batch for call in group), *each])
                for batch in batches
            ),
            width=8,
        )
