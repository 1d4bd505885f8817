"""What a thread is made of: a header, labels, and an entry for each checkpoint. None changes."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from langgraph_nappai.format.chunks import Tip, seal, unseal
from langgraph_nappai.format.values import Value

FORMAT = 3
ROOT = ""
Place = tuple[str, str]  # a namespace, and a checkpoint id in it
Status = Literal["finished", "interrupted", "error", "paused", "pending"]
Channels = dict[str, tuple[Any, Value | None]]  # the version, and the value if there is one


class Header(NamedTuple):
    """What is known of a thread as a whole. Only its holder changes this."""

    status: Status | None = None  # None if it has no checkpoints
    stamp: int = 0  # microseconds; when it was last written, and greater with each write
    error: str | None = None  # what its last run raised, serialized
    namespaces: tuple[str, ...] = ()  # the subgraphs that keep their state between calls
    mirrored: str = ""  # how far its transcript is in step
    kept_for: float | None = None  # how long its labels outlast its checkpoints; 0 is for ever
    is_pinned: bool = False  # its transcript is still to be made from it, so it must not expire
    copied: str = ""  # what `copy_threads` brought, so that it can tell a later change
    is_copying: bool = False  # `copy_threads` has begun to fill it, and has not finished
    # Formats 1 and 2 stored no status, and made labels only of what `update_thread` had set.
    is_legacy: bool = False
    legacy_metadata: str | None = None
    born: int = 0  # the stamp of its first checkpoint, which tells it from an earlier use of its id

    def remains(self) -> Header:
        """What is left once the checkpoints have gone."""
        if self.kept_for is None:
            return Header()
        return Header(
            stamp=self.stamp,
            mirrored=self.mirrored.partition(" ")[0],
            born=self.born,
            kept_for=self.kept_for,
            copied=self.copied,
            is_legacy=self.is_legacy,
            legacy_metadata=self.legacy_metadata,
        )


class Label(NamedTuple):
    """One key of a thread's metadata. Anyone may set it, at any time."""

    note: str  # the key and its value, serialized
    scope: str | None  # under which the index lists the thread, if the key is indexed


class Record(NamedTuple):
    """A checkpoint. It names its own values, so versions need not be unique across forks."""

    id: str
    parent_id: str | None
    stamp: int
    body: Value  # the checkpoint without its channels
    metadata: Value
    channels: Channels
    delta_depths: dict[str, int] | None  # for each delta channel, the steps back to its snapshot
    caller: Place | None  # the checkpoint that called this subgraph
    run_id: str | None
    scheduled: bool  # whether a node is due to run
    # The rest is only in formats 1 and 2.
    thread_metadata: Value | None = None
    grant: int | None = None  # numbers the hold of the thread's lock under which it was stored
    fence_stamp: int = 0  # rows of earlier grants with a later stamp came too late for it

    def value(self, channel: str) -> Value | None:
        return self.channels.get(channel, (None, None))[1]

    def values(self) -> list[Value]:
        values = [value for _, value in self.channels.values() if value]
        return [self.body, self.metadata, *values, *filter(None, [self.thread_metadata])]

    def outranks(self, row: Record | Writes) -> bool:
        """Whether `row` is from a worker that had lost the lock to this record's writer."""
        is_earlier = row.grant is not None and row.grant < (self.grant or 0)
        return is_earlier and row.stamp > self.fence_stamp

    def pack(self) -> bytes:
        channels = {name: (version, _pack(v)) for name, (version, v) in self.channels.items()}
        return seal(
            (
                self.parent_id,
                self.stamp,
                _pack(self.body),
                _pack(self.metadata),
                channels,
                self.delta_depths,
                self.caller,
                self.run_id,
                self.scheduled,
                _pack(self.thread_metadata),
                self.grant,
                self.fence_stamp,
            ),
            self.id,
        )

    @staticmethod
    def unpack(id: str, data: bytes) -> Record:
        parent, stamp, body, metadata, channels, depths, caller, *rest = unseal(data, id)
        run_id, scheduled, thread_metadata, *fencing = rest  # format 1 has no fencing
        return Record(
            id,
            parent,
            stamp,
            _unpack(body),
            _unpack(metadata),
            {name: (version, v and _unpack(v)) for name, (version, v) in channels.items()},
            depths,
            caller and tuple(caller),
            run_id,
            scheduled,
            thread_metadata and _unpack(thread_metadata),
            *fencing,
        )


class Writes(NamedTuple):
    """One call of `put_writes`. Every attempt is kept, and the reader picks among them."""

    stamp: int
    task_id: str
    task_path: str
    stopped: Status | None  # "interrupted" or "error", if that is how the task ended
    payload: Value
    grant: int | None = None  # as in `Record`
    resumed: Value | None = None  # if a later run took its step up: when, and who answered

    def pack(self) -> bytes:
        task = (self.task_id, self.task_path)
        return seal(
            (self.stamp, *task, self.stopped, _pack(self.payload), self.grant, _pack(self.resumed))
        )

    @staticmethod
    def unpack(data: bytes) -> Writes:
        stamp, task_id, task_path, stopped, payload, *rest = unseal(data)
        grant, resumed = [*rest, None, None][:2]  # older formats have neither, or only the first
        return Writes(
            stamp,
            task_id,
            task_path,
            stopped,
            _unpack(payload),
            grant,
            resumed and _unpack(resumed),
        )


class Entry(NamedTuple):
    """All that belongs to one checkpoint id, or a part of that. Writes may come first."""

    id: str
    record: Record | None = None
    writes: tuple[Writes, ...] = ()  # oldest first
    children: tuple[str, ...] = ()  # namespaces of the subgraph calls made from here
    hidden: bool = False  # it was removed, though something may still need it

    @property
    def visible(self) -> Record | None:
        return None if self.hidden else self.record

    @property
    def last_stamp(self) -> int:
        return max((one.stamp for one in (self.record, *self.writes) if one), default=0)

    @property
    def is_finished(self) -> bool:
        if self.record is None or self.record.scheduled or self.children:
            return False
        last_attempts = {writes.task_id: writes.stopped for writes in self.writes}
        return not any(last_attempts.values())

    def values(self) -> Iterator[Value]:
        yield from self.record.values() if self.record else ()
        yield from (writes.payload for writes in self.writes)

    def merged(self, later: Entry) -> Entry:
        children = (child for child in later.children if child not in self.children)
        return Entry(
            self.id,
            later.record or self.record,
            self.writes + later.writes,
            (*self.children, *children),
            self.hidden or later.hidden,
        )


Survey = dict[str, list[Entry]]  # entries by namespace, newest first


def entries_of(survey: Survey) -> list[Entry]:
    return [entry for entries in survey.values() for entry in entries]


def values_of(survey: Survey) -> list[Value]:
    return [value for entry in entries_of(survey) for value in entry.values()]


def runs_of(survey: Survey) -> set[str]:
    records = (entry.record for entry in entries_of(survey))
    return {record.run_id for record in records if record and record.run_id}


def tips_of(values: Iterable[Value]) -> list[Tip]:
    return [tip for value in values for tip in value.tips]


def _pack(value: Value | None) -> Any:
    if value is None or not value.tips:
        return value and (value.type, value.literal)
    tips = [(tip.chain, tip.end, tip.nonce) for tip in value.tips]
    return value.type, value.literal, tips, list(value.layout)


def _unpack(packed: list[Any]) -> Value:
    type_, literal, *rest = packed
    literal = literal if type(literal) is bytes else tuple(literal)
    if not rest:
        return Value(type_, literal)
    tips, layout = rest if len(rest) == 2 else ([rest], ())  # format 1 has one tip, and no layout
    return Value(type_, literal, tuple(Tip(*tip) for tip in tips), array("I", layout))
