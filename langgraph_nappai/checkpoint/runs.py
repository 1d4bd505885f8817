"""Telling a run that began before a delete from one that began after it.

Checkpoint ids cannot always tell: a subgraph's first put has no parent, and writes may come
before their checkpoint. But every call that a run makes, in any subgraph, carries the same
`RunControl` object in its config.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from langgraph_nappai.checkpoint.storage import Hold, ThreadLog
from langgraph_nappai.errors import ThreadDeletedError

_RUNTIME = "__pregel_runtime"
_TASK = "__pregel_task_id"


def deleted(thread_id: str) -> ThreadDeletedError:
    return ThreadDeletedError(f"thread {thread_id!r} was deleted while this run was in flight")


class Run:
    __slots__ = ("deleted_up_to", "doomed", "hold", "involved", "offered")

    def __init__(self, deleted_up_to: str | None, involved: bool, hold: Hold | None) -> None:
        self.hold = hold  # the lock under which it began
        self.deleted_up_to = deleted_up_to
        self.involved = involved  # it has read or stored something; until then it counts as new
        self.doomed = False
        self.offered: dict[str, Any] | None = None  # the metadata in its config, worked out once

    def check(self, log: ThreadLog) -> None:
        if log.deleted_up_to not in (None, self.deleted_up_to):
            self.doomed |= self.involved
            self.deleted_up_to = log.deleted_up_to
        if self.doomed:
            raise deleted(log.thread_id)


class Runs:
    """The runs in flight in this process."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, object], Run] = {}
        self.holds: dict[str, Hold] = {}  # the locks that this process has, by thread

    def begin(self, configurable: Mapping[str, Any], log: ThreadLog) -> bool:
        """Say whether this read of a root checkpoint starts a run, and note the run if so."""
        runtime = configurable.get(_RUNTIME)
        if runtime is None or _TASK in configurable or runtime.control is None:
            return False
        key = (log.thread_id, runtime.control)
        run = self._runs[key] = Run(
            log.deleted_up_to, log.head is not None, self.holds.get(log.thread_id)
        )
        # The stream writer is made for this run, and unlike the control it can be watched.
        weakref.finalize(runtime.stream_writer, self._end, key, run).atexit = False
        return True

    def find(self, configurable: Mapping[str, Any], thread_id: str) -> Run | None:
        runtime = configurable.get(_RUNTIME)
        return None if runtime is None else self._runs.get((thread_id, runtime.control))

    def hold(self, run: Run | None, thread_id: str) -> Hold | None:
        return run.hold if run else self.holds.get(thread_id)

    def doom(self, thread_id: str) -> None:
        """Stop the thread's runs even if storage forgets the delete before they next write."""
        for (id, _), run in self._runs.copy().items():
            if id == thread_id:
                run.doomed |= run.involved

    def _end(self, key: tuple[str, object], run: Run) -> None:
        if self._runs.get(key) is run:
            self._runs.pop(key, None)
