"""Reading the whole table of threads, among the tombstones of those that have expired.

Neither a limit nor a page size bounds the tombstones that a request meets, as they count only
live rows. A range of tokens does, so the table is read in as many ranges as prove necessary.
"""

from __future__ import annotations

from itertools import pairwise

from langgraph_nappai.backends.cassandra.connection.database import Database, about_tombstones
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, together

ALL_THREADS = "SELECT owner, summary FROM {threads}"
_RANGE = ALL_THREADS + " WHERE token(owner) > ? AND token(owner) <= ?"
_ANY = ALL_THREADS + " LIMIT 1"
STATEMENTS = (ALL_THREADS, _RANGE, _ANY)
_FEWEST_RANGES = 128  # keeps 100,000 tombstones below the 1,000 a request at which a server warns
_MOST_RANGES = 2**15
_PAGE = 500


class ThreadList:
    def __init__(self, database: Database, expiring: bool) -> None:
        self._database = database
        # A server counts an expired row as a tombstone, but not a deleted partition.
        self._ranges = _FEWEST_RANGES if expiring else 1

    def has_any(self) -> Steps[bool]:
        try:
            rows = yield from self._database.query(_ANY)
        except StorageError as error:
            if not about_tombstones(error):
                raise
            rows = yield from self.rows()
        return bool(rows)

    def rows(self) -> Steps[list[tuple[str, int]]]:
        """Each thread's owner and summary."""
        while True:
            ranges = self._ranges
            finer = min(max(4 * ranges, _FEWEST_RANGES), _MOST_RANGES)
            warnings: list[str] = []
            try:
                parts = yield from together(
                    self._database.query(*request, page_size=_PAGE, warnings=warnings)
                    for request in _requests(ranges)
                )
            except StorageError as error:
                if not about_tombstones(error) or finer == ranges:
                    raise
                self._ranges = finer
                continue
            if any(map(about_tombstones, warnings)):
                self._ranges = finer
            return [row for part in parts for row in part]


def _requests(ranges: int) -> list[tuple[str] | tuple[str, int, int]]:
    """No key has the lowest token of the default partitioner, so the first range leaves it out."""
    if ranges == 1:
        return [(ALL_THREADS,)]
    bounds = [*range(-(2**63), 2**63, 2**64 // ranges), 2**63 - 1]
    return [(_RANGE, low, high) for low, high in pairwise(bounds)]
