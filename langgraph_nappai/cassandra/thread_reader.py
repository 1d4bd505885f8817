"""Reading one thread. A worker that knows it asks only for the keys of its newest rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from langgraph_nappai.cassandra import layout
from langgraph_nappai.cassandra.database import Database, Rows
from langgraph_nappai.cassandra.facts import CUT, FENCE, MIRRORED, Asked, Facts, parse_fence
from langgraph_nappai.cassandra.layout import ANY_ID, FACTS, HIDDEN, RECORD, ROWS
from langgraph_nappai.cassandra.piece_cache import PieceCache
from langgraph_nappai.cassandra.window import Window
from langgraph_nappai.checkpoint.pieces import Value
from langgraph_nappai.checkpoint.records import ROOT, Entry, Fence
from langgraph_nappai.checkpoint.storage import OutdatedError, ThreadLog
from langgraph_nappai.errors import StorageError
from langgraph_nappai.steps import Steps, together

_KEYS_PER_PROBE = 100
_FIRST_PAGE, _LARGEST_PAGE = 64, 2000
_PAGE_BYTES = 1024 * 1024

Weigh = Callable[["ThreadReader"], None]


def piece_id(end: int) -> str:
    return f"{end:010x}"


class ThreadReader(ThreadLog):
    def __init__(self, database: Database, thread_id: str, ttl: int, weigh: Weigh) -> None:
        super().__init__(thread_id, None)
        self.facts = Facts(thread_id, ttl)
        self._database = database
        self._weigh = weigh
        self._pieces = PieceCache()
        self._window = Window(self._pieces)
        self._since = ""  # no root row below this id can change what the latest is

    @property
    def weight(self) -> int:
        """About how many bytes this keeps cached."""
        ledger: int = self.ledger.weight if self.ledger else 0
        return self._pieces.weight + self._window.view.weight + ledger

    def grew(self) -> None:
        self._weigh(self)

    def current(self, ns: str, id: str | None) -> Steps[Entry | None]:
        """A visible entry as it is now, by default the latest."""
        if ns == ROOT and id in (None, self.head and self.head.id):
            yield from self.refresh()
            latest = self._latest()
            if id in (None, latest and latest.id):
                return latest
        fetch = self._fetch(ns, id or ANY_ID, id or "", 1, visible_only=True)
        _, entries = yield from together([self.refresh(), fetch])
        return None if self.facts.expired else next((e for e in entries if e.visible), None)

    def refresh(self, since: str | None = None) -> Steps[bool]:
        """Catch up with other workers, and say whether there was anything to catch up with."""
        window = self._window
        if window.stale:
            return (yield from self._reload())
        known, asked, version = self._since, self.facts.ask(), window.version
        since = known if since is None else min(since, known)
        rows = yield from self._database.query(
            layout.PROBE, self.facts.owner, since, _KEYS_PER_PROBE
        )
        self._absorb(rows, asked)
        keys = [(ROOT, row[0], row[1]) for row in rows if row[0] != FACTS]
        lost = known and (ROOT, known, RECORD) not in keys
        if window.stale or lost or len(rows) == _KEYS_PER_PROBE or self.facts.expired:
            return (yield from self._reload())
        with window.guard:
            unseen = [
                key for key in keys if key not in window.sending and not window.view.has(*key)
            ]
        if unseen:
            found, _ = yield from self._rows(ROOT, unseen[0][1], unseen[-1][1], None)
            entries, kept = window.merge(ROOT, found, version)
            if not kept:
                return (yield from self._reload())
            window.apply(lambda view: view.take(ROOT, found))
            if any(e.record and (e.record.parent_id or since) < since for e in entries):
                window.view.floor = since  # a fork, which may have added writes further down
        self._settle(id for _, id, part in keys if part == RECORD)
        return bool(unseen)

    def recall(self, ns: str, id: str) -> Steps[Entry | None]:
        with self._window.guard:
            view = self._window.view
            if not self._window.stale:
                entry = view.shelf(ns).entries.get(id)
                complete = ns == ROOT and view.floor is not None and id >= view.floor
                if complete or (entry and entry.record):
                    return entry
        return next(iter((yield from self.scan(ns, top=id, bottom=id, fresh=True))), None)

    def scan(
        self,
        ns: str,
        *,
        top: str | None = None,
        bottom: str = "",
        limit: int | None = None,
        fresh: bool = False,
    ) -> Steps[list[Entry]]:
        if self.facts.expired:
            return []
        if ns == ROOT and not fresh and not self._window.stale:
            with self._window.guard:
                if (cached := self._window.view.covering(top, bottom, limit)) is not None:
                    return cached
        return (yield from self._fetch(ns, min(top or ANY_ID, ANY_ID), bottom, limit))[:limit]

    def fill(self, values: Iterable[Value]) -> Steps[None]:
        values = list(values)
        whole = yield from self._pieces.fill(values, self._read_pieces)
        if not whole:  # a read may have repaired the record of a failed put, but not its pieces
            with suppress(StorageError):
                whole = yield from self._pieces.fill(values, self._read_pieces_everywhere)
        self.grew()
        if not whole:
            self.forget()
            raise OutdatedError(f"a piece of thread {self.thread_id!r} is missing")

    def forget(self) -> None:
        self._window.distrust()

    def _read_pieces(self, chain_id: str, low: int, high: int) -> Steps[Rows]:
        return self._database.query(
            layout.READ_PIECES,
            self.facts.owner,
            f"p{chain_id}",
            piece_id(high),
            piece_id(low),
            page_size=5000,
        )

    def _read_pieces_everywhere(self, chain_id: str, low: int, high: int) -> Steps[Rows]:
        where = (self.facts.owner, f"p{chain_id}", piece_id(high), piece_id(low))
        return self._database.query_all_replicas(layout.READ_PIECES, *where)

    def _fetch(
        self, ns: str, top: str, bottom: str, limit: int | None, visible_only: bool = False
    ) -> Steps[list[Entry]]:
        window = self._window
        version = window.version
        rows, floor = yield from self._rows(ns, top, bottom, limit, visible_only)
        with window.guard:
            entries, kept = window.merge(ns, rows, version)
            view = window.view
            if kept and ns == ROOT and view.floor is not None and top >= view.floor:
                view.floor = min(view.floor, floor)
        self.grew()
        return entries

    def _reload(self) -> Steps[bool]:
        with self._window.reloading() as replace:
            asked = self.facts.ask()
            rows, floor = yield from self._rows(ROOT, FACTS, "", 1, visible_only=True)
            cut = next((row[2] for row in rows if row[:2] == (FACTS, CUT)), None)
            with self._window.guard:
                self._absorb(rows, asked, distrust=False)
                if self.facts.expired:
                    rows, floor, cut = [], "", None
                replace(rows, floor, cut == self.facts.note(CUT))
                self._since = ""
                self._settle([floor])
        if self.head is None:
            self._pieces.drop()
        return True

    def _rows(
        self, ns: str, top: str, bottom: str, limit: int | None, visible_only: bool = False
    ) -> Steps[tuple[Rows, str]]:
        """Rows until `limit` records are among them, and the id down to which that is all."""
        values = (self.facts.owner, layout.section_of(ns), top, bottom)
        size = _FIRST_PAGE if limit is None else min(3 * limit + 5, _FIRST_PAGE)
        fence = self.fence
        rows: list[tuple[Any, ...]] = []
        cursor, hidden, records = None, None, 0
        while True:
            page, cursor = yield from self._database.page(ROWS.read, values, size, cursor)
            self.facts.saw(page)
            for row in page:
                id, part = row[:2]
                if (id, part) == (FACTS, FENCE):
                    fence = parse_fence(row[2])
                if part == RECORD and ns == ROOT and self._is_void(fence, id, row[-1]):
                    rows.append((id, HIDDEN, *row[2:-1], b""))
                    hidden = id if visible_only else None
                rows.append(row)
                if part == HIDDEN and visible_only:
                    hidden = id
                records += part == RECORD and id != hidden
                if records == limit:
                    return rows, id
            if cursor is None:
                return rows, bottom
            row_bytes = 1 + sum(len(row[-1] or b"") for row in page) // max(len(page), 1)
            size = max(1, min(4 * size, _LARGEST_PAGE, _PAGE_BYTES // row_bytes))

    def _is_void(self, fence: Fence | None, id: str, body: bytes) -> bool:
        if fence is None or id <= fence.head_id:
            return False
        return fence.voids(id, layout.unpack_record(id, body, self._pieces).grant)

    def _absorb(self, rows: Rows, asked: Asked, distrust: bool = True) -> None:
        with self._window.guard:
            cut = self.facts.note(CUT)
            if self.gone or not self.facts.absorb(rows, asked):
                self.gone = True
                raise OutdatedError(f"thread {self.thread_id!r} was deleted or has expired")
            if distrust and cut != self.facts.note(CUT):
                self._window.distrust()
            self.fence, head = self.facts.fence, self.head
            if distrust and self.fence and head and self.fence.voids(head.id, head.grant):
                self._window.distrust()
            self.deleted_up_to = self.facts.deleted_up_to
            self.mirrored = self.facts.note(MIRRORED)
            self.namespaces = self.facts.namespaces

    def _latest(self) -> Entry | None:
        with self._window.guard:
            return self._window.view.shelf(ROOT).latest()

    def _settle(self, checked: Iterable[str] = ()) -> None:
        """Note the head, after a change to the view. `checked` are ids of records just read."""
        with self._window.guard:
            latest = self._latest()
            self.head = latest and latest.record
            self.stamp = max(self.stamp, self._window.view.stamp)
            top = latest.id if latest else ""
            self._since = max((id for id in (self._since, *checked) if id <= top), default=top)
        self.grew()
