"""Puts, deletes and TTL refreshes. An item's rows change in one write, so it is whole or absent."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.cassandra.connection.database import Call, Database
from langgraph_nappai.core.errors import OutdatedError
from langgraph_nappai.core.steps import Steps, retrying, together
from langgraph_nappai.format.serializer import DEFAULT
from langgraph_nappai.store import directory, header, reading, records
from langgraph_nappai.store.records import ITEM, VALUE, VECTORS, Entry, Namespace, Record
from langgraph_nappai.store.table import Partition

_SLICE = 500  # changes that are written between two looks at the header


class Change(NamedTuple):
    namespace: Namespace
    key: str
    value: bytes | None  # JSON, or None to delete
    ttl: int = 0  # microseconds
    texts: Sequence[str] = ()  # what its vectors are made of
    vectors: bytes = b""
    serde: SerializerProtocol = DEFAULT
    times: tuple[int, int] | None = None  # when a copy's original was created and updated


def apply(database: Database, changes: Iterable[Change]) -> Steps[None]:
    """Store changes, of which no two name the same item."""
    by_namespace: dict[Namespace, list[Change]] = defaultdict(list)
    for change in changes:
        by_namespace[change.namespace].append(change)

    def in_slices(partition: Partition, some: list[Change]) -> Steps[None]:
        for start in range(0, len(some), _SLICE):
            yield from retrying(lambda: _apply(partition, some[start : start + _SLICE]))  # noqa: B023

    writes = (in_slices(Partition(database, name), some) for name, some in by_namespace.items())
    yield from together(writes, reading.WIDTH)


def _apply(partition: Partition, changes: list[Change]) -> Steps[None]:
    database = partition.database
    places = [(change.namespace, records.slot_of(change.key)) for change in changes]
    stored = reading.read(database, places, with_expired=True)  # a refresh may be on its way
    before, found = yield from together([header.read(partition), stored])
    now = yield from database.server_time()
    stamp = before.next_stamp(now, *(record.entry.written for record in found.values()))
    pieces: list[list[Call]] = []
    groups: list[list[Call]] = []
    for change, place in zip(changes, places, strict=True):
        old = found[place].entry if place in found else None
        if change.value is not None:
            record = _record(change, change.value, old, stamp, now)
            pieces += _pieces(partition, record, now)
            groups.append(_rows(partition, record, old, now))
        elif old:
            rows = [partition.delete(one, old.slot, stamp) for one in (ITEM, VALUE, VECTORS)]
            groups.append(rows + _drop_pieces(partition, [old], stamp))
    if not groups:
        return
    each = [header.new_token(partition, stamp)]
    if not before.is_listed:
        yield from directory.add(partition, stamp)
        each.append(header.mark_listed(partition, stamp))
    yield from partition.write(pieces)
    yield from partition.write(groups, each)
    after = yield from header.read(partition)
    if after.floor > before.floor:
        raise OutdatedError("the namespace was deleted again and again while it was written")
    yield from header.publish(partition, after)


def refresh(database: Database, entries: Iterable[Entry], are_current: bool) -> Steps[None]:
    """Start the TTL of items anew. `are_current` is False for entries that come from a cache."""
    now = yield from database.server_time()
    due = {reading.place_of(entry): entry for entry in entries if _is_due(entry, now)}
    if not due:
        return
    latest = list(due.values())
    if not are_current:
        latest = [record.entry for record in (yield from reading.read(database, due)).values()]
    yield from together((_refresh(database, entry, now) for entry in latest), reading.WIDTH)
    for entry in due.values():
        entry.expires = _expiry(entry.ttl, now)  # so that a cached entry is not due again


def _refresh(database: Database, entry: Entry, now: int) -> Steps[None]:
    if not _is_due(entry, now):
        return
    partition = Partition(database, entry.namespace)
    renewed = dataclasses.replace(entry, written=entry.written + 1, expires=_expiry(entry.ttl, now))
    if renewed.expires <= entry.kept_until:
        yield from database.write([_entry_row(partition, renewed, now)])
    else:
        renewed.kept_until = now + 2 * entry.ttl
        found = yield from reading.read(database, [reading.place_of(entry)], VALUE, VECTORS)
        for stored, parts in found.values():
            if stored.version == entry.version:
                record = Record(renewed, parts)
                yield from partition.write(_pieces(partition, record, now))
                yield from database.write(_rows(partition, record, None, now))
    if not entry.is_live((yield from database.server_time())):  # a cache may have it as expired
        yield from header.publish(partition, (yield from header.read(partition)))


def _is_due(entry: Entry, now: int) -> bool:
    return bool(entry.ttl) and entry.expires < now + entry.ttl


def _expiry(ttl: int, now: int) -> int:
    """One percent late, so that an item that is read all the time is seldom written."""
    return now + ttl + ttl // 100


def _record(change: Change, value: bytes, old: Entry | None, stamp: int, now: int) -> Record:
    count = len(change.texts)
    created, updated = change.times or (old.created if old and old.is_live(now) else stamp, stamp)
    entry = Entry(
        change.namespace,
        records.slot_of(change.key),
        version=os.urandom(records.VERSION_BYTES),
        key=change.key,
        created=created,
        updated=updated,
        written=stamp,
        size=len(value),
        vectors=count,
        dims=count and len(change.vectors) // (4 * count),
    )
    if change.ttl:
        # The rows are kept twice as long, so that most refreshes write only the entry.
        entry.ttl, entry.kept_until = change.ttl, now + 2 * change.ttl
        entry.expires = _expiry(change.ttl, now)
    return Record.of(entry, {VALUE: value, VECTORS: change.vectors}, change.serde)


def _server_ttl(entry: Entry, now: int) -> int:
    """Seconds. Readers go by `expires`; the rows last longer, and all of them equally long.

    The server settles two writes with one timestamp by their expiry, then by their bytes. So
    every row of an item falls to the same write.
    """
    return entry.kept_until and (entry.kept_until - now) // 1_000_000 + 2


def _entry_row(partition: Partition, entry: Entry, now: int) -> Call:
    ttl = _server_ttl(entry, now)
    return partition.insert(ITEM, entry.slot, entry.encode(), entry.written, ttl)


def _rows(partition: Partition, record: Record, old: Entry | None, now: int) -> list[Call]:
    """The one write that makes a record the item. Its further pieces must be stored already."""
    entry = record.entry
    ttl = _server_ttl(entry, now)
    rows = [_entry_row(partition, entry, now)]
    for section, part in record.parts.items():
        if part or (old and old.size_of(section)):
            body = entry.version + part[: records.PIECE_BYTES]
            rows.append(partition.insert(section, entry.slot, body, entry.written, ttl))
    return rows + _drop_pieces(partition, [entry, old] if old else [entry], entry.written - 1)


def _pieces(partition: Partition, record: Record, now: int) -> list[list[Call]]:
    entry = record.entry
    ttl = _server_ttl(entry, now)
    return [
        [partition.insert(records.overflow(section), slot, piece, entry.written, ttl)]
        for section, part in record.parts.items()
        for slot, offset in entry.pieces(section)
        for piece in [part[offset : offset + records.PIECE_BYTES]]
    ]


def _drop_pieces(partition: Partition, versions: list[Entry], stamp: int) -> list[Call]:
    """Only where there are pieces, as many range tombstones slow a partition's writes."""
    slot = versions[0].slot
    return [
        partition.delete_between(records.overflow(section), slot, slot + b"\xff" * 25, stamp)
        for section in (VALUE, VECTORS)
        if any(entry.pieces(section) for entry in versions)
    ]
