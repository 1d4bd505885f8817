"""A checkpointer's rows in RAM."""

from __future__ import annotations

import heapq
import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.log.backend import (
    LAST,
    SHARED,
    Backend,
    Change,
    Delete,
    Erase,
    Indexed,
    IndexEntry,
    Listed,
    Put,
    Row,
)
from langgraph_nappai.checkpoint.metadata import SECRET_NAMES
from langgraph_nappai.checkpointer import INDEXED_METADATA, Checkpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.core.steps import DONE, Steps, ready
from langgraph_nappai.mirror.mirror import HistoryFactory

_id = itemgetter(0)


class RamBackend(Backend):
    """Each section is a list in the reverse of reading order, so new rows go near its end.

    There, a row's `life` is its deadline on the monotonic clock.
    """

    is_shared, header_validity = False, 0

    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._owners: dict[str, dict[str, list[Row]]] = {}
        self._deadlines: list[tuple[float, str, str, str, str]] = []
        self._summaries: dict[str, Listed] = {}
        self._listing: list[Listed] = []
        self._index: dict[str, list[IndexEntry]] = {}  # each in order

    def read(
        self, owner: str, section: str, top: str, bottom: str, limit: int, cursor: Any = None
    ) -> Steps[tuple[list[Row], Any]]:
        with self._guard:
            self._expire()
            rows = self._owners.get(owner, {}).get(section, [])
            low = bisect_left(rows, bottom, key=_id)
            high = _place(rows, *cursor) if cursor else bisect_right(rows, top, key=_id)
            found = rows[max(low, high - limit) : high][::-1]
        moment = time.monotonic()
        page = [row._replace(life=row.life - moment) if row.life else row for row in found]
        return ready((page, page[-1][:2] if high - limit > low else None))

    def read_keys(self, owner: str, section: str, bottom: str, limit: int) -> Steps[list[Row]]:
        rows, _ = yield from self.read(owner, section, LAST, bottom, limit)
        return rows

    def read_sections(
        self, owner: str, sections: Sequence[str], top: str, bottom: str, thorough: bool = False
    ) -> Steps[list[tuple[str, Row]]]:
        found = []
        for section in sections:
            rows, _ = yield from self.read(owner, section, top, bottom, 2**62)
            found += [(section, row) for row in rows]
        return found

    def write(self, owner: str, changes: Sequence[Change]) -> Steps[None]:
        with self._guard:
            for change in changes:
                if isinstance(change, Put):
                    self._put(owner, change)
                elif isinstance(change, Delete):
                    self._delete(owner, change)
                elif isinstance(change, Indexed):
                    self._change_index(change)
                elif isinstance(change, Erase):
                    for section in [s for s in self._owners.get(owner, ()) if s < change.below]:
                        self._delete(owner, Delete(change.at, section))
                    self._list(Listed(0, owner[1:], False))
                else:
                    self._list(Listed(change.stamp, owner[1:], change.unfinished))
        return DONE

    def renew(self, owner: str, section: str, top: str, life: float) -> Steps[None]:
        return DONE  # in RAM, a thread is erased on time, so its rows have no life to renew

    def list_threads(self, before: Listed | None, limit: int) -> Steps[list[Listed]]:
        with self._guard:
            end = bisect_left(self._listing, before) if before else len(self._listing)
            return ready(self._listing[max(end - limit, 0) : end][::-1])

    def list_shared(self) -> Steps[list[Row]]:
        with self._guard:
            self._expire()
            owners = (sections for owner, sections in self._owners.items() if owner[0] == SHARED)
            return ready([sections[min(sections)][-1] for sections in owners])

    def read_index(self, name: str) -> Steps[dict[IndexEntry, int]]:
        with self._guard:
            return ready(dict.fromkeys(self._index.get(name, ()), 0))

    def page_index(
        self, names: Sequence[str], before: tuple[int, str] | None, limit: int
    ) -> Steps[list[IndexEntry]]:
        found = []
        with self._guard:
            for name in names:
                entries = self._index.get(name, [])
                end = bisect_left(entries, (name, *before)) if before else len(entries)
                found += entries[max(end - limit, 0) : end]
        return ready(sorted(found, key=itemgetter(1, 2), reverse=True)[:limit])

    def _change_index(self, change: Indexed) -> None:
        for entry in (*change.remove, *change.add):
            entries = self._index.get(entry.name, [])
            place = bisect_left(entries, entry)
            if entries[place : place + 1] == [entry]:
                del entries[place]
            if not entries:
                self._index.pop(entry.name, None)
        for entry in change.add:
            insort(self._index.setdefault(entry.name, []), entry)

    def _put(self, owner: str, put: Put) -> None:
        at, section, id, part, note, body, life = put
        sections = self._owners.get(owner) or self._owners.setdefault(owner, {})
        rows = sections.get(section) or sections.setdefault(section, [])
        place = _place(rows, id, part)
        is_there = place < len(rows) and rows[place][:2] == (id, part)
        if not is_there or rows[place].at <= at:
            deadline = life and time.monotonic() + life
            rows[place : place + is_there] = [Row(id, part, note, deadline, at, body)]
            if deadline and not is_there:
                heapq.heappush(self._deadlines, (deadline, owner, section, id, part))

    def _delete(self, owner: str, delete: Delete) -> None:
        at, section, id, part, and_below = delete
        rows = self._owners.get(owner, {}).get(section, [])
        low = 0 if id is None or and_below else bisect_left(rows, id, key=_id)
        high = len(rows) if id is None else bisect_right(rows, id, key=_id)
        rows[low:high] = [r for r in rows[low:high] if r.at > at or part not in (None, r.part)]
        if not rows and owner in self._owners:
            self._owners[owner].pop(section, None)
            if not self._owners[owner]:
                del self._owners[owner]

    def _list(self, listed: Listed) -> None:
        if old := self._summaries.pop(listed.thread_id, None):
            del self._listing[bisect_left(self._listing, old)]
        if listed.stamp:
            insort(self._listing, self._summaries.setdefault(listed.thread_id, listed))

    def _expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= (moment := time.monotonic()):
            _, owner, section, id, part = key = heapq.heappop(self._deadlines)
            rows = self._owners.get(owner, {}).get(section, [])
            for row in rows[(place := _place(rows, id, part)) : place + 1]:
                if row[:2] == (id, part) and row.life and row.life <= moment:
                    self._delete(owner, Delete(row.at, section, id, part))
                elif row[:2] == (id, part) and row.life:  # it was written again since
                    heapq.heappush(self._deadlines, (row.life, *key[1:]))


def _place(rows: list[Row], id: str, part: str) -> int:
    """Where a row is or would go, in order of id ascending and part descending."""
    place = bisect_right(rows, id, key=_id)
    while place and rows[place - 1].id == id and rows[place - 1].part <= part:
        place -= 1
    return place


class InMemoryCheckpointer(Checkpointer):
    """A thread-safe checkpointer in RAM, whose memory grows with what is new at each step.

    Args:
        serde: LangGraph's serializer by default; a custom or encrypted one works too.
        history: A chat memory, or any `session_id -> BaseChatMessageHistory`, that keeps each
            thread's transcript and restores its messages after a restart.
        messages_key: The key of the state that holds the messages.
        keep_last: How many checkpoints of the outermost graph each thread keeps.
        ttl: Seconds, or a `timedelta`, that a thread or named state lives after its last write.
        max_threads: Beyond this many threads, the least recently used finished one is dropped.
        secret_names: `configurable` entries whose name ends in one of these are not stored.
        indexed_metadata: The metadata keys by which `list_threads` finds threads without a scan.
    """

    def __init__(
        self,
        serde: SerializerProtocol | None = None,
        *,
        history: HistoryFactory | None = None,
        messages_key: str = "messages",
        keep_last: inputs.Count | None = None,
        ttl: inputs.Duration | None = None,
        max_threads: inputs.Count | None = None,
        secret_names: Iterable[str] = SECRET_NAMES,
        indexed_metadata: Iterable[str] = INDEXED_METADATA,
    ) -> None:
        super().__init__(
            RamBackend(),
            serde=serde,
            history=history,
            messages_key=messages_key,
            keep_last=keep_last,
            ttl=ttl,
            secret_names=secret_names,
            indexed_metadata=indexed_metadata,
            max_threads=max_threads,
        )
