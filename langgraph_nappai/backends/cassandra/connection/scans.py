"""Reading among the tombstones of rows that have expired.

A server refuses a request that meets 100,000 of them. Neither a limit nor a page size bounds
that, as they count only live rows. A range of keys does, so a scan is cut into as many as it needs.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from langgraph_nappai.backends.cassandra.connection.database import (
    ALL,
    Database,
    Rows,
    about_tombstones,
)
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, together

# No key has the lowest token of the default partitioner.
FIRST_TOKEN, _LAST_TOKEN = -(2**63), 2**63 - 1
_SPLIT = 16
_FEWEST_RANGES = 128  # keeps 100,000 tombstones below the 1,000 a request at which a server warns
_MOST_RANGES = 2**15
_PAGE = 500


def in_ranges(
    read: Callable[[int, int, int], Steps[Rows]],
    low: int,
    high: int,
    limit: int = ALL,
    *,
    descending: bool = False,
) -> Steps[Rows]:
    """`read(low, high, limit)` or, if the server refuses it, the same from narrower ranges."""
    try:
        return (yield from read(low, high, limit))
    except StorageError as error:
        if not about_tombstones(error) or high - low < 2:
            raise
    rows: Rows = []
    for start, end in sorted(_ranges(low, high, _SPLIT), reverse=descending):
        if len(rows) < limit:
            rows += yield from in_ranges(read, start, end, limit - len(rows), descending=descending)
    return rows


def by_token(select: str, key: str, per_partition: str = "") -> str:
    """The statement for a `TableScan`."""
    return f"{select} WHERE token({key}) > ? AND token({key}) <= ? {per_partition} LIMIT ?"


class TableScan:
    """Reads across all partitions. It learns from the server's warnings how finely to cut."""

    def __init__(self, database: Database, statement: str, expiring: bool = False) -> None:
        self._database = database
        self._statement = statement
        # A server counts an expired row as a tombstone, but not a deleted partition.
        self._ranges = _FEWEST_RANGES if expiring else 1
        self._has_met_many = False

    def rows(self) -> Steps[Rows]:
        ranges = self._ranges
        reads = (in_ranges(self._read, *one) for one in _ranges(FIRST_TOKEN, _LAST_TOKEN, ranges))
        self._has_met_many = False
        parts = yield from together(reads)
        if self._has_met_many:
            self._ranges = min(max(4 * ranges, _FEWEST_RANGES), _MOST_RANGES)
        return [row for part in parts for row in part]

    def page(self, after: int, limit: int) -> Steps[Rows]:
        return in_ranges(self._read, after, _LAST_TOKEN, limit)

    def _read(self, low: int, high: int, limit: int) -> Steps[Rows]:
        warnings: list[str] = []
        try:
            return (
                yield from self._database.query(
                    self._statement, low, high, limit, page_size=_PAGE + 1, warnings=warnings
                )
            )
        except StorageError as error:
            warnings.append(str(error))
            if about_tombstones(error) and high - low == 1:
                return []  # one partition, which begins with that many: all of it has expired
            raise
        finally:
            self._has_met_many |= any(map(about_tombstones, warnings))


def _ranges(low: int, high: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise(sorted({low + (high - low) * n // count for n in range(count + 1)})))
