"""One writer, on storage that refuses no write.

Of two writes to a row, the later timestamp stands. A holder counts on from above all that it has
read, so its header outranks an earlier holder's. Each checkpoint bears its holder's tag, and
whoever takes a thread over notes from where on that tag is void. A holder learns that its writes
count by reading after them, and removes rows only once that has told it that nobody needs them.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING

from langgraph_nappai.backends.cassandra import expiry, index, statements
from langgraph_nappai.backends.cassandra.connection.database import Call, size_of
from langgraph_nappai.backends.cassandra.expiry import row_life
from langgraph_nappai.backends.cassandra.index import SECOND
from langgraph_nappai.backends.cassandra.listing import Lister, next_listing, scopes_of
from langgraph_nappai.backends.cassandra.statements import call_for
from langgraph_nappai.backends.stored import claims
from langgraph_nappai.backends.stored import rows as layout
from langgraph_nappai.backends.stored.claims import new_tag
from langgraph_nappai.backends.stored.hold import Commit, StoredHold, labels_life, state_row
from langgraph_nappai.backends.stored.rows import (
    CHECKPOINTS,
    CHUNKS,
    CLAIMS,
    HEADER,
    LABEL,
    Change,
    Claim,
    Delete,
    Ledger,
    Put,
)
from langgraph_nappai.backends.stored.thread import StoredThread
from langgraph_nappai.checkpoint.backend import LAST_ID, LONG, Purpose, relabelled
from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import StorageError, ThreadDeletedError, UnreadableError
from langgraph_nappai.core.steps import Steps, sleep, together
from langgraph_nappai.format.layout import MARKER_LIFE, in_batches
from langgraph_nappai.format.records import runs_of

if TYPE_CHECKING:
    from langgraph_nappai.backends.cassandra.backend import CassandraBackend

_TICK = 4  # microseconds from one write to the next, which leaves room for removals and renewals
_AHEAD = 2 * SECOND  # of an earlier holder, whose ticks cannot get that far
_TRUSTED = 0.5  # seconds after a check in which a commit does without another
_LARGEST_ROW = 4 * 1024 * 1024
_LONGEST_SECTION = 16_001


def _is_chunk(call: Call) -> bool:
    cql, (*_, section, _, _) = call
    return cql == statements.PUT and section.startswith(CHUNKS)


class _Moment:
    """The monotonic clock stands still while a machine sleeps, and the other can be set back."""

    def __init__(self) -> None:
        self._monotonic, self._of_day = time.monotonic(), time.time()

    @property
    def age(self) -> float:
        return max(time.monotonic() - self._monotonic, time.time() - self._of_day)


class CassandraHold(StoredHold):
    _backend: CassandraBackend

    def __init__(self, backend: CassandraBackend, thread_id: str, purpose: Purpose) -> None:
        super().__init__(backend, thread_id, purpose)
        self._database = backend.database
        self._clock = self._claim_at = 0
        self._claimed = self._verified = self._rows_seen = _Moment()
        self._may_have_lapsed = False
        self._lister = Lister(thread_id)
        self._slot: int | None = None
        self._is_ending = False

    def tick(self) -> int:
        with self.thread.guard:
            self._clock = (self._clock or max(self._claim_at, self.thread.last_at)) + _TICK
            return self._clock

    def _new_id(self) -> str:
        if self.purpose in ("run", "lock"):
            self._slot = self._backend.slots.take()
        return self._backend.claim_id(self._thread_id)

    def _settled(self) -> None:
        self._backend.free_claim(self._thread_id, self._id)
        if self._slot is not None:
            self._backend.slots.free(self._slot)

    def _renewed(self, ledger: Ledger) -> Ledger:
        return super()._renewed(ledger)._replace(generation=new_tag())

    def _fitted(self, row: Put) -> Put:
        if len(row.id) > inputs.LONGEST_KEY // 4:
            inputs.check_key(row.id, "checkpoint_id")
        if len(row.section) > _LONGEST_SECTION:
            size = f"{len(row.section) - 1:,} characters, the limit is 16,000"
            raise ValueError(f"checkpoint_ns has {size}")
        if row.body and len(row.body) > _LARGEST_ROW:
            size = f"{len(row.body):,} bytes, the limit is {_LARGEST_ROW:,}"
            raise ValueError(f"this list of channels takes {size}")
        return row

    def _write_claim(self, claim: Change) -> Steps[None]:
        sent, self._claim_at = _Moment(), self._backend.claim_time()
        calls = [call_for(self._owner, claim, self._claim_at)]
        if not self._is_taken or isinstance(self.error, ThreadDeletedError):
            calls += self._fill_slot(self._thread_id if isinstance(claim, Put) else None)
        yield from self._database.write(calls)
        if self._is_taken:  # the server counts a lease in whole seconds
            self._may_have_lapsed |= self._claimed.age > claims.LEASE - 1
        else:
            self._verified = self._rows_seen = sent
        self._claimed = sent

    def _fill_slot(self, thread_id: str | None) -> list[Call]:
        slots, at = self._backend.slots, self._backend.claim_time()
        return [] if self._slot is None else [slots.fill(self._slot, thread_id, at)]

    def _take_over(self, thread: StoredThread, lapsed: list[Claim]) -> Steps[None]:
        voids = dict.fromkeys((claim.tag for claim in lapsed), thread.header.stamp)
        if thread.header.is_legacy:  # whatever bears a tag is later than the last write
            voids = dict.fromkeys(voids, 0)
        ledger = thread.ledger._replace(
            revision=new_tag(), holder=self._tag, voids={**voids, **thread.ledger.voids}
        )
        has_rows = layout.BORN in thread.rows
        life = labels_life(thread.header, row_life(ledger.ttl), has_rows)
        if not has_rows and thread.header.kept_for is None:
            life = MARKER_LIFE
        # Each of them may itself have gone ahead, to take the thread over or to delete it.
        jumps = len(lapsed) + sum(claim.purpose == "erase" for claim in lapsed)
        at = max(self._claim_at, thread.last_at) + _AHEAD * jumps
        calls = [call_for(self._owner, state_row(thread.header, ledger, life), at)]
        calls += [
            call_for(self._owner, Delete(CHECKPOINTS, CLAIMS, claim.id), claim.at + 1)
            for claim in lapsed
        ]
        return self._database.write(calls)

    def _renew(self) -> Steps[None]:
        if not self._is_released:
            yield from self._write_claim(self._own_claim())
            yield from self._check()
        is_in_use = self._stored.stamp and self.purpose != "lock"
        if is_in_use and self._needs_renewal(self.thread.ledger):
            with self.thread.guard:
                self._note_addition()

    def _verify(self, has_just_sent: bool) -> Steps[None]:
        """`update_thread` may have changed a scope, unaware of where this has moved the thread."""
        while True:
            self._take_labels((yield from self._check()))
            listing, scopes = self.thread.ledger.listing, scopes_of(self.thread.labels.values())
            if self._stored.is_legacy or not listing or listing.scopes == scopes:
                return
            if not has_just_sent and self._is_confirmed:
                return
            with self.thread.guard:
                self._note_addition()
            yield from self._commit()

    def _check(self) -> Steps[StoredThread]:
        """Read the header, and raise if the thread has been lost."""
        for _ in range(1000):
            asked, thread = _Moment(), self.thread
            holder, was_clearing = thread.ledger.holder, self._is_clearing  # a commit may cross
            found = yield from self._read_header()
            if self._is_released or thread is not self.thread:
                return found
            others = [c for c in found.claims.values() if c.tag and c.id != self._id]
            others = [claim for claim in others if claim.tag not in found.ledger.voids]
            own = found.claims.get(self._id)
            self._may_have_lapsed |= not (own and own.is_live)
            is_evicted = self.purpose in LONG and any(c.purpose == "erase" for c in others)
            has_changed = found.ledger.holder not in (holder, self._tag)
            has_changed |= found.epoch not in (None, thread.epoch)
            # While the claim had lapsed, any other may have been the one that took the thread.
            is_unsure = self._may_have_lapsed and not all(claim.is_live for claim in others)
            is_void = self._tag in found.ledger.voids
            has_changed &= not (was_clearing or self._is_clearing)
            if is_void or is_evicted or is_unsure or has_changed:
                raise self._lost(found)
            if not (own and own.is_live):
                yield from self._write_claim(self._own_claim())
            elif self._may_have_lapsed and others:
                yield from sleep(0.02)
            else:
                self._may_have_lapsed, self._verified = False, asked
                return found
        raise self._lost(found)

    def commit(self) -> Steps[None]:
        yield from super().commit()
        if self._verified.age > _TRUSTED and not self._is_confirmed:
            yield from self.confirm()

    def _release(self) -> Steps[None]:
        if self.thread.header.status == "pending" and self.purpose in LONG:
            with self.thread.guard:  # the index takes it over from the slot
                self._is_ending, self._is_confirmed = True, False
                self._note_addition()
        if not self._is_in_doubt and (self.purpose == "lock" or not self._is_confirmed):
            yield from self._confirm()
        yield from super()._release()

    def _remove_claim(self) -> Steps[None]:
        return self._write([], self._leaving(self.thread.ledger))

    def _let_go(self) -> Steps[None]:
        if self.error is None:  # a write may be on its way, so the next holder must take over
            return (yield from self._write_claim(self._claim(self._tag, -1)))
        if isinstance(self.error, ThreadDeletedError):  # the delete may not have seen its entries
            lister, at = self._lister, self._index_time()
            calls = [*lister.leaving_runs(lister.runs, at), *lister.leaving_all_but(None, at)]
            yield from index.write(self._database, calls)
        yield from super()._let_go()

    def _send(self, commit: Commit, releasing: bool) -> Steps[Ledger]:
        if commit.clears:
            return (yield from self._send_anew(commit))
        if self._claimed.age > claims.LEASE - 1:
            yield from self._check()
        if renews := self._needs_renewal(commit.ledger):
            runs = yield from expiry.renew(self._backend, self.thread, commit.ledger.ttl)
            commit = commit._replace(new_runs=(commit.new_runs | runs) - commit.ended_runs)
        must_move = renews or self._stored.is_legacy or self._is_ending
        commit, beside = yield from self._enter(commit, must_move)
        life, at = row_life(commit.ledger.ttl), self.tick()
        header_rows = self._header_rows(commit, life, renews)
        timed = [(row, at) for row in header_rows]
        for row in self._label_rows(commit, life, renews):
            # Just above the label that was seen, so that a later `update_thread` stands.
            seen = None if self._starts_life(commit) else self.thread.rows.get(row.part or "")
            timed.append((row, seen.at + 1 if seen else at))
        last = self._merging_removals(timed) + self._summary(commit, at, renews)
        others = self._lister.leaving_runs(commit.ended_runs, self._index_time())
        if releasing:
            others += self._leaving(commit.ledger)
        writing = self._write(self._calls(commit, at), others, last)
        yield from together([index.write(self._database, beside), writing]) if beside else writing
        for row, written_at in timed:
            self._note_rows([row], written_at)
        if any(row.part == layout.BORN for row in header_rows):
            self._rows_seen = _Moment()
        return commit.ledger

    def _merging_removals(self, timed: list[tuple[Change, int]]) -> list[Call]:
        """Many labels go as a few ranges, or each later read would meet all their tombstones."""
        gone = {
            r.part: at for r, at in timed if isinstance(r, Delete) and str(r.part).startswith(LABEL)
        }
        kept = sorted(LABEL + part for part in self.thread.labels)
        if len(gone) <= 4 * (len(kept) + 1):
            return [call_for(self._owner, *one) for one in timed]
        place = (max(gone.values()) - 1, self._owner, CHECKPOINTS, HEADER)
        gaps = pairwise([LABEL, *kept, LABEL + HEADER])
        others = [call_for(self._owner, *one) for one in timed if one[0].part not in gone]
        return others + [(statements.DELETE_PARTS, (*place, *gap)) for gap in gaps]

    def _send_anew(self, commit: Commit) -> Steps[Ledger]:
        """Write the new rows as another generation, switch to that, and then remove the old."""
        thread, life = self.thread, row_life(commit.ledger.ttl)
        old_runs: set[str] = set()
        with suppress(UnreadableError):
            old_runs = runs_of((yield from thread.detached().survey()))
        before = self.tick()
        if commit.has_rows:  # a copy may move back in the index, which ranks writes by the second
            self._clock += SECOND
        at = self.tick()
        commit, _ = yield from self._enter(commit, must_move=True)
        if commit.is_empty:
            switch: list[Change] = [state_row(commit.header, commit.ledger, MARKER_LIFE)]
        else:
            switch = self._header_rows(commit, life, True) + self._label_rows(commit, life)
        if layout.BORN in thread.rows or not commit.is_empty:
            last = [call_for(self._owner, row, at) for row in switch]
            yield from self._write(self._calls(commit, at), [], last + self._summary(commit, at))
            yield from self._check()
        if commit.epoch:  # a write of the run that it has evicted may still be on its way
            self._clock += _AHEAD
        # Unless a row shows that the clock is ahead, the removals bury the next holder's rows.
        must_show_clock = not commit.epoch and layout.BORN in thread.rows and self._clock > now()
        if commit.is_empty and not must_show_clock:
            before, switch = self.tick(), []
        removals = self._clearing(before, switch)
        if commit.epoch:
            removals += yield from self._deleting(commit, before)
        at, lister = max(at, thread.last_at), self._lister
        # After a copy, what is left of the old thread only takes up room.
        with suppress(*([StorageError] if commit.has_rows else [])):
            yield from index.write(
                self._database, lister.leaving_runs(old_runs - commit.new_runs, at)
            )
            yield from self._database.write(removals)
            yield from index.write(
                self._database, lister.leaving_all_but(commit.ledger.listing, at)
            )
        return commit.ledger

    def _clearing(self, before: int, kept: list[Change]) -> list[Call]:
        """Removes the checkpoints, chunks and rows of the header that were written `before`."""
        parts = {*self.thread.rows, layout.STATE} - {layout.EPOCH, *(row.part for row in kept)}
        removals = [Delete(CHECKPOINTS, HEADER, part) for part in parts]
        removals.append(Delete(CHECKPOINTS, LAST_ID, and_below=True))
        calls = [call_for(self._owner, removal, before + 1) for removal in removals]
        others = (before, self._owner, CHECKPOINTS, layout.STATES)
        return [*calls, (statements.DELETE_BETWEEN, others)]

    def _deleting(self, commit: Commit, before: int) -> Steps[list[Call]]:
        """Also removes the named states and any labels that are new, and leaves the epoch."""
        labels = call_for(self._owner, Delete(CHECKPOINTS, HEADER), before + 1)
        self._clock = max(self._clock, (yield from self._backend.states_written_at(self.thread.id)))
        states = statements.DELETE_BETWEEN, (self.tick(), self._owner, CHUNKS + HEADER, HEADER)
        [epoch] = self._header_rows(commit, 0)
        return [labels, states, call_for(self._owner, epoch, self.tick())]

    def _calls(self, commit: Commit, at: int) -> list[Call]:
        life = row_life(commit.ledger.ttl)
        rows = (row._replace(life=life) if isinstance(row, Put) else row for row in commit.changes)
        return [call_for(self._owner, row, at) for row in rows]

    def _write(
        self, rows: list[Call], others: list[Call], last: Iterable[Call] = ()
    ) -> Steps[None]:
        """Chunks go first, and `last` in one batch. `others` are of other partitions."""
        chunks, rest = [c for c in rows if _is_chunk(c)], [c for c in rows if not _is_chunk(c)]
        *ahead, final = [*in_batches([*chunks, *rest], size_of)] or [[]]
        yield from together((self._database.write(b) for b in ahead if _is_chunk(b[-1])), 4)
        for batch in (batch for batch in ahead if not _is_chunk(batch[-1])):
            yield from self._database.write(batch)
        final += last
        if others and index.fits_one_batch([*final, *others]):
            final, others = [*final, *others], []
        if final:
            yield from self._database.write(final)
        yield from index.write(self._database, others)

    def _leaving(self, ledger: Ledger) -> list[Call]:
        self._stop()  # so that no renewal follows
        calls = self._lister.leaving_all_but(ledger.listing, self._index_time())
        calls += self._fill_slot(None)
        return [*calls, call_for(self._owner, self._no_claim(), self._backend.claim_time() + 1)]

    def _summary(self, commit: Commit, at: int, renews: bool = False) -> list[Call]:
        """The thread's row in the table of threads."""
        header = commit.header
        if not (commit.is_write or renews) or (header.is_legacy and commit.has_rows):
            return []
        if header.status is None:
            return [(statements.DELETE_SUMMARY, (at, self._owner))] if commit.clears else []
        summary = 2 * header.stamp + (header.status != "finished")
        life = math.ceil(row_life(commit.ledger.ttl))
        return [(statements.PUT_SUMMARY, (at, life, summary, self._owner))]

    def _enter(self, commit: Commit, must_move: bool) -> Steps[tuple[Commit, list[Call]]]:
        """Where a thread only moves up in its lists, the calls for that can go beside its rows."""
        labels, life = self.thread.labels, row_life(commit.ledger.ttl)
        new = next_listing(commit, scopes_of(relabelled(labels, commit.labels).values()), must_move)
        scopes = scopes_of(labels.values())
        calls = self._lister.entering(commit, new, scopes, self._index_time(), life)
        old = commit.ledger.listing
        only_moves = (
            old
            and new
            and old[1:] == new[1:]
            and not (must_move or commit.new_runs or commit.labels)
        )
        if not only_moves:
            yield from index.write(self._database, calls)
        commit = commit._replace(ledger=commit.ledger._replace(listing=new))
        return commit, calls if only_moves else []

    def _index_time(self) -> int:
        return max(self.tick(), self.thread.last_at)

    def _needs_renewal(self, ledger: Ledger) -> bool:
        return expiry.is_due(self.thread, ledger.ttl, self._rows_seen.age)
