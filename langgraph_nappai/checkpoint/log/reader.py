"""Reading one thread. A worker that knows it asks only for its header and its newest keys."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.log.backend import THREAD, Backend, Row
from langgraph_nappai.checkpoint.log.chunk_cache import ChunkCache
from langgraph_nappai.checkpoint.log.entries import Entry, EntryCache
from langgraph_nappai.checkpoint.log.expiry import Expiry, has_expired
from langgraph_nappai.checkpoint.log.header import ThreadHeader, outlasts_checkpoints
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import OutdatedError, StorageError, check_format
from langgraph_nappai.core.steps import DONE, Steps, ready, together
from langgraph_nappai.format.chunks import Cipher, Tip
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.layout import (
    ANY_ID,
    BORN,
    CHECKPOINTS,
    COPYING,
    CUT,
    EPOCH,
    HEADER,
    HIDDEN,
    RECORD,
)
from langgraph_nappai.format.records import FORMAT, ROOT, Record
from langgraph_nappai.format.values import Value

_KEYS_PER_READ = 100
_FIRST_PAGE, _LARGEST_PAGE = 64, 2000  # rows
_SPARE_HEADER_ROWS = 3
_PAGE_BYTES = 1024 * 1024
_SECTIONS_PER_READ = 20

Survey = dict[str, list[Entry]]  # every entry of a thread, by namespace, newest first


class _Asked(NamedTuple):
    """How things stood when a read of the header was sent."""

    sent_at: float
    time_of_day: int
    format: int
    cut: str | None


class ThreadReader:
    """One life of a thread, from its first write until it is deleted or expires."""

    def __init__(self, backend: Backend, thread_id: str, ttl: float) -> None:
        self.backend = backend
        self.thread_id = thread_id
        self.owner = THREAD + thread_id
        self.guard = threading.RLock()  # never held across a wait
        self.header = ThreadHeader(self.guard)
        self.expiry = Expiry(ttl)
        self.chunks = ChunkCache(backend, self.owner, self.guard)
        self.entries = EntryCache()
        self.head: Record | None = None  # the newest visible root checkpoint, as last seen
        self.stamp = 0  # of the latest record or writes seen
        self.gone = False  # this life has ended
        self.expired = False  # rows of an earlier life are still there, and must not be seen
        self.is_reserved = False  # `copy_threads` has begun to fill it, and has not finished
        self.transcript: Any = None  # what `history=` knows of the thread's transcript
        self._codec: Codec | None = None
        self._own_writes = 0
        self._sending: set[tuple[str, str]] = set()  # ids and parts of own rows on their way

    def codec(self, serde: SerializerProtocol) -> Codec:
        codec = self._codec
        if codec is None or codec.serde is not serde:
            codec = self._codec = Codec(serde, self.chunks.stored, self.guard)
        return codec

    def check_not_reserved(self) -> None:
        if self.is_reserved:
            raise StorageError(
                f"thread {self.thread_id!r} is only partly copied: "
                "let copy_threads finish, run it again, or delete the thread"
            )

    def is_stale(self, share: float = 1) -> bool:
        """Whether this share of the header's validity has passed since it was read."""
        moment, backend = time.monotonic(), self.backend
        is_old = moment - self.header.checked_at > share * backend.header_validity
        return moment > self.expiry.trusted_until or (is_old and backend.is_shared)

    def current(self, ns: str, id: str | None, known: bool = False) -> Steps[Entry | None]:
        """A visible entry as it is now, by default the latest; `known` if that was just read."""
        if ns == ROOT and id in (None, self.head and self.head.id):
            is_alone = not self.backend.is_shared
            if self.entries.floor is None or self.is_stale() or not (known or is_alone):
                yield from self.refresh()
            with self.guard:
                latest = self.entries.latest()
            if id in (None, latest and latest.id):
                return latest
        fetch = self._fetch(ns, id or ANY_ID, id or "", 1, visible_only=True)
        _, entries = yield from together([self.refresh() if self.is_stale() else DONE, fetch])
        return None if self.expired else next((e for e in entries if e.visible), None)

    def refresh(self) -> Steps[None]:
        """Catch up with other workers, or raise `OutdatedError` if this life has ended."""
        cache, checked = self.entries, self.entries.checked
        if cache.floor is None or self.expired:
            return (yield from self._reload())
        asked = self._ask()
        rows = yield from self.backend.read_keys(self.owner, CHECKPOINTS, checked, _KEYS_PER_READ)
        self._take_header(rows, asked)
        keys = [row for row in rows if row.id != HEADER]
        records = [row.id for row in keys if row.part == RECORD]
        is_cut_short = len(rows) == _KEYS_PER_READ
        if cache is not self.entries or self.expired or is_cut_short or (self.head and not records):
            return (yield from self._reload())
        with self.guard:
            cached = [(r, cache.get(ROOT, r.id)) for r in keys if r[:2] not in self._sending]
            unseen = [row.id for row, entry in cached if not (entry and row.part in entry.parts)]
        if unseen:
            found = yield from self._fetch(ROOT, unseen[0], unseen[-1], None)
            if any(e.record and (e.record.parent_id or checked) < checked for e in found):
                cache.floor = checked  # a fork, which may have added writes further down
        self._note_head(cache, records)

    def forget(self) -> None:
        """Stop trusting what is cached."""
        with self.guard:
            self.entries = EntryCache()
            self.chunks.distrust()

    def recall(self, ns: str, id: str) -> Steps[Entry | None]:
        """An entry, hidden or not. What this process has seen of it will do."""
        cache = self.entries
        entry = cache.get(ns, id)
        if (
            entry
            and entry.record
            and (ns != ROOT or (cache.floor is not None and id >= cache.floor))
        ):
            return ready(entry)
        return self._recall(ns, id)

    def scan(
        self, ns: str, *, top: str | None = None, bottom: str = "", limit: int | None = None
    ) -> Steps[list[Entry]]:
        """Entries as they are stored now, from `top` down to `bottom`, both included."""
        if self.expired:
            return []
        rows, _ = yield from self._rows(ns, min(top or ANY_ID, ANY_ID), bottom, limit, False)
        return self._as_entries(ns, rows)[:limit]

    def scan_cached(
        self, ns: str, *, top: str | None = None, bottom: str = "", limit: int | None = None
    ) -> Steps[list[Entry]]:
        """`scan`, where what this process has seen will do."""
        if ns != ROOT or self.expired:
            return (yield from self.scan(ns, top=top, bottom=bottom, limit=limit))
        top = min(top or ANY_ID, ANY_ID)
        with self.guard:
            if (floor := self.entries.floor) is not None:
                entries = self.entries.descending(top, max(bottom, floor), limit)
                if bottom >= floor or len(entries) == limit:
                    return entries
        entries = yield from self._fetch(ns, top, bottom, limit)
        return entries[:limit]

    def survey(self) -> Steps[Survey]:
        root = yield from self.scan(ROOT)
        found = {ROOT: root}
        due = {*self.header.namespaces, *(ns for entry in root for ns in entry.children)}
        while names := sorted(due - found.keys()):
            groups = [
                [CHECKPOINTS + ns for ns in names[start : start + _SECTIONS_PER_READ]]
                for start in range(0, len(names), _SECTIONS_PER_READ)
            ]
            reads = (self.backend.read_sections(self.owner, one, ANY_ID, "") for one in groups)
            pages = yield from together(reads, 4)
            rows: dict[str, list[Row]] = {ns: [] for ns in names}
            for section, row in (one for page in pages for one in page):
                rows[section[1:]].append(row)
            for ns in names:
                self.header.saw(rows[ns])
                found[ns] = self._as_entries(ns, rows[ns])
                due.update(child for entry in found[ns] for child in entry.children)
        return found

    def load_chunks(self, values: Iterable[Value], cipher: Cipher) -> Steps[None]:
        """Make these values ready to be opened, or raise `OutdatedError`."""
        tips = [tip for value in values for tip in value.tips if tip.branch is None]
        return self._load_chunks(tips, cipher) if tips else DONE

    def grew(self) -> None:
        """More is cached with this thread than before."""

    def _load_chunks(self, tips: list[Tip], cipher: Cipher) -> Steps[None]:
        missing = yield from self.chunks.load(tips, cipher, thorough=False)
        if missing:  # a read may have repaired the record of a failed put, but not its chunks
            with suppress(StorageError):
                missing = yield from self.chunks.load(missing, cipher, thorough=True)
        self.grew()
        if missing:
            self.forget()
            raise OutdatedError(f"a piece of thread {self.thread_id!r} is missing")

    def _recall(self, ns: str, id: str) -> Steps[Entry | None]:
        entries = [] if self.expired else (yield from self._fetch(ns, id, id, None))
        return entries[0] if entries else None

    def _fetch(
        self, ns: str, top: str, bottom: str, limit: int | None, visible_only: bool = False
    ) -> Steps[list[Entry]]:
        """Read entries into the cache that was current when they were asked for."""
        cache = self.entries
        rows, floor = yield from self._rows(ns, top, bottom, limit, visible_only)
        with self.guard:
            entries = self._as_entries(ns, rows, cache)
            if ns == ROOT and cache.floor is not None and top >= cache.floor:
                cache.floor = min(cache.floor, floor)
        self.grew()
        return entries

    def _reload(self) -> Steps[None]:
        while True:
            asked, own_writes = self._ask(), self._own_writes
            rows, floor = yield from self._rows(ROOT, HEADER, "", 1, visible_only=True)
            with self.guard:
                is_latest = self._take_header(rows, asked)
                cache = self.entries
                entries = self._as_entries(ROOT, [] if self.expired else rows, cache)
                # The fence that came with these rows may have voided the one that was wanted.
                is_complete = self.expired or not floor or any(e.visible for e in entries)
                if not is_latest:
                    self.forget()
                elif is_complete:
                    cache.floor, cache.checked = ("", "") if self.expired else (floor, floor)
                    self._note_head(cache, [])
                    if own_writes == self._own_writes:
                        return
                    break
        # A write of this worker landed meanwhile, perhaps in a cache that is no longer used.
        yield from self.refresh()

    def _rows(
        self, ns: str, top: str, bottom: str, limit: int | None, visible_only: bool
    ) -> Steps[tuple[list[Row], str]]:
        """Rows until `limit` records are among them, and the id down to which that is all."""
        size = _FIRST_PAGE if limit is None else min(3 * limit + 5, _FIRST_PAGE)
        if top == HEADER:
            size += len(self.header.updates) or _SPARE_HEADER_ROWS
        rows: list[Row] = []
        cursor, first_part, records = None, 0, 0
        while True:
            page, cursor = yield from self.backend.read(
                self.owner, CHECKPOINTS + ns, top, bottom, size, cursor
            )
            self.header.saw(page)
            for row in page:
                first_part = first_part if rows and rows[-1].id == row.id else len(rows)
                rows.append(row)
                if row.part == RECORD and row.id != HEADER:
                    records += not (visible_only and self._is_hidden(ns, rows[first_part], row))
                    if records == limit:
                        return rows, row.id
            if cursor is None:
                return rows, bottom
            row_bytes = 1 + sum(len(row.body or b"") for row in page) // max(len(page), 1)
            size = max(1, min(4 * size, _LARGEST_PAGE, _PAGE_BYTES // row_bytes))

    def _is_hidden(self, ns: str, first_part: Row, record: Row) -> bool:
        fence = self.header.fence
        if ns == ROOT and fence and record.id > fence.head_id:
            return first_part.part == HIDDEN or fence.voids(Record.unpack(record.id, record.body))
        return first_part.part == HIDDEN

    def _as_entries(self, ns: str, rows: list[Row], cache: EntryCache | None = None) -> list[Entry]:
        found: dict[str, Entry] = {}
        for id, part, _, _, _, body in rows:
            if id == HEADER:
                continue
            if cache is not None:
                found[id] = cache.add(ns, id, part, body or b"", None)
            else:
                (found.get(id) or found.setdefault(id, Entry(id))).add(part, body or b"")
        entries = list(found.values())
        self.stamp = max([self.stamp, *(entry.last_stamp for entry in entries)])
        self._apply_fence(entries if ns == ROOT else [])
        return entries

    def _apply_fence(self, entries: Iterable[Entry]) -> None:
        if fence := self.header.fence:
            for entry in entries:
                if entry.record and fence.voids(entry.record):
                    entry.hidden = entry.void = True

    def _ask(self) -> _Asked:
        return _Asked(time.monotonic(), now(), self.header.format, self.header.cut)

    def _take_header(self, rows: list[Row], asked: _Asked) -> bool:
        """Take in the top rows of the thread, and say whether no later prune is known."""
        sent_at, time_of_day, had_rows, known_cut = asked
        header, found = self.header, {row.part: row for row in rows if row.id == HEADER}
        format = int(found[BORN].note or 0) if BORN in found else 0
        check_format(format, FORMAT, f"thread {self.thread_id!r}")
        expired = has_expired(found, len(rows) > len(found))
        expired |= COPYING in found
        with self.guard:
            is_new_life = EPOCH in found and found[EPOCH].note != header.epoch
            if (
                self.gone
                or (header.clock and is_new_life)
                or (had_rows and (expired or not format))
            ):
                self.gone = True
                raise OutdatedError(f"thread {self.thread_id!r} was deleted or has expired")
            cut, fence, self.expired = header.cut, header.fence, expired
            self.is_reserved = COPYING in found and bool(found[COPYING].note)
            for part, row in found.items():
                if not expired or outlasts_checkpoints(part):
                    header.learn(part, row.note or "", row.at)
            header.saw(rows)
            header.confirm(time_of_day, sent_at)
            header.format = header.format if expired else format or header.format
            self.expiry.read({} if expired else found, sent_at)
            if header.cut != cut:
                self.forget()
            elif header.fence != fence:
                self._apply_fence(self.entries.descending(ANY_ID, ""))
                latest = self.entries.latest()
                if latest is None or latest.id < (self.entries.floor or ""):
                    self.forget()
            return header.cut in (known_cut, found[CUT].note if CUT in found else None)

    def _note_head(self, cache: EntryCache, checked: Iterable[str]) -> None:
        """`checked` are the ids of the records that a read has just listed."""
        with self.guard:
            if cache is self.entries and cache.floor is not None:
                latest = cache.latest()
                self.head = latest and latest.record
                top = latest.id if latest else ""
                ids = (id for id in (cache.checked, *checked) if id <= top)
                cache.checked = max(ids, default=top)
