"""The tables of LangGraph's own stores, and copying items from one store to another.

Their API gives no vectors, and matches a prefix as text, so that "ana" takes in "anabel".
"""

from __future__ import annotations

import base64
import json
import sqlite3
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core.clock import now
from langgraph_nappai.format.serializer import dump_whole, encrypts, load_whole
from langgraph_nappai.store.items import AT_ONCE, Items, Name, StoredItem
from langgraph_nappai.store.records import Namespace

_SEALED = "nappai_encrypted"  # the one key of a value that stands for an item and its vectors
_MINUTE = 60_000_000
_COLUMNS = "prefix, key, value, created_at, updated_at, ttl_minutes, expires_at"
_UNDER = "(prefix = ? OR substr(prefix, 1, ?) = ?)"


def copy_items(source: Items, target: Items) -> int:
    """Of two versions of an item, the later one stands. Return how many were written."""
    known, count = target.times(()), 0
    newer = (one for one in source.read(()) if one.updated > known.get(one[:2], -1))
    while some := list(islice(newer, AT_ONCE)):
        target.write(some)
        count += len(some)
    return count


class PostgresItems:
    """It only reads and erases. The vectors go with their items, by a foreign key."""

    def __init__(self, connection: Any) -> None:
        self._db = connection

    def exist(self) -> bool:
        return bool(self._db.execute("SELECT to_regclass('store_migrations')").fetchone()[0])

    def times(self, prefix: Namespace) -> dict[Name, int]:
        return {one[:2]: one.updated for one in self.read(prefix)}

    def read(self, prefix: Namespace) -> Iterator[StoredItem]:
        columns = _COLUMNS.replace("value", "convert_to(value::text, 'UTF8')")
        return _live(self._execute(f"SELECT {columns} FROM store", prefix))

    def write(self, items: Sequence[StoredItem]) -> None:
        raise TypeError("LangGraph's PostgresStore is restored with pg_restore")

    def erase(self, prefix: Namespace) -> None:
        self._execute("DELETE FROM store", prefix)

    def _execute(self, sql: str, prefix: Namespace) -> Any:
        return self._db.execute(f"{sql} WHERE {_UNDER.replace('?', '%s')}", _under(prefix))


class SqliteItems:
    def __init__(self, connection: sqlite3.Connection, serde: SerializerProtocol) -> None:
        self._db = connection
        self._serde = serde

    def exist(self) -> bool:
        return self._has("store_migrations")

    def times(self, prefix: Namespace) -> dict[Name, int]:
        found = self._rows(prefix, _COLUMNS.replace("value", "x''")) if self.exist() else ()
        return {one[:2]: one.updated for one in found}

    def read(self, prefix: Namespace) -> Iterator[StoredItem]:
        has_vectors = self._has("store_vectors")
        for item in self._rows(prefix, _COLUMNS.replace("value", "CAST(value AS BLOB)")):
            if item.value.startswith(f'{{"{_SEALED}"'.encode()):
                kind, text = json.loads(item.value)[_SEALED]
                opened = load_whole(self._serde, (kind, base64.b64decode(text)))
                value, vectors = ormsgpack.unpackb(opened)
                yield item._replace(value=value, vectors=vectors)
            else:
                sql = "SELECT embedding FROM store_vectors WHERE prefix = ? AND key = ?"
                name = ".".join(item.namespace), item.key
                found = self._db.execute(sql, name) if has_vectors else ()
                yield item._replace(vectors=[one for (one,) in found], is_langgraphs=True)

    def write(self, items: Sequence[StoredItem]) -> None:
        from langgraph.store.sqlite import SqliteStore

        if not (self.exist() and self._has("store_vectors")):
            SqliteStore(self._db).setup()
            self._db.executescript(SqliteStore.VECTOR_MIGRATIONS[0])
        with self._db:
            for item in items:
                is_plain = item.is_langgraphs or not encrypts(self._serde)
                self._insert(item if is_plain else self._sealed(item))

    def erase(self, prefix: Namespace) -> None:
        self._db.execute("PRAGMA secure_delete = ON")
        with self._db:
            for table in filter(self._has, ("store_vectors", "store")):
                self._db.execute(f"DELETE FROM {table} WHERE {_UNDER}", _under(prefix))

    def _insert(self, item: StoredItem) -> None:
        name = ".".join(item.namespace), item.key
        life = (item.ttl / _MINUTE, _text(item.expires)) if item.ttl else (None, None)
        self._db.execute(
            f"INSERT OR REPLACE INTO store ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)",
            (*name, item.value, _text(item.created), _text(item.updated), *life),
        )
        self._db.execute("DELETE FROM store_vectors WHERE prefix = ? AND key = ?", name)
        self._db.executemany(
            "INSERT INTO store_vectors (prefix, key, field_name, embedding) VALUES (?, ?, ?, ?)",
            [(*name, f"{number:06}", vector) for number, vector in enumerate(item.vectors)],
        )

    def _sealed(self, item: StoredItem) -> StoredItem:
        kind, data = dump_whole(self._serde, ormsgpack.packb([item.value, item.vectors]))
        value = json.dumps({_SEALED: [kind, base64.b64encode(data).decode()]})
        return item._replace(value=value.encode(), vectors=())

    def _rows(self, prefix: Namespace, columns: str) -> Iterator[StoredItem]:
        return _live(
            self._db.execute(f"SELECT {columns} FROM store WHERE {_UNDER}", _under(prefix))
        )

    def _has(self, table: str) -> bool:
        found = self._db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,))
        return bool(found.fetchall())


def _under(prefix: Namespace) -> tuple[str, int, str]:
    start = "".join(f"{label}." for label in prefix)
    return start[:-1], len(start), start


def _live(rows: Any) -> Iterator[StoredItem]:
    for prefix, key, value, created, updated, minutes, expires in rows:
        life = (round(minutes * _MINUTE), _stamp(expires)) if minutes and expires else (0, 0)
        if not life[0] or life[1] > now():
            namespace = tuple(prefix.split("."))
            yield StoredItem(namespace, key, value, _stamp(created), _stamp(updated), *life)


def _stamp(given: str | datetime) -> int:
    moment = datetime.fromisoformat(given) if isinstance(given, str) else given
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)


def _text(stamp: int) -> str:
    return f"{datetime.fromtimestamp(stamp / 1e6, UTC):%Y-%m-%d %H:%M:%S.%f}"
