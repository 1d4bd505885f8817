"""Threads in RAM: dicts of objects, under a mutex."""

from __future__ import annotations

import logging
import threading
import time
from bisect import bisect_left, insort
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from langgraph_nappai.checkpoint.backend import (
    LAST_ID,
    LONG,
    Backend,
    Entries,
    Hold,
    Labels,
    Position,
    Purpose,
    Thread,
    ThreadSearch,
    relabelled,
)
from langgraph_nappai.checkpoint.status import STATUSES
from langgraph_nappai.core.errors import ThreadLimitError, deleted
from langgraph_nappai.core.steps import DONE, Steps, ready, sleep
from langgraph_nappai.format.chunks import Cipher
from langgraph_nappai.format.records import (
    ROOT,
    Entry,
    Header,
    Label,
    Status,
    Survey,
    runs_of,
    tips_of,
    values_of,
)
from langgraph_nappai.states.encoding import CopiedState, SavedState

logger = logging.getLogger("langgraph_nappai")

ListName = tuple[str, Status | None]  # a scope, or "" for all threads, and a status

_DELETES_REMEMBERED = 256


class RamThread(Thread):
    """Its readers and its holder all see this one object."""

    def __init__(self, id: str, survey: Survey | None = None) -> None:
        super().__init__(id)
        self.namespaces: dict[str, Entries] = defaultdict(Entries)
        self.namespaces.update((ns, Entries(entries)) for ns, entries in (survey or {}).items())
        self.latest = self.namespaces[ROOT].latest() if survey else None
        self.run_ids = runs_of(survey) if survey else set()
        self.lists: list[ListName] = []
        self.position = Position(0, id)

    def scan(
        self, ns: str, *, top: str = LAST_ID, bottom: str = "", limit: int | None = None
    ) -> Steps[list[Entry]]:
        with self.guard:
            entries = self.namespaces.get(ns)
            return ready(entries.descending(top, bottom, limit) if entries else [])


class RamHold(Hold):
    thread: RamThread

    def __init__(self, backend: RamBackend, thread_id: str, purpose: Purpose) -> None:
        super().__init__(purpose)
        self._backend = backend
        self._id = thread_id

    def take(self, timeout: float | None, gives_way: bool) -> Steps[None]:
        """Callers have queued already, so only a delete that jumped the queue can be in the way."""
        backend = self._backend
        while True:
            with backend.guard:
                holder = backend.holds.get(self._id)
                if holder and self.purpose == "erase" and holder.purpose in LONG:
                    holder.lose(deleted(self._id))
                if holder is None or holder.error:
                    self.thread = backend.thread(self._id)
                    self.thread.is_locked, self.thread.is_starting = True, self.purpose == "run"
                    self.first_stamp = self.thread.header.stamp
                    backend.holds[self._id] = self
                    return
            yield from sleep(0.001)

    def add(
        self,
        header: Header,
        entries: Sequence[tuple[str, Entry]] = (),
        labels: Labels | None = None,
        cipher: Cipher = None,
    ) -> None:
        thread, backend = self.thread, self._backend
        with backend.guard:
            self.check()
            if self._id not in backend.written:
                backend.note_write(thread)
            for ns, entry in entries:
                thread.namespaces[ns].add(entry)
                if ns == ROOT:
                    thread.latest = thread.namespaces[ROOT].latest()
                if entry.record and entry.record.run_id:
                    thread.run_ids.add(entry.record.run_id)
            has_moved = header.status != thread.header.status or header.status != "pending"
            thread.header, thread.is_starting = header, False
            if labels:
                thread.labels = relabelled(thread.labels, labels)
            if has_moved or labels:
                backend.relist(thread)
        thread.forget_old_branches()

    def confirm(self) -> Steps[None]:
        self.check()
        return DONE

    def release(self) -> Steps[None]:
        backend = self._backend
        with backend.guard:
            if backend.holds.get(self._id) is self:
                del backend.holds[self._id]
                self.thread.is_locked = self.thread.is_starting = False
                if self._id in backend.written and self.thread.header.stamp != self.first_stamp:
                    backend.note_write(self.thread)
                backend.note_release(self.thread)
        return self.confirm()

    def drop(self, dropped: Survey, kept: Survey) -> None:
        thread = self.thread
        for ns, entries in dropped.items():
            if ns in thread.namespaces:
                thread.namespaces[ns].remove(entries)
                if not thread.namespaces[ns].ids:
                    del thread.namespaces[ns]
        thread.run_ids = runs_of(kept)
        for branch in thread.shareable.keys() - {tip.branch for tip in tips_of(values_of(kept))}:
            del thread.shareable[branch]

    def replace(
        self, header: Header, survey: Survey, labels: Labels, cipher: Cipher
    ) -> Steps[None]:
        thread, backend = RamThread(self._id, survey), self._backend
        with backend.guard:
            self.check()
            backend.note_write(self.thread)
            thread.header, thread.labels = header, relabelled(self.thread.labels, labels)
            self.thread = backend.swap(self.thread, thread)
        return DONE

    def erase(self, deleted_up_to: str | None) -> Steps[None]:
        with self._backend.guard:
            self.check()
            self.thread = self._backend.erase(self.thread, deleted_up_to)
        return DONE


class RamBackend(Backend):
    state_form = CopiedState

    def __init__(self, ttl: float, max_threads: int | None, indexed: set[str]) -> None:
        self.guard = threading.RLock()
        self.holds: dict[str, RamHold] = {}
        self.written: OrderedDict[str, float] = OrderedDict()  # threads that count, by last write
        self.ttl = ttl
        self._max_threads = max_threads
        self.indexed = indexed
        self._threads: dict[str, RamThread] = {}
        self._finished: OrderedDict[str, None] = OrderedDict()  # by last use
        self._lists: dict[ListName, list[Position]] = {}  # each in order
        self._deleted: OrderedDict[str, str] = OrderedDict()
        self._states: dict[str | None, dict[str, SavedState]] = {}
        self._saved: OrderedDict[tuple[str | None, str], float] = OrderedDict()

    def read(self, thread_id: str, *, use: bool = True) -> Steps[Thread]:
        with self.guard:
            if use and thread_id in self._finished:
                self._finished.move_to_end(thread_id)
            return ready(self.thread(thread_id))

    def hold(self, thread_id: str, purpose: Purpose) -> Hold:
        return RamHold(self, thread_id, purpose)

    def label(self, thread: Thread, labels: Mapping[str, Label]) -> Steps[None]:
        with self.guard:
            if (stored := self._threads.get(thread.id)) is thread and stored:
                stored.labels = relabelled(stored.labels, labels)
                self.relist(stored)
        return DONE

    def find(
        self, search: ThreadSearch, before: Position | None, limit: int
    ) -> Steps[tuple[list[Position], bool]]:
        scope = next((scope for key, scope in search.scopes.items() if key in self.indexed), "")
        statuses: list[Status | None] = [search.status] if search.status else [*STATUSES]
        if search.include_expired:
            statuses.append(None)
        with self.guard:
            self._expire()
            near = []
            for status in statuses:
                listed = self._lists.get((scope, status), [])
                start = 0 if search.oldest_first else len(listed)
                at = bisect_left(listed, before) if before else start
                near += listed[max(at - limit, 0) : at + limit + 1]
        found = search.following(near, before)[:limit]
        return ready((found, len(found) == limit))

    def count(self, search: ThreadSearch, limit: int) -> Steps[dict[str, int] | None]:
        if not self.indexed.issuperset(search.scopes):
            return ready(None)
        scope = "".join(search.scopes.values())
        with self.guard:
            self._expire()
            return ready({s: min(len(self._lists.get((scope, s), ())), limit) for s in STATUSES})

    def threads_of_runs(self, run_ids: Iterable[str]) -> Steps[set[str]]:
        wanted = set(run_ids)
        with self.guard:
            return ready({id for id, thread in self._threads.items() if wanted & thread.run_ids})

    def indexed_keys(self) -> Steps[set[str]]:
        return ready(self.indexed)

    def state_keys(self, thread_id: str | None) -> Steps[list[str]]:
        with self.guard:
            self._expire()
            return ready(sorted(self._states.get(thread_id, ())))

    def state_owners(self) -> Steps[list[str]]:
        with self.guard:
            return ready([owner for owner in self._states if owner is not None])

    def read_state(self, thread_id: str | None, key: str) -> Steps[SavedState | None]:
        with self.guard:
            self._expire()
            return ready(self._states.get(thread_id, {}).get(key))

    def write_state(
        self,
        thread_id: str | None,
        key: str,
        make: Callable[[int], SavedState | None],
        hold: Hold | None = None,
    ) -> Steps[None]:
        while True:  # copying may take long, so it is done outside the guard
            old = yield from self.read_state(thread_id, key)
            new = make(old.saves if old else 0)
            with self.guard:
                if hold:
                    hold.check()
                if self._states.get(thread_id, {}).get(key) is old:
                    return self._set_state(thread_id, key, new)

    # The rest is called under the guard.

    def thread(self, thread_id: str) -> RamThread:
        """One that is unknown is not kept until it is written."""
        self._expire()
        if (thread := self._threads.get(thread_id)) is None:
            thread = RamThread(thread_id)
            thread.deleted_up_to = self._deleted.get(thread_id)
        return thread

    def note_write(self, thread: RamThread) -> None:
        is_full = self._max_threads is not None and len(self.written) >= self._max_threads
        if is_full and thread.id not in self.written:
            self._drop_one()
        self._threads[thread.id] = thread
        self.written[thread.id] = time.monotonic()
        self.written.move_to_end(thread.id)

    def note_release(self, thread: RamThread) -> None:
        self._finished.pop(thread.id, None)
        if thread.id not in self.written:
            return
        if not (thread.namespaces or thread.header.is_copying):
            self.erase(thread, None)
        elif self._max_threads and thread.header.status in ("finished", None):
            self._finished[thread.id] = None

    def relist(self, thread: RamThread, *, is_gone: bool = False) -> None:
        while thread.lists:  # one by one, so that Ctrl-C leaves them true
            listed = self._lists[name := thread.lists.pop()]
            del listed[bisect_left(listed, thread.position)]
            if not listed:
                del self._lists[name]
        scopes = ["", *(one.scope for one in thread.labels.values() if one.scope)]
        thread.position = Position(thread.header.stamp, thread.id)
        for scope in () if is_gone else scopes:
            name = scope, thread.header.status
            insort(self._lists.setdefault(name, []), thread.position)
            thread.lists.append(name)

    def swap(self, old: RamThread, new: RamThread) -> RamThread:
        """Whoever is reading the old thread goes on with that."""
        self.relist(old, is_gone=True)
        new.is_locked, new.deleted_up_to = old.is_locked, old.deleted_up_to
        if new.namespaces or new.header != Header():
            self._threads[new.id] = new
            self.relist(new)
        else:
            self._threads.pop(new.id, None)
        return new

    def erase(self, thread: RamThread, deleted_up_to: str | None) -> RamThread:
        left = RamThread(thread.id)
        self.written.pop(thread.id, None)
        self._finished.pop(thread.id, None)
        if deleted_up_to:
            self._erase_states(thread.id)
        if deleted_up_to and thread.id in self._threads:
            thread.deleted_up_to = self._deleted[thread.id] = deleted_up_to
            self._deleted.move_to_end(thread.id)
            if len(self._deleted) > _DELETES_REMEMBERED:
                self._deleted.popitem(last=False)
        elif thread.header.kept_for is not None:
            left.header, left.labels = thread.header.remains(), thread.labels
        return self.swap(thread, left)

    def _set_state(self, thread_id: str | None, key: str, state: SavedState | None) -> None:
        self._saved.pop((thread_id, key), None)
        states = self._states.setdefault(thread_id, {})
        if state:
            states[key], self._saved[thread_id, key] = state, time.monotonic()
        else:
            states.pop(key, None)
        if not states:
            del self._states[thread_id]

    def _erase_states(self, thread_id: str) -> None:
        for key in self._states.pop(thread_id, ()):
            del self._saved[thread_id, key]

    def _is_in_use(self, thread_id: str) -> bool:
        return thread_id in self.holds or self._threads[thread_id].header.is_pinned

    def _drop_one(self) -> None:
        victim = next((id for id in self._finished if not self._is_in_use(id)), None)
        if victim is None:
            counts = Counter(self._threads[id].header.status or "pending" for id in self.written)
            shown = ", ".join(f"{counts[status]} {status}" for status in STATUSES)
            raise ThreadLimitError(
                f"max_threads={self._max_threads} is reached and no thread can be dropped "
                f"({shown}). Only a finished thread whose transcript is stored can: "
                "resume or delete some."
            )
        logger.info("max_threads is reached: dropped thread %r", victim)
        self._erase_states(victim)
        self.erase(self._threads[victim], None)

    def _expire(self) -> None:
        if not self.ttl:
            return
        oldest = time.monotonic() - self.ttl
        while self._saved and next(iter(self._saved.values())) <= oldest:
            self._set_state(*next(iter(self._saved)), None)
        while self.written and next(iter(self.written.values())) <= oldest:
            thread = self._threads[next(iter(self.written))]
            if self._is_in_use(thread.id):
                self.note_write(thread)
            else:
                self.erase(thread, None)
