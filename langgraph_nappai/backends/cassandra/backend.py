"""Threads on Cassandra. A thread is a partition, so a batch of its rows is atomic."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from langgraph_nappai.backends.cassandra import index, running, statements
from langgraph_nappai.backends.cassandra.connection.database import (
    Database,
    Rows,
    about_tombstones,
    size_of,
)
from langgraph_nappai.backends.cassandra.connection.scans import FIRST_TOKEN, TableScan, in_ranges
from langgraph_nappai.backends.cassandra.expiry import row_life
from langgraph_nappai.backends.cassandra.hold import CassandraHold
from langgraph_nappai.backends.cassandra.index import SECOND, SETTLED
from langgraph_nappai.backends.cassandra.statements import call_for, located
from langgraph_nappai.backends.stored import rows as layout
from langgraph_nappai.backends.stored.backend import (
    ALL_STATUSES,
    ALL_THREADS,
    COMPLETE,
    StoredBackend,
)
from langgraph_nappai.backends.stored.claims import new_tag
from langgraph_nappai.backends.stored.hold import label_row, labels_life
from langgraph_nappai.backends.stored.legacy import KEPT
from langgraph_nappai.backends.stored.rows import Change, Listing, Row
from langgraph_nappai.backends.stored.thread import StoredThread
from langgraph_nappai.checkpoint.backend import Hold, Position, Purpose, Thread, ThreadSearch
from langgraph_nappai.checkpoint.status import STATUSES
from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.layout import in_batches
from langgraph_nappai.format.records import Label

_KEY_DIGITS = 64


class CassandraBackend(StoredBackend):
    def __init__(self, database: Database, ttl: int, indexed: set[str], keeps_last: bool) -> None:
        super().__init__(ttl, indexed, keeps_last)
        self.database = database
        self._threads = TableScan(database, statements.SUMMARIES, expiring=bool(ttl))
        self._shared_keys = TableScan(database, statements.SHARED_KEYS)
        self._guard = threading.Lock()
        self._worker = new_tag()
        self.slots = running.Slots(self._worker)
        self._claimed: set[str] = set()  # threads in which a claim may bear this worker's name
        self._claimed_at = 0

    def hold(self, thread_id: str, purpose: Purpose) -> Hold:
        inputs.check_key(thread_id, "thread_id")
        return CassandraHold(self, thread_id, purpose)

    def ticket(self) -> Steps[int]:
        return self.database.server_time()

    def claim_id(self, thread_id: str) -> str:
        """A worker uses one row over and over, as a new one each time would leave a tombstone."""
        with self._guard:
            is_taken = thread_id in self._claimed
            self._claimed.add(thread_id)
        return new_tag() if is_taken else f"{self._worker}{os.getpid()}"

    def free_claim(self, thread_id: str, id: str) -> None:
        if id.startswith(self._worker):
            self._claimed.discard(thread_id)

    def claim_time(self) -> int:
        with self._guard:
            self._claimed_at = max(now(), self._claimed_at + 2)
            return self._claimed_at

    def read_rows(
        self, owner: str, section: str, top: str, bottom: str, limit: int, cursor: Any = None
    ) -> Steps[tuple[list[Row], Any]]:
        cql, key = located(owner, statements.READ)
        values = (key, section, top, bottom)
        found, cursor = yield from self.database.page(cql, values, limit, cursor)
        return [_row(*row) for row in found], cursor

    def read_sections(
        self, owner: str, sections: Sequence[str], top: str, bottom: str
    ) -> Steps[list[tuple[str, Row]]]:
        cql, key = located(owner, statements.READ_SECTIONS)
        found = yield from self.database.query(
            cql, key, list(sections), top, bottom, page_size=5000
        )
        return [(one, Row(id, part, note, 0, at, body)) for one, id, part, note, at, body in found]

    def read_bodies(
        self, owner: str, sections: Sequence[str], top: str, bottom: str, thorough: bool = False
    ) -> Steps[list[tuple[str, bytes]]]:
        cql, key = located(owner, statements.READ_BODIES)
        values = key, list(sections), top, bottom
        return self.database.query(cql, *values, page_size=5000, all_replicas=thorough)

    def label(self, thread: Thread, labels: Mapping[str, Label]) -> Steps[None]:
        """A run may move the thread in the index meanwhile. Each side writes, then looks."""
        assert isinstance(thread, StoredThread)
        old = [thread.labels[part].scope for part in labels if part in thread.labels]
        new = [label.scope for label in labels.values() if label.scope]
        # The index ranks its writes by the second.
        at = max(now(), thread.last_at + (SECOND if new or any(old) else 2))
        has_rows = thread.latest is not None
        life = labels_life(thread.header, row_life(thread.ledger.ttl), has_rows)
        rows = [label_row(part, label, life) for part, label in labels.items()]
        listing = thread.ledger.listing
        yield from self._enter(thread, new, at, life)
        yield from self.write(thread.owner, rows, at)
        after = StoredThread(self, thread.id)
        yield from after.read_header()
        gone = [scope for scope in old if scope and scope not in new]
        if after.epoch not in (None, thread.epoch):  # it was deleted
            yield from self.write(
                thread.owner, [label_row(part, None, 0) for part in labels], at + 1
            )
            gone += new
        elif after.ledger.listing != listing:
            yield from self._enter(after, new, max(at, after.last_at), life)
        if listing and gone:
            entries = index.entries(thread.id, listing, gone)
            yield from index.write(self.database, index.removals(entries, at))

    def find(
        self, search: ThreadSearch, before: Position | None, limit: int
    ) -> Steps[tuple[list[Position], bool]]:
        scope, status = (yield from self._usable_scope(search)), search.status
        if status == "pending" and not scope:
            return search.following((yield from self._pending()), before), False
        # A run is entered when it stops, so until then its thread is under its last status.
        is_exact = status != "pending" and (status != "paused" or ALL_STATUSES in self._complete)
        wants_kept = search.include_expired and status in (None, "finished")
        if scope or (is_exact and ALL_THREADS in self._complete):
            kinds: list[str] = [status] if status and is_exact else [*STATUSES]
            names = [index.name_of(scope or ALL_THREADS, kind) for kind in kinds]
            names += [index.name_of(scope or ALL_THREADS, KEPT)] if wants_kept else []
            try:
                read = index.oldest if search.oldest_first else index.page
                found = yield from read(self.database, names, before, limit)
                return found, len(found) >= limit
            except StorageError as error:
                if not about_tombstones(error):
                    raise
        rows = yield from self._threads.rows()
        wanted = (row for row in rows if row[1] % 2 or status in (None, "finished"))
        found = [Position(summary // 2, owner[1:]) for owner, summary in wanted]
        if wants_kept:  # the list of threads has forgotten those
            kept = index.name_of(ALL_THREADS, KEPT)
            found += yield from index.page(self.database, [kept], None, 2**30)
        return search.following(found, before), False

    def is_listed(self, thread: Thread, position: Position) -> Steps[bool]:
        assert isinstance(thread, StoredThread)
        if position.found_in.startswith(running.PREFIX):
            is_over = thread.header.status != "pending" and not thread.is_locked
            if is_over and position.stamp < now() - SETTLED:  # its worker died
                yield from index.tidy(self.database, [running.removal(position)])
            return True
        listing, second = thread.ledger.listing, position.stamp // SECOND
        if not position.found_in or (listing and listing.stamp // SECOND == second):
            return True
        if position.stamp < now() - SETTLED:  # its worker died between two writes
            life = labels_life(thread.header, row_life(thread.ledger.ttl), bool(thread.latest))
            with suppress(StorageError):  # a role may only read
                yield from self._enter(
                    thread,
                    [ALL_THREADS, *(listing.scopes if listing else ())],
                    thread.last_at,
                    life,
                )
                yield from index.write(self.database, index.removals([position], now() - SETTLED))
        return not listing or listing.stamp // SECOND < second

    def write(self, owner: str, changes: Iterable[Change], at: int) -> Steps[None]:
        """Write any amount. The last batch goes only after all the others have landed."""
        calls = (call_for(owner, change, at) for change in changes)
        *ahead, last = [*in_batches(calls, size_of)] or [[]]
        yield from together(map(self.database.write, ahead), 4)
        if last:
            yield from self.database.write(last)

    def identity(self) -> Steps[str | None]:
        yield from self.has_tables()  # which connects, as a bundle may name the keyspace
        return self.database.schema_cql()

    def has_tables(self) -> Steps[bool]:
        return self.database.has_tables()

    def close(self) -> Steps[None]:
        yield from super().close()
        yield from self.database.close()

    def _pending(self) -> Steps[list[Position]]:
        stopped = index.page(self.database, [index.name_of(ALL_THREADS, "pending")], None, 2**30)
        found = sorted(chain(*(yield from together([running.read(self.database), stopped]))))
        return list({one.thread_id: one for one in found}.values())

    def _enter(self, thread: StoredThread, scopes: list[str], at: int, life: float) -> Steps[None]:
        listing: Listing | None = thread.ledger.listing
        entries = index.entries(thread.id, listing, scopes) if listing else []
        return index.write(self.database, index.additions(entries, at, life, life))

    def _read_state_heads(self, thread_id: str | None) -> Steps[list[Row]]:
        if thread_id is None:
            found = yield from self._shared_keys.rows()
            return [Row(id, "", note, 0, 0, None) for id, note in found]

        def read(low: int, high: int, _: int) -> Steps[Rows]:
            values = (layout.THREAD + thread_id, layout.STATES, _key_at(low), _key_at(high))
            return self.database.query(statements.READ_KEYS, *values)

        return [_row(*row) for row in (yield from in_ranges(read, 0, 128**_KEY_DIGITS))]

    def state_owners(self) -> Steps[list[str]]:
        found = yield from TableScan(self.database, statements.OWNERS).rows()
        return [owner[1:] for (owner,) in found if owner[0] == layout.THREAD]

    def states_written_at(self, thread_id: str) -> Steps[int]:
        return max((row.at for row in (yield from self._read_state_heads(thread_id))), default=0)

    def _write_state_rows(
        self, owner: str, changes: list[Change], replaced: Row | None, hold: Hold | None
    ) -> Steps[None]:
        at = now()
        if isinstance(hold, CassandraHold):
            at = hold.tick()
        elif owner[0] == layout.THREAD:  # it must outrank the thread's last delete
            thread = StoredThread(self, owner[1:])
            yield from thread.read_header()
            at = max(at, thread.last_at + 2)
        yield from self.write(owner, changes, max(at, replaced.at + 2 if replaced else 0))

    def _read_index(self, name: str) -> Steps[list[tuple[str, str]]]:
        return self.database.query(index.READ, name, page_size=300)

    def _write_keys(self, keys: Iterable[str]) -> Steps[None]:
        calls = [(index.PUT, (now(), 0, COMPLETE, "", key)) for key in keys]
        return index.write(self.database, calls)

    def _has_threads(self) -> Steps[bool]:
        return bool((yield from self._threads.page(FIRST_TOKEN, 1)))


def _row(id: str, part: str, note: Any, life: Any, noted: int, at: int, body: Any = None) -> Row:
    return Row(id, part, note, life, noted or at, body)


def _key_at(number: int) -> str:
    """Numbers as keys, in the same order, so that a range of keys can be cut."""
    digits = (chr(number >> 7 * place & 127) for place in reversed(range(_KEY_DIGITS)))
    return index.LAST if number >> 7 * _KEY_DIGITS else "".join(digits).rstrip("\0")
