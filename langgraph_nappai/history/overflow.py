"""A message too large for one row: a shortened message in the row, and the whole in chunks.

The chunks are stored in the table of marks, with ids of time 0, which no listing returns.
"""

from __future__ import annotations

import hashlib
import json
from uuid import UUID

from langgraph_nappai.history import parts, rows
from langgraph_nappai.history.backend import Row

_CHUNK_BYTES = 1024 * 1024  # bytes
_CHUNKED_PREFIX = '{"pieces": '
# Cassandra compares these bytes as signed, so the ids sort below all that format 1 reads.
_BELOW_MARKS = 0x80 << 48


def split(row: Row, largest: int) -> tuple[Row, list[Row]]:
    """The row to store, and its chunks."""
    if len(row.body) <= largest:
        return row, []
    short = parts.shortened(rows.decode(row, ""), largest - 4096)
    short.additional_kwargs = {**short.additional_kwargs, rows.PLACEHOLDER: True}
    texts = [row.body[at : at + _CHUNK_BYTES] for at in range(0, len(row.body), _CHUNK_BYTES)]
    # The name follows the content, so an edit that fails halfway leaves the old message whole.
    name = _name(row)
    body = json.dumps({"pieces": [name, len(texts)], **json.loads(rows.encode(short, "a message"))})
    stored = row._replace(body=body)
    return stored, [Row(*one, row.written) for one in zip(chunk_ids(stored), texts, strict=True)]


def chunk_ids(stored: Row) -> list[UUID]:
    if not (stored.body or "").startswith(_CHUNKED_PREFIX):
        return []
    try:
        name, count = json.loads(stored.body)["pieces"]
        first = int(name, 16)
        return [rows.row_id(0, _BELOW_MARKS | (first + n) % 2**48) for n in range(min(count, 99))]
    except (TypeError, ValueError):
        return []  # decoding the row will say what is wrong with it


def joined(stored: Row, texts: list[str]) -> Row:
    whole = stored._replace(body="".join(texts))
    is_intact = _name(whole) == json.loads(stored.body)["pieces"][0]
    return whole if is_intact else stored._replace(body=rows.DAMAGED)


def _name(row: Row) -> str:
    return hashlib.blake2b(
        row.id.bytes + row.body.encode(errors="replace"), digest_size=12
    ).hexdigest()
