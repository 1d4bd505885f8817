"""What is stored for a checkpoint and for a task's writes. Neither changes once it is made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import ormsgpack

from langgraph_nappai.format.chunks import Tip
from langgraph_nappai.format.values import Value

FORMAT = 2
ROOT = ""
Place = tuple[str, str]  # a namespace, and a checkpoint id in it
Status = Literal["finished", "interrupted", "error", "pending"]
Channels = dict[str, tuple[Any, Value | None]]  # the version, and the value if there is one


class Record(NamedTuple):
    """A checkpoint. It names its own values, so versions need not be unique across forks."""

    id: str
    parent_id: str | None
    stamp: int  # microseconds, above every stamp that its writer had seen in the thread
    body: Value  # the checkpoint without its channels
    metadata: Value
    channels: Channels
    delta_depths: dict[str, int] | None  # for each delta channel, the steps back to its snapshot
    caller: Place | None  # the checkpoint that called this subgraph
    run_id: str | None
    scheduled: bool  # whether a node is due to run
    thread_metadata: Value | None
    grant: int | None = None  # numbers the hold of the thread's lock under which it was stored
    fence_stamp: int = 0  # rows of earlier grants with a later stamp came too late for it

    def value(self, channel: str) -> Value | None:
        return self.channels.get(channel, (None, None))[1]

    def values(self) -> list[Value]:
        values = [value for _, value in self.channels.values() if value]
        return [self.body, self.metadata, *values, *filter(None, [self.thread_metadata])]

    def pack(self) -> bytes:
        channels = {name: (version, _pack(v)) for name, (version, v) in self.channels.items()}
        values = (_pack(self.body), _pack(self.metadata), channels)
        return ormsgpack.packb((*self[1:3], *values, *self[6:10], _pack(self[10]), *self[11:]))

    @staticmethod
    def unpack(id: str, data: bytes) -> Record:
        parent, stamp, body, metadata, channels, depths, caller, *rest = ormsgpack.unpackb(data)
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
    grant: int | None = None

    def pack(self) -> bytes:
        return ormsgpack.packb((*self[:4], _pack(self.payload), self.grant))

    @staticmethod
    def unpack(data: bytes) -> Writes:
        stamp, task_id, task_path, stopped, payload, *grant = ormsgpack.unpackb(data)
        return Writes(stamp, task_id, task_path, stopped, _unpack(payload), *grant)


def tips_of(values: Iterable[Value]) -> list[Tip]:
    return [tip for value in values for tip in value.tips]


def _pack(value: Value | None) -> Any:
    if value is None or not value.tips:
        return value and value[:2]
    tips = [(tip.chain, tip.end, tip.nonce) for tip in value.tips]
    return value.type, value.literal, tips, value.layout


def _unpack(packed: list[Any]) -> Value:
    type_, literal, *rest = packed
    literal = literal if type(literal) is bytes else tuple(literal)
    if not rest:
        return Value(type_, literal)
    tips, layout = rest if len(rest) == 2 else ([rest], ())  # format 1 has one tip, and no layout
    return Value(type_, literal, tuple(Tip(*tip) for tip in tips), tuple(layout))
