"""All that a checkpointer asks of storage: to read a thread, hold it, and find threads.

Only the holder of a thread writes to it. What it adds is whole and counts, or else it is told that
the thread was lost or deleted. How that is done is each backend's own affair, and so is its index.
"""

from __future__ import annotations

import operator
import threading
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.core.steps import DONE, Steps, ready, together
from langgraph_nappai.format.chunks import Branch, Cipher
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import (
    ROOT,
    Entry,
    Header,
    Label,
    Record,
    Status,
    Survey,
    tips_of,
)
from langgraph_nappai.format.values import Value
from langgraph_nappai.states.encoding import SavedState

# Why a thread is held. An "erase" takes it from those that may last long, and waits for the others.
Purpose = Literal["run", "lock", "copy", "write", "erase"]
LONG: tuple[Purpose, ...] = ("run", "lock", "copy")
Labels = Mapping[str, Label | None]  # by a hash of the key; None removes one

LAST_ID = "\U0010fffe"
_SPARE_BRANCHES = 4  # that new values may share, besides those of the latest checkpoint


class Thread(ABC):
    """A thread as it was read. Its holder's copy also shows what the holder has added."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.header = Header()
        self.labels: dict[str, Label] = {}  # replaced, never changed
        self.latest: Entry | None = None  # the newest visible checkpoint of the root
        self.deleted_up_to: str | None = None  # a checkpoint id made at its latest delete
        self.is_locked = False
        self.is_starting = False  # a run has taken it, and has yet to store that it is under way
        self.transcript: Any = None  # what `history=` knows; it is cached along with the thread
        self.guard = threading.RLock()  # never held across a wait
        # The branches that new values may share, the last used last, and how far each is stored.
        self.shareable: dict[Branch, int] = {}
        self.last_added: Record | None = None  # if it is the latest, as its branches are there
        self._codec: Codec | None = None

    @abstractmethod
    def scan(
        self, ns: str, *, top: str = LAST_ID, bottom: str = "", limit: int | None = None
    ) -> Steps[list[Entry]]:
        """Entries, hidden or not, from `top` down to `bottom`, both included."""

    def load(self, values: Iterable[Value], cipher: Cipher) -> Steps[None]:
        """Make these values ready to be opened, or raise `OutdatedError`."""
        return DONE

    def stored_bytes(self, survey: Survey) -> Steps[int]:
        return ready(0)

    def entry(self, ns: str, id: str) -> Steps[Entry | None]:
        if ns == ROOT and self.latest and self.latest.id == id:
            return self.latest
        found = yield from self.scan(ns, top=id, bottom=id)
        return found[0] if found else None

    def record(self, ns: str, id: str) -> Steps[Record | None]:
        """A checkpoint to build on, if it is visible."""
        entry = yield from self.entry(ns, id)
        return entry and entry.visible

    def find(self, ns: str, id: str | None) -> Steps[Entry | None]:
        """A visible checkpoint, by default the latest of its namespace."""
        if id:
            entry = yield from self.entry(ns, id)
            return entry if entry and entry.visible else None
        if ns == ROOT:
            return self.latest
        found = yield from self.scan(ns, limit=1)
        if found and not found[0].visible:
            found = yield from self.scan(ns)
        return next((entry for entry in found if entry.visible), None)

    def survey(self) -> Steps[Survey]:
        """Every entry of the thread."""
        found = {ROOT: (yield from self.scan(ROOT))}
        due = {*self.header.namespaces, *(ns for entry in found[ROOT] for ns in entry.children)}
        while names := sorted(due - found.keys()):
            found |= yield from self._scan_all(names)
            due.update(child for ns in names for entry in found[ns] for child in entry.children)
        return found

    def codec(self, serde: SerializerProtocol) -> Codec:
        codec = self._codec
        if codec is None or codec.serde is not serde:
            codec = self._codec = Codec(serde, self.shareable, self.guard)
        return codec

    def share(self, values: list[Value], cipher: Cipher) -> Steps[None]:
        """Let new values share the chunks of these, which belong to a visible checkpoint."""
        if tips := tips_of(values):
            yield from self.load(values, cipher)
            with self.guard:
                for tip in tips:
                    assert tip.branch is not None
                    self.shareable[tip.branch] = max(self.shareable.pop(tip.branch, 0), tip.end)

    def forget_old_branches(self) -> None:
        if len(self.shareable) > _SPARE_BRANCHES and self.latest:
            used = {tip.branch for tip in tips_of(self.latest.values())}
            for branch in list(self.shareable)[:-_SPARE_BRANCHES]:
                if branch not in used:
                    del self.shareable[branch]

    def _scan_all(self, namespaces: list[str]) -> Steps[Survey]:
        found = yield from together(map(self.scan, namespaces))
        return dict(zip(namespaces, found, strict=True))


class Hold(ABC):
    """The right to write to a thread. It is lost only when another has taken the thread."""

    thread: Thread
    drops_at_once = 1  # how many hidden checkpoints `keep_last` should let gather

    def __init__(self, purpose: Purpose) -> None:
        self.purpose = purpose
        self.first_stamp: int | None = None  # the thread's, when this first asked for it
        self.error: NappaiError | None = None  # why it has ended

    @abstractmethod
    def take(self, timeout: float | None, gives_way: bool) -> Steps[None]:
        """Wait for the thread in order of arrival and read it, or raise `TimeoutError`.

        With `gives_way`, raise at once if a `LONG` hold is in the way.
        """

    @abstractmethod
    def add(
        self,
        header: Header,
        entries: Sequence[tuple[str, Entry]] = (),
        labels: Labels | None = None,
        cipher: Cipher = None,
    ) -> None:
        """Change the thread, under its guard. This is stored within moments, or by `commit`."""

    def change(self, **fields: Any) -> None:
        """Set fields of the header."""
        with self.thread.guard:
            header = self.thread.header._replace(**fields)
            if header != self.thread.header:
                self.add(header)

    def commit(self) -> Steps[None]:
        """Store what was added."""
        return DONE

    @abstractmethod
    def confirm(self) -> Steps[None]:
        """Commit, and make sure that it counts. What is done on the strength of it may follow."""

    @abstractmethod
    def release(self) -> Steps[None]:
        """Confirm what has not been, and give the thread up, even if that or `take` has failed."""

    @abstractmethod
    def drop(self, dropped: Survey, kept: Survey) -> None:
        """Free hidden entries, and whatever only they use. Their hiding has been confirmed."""

    @abstractmethod
    def replace(
        self, header: Header, survey: Survey, labels: Labels, cipher: Cipher
    ) -> Steps[None]:
        """Put other checkpoints in the place of the thread's. Readers see the old or the new."""

    @abstractmethod
    def erase(self, deleted_up_to: str | None) -> Steps[None]:
        """Remove the checkpoints and, if this is a delete, the labels and named states too."""

    def lose(self, error: NappaiError) -> None:
        self.error = self.error or error

    def check(self) -> None:
        if self.error:
            raise type(self.error)(*self.error.args)


class Position(NamedTuple):
    """A thread's place in a list of threads."""

    stamp: int
    thread_id: str
    found_in: str = ""  # for the backend's own use


class ThreadSearch(NamedTuple):
    """Which threads are wanted. A backend may name others too."""

    status: Status | None = None
    scopes: Mapping[str, str] = {}  # by metadata key
    include_expired: bool = False
    oldest_first: bool = False

    def following(self, positions: Iterable[Position], last: Position | None) -> list[Position]:
        """Those that come after `last` in this search's order."""
        follows = operator.gt if self.oldest_first else operator.lt
        ordered = sorted(positions, reverse=not self.oldest_first)
        return [one for one in ordered if last is None or follows(one[:2], last[:2])]


class Backend(ABC):
    state_form: type[SavedState]  # in which it keeps named states
    ttl: float  # seconds; 0 is for ever
    indexed: set[str]  # the metadata keys that it is known to index

    @abstractmethod
    def read(self, thread_id: str, *, use: bool = True) -> Steps[Thread]:
        """The thread as it is now. A listing does not `use` it, which keeps it in no cache."""

    def read_header(self, thread_id: str) -> Steps[Header]:
        """It is empty if it is damaged."""
        return (yield from self.read(thread_id, use=False)).header

    def recall(self, thread_id: str) -> Thread | None:
        """The thread as it was last read, if that saves a request."""
        return None

    def check_is_whole(self, thread: Thread) -> Steps[None]:
        """Raise if a thread that seems to have no checkpoints has them elsewhere."""
        if thread.header.is_copying and thread.latest is None:
            raise StorageError(
                f"thread {thread.id!r} is only partly copied: "
                "let copy_threads finish, run it again, or delete the thread"
            )
        return DONE

    def other_savers_tables(self) -> Steps[list[str]]:
        """Those that LangGraph's own saver has in the same place."""
        return ready([])

    def other_savers_metadata(self) -> Steps[dict[str, Any]]:
        """That of the first checkpoint of each thread in those tables."""
        return ready({})

    def left_by_other_saver(self) -> Steps[list[str]]:
        """The threads in those tables that have not been copied here."""
        return ready([])

    @abstractmethod
    def hold(self, thread_id: str, purpose: Purpose) -> Hold:
        """A hold that has yet to be taken."""

    @abstractmethod
    def label(self, thread: Thread, labels: Mapping[str, Label]) -> Steps[None]:
        """Set labels of a thread that was just read, whoever holds it."""

    @abstractmethod
    def find(
        self, search: ThreadSearch, before: Position | None, limit: int
    ) -> Steps[tuple[list[Position], bool]]:
        """The threads that follow `before` in the search's order, and whether more may."""

    def count(self, search: ThreadSearch, limit: int) -> Steps[dict[str, int] | None]:
        """By status, if the index knows that exactly."""
        return ready(None)

    def is_listed(self, thread: Thread, position: Position) -> Steps[bool]:
        """False if `find` gave a position that the thread has left."""
        return ready(True)

    @abstractmethod
    def threads_of_runs(self, run_ids: Iterable[str]) -> Steps[set[str]]: ...

    @abstractmethod
    def indexed_keys(self) -> Steps[set[str]]:
        """The metadata keys whose labels must have a scope."""

    def mark_indexed(self, keys: set[str]) -> Steps[None]:
        """Every thread now has its status, and its scopes for these keys."""
        return DONE

    @abstractmethod
    def state_keys(self, thread_id: str | None) -> Steps[list[str]]:
        """The keys of a thread's named states, or with None of the shared ones."""

    @abstractmethod
    def state_owners(self) -> Steps[list[str]]:
        """The threads that have named states. Others may be among them."""

    @abstractmethod
    def read_state(self, thread_id: str | None, key: str) -> Steps[SavedState | None]: ...

    @abstractmethod
    def write_state(
        self,
        thread_id: str | None,
        key: str,
        make: Callable[[int], SavedState | None],
        hold: Hold | None = None,
    ) -> Steps[None]:
        """Keep what `make` returns, given the saves so far. With a `hold`, only while it lasts."""

    def identity(self) -> Steps[str | None]:
        """The same for all checkpointers on this storage, or None if it cannot be shared."""
        return ready(None)

    def has_tables(self) -> Steps[bool]:
        """False only if it was opened read-only, where nothing was ever stored."""
        return ready(True)

    def close(self) -> Steps[None]:
        return DONE


class Entries:
    """The entries of one namespace that a backend has in memory."""

    __slots__ = ("by_id", "ids")

    def __init__(self, newest_first: Iterable[Entry] = ()) -> None:
        self.by_id = {entry.id: entry for entry in newest_first}
        self.ids = sorted(self.by_id)

    def add(self, entry: Entry) -> None:
        if known := self.by_id.get(entry.id):
            self.by_id[entry.id] = known.merged(entry)
        else:
            self.by_id[entry.id] = entry
            insort(self.ids, entry.id)

    def remove(self, entries: Iterable[Entry]) -> None:
        gone = {entry.id for entry in entries}
        self.ids = [id for id in self.ids if id not in gone]
        self.by_id = {id: self.by_id[id] for id in self.ids}

    def after(self, id: str) -> Entry | None:
        index = bisect_right(self.ids, id)
        return self.by_id[self.ids[index]] if index < len(self.ids) else None

    def latest(self) -> Entry | None:
        for id in reversed(self.ids):
            if (entry := self.by_id[id]).visible:
                return entry
        return None

    def descending(self, top: str, bottom: str, limit: int | None = None) -> list[Entry]:
        low, high = bisect_left(self.ids, bottom), bisect_right(self.ids, top)
        low = low if limit is None else max(low, high - limit)
        return [self.by_id[id] for id in reversed(self.ids[low:high])]


def relabelled(labels: Mapping[str, Label], changes: Labels) -> dict[str, Label]:
    return {part: label for part, label in {**labels, **changes}.items() if label}
