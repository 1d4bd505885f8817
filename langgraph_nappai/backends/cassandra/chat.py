"""Chat transcripts on Cassandra, in the table that langchain-community's history uses."""

from __future__ import annotations

import zlib
from typing import Any
from uuid import UUID

from cassandra.query import UNSET_VALUE
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.cassandra.connection import database as db
from langgraph_nappai.backends.cassandra.connection.cluster_args import ClusterKwargs
from langgraph_nappai.backends.cassandra.connection.scans import (
    FIRST_TOKEN,
    TableScan,
    by_token,
    in_ranges,
)
from langgraph_nappai.backends.cassandra.connection.schema import LONGEST_NAME, Table, clean_name
from langgraph_nappai.backends.cassandra.connection.times import ttl_seconds
from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.layout import in_batches
from langgraph_nappai.history.backend import ALL_MARKS, MARKS_OUTLIVE, Change, ChatBackend, Row
from langgraph_nappai.history.memory import ChatMemory
from langgraph_nappai.history.rows import id_after, row_id

_COLUMNS = {"partition_id": "text", "row_id": "timeuuid", "body_blob": "text"}
_BEGINNING, _END = row_id(0, 0), row_id(2**60 - 1, 0)
_SESSIONS_PER_PAGE = 500
_CLEAR_REMEMBERED = 86400  # seconds, far more than any clock is off by

_RANGE = "FROM {} WHERE partition_id = ? AND row_id >= ? AND row_id < ?"
_READ = f"SELECT row_id, body_blob, WRITETIME(body_blob) {_RANGE}"
_WRITE = "INSERT INTO {} (partition_id, row_id, body_blob) VALUES (?, ?, ?) USING TIMESTAMP ?"
_DELETE = "DELETE FROM {} USING TIMESTAMP ? WHERE partition_id = ?"
ROWS, MARKS = (_READ.format(table) + " LIMIT ?" for table in ("{messages}", "{marks}"))
MARK = _READ.format("{marks}").replace("row_id < ?", "row_id <= ?")
STAMPS = f"SELECT row_id, WRITETIME(body_blob) {_RANGE.format('{messages}')} LIMIT ?"
OLDEST = _READ.format("{messages}") + " ORDER BY row_id ASC LIMIT ?"
PUT_ROW, PUT_MARK = (_WRITE.format(table) + " AND TTL ?" for table in ("{messages}", "{marks}"))
DELETE_ROWS, DELETE_MARKS = (_DELETE.format(table) for table in ("{messages}", "{marks}"))
SESSIONS = by_token(
    "SELECT DISTINCT partition_id, token(partition_id) FROM {messages}", "partition_id"
)
TABLE = (
    "SELECT id, default_time_to_live FROM system_schema.tables "
    "WHERE keyspace_name = ? AND table_name = ?"
)
_READS = (ROWS, OLDEST, STAMPS, MARK, MARKS, SESSIONS, TABLE)
_STATEMENTS = (*_READS, PUT_ROW, PUT_MARK, DELETE_ROWS, DELETE_MARKS)


class CassandraChatBackend(ChatBackend):
    checksums_rows = False  # they stay as langchain-community writes them

    def __init__(self, database: db.Database, table: str, ttl: int) -> None:
        self._database = database
        self.name = table
        self.ttl = self._own_ttl = ttl
        self._identity = ""

    def identity(self, fresh: bool = False) -> Steps[str]:
        if fresh or not self._identity:
            yield from self._database.server_time()  # connects, as a bundle may name the keyspace
            found = yield from self._database.query(TABLE, self._database.keyspace, self.name)
            _, table = self.role_and_table()
            if not found:
                raise StorageError(f"table {table} does not exist")
            [(id, default_ttl)] = found
            self.ttl = self._own_ttl or default_ttl
            self._identity = f"{table}:{id}"
        return self._identity

    def role_and_table(self) -> tuple[str, str]:
        return self._database.role, f"{self._database.keyspace}.{self.name}"

    def rows(self, session: str, limit: int | None, before: UUID | None) -> Steps[list[Row]]:
        yield from self._learn_ttl()
        return _rows((yield from self._scan(ROWS, session, _BEGINNING, before or _END, limit)))

    def stamps(self, session: str, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]:
        yield from self._learn_ttl()
        found = yield from self._scan(STAMPS, session, since or _BEGINNING, _END, limit)
        return {id: written or 0 for id, written in found}

    def oldest(self, session: str, since: UUID | None) -> Steps[list[Row]]:
        return _rows((yield from self._scan(OLDEST, session, since or _BEGINNING, _END, 1)))

    def marks(self, session: str, between: tuple[UUID, UUID] = ALL_MARKS) -> Steps[list[Row]]:
        first, last = between
        if first == last:
            return _rows((yield from self._database.query(MARK, session, first, last)))
        return _rows((yield from self._scan(MARKS, session, first, id_after(last.time), None)))

    def cleared_at(self, session: str) -> Steps[int]:
        mark = yield from self.mark(session, _BEGINNING)
        return mark.written if mark else 0

    def write(self, session: str, change: Change) -> Steps[None]:
        yield from self._learn_ttl()
        marks_ttl = self.ttl + MARKS_OUTLIVE if self.ttl else UNSET_VALUE
        # In series, so a reader of a large change sees a beginning of it, and no holes.
        calls = [(PUT_MARK, (session, *mark, marks_ttl)) for mark in change.marks]
        for row in (*change.added, *change.edited):
            # An unset ttl leaves the table's default_time_to_live in force.
            calls.append((PUT_ROW, (session, *row, self._own_ttl or UNSET_VALUE)))
        index = {entry.body: (PUT_MARK, (session, *entry, marks_ttl)) for entry in change.by_id}
        for batch in in_batches(calls, db.size_of):
            # Index entries are small, and go with their rows so that they add no request.
            ids = (str(values[1]) for statement, values in batch if statement == PUT_ROW)
            yield from self._database.write([*batch, *(index[id] for id in ids if id in index)])

    def clear(self, session: str, at: int) -> Steps[None]:
        deletes = [(DELETE_ROWS, (at, session)), (DELETE_MARKS, (at, session))]
        cleared_at = (PUT_MARK, (session, _BEGINNING, "", at + 1, _CLEAR_REMEMBERED))
        return self._database.write([*deletes, cleared_at])

    def sessions(self, cursor: Any) -> Steps[tuple[list[str], Any]]:
        after = FIRST_TOKEN if cursor is None else cursor
        found = yield from TableScan(self._database, SESSIONS).page(after, _SESSIONS_PER_PAGE)
        is_full = len(found) == _SESSIONS_PER_PAGE
        return [session for session, _ in found], found[-1][1] if is_full else None

    def has_tables(self) -> Steps[bool]:
        return self._database.has_tables()

    def close(self) -> Steps[None]:
        return self._database.close()

    def _learn_ttl(self) -> Steps[None]:
        """Marks follow the default ttl of the rows' table, which is read once, on first use."""
        if not self._own_ttl:
            yield from self.identity()

    def _scan(
        self, statement: str, session: str, first: UUID, end: UUID, limit: int | None
    ) -> Steps[db.Rows]:
        start, stop = first.time, max(end.time, first.time + 1)

        def read(low: int, high: int, most: int) -> Steps[db.Rows]:
            ids = (
                first if low == start else row_id(low, 0),
                end if high == stop else row_id(high, 0),
            )
            return self._database.query(statement, session, *ids, most, page_size=1000)

        most = min(limit or db.ALL, db.ALL)
        return in_ranges(read, start, stop, most, descending=statement != OLDEST)


def _rows(found: db.Rows) -> list[Row]:
    return [Row(id, body, written or 0) for id, body, written in found]


class CassandraChatMemory(ChatMemory):
    """A factory of chat histories on Cassandra or Astra DB. It connects on first use.

    Args:
        connection: A credential, a driver `Session` that stays the caller's, or None for the
            session of `cassio.init()`.
        keyspace: It must exist. By default the connection's.
        table_name: Created if missing, with a second table whose name ends in `_marks`.
        cluster_kwargs: Arguments for the driver's `Cluster`, as objects or as plain JSON.
        serde: An `EncryptedSerializer` encrypts the messages. By default the memory takes the key
            of the checkpointer that it is given to, if that has one.
        ttl: How long each message lives after it is written.
        skip_unreadable: Log and skip a row that is not a message, instead of raising.
    """

    def __init__(
        self,
        connection: db.Connection = None,
        keyspace: str | None = None,
        table_name: str = "message_store",
        *,
        cluster_kwargs: ClusterKwargs = None,
        serde: SerializerProtocol | None = None,
        ttl: inputs.Duration | None = None,
        skip_unreadable: bool = False,
        _read_only: bool = False,
    ) -> None:
        name = clean_name(table_name, "table_name")
        marks = f"{name}_marks"
        if len(marks) > LONGEST_NAME:
            marks = f"{name[:33]}_{zlib.crc32(name.encode()):08x}_marks"
        tables = {
            "messages": Table(name, _COLUMNS, ("DESC",)),
            "marks": Table(marks, _COLUMNS, ("DESC",)),
        }
        self._database = db.Database(
            connection, keyspace, cluster_kwargs, tables, _STATEMENTS, _read_only
        )
        storage = CassandraChatBackend(self._database, name, ttl_seconds(ttl))
        super().__init__(storage, skip_unreadable, serde)

    def schema_cql(self) -> str:
        """The CQL that creates the tables, for a DBA. This does no I/O."""
        return self._database.schema_cql()
