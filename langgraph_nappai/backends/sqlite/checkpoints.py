"""A checkpointer's rows in an SQLite file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.sqlite.database import (
    EXPIRY,
    LIVE,
    NOW,
    Database,
    FilePath,
    Schema,
    upsert,
)
from langgraph_nappai.checkpoint.log.backend import (
    SHARED,
    THREAD,
    Backend,
    Change,
    Delete,
    Erase,
    Indexed,
    IndexEntry,
    Listed,
    Put,
    Row,
    Summary,
)
from langgraph_nappai.checkpoint.metadata import SECRET_NAMES
from langgraph_nappai.checkpointer import INDEXED_METADATA, Checkpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.layout import MARKER_LIFE
from langgraph_nappai.mirror.mirror import HistoryFactory

_TABLES = {
    "nappai_rows": "at INTEGER, owner TEXT, section TEXT, id TEXT, part TEXT, note TEXT, "
    "body BLOB, UNIQUE (owner, section, id, part DESC)",
    "nappai_threads": "at INTEGER, thread_id TEXT UNIQUE, stamp INTEGER, unfinished INTEGER",
    "nappai_index": "at INTEGER, name TEXT, stamp INTEGER, thread_id TEXT, detail TEXT, "
    "UNIQUE (name, stamp, thread_id, detail)",
    "nappai_erasures": "at INTEGER, owner TEXT, below TEXT, UNIQUE (owner, below)",
    "nappai_leases": "name TEXT UNIQUE, holder TEXT",
}
_IGNORE_ERASED = (
    "CREATE TRIGGER IF NOT EXISTS {0}_erased BEFORE INSERT ON {0} BEGIN SELECT RAISE(IGNORE) "
    f"FROM nappai_erasures WHERE at >= new.at AND {LIVE} AND {{1}}; END"
)
_OTHERS = (
    "CREATE INDEX IF NOT EXISTS nappai_threads_stamp ON nappai_threads (stamp, thread_id)",
    _IGNORE_ERASED.format("nappai_rows", "owner = new.owner AND below > new.section"),
    _IGNORE_ERASED.format("nappai_threads", f"owner = '{THREAD}' || new.thread_id"),
)
SCHEMA = Schema("checkpoints", 1, _TABLES, _OTHERS)
_ROWS_PER_STATEMENT = 50

_KEYS = f"id, part, note, round(expires - {NOW}, 3), at"
_SECTION = f"FROM nappai_rows WHERE owner = ? AND section = ? AND id >= ? AND {LIVE}"
_IN_ORDER = "ORDER BY id DESC, part LIMIT ?"
READ = f"SELECT {_KEYS}, body {_SECTION} AND id <= ? AND NOT (id IS ? AND part <= ?) {_IN_ORDER}"
READ_KEYS = f"SELECT {_KEYS}, NULL {_SECTION} {_IN_ORDER}"
READ_SHARED = (
    f"SELECT owner, {_KEYS}, NULL FROM nappai_rows WHERE owner >= ? AND owner < ? AND {LIVE} "
    "ORDER BY owner, section DESC, id, part DESC"
)
LIST_THREADS = (
    "SELECT stamp, thread_id, unfinished FROM nappai_threads "
    f"WHERE (stamp, thread_id) < (?, ?) AND {LIVE} ORDER BY stamp DESC, thread_id DESC LIMIT ?"
)
READ_INDEX = f"SELECT at, stamp, thread_id, detail FROM nappai_index WHERE name = ? AND {LIVE}"
PAGE_INDEX = (
    "SELECT * FROM (SELECT name, stamp, thread_id FROM nappai_index WHERE name = ? "
    f"AND (stamp, thread_id) < (?, ?) AND {LIVE} ORDER BY stamp DESC, thread_id DESC LIMIT ?)"
)
READ_LEASES = (
    f"SELECT name, holder, expires - {NOW} FROM nappai_leases WHERE name IN ({{}}) AND {LIVE}"
)
PUT_SUMMARY = upsert("nappai_threads", "thread_id", "stamp", "unfinished")
PUT_ENTRY = upsert("nappai_index", "name, stamp, thread_id, detail")
PUT_ERASURE = upsert("nappai_erasures", "owner, below")
PUT_LEASE = f"REPLACE INTO nappai_leases VALUES ({EXPIRY}, ?, ?)"
RENEW = (
    f"UPDATE nappai_rows SET expires = {EXPIRY} "
    f"WHERE owner = ? AND section = ? AND id <= ? AND {LIVE}"
)
DELETE = "DELETE FROM nappai_rows WHERE at <= ? AND owner = ? AND "
DELETE_SUMMARY = "DELETE FROM nappai_threads WHERE at <= ? AND thread_id = ?"
DELETE_ENTRY = "DELETE FROM nappai_index WHERE (name, stamp, thread_id, detail) = (?, ?, ?, ?)"
DELETE_LEASE = "DELETE FROM nappai_leases WHERE name = ?"


class SqliteBackend(Backend):
    # A read takes microseconds, so this only has to span a commit.
    header_validity = 0.02

    def __init__(self, database: Database) -> None:
        self._database = database

    def read(
        self, owner: str, section: str, top: str, bottom: str, limit: int, cursor: Any = None
    ) -> Steps[tuple[list[Row], Any]]:
        id, part = cursor or (None, None)
        values = (_checked(owner), section, bottom, id if cursor else top, id, part, limit)
        found = yield from self._database.query(READ, *values)
        return list(map(Row._make, found)), found[-1][:2] if len(found) == limit else None

    def read_keys(self, owner: str, section: str, bottom: str, limit: int) -> Steps[list[Row]]:
        found = yield from self._database.query(READ_KEYS, _checked(owner), section, bottom, limit)
        return list(map(Row._make, found))

    def read_sections(
        self, owner: str, sections: Sequence[str], top: str, bottom: str, thorough: bool = False
    ) -> Steps[list[tuple[str, Row]]]:
        sql = (
            f"SELECT section, {_KEYS}, body FROM nappai_rows WHERE owner = ? AND id BETWEEN ? AND ?"
            f" AND section IN ({', '.join('?' * len(sections))}) AND {LIVE}"
            " ORDER BY section DESC, id DESC, part"
        )
        found = yield from self._database.query(sql, _checked(owner), bottom, top, *sections)
        return [(section, Row(*row)) for section, *row in found]

    def write(self, owner: str, changes: Sequence[Change]) -> Steps[None]:
        removes = any(isinstance(change, Delete | Erase) for change in changes)
        return self._database.write(lambda db: _apply(db, _checked(owner), changes), removes)

    def renew(self, owner: str, section: str, top: str, life: float) -> Steps[None]:
        yield from self._database.write(lambda db: db.execute(RENEW, (life, owner, section, top)))

    def list_threads(self, before: Listed | None, limit: int) -> Steps[list[Listed]]:
        start = before[:2] if before else (math.inf, "")
        found = yield from self._database.query(LIST_THREADS, *start, limit)
        return [Listed(stamp, id, bool(unfinished)) for stamp, id, unfinished in found]

    def list_shared(self) -> Steps[list[Row]]:
        found = yield from self._database.query(READ_SHARED, SHARED, chr(ord(SHARED) + 1))
        return list({owner: Row(*row) for owner, *row in found}.values())  # the first comes last

    def read_index(self, name: str) -> Steps[dict[IndexEntry, int]]:
        found = yield from self._database.query(READ_INDEX, name)
        return {IndexEntry(name, *entry): at for at, *entry in found}

    def page_index(
        self, names: Sequence[str], before: tuple[int, str] | None, limit: int
    ) -> Steps[list[IndexEntry]]:
        values = [value for name in names for value in (name, *(before or (math.inf, "")), limit)]
        sql = " UNION ALL ".join([PAGE_INDEX] * len(names)) + " ORDER BY 2 DESC, 3 DESC LIMIT ?"
        found = yield from self._database.query(sql, *values, limit)
        return [IndexEntry(*row) for row in found]

    def read_leases(self, names: Sequence[str]) -> Steps[dict[str, tuple[str, int]]]:
        sql = READ_LEASES.format(", ".join("?" * len(names)))
        found = yield from self._database.query(sql, *names)
        return {name: (text, math.ceil(life)) for name, text, life in found}

    def swap_lease(
        self, name: str, old: str | None, new: str | None, life: int
    ) -> Steps[str | None]:
        def swap(db: Connection) -> str | None:
            found = db.execute(READ_LEASES.format("?"), [name])
            text: str | None = next((text for _, text, _ in found), None)
            if text != old:
                return text
            db.execute(*((PUT_LEASE, (life, name, new)) if new else (DELETE_LEASE, (name,))))
            return new

        inputs.check_key(name, "thread_id")
        return self._database.write(swap)

    def close(self) -> Steps[None]:
        return self._database.close()


def _checked(owner: str) -> str:
    inputs.check_key(owner[1:], "thread_id")
    return owner


def _apply(db: Connection, owner: str, changes: Sequence[Change]) -> None:
    # Each statement gives up the interpreter's lock, which is slow to get back while a graph runs.
    puts = [(c.life, c.at, owner, *c[1:6]) for c in changes if isinstance(c, Put)]
    for start in range(0, len(puts), _ROWS_PER_STATEMENT):
        some = puts[start : start + _ROWS_PER_STATEMENT]
        sql = upsert("nappai_rows", "owner, section, id, part", "note", "body", rows=len(some))
        db.execute(sql, [value for put in some for value in put])
    for change in changes:
        if isinstance(change, Delete):
            values = [one for one in change[1:4] if one is not None]
            terms = ("section = ?", "id <= ?" if change.and_below else "id = ?", "part = ?")
            db.execute(DELETE + " AND ".join(terms[: len(values)]), (change.at, owner, *values))
        elif isinstance(change, Indexed):
            db.executemany(DELETE_ENTRY, change.remove)
            db.executemany(PUT_ENTRY, [(change.life, change.at, *entry) for entry in change.add])
        elif isinstance(change, Erase):
            db.execute(DELETE + "section < ?", (change.at, owner, change.below))
            db.execute(DELETE_SUMMARY, (change.at, owner[1:]))
            db.execute(PUT_ERASURE, (MARKER_LIFE, change.at, owner, change.below))
        elif isinstance(change, Summary) and change.stamp:
            db.execute(PUT_SUMMARY, (change.life, change.at, owner[1:], *change[1:3]))
        elif isinstance(change, Summary):
            db.execute(DELETE_SUMMARY, (change.at, owner[1:]))


class SqliteCheckpointer(Checkpointer):
    """A checkpointer in a file, so that any process on this machine can resume any thread.

    It opens the file on first use. Arguments not listed here are as for `InMemoryCheckpointer`.

    Args:
        path: The file, which is created if missing. Its folder must exist.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        serde: SerializerProtocol | None = None,
        history: HistoryFactory | None = None,
        messages_key: str = "messages",
        keep_last: inputs.Count | None = None,
        ttl: inputs.Duration | None = None,
        secret_names: Iterable[str] = SECRET_NAMES,
        indexed_metadata: Iterable[str] = INDEXED_METADATA,
        _read_only: bool = False,
    ) -> None:
        super().__init__(
            SqliteBackend(Database(path, SCHEMA, _read_only)),
            serde=serde,
            history=history,
            messages_key=messages_key,
            keep_last=keep_last,
            ttl=ttl,
            secret_names=secret_names,
            indexed_metadata=indexed_metadata,
        )
