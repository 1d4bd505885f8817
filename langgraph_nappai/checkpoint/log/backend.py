"""All that a checkpointer asks of storage: record rows, and return them.

Rows belong to an *owner*, such as a thread. Within an owner they are grouped into sections, and a
section is read by id descending, then by part ascending. Every change carries a timestamp, `at`,
and of two changes to one row the later timestamp stands. A `life` is in seconds, and 0 is for ever.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from langgraph_nappai.core.clock import now
from langgraph_nappai.core.steps import DONE, Steps, ready

# An owner is one of these letters, followed by a thread id or by the key of a shared named state.
THREAD, SHARED = "t", "k"
# Index names that begin with this are read by `page_index`. A scope and a status follow.
ORDERED, ALL_THREADS = "@", ""
LAST = "\U0010ffff"  # sorts after any id or section


class Row(NamedTuple):
    id: str
    part: str
    note: str | None
    life: float | None  # what is left of it; needed only where there is a note
    at: int
    body: Any  # bytes; a backend in RAM also takes any other object


class Put(NamedTuple):
    at: int
    section: str
    id: str
    part: str
    note: str | None
    body: Any
    life: float


class Delete(NamedTuple):
    """Removes the rows written up to `at`: a section, an id in it, or one part of that id."""

    at: int
    section: str
    id: str | None = None
    part: str | None = None
    and_below: bool = False  # all lower ids too


class Erase(NamedTuple):
    """Removes the owner's summary and its sections below `below`.

    In shared storage, for a day, any `Put` to those that is stamped up to `at` is ignored.
    """

    at: int
    below: str = LAST


class Summary(NamedTuple):
    """A thread's line in the list of all threads. A stamp of 0 removes it."""

    at: int
    stamp: int
    unfinished: bool
    life: float


class Listed(NamedTuple):
    stamp: int
    thread_id: str
    unfinished: bool


class IndexEntry(NamedTuple):
    """Says that a thread may be found under `name`. Entries with a stamp form a queue."""

    name: str
    stamp: int
    thread_id: str
    detail: str = ""


class Indexed(NamedTuple):
    """Changes to the index. They need not be atomic with the others, but must not come later."""

    at: int
    life: float
    add: Sequence[IndexEntry]
    remove: Sequence[IndexEntry]


Change: TypeAlias = Put | Delete | Erase | Summary | Indexed


class Backend(ABC):
    # Whether other processes may use the same storage. If not, no method may wait for anything.
    is_shared = True
    # The seconds for which a worker may act on a thread's header without reading it again.
    # Whoever removes rows waits this long for the other workers.
    header_validity: float
    pages_threads = True  # whether `list_threads` reads no more than it is asked for
    has_exact_index = True  # whether index entries come back with the very stamps they were given

    @abstractmethod
    def read(
        self, owner: str, section: str, top: str, bottom: str, limit: int, cursor: Any = None
    ) -> Steps[tuple[list[Row], Any]]:
        """Up to `limit` rows from id `top` down to `bottom`, and a cursor if more may follow."""

    @abstractmethod
    def read_keys(self, owner: str, section: str, bottom: str, limit: int) -> Steps[list[Row]]:
        """The first `limit` rows down to id `bottom`. Their bodies may be left out."""

    @abstractmethod
    def read_sections(
        self, owner: str, sections: Sequence[str], top: str, bottom: str, thorough: bool = False
    ) -> Steps[list[tuple[str, Row]]]:
        """Every row in that range of ids, with its section. A `thorough` read asks each replica."""

    @abstractmethod
    def write(self, owner: str, changes: Sequence[Change]) -> Steps[None]:
        """Apply all of the changes or none."""

    @abstractmethod
    def renew(self, owner: str, section: str, top: str, life: float) -> Steps[None]:
        """Give a new life to the rows up to id `top`, without undoing any removal."""

    @abstractmethod
    def list_threads(self, before: Listed | None, limit: int) -> Steps[list[Listed]]:
        """The next summaries in descending order: at least `limit`, unless there are no more."""

    @abstractmethod
    def list_shared(self) -> Steps[list[Row]]:
        """The first row of each shared owner. Bodies may be left out."""

    @abstractmethod
    def read_index(self, name: str) -> Steps[dict[IndexEntry, int]]:
        """The entries under a name, each with the timestamp at which it was written."""

    @abstractmethod
    def page_index(
        self, names: Sequence[str], before: tuple[int, str] | None, limit: int
    ) -> Steps[list[IndexEntry]]:
        """The next entries by stamp and thread id, descending: at least `limit`, if there are."""

    def write_index(
        self, at: int, life: float, add: Sequence[IndexEntry], remove: Sequence[IndexEntry]
    ) -> Steps[None]:
        return self.write(THREAD, [Indexed(at, life, add, remove)]) if add or remove else DONE

    def has_threads(self) -> Steps[bool]:
        listed = yield from self.list_threads(None, 1)
        return bool(listed)

    def read_leases(self, names: Sequence[str]) -> Steps[dict[str, tuple[str, int]]]:
        """Each lease's text, and its life rounded up. Only shared storage has leases."""
        raise NotImplementedError

    def swap_lease(
        self, name: str, old: str | None, new: str | None, life: int
    ) -> Steps[str | None]:
        """Atomically store `new` if `old` is there. Return what is there afterwards."""
        raise NotImplementedError

    def clock(self) -> Steps[int]:
        """The time, in microseconds, on a clock that all workers share. This sends no request."""
        return ready(now())

    def close(self) -> Steps[None]:
        return DONE
