"""The few rows that say which life of a thread this is, and the timestamps for writing to it.

Writes take the time of day only from a read that found the thread undeleted, and count up from
there. A delete is stamped an hour ahead. So whatever a worker writes before it learns of a
delete is buried by that delete, and is never seen, not even for a moment.
"""

from __future__ import annotations

import math
import os
import threading
import time
from typing import Any, NamedTuple

from cassandra.query import UNSET_VALUE

from langgraph_nappai.cassandra import layout
from langgraph_nappai.cassandra.database import Call
from langgraph_nappai.cassandra.layout import CHILD, FACTS, ROWS
from langgraph_nappai.checkpoint.records import ROOT, Fence
from langgraph_nappai.clock import now
from langgraph_nappai.errors import check_format

BORN = "born"  # holds the format, and lives as long as the oldest row
ALIVE = "alive"  # with a ttl, the thread is there for as long as this row is
EPOCH = "epoch"  # left by a delete
CUT = "cut"  # changes with each prune
MIRRORED = "mirrored"
FENCE = "fence"  # left by the latest holder of the lock
COPYING = "copying"  # hides the thread until a copy into it is complete

_HOUR = 3600
_HEIRS_REMEMBERED = 16


def _last_written(rows: list[tuple[Any, ...]]) -> int:
    return max((row[4] or row[5] for row in rows), default=0)


def parse_fence(note: str | None) -> Fence | None:
    grant, stamp, head_id = note.split(" ", 2) if note else ("", "", "")
    return Fence(int(grant), head_id, int(stamp)) if note else None


class Asked(NamedTuple):
    """How things stood when a read was sent."""

    monotonic: float
    clock: int  # what the clock may move to if that read finds the thread undeleted
    born: bool


class Facts:
    def __init__(self, thread_id: str, ttl: int) -> None:
        self.owner = layout.owner_key(thread_id)
        self.life = layout.life_of(ttl)
        self.born = False
        self.format = layout.FORMAT
        self.expired = False  # its rows are still there, but must not be seen
        self.copying = False
        self.checked_at = -math.inf  # when the latest read that found it undeleted was sent
        self.renew_by = math.inf
        self.trusted_until = math.inf
        self.namespaces: tuple[str, ...] = ()
        self._name = f"thread {thread_id!r}"
        self.ttl = ttl
        self._guard = threading.RLock()
        self._clock = self._seen = 0
        self._born_until: float | None = None
        self._notes: dict[str, tuple[int, str]] = {}

    def note(self, part: str) -> str | None:
        return self._notes[part][1] if part in self._notes else None

    @property
    def deleted_up_to(self) -> str | None:
        return (self.note(EPOCH) or "").partition(" ")[2] or None

    @property
    def fence(self) -> Fence | None:
        return parse_fence(self.note(FENCE))

    def ask(self) -> Asked:
        return Asked(time.monotonic(), max(now(), self._seen), self.born)

    def saw(self, rows: list[tuple[Any, ...]]) -> None:
        self._seen = max(self._seen, _last_written(rows))

    def absorb(self, rows: list[tuple[Any, ...]], asked: Asked) -> bool:
        """Take in the top rows of the thread; False if they are of another life of it."""
        found = {row[1]: row[2:5] for row in rows if row[0] == FACTS}
        born = found.get(BORN)
        if born:
            check_format(int(born[0]), layout.FORMAT, self._name)
        expired = bool(born[1] and ALIVE not in found) if born else len(rows) > len(found)
        expired |= COPYING in found and not self.copying
        with self._guard:
            epoch = found.get(EPOCH, (None,))[0]
            if self._clock and (
                epoch not in (None, self.note(EPOCH)) or (asked.born and (expired or not born))
            ):
                return False
            self._clock = max(self._clock, asked.clock, _last_written(rows))
            self.expired = expired
            self.checked_at = max(self.checked_at, asked.monotonic)
            for part, (note, _, written) in found.items():
                if part == EPOCH or (part in (CUT, MIRRORED, FENCE) and not expired):
                    self.learn(part, note, written)
            self.trusted_until = asked.monotonic + _HOUR
            if born and not expired:
                self.born, self.format = True, int(born[0])
                self.namespaces = tuple(part[1:] for part in found if part.startswith(CHILD))
                self.renew_by = self._renewal_due(born[1] or 0, asked.monotonic)
                self._born_until = born[1] and asked.monotonic + born[1]
                if born[1]:
                    self.trusted_until = asked.monotonic + min(found[ALIVE][1] - 1, _HOUR)
        return True

    def learn(self, part: str, note: str, written: int) -> None:
        with self._guard:
            self._notes[part] = max((written, note), self._notes.get(part, (0, "")))

    def tick(self, after: int = 0) -> int:
        with self._guard:
            self._clock = max(self._clock, after) + 1
            return self._clock

    def row(self, at: int, key: tuple[str, str, str], body: bytes) -> Call:
        return ROWS.put, (at, self.life, UNSET_VALUE, body, self.owner, *key)

    def fact(self, at: int, part: str, note: str = "", life: int | None = None) -> Call:
        key = (self.owner, layout.section_of(ROOT), FACTS, part)
        return ROWS.put, (at, self.life if life is None else life, note, UNSET_VALUE, *key)

    def summary(self, at: int, stamp: int, scheduled: bool) -> Call:
        return layout.PUT_THREAD, (at, self.life, stamp * 2 + scheduled, self.owner)

    def heartbeat(self, at: int) -> list[Call]:
        """What goes with every write."""
        calls = [] if self.born else [self.fact(at, BORN, str(layout.FORMAT))]
        if self.format != layout.FORMAT:  # the row must still expire with the oldest of the others
            life = self._born_until and max(1, int(self._born_until - time.monotonic()))
            calls = [self.fact(at, BORN, str(layout.FORMAT), life or 0)]
        return [*calls, self.fact(at, ALIVE, life=self.ttl)] if self.ttl else calls

    def written(self, began: float) -> None:
        """A write with its heartbeat has landed."""
        with self._guard:
            self.format = layout.FORMAT
            if not self.born:
                self.born, self.renew_by = True, self._renewal_due(self.life, began)
            if 0 < self.ttl < _HOUR:
                self.trusted_until = began + self.ttl - 1

    def renewed(self, began: float) -> None:
        self.format, self.renew_by = layout.FORMAT, self._renewal_due(self.life, began)

    def set_ttl(self, ttl: int) -> None:
        if ttl != self.ttl:
            self.ttl, self.life, self.renew_by = ttl, layout.life_of(ttl), -math.inf

    def new_cut(self, heirs: list[str]) -> str:
        earlier = (self.note(CUT) or "").split(" ")[1:]
        return " ".join([os.urandom(6).hex(), *[*heirs, *earlier][:_HEIRS_REMEMBERED]])

    def burial(self, deleted_up_to: str | None) -> tuple[int, Call]:
        """A timestamp above any that a writer unaware of it can use, and the marker to leave."""
        at = max(now() + _HOUR * 10**6, self.tick() + 10**6)
        note = f"{os.urandom(6).hex()} {deleted_up_to or self.deleted_up_to or ''}"
        return at, self.fact(at + 1, EPOCH, note, layout.MARKER_LIFE + (at - now()) // 10**6)

    def _renewal_due(self, life_left: int, at: float) -> float:
        if bool(life_left) != bool(self.ttl) or life_left > self.life:
            return -math.inf  # stored under another ttl
        return at + life_left - self.ttl - 2 if self.ttl else math.inf
