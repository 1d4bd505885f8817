"""The checkpointer's tables, statements and row bodies. docs/stored-format.md explains them."""

from __future__ import annotations

from typing import Any, NamedTuple

import ormsgpack

from langgraph_nappai.cassandra.piece_cache import PieceCache, as_blob
from langgraph_nappai.cassandra.schema import Table
from langgraph_nappai.checkpoint.pieces import Value
from langgraph_nappai.checkpoint.records import Record, Writes

FORMAT = 2
STATE_FORMAT = 1
LARGEST_STATE = 128 * 1024 * 1024
LARGEST_ROW = 4 * 1024 * 1024
MARKER_LIFE = 86400  # seconds that a delete is remembered, far more than any clock is off by

# In a thread's partition, sections below STATES hold checkpoints ("c") and their pieces ("p").
STATES = "s"
# Facts about the thread sort ahead of its root checkpoints, so one query gets both.
FACTS, ANY_ID = "\U0010ffff", "\U0010fffe"
# The parts of a checkpoint id. The record sorts last, so whoever has read it has read the rest.
HIDDEN, CHILD, WRITES, RECORD = "h", "n", "w", "z"


def tables(prefix: str) -> dict[str, Table]:
    keys = {"owner": "text", "section": "text", "id": "text", "part": "text"}
    rows = (keys | {"note": "text", "body": "blob"}, ("ASC", "DESC", "ASC"))
    listing = {"name": "text", "member": "text", "detail": "text", "listed": "boolean"}
    return {
        "rows": Table(f"{prefix}_rows", *rows),
        "shared": Table(f"{prefix}_shared", *rows),
        "threads": Table(f"{prefix}_threads", {"owner": "text", "summary": "bigint"}),
        "index": Table(f"{prefix}_index", listing, ("ASC", "ASC")),
        "locks": Table(f"{prefix}_locks", {"owner": "text", "holder": "text"}),
    }


STATEMENTS: list[str] = []


def statement(cql: str) -> str:
    """Have `cql` prepared when a checkpointer connects."""
    STATEMENTS.append(cql)
    return cql


_KEYS = "id, part, note, TTL(note), WRITETIME(note), WRITETIME(body)"


class RowStatements(NamedTuple):
    read: str
    put: str
    drop_section: str


def _for_table(table: str) -> RowStatements:
    return RowStatements(
        statement(
            f"SELECT {_KEYS}, body FROM {table} "
            " WHERE owner = ? AND section = ? AND id <= ? AND id >= ?"
        ),
        statement(
            f"UPDATE {table} USING TIMESTAMP ? AND TTL ? SET note = ?, body = ? "
            "WHERE owner = ? AND section = ? AND id = ? AND part = ?"
        ),
        statement(f"DELETE FROM {table} USING TIMESTAMP ? WHERE owner = ? AND section = ?"),
    )


ROWS, SHARED = _for_table("{rows}"), _for_table("{shared}")
_DELETE = "DELETE FROM {rows} USING TIMESTAMP ? WHERE owner = ?"
PROBE = statement(
    f"SELECT {_KEYS} FROM {{rows}} WHERE owner = ? AND section = 'c' AND id >= ? LIMIT ?"
)
READ_PIECES = statement(
    "SELECT body FROM {rows} WHERE owner = ? AND section = ? AND id <= ? AND id > ?"
)
DROP_ALL = statement(_DELETE)
DROP_CHECKPOINTS = statement(f"{_DELETE} AND section < '{STATES}'")
DROP_UP_TO = statement(f"{_DELETE} AND section = ? AND id <= ?")
DROP_ID = statement(f"{_DELETE} AND section = ? AND id = ?")
DROP_PART = statement(f"{_DELETE} AND section = ? AND id = ? AND part = ?")
PUT_THREAD = statement(
    "UPDATE {threads} USING TIMESTAMP ? AND TTL ? SET summary = ? WHERE owner = ?"
)
DROP_THREAD = statement("DELETE FROM {threads} USING TIMESTAMP ? WHERE owner = ?")
ALL_THREADS = statement("SELECT owner, summary FROM {threads}")


def owner_key(name: str) -> str:
    return f"t{name}"  # a partition key must not be empty, but a thread id may be


def section_of(ns: str) -> str:
    return f"c{ns}"


def life_of(ttl: int) -> int:
    """How long rows live. It is longer than the thread, which is renewed once per `ttl`."""
    return 2 * ttl + 3 if ttl else 0


def _pack_value(value: Value | None) -> Any:
    if value is None or value.piece is None:
        return value and (value.type, value.edge)
    return value.type, value.edge, value.piece.chain.id, value.piece.end, value.piece.nonce


def _unpack_value(packed: list[Any], pieces: PieceCache) -> Value:
    type_, edge, *address = packed
    return Value(type_, as_blob(edge), pieces.at(*address) if address else None)


def pack_record(record: Record) -> bytes:
    return ormsgpack.packb(
        (
            record.parent_id,
            record.stamp,
            _pack_value(record.body),
            _pack_value(record.metadata),
            {name: (version, _pack_value(v)) for name, (version, v) in record.channels.items()},
            record.replays,
            record.anchor,
            record.run_id,
            record.scheduled,
            _pack_value(record.thread_metadata),
            record.grant,
            record.fence_stamp,
        )
    )


def unpack_record(id: str, data: bytes, pieces: PieceCache) -> Record:
    parent, stamp, body, metadata, channels, replays, anchor, *rest = ormsgpack.unpackb(data)
    run_id, scheduled, gathered, *fencing = rest
    return Record(
        id,
        parent,
        stamp,
        _unpack_value(body, pieces),
        _unpack_value(metadata, pieces),
        {
            name: (version, v and _unpack_value(v, pieces))
            for name, (version, v) in channels.items()
        },
        replays,
        anchor and tuple(anchor),
        run_id,
        scheduled,
        gathered and _unpack_value(gathered, pieces),
        *fencing,
    )


def pack_writes(writes: Writes) -> bytes:
    return ormsgpack.packb((*writes[:4], _pack_value(writes.payload), writes.grant))


def unpack_writes(data: bytes, pieces: PieceCache) -> Writes:
    stamp, task_id, task_path, trouble, payload, *grant = ormsgpack.unpackb(data)
    return Writes(stamp, task_id, task_path, trouble, _unpack_value(payload, pieces), *grant)
