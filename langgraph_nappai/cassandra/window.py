"""The entries of one thread that this worker has seen, and how far they can be trusted."""

from __future__ import annotations

import threading
from bisect import insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from langgraph_nappai.cassandra import layout
from langgraph_nappai.cassandra.layout import CHILD, FACTS, HIDDEN, RECORD
from langgraph_nappai.cassandra.piece_cache import PieceCache
from langgraph_nappai.checkpoint.records import ROOT, Entry, Record, Shelf, Writes

_OVERHEAD = 700

Key = tuple[str, str, str]  # namespace, checkpoint id, part
Rows = Iterable[tuple[Any, ...]]


class View:
    """Entries made from rows. Taking in a row twice changes nothing."""

    def __init__(self, pieces: PieceCache) -> None:
        self._pieces = pieces
        self._shelves: dict[str, Shelf] = {}
        self._seen: dict[tuple[str, str], dict[str, tuple[int, int]]] = {}
        self.weight = 0
        self.stamp = 0
        self.floor: str | None = None  # every root row from this id up is here

    def shelf(self, ns: str) -> Shelf:
        return self._shelves.get(ns) or self._shelves.setdefault(ns, Shelf())

    def has(self, ns: str, id: str, part: str) -> bool:
        return part in self._seen.get((ns, id), ())

    def take(self, ns: str, rows: Rows) -> list[Entry]:
        ids = {}
        for id, part, *_, body in rows:
            if id != FACTS:
                ids[id] = self.add((ns, id, part), body)
        return list(ids.values())

    def add(self, key: Key, body: bytes, item: Any = None) -> Entry:
        """`item` is the body's record or writes, if the caller has that at hand."""
        ns, id, part = key
        entry, parts = self.shelf(ns).entry(id), self._seen.setdefault((ns, id), {})
        mark = (_OVERHEAD + len(body), hash(body))
        if parts.get(part) == mark:
            return entry
        self.weight += mark[0] - parts.get(part, (0,))[0]
        parts[part] = mark
        if part == RECORD:
            record: Record = item or layout.unpack_record(id, body, self._pieces)
            entry.record, self.stamp = record, max(self.stamp, record.stamp)
        elif part == HIDDEN:
            entry.hidden = True
        elif part.startswith(CHILD):
            entry.children += (part[1:],)
        else:
            writes: Writes = item or layout.unpack_writes(body, self._pieces)
            arrived = list(entry.writes)
            insort(arrived, writes, key=lambda one: one[:3])
            entry.writes, self.stamp = tuple(arrived), max(self.stamp, writes.stamp)
        return entry

    def remove(self, ns: str, ids: list[str]) -> None:
        self.shelf(ns).remove(ids)
        for id in ids:
            self.weight -= sum(weight for weight, _ in self._seen.pop((ns, id), {}).values())
        if not self.shelf(ns).entries:
            del self._shelves[ns]

    def covering(self, top: str | None, bottom: str, limit: int | None) -> list[Entry] | None:
        """A range of root entries, if all of it is here."""
        if self.floor is None:
            return None
        entries = list(islice(self.shelf(ROOT).descending(top, max(bottom, self.floor)), limit))
        return entries if bottom >= self.floor or len(entries) == limit else None


class Window:
    """A `View` that reads and writes in flight can share without undoing each other."""

    def __init__(self, pieces: PieceCache) -> None:
        self.guard = threading.RLock()
        self.view = View(pieces)
        self.sending: set[Key] = set()
        self.stale = True  # something was removed, and the view does not show it yet
        self.version = 0  # rows read under an older version may be gone
        self._pieces = pieces
        self._journals: list[list[Callable[[View], object]]] = []
        self._tickets = self._newest_load = self._distrusted_at = 0

    def apply(self, change: Callable[[View], object], removes: bool = False) -> None:
        with self.guard:
            change(self.view)
            self.version += removes
            for journal in self._journals:
                journal.append(change)

    def merge(self, ns: str, rows: Rows, version: int) -> tuple[list[Entry], bool]:
        """The entries of rows that were read, and whether they could be kept."""
        with self.guard:
            keep = version == self.version and not self.stale
            return (self.view if keep else View(self._pieces)).take(ns, rows), keep

    def distrust(self) -> None:
        with self.guard:
            self.stale, self._distrusted_at = True, self._tickets
            self.version += 1

    @contextmanager
    def reloading(self) -> Iterator[Callable[[Rows, str, bool], None]]:
        """Yields what replaces the view with rows that are read inside the block."""
        journal: list[Callable[[View], object]] = []

        def replace(rows: Rows, floor: str, up_to_date: bool) -> None:
            with self.guard:
                if ticket > self._newest_load:
                    view = View(self._pieces)
                    view.take(ROOT, rows)
                    view.floor = floor
                    for change in journal:
                        change(view)
                    self.view, self._newest_load = view, ticket
                    self.stale = ticket <= self._distrusted_at or not up_to_date
                    self.version += 1

        with self.guard:
            ticket = self._tickets = self._tickets + 1
            self._journals.append(journal)
        try:
            yield replace
        finally:
            with self.guard:
                self._journals = [other for other in self._journals if other is not journal]
