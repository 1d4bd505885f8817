"""The index of threads on Cassandra.

Besides the entries of runs and those of `ordered_index`, it holds the lists of waiting threads
that are used until a database of format 1 has been reindexed. Such a list is a queue,
and a queue fills with tombstones. So it is split into
buckets by time, with a directory from which a bucket that has emptied is removed. The whole gap
between the entries that stay is deleted, as one range tombstone hides all the older ones in it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

from langgraph_nappai.backends.cassandra import ordered_index
from langgraph_nappai.backends.cassandra.connection.database import (
    Call,
    Database,
    Rows,
    about_tombstones,
)
from langgraph_nappai.backends.cassandra.ordered_index import DROP, DROP_GAP, LAST, PUT, SETTLED
from langgraph_nappai.checkpoint.log.backend import ORDERED, Indexed, IndexEntry
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import IndexUnreadableError, StorageError
from langgraph_nappai.core.steps import Steps, together

T = TypeVar("T")

_BUCKET = 600 * 10**6
# A server warns of a request that meets 1,000 tombstones, and keeps them for ten days.
_PAGE = 300  # entries, each of which may have the two ends of a deleted gap beside it
_SLICE = 700  # buckets, which is about five days
_PARTITIONS_PER_BATCH = 10  # a server warns of more

_READ = "SELECT member, detail, WRITETIME(listed) FROM {index} WHERE name = ?"
_READ_SLICE = _READ + " AND member >= ? AND member < ?"
STATEMENTS = (_READ, _READ_SLICE, *ordered_index.STATEMENTS)


def _key(entry: IndexEntry) -> tuple[str, str, str]:
    if entry.stamp:
        return f"{entry.name}:{entry.stamp // _BUCKET}", entry.thread_id, str(entry.stamp)
    return entry.name, entry.thread_id, entry.detail


def _calls(change: Indexed) -> list[Call]:
    at, life = change.at, math.ceil(change.life)
    add, remove = ([e for e in some if e.name[0] != ORDERED] for some in change[2:])
    buckets = {(entry.name, str(entry.stamp // _BUCKET)) for entry in add if entry.stamp}
    calls: list[Call] = [(PUT, (now(), life, *bucket, "")) for bucket in buckets]
    calls += [(PUT, (at, life, *_key(entry))) for entry in add]
    calls += [(DROP, (at, *_key(entry))) for entry in remove]
    add, remove = ([e for e in some if e.name[0] == ORDERED] for some in change[2:])
    return [*calls, *ordered_index.calls(at, life, add, remove)]


def _unless_tombstones(reading: Steps[T]) -> Steps[T]:
    try:
        return (yield from reading)
    except StorageError as error:
        if about_tombstones(error):
            raise IndexUnreadableError(str(error)) from error
        raise


class Index:
    def __init__(self, database: Database, expiring: bool) -> None:
        self._database = database
        self._expiring = expiring

    def write(self, changes: Sequence[Indexed]) -> Steps[None]:
        calls = [call for change in changes for call in _calls(change)]
        groups: dict[str, list[Call]] = {}
        for call in calls:
            groups.setdefault(call[1][-3], []).append(call)
        partitions = list(groups.values())
        yield from together(
            self._database.write(
                [c for one in partitions[n : n + _PARTITIONS_PER_BATCH] for c in one]
            )
            for n in range(0, len(partitions), _PARTITIONS_PER_BATCH)
        )

    def read(self, name: str) -> Steps[dict[IndexEntry, int]]:
        if ":" in name:  # a run's entries, which are no queue
            rows = yield from self._database.query(_READ, name, page_size=_PAGE)
            return {IndexEntry(name, 0, member, detail): at for member, detail, at in rows}
        rows = yield from _unless_tombstones(self._queue(name))
        return {IndexEntry(name, int(stamp), member): at for member, stamp, at in rows}

    def page(
        self, names: Sequence[str], before: tuple[int, str] | None, limit: int
    ) -> Steps[list[IndexEntry]]:
        return _unless_tombstones(ordered_index.page(self._database, names, before, limit))

    def _queue(self, name: str) -> Steps[Rows]:
        settled = now() - SETTLED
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
            for bounds in pairwise(["", *cuts, LAST])
        )
        return {number: at for rows in slices for number, _, at in rows}

    def _bucket(self, name: str, is_settled: bool) -> Steps[Rows]:
        """One thread that still waits keeps a bucket, and the tombstones of all the others."""
        warnings: list[str] = []
        rows = yield from self._database.query(_READ, name, page_size=_PAGE, warnings=warnings)
        if rows and is_settled and any(map(about_tombstones, warnings)):
            members = dict.fromkeys(member for member, _, _ in rows)
            yield from self._drop_gaps(name, pairwise(["", *members, LAST]), now() - SETTLED)
        return rows

    def _drop_gaps(self, name: str, gaps: Iterable[tuple[str, str]], at: int) -> Steps[None]:
        with suppress(StorageError):  # the listing is right without it, and a role may only read
            yield from together(
                self._database.write([(DROP_GAP, (at, name, *gap))]) for gap in gaps
            )
