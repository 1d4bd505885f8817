"""What the rules ask of storage: append records, read a range, drop a range."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.pieces import Value
from langgraph_nappai.checkpoint.records import Entry, Fence, Place, Record, Status, Writes
from langgraph_nappai.clock import now
from langgraph_nappai.errors import StorageError
from langgraph_nappai.steps import DONE, Steps, ready

T = TypeVar("T")
# Makes a named state's metadata from the number of times that its key has been saved.
Describe = Callable[[int], dict[str, Any]]


class OutdatedError(StorageError):
    """What the caller knew of a thread no longer holds. It should open the thread again."""


class ThreadLog(ABC):
    """One life of a thread, from its first write until it is deleted or expires."""

    __slots__ = (
        "deleted_up_to",
        "fence",
        "gone",
        "head",
        "ledger",
        "mirrored",
        "namespaces",
        "next_fence",
        "stamp",
        "thread_id",
    )

    lends_freely = False  # whether any piece stays for as long as anything points at it

    def __init__(self, thread_id: str, deleted_up_to: str | None) -> None:
        self.thread_id = thread_id
        self.deleted_up_to = deleted_up_to  # a checkpoint id made at the latest delete
        self.head: Record | None = None  # the newest visible root checkpoint, as last seen
        self.namespaces: tuple[str, ...] = ()  # of subgraphs that outlive a single call
        self.mirrored: str | None = None  # which checkpoint which transcript is in step with
        self.ledger: Any = None  # what the mirror knows of the transcript; lives as the log does
        self.fence: Fence | None = None
        self.next_fence: Fence | None = None  # to be stored with the next checkpoint
        self.stamp = 0
        self.gone = False

    def next_stamp(self, least: int = 0) -> int:
        self.stamp = stamp = max(now(), self.stamp + 1, least)
        return stamp

    def exclusive(self) -> AbstractContextManager[object]:
        """Keep other writers out, where storage can."""
        return nullcontext()

    def fill(self, values: Iterable[Value]) -> Steps[None]:
        """Read the pieces of these values, or raise `OutdatedError`."""
        return DONE

    def pin(self, pinned: bool) -> Steps[None]:
        """Keep the thread whatever its `ttl`, or let it expire again."""
        return DONE

    def paste(self, shelves: dict[str, list[Entry]]) -> Steps[None]:
        """Store another thread's entries. None of the root's shows before all are stored."""
        for ns, entries in reversed(shelves.items()):
            for entry in reversed(entries):
                for writes in entry.writes if entry.record else ():
                    writes = writes._replace(stamp=self.next_stamp(), grant=None)
                    yield from self.add_writes(ns, entry.id, writes, False)
                if entry.record:
                    record = entry.record._replace(stamp=self.next_stamp(), grant=None)
                    yield from self.add_checkpoint(ns, record, None, None)
            if hidden := [entry for entry in entries if entry.hidden]:
                yield from self.hide(ns, hidden, [])

    def forget(self) -> None:  # noqa: B027
        """Stop trusting what is cached."""

    def grew(self) -> None:  # noqa: B027
        """More is cached with this log than before."""

    def check_room(self) -> None:  # noqa: B027
        """Raise if a first write to this thread would be refused."""

    @abstractmethod
    def recall(self, ns: str, id: str) -> Steps[Entry | None]:
        """An entry, hidden or not. What this process has seen of it will do."""

    @abstractmethod
    def scan(
        self,
        ns: str,
        *,
        top: str | None = None,
        bottom: str = "",
        limit: int | None = None,
        fresh: bool = False,
    ) -> Steps[list[Entry]]:
        """Entries from `top` down to `bottom`, both included. Only a `fresh` scan skips caches."""

    @abstractmethod
    def add_checkpoint(
        self, ns: str, record: Record, parent: Record | None, builds_on: Place | None
    ) -> Steps[None]:
        """Store a record whole, or raise `OutdatedError` if what it `builds_on` has gone."""

    @abstractmethod
    def add_writes(self, ns: str, id: str, writes: Writes, in_run: bool) -> Steps[None]:
        """Store writes. In a run, a later put will notice a delete, so this need not."""

    @abstractmethod
    def hide(self, ns: str, entries: list[Entry], heirs: list[str]) -> Steps[None]:
        """Hide entries. `heirs` are their children that the caller knows of, and keeps."""

    @abstractmethod
    def drop(self, ns: str, entries: list[Entry], kept: list[Entry]) -> Steps[None]:
        """Remove entries, and the pieces that no kept entry uses."""

    @abstractmethod
    def note_mirrored(self, note: str) -> Steps[None]:
        """Set `mirrored`, or raise `OutdatedError`."""


class Hold:
    """A thread's lock, from the view of the writes that are made under it."""

    def __init__(self, lease: Any, grant: int) -> None:
        self.lease = lease
        self.released = False
        self._grant = grant
        self._fence: Fence | None = None

    def fence(self, log: ThreadLog) -> Fence | None:
        """What a write must carry. This raises if the lock may have passed to another worker."""
        if self.released:
            return None
        self.lease.check()
        if self._fence is None:
            grant = max(self._grant, log.fence.grant + 1 if log.fence else 0)
            self._fence = Fence(grant, log.head.id if log.head else "", log.stamp)
        return self._fence

    def release(self) -> Steps[None]:
        yield from self.lease.release()
        self.released = True


def owner_of(log: ThreadLog | None) -> str | None:
    return None if log is None else log.thread_id


class Storage(ABC):
    def __init__(self) -> None:
        self.pinned: set[str] = set()  # threads that the transcript is still to be made from

    @abstractmethod
    def open(self, thread_id: str) -> Steps[ThreadLog]:
        """The thread's log, which may be empty. Opening stores nothing."""

    @abstractmethod
    def read(
        self, thread_id: str, ns: str, id: str | None, *, use: bool = True
    ) -> Steps[tuple[ThreadLog, Entry | None]]:
        """A visible checkpoint as it is now, by default the latest. A listing does not `use` it."""

    @abstractmethod
    def erase(self, thread_id: str, deleted_up_to: str | None) -> Steps[None]:
        """Remove a thread's checkpoints and, if this is a delete, its named states too."""

    @abstractmethod
    def thread_ids(self, status: Status | None, limit: int | None) -> Steps[list[str]]:
        """Threads that may have this status, newest first; at least `limit`, if so many do."""

    def unlist(self, status: Status, thread_ids: Collection[str]) -> Steps[None]:
        """These were among `thread_ids`, but do not have that status."""
        return DONE

    @abstractmethod
    def threads_of_run(self, run_id: str) -> Steps[Collection[str]]: ...

    def lease(self, thread_id: str, deadline: float) -> Steps[Hold | None]:
        """Keep other processes from the thread's lock, if there can be any."""
        return ready(None)

    @abstractmethod
    def save_state(
        self, codec: Codec, log: ThreadLog | None, key: str, state: Any, describe: Describe
    ) -> Steps[dict[str, Any]]:
        """Keep a copy of a named state and return its metadata. No log means no thread."""

    @abstractmethod
    def load_state(
        self, codec: Codec, log: ThreadLog | None, key: str
    ) -> Steps[tuple[Any, dict[str, Any]] | None]: ...

    @abstractmethod
    def clear_state(self, log: ThreadLog | None, key: str) -> Steps[None]: ...

    @abstractmethod
    def state_keys(self, log: ThreadLog | None) -> Steps[list[str]]: ...

    def close(self) -> Steps[None]:
        return DONE


def retrying(attempt: Callable[[], Steps[T]]) -> Steps[T]:
    """Repeat an operation that another worker's delete or prune got in the way of."""
    for _ in range(7):
        try:
            return (yield from attempt())
        except OutdatedError:
            continue
    return (yield from attempt())
