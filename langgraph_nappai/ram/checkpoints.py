"""Checkpoints in RAM. One lock guards the indexes; serializing happens outside it.

Records point at their pieces directly, so a piece is freed with the last record that uses it.
"""

from __future__ import annotations

import heapq
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.records import ROOT, Entry, Place, Record, Shelf, Status, Writes
from langgraph_nappai.checkpoint.status import STATUSES, status_of
from langgraph_nappai.checkpoint.storage import (
    Describe,
    OutdatedError,
    Storage,
    ThreadLog,
    owner_of,
)
from langgraph_nappai.errors import ThreadLimitError
from langgraph_nappai.ram.states import RamStates, copied
from langgraph_nappai.steps import DONE, Steps, ready

logger = logging.getLogger("langgraph_nappai")
# Graph runs are stopped by `Runs`. These markers serve callers of a bare `put`.
_DELETES_REMEMBERED = 256


class RamLog(ThreadLog):
    __slots__ = ("_storage", "listed_at", "shelves", "status", "written_at")

    lends_freely = True

    def __init__(self, storage: RamStorage, thread_id: str, deleted_up_to: str | None) -> None:
        super().__init__(thread_id, deleted_up_to)
        self._storage = storage
        self.shelves: dict[str, Shelf] = {}
        self.status: Status | None = None
        self.listed_at = 0
        self.written_at = 0.0

    def exclusive(self) -> AbstractContextManager[object]:
        return self._storage.guard

    def check_room(self) -> None:
        with self._storage.guard:
            if not self.shelves:
                self._storage.victim()

    def recall(self, ns: str, id: str) -> Steps[Entry | None]:
        return ready(self.entry(ns, id))

    def entry(self, ns: str, id: str) -> Entry | None:
        shelf = self.shelves.get(ns)
        return None if shelf is None else shelf.entries.get(id)

    def scan(
        self,
        ns: str,
        *,
        top: str | None = None,
        bottom: str = "",
        limit: int | None = None,
        fresh: bool = False,
    ) -> Steps[list[Entry]]:
        with self._storage.guard:
            shelf = self.shelves.get(ns)
            return ready(list(islice(shelf.descending(top, bottom), limit)) if shelf else [])

    def add_checkpoint(
        self, ns: str, record: Record, parent: Record | None, builds_on: Place | None
    ) -> Steps[None]:
        with self._storage.guard:
            if builds_on and not ((seen := self.entry(*builds_on)) and seen.visible):
                raise OutdatedError(f"checkpoint {builds_on[1]} was pruned")
            self._storage.admit(self)
            entry = self._shelf(ns).entry(record.id)
            entry.record, entry.hidden = record, False
            if record.run_id is not None:
                self._storage.runs.setdefault(record.run_id, set()).add(self.thread_id)
            if ns == ROOT:
                if self.head is None or record.id >= self.head.id:
                    self.head = record
            elif record.anchor is not None:
                caller = self._shelf(record.anchor[0]).entry(record.anchor[1])
                if ns not in caller.children:
                    caller.children += (ns,)
            elif ns not in self.namespaces:
                self.namespaces += (ns,)
            if ns != ROOT or self.head is record:
                self._relist()
        return DONE

    def add_writes(self, ns: str, id: str, writes: Writes, in_run: bool) -> Steps[None]:
        with self._storage.guard:
            self._storage.admit(self)
            entry = self._shelf(ns).entry(id)
            entry.writes += (writes,)
            if ns != ROOT or entry.record is self.head:
                self._relist(unchanged=self.status == "pending" and not writes.trouble)
        return DONE

    def hide(self, ns: str, entries: list[Entry], heirs: list[str]) -> Steps[None]:
        with self._storage.guard:
            for entry in entries:
                if own := self.entry(ns, entry.id):
                    own.hidden = True
            if ns == ROOT and not self.gone:
                latest = self.shelves[ROOT].latest()
                if (head := latest and latest.record) is not self.head:
                    self.head = head
                    self._storage.relist(self, head and latest and status_of(head, latest))
        return DONE

    def drop(self, ns: str, entries: list[Entry], kept: list[Entry]) -> Steps[None]:
        with self._storage.guard:
            if self.gone:
                return DONE
            self.shelves[ns].remove([entry.id for entry in entries])
            if not kept:
                del self.shelves[ns]
                self.namespaces = tuple(name for name in self.namespaces if name != ns)
            if ended := {e.record.run_id for e in entries if e.record and e.record.run_id}:
                self._storage.unindex(self, ended - self.run_ids())
            if not self.shelves:
                self._storage.remove(self)
        return DONE

    def note_mirrored(self, note: str) -> Steps[None]:
        self.mirrored = note
        return DONE

    def run_ids(self) -> set[str]:
        records = (e.record for shelf in self.shelves.values() for e in shelf.entries.values())
        return {record.run_id for record in records if record and record.run_id is not None}

    def _relist(self, unchanged: bool = False) -> None:
        if head := self.head:
            entry = self.shelves[ROOT].entries[head.id]
            self._storage.relist(self, self.status if unchanged else status_of(head, entry))

    def _shelf(self, ns: str) -> Shelf:
        return self.shelves.get(ns) or self.shelves.setdefault(ns, Shelf())


class RamStorage(Storage):
    def __init__(self, ttl: float | None, max_threads: int | None) -> None:
        super().__init__()
        self.guard = threading.RLock()
        self.runs: dict[str, set[str]] = {}
        self._ttl = ttl
        self._max_threads = max_threads
        self._logs: OrderedDict[str, RamLog] = OrderedDict()  # with a ttl, by last write
        self._by_status: dict[Status, OrderedDict[str, RamLog]] = {
            status: OrderedDict() for status in STATUSES
        }
        self._evictable: OrderedDict[str, RamLog] = OrderedDict()  # by last use
        self._deleted: OrderedDict[str, str] = OrderedDict()
        self._listings = 0
        self._states = RamStates(ttl)

    def open(self, thread_id: str) -> Steps[ThreadLog]:
        if self._ttl is None and (log := self._logs.get(thread_id)):
            return ready(log)
        return ready(self._log(thread_id))

    def read(
        self, thread_id: str, ns: str, id: str | None, *, use: bool = True
    ) -> Steps[tuple[ThreadLog, Entry | None]]:
        with self.guard:
            log = self._log(thread_id)
            if use and thread_id in self._evictable:
                self._evictable.move_to_end(thread_id)
            shelf = log.shelves.get(ns)
            entry = shelf and (shelf.latest() if id is None else shelf.entries.get(id))
            return ready((log, entry if entry and entry.visible else None))

    def erase(self, thread_id: str, deleted_up_to: str | None) -> Steps[None]:
        with self.guard:
            if log := self._logs.get(thread_id):
                self.remove(log)
            if deleted_up_to is not None and (self._states.drop_scope(thread_id) or log):
                self._deleted[thread_id] = deleted_up_to
                self._deleted.move_to_end(thread_id)
                if len(self._deleted) > _DELETES_REMEMBERED:
                    self._deleted.popitem(last=False)
        return DONE

    def thread_ids(self, status: Status | None, limit: int | None) -> Steps[list[str]]:
        with self.guard:
            self._expire()
            kinds = [kind for kind in STATUSES if status in (None, kind)]
            if status not in (None, "finished"):  # only `describe` can tell these apart
                kinds, limit = [kind for kind in STATUSES if kind != "finished"], None
            lists = [reversed(self._by_status[kind].values()) for kind in kinds]
            newest = heapq.merge(*lists, key=lambda log: -log.listed_at)
            found = [log.thread_id for log in islice(newest, limit)]
            if status is None and limit is None:  # those with no root checkpoint yet
                found += [id for id, log in self._logs.items() if log.status is None]
            return ready(found)

    def threads_of_run(self, run_id: str) -> Steps[Collection[str]]:
        with self.guard:
            return ready(set(self.runs.get(run_id, ())))

    def save_state(
        self, codec: Codec, log: ThreadLog | None, key: str, state: Any, describe: Describe
    ) -> Steps[dict[str, Any]]:
        copy = copied(state, "state")
        with self.guard:
            self._expire()
            if log and self._log(log.thread_id).deleted_up_to != log.deleted_up_to:
                raise OutdatedError(f"thread {log.thread_id!r} was deleted")
            return ready(self._states.save(owner_of(log), key, copy, describe))

    def load_state(
        self, codec: Codec, log: ThreadLog | None, key: str
    ) -> Steps[tuple[Any, dict[str, Any]] | None]:
        with self.guard:
            self._expire()
            held = self._states.find(owner_of(log), key)
        return ready(held and (copied(held.state, "state"), copied(held.metadata, "metadata")))

    def clear_state(self, log: ThreadLog | None, key: str) -> Steps[None]:
        with self.guard:
            self._states.clear(owner_of(log), key)
        return DONE

    def state_keys(self, log: ThreadLog | None) -> Steps[list[str]]:
        with self.guard:
            self._expire()
            return ready(self._states.keys(owner_of(log)))

    # The rest is called with the guard held.

    def admit(self, log: RamLog) -> None:
        """Let a write into `log` go ahead. Its first write is what makes a thread known."""
        thread_id = log.thread_id
        if self._logs.get(thread_id) is not log:
            deleted_since = self._deleted.get(thread_id) not in (None, log.deleted_up_to)
            if log.gone or thread_id in self._logs or deleted_since:
                raise OutdatedError(f"thread {thread_id!r} keeps being replaced")
            if victim := self.victim():
                logger.info("max_threads is reached: dropped thread %r", victim.thread_id)
                self.remove(victim)
                self._states.drop_scope(victim.thread_id)
            self._logs[thread_id] = log
        if self._ttl is not None:
            log.written_at = time.monotonic()
            self._logs.move_to_end(thread_id)

    def victim(self) -> RamLog | None:
        """The thread that must go before a new one can come."""
        if self._max_threads is None or len(self._logs) < self._max_threads:
            return None
        for thread_id, log in self._evictable.items():
            if thread_id not in self.pinned:
                return log
        counts = ", ".join(f"{len(self._by_status[status])} {status}" for status in STATUSES)
        raise ThreadLimitError(
            f"max_threads={self._max_threads} is reached and no thread can be dropped ({counts}). "
            "Only a finished thread whose transcript is stored can: resume or delete some."
        )

    def relist(self, log: RamLog, status: Status | None) -> None:
        thread_id = log.thread_id
        if log.status is not None:
            del self._by_status[log.status][thread_id]
            self._evictable.pop(thread_id, None)
        log.status = status
        if status is not None:
            log.listed_at = self._listings = self._listings + 1
            self._by_status[status][thread_id] = log
            if status == "finished" and self._max_threads is not None:
                self._evictable[thread_id] = log

    def remove(self, log: RamLog) -> None:
        log.gone = True
        self.relist(log, None)
        del self._logs[log.thread_id]
        if self.runs:
            self.unindex(log, log.run_ids())
        if not self._logs:  # a dict keeps its largest table until it is cleared
            for index in (self._logs, self._evictable, *self._by_status.values()):
                index.clear()
            self.runs.clear()

    def unindex(self, log: RamLog, run_ids: set[str]) -> None:
        for run_id in run_ids:
            self.runs[run_id].discard(log.thread_id)
            if not self.runs[run_id]:
                del self.runs[run_id]

    def _log(self, thread_id: str) -> RamLog:
        with self.guard:
            if self._ttl is not None:
                self._expire()
            return self._logs.get(thread_id) or RamLog(
                self, thread_id, self._deleted.get(thread_id)
            )

    def _expire(self) -> None:
        if self._ttl is None:
            return
        self._states.expire()
        cutoff = time.monotonic() - self._ttl
        while self._logs and (log := next(iter(self._logs.values()))).written_at <= cutoff:
            if log.thread_id in self.pinned:
                self.admit(log)
            else:
                self.remove(log)
