"""Writing to one thread. Its rows share a partition, so each write is one atomic batch."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from langgraph_nappai import inputs
from langgraph_nappai.cassandra import layout
from langgraph_nappai.cassandra.carpool import Carpool
from langgraph_nappai.cassandra.database import Call, Database, in_batches
from langgraph_nappai.cassandra.facts import ALIVE, BORN, COPYING, CUT, EPOCH, FENCE, MIRRORED
from langgraph_nappai.cassandra.index import Index, Listing, run_listings, status_listings
from langgraph_nappai.cassandra.layout import CHILD, FACTS, HIDDEN, RECORD, ROWS, WRITES, section_of
from langgraph_nappai.cassandra.piece_cache import pack_piece
from langgraph_nappai.cassandra.thread_reader import ThreadReader, Weigh, piece_id
from langgraph_nappai.cassandra.window import Key, View
from langgraph_nappai.checkpoint.pieces import Value
from langgraph_nappai.checkpoint.reading import survey
from langgraph_nappai.checkpoint.records import ROOT, Entry, Place, Record, Writes, depth_of
from langgraph_nappai.checkpoint.storage import OutdatedError
from langgraph_nappai.errors import StorageError
from langgraph_nappai.steps import Steps, sleep, together

# A put and a prune each write and then read, so at least one sees the other. Only on a thread
# that was never pruned does a put read side by side; so it reads again if it took longer than
# this, and the first prune waits this long before it removes anything that a put might need.
_GRACE = 0.1
# Puts come in bursts, and one check for a delete serves all that begin this soon after it. A
# delete waits as long before it returns, so a put that begins after that always checks.
_CHECK_HOLDS = 0.025

T = TypeVar("T")
Row = tuple[Key, bytes, Any]


def chains_of(ns: str, entries: Iterable[Entry]) -> set[str]:
    """The chains that these entries use, less those of the graphs that called them."""
    chains = (value.piece.chain for entry in entries for value in entry.values() if value.piece)
    return {chain.id for chain in chains if chain.belongs_to(depth_of(ns))}


class CassandraLog(ThreadReader):
    def __init__(
        self, database: Database, thread_id: str, ttl: int, weigh: Weigh, always_pruned: bool
    ) -> None:
        super().__init__(database, thread_id, ttl, weigh)
        self._index = Index(database, self.facts.life)
        self._ttl = ttl
        self._always_pruned = always_pruned
        self._grace_until = 0.0
        self._carpool = Carpool(database)

    def add_checkpoint(
        self, ns: str, record: Record, parent: Record | None, builds_on: Place | None
    ) -> Steps[None]:
        facts = self.facts
        yield from self._make_ready()
        cut = facts.note(CUT)
        if builds_on and not (yield from self._is_visible(*builds_on)):
            raise OutdatedError(f"checkpoint {builds_on[1]} was pruned")
        with self._window.guard:
            before = self._window.view.shelf(ns).latest()
        at, calls = facts.tick(), []
        rows: list[Row] = [((ns, record.id, RECORD), layout.pack_record(record), record)]
        if record.anchor and not (parent and parent.anchor == record.anchor):
            rows.append(((*record.anchor, CHILD + ns), b"", None))
        elif ns != ROOT and not record.anchor and ns not in self.namespaces:
            calls.append(facts.fact(at, CHILD + ns))
        moves_head = before is None or record.id > before.id
        if moves_head or not facts.born:
            calls.append(facts.summary(at, record.stamp, record.scheduled or ns != ROOT))
        fence, fenced = self.next_fence, None
        if fence and fence.grant == record.grant and fence != self.fence:
            # Well above whatever the holder before may still send.
            fenced = f"{fence.grant} {fence.stamp} {fence.head_id}", facts.tick(at + 1000)
            calls.append(facts.fact(fenced[1], FENCE, fenced[0]))
        is_new_run = not (parent and parent.run_id == record.run_id)
        listings = run_listings(self.thread_id, ns, [record]) if is_new_run else set()
        writing: list[Steps[Any]] = [self._write(at, rows, record.values(), calls)]
        if listings:
            writing.append(self._index.add(at, listings))
        newest = self.head if builds_on and builds_on[0] == ROOT else before
        if builds_on and (cut is not None or not newest or newest.id != builds_on[1]):
            yield from self._unlisting(
                at, listings, together([together(writing), self.refresh()], width=1)
            )
        else:
            checked_at = facts.checked_at
            if time.monotonic() - checked_at > _CHECK_HOLDS:
                checked_at = time.monotonic()
                writing.append(self.refresh())
            results = yield from self._unlisting(at, listings, together(writing))
            if builds_on and (any(results) or time.monotonic() - checked_at > _GRACE):
                yield from self.refresh()
        if fenced:
            facts.learn(FENCE, *fenced)
            self.fence = facts.fence
        if builds_on and cut != facts.note(CUT):
            yield from self._withdraw_if_undercut(ns, record, builds_on)
        if ns != ROOT and not record.anchor and ns not in self.namespaces:
            self.namespaces += (ns,)
        if moves_head and before and (stale := status_listings(self.thread_id, before)):
            with suppress(StorageError):  # the checkpoint is stored, and a listing checks anyway
                yield from self._index.remove(facts.tick(), stale)

    def add_writes(self, ns: str, id: str, writes: Writes, in_run: bool) -> Steps[None]:
        yield from self._make_ready()
        at, calls, listings = self.facts.tick(), [], []
        if writes.trouble and (self.head is None or id >= self.head.id or ns != ROOT):
            entry = Entry(id)
            entry.writes = (writes,)
            listings = status_listings(self.thread_id, entry)
            yield from self._index.add(at, listings)  # first, so no waiting thread goes unlisted
            calls.append(self.facts.summary(at, writes.stamp, True))
        body = layout.pack_writes(writes)
        key = (ns, id, f"{WRITES}{writes.stamp:014x}{zlib.crc32(body):08x}")
        rows: list[Row] = [(key, body, writes)]
        if in_run and self.head and not listings:
            # The put waits for a delta channel's writes, so those cannot wait for the put.
            may_wait = not writes.trouble and not self.head.replays
            return (yield from self._write(at, rows, [writes.payload], calls, may_wait))
        write = self._write(at, rows, [writes.payload], calls)
        yield from self._unlisting(at, listings, together([write, self.refresh()]))

    def hide(self, ns: str, entries: list[Entry], heirs: list[str]) -> Steps[None]:
        head, first_cut = self.head, self.facts.note(CUT) is None
        keys = [(ns, entry.id, HIDDEN) for entry in reversed(entries)]
        at = self.facts.tick()
        calls = [self.facts.row(at, (section_of(ns), id, part), b"") for _, id, part in keys]
        yield from self._cut(at, calls, heirs, lambda view: [view.add(key, b"") for key in keys])
        if first_cut:
            self._grace_until = time.monotonic() + _GRACE
        if any(
            entry.record and (entry.record.replays or chains_of(ns, [entry])) for entry in entries
        ):
            yield from sleep(self._grace_until - time.monotonic())
        yield from self.refresh(entries[-1].id if ns == ROOT else None)
        if head and head.id in (entry.id for entry in entries) and ns == ROOT:
            yield from self._relist()

    def drop(self, ns: str, entries: list[Entry], kept: list[Entry]) -> Steps[None]:
        at, owner, section = self.facts.tick(), self.facts.owner, section_of(ns)
        ids = [entry.id for entry in entries]
        # Tombstones that are open at the old end merge into one; single ones pile up.
        oldest_kept = min((entry.id for entry in kept), default=FACTS)
        calls: list[Call] = [
            (layout.DROP_ID, (at, owner, section, id)) for id in ids if id > oldest_kept
        ]
        if below := [id for id in ids if id < oldest_kept]:
            calls.append((layout.DROP_UP_TO, (at, owner, section, max(below))))
        if not kept and ns in self.namespaces:
            calls.append((layout.DROP_PART, (at, owner, section_of(ROOT), FACTS, CHILD + ns)))
        chains = chains_of(ns, entries) - chains_of(ns, kept)
        calls += [(ROWS.drop_section, (at, owner, f"p{chain_id}")) for chain_id in chains]
        yield from self._cut(at, calls, [], lambda view: view.remove(ns, ids))
        self._pieces.drop(chains)
        remaining = run_listings(self.thread_id, ns, (entry.record for entry in kept))
        yield from self._index.remove(at, self._listings({ns: entries}) - remaining)

    def note_mirrored(self, note: str) -> Steps[None]:
        at = self.facts.tick()
        yield from self._database.write([self.facts.fact(at, MIRRORED, note)])
        self.facts.learn(MIRRORED, note, at)
        self.mirrored = self.facts.note(MIRRORED)
        self.grew()

    def pin(self, pinned: bool) -> Steps[None]:
        if self._ttl and self.facts.born and not self.gone:
            self.facts.set_ttl(0 if pinned else self._ttl)
            self._index = Index(self._database, self.facts.life)
            yield from self._make_ready()

    def paste(self, shelves: dict[str, list[Entry]]) -> Steps[None]:
        yield from self._make_ready()
        self.facts.copying = True
        try:
            yield from self._database.write([self.facts.fact(self.facts.tick(), COPYING)])
            yield from super().paste(shelves)
            where = (self.facts.tick(), self.facts.owner, section_of(ROOT), FACTS, COPYING)
            yield from self._database.write([(layout.DROP_PART, where)])
        except BaseException:
            self.gone = True
            raise
        self.facts.copying = False

    def erase(self, deleted_up_to: str | None) -> Steps[None]:
        listings = self._listings((yield from survey(self)))
        at, marker = self.facts.burial(deleted_up_to)
        rows = layout.DROP_ALL if deleted_up_to else layout.DROP_CHECKPOINTS
        where = (at, self.facts.owner)
        yield from self._database.write([(rows, where), (layout.DROP_THREAD, where), marker])
        self.gone = True
        yield from together([self._index.remove(at, listings), sleep(_CHECK_HOLDS)])

    def _unlisting(self, at: int, listings: Iterable[Listing], steps: Steps[T]) -> Steps[T]:
        """A delete buries what is written to the thread's partition, but not to the index."""
        try:
            return (yield from steps)
        except OutdatedError:
            yield from self._index.remove(at, listings)
            raise

    def _make_ready(self) -> Steps[None]:
        if self.facts.expired:
            yield from self.erase(None)
        if self.gone:
            raise OutdatedError(f"thread {self.thread_id!r} was deleted or has expired")
        if time.monotonic() >= self.facts.renew_by:
            yield from self._renew()

    def _write(
        self,
        at: int,
        rows: list[Row],
        used: Iterable[Value],
        calls: list[Call],
        may_wait: bool = False,
    ) -> Steps[None]:
        """Store rows together with `calls`. Pieces that do not fit in that batch go before it."""
        facts, values, began = self.facts, list(used), time.monotonic()
        _check_size(rows, values)
        pieces = self._pieces.unstored(values)
        calls += [facts.row(at, (section_of(key[0]), *key[1:]), body) for key, body, _ in rows]
        calls += facts.heartbeat(at)
        cut = "0" if self._always_pruned and not facts.born else None
        if cut:
            calls.append(facts.fact(at, CUT, cut))
            facts.learn(CUT, cut, at)
        addressed = ((f"p{p.chain.id}", piece_id(p.end), p.nonce.hex(), p) for p in pieces)
        batches = in_batches(facts.row(at, one[:3], pack_piece(one[3])) for one in addressed)
        keys = {key for key, _, _ in rows}
        self._window.sending |= keys
        try:
            if sum(piece.end - (piece.base.end if piece.base else 0) for piece in pieces) < 2**17:
                calls += [call for batch in batches for call in batch]
            else:
                yield from together(map(self._database.write, batches), 4)
            yield from (self._carpool.ride if may_wait else self._carpool.drive)(calls)
            facts.written(began)
            self._pieces.stored(pieces)
            self._window.apply(lambda view: [view.add(*row) for row in rows])
            self._settle()
        finally:
            self._window.sending -= keys

    def _cut(
        self, at: int, calls: list[Call], heirs: list[str], change: Callable[[View], object]
    ) -> Steps[None]:
        """Remove or hide rows, and tell other workers that what they have cached is out of date."""
        cut = self.facts.new_cut(heirs)
        for batch in in_batches(calls):
            try:
                yield from self._database.write([*batch, self.facts.fact(at, CUT, cut)])
            except BaseException:
                self.forget()
                raise
        with self._window.guard:
            self._window.apply(change, removes=True)
            self.facts.learn(CUT, cut, at)
            self._settle()

    def _is_visible(self, ns: str, id: str) -> Steps[bool]:
        entry = yield from self.recall(ns, id)
        return bool(entry and entry.visible)

    def _withdraw_if_undercut(self, ns: str, record: Record, base: Place) -> Steps[None]:
        """A prune that took the parent without seeing this child may take what they share."""
        if (yield from self._is_visible(*base)):
            return
        yield from self.refresh()  # that prune may be later than the one that was seen
        seen = record.id in (self.facts.note(CUT) or "").split(" ")
        if seen or not (yield from self._is_visible(ns, record.id)):
            return
        at, key = self.facts.tick(), (self.facts.owner, section_of(ns), record.id, RECORD)
        self.forget()
        yield from self._cut(at, [(layout.DROP_PART, (at, *key))], [], lambda _: self.forget())
        yield from self.refresh()
        raise OutdatedError(f"checkpoint {base[1]} was pruned")

    def _relist(self) -> Steps[None]:
        """List the thread as its latest entry has it."""
        yield from self.refresh()
        if self.head is None:
            yield from self._reload()
        latest, at = self._latest(), self.facts.tick()
        call: Call = (layout.DROP_THREAD, (at, self.facts.owner))
        if latest and latest.record:
            yield from self._index.add(at, status_listings(self.thread_id, latest))
            call = self.facts.summary(at, latest.record.stamp, latest.record.scheduled)
        yield from self._database.write([call])

    def _listings(self, shelves: dict[str, list[Entry]]) -> set[Listing]:
        found = {
            one for es in shelves.values() for e in es for one in status_listings(self.thread_id, e)
        }
        for ns, entries in shelves.items():
            found |= run_listings(self.thread_id, ns, (entry.record for entry in entries))
        return found

    def _renew(self) -> Steps[None]:
        """Write every row that is in use again, so that none expires before the thread does."""
        facts, began = self.facts, time.monotonic()
        shelves = yield from survey(self)
        chains = {chain_id for shelf in shelves.items() for chain_id in chains_of(*shelf)}
        sections = [*(f"p{chain_id}" for chain_id in chains), *map(section_of, shelves)]
        yield from together(map(self._renew_section, sections), 4)
        runs = {one for one in self._listings(shelves) if one.is_run}
        yield from self._index.add(facts.tick(), runs)
        yield from self._relist()
        at = facts.tick()
        yield from self._database.write(
            [facts.fact(at, BORN, str(layout.FORMAT)), *facts.heartbeat(at)]
        )
        facts.renewed(began)

    def _renew_section(self, section: str) -> Steps[None]:
        facts, cursor = self.facts, None
        while True:
            values = (facts.owner, section, FACTS, "")
            page, cursor = yield from self._database.page(ROWS.read, values, 64, cursor)
            # Only just above the old timestamp, so that a delete or prune since then stands.
            calls = [
                facts.fact(noted + 1, part, note)
                if id == FACTS
                else facts.row(written + 1, (section, id, part), body)
                for id, part, note, _, noted, written, body in page
                if id != FACTS or part not in (BORN, ALIVE, EPOCH)
            ]
            for batch in in_batches(calls):
                yield from self._database.write(batch)
            if cursor is None:
                return


def _check_size(rows: list[Row], values: list[Value]) -> None:
    (ns, id, _), body, _ = rows[0]
    inputs.check_key(id, "checkpoint_id")
    if len(ns) > 16_000:
        raise ValueError(f"checkpoint_ns has {len(ns):,} characters, the limit is 16,000")
    for what, size, limit in (
        ("this state", sum(value.size for value in values), layout.LARGEST_STATE),
        ("this list of channels", len(body), layout.LARGEST_ROW),
    ):
        if size > limit:
            raise ValueError(f"{what} takes {size:,} bytes, the limit is {limit:,}")
