"""Gathering what the holder of a thread adds into few commits, and making rows of it."""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from langgraph_nappai.backends.stored import rows as layout
from langgraph_nappai.backends.stored.claims import ClaimedHold, new_tag
from langgraph_nappai.backends.stored.rows import (
    CHECKPOINTS,
    CHUNKS,
    HEADER,
    Change,
    Delete,
    Ledger,
    Put,
    Row,
)
from langgraph_nappai.backends.stored.thread import StoredThread
from langgraph_nappai.checkpoint.backend import Labels, Purpose, relabelled
from langgraph_nappai.core.concurrency import Alarm, KeyedLock
from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.core.steps import DONE, Steps, run
from langgraph_nappai.format.chunks import Branch, Cipher, seal
from langgraph_nappai.format.layout import LARGEST_STATE, MARKER_LIFE
from langgraph_nappai.format.matching import SHORTEST_SLICE
from langgraph_nappai.format.records import (
    FORMAT,
    ROOT,
    Entry,
    Header,
    Label,
    Survey,
    Writes,
    runs_of,
    tips_of,
    values_of,
)
from langgraph_nappai.format.values import Chunker

if TYPE_CHECKING:
    from langgraph_nappai.backends.stored.backend import StoredBackend

DELAY = 0.02  # seconds for which what is added waits for more to go with it
_WORTH_MEASURING = 1024 * 1024  # bytes of chunks
_SUBGRAPHS_REMEMBERED = 1000


class Commit(NamedTuple):
    """What one commit stores. Rows of the header are made from its first three fields."""

    header: Header
    ledger: Ledger
    labels: Labels = MappingProxyType({})  # each applies only to the label that the holder has seen
    changes: Sequence[Change] = ()
    new_runs: Set[str] = frozenset()
    ended_runs: Set[str] = frozenset()  # of which no checkpoint is left
    is_write: bool = True  # it counts as one for `ttl` and for the list of threads
    has_rows: bool = True  # False if only the thread's labels are left
    clears: bool = False  # the checkpoints that were there go
    epoch: str | None = None  # with this, the labels and named states go too

    @property
    def is_empty(self) -> bool:
        """Whether nothing at all is left of the thread."""
        return not self.has_rows and self.header == Header()


class StoredHold(ClaimedHold):
    drops_at_once = 64

    def __init__(self, backend: StoredBackend, thread_id: str, purpose: Purpose) -> None:
        super().__init__(backend, thread_id, purpose)
        self._found_head = ""
        self._stored = Header()  # as the last commit left it
        self._changes: list[Change] = []
        self._unshared: list[tuple[Writes, Put, Cipher]] = []  # task writes that have not been sent
        self._labels: dict[str, Label | None] = {}
        self._runs: dict[str, bool] = {}  # whether each is new or has ended
        self._known_run: str | None = None
        self._additions = 0  # since the last commit
        self._is_confirmed = True
        self._is_clearing = False
        self._commits: KeyedLock[object] = KeyedLock()
        self._flush: Alarm | None = None

    @abstractmethod
    def _send(self, commit: Commit, releasing: bool) -> Steps[Ledger]:
        """Store a commit and, if `releasing`, remove the claim. Return the ledger as stored."""

    @abstractmethod
    def _verify(self, has_just_sent: bool) -> Steps[None]:
        """Raise if the thread has been lost."""

    @abstractmethod
    def _fitted(self, row: Put) -> Put:
        """Refuse a row that storage would. Only storage that takes late writes needs its tag."""

    def take(self, timeout: float | None, gives_way: bool) -> Steps[None]:
        yield from super().take(timeout, gives_way)
        thread = self.thread
        self._stored, thread.commit = thread.header, self._commit_namespace
        self._found_head = thread.latest.id if thread.latest else ""
        if thread.is_expired and self.purpose != "erase":
            yield from self.erase(None)

    def add(
        self,
        header: Header,
        entries: Sequence[tuple[str, Entry]] = (),
        labels: Labels | None = None,
        cipher: Cipher = None,
    ) -> None:
        self.check()
        thread = self.thread
        if sum(len(branch.data) for branch in thread.shareable) > _WORTH_MEASURING:
            _check_sizes(entries)
        rows = [row for ns, entry in entries for row in self._rows(ns, entry, self._tag)]
        self._changes += self._chunks((entry for _, entry in entries), thread.shareable, cipher)
        self._changes += rows
        for ns, entry in entries:
            self._remember(ns, entry)
            if ns == ROOT and len(entry.writes) == len(rows) == 1:
                self._unshared.append((entry.writes[0], rows[0], cipher))
        if labels:
            self._labels.update(labels)
            thread.labels = relabelled(thread.labels, labels)
        if labels or header.stamp != thread.header.stamp or header.status != thread.header.status:
            self._is_confirmed = False
        thread.header, thread.is_starting = header, False
        self._note_addition()

    def drop(self, dropped: Survey, kept: Survey) -> None:
        self.check()
        self._unshared.clear()  # or they might point at chunks that go now
        thread = self.thread
        chains = {tip.chain for tip in tips_of(values_of(dropped))}
        chains -= {tip.chain for tip in tips_of(values_of(kept))}
        for ns in sorted(dropped, key=len, reverse=True):  # a caller is the only way to its calls
            # Tombstones that are open at the old end merge into one; single ones pile up.
            oldest_kept = kept[ns][-1].id if kept[ns] else HEADER
            ids = [entry.id for entry in dropped[ns]]
            self._changes += [Delete(CHECKPOINTS + ns, id) for id in ids if id > oldest_kept]
            if below := [id for id in ids if id < oldest_kept]:
                self._changes.append(Delete(CHECKPOINTS + ns, below[0], and_below=True))
        self._changes += [Delete(CHUNKS + chain) for chain in chains]
        self._runs |= dict.fromkeys(runs_of(dropped) - runs_of(kept), False)
        self._known_run = None
        for branch in [branch for branch in thread.shareable if branch.chain in chains]:
            del thread.shareable[branch]
        thread.entries.remove(dropped[ROOT])
        self._revise()
        self._note_addition()

    def replace(
        self, header: Header, survey: Survey, labels: Labels, cipher: Cipher
    ) -> Steps[None]:
        def store() -> Steps[None]:
            yield from self._commit()
            new = self.thread.detached()
            new.ledger = self._renewed(self._ledger(header))
            head = next((entry.id for entry in survey.get(ROOT, ()) if entry.visible), "")
            new.ledger = new.ledger._replace(head=head)
            entries = [(ns, entry) for ns, some in survey.items() for entry in some]
            changes: list[Change] = [*self._chunks((entry for _, entry in entries), {}, cipher)]
            changes += [row for ns, entry in entries for row in self._rows(ns, entry, None, new)]
            yield from self._start_anew(
                Commit(header, new.ledger, labels, changes, runs_of(survey))
            )

        return self._exclusively(store())

    def erase(self, deleted_up_to: str | None) -> Steps[None]:
        def store() -> Steps[None]:
            yield from self._commit()
            thread = self.thread
            left = Header() if deleted_up_to else thread.header.remains()
            if thread.is_expired and not deleted_up_to:
                left = thread.header
            epoch = deleted_up_to and f"{new_tag()} {deleted_up_to}"
            ledger = self._renewed(thread.ledger)._replace(holder=self._tag, ttl=0)
            yield from self._start_anew(Commit(left, ledger, has_rows=False, epoch=epoch))

        return self._exclusively(store())

    def commit(self) -> Steps[None]:
        self.check()
        return self._exclusively(self._commit()) if self._additions else DONE

    def confirm(self) -> Steps[None]:
        return self._exclusively(self._confirm())

    def release(self) -> Steps[None]:
        if self._is_released or not self._id:
            return
        try:
            if self._is_taken or self._is_in_doubt:
                yield from self._exclusively(self._release())
            else:
                yield from self._write_claim(self._no_claim())
        except NappaiError:
            yield from self._abandon()
            if self._is_taken and not (self._is_confirmed and self.purpose != "lock"):
                raise
        else:
            self._stop()
            self._settled()

    def lose(self, error: NappaiError) -> None:
        super().lose(error)
        self._is_confirmed = False

    def _renewed(self, ledger: Ledger) -> Ledger:
        """The ledger for checkpoints that take the place of all that the thread has."""
        return ledger._replace(revision=new_tag(), fence=None, head="")

    def _settled(self) -> None:
        """Its claim is gone."""

    def _take_labels(self, now: StoredThread) -> None:
        """Others may have set some."""
        thread = self.thread
        with thread.guard:
            own = {part: row for part, row in thread.rows.items() if part[0] != layout.LABEL}
            thread.rows = now.rows | own
            thread.labels = relabelled(now.labels, self._labels)

    def _note_addition(self) -> None:
        self._additions += 1
        self._flush = self._flush or Alarm(self._backend.pace.delay(DELAY), self._commit_meanwhile)

    def _commit_meanwhile(self) -> None:
        self._flush = None
        with suppress(NappaiError):  # the next commit tries again, and tells its caller
            run(self.commit())

    def _commit_namespace(self, ns: str) -> Steps[None]:
        is_due = any(change.section == CHECKPOINTS + ns for change in self._changes.copy())
        return self.commit() if is_due else DONE

    def _exclusively(self, steps: Steps[None]) -> Steps[None]:
        try:
            try:
                yield from self._commits.enter(None, steps, None)
            except TimeoutError:
                raise StorageError(
                    "use the async form of this call on the run's event loop"
                ) from None
            self.check()
            if not self._is_released:
                yield from steps
        finally:
            self._commits.leave(None, steps)

    def _commit(self, releasing: bool = False) -> Steps[None]:
        """What fails stays queued, so the thread never has a gap."""
        thread = self.thread
        with thread.guard:
            additions, header, stored = self._additions, thread.header, self._stored
            if self._flush:
                self._flush.cancel()
            self._flush = None
            self._share_writes()
            commit = Commit(
                header=header,
                ledger=self._ledger(header),
                labels=self._labels.copy(),
                changes=self._changes.copy(),
                new_runs={id for id, is_new in self._runs.items() if is_new},
                ended_runs={id for id, is_new in self._runs.items() if not is_new},
                is_write=(header.stamp, header.status) != (stored.stamp, stored.status),
            )
        if not additions:
            if releasing:
                yield from self._remove_claim()
            return
        ledger = yield from self._send(commit, releasing)
        with thread.guard:
            self._additions -= additions
            self._stored, self._is_in_doubt = header, False
            del self._changes[: len(commit.changes)]
            self._labels = {k: v for k, v in self._labels.items() if commit.labels.get(k, k) != v}
            for id in commit.new_runs | commit.ended_runs:
                self._runs.pop(id, None)
            thread.ledger = ledger._replace(revision=thread.ledger.revision)
        thread.trim()

    def _remove_claim(self) -> Steps[None]:
        return self._write_claim(self._no_claim())

    def _confirm(self) -> Steps[None]:
        has_additions = bool(self._additions)
        try:
            yield from self._commit()
            yield from self._verify(has_additions)
        except Exception:  # not a cancelled caller, as others may share its hold
            self._is_in_doubt = True
            raise
        self._is_confirmed, self._is_in_doubt = not self._additions, False

    def _release(self) -> Steps[None]:
        if self._is_in_doubt:
            raise StorageError(f"the last writes to thread {self._thread_id!r} may not be stored")
        yield from self._commit(releasing=True)
        self._is_released = True
        thread = self.thread
        thread.commit, thread.is_locked, thread.is_starting = None, False, False
        thread.last_records.clear()
        if self.purpose != "copy":  # or a backup would push out the threads that are in use
            self._backend.cache.keep(thread)

    def _start_anew(self, commit: Commit) -> Steps[None]:
        self._is_in_doubt, self._is_clearing, self._is_confirmed = True, True, False
        yield from self._send(commit._replace(clears=True), False)
        self._backend.cache.discard(self._thread_id)
        thread = yield from self._read()
        own = thread.claims.get(self._id)
        if not (own and own.tag == self._tag):
            raise self._lost(thread)
        thread.commit, thread.guard = self._commit_namespace, self.thread.guard
        self.thread, self._stored, self._known_run = thread, thread.header, None
        self._is_in_doubt, self._is_clearing, self._is_confirmed = False, False, own.is_live
        if own.purpose != self.purpose:  # a lock goes on with it, and a delete waits for no lock
            yield from self._renew()

    def _ledger(self, header: Header) -> Ledger:
        """A `ttl` applies from the first write that is made under it."""
        ledger, stored = self.thread.ledger, self._stored
        is_used = header.stamp != stored.stamp or header.is_pinned != stored.is_pinned
        if is_used or layout.BORN not in self.thread.rows:
            ledger = ledger._replace(ttl=0 if header.is_pinned else self._backend.ttl)
        latest = self.thread.latest
        return ledger._replace(holder=self._tag, head=latest.id if latest else "")

    def _starts_life(self, commit: Commit) -> bool:
        """If so, it rests on no earlier row, as an erase that failed may yet remove those."""
        return commit.clears or not (self._stored.status or self._stored.is_legacy)

    def _header_rows(self, commit: Commit, life: float, renews: bool = False) -> list[Change]:
        """The rows that go with a commit, given the life of the thread's other rows."""
        header, ledger, seen = commit.header, commit.ledger, self.thread.rows
        if commit.epoch:
            return [Put(CHECKPOINTS, HEADER, layout.EPOCH, commit.epoch, None, MARKER_LIFE)]
        if commit.is_empty:
            return []
        older = (part for part in seen.keys() - layout.PARTS if not part.startswith(layout.LABEL))
        changes: list[Change] = [Delete(CHECKPOINTS, HEADER, part) for part in older]
        changes.append(state_row(header, ledger, labels_life(header, life, commit.has_rows)))
        born = None if self._starts_life(commit) or renews else seen.get(layout.BORN)
        if commit.has_rows and not (born and born.note == str(FORMAT)):
            left = min(life, born.life) if born and born.life else life
            changes.append(Put(CHECKPOINTS, HEADER, layout.BORN, str(FORMAT), None, left))
        ttl_changes = ledger.ttl != self.thread.ledger.ttl
        if commit.has_rows and (ttl_changes or (ledger.ttl and (commit.is_write or not born))):
            changes.append(Put(CHECKPOINTS, HEADER, layout.ALIVE, "", None, ledger.ttl))
        return changes

    def _label_rows(self, commit: Commit, life: float, renews: bool = False) -> list[Change]:
        """All labels are written again when their life changes."""
        header, labels = commit.header, commit.labels
        if not commit.has_rows and header.kept_for is None:
            return []
        if renews or self._starts_life(commit) or header.kept_for != self._stored.kept_for:
            labels = {**self.thread.labels, **labels}
        life = labels_life(header, life, commit.has_rows)
        return [label_row(part, label, life) for part, label in labels.items()]

    def _note_rows(self, written: Iterable[Change], at: int = 0) -> None:
        """Keep what is known of the header's rows up to date."""
        with self.thread.guard:
            rows = self.thread.rows = self.thread.rows.copy()
            for change in written:
                if isinstance(change, Put):
                    rows[change.part] = Row(*change[1:4], change.life, at, change.body)
                else:
                    rows.pop(change.part or "", None)

    def _remember(self, ns: str, entry: Entry) -> None:
        thread, record = self.thread, entry.record
        if entry.hidden or (ns == ROOT and entry.id < self._found_head):
            self._revise()
        if ns == ROOT and entry.id >= thread.floor:
            thread.entries.add(entry)
            thread.latest = thread.entries.latest()
        elif record:
            if len(thread.last_records) > _SUBGRAPHS_REMEMBERED:
                thread.last_records.clear()
            thread.last_records[ns] = record
        if record and record.run_id not in (None, self._known_run):
            self._known_run = record.run_id
            self._runs[record.run_id or ""] = True

    def _share_writes(self) -> None:
        """A task's writes come before the checkpoint that has the same bytes in its chunks.

        Until they are sent, they can still be made to point there.
        """
        thread, entries = self.thread, self.thread.entries
        shared: dict[int, Put] = {}
        for old, row, cipher in self._unshared:
            known, child = entries.by_id.get(row.id), entries.after(row.id)
            is_inline = not old.payload.tips and old.payload.size > SHORTEST_SLICE
            if is_inline and known and child and child.visible:
                chunker = Chunker(cipher, thread.shareable, thread.guard)
                payload = chunker.shared_with(old.payload, tips_of(child.visible.values()))
                new = old._replace(payload=payload)
                writes = tuple(new if one is old else one for one in known.writes)
                entries.by_id[row.id] = known._replace(writes=writes)
                shared[id(row)] = row._replace(body=new.pack())
        self._changes = [shared.get(id(change), change) for change in self._changes]
        self._unshared.clear()

    def _revise(self) -> None:
        self.thread.ledger = self.thread.ledger._replace(revision=new_tag())
        self.thread.last_records.clear()

    def _rows(
        self, ns: str, entry: Entry, tag: str | None, thread: StoredThread | None = None
    ) -> Iterator[Put]:
        parts = {layout.CHILD + child: b"" for child in entry.children}
        for writes in entry.writes:
            body = writes.pack()
            parts[f"{layout.WRITES}{writes.stamp:014x}{zlib.crc32(body):08x}"] = body
        if entry.record:
            parts[layout.RECORD] = entry.record.pack()
        if entry.hidden:
            parts[layout.HIDDEN] = b""
        for name, body in parts.items():
            part = (thread or self.thread).part(name)
            yield self._fitted(Put(CHECKPOINTS + ns, entry.id, part, tag, body))

    def _chunks(
        self, entries: Iterable[Entry], stored: dict[Branch, int], cipher: Cipher
    ) -> list[Put]:
        """The rows for the chunks that these entries need beyond `stored`, which is moved on."""
        rows = []
        for tip in tips_of(value for entry in entries for value in entry.values()):
            if (branch := tip.branch) and tip.end > (low := stored.get(branch, 0)):
                stored[branch] = tip.end
                rows += [
                    Put(CHUNKS + branch.chain, layout.CHUNK_ID.format(end), nonce.hex(), None, body)
                    for end, nonce, body in branch.packed(low, tip.end, cipher)
                ]
        return rows


def _check_sizes(entries: Sequence[tuple[str, Entry]]) -> None:
    for _, entry in entries:
        if (size := sum(value.size for value in entry.values())) > LARGEST_STATE:
            raise ValueError(f"this state takes {size:,} bytes, the limit is {LARGEST_STATE:,}")


def state_row(header: Header, ledger: Ledger, life: float) -> Put:
    notes = [tuple(field) if isinstance(field, tuple) else field for field in ledger]
    return Put(CHECKPOINTS, HEADER, layout.STATE, "", seal((tuple(header), notes)), life)


def label_row(part: str, label: Label | None, life: float) -> Change:
    if label is None:
        return Delete(CHECKPOINTS, HEADER, layout.LABEL + part)
    scope = (label.scope or "").encode()
    return Put(CHECKPOINTS, HEADER, layout.LABEL + part, label.note, scope, life)


def labels_life(header: Header, rows_life: float, has_rows: bool) -> float:
    """Labels last as long as the checkpoints, and then for as long as the header says."""
    if header.kept_for is None or (has_rows and not rows_life):
        return rows_life if has_rows else 0
    return header.kept_for and header.kept_for + (rows_life if has_rows else 0)
