"""Laying a frozen database out, with as much life left in each row as when it was frozen."""

import contextlib
import gzip
import json
import sqlite3
import time
import uuid
from pathlib import Path

from langgraph_nappai import (
    CassandraChatMemory,
    CassandraCheckpointer,
    SqliteChatMemory,
    SqliteCheckpointer,
)
from tests.support.tables import cell_from_json

FIXTURES = Path(__file__).parent / "0.2"


def unpacked(name):
    return gzip.decompress((FIXTURES / f"{name}.gz").read_bytes())


class InSqlite(contextlib.ExitStack):
    """Each saver and memory is new, and is closed at the end."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def saver(self, **options):
        return self.enter_context(SqliteCheckpointer(self.path, **options))

    def memory(self, **options):
        return self.enter_context(SqliteChatMemory(self.path, **options))

    def lay_out(self, name="sqlite"):
        self.path.write_bytes(unpacked(f"{name}.db"))
        age = time.time() - json.loads(unpacked("sqlite.expected.json"))["frozen_at"]
        with contextlib.closing(sqlite3.connect(self.path)) as db, db:
            tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name != ?"
            for (table,) in db.execute(tables, ["nappai_schema"]).fetchall():
                db.execute(f"UPDATE {table} SET expires = expires + ? WHERE expires", [age])
        return self


class InCassandra(contextlib.ExitStack):
    """Each saver and memory is new. They are closed at the end, and the tables are dropped."""

    def __init__(self, keyspace):
        super().__init__()
        self.keyspace, self.prefix = keyspace, f"released{uuid.uuid4().hex[:8]}"
        self._where = keyspace.session, keyspace.name
        self.callback(self._drop)

    def saver(self, **options):
        return self.enter_context(CassandraCheckpointer(*self._where, self.prefix, **options))

    def memory(self, **options):
        made = CassandraChatMemory(*self._where, f"{self.prefix}_chat", **options)
        return self.enter_context(made)

    def memory_identity(self):
        """How a `mirrored` note names the chat memory."""
        session, keyspace = self._where
        query = "SELECT id FROM system_schema.tables WHERE keyspace_name = %s AND table_name = %s"
        [(id,)] = session.execute(query, [keyspace, f"{self.prefix}_chat"])
        return f"{keyspace}.{self.prefix}_chat:{id}"

    def lay_out(self):
        session, keyspace = self._where
        dump = json.loads(unpacked("cassandra.json"))
        for statement in dump["schema"]:
            session.execute(statement.replace("KEYSPACE", keyspace).replace("PREFIX", self.prefix))
        # With the old table's name in its notes, each thread would refill its transcript.
        old, new = dump["memory"], self.memory_identity()
        for table, rows in dump["tables"].items():
            for row in rows:
                key = [cell_from_json(value) for value in row["key"].values()]
                where = " AND ".join(f"{column} = ?" for column in row["key"])
                for column, (value, written, ttl) in row["cells"].items():
                    value = value.replace(old, new) if column == "note" else cell_from_json(value)
                    update = session.prepare(
                        f"UPDATE {keyspace}.{self.prefix}{table} USING TIMESTAMP ? AND TTL ? "
                        f"SET {column} = ? WHERE {where}"
                    )
                    # One at a time, as the driver refuses a request behind a few large ones.
                    session.execute(update, [written, ttl or 0, value, *key])
        return self

    def _drop(self):
        session, keyspace = self._where
        for table in self.keyspace.tables(self.prefix):
            session.execute(f"DROP TABLE {keyspace}.{table}")
