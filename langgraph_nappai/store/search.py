"""One page of a search. Items are ordered without their values, which are read only as needed."""

from __future__ import annotations

import heapq
import json
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.store.base import SearchOp

from langgraph_nappai.backends.cassandra.connection.database import Database
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.store import filters, reading
from langgraph_nappai.store.cache import Cache
from langgraph_nappai.store.listing import Listing, recency
from langgraph_nappai.store.records import VALUE, VECTORS, Entry

if TYPE_CHECKING:
    from langgraph_nappai.store.ranking import Ranking

_MOST_BYTES = 16 * 1024 * 1024  # of values that are read to be filtered, at a time


class Hit(NamedTuple):
    entry: Entry
    score: float | None
    value: bytes


class Search:
    def __init__(
        self,
        database: Database,
        serde: SerializerProtocol,
        cache: Cache,
        values: Cache,
        op: SearchOp,
        ranking: Ranking | None,
    ) -> None:
        self._database = database
        self._serde = serde
        self._cache = cache
        self._values = values
        self._op = op
        self._ranking = ranking
        self._filter_key = repr(op.filter)

    def page(self, listings: list[Listing]) -> Steps[list[Hit]]:
        if self._ranking:
            candidates = yield from self._ranking.order(listings)
        else:
            entries = heapq.merge(*(listing.entries for listing in listings), key=recency)
            candidates = ((entry, None) for entry in entries)
        hits: list[Hit] = []
        op, to_skip, ahead = self._op, self._op.offset, 0
        while len(hits) < op.limit:
            wanted = to_skip + op.limit - len(hits) + ahead
            some: list[tuple[Entry, float | None]] = []
            size = 0
            for entry, score in candidates:
                passes = self._known_to_pass(entry)
                if passes and to_skip and not some:
                    to_skip, wanted = to_skip - 1, wanted - 1
                elif passes is not False:
                    some.append((entry, score))
                    size += entry.size
                    if len(some) >= wanted or size >= _MOST_BYTES:
                        break
            if not some:
                break
            passing = [hit for hit in (yield from self._with_values(some)) if self._passes(hit)]
            hits += islice(passing, to_skip, None)
            to_skip = max(0, to_skip - len(passing))
            ahead = min(4 * (len(some) - len(passing)), 1000)  # a rare match takes few round trips
        hits = hits[: op.limit]
        if self._ranking:  # an item that changed meanwhile has a new score
            hits.sort(key=lambda hit: 2 if hit.score is None else -hit.score)
        return hits

    def _known_to_pass(self, entry: Entry) -> bool | None:
        return self._cache.get((self._filter_key, entry.version)) if self._op.filter else True

    def _passes(self, hit: Hit) -> bool:
        passes = self._known_to_pass(hit.entry)
        if passes is None:
            passes = filters.matches(json.loads(hit.value), self._op.filter or {})
            self._cache.put((self._filter_key, hit.entry.version), passes)
        return passes

    def _with_values(self, some: list[tuple[Entry, float | None]]) -> Steps[Iterator[Hit]]:
        """A deleted item is left out, and a changed one is scored again by its own vectors."""
        hits = {
            reading.place_of(entry): Hit(entry, score, self._values.get(entry.version) or b"")
            for entry, score in some
        }
        lacking = [place for place, hit in hits.items() if not hit.value]
        found = yield from reading.read(self._database, lacking, VALUE)
        changed = []
        for place, record in found.items():
            entry, value = record.entry, record.open(VALUE, self._serde)
            self._values.put(entry.version, value, entry.size)
            if entry.version == hits[place].entry.version:
                hits[place] = hits[place]._replace(value=value)
            elif self._ranking:
                changed.append(place)
            else:
                hits[place] = Hit(entry, None, value)
        if self._ranking and changed:
            found = yield from reading.read(self._database, changed, VALUE, VECTORS)
            for place, record in found.items():
                hits[place] = Hit(
                    record.entry, self._ranking.score(record), record.open(VALUE, self._serde)
                )
        return (hit for hit in hits.values() if hit.value)
