"""A thread's lock, and the fence that stops a holder who has lost it.

A holder checks its lease on its own clock before and after each write. For a write that was
already on its way, each hold has a higher grant number than the one before, which its rows carry.
The next holder stores a `Fence` with its first checkpoint, and from then on readers pass over
what an earlier grant added after it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from langgraph_nappai.checkpoint.lease import Lease, holder_of
from langgraph_nappai.checkpoint.log.backend import Backend
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.header import Fence
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.core.keyed_lock import KeyedLock
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.records import ROOT, Place, Record, Writes


class Hold:
    """One hold of a thread's lock. It has no lease if no other process shares the backend."""

    def __init__(self, thread_id: str, lease: Lease | None, grant: int) -> None:
        self.thread_id = thread_id
        self.is_released = False
        self.just_read: ThreadLog | None = None  # the read on taking the lock serves its first run
        self._lease = lease
        self._grant = grant
        self._fence: Fence | None = None
        self._read_up_to: dict[Place, int] = {}  # the last stamp of each entry that a run has read

    def fence(self, log: ThreadLog) -> Fence | None:
        """What a write must carry. This raises if the lock may have passed to another worker."""
        if self.is_released or self._lease is None:
            return None
        self._lease.check()
        if self._fence is None:
            before = log.header.fence
            grant = max(self._grant, before.grant + 1 if before else 0)
            self._fence = Fence(grant, self._lease.id, log.head.id if log.head else "")
        return self._fence

    def note_read(self, log: ThreadLog, ns: str, entry: Entry | None) -> None:
        """A run goes on from this entry, so what an earlier holder still adds must not count."""
        self.fence(log)
        is_fork = entry and ns == ROOT and log.head and entry.id < log.head.id
        if entry and not is_fork:
            self._read_up_to[ns, entry.id] = entry.last_stamp

    def fence_stamp(self, log: ThreadLog, ns: str, id: str) -> int:
        """The stamp up to which earlier holders' rows count for a child of this checkpoint."""
        return self._read_up_to.get((ns, id), log.stamp)

    def is_valid(self) -> bool:
        return self._lease is None or self._lease.is_held()

    def voids(self, record: Record) -> bool:
        return self._fence is not None and self._fence.voids(record)

    def voids_writes(self, log: ThreadLog, entry: Entry) -> bool:
        fence, stamp = self._fence, self.fence_stamp(log, ROOT, entry.id)
        return fence is not None and any(_is_late(w, fence.grant, stamp) for w in entry.writes)

    def release(self) -> Steps[None]:
        self.just_read = None
        if self._lease:
            yield from self._lease.release()
        self.is_released = True


class Locks:
    def __init__(self, backend: Backend) -> None:
        self.holds: dict[str, Hold] = {}  # the locks that this process has, by thread
        self._backend = backend
        self._local = KeyedLock()

    def acquire(self, thread_id: str, timeout: float | None) -> Steps[Hold]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            # Rivals in this process queue here, which spares a database their contention.
            yield from self._local.enter(thread_id, timeout)
            try:
                self.holds[thread_id] = yield from self._hold(thread_id, deadline)
            except BaseException:
                self._local.leave(thread_id)
                raise
        except TimeoutError:
            raise TimeoutError(
                f"thread {thread_id!r} is still locked after {timeout:g} s"
            ) from None
        return self.holds[thread_id]

    def held(self, names: list[str]) -> Steps[set[str]]:
        """Those of these threads whose lock anyone has."""
        if not self._backend.is_shared:
            return {name for name in names if name in self.holds}
        groups = (names[start : start + 20] for start in range(0, len(names), 20))
        found = yield from together(map(self._backend.read_leases, groups))
        return {name for leases in found for name in leases}

    def valid_hold(self, thread_id: str) -> Hold | None:
        hold = self.holds.get(thread_id)
        return hold if hold and hold.is_valid() else None

    def may_void(self, log: ThreadLog, head: Record) -> Steps[bool]:
        """Whether a holder that has yet to store its fence may have begun without `head`.

        This may read the thread again, and the answer counts only if `head` is still the latest.
        """
        if head.grant is None or not self._backend.is_shared:
            return False
        if hold := self.valid_hold(log.thread_id):
            return hold.voids(head)
        holder = yield from holder_of(self._backend, log.thread_id)
        if not (log.header.fence and log.header.fence.holder == holder):
            yield from log.refresh()  # a whole hold may have passed since `head` was read
        return holder not in (None, log.header.fence and log.header.fence.holder)

    def release(self, hold: Hold) -> Steps[None]:
        try:
            del self.holds[hold.thread_id]
            yield from hold.release()
        finally:
            self._local.leave(hold.thread_id)

    def _hold(self, thread_id: str, deadline: float) -> Steps[Hold]:
        if not self._backend.is_shared:
            return Hold(thread_id, None, 0)
        lease = Lease(self._backend, thread_id)
        yield from lease.take(deadline)
        grant = yield from self._backend.clock()
        return Hold(thread_id, lease, grant)


def unfenced(child: Record, writes: Iterable[Writes]) -> list[Writes]:
    """A checkpoint's writes, less those that reached it too late to count for `child`."""
    return [one for one in writes if not _is_late(one, child.grant or 0, child.fence_stamp)]


def unfenced_records(newest_first: Iterable[Record]) -> list[Record]:
    """Less those that a later holder began without. The header has only the latest fence."""
    kept, fences = list[Record](), dict[int, int]()
    for record in newest_first:
        if not any(_is_late(record, *fence) for fence in fences.items()):
            kept.append(record)
            if record.grant:
                fences[record.grant] = record.fence_stamp
    return kept


def _is_late(row: Record | Writes, grant: int, stamp: int) -> bool:
    return row.grant is not None and row.grant < grant and row.stamp > stamp
