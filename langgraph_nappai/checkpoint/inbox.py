"""Finding threads by status and metadata, the last written first, a page at a time."""

from __future__ import annotations

import base64
import dataclasses
import logging
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import catalog
from langgraph_nappai.checkpoint.locks import Hold
from langgraph_nappai.checkpoint.log.backend import ALL_THREADS, IndexEntry, Listed
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.listing import KEPT, Listing, index_name
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.metadata import thread_matches
from langgraph_nappai.checkpoint.status import STATUSES, ThreadInfo, thread_info
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.core.clock import date_of, now, ticks_at
from langgraph_nappai.core.errors import (
    IndexUnreadableError,
    OutdatedError,
    StorageError,
    UnreadableError,
)
from langgraph_nappai.core.steps import Steps, ready, retrying, together
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Status

logger = logging.getLogger("langgraph_nappai")

Position = tuple[int, str]  # a stamp and a thread id

_STOPPED: tuple[Status, ...] = ("interrupted", "error")
_THREADS_AT_ONCE = 64
_SETTLED = 3600 * 10**6  # no write is in flight for this long, on any clock


class ThreadQuery(NamedTuple):
    status: Status | None = None
    metadata: Mapping[str, Any] = {}
    limit: int | None = None
    before: Position | None = None
    locked: bool | None = None
    # If given, threads without checkpoints are listed too, where this says yes to their id.
    include_expired: Callable[[str], Steps[bool]] | None = None


def cursor_of(stamp: int, thread_id: str) -> str:
    data = stamp.to_bytes(8) + thread_id.encode(errors="surrogatepass")
    return base64.urlsafe_b64encode(zlib.crc32(data).to_bytes(4) + data).decode().rstrip("=")


def parse_cursor(cursor: object) -> Position:
    text = cursor.strip() if isinstance(cursor, str) else ""
    with suppress(ValueError):
        data = base64.urlsafe_b64decode(text + "===")
        position = int.from_bytes(data[4:12]), data[12:].decode(errors="surrogatepass")
        if cursor_of(*position) == text:
            return position
    raise ValueError("before must be the cursor of a thread that was listed, unchanged")


def describe(codec: Codec, log: ThreadLog, entry: Entry | None) -> Steps[ThreadInfo | None]:
    """Without an entry, this describes a thread whose metadata has outlasted its checkpoints."""
    listing = log.header.listing
    if entry is None and (listing is None or listing.kept_for is None):
        return None
    passed = yield from catalog.gathered(codec, log)
    metadata = catalog.with_updates(codec, log, passed)
    stamp = listing.stamp if listing else log.stamp
    cursor = cursor_of(stamp, log.thread_id)
    if entry:
        return (yield from thread_info(codec, log, entry, metadata, cursor))
    written = date_of(ticks_at(stamp))
    return ThreadInfo(log.thread_id, "finished", [], [], written, metadata, cursor, expired=True)


def get_thread(
    serde: SerializerProtocol,
    threads: Threads,
    name: str,
    hold: Hold | None = None,
    include_expired: bool = False,
) -> Steps[ThreadInfo | None]:
    def attempt() -> Steps[ThreadInfo | None]:
        log, entry = yield from threads.read(name, use=False)
        if hold:
            hold.just_read = log
        return (
            (yield from describe(log.codec(serde), log, entry))
            if entry or include_expired
            else None
        )

    held = ready({name}) if hold else threads.locks.held([name])
    reads: list[Steps[Any]] = [retrying(attempt), held]
    info, locked = yield from together(reads)
    return dataclasses.replace(info, locked=True) if info and locked else info  # type: ignore[no-any-return]


class Search:
    """One listing. Storage names candidates, and each is checked against its thread."""

    def __init__(self, serde: SerializerProtocol, threads: Threads, query: ThreadQuery) -> None:
        self.unreadable: list[str] = []
        self._serde = serde
        self._threads = threads
        self._query = query
        self._names: list[str] = []  # of the index, or none if it cannot answer
        self._queue: dict[IndexEntry, int] = {}
        self._stale: dict[IndexEntry, int] = {}  # each with a timestamp that removes it

    def run(self) -> Steps[list[ThreadInfo]]:
        query, found, seen = self._query, list[ThreadInfo](), set[str]()
        yield from self._threads.expire()
        yield from self._choose_index()
        due: list[IndexEntry] = []
        before, has_more = query.before, True
        while (due or has_more) and (query.limit is None or len(found) < query.limit):
            size = _THREADS_AT_ONCE if query.limit is None else query.limit - len(found)
            size = max(size, min(len(seen), _THREADS_AT_ONCE))  # most candidates may not match
            if not due:
                due, before = yield from self._candidates(before, size)
                has_more = before is not None
            some = {e.thread_id: e for e in reversed(due[:size]) if e.thread_id not in seen}
            due = due[size:]
            entries = sorted(some.values(), key=_position, reverse=True)
            infos = yield from together(map(self._check, entries), 32)
            seen.update(some.keys() - {entry.thread_id for entry in self._stale})
            found += yield from self._with_locks([info for info in infos if info])
        yield from self._remove_stale()
        if query.limit is None and query.before is None:
            found.sort(key=lambda info: info.updated_at, reverse=True)
        return found[: query.limit]

    def _choose_index(self) -> Steps[None]:
        query, known = self._query, self._threads.catalog
        scopes = {key: catalog.scope_of(key, value) for key, value in query.metadata.items()}
        usable = [key for key, scope in scopes.items() if scope]
        if not known.complete.intersection(usable or [ALL_THREADS]):
            yield from known.read_keys()
        scope = next((scopes[key] for key in usable if key in known.complete), None)
        status, has_expired = query.status, query.include_expired is not None
        # A run is entered when it stops, so only the list of threads knows that one is under way.
        by_summary = status == "pending" or (self._threads.backend.pages_threads and not status)
        if scope or (ALL_THREADS in known.complete and (has_expired or not by_summary)):
            kinds: list[str] = [status] if status and status != "pending" else [*STATUSES]
            kinds += [KEPT] * (has_expired and status in (None, "finished"))
            self._names = [index_name(scope or ALL_THREADS, kind) for kind in kinds]

    def _candidates(
        self, before: Position | None, size: int
    ) -> Steps[tuple[list[IndexEntry], Position | None]]:
        """Some more threads to check, and the position to go on from if there may be others."""
        backend, status = self._threads.backend, self._query.status
        with suppress(IndexUnreadableError):
            if self._names:
                entries = yield from backend.page_index(self._names, before, size)
                return entries, _position(entries[-1]) if len(entries) >= size else None
            if status in _STOPPED and ALL_THREADS not in self._threads.catalog.complete:
                return (yield from self._from_queue(before)), None
        self._names = []
        listed = yield from backend.list_threads(before and Listed(*before, False), size)
        wanted = (one for one in listed if one.unfinished or status in (None, "finished"))
        entries = [IndexEntry("", one.stamp, one.thread_id) for one in wanted]
        if len(listed) == size:
            return entries, listed[-1][:2]
        if self._query.include_expired:  # the list of threads has forgotten those
            kept = yield from backend.page_index([index_name(ALL_THREADS, KEPT)], before, 2**30)
            entries = sorted([*entries, *kept], key=_position, reverse=True)
        return entries, None

    def _from_queue(self, before: Position | None) -> Steps[list[IndexEntry]]:
        """Until `reindex` has run, stopped threads are queued as format 1 queued them."""
        queues = yield from together(map(self._threads.backend.read_index, _STOPPED))
        self._queue = {entry: at for queue in queues for entry, at in queue.items()}
        latest = {entry.thread_id: entry for entry in sorted(self._queue, key=_position)}
        entries = (e for e in latest.values() if before is None or _position(e) < before)
        return sorted(entries, key=_position, reverse=True)

    def _check(self, candidate: IndexEntry) -> Steps[ThreadInfo | None]:
        query, name = self._query, candidate.thread_id

        def attempt() -> Steps[ThreadInfo | None]:
            log, entry = yield from self._threads.read(name, use=False)
            listing = log.header.listing
            # Within a second, a backend may give the old entry and the new one the same row.
            has_moved = listing and listing.stamp // 10**6 > candidate.stamp // 10**6
            if has_moved and candidate.name in self._names:
                self._stale[candidate] = log.header.clock
                return None
            if self._is_on_an_earlier_page(candidate, listing):
                return None
            info = yield from describe(log.codec(self._serde), log, entry)
            is_over = info is None or (candidate in self._queue and info.status == "finished")
            if is_over and candidate.name and candidate.stamp < now() - _SETTLED:
                # Its worker died between two writes.
                self._stale[candidate] = self._queue.get(candidate, log.header.clock)
            return info

        try:
            info = yield from retrying(attempt)
        except Exception as error:
            if type(error) is StorageError:  # it is storage that fails, not this one thread
                raise
            cause = error if isinstance(error, UnreadableError | OutdatedError) else type(error)
            logger.warning("thread %r cannot be read, so it is not listed: %s", name, cause)
            self.unreadable.append(name)
            return None
        if not (info and query.status in (None, info.status)):
            return None
        is_wanted = thread_matches(info.metadata, query.metadata)
        if is_wanted and info.expired:
            is_wanted = (yield from query.include_expired(name)) if query.include_expired else False
        return (
            dataclasses.replace(info, cursor=cursor_of(candidate.stamp, name))
            if is_wanted
            else None
        )

    def _is_on_an_earlier_page(self, candidate: IndexEntry, listing: Listing | None) -> bool:
        """Two writes of one run can land out of order, and leave the thread a second entry."""
        before, is_exact = self._query.before, self._threads.backend.has_exact_index
        if not (before and listing and is_exact and candidate.name in self._names):
            return False
        return (listing.stamp, candidate.thread_id) >= before

    def _with_locks(self, infos: list[ThreadInfo]) -> Steps[list[ThreadInfo]]:
        held = yield from self._threads.locks.held([info.thread_id for info in infos])
        infos = [dataclasses.replace(i, locked=True) if i.thread_id in held else i for i in infos]
        return [info for info in infos if self._query.locked in (None, info.locked)]

    def _remove_stale(self) -> Steps[None]:
        write = self._threads.backend.write_index
        with suppress(StorageError):  # the listing is right without it, and a role may only read
            yield from together(write(at, 0, [], [entry]) for entry, at in self._stale.items())


def _position(entry: IndexEntry) -> Position:
    return entry.stamp, entry.thread_id
