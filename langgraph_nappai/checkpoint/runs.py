"""Telling which run of a graph a call belongs to.

Checkpoint ids cannot always tell: a subgraph's first put has no parent, and writes may come
before their checkpoint. But every call that a run makes, in any subgraph, carries the same
`RunControl` object in its config.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from langgraph_nappai.checkpoint.locks import Hold
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.core import private


def starting(configurable: Mapping[str, Any]) -> Any:
    """The runtime of the run that a read with this config starts, if it starts one."""
    runtime = None if private.is_in_task(configurable) else private.runtime_of(configurable)
    return runtime if runtime is not None and runtime.control is not None else None


class Run:
    __slots__ = (
        "deleted_up_to",
        "has_begun",
        "hold",
        "is_deleted",
        "listed_at",
        "log",
        "offered",
        "updates",
    )

    def __init__(self, log: ThreadLog, hold: Hold | None) -> None:
        self.hold = hold  # the lock under which it began
        self.deleted_up_to = log.header.deleted_up_to
        # Until it has read or stored something, a run is not affected by a delete.
        self.has_begun = log.head is not None
        self.is_deleted = False
        self.updates = log.header.updates  # its metadata replaces these, but none made since
        self.listed_at = 0  # the stamp with which it last moved up the list of threads
        self.offered: dict[str, Any] | None = None  # the metadata in its config, worked out once
        self.log = None if self.has_begun else log  # no cache keeps the log of an empty thread


class Runs:
    """The runs in flight in this process."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, object], Run] = {}

    def begin(self, runtime: Any, log: ThreadLog, hold: Hold | None) -> None:
        key = (log.thread_id, runtime.control)
        run = self._runs[key] = Run(log, hold)
        # The stream writer is made for this run, and unlike the control it can be watched.
        weakref.finalize(runtime.stream_writer, self._end, key, run).atexit = False

    def find(self, configurable: Mapping[str, Any], thread_id: str) -> Run | None:
        runtime = private.runtime_of(configurable)
        return None if runtime is None else self._runs.get((thread_id, runtime.control))

    def stop(self, thread_id: str) -> None:
        """Stop a deleted thread's runs, even if its marker is gone before they next write."""
        for (id, _), run in self._runs.copy().items():
            if id == thread_id:
                run.is_deleted |= run.has_begun

    def _end(self, key: tuple[str, object], run: Run) -> None:
        if self._runs.get(key) is run:
            self._runs.pop(key, None)
