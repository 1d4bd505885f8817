"""Chat transcripts in RAM."""

from __future__ import annotations

import os
import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from itertools import islice
from typing import Any
from uuid import UUID

from langgraph_nappai.core import inputs
from langgraph_nappai.core.steps import DONE, Steps, ready
from langgraph_nappai.history.backend import ALL_MARKS, MARKS_OUTLIVE, Change, ChatBackend, Row
from langgraph_nappai.history.memory import ChatMemory


def _order(id: UUID) -> tuple[int, int]:
    return id.time, id.int


class _Table:
    """Rows by session, each expiring on its own as it does in Cassandra."""

    def __init__(self, ttl: float | None) -> None:
        self._ttl = ttl
        self.sessions: dict[str, tuple[list[UUID], dict[UUID, Row]]] = {}
        self._deadlines: OrderedDict[tuple[str, UUID], float] = OrderedDict()

    def newest(self, session: str, limit: int | None, before: UUID | None = None) -> list[Row]:
        self.expire()
        ids, rows = self.sessions.get(session, ([], {}))
        end = len(ids) if before is None else bisect_left(ids, _order(before), key=_order)
        return [rows[ids[index]] for index in islice(reversed(range(end)), limit)]

    def get(self, session: str, id: UUID) -> Row | None:
        return self.sessions[session][1].get(id) if session in self.sessions else None

    def put(self, session: str, row: Row) -> None:
        self.expire()
        ids, rows = self.sessions.setdefault(session, ([], {}))
        if row.id not in rows:
            insort(ids, row.id, key=_order)
        rows[row.id] = row
        if self._ttl is not None:
            self._deadlines[session, row.id] = time.monotonic() + self._ttl
            self._deadlines.move_to_end((session, row.id))

    def clear(self, session: str) -> None:
        for id in self.sessions.pop(session, ([], {}))[0]:
            self._deadlines.pop((session, id), None)

    def expire(self) -> None:
        while self._deadlines and next(iter(self._deadlines.values())) <= time.monotonic():
            (session, id), _ = self._deadlines.popitem(last=False)
            ids, rows = self.sessions[session]
            del ids[bisect_left(ids, _order(id), key=_order)], rows[id]
            if not ids:
                del self.sessions[session]


class RamChatBackend(ChatBackend):
    def __init__(self, ttl: float | None) -> None:
        self.name = f"ram:{os.urandom(8).hex()}"
        self.ttl = ttl or 0
        ChatBackend.in_this_process[self.name] = self
        self._guard = threading.Lock()
        self._rows, self._marks = _Table(ttl), _Table(ttl and ttl + MARKS_OUTLIVE)

    def identity(self, fresh: bool = False) -> Steps[str]:
        return ready(self.name)

    def role_and_table(self) -> tuple[str, str]:
        return "local", "ram"

    def rows(self, session: str, limit: int | None, before: UUID | None) -> Steps[list[Row]]:
        with self._guard:
            self._marks.expire()
            return ready(self._rows.newest(session, limit, before))

    def stamps(self, session: str, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]:
        found = yield from self.rows(session, limit, None)
        return {r.id: r.written for r in found if since is None or _order(r.id) >= _order(since)}

    def oldest(self, session: str, since: UUID | None) -> Steps[list[Row]]:
        with self._guard:
            self._rows.expire()
            ids, rows = self._rows.sessions.get(session, ([], {}))
            start = bisect_left(ids, _order(since), key=_order) if since else 0
            return ready([rows[id] for id in ids[start : start + 1]])

    def marks(self, session: str, between: tuple[UUID, UUID] = ALL_MARKS) -> Steps[list[Row]]:
        with self._guard:
            self._marks.expire()
            ids, marks = self._marks.sessions.get(session, ([], {}))
            start = bisect_left(ids, _order(between[0]), key=_order)
            end = bisect_right(ids, _order(between[1]), key=_order)
            return ready([marks[id] for id in reversed(ids[start:end])])

    def cleared_at(self, session: str) -> Steps[int]:
        return ready(0)

    def write(self, session: str, change: Change) -> Steps[None]:
        with self._guard:
            for row in change.added:
                self._rows.put(session, row)
            for row in change.edited:
                if self._rows.get(session, row.id):
                    self._rows.put(session, row)
            for mark in (*change.marks, *change.by_id):
                self._marks.put(session, mark)
        return DONE

    def clear(self, session: str, at: int) -> Steps[None]:
        with self._guard:
            self._rows.clear(session)
            self._marks.clear(session)
        return DONE

    def sessions(self, cursor: Any) -> Steps[tuple[list[str], Any]]:
        with self._guard:
            self._rows.expire()
            return ready((list(self._rows.sessions), None))


class InMemoryChatMemory(ChatMemory):
    """Chat transcripts in this process, by the same rules as `CassandraChatMemory`.

    Args:
        ttl: How long each message lives after it is written.
    """

    def __init__(self, *, ttl: inputs.Duration | None = None) -> None:
        super().__init__(RamChatBackend(inputs.seconds(ttl, "ttl")), skip_unreadable=False)
