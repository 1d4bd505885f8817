"""The few rows that say what has happened to a thread as a whole, and timestamps for writing.

Writes take the time of day only from a read that found the thread undeleted, and count up from
there. A delete is stamped an hour ahead. So whatever a worker writes before it learns of a
delete ranks below that delete, and is never seen, not even for a moment.
"""

from __future__ import annotations

import json
import math
import threading
from typing import NamedTuple

from langgraph_nappai.checkpoint.log.backend import Put, Row
from langgraph_nappai.checkpoint.log.listing import Listing
from langgraph_nappai.format.layout import (
    ALIVE,
    BORN,
    CHECKPOINTS,
    CHILD,
    CUT,
    EPOCH,
    FENCE,
    HEADER,
    LISTED,
    MIRRORED,
    UPDATE,
)
from langgraph_nappai.format.records import Record


class Fence(NamedTuple):
    """What the holder of a thread's lock found, so that an earlier holder cannot add to it."""

    grant: int  # greater for each holder than for the one before
    holder: str  # its id in the lock's queue
    head_id: str

    def voids(self, record: Record) -> bool:
        return record.grant is not None and record.grant < self.grant and record.id > self.head_id


class ThreadHeader:
    __slots__ = (
        *("_guard", "_notes", "_seen", "checked_at", "clock", "cut", "deleted_up_to", "epoch"),
        *("fence", "format", "mirrored", "namespaces", "listing", "updates"),
    )

    def __init__(self, guard: threading.RLock) -> None:
        self.format = 0  # 0 until the thread has rows
        self.epoch: str | None = None
        self.deleted_up_to: str | None = None  # a checkpoint id made at the latest delete
        self.cut: str | None = None
        self.mirrored: str | None = None
        self.fence: Fence | None = None
        self.namespaces: tuple[str, ...] = ()
        self.listing: Listing | None = None
        self.updates: dict[str, tuple[int, str]] = {}  # timestamps and notes; replaced, not changed
        self.checked_at = -math.inf  # when the latest read of it was sent, on the monotonic clock
        self.clock = self._seen = 0
        self._notes: dict[str, tuple[int, str]] = {}
        self._guard = guard

    def learn(self, part: str, note: str, at: int) -> None:
        """Take in a row of the header, unless a later one is known."""
        with self._guard:
            if (at, note) <= self._notes.get(part, (0, "")):
                return
            self._notes[part] = at, note
            if part == EPOCH:
                self.epoch, self.deleted_up_to = note, note.partition(" ")[2] or None
            elif part == CUT:
                self.cut = note
            elif part == MIRRORED:
                self.mirrored = note
            elif part == LISTED:
                self.listing = Listing(*json.loads(note))
            elif part.startswith(UPDATE):
                self.updates = self.updates | {part: (at, note)}
            elif part == FENCE:
                grant, holder, head_id = note.split(" ", 2)
                self.fence = Fence(int(grant), holder, head_id)
            elif part.startswith(CHILD) and part[1:] not in self.namespaces:
                self.namespaces += (part[1:],)

    def unlearn(self, part: str) -> None:
        """Let the next read replace this row, whatever its timestamp."""
        with self._guard:
            self._notes.pop(part, None)

    def notes(self) -> list[tuple[str, int, str]]:
        """The part, timestamp and note of each row that lives as long as the checkpoints do."""
        with self._guard:
            return [
                (p, *row)
                for p, row in self._notes.items()
                if p not in (ALIVE, BORN) and not outlasts_checkpoints(p)
            ]

    def saw(self, rows: list[Row]) -> None:
        self._seen = max([self._seen, *(row.at for row in rows)])

    def confirm(self, time_of_day: int, sent_at: float) -> None:
        """A read that was sent at these times has found the thread undeleted."""
        self.clock = max(self.clock, time_of_day, self._seen)
        self.checked_at = max(self.checked_at, sent_at)

    def tick(self, after: int = 0) -> int:
        with self._guard:
            self.clock = max(self.clock, after) + 1
            return self.clock


def outlasts_checkpoints(part: str) -> bool:
    return part in (EPOCH, LISTED) or part.startswith(UPDATE)


def header_row(at: int, part: str, note: str, life: float) -> Put:
    return Put(at, CHECKPOINTS, HEADER, part, note, None, life)
