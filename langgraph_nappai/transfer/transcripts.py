"""Copying a transcript between two of our chat memories, with its row ids and marks."""

from __future__ import annotations

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.clock import now, ticks_at
from langgraph_nappai.core.errors import damaged
from langgraph_nappai.core.steps import DONE, Steps
from langgraph_nappai.format.serializer import DEFAULT
from langgraph_nappai.history.backend import Change, Row
from langgraph_nappai.history.memory import ChatMemory
from langgraph_nappai.history.rows import DAMAGED
from langgraph_nappai.history.sealing import Keys


def memory_of(saver: object) -> ChatMemory | None:
    mirror = saver.threads.mirror if isinstance(saver, Checkpointer) else None
    return mirror.memory if mirror else None


def session_ids(memory: ChatMemory) -> Steps[list[str]]:
    found: list[str] = []
    cursor = None
    while True:
        page, cursor = yield from memory.backend.sessions(cursor)
        found += page
        if cursor is None:
            return found


class TranscriptCopy:
    """What one session of the target lacks. Without two memories, that is nothing."""

    def __init__(self, source: object, target: Checkpointer, id: str) -> None:
        self._sessions = None
        old, new = memory_of(source), memory_of(target)
        if old and new and isinstance(source, Checkpointer):
            # While a key is changed, the two may be one table, with rows under either key.
            theirs, own = old.keys_for(source.serde).serdes, new.keys_for(target.serde).serdes
            keys = Keys([*(own or [DEFAULT]), *theirs])
            self._sessions = old.open_session(id, keys), new.open_session(id, keys)
        self.shares_rows = False
        self._change = Change()
        self._identities: tuple[str, str] | None = None
        self.began = self.ended = 0  # the times of the source's first and last rows
        self.surplus = 0  # that of the target's last row which the source lacks, if not by expiry
        self.was_cleared = False  # in the target

    @property
    def exists(self) -> bool:
        return bool(self.ended)

    @property
    def is_due(self) -> bool:
        return any(self._change)

    def plan(self) -> Steps[None]:
        if self._sessions is None:
            return
        old, new = self._sessions
        rows, marks, _ = yield from old.load()
        own_rows, own_marks, latest = yield from new.load()
        self._identities = (yield from old.identity()), (yield from new.identity(not own_rows))
        if any(row.body == DAMAGED for row in (*rows, *marks)):
            raise damaged("a row of its transcript fails its checksum")
        self.began, self.ended = (_time(rows[-1]), _time(rows[0])) if rows else (0, 0)
        self.was_cleared = bool(rows and latest and not own_rows)
        known = {row.id for row in rows}
        present = {row.id for row in own_rows}
        self.shares_rows = not known.isdisjoint(present)
        # A clear takes all rows, so the target's older ones have expired if the two share any.
        expired = self.began
        if not self.shares_rows:
            expired = min(self.began or now(), now() - int(old.ttl * 10**6)) if old.ttl else 0
        others = (_time(row) for row in own_rows if row.id not in known)
        self.surplus = max((time for time in others if time > expired), default=0)
        rows, marks = (
            _lacking(some, [row for row in own if row.id not in new.under_other_keys], latest)
            for some, own in ((rows, own_rows), (marks, own_marks))
        )
        added = [row for row in reversed(rows) if row.id not in present]
        self._change = Change(added, [row for row in rows if row.id in present], marks)

    def write(self) -> Steps[None]:
        return self._sessions[1].write(self._change) if self._sessions and self.is_due else DONE

    def position(self, note: str | None) -> str | None:
        """The source's note on how far its transcript is in step, as a note for the target."""
        memory, _, position = (note or "").partition("\t")[0].partition(" ")
        if self._identities and memory == self._identities[0]:
            return f"{self._identities[1]} {position}\t"
        return None


def _time(row: Row) -> int:
    return (row.id.time - ticks_at(0)) // 10


def _lacking(rows: list[Row], own: list[Row], latest: int) -> list[Row]:
    """They must outrank the target's own writes, and its latest clear."""
    bodies = {row.id: row.body for row in own}
    due = (row for row in rows if row.id not in bodies or bodies[row.id] != row.body)
    return [row._replace(written=max(row.written, latest + 1)) for row in due]
