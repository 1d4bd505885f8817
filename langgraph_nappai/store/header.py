"""A namespace's header: three rows by which its writers, readers and cleaners agree.

- `token` changes after every write, so a reader that finds it unchanged may use its cache.
- `listed` says that the namespace is in the directory.
- `floor` says that rows up to some write timestamp may be deleted in bulk. A writer that finds
  it changed after its write cannot know that its rows were spared, and writes them again.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from langgraph_nappai.backends.cassandra.connection.database import Call
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.layout import MARKER_LIFE
from langgraph_nappai.store.records import HEADER
from langgraph_nappai.store.table import Partition

_TOKEN, _LISTED, _FLOOR = b"token", b"listed", b"floor"
# Writes are stamped in steps of this many microseconds. A TTL refresh uses the stamps between,
# so that it never wins over a put or a delete.
_STAMP_STEP = 100


class Header(NamedTuple):
    token: bytes | None  # None for a namespace without items
    is_listed: bool
    floor: int
    written: int  # the latest write timestamp among its rows

    def next_stamp(self, now: int, *after: int) -> int:
        """A write timestamp that follows all that was read, whatever the clocks say."""
        return (max(now, self.written, *after) // _STAMP_STEP + 1) * _STAMP_STEP


def read(partition: Partition) -> Steps[Header]:
    rows = yield from partition.header_rows()
    floor = rows[_FLOOR].written if _FLOOR in rows else 0
    return Header(
        token=rows[_TOKEN].body if _TOKEN in rows else None,
        is_listed=_LISTED in rows and rows[_LISTED].written > floor,
        floor=floor,
        written=max((cell.written for cell in rows.values()), default=0),
    )


def new_token(partition: Partition, stamp: int) -> Call:
    return partition.insert(HEADER, _TOKEN, os.urandom(16), stamp)


def mark_listed(partition: Partition, stamp: int) -> Call:
    return partition.insert(HEADER, _LISTED, b"1", stamp)


def raise_floor(partition: Partition, stamp: int) -> Call:
    """Announce deletes at `stamp`. The row is stamped later, to outlive them."""
    return partition.insert(HEADER, _FLOOR, b"1", stamp + 1, MARKER_LIFE)


def publish(partition: Partition, header: Header) -> Steps[None]:
    """Outdate every cache, given a header that was read after the change had landed.

    The token that went with the change is not enough: it may have lost to another writer's.
    """
    stamp = header.next_stamp((yield from partition.database.server_time()))
    yield from partition.database.write([new_token(partition, stamp)])
