"""What is stored for a thread. A record never changes once it is made."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple, final

from langgraph_nappai.checkpoint.pieces import Value

ROOT = ""
Place = tuple[str, str]  # a namespace, and a checkpoint id in it
Status = Literal["finished", "interrupted", "error", "pending"]


def depth_of(ns: str) -> int:
    return ns.count("|") + 1 if ns else 0


class Fence(NamedTuple):
    """What the holder of a thread's lock found, so that an earlier holder cannot add to it."""

    grant: int  # greater for each holder than for the one before
    head_id: str
    stamp: int

    def voids(self, checkpoint_id: str, grant: int | None) -> bool:
        return grant is not None and grant < self.grant and checkpoint_id > self.head_id


class Record(NamedTuple):
    """A checkpoint. It names its own values, so versions need not be unique across forks."""

    id: str
    parent_id: str | None
    stamp: int  # microseconds, above every stamp its writer had seen in the thread
    body: Value  # the checkpoint without its channels
    metadata: Value
    channels: dict[str, tuple[Any, Value | None]]  # the version, and the value if there is one
    replays: dict[str, int] | None  # delta channels, each with the steps back to its seed
    anchor: Place | None  # the checkpoint that called this subgraph
    run_id: str | None
    scheduled: bool  # whether a node is due to run
    thread_metadata: Value | None
    grant: int | None = None  # of the lock under which it was stored
    fence_stamp: int = 0  # the latest stamp that its holder found

    def unfenced(self, writes: Iterable[Writes]) -> list[Writes]:
        """The parent's writes, less those that an earlier holder of the lock sent too late."""
        grant, stamp = self.grant or 0, self.fence_stamp
        return [w for w in writes if w.grant is None or w.grant >= grant or w.stamp <= stamp]

    def value(self, channel: str) -> Value | None:
        return self.channels.get(channel, (None, None))[1]

    def values(self) -> Iterator[Value]:
        yield from filter(None, (self.body, self.metadata, self.thread_metadata))
        yield from (value for _, value in self.channels.values() if value)


class Writes(NamedTuple):
    """One call of `put_writes`. Every attempt is kept, and the reader picks among them."""

    stamp: int
    task_id: str
    task_path: str
    trouble: Status | None  # "interrupted" or "error", if that is how the task ended
    payload: Value
    grant: int | None = None


@final
class Entry:
    """All that belongs to one checkpoint id. Writes may arrive before their record."""

    __slots__ = ("children", "hidden", "id", "record", "writes")

    def __init__(self, id: str) -> None:
        self.id = id
        self.record: Record | None = None
        self.writes: tuple[Writes, ...] = ()  # in order of arrival
        self.children: tuple[str, ...] = ()  # namespaces of the subgraph calls made from here
        self.hidden = False

    @property
    def visible(self) -> Record | None:
        return None if self.hidden else self.record

    def values(self) -> Iterator[Value]:
        return values_of(self.record, self.writes)


def values_of(record: Record | None, batches: Iterable[Writes]) -> Iterator[Value]:
    yield from record.values() if record else ()
    yield from (writes.payload for writes in batches)


class Shelf:
    """The entries of one namespace, in order of id."""

    __slots__ = ("_ids", "entries")

    def __init__(self) -> None:
        self._ids: list[str] = []
        self.entries: dict[str, Entry] = {}

    def entry(self, id: str) -> Entry:
        """The entry with this id, made if need be."""
        entry = self.entries.get(id)
        if entry is None:
            entry = self.entries[id] = Entry(id)
            insort(self._ids, id)
        return entry

    def latest(self) -> Entry | None:
        for id in reversed(self._ids):
            if (entry := self.entries[id]).visible:
                return entry
        return None

    def descending(self, top: str | None = None, bottom: str = "") -> Iterator[Entry]:
        end = len(self._ids) if top is None else bisect_right(self._ids, top)
        for index in range(end - 1, bisect_left(self._ids, bottom) - 1, -1):
            yield self.entries[self._ids[index]]

    def remove(self, ids: Collection[str]) -> None:
        for id in ids:
            self.entries.pop(id, None)
        self._ids = [id for id in self._ids if id in self.entries]
