"""A thread's statuses, and what one checkpoint or one task says about them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, get_args

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS

from langgraph_nappai.core import private
from langgraph_nappai.format.records import Status

STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread at one moment. Two are equal only if it did not move on in between.

    Attributes:
        thread_id: The thread's id.
        status: "finished", "interrupted", "error", "paused" or "pending".
        interrupts: LangGraph's `Interrupt` objects that wait for an answer.
        errors: What the last run raised, as text.
        updated_at: The time of the last write, in UTC.
        metadata: What the thread's runs passed, and what `update_thread` set.
        cursor: Pass it as `before` to `list_threads`, for the next page.
        locked: Whether a run or a `lock` has the thread.
        expired: Whether only its transcript is left.
    """

    thread_id: str
    status: Status
    # Left out of `==`: `updated_at` moves when they do, and their values need not compare.
    interrupts: list[Any] = field(compare=False)
    errors: list[Any] = field(compare=False)
    updated_at: datetime
    metadata: dict[str, Any] = field(compare=False)
    cursor: str = field(default="", compare=False, repr=False)
    locked: bool = field(default=False, compare=False)
    expired: bool = field(default=False, compare=False)

    @property
    def config(self) -> RunnableConfig:
        """The config with which to resume the thread.

        It holds only the thread's id. With a `checkpoint_id`, each approval would run the tool.
        """
        return {"configurable": {"thread_id": self.thread_id}}


def parse_status(status: str) -> Status:
    for known in STATUSES:
        if str(status).strip().lower() == known:
            return known
    raise ValueError(f"status must be one of {', '.join(STATUSES)}, not {status!r}")


def is_trigger(channel: str) -> bool:
    """Whether LangGraph uses this channel to start a node."""
    is_edge = channel.startswith((private.BRANCH_PREFIX, private.JOIN_PREFIX))
    return is_edge or channel in (private.INPUT_CHANNEL, TASKS)


def has_work(values: Mapping[str, Any]) -> bool:
    """Whether these channel values make a node due."""
    return any(_starts_node(name, value) for name, value in values.items() if is_trigger(name))


def due_nodes(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if name == TASKS:
            yield from (send.node for send in value if hasattr(send, "node"))
        elif is_trigger(name) and _starts_node(name, value):
            yield name.rpartition(":")[2]


def _starts_node(trigger: str, arrived: Any) -> bool:
    if not trigger.startswith(private.JOIN_PREFIX):
        return trigger != TASKS or bool(arrived)
    # `join:a+b:c` starts c once both a and b have arrived.
    if isinstance(arrived, tuple | list) and arrived and not isinstance(arrived[0], str):
        arrived = arrived[0]  # a deferred node's barrier also holds a flag
    awaited = trigger.removeprefix(private.JOIN_PREFIX).rpartition(":")[0]
    return set("+".join(arrived).split("+")) == set(awaited.split("+"))


def how_it_stopped(writes: Sequence[tuple[str, Any]], task_id: str) -> Status | None:
    """Whether a task failed or paused. Only `progress.py` knows what that means for the thread."""
    channels = () if task_id == private.NULL_TASK_ID else [channel for channel, _ in writes]
    return "error" if ERROR in channels else "interrupted" if INTERRUPT in channels else None
