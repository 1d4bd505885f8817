"""Finding threads by status and by run.

A list of waiting threads is a queue, and a queue fills with tombstones. So it is split into
buckets by time, with a directory from which a bucket that has emptied is struck off. The whole gap
between the entries that stay is deleted, as one range tombstone hides all the older ones in it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from langgraph_nappai.cassandra.database import Database, about_tombstones
from langgraph_nappai.cassandra.layout import statement
from langgraph_nappai.checkpoint.records import Entry, Record, Status
from langgraph_nappai.clock import now
from langgraph_nappai.errors import StorageError
from langgraph_nappai.steps import Steps, together

_BUCKET = 600 * 10**6
_SETTLED = 3600 * 10**6  # no write is in flight for this long, on any clock
# A server warns of a request that meets 1,000 tombstones, and keeps them for ten days.
_PAGE = 300  # entries, each of which may have the two ends of a deleted gap beside it
_SLICE = 700  # buckets, which is about five days
_LAST = "\U0010ffff" * 2

_KEY = "WHERE name = ? AND member = ? AND detail = ?"
_PUT = statement("UPDATE {index} USING TIMESTAMP ? AND TTL ? SET listed = true " + _KEY)
_DROP = statement("DELETE FROM {index} USING TIMESTAMP ? " + _KEY)
_DROP_GAP = statement(
    "DELETE FROM {index} USING TIMESTAMP ? WHERE name = ? AND member > ? AND member < ?"
)
_SELECT = "SELECT name, member, detail, WRITETIME(listed) FROM {index} WHERE name = ?"
_READ = statement(_SELECT)
_READ_SLICE = statement(_SELECT + " AND member >= ? AND member < ?")


class Listing(NamedTuple):
    name: str
    member: str
    detail: str

    @property
    def is_run(self) -> bool:
        return self.name.startswith("run:")


def status_listings(thread_id: str, entry: Entry) -> list[Listing]:
    return [
        Listing(f"{writes.trouble}:{writes.stamp // _BUCKET}", thread_id, str(writes.stamp))
        for writes in entry.writes
        if writes.trouble
    ]


def run_listings(thread_id: str, ns: str, records: Iterable[Record | None]) -> set[Listing]:
    return {Listing(f"run:{r.run_id}", thread_id, ns) for r in records if r and r.run_id}


class Index:
    def __init__(self, database: Database, life: int) -> None:
        self._database = database
        self._life = life

    def add(self, at: int, listings: Collection[Listing]) -> Steps[None]:
        buckets = {one.name.partition(":") for one in listings if not one.is_run}
        calls = [(_PUT, (at, self._life, *listing)) for listing in listings]
        calls += [(_PUT, (now(), self._life, status, number, "")) for status, _, number in buckets]
        yield from together(self._database.write([call]) for call in calls)

    def remove(self, at: int, listings: Iterable[Listing]) -> Steps[None]:
        yield from together(self._strike(listing, at) for listing in listings)

    def threads_of_run(self, run_id: str) -> Steps[set[str]]:
        listings = yield from self._read(_READ, f"run:{run_id}")
        return {listing.member for listing in listings}

    def threads_with(self, status: Status) -> Steps[list[str]]:
        """Newest first. Some may have moved on: the caller checks each."""
        found = sorted((yield from self._listed(status)), key=lambda one: -int(one.detail))
        return list(dict.fromkeys(listing.member for listing in found))

    def unlist(self, status: Status, thread_ids: Collection[str]) -> Steps[None]:
        """Remove what a worker that died between two writes has left behind."""
        yield from together(
            self._strike(listing, written)
            for listing, written in (yield from self._listed(status)).items()
            if listing.member in thread_ids and int(listing.detail) < now() - _SETTLED
        )

    def _listed(self, status: Status) -> Steps[dict[Listing, int]]:
        settled = now() - _SETTLED
        directory = yield from self._directory(status)
        buckets = yield from together(
            self._bucket(f"{status}:{one.member}", written < settled)
            for one, written in directory.items()
        )
        emptied = {
            one.member
            for (one, written), listings in zip(directory.items(), buckets, strict=True)
            if not listings and written < settled
        }
        if emptied:
            kept = [one.member for one in directory if one.member not in emptied]
            end = str(int(max(one.member for one in directory)) + 1)
            gaps = [
                (low, high)
                for low, high in pairwise(["", *kept, end])
                if any(low < member < high for member in emptied)
            ]
            yield from self._drop_gaps(status, gaps, settled)
        return {listing: written for listings in buckets for listing, written in listings.items()}

    def _directory(self, status: Status) -> Steps[dict[Listing, int]]:
        """Entries that expire leave tombstones that no gap hides, so those are read in slices."""
        cuts = [str(now() // _BUCKET - age * _SLICE) for age in (2, 1)] if self._life else []
        slices = yield from together(
            self._read(_READ_SLICE, status, *bounds) for bounds in pairwise(["", *cuts, _LAST])
        )
        return {listing: written for one in slices for listing, written in one.items()}

    def _bucket(self, name: str, is_settled: bool) -> Steps[dict[Listing, int]]:
        """One thread that still waits keeps a bucket, and the tombstones of all the others."""
        warnings: list[str] = []
        listings = yield from self._read(_READ, name, warnings=warnings)
        if listings and is_settled and any(map(about_tombstones, warnings)):
            members = dict.fromkeys(listing.member for listing in listings)
            yield from self._drop_gaps(name, pairwise(["", *members, _LAST]), now() - _SETTLED)
        return listings

    def _read(
        self, cql: str, *values: str, warnings: list[str] | None = None
    ) -> Steps[dict[Listing, int]]:
        rows = yield from self._database.query(cql, *values, page_size=_PAGE, warnings=warnings)
        return {Listing(*row[:3]): row[3] for row in rows}

    def _drop_gaps(self, name: str, gaps: Iterable[tuple[str, str]], at: int) -> Steps[None]:
        with suppress(StorageError):  # the listing is right without it, and a role may only read
            yield from together(
                self._database.write([(_DROP_GAP, (at, name, *gap))]) for gap in gaps
            )

    def _strike(self, listing: Listing, at: int) -> Steps[None]:
        return self._database.write([(_DROP, (at, *listing))])
