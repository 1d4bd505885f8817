"""Deleting in bulk. Each delete is announced by a floor, so that a put in flight is not lost."""

from __future__ import annotations

from itertools import pairwise

from langgraph_nappai.backends.cassandra.connection.database import Database
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.store import directory, header
from langgraph_nappai.store.records import HEADER, ITEM, Namespace
from langgraph_nappai.store.table import FIRST_SLOT, LAST_SLOT, Partition


def erase(database: Database, prefix: Namespace) -> Steps[None]:
    """Delete a namespace and all below it."""
    names = [prefix, *(yield from directory.below(database, prefix))]
    yield from together(_erase(Partition(database, name)) for name in names)


def _erase(partition: Partition) -> Steps[None]:
    database = partition.database
    before = yield from header.read(partition)
    stamp = before.next_stamp((yield from database.server_time()))
    calls = [header.raise_floor(partition, stamp), partition.delete_from(HEADER, stamp)]
    yield from database.write(calls)
    after = yield from header.read(partition)
    if after.token is None:
        yield from directory.remove(partition, stamp)
    else:  # another worker has written meanwhile
        yield from header.publish(partition, after)


def compact(partition: Partition, found: header.Header) -> Steps[None]:
    """Cover the tombstones between the items with one range each, or drop an empty namespace.

    The server counts a range as two tombstones, however many it covers.
    """
    database = partition.database
    stamp = found.next_stamp((yield from database.server_time()))
    yield from database.write([header.raise_floor(partition, stamp)])
    slots: list[bytes] = []
    yield from partition.scan(ITEM, lambda rows: slots.extend(slot for slot, _ in rows))
    if slots:
        gaps = pairwise([FIRST_SLOT, *slots, LAST_SLOT])
        yield from partition.write([[partition.delete_between(ITEM, *gap, stamp)] for gap in gaps])
    else:
        yield from database.write([partition.delete_from(HEADER, stamp)])
        yield from directory.remove(partition, stamp)
