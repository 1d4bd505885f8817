"""Writing to one thread. A step's rows go in one atomic batch, with or after their chunks.

No write is conditional. Instead a write counts only if the thread's header was read no longer
than its validity before the write landed, and whoever removes rows first changes the header, then
waits out that validity, and only then looks at what is in use. So either the remover sees the
write, or the writer sees the remover, and then sends again what it shares with the removed rows.
"""

from __future__ import annotations

import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from langgraph_nappai.checkpoint.log import index
from langgraph_nappai.checkpoint.log.backend import (
    Backend,
    Change,
    Delete,
    Indexed,
    Put,
    Summary,
)
from langgraph_nappai.checkpoint.log.batcher import WriteBatcher, size_of
from langgraph_nappai.checkpoint.log.header import Fence, header_row
from langgraph_nappai.checkpoint.log.reader import ThreadReader
from langgraph_nappai.core.errors import OutdatedError, StorageError
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format import layout
from langgraph_nappai.format.chunks import Cipher, Tip
from langgraph_nappai.format.layout import CHECKPOINTS, CHILD, CUT, FENCE, HIDDEN, RECORD, WRITES
from langgraph_nappai.format.records import FORMAT, ROOT, Place, Record, Writes, tips_of
from langgraph_nappai.format.values import Value

if TYPE_CHECKING:
    from langgraph_nappai.checkpoint.catalog import Catalog

_CHILDREN_REMEMBERED = 16
_CACHED_ROOT_ENTRIES = 6


class NewRow(NamedTuple):
    ns: str
    id: str
    part: str
    body: bytes = b""
    item: Record | Writes | None = None  # what the body holds


class Removal(NamedTuple):
    """Checkpoints that were announced as hidden, and can be dropped from `ready_at` on."""

    at: int
    ready_at: float
    hidden: set[Place]


def writes_part(writes: Writes, body: bytes) -> str:
    return f"{WRITES}{writes.stamp:014x}{zlib.crc32(body):08x}"


class ThreadLog(ThreadReader):
    def __init__(
        self,
        backend: Backend,
        thread_id: str,
        ttl: float,
        on_growth: Callable[[ThreadLog], None],
        caches_all: bool,
    ) -> None:
        super().__init__(backend, thread_id, ttl)
        self.removal: Removal | None = None
        self.catalog: Catalog  # set when the log is opened for writing
        self.queues_status = False  # as format 1 did, because `reindex` has yet to run
        self._on_growth = on_growth
        self._caches_all = caches_all
        self._batcher = WriteBatcher(self.guard)
        self._is_slow = False

    def grew(self) -> None:
        self._on_growth(self)

    def next_stamp(self, least: int) -> int:
        with self.guard:
            self.stamp = max(least, self.stamp + 1)
            return self.stamp

    def share(self, values: list[Value], cipher: Cipher, generation: int) -> Steps[None]:
        """Let new values share the chunks of these, which were visible in that generation."""
        if tips := tips_of(values):
            yield from self.load_chunks(values, cipher)
            self.chunks.trust(tips, generation)

    def add_checkpoint(
        self,
        ns: str,
        record: Record,
        parent: Record | None,
        cipher: Cipher,
        fence: Fence | None,
        hide: Sequence[Place],
        relists: bool,
        listing: list[Change],
    ) -> Steps[None]:
        """Store a record, and with it hide the checkpoints in `hide`."""
        header, life, cut = self.header, self.expiry.life, self.header.cut
        with self.guard:
            before = self.entries.latest(ns)
        # The fence must outrank whatever the holder before may still send.
        sets_fence = fence is not None and fence != header.fence
        at = header.tick(header.clock + 1000 if sets_fence else 0)
        rows = [NewRow(ns, record.id, RECORD, record.pack(), record)]
        if hide:
            rows += [NewRow(*place, HIDDEN) for place in hide]
        notes = []
        if record.caller and not (parent and parent.caller == record.caller):
            rows.append(NewRow(*record.caller, CHILD + ns))
        elif ns != ROOT and not record.caller:
            notes.append(header_row(at, CHILD + ns, "", life))
        if fence and sets_fence:
            notes.append(header_row(at, FENCE, " ".join(map(str, fence)), life))
        changes: list[Change] = [*notes, *listing]
        moves_head = before is None or record.id > before.id
        if (moves_head and relists) or not header.format:
            changes.append(Summary(at, record.stamp, record.scheduled or ns != ROOT, life))
        if record.run_id and not (parent and parent.run_id == record.run_id):
            entries = [index.run_entry(self.thread_id, ns, record.run_id)]
            changes.append(Indexed(at, life, entries, []))
        yield from self._append(at, rows, record.values(), changes, cipher, parent)
        for note in notes:
            header.learn(note.part, note.note or "", at)
        if cut != header.cut and parent and record.delta_depths:
            yield from self._withdraw_if_orphaned(ns, record, parent)
        if (
            moves_head
            and before
            and self.queues_status
            and (answered := index.status_entries(self.thread_id, before))
        ):
            with suppress(StorageError):  # the checkpoint is stored, and a listing checks anyway
                yield from self.backend.write_index(header.tick(), 0, [], answered)

    def add_writes(
        self,
        ns: str,
        id: str,
        writes: Writes,
        cipher: Cipher,
        put_follows: bool,
        listing: list[Change],
    ) -> Steps[None]:
        at, body = self.header.tick(), writes.pack()
        rows = [NewRow(ns, id, writes_part(writes, body), body, writes)]
        head, values = self.head, [writes.payload]
        if listing:
            changes = [*listing, Summary(at, writes.stamp, True, self.expiry.life)]
            if self.queues_status:
                entries = [index.status_entry(self.thread_id, writes)]
                changes.append(Indexed(at, self.expiry.life, entries, []))
            return self._append(at, rows, values, changes, cipher, None)
        # The put waits for a delta channel's writes, so those cannot wait for the put.
        may_wait = put_follows and not (writes.stopped or (head and head.delta_depths))
        return self._append(at, rows, values, [], cipher, None, may_wait)

    def set_note(self, part: str, note: str) -> Steps[None]:
        return self.write_header([header_row(self.header.tick(), part, note, self.expiry.life)])

    def write_header(self, changes: list[Change]) -> Steps[None]:
        """Write to the header and the index, without extending the thread's life."""
        if changes:
            yield from self.write(changes)
        for change in changes:
            if isinstance(change, Put):
                self.header.learn(change.part, change.note or "", change.at)

    def cut(self, changes: Iterable[Change], kept_children: Sequence[str] = ()) -> Steps[int]:
        """Hide or remove rows, and tell every worker so. Return the announcement's timestamp."""
        at = self.header.tick(self.header.clock + 1000)
        earlier = (self.header.cut or "").split(" ")[1:]
        note = " ".join([os.urandom(6).hex(), *[*kept_children, *earlier][:_CHILDREN_REMEMBERED]])
        announcement = header_row(at, CUT, note, self.expiry.life)
        try:
            for batch in list(layout.in_batches(changes, size_of)) or [[]]:
                yield from self.write([*batch, announcement])
        finally:
            with self.guard:  # a write must not find the new note beside the old trust
                self.header.learn(CUT, note, at)
                self.forget()
        return at

    def relist(self) -> Steps[None]:
        """Make the list of threads and the index agree with the latest checkpoint."""
        yield from self.refresh()
        with self.guard:
            latest = self.entries.latest()
        at, life = self.header.tick(), self.expiry.life
        summary = Summary(at, 0, False, 0)
        if latest and latest.record:
            entries = index.status_entries(self.thread_id, latest) * self.queues_status
            yield from self.backend.write_index(at, life, entries, [])
            summary = latest.summary(at, life)
        yield from self.write([summary])

    def renew(self) -> Steps[None]:
        """Give every row in use a new life, so that none expires before the thread does."""
        began, life = time.monotonic(), self.expiry.life
        thread = yield from self.survey()
        entries = [entry for entries in thread.values() for entry in entries]
        chains = {tip.chain for entry in entries for tip in tips_of(entry.values())}
        sections = [*(layout.CHUNKS + c for c in chains), *(CHECKPOINTS + ns for ns in thread)]
        renewals = (self.backend.renew(self.owner, s, layout.ANY_ID, life) for s in sections)
        yield from together(renewals, 4)
        in_use = index.entries_in_use(self.thread_id, thread)
        yield from self.backend.write_index(self.header.tick(), life, in_use, [])
        yield from self.relist()
        notes = [header_row(at + 1, part, note, life) for part, at, note in self.header.notes()]
        lifetimes = self.expiry.rows_for_write(self.header.tick(), 0, began)
        yield from self.write([*notes, *lifetimes])
        self.expiry.written(began, all_rows=True)

    def _append(
        self,
        at: int,
        rows: list[NewRow],
        values: list[Value],
        changes: list[Change],
        cipher: Cipher,
        parent: Record | None,
        may_wait: bool = False,
    ) -> Steps[None]:
        """Store rows with the chunks of their values and with `changes`, and cache them."""
        header, expiry, began = self.header, self.expiry, time.monotonic()
        tips, is_new, life = tips_of(values), not header.format, expiry.life
        for ns, id, part, body, _ in rows:
            changes.append(Put(at, CHECKPOINTS + ns, id, part, None, body, life))
        if life or header.format != FORMAT:
            changes += expiry.rows_for_write(at, header.format, began)
        with self.guard:
            cache, cut, generation = self.entries, header.cut, self.chunks.generation
            chunks = self.chunks.unsent(tips, self.chunks.stored, cipher, at, life) if tips else []
        if self.backend.is_shared:
            _check_size(values)
            yield from self._send_shared(rows, changes, chunks, may_wait)
        else:
            yield from self.write(chunks + changes)
        with self.guard:
            header.format = FORMAT
            self._own_writes += 1
            if life or is_new:
                expiry.written(began, all_rows=is_new)
            if tips:
                self.chunks.trust(tips, generation)
            if cache is self.entries:
                self._cache(rows)
        if cache is not self.entries or cache.floor is None:
            yield from self.refresh()
        if cut != header.cut and tips:
            yield from self._resend(tips, rows[0].ns, parent, cipher)

    def _send_shared(
        self, rows: list[NewRow], changes: list[Change], chunks: list[Change], may_wait: bool
    ) -> Steps[None]:
        if sum(map(size_of, chunks)) > layout.BATCH_BYTES // 2:
            yield from self.write_all(chunks)
        else:
            changes += chunks
        write = self._batcher.write_soon if may_wait else self._batcher.write_now
        keys = {(row.id, row.part) for row in rows}
        self._sending |= keys
        try:
            yield from write(changes, self._send)
        except BaseException as error:
            added = [entry for one in changes if isinstance(one, Indexed) for entry in one.add]
            if added:  # what the header noted ahead of this write has to be read again
                self.header.unlearn(layout.LISTED)
                self.expiry.trusted_until = -math.inf
            if isinstance(error, OutdatedError) and self.gone:
                # A delete outranks what is written to the thread, but not to the index.
                yield from self.backend.write_index(self.header.tick(), 0, [], added)
            raise
        finally:
            self._sending -= keys

    def write(self, changes: list[Change]) -> Steps[None]:
        """Shared storage ignores a write that crosses an erase. In RAM, the two cannot cross."""
        with self.guard:
            if self.gone:
                raise OutdatedError(f"thread {self.thread_id!r} was deleted or has expired")
            return self.backend.write(self.owner, changes)

    def write_all(self, changes: Iterable[Change]) -> Steps[None]:
        """Write any amount, in no particular order."""
        yield from together((self.write(b) for b in layout.in_batches(changes, size_of)), 4)

    def _send(self, changes: list[Change]) -> Steps[None]:
        """Write a batch, and see to it that the header is valid when it has landed."""
        began, writing = time.monotonic(), self.write(changes)
        if self.is_stale(0.5) and not self._is_slow:
            yield from together([writing, self.refresh()])
        else:
            yield from writing
        self._is_slow = time.monotonic() - began > self.backend.header_validity
        if self.gone or self.is_stale():
            yield from self.refresh()

    def _cache(self, rows: list[NewRow]) -> None:
        cache = self.entries
        for row in rows:
            if row.part != HIDDEN or row.ns == ROOT or cache.get(row.ns, row.id):
                entry = cache.add(*row)
                # A later holder's fence may have been read while this row was on its way.
                if self.header.fence and row.ns == ROOT:
                    self._apply_fence([entry])
        if rows[0].part == RECORD and rows[0].ns == ROOT and cache.floor is not None:
            latest = cache.latest()
            self.head = head = latest and latest.record
            if head:
                # Where a read costs a request, the ancestors that delta channels replay stay too.
                depths = head.delta_depths if self.backend.is_shared else None
                count = _CACHED_ROOT_ENTRIES + (max(depths.values()) if depths else 0)
                cache.trim(head.id, None if self._caches_all else count)
                self.chunks.trim(head)

    def _resend(
        self, tips: list[Tip], ns: str, parent: Record | None, cipher: Cipher
    ) -> Steps[None]:
        """A prune began while a write was on its way, so it may not have seen that write."""
        entry = (yield from self.recall(ns, parent.id)) if parent else None
        safe = tips_of(parent.values()) if parent and entry and entry.visible else []
        stored = {tip.branch: tip.end for tip in safe if tip.branch}
        with self.guard:
            at, life = self.header.tick(), self.expiry.life
            chunks = self.chunks.unsent(tips, stored, cipher, at, life)
        yield from self.write_all(chunks)

    def _withdraw_if_orphaned(self, ns: str, record: Record, parent: Record) -> Steps[None]:
        """A prune that took the parent without seeing this child takes what it must replay."""
        entry = yield from self.recall(ns, parent.id)
        if entry and entry.visible:
            return
        yield from self.refresh()  # that prune may be later than the one that was seen
        own = yield from self.recall(ns, record.id)
        if own and own.visible and record.id not in (self.header.cut or "").split(" "):
            yield from self.cut([Delete(self.header.tick(), CHECKPOINTS + ns, record.id, RECORD)])
            yield from self.refresh()
            raise OutdatedError(f"checkpoint {parent.id} was pruned")


def _check_size(values: list[Value]) -> None:
    size = sum(value.size for value in values)
    if size > layout.LARGEST_STATE:
        raise ValueError(f"this state takes {size:,} bytes, the limit is {layout.LARGEST_STATE:,}")
