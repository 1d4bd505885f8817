"""Reading a transcript's current branch, which is all but the messages that a fork replaced."""

from __future__ import annotations

from uuid import UUID

from langchain_core.messages import BaseMessage

from langgraph_nappai.core.steps import Steps
from langgraph_nappai.history import marks, rows
from langgraph_nappai.history.backend import Row
from langgraph_nappai.history.session import Newest, Session

_SEARCHED_AT_ONCE = 500  # rows
_LEAST_AFTER_A_GAP = 20  # rows


class BranchReader:
    """Reads backwards. With `guess`, marks are not read until a graph's row has been seen.

    A fork adds rows of its own, so nothing that others have added after the last of those is
    replaced. The guess is wrong only while a fork has added no message yet.
    """

    def __init__(self, session: Session, before: UUID | None = None, guess: bool = False) -> None:
        self.newest = Newest()  # of the rows that were read
        self.has_more = True
        self._session = session
        self._before = before
        self._needs_marks = not guess
        self._decoded: set[object] = set()

    def read(self, count: int) -> Steps[list[tuple[Row, BaseMessage]]]:
        """At least the next `count` messages, oldest first, unless there are no more."""
        kept: list[tuple[Row, BaseMessage]] = []
        size = count
        while self.has_more and len(kept) < count:
            found = yield from self._session.rows(size, self._before)
            self.has_more = len(found) == size
            if found:
                current = yield from self._without_replaced(found)
                kept[:0] = self._session.decode(reversed(current), self._decoded)
            size = max(count - len(kept), _LEAST_AFTER_A_GAP)
        return kept

    def first(self) -> Steps[list[tuple[Row, BaseMessage]]]:
        """The branch's first message, unless it has been read."""
        after = None
        while found := (yield from self._session.oldest(after)):
            [row] = found
            if self._before is None or row.id.time >= self._before.time:
                break
            self._needs_marks |= rows.is_by_graph(row.id)
            replaced = yield from self._replaced(found)
            if not replaced:
                return self._session.decode(found, self._decoded)
            after = rows.id_after(replaced[row.id][1])
        return []

    def _without_replaced(self, found: list[Row]) -> Steps[list[Row]]:
        self.newest = max(self.newest, Newest(found[0].id.time, found[0].written))
        self._needs_marks |= any(rows.is_by_graph(row.id) for row in found)
        replaced = yield from self._replaced(found)
        self._before = found[-1].id
        start = min((first for first, _ in replaced.values()), default=self._before.time)
        if start < self._before.time:  # the replaced rows go on, and need not be read
            self._before = rows.id_after(start - 1)
        return [row for row in found if row.id not in replaced]

    def _replaced(self, found: list[Row]) -> Steps[dict[UUID, list[int]]]:
        """For each replaced row, the first and last time of the replaced rows known around it."""
        if not self._needs_marks:
            return {}
        notes = yield from self._session.marks(found[-1].id, found[0].id)
        return {
            id: note.get("span") or [id.time, id.time]
            for id, note in notes.items()
            if "replaced" in note
        }


def page(session: Session, limit: int, before: str | None) -> Steps[list[tuple[Row, BaseMessage]]]:
    end = None if before is None else (yield from _find(session, before))
    found = yield from BranchReader(session, end).read(limit)
    found = found[-limit:]
    for row, message in found:
        message.id = message.id or rows.stand_in_id(row.id)
    if found:
        # The first id asks for the next page, so it must not lead to another message that has it.
        row, message = found[0]
        indexed = yield from session.indexed(message.id or "")
        if indexed and indexed != row.id and (yield from _has_id(session, indexed, message.id)):
            message.id = rows.stand_in_id(row.id)
    return found


def _find(session: Session, message_id: str) -> Steps[UUID]:
    """The row of a message. Those that other programs wrote are not indexed, and take a search."""
    named = rows.row_of_stand_in(message_id)
    if named and (yield from _row(session, named)):
        return named
    indexed = yield from session.indexed(message_id)
    if indexed and (yield from _has_id(session, indexed, message_id)):
        return indexed
    before = None
    while found := (yield from session.rows(_SEARCHED_AT_ONCE, before)):
        for row in found:
            if marks.message_id(row) == message_id:
                return row.id
        before = found[-1].id
    raise ValueError(f"before: session {session.id!r} has no message with the id {message_id!r}")


def _has_id(session: Session, id: UUID, message_id: str | None) -> Steps[bool]:
    row = yield from _row(session, id)
    return row is not None and marks.message_id(row) == message_id


def _row(session: Session, id: UUID) -> Steps[Row | None]:
    before = rows.id_after(id.time)
    while (found := (yield from session.rows(1, before))) and found[0].id.time >= id.time:
        if (before := found[0].id) == id:
            return found[0]
    return None
