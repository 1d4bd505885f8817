"""What a caller is told of a thread."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, get_args

from langchain_core.runnables import RunnableConfig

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
