"""What the table of marks holds: notes on rows, and an index from message ids to rows."""

from __future__ import annotations

import hashlib
import json
from typing import Any
from uuid import UUID

from langgraph_nappai.core.errors import check_format, damaged
from langgraph_nappai.history.backend import Row
from langgraph_nappai.history.rows import row_id

FORMAT = 1
# With the time 0, these ids sort below all that format 1 reads, and apart from those of chunks.
_INDEX = 0x81 << 48


def read(mark: Row) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(mark.body)
        check_format(fields["format"], FORMAT, "this transcript")
    except (ValueError, KeyError, TypeError):
        raise damaged("a mark of a transcript cannot be read") from None
    return fields


def index_id(message_id: str) -> UUID:
    """Two messages may share it, so a reader checks the row that the entry names."""
    hashed = hashlib.blake2b(message_id.encode(errors="surrogatepass"), digest_size=6)
    return row_id(0, _INDEX | int.from_bytes(hashed.digest()))


def index_entry(row: Row, known_id: str | None = None) -> Row | None:
    id = known_id or message_id(row)
    return Row(index_id(id), str(row.id), row.written) if id else None


def message_id(row: Row) -> str | None:
    try:
        id = json.loads(row.body)["data"]["id"]
    except (TypeError, ValueError, KeyError, RecursionError):
        return None  # decoding the row will say what is wrong with it
    return str(id) if id else None
