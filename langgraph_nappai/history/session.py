"""One session of a chat memory: its storage, its order in time, and the audit log."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import starmap, zip_longest
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from langchain_core.messages import BaseMessage

from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import UnreadableMessageError
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.history import marks, overflow, rows
from langgraph_nappai.history.backend import Change, ChatBackend, Row
from langgraph_nappai.history.sealing import Keys

logger = logging.getLogger("langgraph_nappai")
_audit_log = logging.getLogger("langgraph_nappai.audit")
_PAGE_BYTES = 4 * 1024 * 1024
_FIRST_PAGE, _LARGEST_PAGE = 100, 1000  # rows


def audit(backend: ChatBackend, action: str, session_id: str | None) -> None:
    if _audit_log.isEnabledFor(logging.INFO):
        role, table = backend.role_and_table()
        fields = {"role": role, "action": action, "table": table, "session_id": session_id}
        _audit_log.info("role=%r action=%s table=%s session=%r", *fields.values(), extra=fields)


class Newest(NamedTuple):
    """The times of the newest row, which a write must exceed whatever the local clock says."""

    ticks: int = 0  # of its id
    written: int = 0


class Transcript(Protocol):
    """What the mirror behind `history=` needs of a session."""

    @property
    def ttl(self) -> float: ...

    def has_rows(self) -> Steps[bool]: ...
    def identity(self, fresh: bool = False) -> Steps[str]: ...
    def load(self) -> Steps[tuple[list[Row], list[Row], int]]: ...
    def stamps(self, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]: ...
    def write(self, change: Change) -> Steps[None]: ...
    def clear(self) -> Steps[None]: ...
    def decode(self, found: Iterable[Row]) -> list[tuple[Row, BaseMessage]]: ...


class Session:
    def __init__(self, backend: ChatBackend, id: str, skip_unreadable: bool, keys: Keys) -> None:
        self.id = id
        self.keys = keys
        self.under_other_keys: set[UUID] = set()  # the rows and marks that were read so
        self._backend = backend
        self._skip_unreadable = skip_unreadable
        self._chunk_ids: dict[UUID, list[UUID]] = {}  # of the large rows that were read or written

    @property
    def ttl(self) -> float:
        return self._backend.ttl

    def identity(self, fresh: bool = False) -> Steps[str]:
        return self._backend.identity(fresh)

    def rows(self, limit: int | None = None, before: UUID | None = None) -> Steps[list[Row]]:
        """Newest first. Each page is sized by the largest row of the one before."""
        found: list[Row] = []
        size = _FIRST_PAGE
        while size := size if limit is None else min(size, limit - len(found)):
            page = yield from self._backend.rows(self.id, size, before)
            found += page
            if len(page) < size:
                break
            largest = max(len(row.body or "") for row in page)
            size, before = min(_PAGE_BYTES // (largest + 1) + 1, _LARGEST_PAGE), page[-1].id
        audit(self._backend, "read", self.id)
        return (yield from self._with_chunks(found))

    def oldest(self, since: UUID | None = None) -> Steps[list[Row]]:
        found = yield from self._backend.oldest(self.id, since)
        return (yield from self._with_chunks(found))

    def marks(self, first: UUID, last: UUID) -> Steps[dict[UUID, dict[str, Any]]]:
        found = yield from self._backend.marks(self.id, (first, last))
        return {mark.id: marks.read(mark) for mark in self._opened(found)}

    def indexed(self, message_id: str) -> Steps[UUID | None]:
        """The row that the index names for a message. It may be gone, or be another's."""
        entry = yield from self._backend.mark(self.id, marks.index_id(message_id))
        with suppress(ValueError):
            return UUID(entry.body) if entry else None
        return None

    def _opened(self, stored: Iterable[Row]) -> list[Row]:
        found = []
        for id, sealed, written in stored:
            body, is_current = self.keys.open(sealed)
            found.append(Row(id, body, written))
            if not is_current:
                self.under_other_keys.add(id)
        return found

    def _sealed(self, some: Iterable[Row], checksum: bool = True) -> list[Row]:
        return [Row(id, self.keys.seal(body, checksum), written) for id, body, written in some]

    def _with_chunks(self, stored: list[Row]) -> Steps[list[Row]]:
        found = self._opened(stored)
        for index, row in enumerate(found):
            if ids := overflow.chunk_ids(row):
                self._chunk_ids[row.id] = ids
                chunks = yield from together((self._backend.mark(self.id, id) for id in ids), 4)
                if all(chunk and chunk.body for chunk in chunks):
                    found[index] = overflow.joined(row, [one.body for one in self._opened(chunks)])
                else:
                    logger.warning("row %s of session %r is read shortened", row.id, self.id)
        return found

    def stamps(self, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]:
        return self._backend.stamps(self.id, limit, since)

    def load(self) -> Steps[tuple[list[Row], list[Row], int]]:
        """All rows, all marks, and the time that a write must exceed."""
        found = yield from self.rows()
        # A change to marks also rewrites the newest row, so one that this misses shows later.
        if found:
            notes = self._opened((yield from self._backend.marks(self.id)))
            return found, notes, max(row.written for row in (*found, *notes))
        return [], [], (yield from self._backend.cleared_at(self.id))

    def has_rows(self) -> Steps[bool]:
        return bool((yield from self.stamps(1, None)))

    def newest(self) -> Steps[Newest]:
        if self.keys.encrypts:  # one row under a wrong key would make the session unreadable
            found = self._opened((yield from self._backend.rows(self.id, 1, None)))
            stamps = {row.id: row.written for row in found}
        else:
            stamps = yield from self.stamps(1, None)
        return next((Newest(id.time, written) for id, written in stamps.items()), Newest())

    def append(
        self, ids: list[UUID], bodies: list[str], names: list[str | None], newest: Newest
    ) -> Steps[None]:
        """`names` are the messages' own ids, as far as they are known."""

        def write(at: int) -> Steps[None]:
            return self.write(
                Change([Row(*row, at) for row in zip(ids, bodies, strict=True)]), names
            )

        at = max(now(), newest.written + 1)
        if newest.ticks:
            return (yield from write(at))
        # An empty session may have been cleared by a faster clock, which would hide this write.
        _, cleared = yield from together([write(at), self._backend.cleared_at(self.id)])
        if cleared > at:
            yield from write(cleared + 1)

    def write(self, change: Change, names: Sequence[str | None] = ()) -> Steps[None]:
        added, edited = (
            [overflow.split(row, self.keys.largest_row) for row in some]
            for some in (change.added, change.edited)
        )
        short = [row for row, _ in (*added, *edited)]
        chunks = [chunk for _, some in (*added, *edited) for chunk in some]
        stored = Change(
            added=self._sealed(short[: len(added)], self._backend.checksums_rows),
            edited=self._sealed(short[len(added) :], self._backend.checksums_rows),
            marks=self._sealed(chunks, checksum=False) + self._sealed(change.marks),
            by_id=[*filter(None, starmap(marks.index_entry, zip_longest(short, names)))],
        )
        yield from self._backend.write(self.id, stored)
        for row in short:
            ids = overflow.chunk_ids(row)
            # What an edit took out of a message must not stay behind in its old chunks.
            if old := [id for id in self._chunk_ids.get(row.id, ()) if id not in ids]:
                blanks = [Row(id, "", row.written) for id in old]
                yield from self._backend.write(self.id, Change(marks=blanks))
            if ids or old:
                self._chunk_ids[row.id] = ids
        audit(self._backend, "write", self.id)

    def clear(self) -> Steps[None]:
        reads = self.stamps(None, None), self._backend.marks(self.id)
        stamps, notes, cleared = yield from together([*reads, self._backend.cleared_at(self.id)])
        latest = max([cleared, *stamps.values(), *(mark.written for mark in notes)])
        # The margin also hides the next writes of a graph run that began before this clear.
        yield from self._backend.clear(self.id, max(now(), latest + 100))
        audit(self._backend, "clear", self.id)

    def decode(
        self, found: Iterable[Row], later: set[object] | None = None
    ) -> list[tuple[Row, BaseMessage]]:
        """The messages of rows that come oldest first. `later` is kept from one page to the next.

        Two workers can mirror one message into two rows, and then the later row stands.
        """
        decoded, later = [], set() if later is None else later
        for row in reversed(list(found)):
            try:
                message = rows.decode(row, self.id, self.keys.objects)
            except UnreadableMessageError:
                if not self._skip_unreadable:
                    raise
                logger.warning("skipped unreadable row %s of session %r", row.id, self.id)
                continue
            key = (row.id.node, message.id) if rows.is_by_graph(row.id) else row.id
            if key not in later:
                later.add(key)
                decoded.append((row, message))
        return decoded[::-1]
