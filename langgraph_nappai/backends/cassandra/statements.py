"""A checkpointer's tables on Cassandra, and the CQL for its rows."""

from __future__ import annotations

import math

from cassandra.query import UNSET_VALUE

from langgraph_nappai.backends.cassandra import index
from langgraph_nappai.backends.cassandra.connection.database import Call
from langgraph_nappai.backends.cassandra.connection.scans import by_token
from langgraph_nappai.backends.cassandra.connection.schema import Table
from langgraph_nappai.backends.stored.rows import SHARED, THREAD, Change, Put

_KEYS = "id, part, note, TTL(note), WRITETIME(note), WRITETIME(body)"
_RANGE = "id <= ? AND id >= ?"
_DELETE = "DELETE FROM {rows} USING TIMESTAMP ? WHERE owner = ?"
READ = f"SELECT {_KEYS}, body FROM {{rows}} WHERE owner = ? AND section = ? AND {_RANGE}"
READ_KEYS = f"SELECT {_KEYS} FROM {{rows}} WHERE owner = ? AND section = ? AND id > ? AND id <= ?"
READ_SECTIONS = (
    "SELECT section, id, part, note, WRITETIME(body), body FROM {rows} "
    f"WHERE owner = ? AND section IN ? AND {_RANGE}"
)
READ_BODIES = f"SELECT section, body FROM {{rows}} WHERE owner = ? AND section IN ? AND {_RANGE}"
PUT = (
    "UPDATE {rows} USING TIMESTAMP ? AND TTL ? SET note = ?, body = ? "
    "WHERE owner = ? AND section = ? AND id = ? AND part = ?"
)
DELETE_BETWEEN = f"{_DELETE} AND section > ? AND section < ?"
DELETE_SECTION = f"{_DELETE} AND section = ?"
DELETE_UP_TO = f"{DELETE_SECTION} AND id <= ?"
DELETE_ID = f"{DELETE_SECTION} AND id = ?"
DELETE_PART = f"{DELETE_ID} AND part = ?"
DELETE_PARTS = f"{DELETE_ID} AND part > ? AND part < ?"
PUT_SUMMARY = "UPDATE {threads} USING TIMESTAMP ? AND TTL ? SET summary = ? WHERE owner = ?"
DELETE_SUMMARY = "DELETE FROM {threads} USING TIMESTAMP ? WHERE owner = ?"
SUMMARIES = by_token("SELECT owner, summary FROM {threads}", "owner")
OWNERS = by_token("SELECT DISTINCT owner FROM {rows}", "owner")
SHARED_KEYS = by_token("SELECT id, note FROM {shared}", "owner", "PER PARTITION LIMIT 1")
# Shared named states have a table of their own, of the same shape, so that they can be listed.
_FOR_SHARED = {
    cql: cql.replace("{rows}", "{shared}") for cql in (READ, READ_BODIES, PUT, DELETE_SECTION)
}
STATEMENTS = (
    *(READ, READ_KEYS, READ_SECTIONS, READ_BODIES, PUT),
    *(DELETE_BETWEEN, DELETE_SECTION, DELETE_UP_TO),
    *(DELETE_ID, DELETE_PART, DELETE_PARTS, PUT_SUMMARY, DELETE_SUMMARY, SHARED_KEYS),
    *(*_FOR_SHARED.values(), *index.STATEMENTS, SUMMARIES, OWNERS),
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
    }


def located(owner: str, cql: str) -> tuple[str, str]:
    """The statement for this owner's table, and its partition there."""
    return _FOR_SHARED[cql] if owner[0] == SHARED else cql, THREAD + owner[1:]


def call_for(owner: str, change: Change, at: int) -> Call:
    """A removal is stamped just below `at`, so that it spares what is put along with it."""
    if isinstance(change, Put):
        cql, key = located(owner, PUT)
        cells = (UNSET_VALUE if cell is None else cell for cell in (change.note, change.body))
        place = key, change.section, change.id, change.part
        return cql, (at, math.ceil(change.life), *cells, *place)
    where = [one for one in (change.section, change.id, change.part) if one is not None]
    forms = (DELETE_SECTION, DELETE_UP_TO if change.and_below else DELETE_ID, DELETE_PART)
    cql, key = located(owner, forms[len(where) - 1])
    return cql, (at - 1, key, *where)
