"""Reading a thread from its rows. A worker that knows the thread reads only what is new."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import TYPE_CHECKING, cast

from langgraph_nappai.backends.stored import chains, legacy
from langgraph_nappai.backends.stored import rows as layout
from langgraph_nappai.backends.stored.rows import CHECKPOINTS, CHUNKS, CLAIMS, HEADER, Ledger, Row
from langgraph_nappai.checkpoint.backend import LAST_ID, Entries, Purpose, Thread
from langgraph_nappai.core.errors import OutdatedError, UnreadableError, check_format
from langgraph_nappai.core.steps import DONE, Steps, together
from langgraph_nappai.format.chunks import Branch, Cipher, Tip, link, unseal
from langgraph_nappai.format.records import (
    FORMAT,
    ROOT,
    Entry,
    Header,
    Label,
    Record,
    Survey,
    Writes,
    tips_of,
    values_of,
)
from langgraph_nappai.format.values import Value

if TYPE_CHECKING:
    from langgraph_nappai.backends.stored.backend import StoredBackend

CACHED_THREADS = 2000
CACHED_BYTES = 256 * 1024 * 1024
_FIRST_PAGE, _LARGEST_PAGE = 64, 2000  # rows
_HEAD_PAGE = 10  # rows that hold a header and a latest checkpoint, besides the labels
_LARGE_HEAD = 1000  # bytes
_PAGE_BYTES = 1024 * 1024
_ENTRY_WEIGHT, _CHUNK_WEIGHT = 3000, 100  # bytes that the objects take


class StoredThread(Thread):
    def __init__(self, backend: StoredBackend, id: str, known: StoredThread | None = None) -> None:
        super().__init__(id)
        self.backend = backend
        self.owner = layout.THREAD + id
        self.rows: dict[str, Row] = {}  # of the header, by part
        self.claims: dict[str, layout.Claim] = {}
        self.ledger = Ledger()
        self.is_expired = False  # rows of an earlier life are still there, and must not be seen
        self.entries = Entries()  # the root's, all of them from `floor` up
        self.floor = HEADER
        self.last_records: dict[str, Record] = {}  # what its holder last added to each subgraph
        self.commit: Callable[[str], Steps[None]] | None = None  # stores that, for a namespace
        self.branches: dict[str, list[Branch]] = {}  # by chain
        self._has_other_rows = False
        if known:  # chunks never change, so these stay true
            self.guard = known.guard
            with self.guard:
                head = known.latest and known.latest.record
                in_use = [
                    tip.branch for tip in tips_of(known.latest.values() if known.latest else ())
                ]
                if head and head.delta_depths:  # which rests on its ancestors' chunks
                    in_use += [branch for some in known.branches.values() for branch in some]
                for branch in filter(None, dict.fromkeys([*known.shareable, *in_use])):
                    self.branches.setdefault(branch.chain, []).append(branch)

    @property
    def epoch(self) -> str | None:
        return row.note if (row := self.rows.get(layout.EPOCH)) else None

    @property
    def last_at(self) -> int:
        """The latest timestamp in its header."""
        written = [row.at for row in self.rows.values()]
        return max([0, *written, *(claim.at for claim in self.claims.values())])

    @property
    def weight(self) -> int:
        """About how many bytes this takes."""
        with self.guard:
            branches = {one for some in self.branches.values() for one in some}
            branches.update(self.shareable)
        rows = len(self.entries.ids) + (len(self.latest.writes) if self.latest else 0)
        chunks = sum(len(branch.data) + _CHUNK_WEIGHT * len(branch.ends) for branch in branches)
        return _ENTRY_WEIGHT * rows + chunks + (self.transcript.weight if self.transcript else 0)

    def read_header(self, *, despite_damage: bool = False) -> Steps[None]:
        size, cursor, rows = _FIRST_PAGE, None, list[Row]()
        while True:
            page, cursor = yield from self.backend.read_rows(
                self.owner, CHECKPOINTS, CLAIMS, HEADER, size, cursor
            )
            rows, size = rows + page, _LARGEST_PAGE
            if cursor is None:
                return self._take_header(rows, False, despite_damage)

    def read(self, known: StoredThread | None) -> Steps[StoredThread]:
        """Read the header and the latest checkpoint, and take the older ones from `known`."""
        is_settled = known and not known.is_locked and known.header.status != "pending"
        bottom = known.latest.id if known and known.latest and is_settled else ""

        def is_enough(found: list[Entry]) -> bool:
            head = next((entry for entry in found if entry.visible), None)
            return head is not None and (not bottom or len(found) >= self._worth_keeping(head))

        size = _HEAD_PAGE + (len(known.labels) if known else 2)
        if known and known.latest and bottom and (yield from self._spares_head(known)):
            found, self.floor = [known.latest], bottom
        else:
            found, self.floor = yield from self._fetch(ROOT, CLAIMS, bottom, size, is_enough)
        if known and known.epoch == self.epoch and not self.is_expired and self.rows:
            self.transcript = known.transcript
            if known.ledger.revision == self.ledger.revision and is_settled:
                with self.guard:
                    self.shareable.update(known.shareable)
                    if bottom and self.floor == bottom:
                        older = known.entries.descending(bottom, "")
                        found, self.floor = found + older[1:], known.floor
        self.entries = Entries(found)
        self.latest = self.entries.latest()
        if bottom and not self.latest:
            return (yield from self.read(None))
        if not self.is_expired and self.ledger.head > max(
            (e.id for e in found if e.record), default=""
        ):
            raise UnreadableError(
                f"stored data is damaged: thread {self.id!r} lacks its latest checkpoint"
            )
        if self.header.is_legacy and self.latest:
            self.header = self.header._replace(stamp=self.latest.last_stamp)
        self.trim()
        return self

    def scan(
        self, ns: str, *, top: str = LAST_ID, bottom: str = "", limit: int | None = None
    ) -> Steps[list[Entry]]:
        top, known = min(top, LAST_ID), list[Entry]()
        with self.guard:
            floor = self.floor if ns == ROOT else HEADER
            if top >= floor:
                known = self.entries.descending(top, max(bottom, floor), limit)
            if self.is_expired or bottom >= floor or len(known) == limit:
                return known
        if self.commit:
            yield from self.commit(ns)
        start = min(top, floor)  # so an entry at the floor comes again
        wanted = math.inf if limit is None else limit - len(known) + bool(known)
        size = int(min(3 * wanted + 3, _FIRST_PAGE))
        found, lowest = yield from self._fetch(ns, start, bottom, size, lambda f: len(f) >= wanted)
        yield from self._check_generation()
        found = [entry for entry in found if entry.id < floor]
        with self.guard:
            if ns == ROOT and start == floor == self.floor:
                for entry in found:
                    self.entries.add(entry)
                self.floor = lowest
        self.backend.cache.weigh(self)
        return (known + found)[:limit]

    def record(self, ns: str, id: str) -> Steps[Record | None]:
        last = self.last_records.get(ns)
        return last if last and last.id == id else (yield from super().record(ns, id))

    def load(self, values: Iterable[Value], cipher: Cipher) -> Steps[None]:
        tips = [tip for value in values for tip in value.tips if tip.branch is None]
        tips = tips and self.link(tips, {}, cipher)
        return self._load(tips, cipher) if tips else DONE

    def link(self, tips: list[Tip], bodies: dict[str, list[bytes]], cipher: Cipher) -> list[Tip]:
        """Give tips their branches, from those in hand and these chunks. Return the others."""
        with self.guard:
            for tip in sorted(tips, key=lambda tip: -tip.end):
                known = self.branches.get(tip.chain, [])
                tip.branch = next((b for b in known if b.has(tip.end, tip.nonce)), None)
                tip.branch = tip.branch or link(tip, bodies.get(tip.chain, ()), known, cipher)
                if tip.branch and tip.branch not in known:
                    self.branches[tip.chain] = [*known, tip.branch]
        return [tip for tip in tips if tip.branch is None]

    def stored_bytes(self, survey: Survey) -> Steps[int]:
        size = 0
        for section in sections_of(survey):
            cursor = None
            while True:
                rows, cursor = yield from self.backend.read_rows(
                    self.owner, section, HEADER, "", _FIRST_PAGE, cursor
                )
                size += sum(len(row.body or b"") for row in rows)
                if cursor is None:
                    break
        return size

    def detached(self) -> StoredThread:
        """The same thread, with nothing cached and nothing that has yet to be stored."""
        other = StoredThread(self.backend, self.id)
        other.header, other.ledger, other.is_expired = self.header, self.ledger, self.is_expired
        other.floor = LAST_ID
        return other

    def trim(self) -> None:
        """Forget the entries that no later step is likely to ask for."""
        with self.guard:
            if self.latest and len(self.entries.ids) > (count := self._worth_keeping(self.latest)):
                self.floor = self.entries.descending(self.latest.id, "", count)[-1].id
                self.entries = Entries(self.entries.descending(LAST_ID, self.floor))
            self.forget_old_branches()

    def _spares_head(self, known: StoredThread) -> Steps[bool]:
        """Whether the latest checkpoint is too large to read again, and has not changed."""
        values = known.latest.values() if known.latest else ()
        if sum(len(value.literal) + 4 * len(value.layout) for value in values) < _LARGE_HEAD:
            return False
        yield from self.read_header()
        is_same = (self.header, self.ledger.revision) == (known.header, known.ledger.revision)
        return is_same and not (self.is_expired or self.header.is_legacy)

    def _worth_keeping(self, head: Entry) -> int:
        """`keep_last` looks at every entry, and a delta channel at those back to its snapshot."""
        depths = head.record.delta_depths if head.record else None
        return 2**60 if self.backend.keeps_last else max(depths.values()) + 3 if depths else 2

    def _scan_all(self, namespaces: list[str]) -> Steps[Survey]:
        for ns in namespaces if self.commit else ():
            assert self.commit is not None
            yield from self.commit(ns)
        sections = [CHECKPOINTS + ns for ns in namespaces]
        starts = range(0, len(sections), layout.SECTIONS_PER_READ)
        groups = (sections[start : start + layout.SECTIONS_PER_READ] for start in starts)
        reads = (self.backend.read_sections(self.owner, one, LAST_ID, "") for one in groups)
        rows: dict[str, list[Row]] = {ns: [] for ns in namespaces}
        for page in (yield from together(reads, 4)):
            for section, row in page:
                rows[section[1:]].append(row)
        found = {ns: self._as_entries(ns, some) for ns, some in rows.items()}
        yield from self._check_generation()
        return found

    def _fetch(
        self, ns: str, top: str, bottom: str, size: int, is_enough: Callable[[list[Entry]], bool]
    ) -> Steps[tuple[list[Entry], str]]:
        """Whole entries, and the id down to which they are all that there is."""
        found, header, rows = list[Entry](), list[Row](), list[Row]()
        cursor, wants_header = None, top == CLAIMS
        while True:
            page, cursor = yield from self.backend.read_rows(
                self.owner, CHECKPOINTS + ns, top, bottom, size, cursor
            )
            for row in page:
                (header if row.id >= HEADER else rows).append(row)
            if wants_header and (rows or cursor is None):
                self._take_header(header, has_entries=bool(rows))
                wants_header = False
                if self.is_expired:
                    return [], ""
            is_whole = cursor is None or not rows or rows[-1].part == self.part(layout.RECORD)
            unfinished = [] if is_whole else [row for row in rows if row.id == rows[-1].id]
            whole, rows = rows[: len(rows) - len(unfinished)], unfinished
            found += self._as_entries(ns, whole)
            if cursor is None:
                return found, bottom
            if whole and is_enough(found):
                return found, whole[-1].id
            row_bytes = 1 + sum(len(row.body or b"") for row in page) // max(len(page), 1)
            size = max(1, min(4 * size, _LARGEST_PAGE, _PAGE_BYTES // row_bytes))

    def part(self, name: str) -> str:
        generation = self.ledger.generation
        return f"{name}{layout.GENERATION}{generation}" if generation else name

    def _as_entries(self, ns: str, rows: list[Row]) -> list[Entry]:
        ledger, entries = self.ledger, []
        for id, parts in groupby(rows, key=lambda row: row.id):
            record, writes, children, hidden = None, [], [], False
            for row in parts:
                part, _, generation = row.part.partition(layout.GENERATION)
                if generation != ledger.generation:
                    self._has_other_rows = True
                elif part == layout.HIDDEN:
                    hidden = True
                elif part.startswith(layout.CHILD):
                    children.append(part[1:])
                else:
                    is_record = part == layout.RECORD
                    one = Record.unpack(id, row.body) if is_record else Writes.unpack(row.body)
                    if one.stamp > ledger.voids.get(row.note or "", one.stamp):
                        continue
                    if isinstance(one, Writes):
                        writes.append(one)
                    elif not (ns == ROOT and _is_fenced(one, ledger)):
                        record = one
            if record or writes or children:
                entries.append(Entry(id, record, tuple(writes), tuple(children), hidden))
        return entries

    def _check_generation(self) -> Steps[None]:
        """Rows of another generation may have replaced those that a scan was looking for."""
        if self._has_other_rows and not self.commit:
            now = StoredThread(self.backend, self.id)
            yield from now.read_header()
            if now.ledger.generation != self.ledger.generation:
                raise OutdatedError(f"thread {self.id!r} keeps being replaced")

    def _take_header(
        self, rows: list[Row], has_entries: bool, despite_damage: bool = False
    ) -> None:
        self.rows = found = {row.part: row for row in rows if row.id == HEADER}
        claims = (_claim(row) for row in rows if row.id == CLAIMS)
        self.claims = {claim.id: claim for claim in claims if claim}
        born = found.get(layout.BORN)
        if born and born.note != str(FORMAT) and (born.note or "").isdecimal():
            check_format(int(born.note or 0), FORMAT, f"thread {self.id!r}")
        try:
            header, ledger = _read_header(found)
        except (UnreadableError, ValueError, TypeError):
            if not despite_damage:
                raise UnreadableError(f"the header of thread {self.id!r} is damaged") from None
            header, ledger = Header(), Ledger()
        holders = [claim for claim in self.claims.values() if claim.tag and claim.is_live]
        has_run_out = ledger.ttl and layout.ALIVE not in found
        is_in_use = any(claim.tag == ledger.holder for claim in holders)
        self.is_expired = bool(has_run_out and not is_in_use) or (has_entries and not born)
        self.is_expired |= legacy.COPYING in found
        self.header, self.ledger = header, ledger
        if self.is_expired:
            self.header = header.remains()._replace(is_copying=header.is_copying)
        self.labels = {
            part[1:]: Label(
                row.note or "",
                row.body.decode(errors="replace") if type(row.body) is bytes and row.body else None,
            )
            for part, row in found.items()
            if part.startswith(layout.LABEL) and not (self.is_expired and header.kept_for is None)
        }
        self.is_locked = bool(holders)
        self.is_starting = not is_in_use and any(claim.purpose == "run" for claim in holders)
        self.deleted_up_to = (self.epoch or "").partition(" ")[2] or None

    def _load(self, tips: list[Tip], cipher: Cipher) -> Steps[None]:
        if not (yield from chains.load(self, tips, cipher)):
            self.backend.cache.discard(self.id)
            raise OutdatedError(f"a piece of thread {self.id!r} is missing")
        self.backend.cache.weigh(self)


class ThreadCache:
    """The threads that were used last, within a count and a size."""

    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._kept: OrderedDict[str, tuple[StoredThread, int]] = OrderedDict()
        self._weight = 0

    def get(self, thread_id: str) -> StoredThread | None:
        kept = self._kept.get(thread_id)
        return kept and kept[0]

    def keep(self, thread: StoredThread) -> None:
        weight = thread.weight
        with self._guard:
            self.discard(thread.id)
            if thread.latest:
                self._kept[thread.id] = thread, weight
                self._weight += weight
            while len(self._kept) > CACHED_THREADS or self._weight > CACHED_BYTES:
                self.discard(next(iter(self._kept)))

    def weigh(self, thread: StoredThread) -> None:
        if self.get(thread.id) is thread:
            self.keep(thread)

    def discard(self, thread_id: str) -> None:
        with self._guard:
            self._weight -= self._kept.pop(thread_id, (None, 0))[1]


def sections_of(survey: Survey) -> set[str]:
    used = {CHUNKS + tip.chain for tip in tips_of(values_of(survey))}
    return used | {CHECKPOINTS + ns for ns in survey}


def _read_header(rows: dict[str, Row]) -> tuple[Header, Ledger]:
    if layout.STATE not in rows:
        if layout.BORN in rows and rows[layout.BORN].note == str(FORMAT):
            raise ValueError
        is_empty = rows.keys() <= {layout.EPOCH}
        return (Header(), Ledger()) if is_empty else legacy.read_header(rows)
    header_fields, ledger_fields = unseal(rows[layout.STATE].body)
    header, ledger = Header(*header_fields), Ledger(*ledger_fields)
    if ledger.head and not ledger.ttl and layout.BORN not in rows and not rows[layout.STATE].life:
        raise ValueError
    listing = ledger.listing and layout.Listing(*ledger.listing)
    return header._replace(namespaces=tuple(header.namespaces)), ledger._replace(listing=listing)


def _claim(row: Row) -> layout.Claim | None:
    """One that is damaged counts for nothing."""
    purpose, ticket, tag, *_ = f"{row.note}  ".split(" ")
    if not ticket.isdecimal():
        return None
    is_live = not tag or (row.life or 0) > layout.CLAIM_OUTLIVES
    return layout.Claim(row.part, cast(Purpose, purpose), int(ticket), tag, is_live, row.at)


def _is_fenced(record: Record, ledger: Ledger) -> bool:
    if ledger.fence is None or record.grant is None:
        return False
    grant, head_id = ledger.fence
    return record.grant < grant and record.id > head_id
