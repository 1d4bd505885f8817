"""Exact cosine scores, from one cached matrix for each namespace.

The server's own vector index is approximate, reads from one replica and cannot page.
"""

from __future__ import annotations

import asyncio
import heapq
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from langgraph.checkpoint.serde.base import SerializerProtocol
from numpy.typing import NDArray

from langgraph_nappai.backends.cassandra.connection.database import Database
from langgraph_nappai.core.steps import Steps, Wait, together
from langgraph_nappai.store import reading
from langgraph_nappai.store.cache import Cache
from langgraph_nappai.store.embedding import FLOAT, Vectors
from langgraph_nappai.store.listing import Listing, recency
from langgraph_nappai.store.records import VECTORS, Entry, Record

_SLOW = 4_000_000  # numbers to multiply, past which an event loop hands the work to a thread
_FIRST = 100  # scores that are sorted before the rest, which few searches reach


class _Matrix(NamedTuple):
    source: object  # the identity of its listing
    scored: list[Entry]
    unscored: list[Entry]
    starts: NDArray[np.intp]  # the first row of each scored entry
    rows: Vectors

    def scores(self, query: Vectors) -> Vectors:
        """An item scores by the best of its vectors."""
        scores = self.rows @ query
        return (
            np.maximum.reduceat(scores, self.starts) if len(scores) > len(self.starts) else scores
        )


class Ranking:
    """The order of items under one query."""

    def __init__(
        self, database: Database, serde: SerializerProtocol, cache: Cache, query: Vectors
    ) -> None:
        self._serde = serde
        self._database = database
        self._cache = cache
        self._query = query

    def order(self, listings: list[Listing]) -> Steps[Iterator[tuple[Entry, float | None]]]:
        """The best first, then the items that have no vector."""
        matrices: list[_Matrix] = yield from together(map(self._matrix, listings))

        def score_all() -> Vectors:
            return np.concatenate([np.empty(0, FLOAT), *(m.scores(self._query) for m in matrices)])

        if sum(matrix.rows.size for matrix in matrices) < _SLOW:
            scores = score_all()
        else:
            scores = yield Wait(score_all, lambda: asyncio.to_thread(score_all))

        def in_order() -> Iterator[tuple[Entry, float | None]]:
            ends = list(accumulate(len(matrix.scored) for matrix in matrices))
            for index in _best_first(scores):
                owner = bisect_right(ends, index)
                yield matrices[owner].scored[index - ends[owner]], float(scores[index])
            for entry in heapq.merge(*(matrix.unscored for matrix in matrices), key=recency):
                yield entry, None

        return in_order()

    def score(self, record: Record) -> float | None:
        return float((self._rows(record) @ self._query).max()) if record.entry.vectors else None

    def _matrix(self, listing: Listing) -> Steps[_Matrix]:
        cached: _Matrix | None = self._cache.get(("matrix", listing.namespace))
        if cached and cached.source is listing.identity:
            return cached
        return (yield from self._cache.load_once(listing.identity, self._load(listing, cached)))

    def _load(self, listing: Listing, old: _Matrix | None) -> Steps[_Matrix]:
        """Only the vectors that `old` lacks are read."""
        known: dict[bytes, Vectors] = {}
        if old:
            for entry, start in zip(old.scored, old.starts.tolist(), strict=True):
                known[entry.version] = old.rows[start : start + entry.vectors]
        entries = {reading.place_of(entry): entry for entry in listing.entries}
        lacking = [at for at, one in entries.items() if one.vectors and one.version not in known]
        found = yield from reading.read(self._database, lacking, VECTORS, width=16)
        for place in lacking:
            if record := found.get(place):  # it may be newer than the listing
                known[record.entry.version] = self._rows(record)
                if record.entry.version != entries[place].version:
                    entries[place] = record.entry
            else:
                del entries[place]
        scored = [entry for entry in entries.values() if entry.vectors]
        unscored = [entry for entry in entries.values() if not entry.vectors]
        if old and [one.version for one in old.scored] == [one.version for one in scored]:
            rows = old.rows
        else:
            nothing = np.empty((0, len(self._query)), FLOAT)
            rows = np.concatenate([nothing, *(known[entry.version] for entry in scored)])
        starts = np.array([*accumulate((one.vectors for one in scored), initial=0)][:-1], np.intp)
        matrix = _Matrix(listing.identity, scored, unscored, starts, rows)
        self._cache.put(("matrix", listing.namespace), matrix, rows.nbytes + listing.nbytes)
        return matrix

    def _rows(self, record: Record) -> Vectors:
        entry, dims = record.entry, len(self._query)
        if entry.vectors and entry.dims != dims:
            raise ValueError(
                f"in {entry.namespace}, item {entry.key!r} was stored with vectors of size "
                f"{entry.dims}, and index['dims'] is {dims}: put it again to embed it anew"
            )
        return np.frombuffer(record.open(VECTORS, self._serde), FLOAT).reshape(entry.vectors, dims)


def _best_first(scores: Vectors) -> Iterator[int]:
    least = np.partition(scores, -_FIRST)[-_FIRST] if len(scores) > _FIRST else -np.inf
    for among in (scores >= least, scores < least):
        indexes = np.flatnonzero(among)
        yield from indexes[np.argsort(-scores[indexes], kind="stable")].tolist()
