"""The index of threads, which is read newest first, a page at a time.

A thread has an entry for each *scope* that it is in, which are all threads and each value of an
indexed key.

A thread moves to the top at every turn, which would leave a tombstone each time. So an entry's key
has only the second of its stamp, and the microseconds are those of its write time: moves within a
second overwrite one row. A reader who meets many tombstones deletes the gaps between the live
rows, as one range tombstone hides all the older ones in it. The list of all threads is split by
the hour.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

from langgraph_nappai.backends.cassandra.connection.database import (
    ALL,
    Call,
    Database,
    Rows,
    about_tombstones,
    size_of,
)
from langgraph_nappai.backends.stored.backend import ALL_THREADS
from langgraph_nappai.backends.stored.legacy import KEPT
from langgraph_nappai.backends.stored.rows import Listing
from langgraph_nappai.checkpoint.backend import Position, ThreadSearch
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.layout import in_batches

SECOND, _HOUR = 10**6, 3600 * 10**6
_ZERO = 10**11  # the member that stands for 1970
_PARTITIONS_PER_READ = 20
# A server warns of a batch that goes to several partitions, if it has more than these.
_BATCH_PARTITIONS, _BATCH_BYTES = 10, 4000
SETTLED = _HOUR  # no write is in flight for this long, on any clock
LAST = "\U0010ffff" * 2

_KEY = "WHERE name = ? AND member = ? AND detail = ?"
PUT = "UPDATE {index} USING TIMESTAMP ? AND TTL ? SET listed = true " + _KEY
DROP = "DELETE FROM {index} USING TIMESTAMP ? " + _KEY
DROP_GAP = "DELETE FROM {index} USING TIMESTAMP ? WHERE name = ? AND member > ? AND member < ?"
_SELECT = "SELECT name, member, detail, WRITETIME(listed) FROM {index} WHERE name IN ? AND member "
_AFTER = _SELECT + "> ? PER PARTITION LIMIT ?"
_BETWEEN = _SELECT + ">= ? AND member <= ?"
_OLDER_FIRST = _SELECT.replace("IN ?", "= ?") + "< ? ORDER BY member DESC LIMIT ?"
DROP_MEMBER = "DELETE FROM {index} USING TIMESTAMP ? WHERE name = ? AND member = ?"
READ = "SELECT member, detail FROM {index} WHERE name = ?"
STATEMENTS = (PUT, DROP, DROP_GAP, DROP_MEMBER, READ, _AFTER, _BETWEEN, _OLDER_FIRST)


def name_of(scope: str, kind: str) -> str:
    return f"@{scope}:{kind}"


def entries(thread_id: str, listing: Listing, scopes: Iterable[str]) -> list[Position]:
    names = (name_of(scope, kind) for scope in scopes for kind in listing.kinds)
    return [Position(listing.stamp, thread_id, name) for name in names]


def _member(stamp: int, unit: int = SECOND) -> str:
    """It counts down, so that the newest rows come first."""
    return f"{_ZERO - stamp // unit:012d}"


def _is_split(name: str) -> bool:
    return name.startswith(name_of(ALL_THREADS, ""))


def _key(entry: Position) -> tuple[str, str, str]:
    name = entry.found_in
    if _is_split(name):
        name += f":{_member(entry.stamp, _HOUR)}"
    return name, _member(entry.stamp), entry.thread_id


def additions(added: list[Position], at: int, life: float, kept_life: float) -> list[Call]:
    calls: list[Call] = []
    for entry in added:
        seconds = math.ceil(kept_life if entry.found_in.endswith(KEPT) else life)
        if _is_split(entry.found_in):
            calls.append((PUT, (now(), seconds, entry.found_in, _member(entry.stamp, _HOUR), "")))
        calls.append((PUT, (_written_at(entry, at), seconds, *_key(entry))))
    return calls


def removals(removed: list[Position], at: int) -> list[Call]:
    return [(DROP, (_written_at(entry, at), *_key(entry))) for entry in removed]


def other_rows(some: list[Position], current: list[Position]) -> list[Position]:
    """Those of `some` that the current entries have not overwritten, each in its last form."""
    rows = {_key(entry): entry for entry in sorted(some)}
    return [rows[key] for key in rows.keys() - set(map(_key, current))]


def fits_one_batch(calls: list[Call]) -> bool:
    return len(_batches(calls)) <= 1


def write(database: Database, calls: list[Call]) -> Steps[None]:
    """Write to any partitions, in no particular order."""
    yield from together(map(database.write, _batches(calls)))


def _batches(calls: list[Call]) -> list[list[Call]]:
    # Counting a call as a tenth of a batch, at least, keeps a batch within ten partitions.
    least = _BATCH_BYTES // _BATCH_PARTITIONS - 100
    return list(in_batches(calls, lambda call: max(size_of(call), least), _BATCH_BYTES))


def _written_at(entry: Position, at: int) -> int:
    return at - at % SECOND + entry.stamp % SECOND


def page(
    database: Database, names: Sequence[str], before: Position | None, limit: int
) -> Steps[list[Position]]:
    if not _is_split(names[0]):
        return (yield from _page(database, dict(zip(names, names, strict=True)), before, limit))
    found: list[Position] = []
    count = _PARTITIONS_PER_READ // len(names)
    after = _member(before.stamp + _HOUR, _HOUR) if before else ""
    while len(found) < limit:
        directory = yield from database.query(_AFTER, list(names), after, count)
        hours = sorted({hour for _, hour, _, _ in directory})[:count]
        rows = [row for row in directory if row[1] in hours]
        partitions = {f"{name}:{hour}": name for name, hour, _, _ in rows}
        more = yield from _page(database, partitions, before, limit - len(found))
        found += more
        if len(found) < limit and (before is None or after != _member(before.stamp + _HOUR, _HOUR)):
            used = {_key(entry)[0] for entry in more}
            empty = [r for r in rows if f"{r[0]}:{r[1]}" not in used and r[3] < now() - SETTLED]
            yield from tidy(database, [(DROP, (at, name, hour, "")) for name, hour, _, at in empty])
        if len(hours) < count:
            break
        after = hours[-1]
    return found


def _page(
    database: Database, partitions: dict[str, str], before: Position | None, limit: int
) -> Steps[list[Position]]:
    """Only whole seconds can be put in order, so those at both ends are read to their last row."""
    if not partitions:
        return []
    keys, first, warnings = list(partitions), _member(before.stamp) if before else "", list[str]()
    rows = yield from database.query(_AFTER, keys, first, min(limit + 1, ALL), warnings=warnings)
    if any(map(about_tombstones, warnings)):
        yield from tidy(database, _gaps(keys, first, rows, limit))
    members = sorted(row[1] for row in rows)
    last = members[limit - 1] if len(members) > limit else LAST
    rows = [row for row in rows if row[1] <= last]
    # If the limit cut through no second, only the cursor's own is left to read.
    until = last if len(members) > limit and members[limit] == last else first
    if until:
        rows += yield from database.query(_BETWEEN, keys, first or until, until)
    return ThreadSearch().following(_positions(rows, partitions), before)


def oldest(
    database: Database, names: Sequence[str], after: Position | None, limit: int
) -> Steps[list[Position]]:
    """`page`, the other way round."""
    if not _is_split(names[0]):
        return (yield from _oldest(database, dict(zip(names, names, strict=True)), after, limit))
    found: list[Position] = []
    hour = _member(after.stamp - _HOUR, _HOUR) if after else LAST
    while len(found) < limit:
        directory = yield from together(
            database.query(_OLDER_FIRST, name, hour, 1) for name in names
        )
        if not any(directory):
            break
        hour = max(rows[0][1] for rows in directory if rows)
        partitions = {f"{name}:{hour}": name for name in names}
        found += yield from _oldest(database, partitions, after, limit - len(found))
    return found


def _oldest(
    database: Database, partitions: dict[str, str], after: Position | None, limit: int
) -> Steps[list[Position]]:
    keys, first = list(partitions), _member(after.stamp) if after else LAST
    reads = (database.query(_OLDER_FIRST, key, first, min(limit, ALL)) for key in keys)
    members = sorted(
        (row[1] for rows in (yield from together(reads)) for row in rows), reverse=True
    )
    rows = yield from database.query(_BETWEEN, keys, min(members[:limit], default=first), first)
    return ThreadSearch(oldest_first=True).following(_positions(rows, partitions), after)


def _positions(rows: Rows, partitions: dict[str, str]) -> set[Position]:
    return {
        Position((_ZERO - int(member)) * SECOND + at % SECOND, thread_id, partitions[key])
        for key, member, thread_id, at in rows
    }


def _gaps(keys: list[str], first: str, rows: Rows, limit: int) -> list[Call]:
    gaps = []
    for key in keys:
        members = [member for name, member, _, _ in rows if name == key]
        bounds = dict.fromkeys([first, *members, *[LAST] * (len(members) <= limit)])
        gaps += [(DROP_GAP, (now() - SETTLED, key, *gap)) for gap in pairwise(bounds)]
    return gaps


def tidy(database: Database, deletes: list[Call]) -> Steps[None]:
    with suppress(StorageError):  # the listing is right without it, and a role may only read
        yield from together(database.write([call]) for call in deletes)
