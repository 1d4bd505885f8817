"""The part of the index that is read newest first, a page at a time.

A thread moves to the top at every turn, which would leave a tombstone each time. So an entry's key
has only the second of its stamp, and the microseconds are those of its write time: moves within a
second overwrite one row. A reader who meets many tombstones deletes the gaps between the live
rows, as one range tombstone hides all the older ones in it. The list of all threads is split by
the hour.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from langgraph_nappai.backends.cassandra.connection.database import (
    ALL,
    Call,
    Database,
    Rows,
    about_tombstones,
)
from langgraph_nappai.checkpoint.log.backend import ALL_THREADS, ORDERED, IndexEntry
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, together

_SECOND, _HOUR = 10**6, 3600 * 10**6
_ZERO = 10**11  # the member that stands for 1970
_PARTITIONS_PER_READ = 20
SETTLED = _HOUR  # no write is in flight for this long, on any clock
LAST = "\U0010ffff" * 2

_KEY = "WHERE name = ? AND member = ? AND detail = ?"
PUT = "UPDATE {index} USING TIMESTAMP ? AND TTL ? SET listed = true " + _KEY
DROP = "DELETE FROM {index} USING TIMESTAMP ? " + _KEY
DROP_GAP = "DELETE FROM {index} USING TIMESTAMP ? WHERE name = ? AND member > ? AND member < ?"
_SELECT = "SELECT name, member, detail, WRITETIME(listed) FROM {index} WHERE name IN ? AND member "
_AFTER = _SELECT + "> ? PER PARTITION LIMIT ?"
_BETWEEN = _SELECT + ">= ? AND member <= ?"
STATEMENTS = (PUT, DROP, DROP_GAP, _AFTER, _BETWEEN)


def _member(stamp: int, unit: int = _SECOND) -> str:
    """It counts down, so that the newest rows come first."""
    return f"{_ZERO - stamp // unit:012d}"


def _is_split(name: str) -> bool:
    return name.startswith(f"{ORDERED}{ALL_THREADS}:")


def _key(entry: IndexEntry) -> tuple[str, str, str]:
    name = f"{entry.name}:{_member(entry.stamp, _HOUR)}" if _is_split(entry.name) else entry.name
    return name, _member(entry.stamp), entry.thread_id


def calls(at: int, life: int, add: list[IndexEntry], remove: list[IndexEntry]) -> Iterator[Call]:
    second = at - at % _SECOND
    for entry in add:
        if _is_split(entry.name):
            yield PUT, (now(), life, entry.name, _member(entry.stamp, _HOUR), "")
        yield PUT, (second + entry.stamp % _SECOND, life, *_key(entry))
    overwritten = set(map(_key, add))
    for entry in remove:
        if _key(entry) not in overwritten:
            yield DROP, (second + entry.stamp % _SECOND, *_key(entry))


def page(
    database: Database, names: Sequence[str], before: tuple[int, str] | None, limit: int
) -> Steps[list[IndexEntry]]:
    if not _is_split(names[0]):
        return (yield from _page(database, dict(zip(names, names, strict=True)), before, limit))
    found: list[IndexEntry] = []
    count = _PARTITIONS_PER_READ // len(names)
    after = _member(before[0] + _HOUR, _HOUR) if before else ""
    while len(found) < limit:
        directory = yield from database.query(_AFTER, list(names), after, count)
        hours = sorted({hour for _, hour, _, _ in directory})[:count]
        rows = [row for row in directory if row[1] in hours]
        partitions = {f"{name}:{hour}": name for name, hour, _, _ in rows}
        entries = yield from _page(database, partitions, before, limit - len(found))
        found += entries
        if len(found) < limit and (before is None or after != _member(before[0] + _HOUR, _HOUR)):
            used = {_key(entry)[0] for entry in entries}
            empty = [r for r in rows if f"{r[0]}:{r[1]}" not in used and r[3] < now() - SETTLED]
            yield from _tidy(
                database, [(DROP, (at, name, hour, "")) for name, hour, _, at in empty]
            )
        if len(hours) < count:
            break
        after = hours[-1]
    return found


def _page(
    database: Database, partitions: dict[str, str], before: tuple[int, str] | None, limit: int
) -> Steps[list[IndexEntry]]:
    """Only whole seconds can be put in order, so those at both ends are read to their last row."""
    if not partitions:
        return []
    keys, first, warnings = list(partitions), _member(before[0]) if before else "", list[str]()
    rows = yield from database.query(_AFTER, keys, first, min(limit + 1, ALL), warnings=warnings)
    if any(map(about_tombstones, warnings)):
        yield from _tidy(database, _gaps(keys, first, rows, limit))
    members = sorted(row[1] for row in rows)
    last = members[limit - 1] if len(members) > limit else LAST
    rows = [row for row in rows if row[1] <= last]
    # If the limit cut through no second, only the cursor's own is left to read.
    until = last if len(members) > limit and members[limit] == last else first
    if until:
        rows += yield from database.query(_BETWEEN, keys, first or until, until)
    entries = {
        IndexEntry(partitions[key], (_ZERO - int(member)) * _SECOND + at % _SECOND, thread_id)
        for key, member, thread_id, at in rows
    }
    newest_first = sorted(entries, key=lambda entry: entry[1:3], reverse=True)
    return [entry for entry in newest_first if before is None or entry[1:3] < before]


def _gaps(keys: list[str], first: str, rows: Rows, limit: int) -> list[Call]:
    gaps = []
    for key in keys:
        members = [member for name, member, _, _ in rows if name == key]
        bounds = dict.fromkeys([first, *members, *[LAST] * (len(members) <= limit)])
        gaps += [(DROP_GAP, (now() - SETTLED, key, *gap)) for gap in pairwise(bounds)]
    return gaps


def _tidy(database: Database, deletes: list[Call]) -> Steps[None]:
    with suppress(StorageError):  # the listing is right without it, and a role may only read
        yield from together(database.write([call]) for call in deletes)
