"""The index of threads on Cassandra.

A list of waiting threads is a queue, and a queue fills with tombstones. So it is split into
buckets by time, with a directory from which a bucket that has emptied is removed. The whole gap
between the entries that stay is deleted, as one range tombstone hides all the older ones in it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

from langgraph_nappai.backends.cassandra.connection.database import (
    Call,
    Database,
    Rows,
    about_tombstones,
)
from langgraph_nappai.checkpoint.log.backend import IndexEntry
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import IndexUnreadableError, StorageError
from langgraph_nappai.core.steps import Steps, together

_BUCKET = 600 * 10**6
_SETTLED = 3600 * 10**6  # no write is in flight for this long, on any clock
# A server warns of a request that meets 1,000 tombstones, and keeps them for ten days.
_PAGE = 300  # entries, each of which may have the two ends of a deleted gap beside it
_SLICE = 700  # buckets, which is about five days
_PARTITIONS_PER_BATCH = 10  # a server warns of more
_LAST = "\U0010ffff" * 2

_KEY = "WHERE name = ? AND member = ? AND detail = ?"
_PUT = "UPDATE {index} USING TIMESTAMP ? AND TTL ? SET listed = true " + _KEY
_DROP = "DELETE FROM {index} USING TIMESTAMP ? " + _KEY
_DROP_GAP = "DELETE FROM {index} USING TIMESTAMP ? WHERE name = ? AND member > ? AND member < ?"
_READ = "SELECT member, detail, WRITETIME(listed) FROM {index} WHERE name = ?"
_READ_SLICE = _READ + " AND member >= ? AND member < ?"
STATEMENTS = (_PUT, _DROP, _DROP_GAP, _READ, _READ_SLICE)


def _key(entry: IndexEntry) -> tuple[str, str, str]:
    if entry.stamp:
        return f"{entry.name}:{entry.stamp // _BUCKET}", entry.thread_id, str(entry.stamp)
    return entry.name, entry.thread_id, entry.detail


class Index:
    def __init__(self, database: Database, expiring: bool) -> None:
        self._database = database
        self._expiring = expiring

    def write(
        self, at: int, life: int, add: Sequence[IndexEntry], remove: Sequence[IndexEntry]
    ) -> Steps[None]:
        buckets = {(entry.name, str(entry.stamp // _BUCKET)) for entry in add if entry.stamp}
        calls: list[Call] = [(_PUT, (now(), life, *bucket, "")) for bucket in buckets]
        calls += [(_PUT, (at, life, *_key(entry))) for entry in add]
        calls += [(_DROP, (at, *_key(entry))) for entry in remove]
        yield from together(
            self._database.write(calls[start : start + _PARTITIONS_PER_BATCH])
            for start in range(0, len(calls), _PARTITIONS_PER_BATCH)
        )

    def read(self, name: str) -> Steps[dict[IndexEntry, int]]:
        if ":" in name:  # a run's entries, which are no queue
            rows = yield from self._database.query(_READ, name, page_size=_PAGE)
            return {IndexEntry(name, 0, member, detail): at for member, detail, at in rows}
        try:
            rows = yield from self._queue(name)
        except StorageError as error:
            if about_tombstones(error):
                raise IndexUnreadableError(str(error)) from error
            raise
        return {IndexEntry(name, int(stamp), member): at for member, stamp, at in rows}

    def _queue(self, name: str) -> Steps[Rows]:
        settled = now() - _SETTLED
        directory = yield from self._directory(name)
        buckets = yield from together(
            self._bucket(f"{name}:{number}", at < settled) for number, at in directory.items()
        )
        emptied = {
            number
            for (number, at), rows in zip(directory.items(), buckets, strict=True)
            if not rows and at < settled
        }
        if emptied:
            kept = [number for number in directory if number not in emptied]
            gaps = [
                (low, high)
                for low, high in pairwise(["", *kept, str(int(max(directory)) + 1)])
                if any(low < number < high for number in emptied)
            ]
            yield from self._drop_gaps(name, gaps, settled)
        return [row for rows in buckets for row in rows]

    def _directory(self, name: str) -> Steps[dict[str, int]]:
        """Entries that expire leave tombstones that no gap hides, so those are read in slices."""
        cuts = [str(now() // _BUCKET - age * _SLICE) for age in (2, 1)] if self._expiring else []
        slices = yield from together(
            self._database.query(_READ_SLICE, name, *bounds, page_size=_PAGE)
            for bounds in pairwise(["", *cuts, _LAST])
        )
        return {number: at for rows in slices for number, _, at in rows}

    def _bucket(self, name: str, is_settled: bool) -> Steps[Rows]:
        """One thread that still waits keeps a bucket, and the tombstones of all the others."""
        warnings: list[str] = []
        rows = yield from self._database.query(_READ, name, page_size=_PAGE, warnings=warnings)
        if rows and is_settled and any(map(about_tombstones, warnings)):
            members = dict.fromkeys(member for member, _, _ in rows)
            yield from self._drop_gaps(name, pairwise(["", *members, _LAST]), now() - _SETTLED)
        return rows

    def _drop_gaps(self, name: str, gaps: Iterable[tuple[str, str]], at: int) -> Steps[None]:
        with suppress(StorageError):  # the listing is right without it, and a role may only read
            yield from together(
                self._database.write([(_DROP_GAP, (at, name, *gap))]) for gap in gaps
            )
