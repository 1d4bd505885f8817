"""Finding threads by status and by run.

A list of waiting threads is a queue, and a queue fills with tombstones. So it is split into
buckets by time, with a directory from which a bucket that has emptied is struck off.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from langgraph_nappai.cassandra.database import Database
from langgraph_nappai.cassandra.layout import statement
from langgraph_nappai.checkpoint.records import Entry, Record, Status
from langgraph_nappai.clock import now
from langgraph_nappai.steps import Steps, together

_BUCKET = 600 * 10**6
_SETTLED = 3600 * 10**6  # no write is in flight for this long, on any clock

_KEY = "WHERE name = ? AND member = ? AND detail = ?"
_PUT = statement("UPDATE {index} USING TIMESTAMP ? AND TTL ? SET listed = true " + _KEY)
_DROP = statement("DELETE FROM {index} USING TIMESTAMP ? " + _KEY)
_READ = statement("SELECT name, member, detail, WRITETIME(listed) FROM {index} WHERE name = ?")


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
        return {listing.member for listing in (yield from self._read(f"run:{run_id}"))}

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
        directory = yield from self._read(status)
        buckets = yield from together(self._read(f"{status}:{one.member}") for one in directory)
        yield from together(
            self._strike(bucket, written)
            for (bucket, written), listings in zip(directory.items(), buckets, strict=True)
            if not listings and written < now() - _SETTLED
        )
        return {listing: written for listings in buckets for listing, written in listings.items()}

    def _read(self, name: str) -> Steps[dict[Listing, int]]:
        return {Listing(*row[:3]): row[3] for row in (yield from self._database.query(_READ, name))}

    def _strike(self, listing: Listing, at: int) -> Steps[None]:
        return self._database.write([(_DROP, (at, *listing))])
