"""The rows of one checkpoint id as an object, and the entries that a worker remembers."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from typing import final

from langgraph_nappai.checkpoint.log.backend import Summary
from langgraph_nappai.format.layout import CHILD, HIDDEN, RECORD
from langgraph_nappai.format.records import ROOT, Record, Writes
from langgraph_nappai.format.values import Value

_ROW_WEIGHT = 1500  # bytes that the objects of a row take, besides its body
_KEPT_PER_SUBGRAPH = 3


@final
class Entry:
    """All that belongs to one checkpoint id. Writes may arrive before their record."""

    __slots__ = ("children", "hidden", "id", "parts", "record", "void", "weight", "writes")

    def __init__(self, id: str) -> None:
        self.id = id
        self.record: Record | None = None
        self.writes: tuple[Writes, ...] = ()  # in order of arrival
        self.children: tuple[str, ...] = ()  # namespaces of the subgraph calls made from here
        self.hidden = False  # it was removed, though something may still need its rows
        self.void = False  # it is hidden because its writer had lost the thread's lock
        self.parts: set[str] = set()
        self.weight = 0

    @property
    def visible(self) -> Record | None:
        return None if self.hidden else self.record

    @property
    def last_stamp(self) -> int:
        return max((one.stamp for one in (self.record, *self.writes) if one), default=0)

    @property
    def is_finished(self) -> bool:
        last_attempts = {writes.task_id: writes.stopped for writes in self.writes}
        is_due = self.record is None or self.record.scheduled
        return not (is_due or self.children or any(last_attempts.values()))

    def summary(self, at: int, life: float) -> Summary:
        return Summary(at, self.last_stamp, not self.is_finished, life)

    def values(self) -> Iterator[Value]:
        yield from self.record.values() if self.record else ()
        yield from (writes.payload for writes in self.writes)

    def add(self, part: str, body: bytes, item: Record | Writes | None = None) -> None:
        """Take in a row; twice does no harm. `item` is its content, if the caller has that."""
        if part == RECORD:
            record = item if isinstance(item, Record) else Record.unpack(self.id, body)
            if self.record is None or self.record.stamp < record.stamp:
                self.record = record
        if part in self.parts:
            return
        self.parts.add(part)
        self.weight += _ROW_WEIGHT + len(body)
        if part == HIDDEN:
            self.hidden = True
        elif part.startswith(CHILD):
            self.children += (part[1:],)
        elif part != RECORD:
            writes = item if isinstance(item, Writes) else Writes.unpack(body)
            arrived = (*self.writes, writes)
            self.writes = tuple(sorted(arrived, key=_arrival)) if self.writes else arrived


def _arrival(writes: Writes) -> tuple[int, str]:
    return writes.stamp, writes.task_id


class EntryCache:
    """Rows never change, so these stay true until a thread's checkpoints are pruned.

    The caller holds the thread's guard.
    """

    __slots__ = ("_ids", "_namespaces", "checked", "floor", "weight")

    def __init__(self) -> None:
        self._namespaces: dict[str, dict[str, Entry]] = {ROOT: {}}
        self._ids: list[str] = []  # of the root's entries, in order
        self.floor: str | None = None  # every root row from this id up is here
        self.checked = ""  # no new row below this id can change which checkpoint is the latest
        self.weight = 0

    def get(self, ns: str, id: str) -> Entry | None:
        entries = self._namespaces.get(ns)
        return entries.get(id) if entries else None

    def add(self, ns: str, id: str, part: str, body: bytes, item: Record | Writes | None) -> Entry:
        entries = self._namespaces.get(ns)
        if entries is None:
            entries = self._namespaces[ns] = {}
        entry = entries.get(id)
        if entry is None:
            if ns == ROOT:
                insort(self._ids, id)
            elif len(entries) >= _KEPT_PER_SUBGRAPH:
                self._remove(ns, [min(entries)])
            entry = entries[id] = Entry(id)
        before = entry.weight
        entry.add(part, body, item)
        self.weight += entry.weight - before
        return entry

    def latest(self, ns: str = ROOT) -> Entry | None:
        entries = self._namespaces.get(ns, {})
        for id in reversed(self._ids if ns == ROOT else sorted(entries)):
            if entries[id].visible:
                return entries[id]
        return None

    def descending(self, top: str, bottom: str, limit: int | None = None) -> list[Entry]:
        """The root entries that are here, from `top` down to `bottom`."""
        low, high = bisect_left(self._ids, bottom), bisect_right(self._ids, top)
        low = low if limit is None else max(low, high - limit)
        return [self._namespaces[ROOT][id] for id in reversed(self._ids[low:high])]

    def trim(self, head_id: str, count: int | None) -> None:
        """Forget the subgraph calls that have ended, and all but `count` older root entries."""
        if len(self._namespaces) > 1:
            for ns, entries in list(self._namespaces.items()):
                if ":" in ns and max(entries, default="") < head_id:
                    self._remove(ns, list(entries))
                    del self._namespaces[ns]
        if (
            count
            and self.floor is not None
            and (old := bisect_left(self._ids, head_id) - count) > 4
        ):
            self._remove(ROOT, self._ids[:old])
            del self._ids[:old]
            self.floor = max(self.floor, self._ids[0])
            self.checked = max(self.checked, self._ids[0])

    def _remove(self, ns: str, ids: Iterable[str]) -> None:
        for id in ids:
            self.weight -= self._namespaces[ns].pop(id).weight
