"""Chat transcripts in SQL, written once for every dialect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any
from uuid import UUID

from langgraph_nappai.backends.sql.connection import Connection
from langgraph_nappai.backends.sql.statements import ROWS_PER_STATEMENT, SWEPT_AT_ONCE, Statement
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.layout import MARKER_LIFE
from langgraph_nappai.history.backend import ALL_MARKS, MARKS_OUTLIVE, Change, ChatBackend, Row

_SESSIONS_PER_PAGE = 500
_ALL = 2**62
_KEY = "session, time, id"


class ChatStatements:
    def __init__(self, now: str, tables: Sequence[str]) -> None:
        self.messages, self.marks, clears = tables
        self._expiry = f"{now} + nullif(?, 0)"
        self._now = now
        live = f"(expires IS NULL OR expires > {now})"
        messages, marks = (f"FROM {table} WHERE session = ? AND {live}" for table in tables[:2])
        newest = "ORDER BY time DESC, id DESC"
        self.rows = f"SELECT id, body, at {messages} AND (time, id) < (?, ?) {newest} LIMIT ?"
        self.stamps = f"SELECT id, at {messages} AND (time, id) >= (?, ?) {newest} LIMIT ?"
        self.oldest = (
            f"SELECT id, body, at {messages} AND (time, id) >= (?, ?) ORDER BY time, id LIMIT 1"
        )
        self.marks_between = (
            f"SELECT id, body, at {marks} AND (time, id) BETWEEN (?, ?) AND (?, ?) {newest}"
        )
        self.cleared = f"SELECT coalesce(max(at), -1) FROM {clears} WHERE session = ? AND {live}"
        self.sessions = (
            f"SELECT DISTINCT session FROM {self.messages} WHERE session > ? AND {live} "
            "ORDER BY session LIMIT ?"
        )
        self.clear = [f"DELETE FROM {table} WHERE session = ? AND at <= ?" for table in tables]
        self.put_clear = (
            f"INSERT INTO {clears} AS old (expires, at, session) VALUES ({self._expiry}, ?, ?) "
            + self._if_later("session")
        )
        self.sweep = [
            f"DELETE FROM {table} WHERE ({key}) IN "
            f"(SELECT {key} FROM {table} WHERE expires <= :now LIMIT {SWEPT_AT_ONCE})"
            for table, key in zip(tables, (_KEY, _KEY, "session"), strict=True)
        ]

    def put(self, table: str, count: int) -> str:
        """It takes a life, the session, the rows, and the session again. A clear outranks a row."""
        rows = ", ".join(["(?, ?, ?, ?)"] * count)
        return (
            f"INSERT INTO {table} AS old (expires, session, at, time, id, body) "
            f"SELECT {self._expiry}, ?, given.* FROM (VALUES {rows}) AS given "
            f"WHERE column1 > ({self.cleared}) {self._if_later(_KEY, ', body = excluded.body')}"
        )

    def _if_later(self, key: str, more: str = "") -> str:
        return (
            f"ON CONFLICT ({key}) DO UPDATE SET expires = excluded.expires, at = excluded.at{more} "
            f"WHERE old.at <= excluded.at OR old.expires <= {self._now}"
        )


class SqlChatBackend(ChatBackend):
    name = ""

    def __init__(self, database: Connection, sql: ChatStatements, ttl: float) -> None:
        self.ttl = ttl
        self._database = database
        self._sql = sql
        self._identity = ""

    def identity(self, fresh: bool = False) -> Steps[str]:
        if fresh or not self._identity:
            self._identity = yield from self._database.identity()
        return self._identity

    def role_and_table(self) -> tuple[str, str]:
        return self._database.role, self._database.describe(self._sql.messages)

    def rows(self, session: str, limit: int | None, before: UUID | None) -> Steps[list[Row]]:
        end = _key(before) if before else (_ALL, b"")
        return self._rows(self._sql.rows, session, *end, limit or _ALL)

    def stamps(self, session: str, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]:
        found = yield from self._database.query(
            self._sql.stamps, session, *_key(since), limit or _ALL
        )
        return {UUID(bytes=id): at for id, at in found}

    def oldest(self, session: str, since: UUID | None) -> Steps[list[Row]]:
        return self._rows(self._sql.oldest, session, *_key(since))

    def marks(self, session: str, between: tuple[UUID, UUID] = ALL_MARKS) -> Steps[list[Row]]:
        return self._rows(self._sql.marks_between, session, *_key(between[0]), *_key(between[1]))

    def cleared_at(self, session: str) -> Steps[int]:
        [(at,)] = yield from self._database.query(self._sql.cleared, session)
        return int(at + 1)

    def write(self, session: str, change: Change) -> Steps[None]:
        sql, marks_life = self._sql, self.ttl and self.ttl + MARKS_OUTLIVE
        statements = [
            *self._puts(sql.messages, self.ttl, session, [*change.added, *change.edited]),
            *self._puts(sql.marks, marks_life, session, [*change.marks, *change.by_id]),
        ]
        removes = bool(change.edited) or not all(mark.body for mark in change.marks)
        yield from self._database.transact(statements, key=session, removes=removes)

    def clear(self, session: str, at: int) -> Steps[None]:
        statements: list[Statement] = [(sql, (session, at)) for sql in self._sql.clear]
        statements.append((self._sql.put_clear, (MARKER_LIFE, at, session)))
        yield from self._database.transact(statements, key=session, removes=True)

    def sessions(self, cursor: Any) -> Steps[tuple[list[str], Any]]:
        found = yield from self._database.query(
            self._sql.sessions, cursor or "", _SESSIONS_PER_PAGE
        )
        ids = [session for (session,) in found]
        return ids, ids[-1] if len(ids) == _SESSIONS_PER_PAGE else None

    def has_tables(self) -> Steps[bool]:
        return self._database.has_tables()

    def close(self) -> Steps[None]:
        return self._database.close()

    def _puts(self, table: str, life: float, session: str, rows: list[Row]) -> Iterator[Statement]:
        """One statement may not name a row twice."""
        rows = list({row.id: row for row in sorted(rows, key=lambda row: row.written)}.values())
        for start in range(0, len(rows), ROWS_PER_STATEMENT):
            some = rows[start : start + ROWS_PER_STATEMENT]
            values = [value for id, body, at in some for value in (at, *_key(id), body)]
            yield self._sql.put(table, len(some)), (life, session, *values, session)

    def _rows(self, sql: str, *values: object) -> Steps[list[Row]]:
        found = yield from self._database.query(sql, *values)
        return [Row(UUID(bytes=id), body, at) for id, body, at in found]


def _key(id: UUID | None) -> tuple[int, bytes]:
    return (id.time, id.bytes) if id else (0, b"")
