"""Chat transcripts in an SQLite file."""

from __future__ import annotations

import math
from sqlite3 import Connection
from typing import Any
from uuid import UUID

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.sqlite.database import LIVE, NOW, Database, FilePath, Schema
from langgraph_nappai.core import inputs
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.layout import MARKER_LIFE
from langgraph_nappai.history.backend import ALL_MARKS, MARKS_OUTLIVE, Change, ChatBackend, Row
from langgraph_nappai.history.memory import ChatMemory

_COLUMNS = "at INTEGER, session TEXT, time INTEGER, id BLOB, body TEXT, UNIQUE (session, time, id)"
_CLEARS = "at INTEGER, session TEXT UNIQUE"
_TABLES = {"nappai_messages": _COLUMNS, "nappai_marks": _COLUMNS, "nappai_clears": _CLEARS}
SCHEMA = Schema("chat", 1, _TABLES)
_SESSIONS_PER_PAGE = 500

_MESSAGES, _MARKS = (f"FROM {table} WHERE session = ? AND {LIVE}" for table in [*_TABLES][:2])
_NEWEST = "ORDER BY time DESC, id DESC"
ROWS = f"SELECT id, body, at {_MESSAGES} AND (time, id) < (?, ?) {_NEWEST} LIMIT ?"
STAMPS = f"SELECT id, at {_MESSAGES} AND (time, id) >= (?, ?) {_NEWEST} LIMIT ?"
OLDEST = f"SELECT id, body, at {_MESSAGES} AND (time, id) >= (?, ?) ORDER BY time, id LIMIT 1"
MARKS = f"SELECT id, body, at {_MARKS} AND (time, id) BETWEEN (?, ?) AND (?, ?) {_NEWEST}"
CLEARED = f"SELECT coalesce(max(at), -1) FROM nappai_clears WHERE session = ? AND {LIVE}"
SESSIONS = (
    f"SELECT DISTINCT session FROM nappai_messages WHERE session > ? AND {LIVE} "
    "ORDER BY session LIMIT ?"
)
# Each takes a life, a timestamp and the other columns. The later timestamp stands.
_PUT = (
    f"INSERT INTO {{}} VALUES ({NOW} + nullif(?, 0), ?, {{}}) ON CONFLICT ({{}}) DO UPDATE "
    f"SET expires = excluded.expires, at = excluded.at{{}} WHERE at <= excluded.at OR NOT {LIVE}"
)
PUT_ROW, PUT_MARK = (
    _PUT.format(table, "?, ?, ?, ?", "session, time, id", ", body = excluded.body")
    for table in ("nappai_messages", "nappai_marks")
)
PUT_CLEAR = _PUT.format("nappai_clears", "?", "session", "")


class SqliteChatBackend(ChatBackend):
    name = "sqlite"

    def __init__(self, database: Database, ttl: float) -> None:
        self._database = database
        self.ttl = ttl
        self._identity = ""

    def identity(self, fresh: bool = False) -> Steps[str]:
        if fresh or not self._identity:
            sql = "SELECT id FROM nappai_schema WHERE name = ?"
            [(id,)] = yield from self._database.query(sql, SCHEMA.name)
            self._identity = f"sqlite:{id}"
        return self._identity

    def role_and_table(self) -> tuple[str, str]:
        return "local", str(self._database.path)

    def rows(self, session: str, limit: int | None, before: UUID | None) -> Steps[list[Row]]:
        end = _key(before) if before else (math.inf, b"")
        return self._rows(ROWS, session, *end, limit or -1)

    def stamps(self, session: str, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]:
        start = _key(since) if since else (0, b"")
        found = yield from self._database.query(STAMPS, session, *start, limit or -1)
        return {UUID(bytes=id): at for id, at in found}

    def oldest(self, session: str, since: UUID | None) -> Steps[list[Row]]:
        return self._rows(OLDEST, session, *(_key(since) if since else (0, b"")))

    def marks(self, session: str, between: tuple[UUID, UUID] = ALL_MARKS) -> Steps[list[Row]]:
        return self._rows(MARKS, session, *_key(between[0]), *_key(between[1]))

    def cleared_at(self, session: str) -> Steps[int]:
        [(at,)] = yield from self._database.query(CLEARED, session)
        return int(at + 1)

    def write(self, session: str, change: Change) -> Steps[None]:
        def apply(db: Connection) -> None:
            [(cleared,)] = db.execute(CLEARED, [session])
            for sql, life, rows in (
                (PUT_ROW, self.ttl, (*change.added, *change.edited)),
                (PUT_MARK, self.ttl and self.ttl + MARKS_OUTLIVE, (*change.marks, *change.by_id)),
            ):
                later = (row for row in rows if row.written > cleared)
                db.executemany(sql, [(life, at, session, *_key(id), s) for id, s, at in later])

        removes = bool(change.edited) or not all(mark.body for mark in change.marks)
        return self._database.write(apply, removes)

    def clear(self, session: str, at: int) -> Steps[None]:
        def apply(db: Connection) -> None:
            for table in _TABLES:
                db.execute(f"DELETE FROM {table} WHERE session = ? AND at <= ?", (session, at))
            db.execute(PUT_CLEAR, (MARKER_LIFE, at, session))

        return self._database.write(apply, scrub=True)

    def sessions(self, cursor: Any) -> Steps[tuple[list[str], Any]]:
        found = yield from self._database.query(SESSIONS, cursor or "", _SESSIONS_PER_PAGE)
        ids = [session for (session,) in found]
        return ids, ids[-1] if len(ids) == _SESSIONS_PER_PAGE else None

    def has_tables(self) -> Steps[bool]:
        return self._database.has_tables()

    def close(self) -> Steps[None]:
        return self._database.close()

    def _rows(self, sql: str, *values: object) -> Steps[list[Row]]:
        found = yield from self._database.query(sql, *values)
        return [Row(UUID(bytes=id), body, at) for id, body, at in found]


def _key(id: UUID) -> tuple[int, bytes]:
    return id.time, id.bytes


class SqliteChatMemory(ChatMemory):
    """A factory of chat histories in a file, which may be a checkpointer's. It opens on first use.

    Args:
        path: The file, which is created if missing. Its folder must exist.
        serde: An `EncryptedSerializer` encrypts the messages. By default the memory takes the key
            of the checkpointer that it is given to, if that has one.
        ttl: How long each message lives after it is written.
        skip_unreadable: Log and skip a row that is not a message, instead of raising.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        serde: SerializerProtocol | None = None,
        ttl: inputs.Duration | None = None,
        skip_unreadable: bool = False,
        _read_only: bool = False,
    ) -> None:
        database, seconds = Database(path, SCHEMA, _read_only), inputs.seconds(ttl, "ttl")
        super().__init__(SqliteChatBackend(database, seconds or 0), skip_unreadable, serde)
