"""Whether a thread has finished, waits for a person, has failed, or has work to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, get_args

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS

from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.records import Entry, Record, Status, Writes
from langgraph_nappai.checkpoint.storage import ThreadLog
from langgraph_nappai.clock import date_of, ticks_at
from langgraph_nappai.steps import Steps

STATUSES: tuple[Status, ...] = get_args(Status)
INPUT = "__start__"
_NULL_TASK = "00000000-0000-0000-0000-000000000000"


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread at one moment. Two are equal only if it did not move on in between."""

    thread_id: str
    status: Status
    # Left out of `==`: `updated_at` moves when they do, and their values need not compare.
    interrupts: list[Any] = field(compare=False)
    errors: list[Any] = field(compare=False)
    updated_at: datetime
    metadata: dict[str, Any] = field(compare=False)

    @property
    def config(self) -> RunnableConfig:
        """Names no checkpoint, or a second approval would run the tool again."""
        return {"configurable": {"thread_id": self.thread_id}}


def parse_status(status: str) -> Status:
    for known in STATUSES:
        if str(status).strip().lower() == known:
            return known
    raise ValueError(f"status must be one of {', '.join(STATUSES)}, not {status!r}")


def is_trigger(channel: str) -> bool:
    return channel.startswith(("branch:to:", "join:")) or channel in (INPUT, TASKS)


def has_work(values: Mapping[str, Any]) -> bool:
    """Whether these channel values make a node due."""
    for channel, value in values.items():
        if not is_trigger(channel):
            continue
        if channel == TASKS:
            if value:
                return True
        elif not channel.startswith("join:") or _is_complete(channel, value):
            return True
    return False


def _is_complete(join: str, arrived: Any) -> bool:
    """`join:a+b:c` starts c once both a and b have arrived."""
    if isinstance(arrived, tuple | list) and arrived and not isinstance(arrived[0], str):
        arrived = arrived[0]  # a deferred node's barrier also holds a flag
    awaited = join.removeprefix("join:").rpartition(":")[0]
    return set("+".join(arrived).split("+")) == set(awaited.split("+"))


def trouble_in(writes: Sequence[tuple[str, Any]], task_id: str) -> Status | None:
    trouble: Status | None = None
    if task_id != _NULL_TASK:
        for channel, _ in writes:
            if channel == ERROR:
                return "error"
            if channel == INTERRUPT:
                trouble = "interrupted"
    return trouble


def _troubled(entry: Entry) -> list[Writes]:
    """The tasks whose last word was an interrupt or an error."""
    last = {writes.task_id: writes for writes in entry.writes}
    return [writes for writes in last.values() if writes.trouble]


def status_of(record: Record, entry: Entry) -> Status:
    if entry.writes and (troubles := {writes.trouble for writes in _troubled(entry)}):
        return "error" if "error" in troubles else "interrupted"
    return "pending" if record.scheduled else "finished"


def describe(codec: Codec, log: ThreadLog, entry: Entry) -> Steps[ThreadInfo]:
    """Describe a thread from its latest root entry, without opening its state."""
    entry = copy(entry)  # as it is now, whatever arrives while this waits
    record = entry.record
    assert record is not None
    troubled = sorted(_troubled(entry), key=lambda writes: (writes.task_path, writes.task_id))
    gathered = [record.thread_metadata] if record.thread_metadata else []
    yield from log.fill(gathered + [writes.payload for writes in troubled])
    interrupts, errors = {}, []
    for writes in troubled:
        for channel, data in codec.unpack_writes(writes.payload):
            if channel == ERROR:
                errors.append(codec.load(data))
            elif channel == INTERRUPT:
                raised = codec.load(data)
                # A task of the functional API and its entrypoint both report one interrupt.
                for one in raised if isinstance(raised, list | tuple) else [raised]:
                    interrupts[getattr(one, "id", id(one))] = one
    stamp = max([record.stamp, *(writes.stamp for writes in entry.writes)])
    return ThreadInfo(
        log.thread_id,
        status_of(record, entry),
        list(interrupts.values()),
        errors,
        date_of(ticks_at(stamp)),
        codec.unpack(gathered[0]) if gathered else {},
    )
