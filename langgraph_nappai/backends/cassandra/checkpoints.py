"""A checkpointer's rows on Cassandra. An owner is a partition, so a batch is atomic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cassandra.query import UNSET_VALUE

from langgraph_nappai.backends.cassandra import index, thread_list
from langgraph_nappai.backends.cassandra.connection.database import Call, Database, size_of
from langgraph_nappai.backends.cassandra.connection.schema import Table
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
from langgraph_nappai.core import inputs
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.layout import in_batches

_LARGEST_ROW = 4 * 1024 * 1024
_LONGEST_SECTION = 16_001

_KEYS = "id, part, note, TTL(note), WRITETIME(note), WRITETIME(body)"
_RANGE = "id <= ? AND id >= ?"
_DELETE = "DELETE FROM {rows} USING TIMESTAMP ? WHERE owner = ?"
READ = f"SELECT {_KEYS}, body FROM {{rows}} WHERE owner = ? AND section = ? AND {_RANGE}"
READ_KEYS = f"SELECT {_KEYS} FROM {{rows}} WHERE owner = ? AND section = ? AND id >= ? LIMIT ?"
READ_SECTIONS = (
    "SELECT section, id, part, WRITETIME(body), body FROM {rows} "
    f"WHERE owner = ? AND section IN ? AND {_RANGE}"
)
PUT = (
    "UPDATE {rows} USING TIMESTAMP ? AND TTL ? SET note = ?, body = ? "
    "WHERE owner = ? AND section = ? AND id = ? AND part = ?"
)
ERASE = _DELETE
ERASE_BELOW = f"{_DELETE} AND section < ?"
DELETE_SECTION = f"{_DELETE} AND section = ?"
DELETE_UP_TO = f"{DELETE_SECTION} AND id <= ?"
DELETE_ID = f"{DELETE_SECTION} AND id = ?"
DELETE_PART = f"{DELETE_ID} AND part = ?"
PUT_SUMMARY = "UPDATE {threads} USING TIMESTAMP ? AND TTL ? SET summary = ? WHERE owner = ?"
DELETE_SUMMARY = "DELETE FROM {threads} USING TIMESTAMP ? WHERE owner = ?"
SHARED_KEYS = "SELECT id, note FROM {shared} PER PARTITION LIMIT 1"
READ_LEASES = "SELECT owner, holder, TTL(holder) FROM {locks} WHERE owner IN ?"
SWAP_LEASE = "UPDATE {locks} USING TTL ? SET holder = ? WHERE owner = ? IF holder = ?"
# Shared named states have a table of their own, of the same shape, so that they can be listed.
_FOR_SHARED = {
    cql: cql.replace("{rows}", "{shared}") for cql in (READ, READ_SECTIONS, PUT, DELETE_SECTION)
}
STATEMENTS = (
    *(READ, READ_KEYS, READ_SECTIONS, PUT, ERASE, ERASE_BELOW, DELETE_SECTION, DELETE_UP_TO),
    *(DELETE_ID, DELETE_PART, PUT_SUMMARY, DELETE_SUMMARY, SHARED_KEYS, READ_LEASES, SWAP_LEASE),
    *(*_FOR_SHARED.values(), *index.STATEMENTS, *thread_list.STATEMENTS),
)


def tables(prefix: str) -> dict[str, Table]:
    keys = {"owner": "text", "section": "text", "id": "text", "part": "text"}
    rows = (keys | {"note": "text", "body": "blob"}, ("ASC", "DESC", "ASC"))
    entry = {"name": "text", "member": "text", "detail": "text", "listed": "boolean"}
    return {
        "rows": Table(f"{prefix}_rows", *rows),
        "shared": Table(f"{prefix}_shared", *rows),
        "threads": Table(f"{prefix}_threads", {"owner": "text", "summary": "bigint"}),
        "index": Table(f"{prefix}_index", entry, ("ASC", "ASC")),
        "locks": Table(f"{prefix}_locks", {"owner": "text", "holder": "text"}),
    }


class CassandraBackend(Backend):
    # Long enough for the puts of a quick turn to share one read, and short enough to wait for.
    header_validity = 0.1
    pages_threads = has_exact_index = False

    def __init__(self, database: Database, expiring: bool) -> None:
        self._database = database
        self._index = index.Index(database, expiring)
        self._threads = thread_list.ThreadList(database, expiring)

    def read(
        self, owner: str, section: str, top: str, bottom: str, limit: int, cursor: Any = None
    ) -> Steps[tuple[list[Row], Any]]:
        values = (_partition(owner), section, top, bottom)
        found, cursor = yield from self._database.page(_on(owner, READ), values, limit, cursor)
        return [_row(*row) for row in found], cursor

    def read_keys(self, owner: str, section: str, bottom: str, limit: int) -> Steps[list[Row]]:
        found = yield from self._database.query(
            READ_KEYS, _partition(owner), section, bottom, limit
        )
        return [_row(*row) for row in found]

    def read_sections(
        self, owner: str, sections: Sequence[str], top: str, bottom: str, thorough: bool = False
    ) -> Steps[list[tuple[str, Row]]]:
        values = (_partition(owner), list(sections), top, bottom)
        found = yield from self._database.query(
            _on(owner, READ_SECTIONS), *values, page_size=5000, all_replicas=thorough
        )
        return [
            (section, Row(id, part, None, 0, at, body)) for section, id, part, at, body in found
        ]

    def write(self, owner: str, changes: Sequence[Change]) -> Steps[None]:
        key = _partition(owner)
        own = [change for change in changes if not isinstance(change, Indexed)]
        calls = [(_on(owner, cql), values) for one in own for cql, values in _calls(key, one)]
        if len(own) < len(changes):
            yield from self._index.write([one for one in changes if isinstance(one, Indexed)])
        if calls:
            yield from self._database.write(calls)

    def renew(self, owner: str, section: str, top: str, life: float) -> Steps[None]:
        cursor = None
        while True:
            rows, cursor = yield from self.read(owner, section, top, "", 64, cursor)
            # Only just above the old timestamp, so that a removal since then stands.
            puts = (Put(r.at + 1, section, r.id, r.part, r.note, r.body, life) for r in rows)
            for batch in in_batches((call for put in puts for call in _calls(owner, put)), size_of):
                yield from self._database.write(batch)
            if cursor is None:
                return

    def list_threads(self, before: Listed | None, limit: int) -> Steps[list[Listed]]:
        rows = yield from self._threads.rows()
        listed = (Listed(summary // 2, owner[1:], bool(summary % 2)) for owner, summary in rows)
        return sorted((one for one in listed if before is None or one < before), reverse=True)

    def list_shared(self) -> Steps[list[Row]]:
        found = yield from self._database.query(SHARED_KEYS)
        return [Row(id, "", note, 0, 0, None) for id, note in found]

    def read_index(self, name: str) -> Steps[dict[IndexEntry, int]]:
        return self._index.read(name)

    def page_index(
        self, names: Sequence[str], before: tuple[int, str] | None, limit: int
    ) -> Steps[list[IndexEntry]]:
        return self._index.page(names, before, limit)

    def has_threads(self) -> Steps[bool]:
        return self._threads.has_any()

    def read_leases(self, names: Sequence[str]) -> Steps[dict[str, tuple[str, int]]]:
        rows = yield from self._database.query(READ_LEASES, [_partition(THREAD + n) for n in names])
        # Written back, a TTL of 0 would mean for ever.
        return {owner[1:]: (text, life or 1) for owner, text, life in rows if text}

    def swap_lease(
        self, name: str, old: str | None, new: str | None, life: int
    ) -> Steps[str | None]:
        values = (life, new, _partition(THREAD + name), old)
        [(applied, *found)] = yield from self._database.query(SWAP_LEASE, *values)
        return new if applied else next(iter(found), None)

    def clock(self) -> Steps[int]:
        return self._database.server_time()

    def close(self) -> Steps[None]:
        return self._database.close()


def _row(id: str, part: str, note: Any, life: Any, noted: int, at: int, body: Any = None) -> Row:
    return Row(id, part, note, life, noted or at, body)


def _partition(owner: str) -> str:
    inputs.check_key(owner[1:], "thread_id")
    return THREAD + owner[1:]


def _on(owner: str, cql: str) -> str:
    return _FOR_SHARED[cql] if owner[0] == SHARED else cql


def _calls(key: str, change: Put | Delete | Erase | Summary) -> list[Call]:
    if isinstance(change, Put):
        at, section, id, part, note, body, life = change
        _check_size(change)
        cells = (UNSET_VALUE if note is None else note, UNSET_VALUE if body is None else body)
        return [(PUT, (at, math.ceil(life), *cells, key, section, id, part))]
    if isinstance(change, Delete):
        where = [one for one in change[1:4] if one is not None]
        cql = (DELETE_SECTION, DELETE_UP_TO if change.and_below else DELETE_ID, DELETE_PART)
        return [(cql[len(where) - 1], (change.at, key, *where))]
    partition = (change.at, key)
    if isinstance(change, Erase):
        is_whole = change == Erase(change.at)
        rows: Call = (ERASE, partition) if is_whole else (ERASE_BELOW, (*partition, change.below))
        return [rows, (DELETE_SUMMARY, partition)]
    if not change.stamp:
        return [(DELETE_SUMMARY, partition)]
    summary = 2 * change.stamp + change.unfinished
    return [(PUT_SUMMARY, (change.at, math.ceil(change.life), summary, key))]


def _check_size(put: Put) -> None:
    if len(put.id) > inputs.LONGEST_KEY // 4:
        inputs.check_key(put.id, "checkpoint_id")
    if len(put.section) > _LONGEST_SECTION:
        raise ValueError(
            f"checkpoint_ns has {len(put.section) - 1:,} characters, the limit is 16,000"
        )
    if put.body and len(put.body) > _LARGEST_ROW:
        size = f"{len(put.body):,} bytes, the limit is {_LARGEST_ROW:,}"
        raise ValueError(f"this list of channels takes {size}")
