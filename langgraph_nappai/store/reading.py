"""Reading items whole: an entry and its parts come from one request, and must share a version."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from langgraph_nappai.backends.cassandra.connection.database import Database
from langgraph_nappai.core.errors import OutdatedError
from langgraph_nappai.core.steps import Steps, retrying, together
from langgraph_nappai.store.records import ITEM, VERSION_BYTES, Entry, Namespace, Record, overflow
from langgraph_nappai.store.table import MOST_ROWS, Partition

Place: TypeAlias = tuple[Namespace, bytes]  # with the item's slot

WIDTH = 100  # requests that are in flight at once
_TRIES_AT_QUORUM = 5


def read(
    database: Database,
    places: Iterable[Place],
    *sections: str,
    width: int = WIDTH,
    with_expired: bool = False,
) -> Steps[dict[Place, Record]]:
    """The live items among `places`, each with its parts in `sections`."""
    by_namespace: dict[Namespace, list[bytes]] = defaultdict(list)
    for namespace, slot in dict.fromkeys(places):
        by_namespace[namespace].append(slot)
    most = MOST_ROWS // (1 + len(sections))
    requests = (
        _read_some(
            Partition(database, namespace), slots[start : start + most], sections, with_expired
        )
        for namespace, slots in by_namespace.items()
        for start in range(0, len(slots), most)
    )
    found = yield from together(requests, width)
    return {place_of(record.entry): record for some in found for record in some}


def place_of(entry: Entry) -> Place:
    return entry.namespace, entry.slot


def _read_some(
    partition: Partition, slots: list[bytes], sections: Sequence[str], with_expired: bool
) -> Steps[list[Record]]:
    tries = itertools.count()

    def attempt() -> Steps[list[Record]]:
        # After a write that failed midway, a quorum may hold an entry without its parts.
        all_replicas = next(tries) >= _TRIES_AT_QUORUM
        rows = yield from partition.read((ITEM, *sections), slots, all_replicas)
        now = yield from partition.database.server_time()
        records = []
        for slot in slots:
            if (ITEM, slot) not in rows:
                continue
            entry = Entry.decode(partition.namespace, slot, rows[ITEM, slot])
            if with_expired or entry.is_live(now):
                records.append(record := Record(entry, {}))
                for section in sections:
                    first = rows.get((section, slot))
                    part = yield from _part(partition, entry, section, first, all_replicas)
                    record.parts[section] = part
        return records

    return retrying(attempt)


def _part(
    partition: Partition, entry: Entry, section: str, first: bytes | None, all_replicas: bool
) -> Steps[bytes]:
    def piece(slot: bytes) -> Steps[bytes]:
        rows = yield from partition.read([overflow(section)], [slot], all_replicas)
        return b"".join(rows.values())

    if not entry.size_of(section):
        return b""
    if first and first.startswith(entry.version):
        part = first[VERSION_BYTES:]
        if pieces := entry.pieces(section):
            rest = yield from together((piece(slot) for slot, _ in pieces), width=4)
            part = b"".join([part, *rest])
        if len(part) == entry.size_of(section):
            return part
    raise OutdatedError(
        f"the {section} of item {entry.key!r} kept changing while it was read, or a row is lost"
    )
