"""One run of a graph: how its calls are recognized, and how its end is heard of."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langgraph.checkpoint.base import ChannelVersions
from langgraph.checkpoint.serde.types import RESUME
from langgraph.errors import GraphBubbleUp, GraphRecursionError
from langgraph.types import Command

from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.progress import Progress
from langgraph_nappai.checkpoint.turns import RUNS_KEY, Turn, Turns, streaming
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import new_id, now
from langgraph_nappai.core.errors import NappaiError, StorageError, ThreadBusyError
from langgraph_nappai.core.steps import Steps, arun, in_thread, run
from langgraph_nappai.format.records import Status

End = Callable[[BaseException | None], Steps[None]]
EXPECTATION_KEY = private.HIDDEN_CONFIG_PREFIX + "nappai_expectation"


class Expectation(NamedTuple):
    """What the caller of a run needs of the thread. It is checked once the run has the thread."""

    thread_id: str
    check: Callable[[Thread, Progress], None]
    timeout: float | None
    answered_by: str | None = None


class Run(Turn):
    def __init__(self, turns: Turns, thread_id: str, loop: private.Loop) -> None:
        super().__init__(turns, thread_id, "run")
        self.loop = loop
        self.is_resume = loop.input is None or isinstance(loop.input, Command)
        self._callers = [one for one in private.running_config().get(RUNS_KEY, ()) if one.is_open]
        self._called_at: tuple[Run, str | None] | None = None  # if a node of a run began this
        # Taken out, so that it does not reach a graph that a node calls.
        self.expectation: Expectation | None = loop.config["configurable"].pop(
            EXPECTATION_KEY, None
        )
        self._resumed_at: tuple[str, int] | None = None  # a checkpoint id of then, and the time
        self.is_sync = loop.durability == "sync"
        self.has_begun = False  # it was not refused
        self.status_before: Status | None = None
        self.stamp_before = 0
        self.has_failed_to_store = False
        self.metadata: dict[str, Any] = {}  # what its config adds to that of each checkpoint
        self.keeps_old_answer = False
        self.answered_again: set[str] = set()  # the tasks whose last answer its input replaces

    @staticmethod
    def of(configurable: Mapping[str, Any], turns: Turns, thread_id: str) -> Run | None:
        """The run that a call with this config belongs to. It may have ended."""
        runs: tuple[Run, ...] = configurable.get(RUNS_KEY, ())
        for one in reversed(runs):
            if one.thread_id == thread_id and one.turns is turns and one.pid == os.getpid():
                return one
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Run:
        return self  # a node may copy its config

    def attach(self, end: End) -> None:
        """Mark the loop's later calls as this run's, and have `end` called on every way out."""
        loop = self.loop
        runs = (*self._callers, self)
        for config in (loop.config, loop.checkpoint_config):
            config["configurable"][RUNS_KEY] = runs
        handlers = loop.manager.handlers

        def ended(error: BaseException | None) -> Steps[None]:
            loop.manager.handlers = handlers
            try:
                yield from end(error)
            except KeyboardInterrupt as interrupt:  # which may have come before `end` could begin
                yield from self.turns.give_up_after(self, interrupt)
                raise
            finally:
                self.detach()

        def unwind(_: object, error: BaseException | None, __: object) -> None:
            if sys.is_finalizing():  # no other OS thread will run again
                return
            if _collecting == threading.get_ident():
                # A stream that was dropped is closed wherever the collector runs, under any lock.
                in_thread(lambda: run(ended(error)))
            else:
                run(ended(error))

        if isinstance(loop.stack, AsyncExitStack):
            loop.manager.handlers = [*handlers, _AsyncWatcher(ended)]
            loop.stack.push_async_exit(lambda _, error, __: arun(ended(error)))
        else:
            loop.manager.handlers = [*handlers, _Watcher(ended)]
            loop.stack.push(unwind)
            if threading.current_thread() is threading.main_thread():
                _on_main_thread[self] = ended
        streaming.set((*(one for one in streaming.get() if one.is_open), self))

    def detach(self) -> None:
        """The caller's context still names this run, which must not keep the state alive."""
        self.__dict__.pop("loop", None)
        self._callers.clear()
        _on_main_thread.pop(self, None)

    def note_thread(self) -> None:
        """To be called once the thread is taken."""
        _end_streams_at_exit()
        thread, run_id = self.hold.thread, self.loop.config.get("metadata", {}).get("run_id")
        record = thread.latest and thread.latest.record
        # LangGraph takes a repeat of the last `run_id` for a resume, whatever its input is.
        self.is_resume |= bool(record and run_id and record.run_id == run_id)
        if self.is_resume:
            self._resumed_at = new_id(self.thread_id), now()

    def resumed(self, id: str, writes: Sequence[tuple[str, Any]]) -> list[Any] | None:
        """For a task of a checkpoint from before this run: when it began, and who answered it."""
        if self._resumed_at is None or id > self._resumed_at[0]:
            return None
        is_answered = self.expectation and any(channel == RESUME for channel, _ in writes)
        by = self.expectation.answered_by if self.expectation and is_answered else None
        return [self._resumed_at[1], by]

    def overtake(self) -> None:
        """A run that is begun beside a stream has the last word, or its turn would be lost."""
        outer = self.parent if isinstance(self.parent, Run) and self.parent.is_long else None
        if outer and outer in self._callers:
            self._called_at = outer, outer.position
        elif outer:
            outer.was_overtaken = True

    @property
    def position(self) -> str | None:
        """The checkpoint whose nodes are running, if any are."""
        is_running = self.is_long and self.loop.status == "pending"
        return self.loop.checkpoint["id"] if is_running else None

    def check_not_overtaken(self, id: str) -> None:
        """Of two runs that share a hold, one must wait for the other, or else be refused."""
        latest = self.hold.thread.latest
        is_left_behind = bool(self.was_overtaken and latest and latest.id < id)
        if self._called_at:
            outer, position = self._called_at
            is_left_behind |= position is None or outer.position != position
        if is_left_behind:
            self.was_overtaken = True
            raise ThreadBusyError(
                f"another run has gone on with thread {self.thread_id!r} without waiting for this"
            )

    def commit(self) -> Steps[None]:
        try:
            yield from self.hold.commit()
        except StorageError:
            self.has_failed_to_store = True
            raise

    @property
    def was_refused(self) -> bool:
        """Whether LangGraph gave up on its input, before it had run or stored anything."""
        is_early = getattr(self.loop, "status", "input") == "input"
        return is_early and self.hold.thread.header.stamp == self.stamp_before

    def status_if_due(self, values: Mapping[str, Any], new_versions: ChannelVersions) -> Status:
        """A breakpoint is stored with its checkpoint, or a crash in between would pass it."""
        before, after = self.loop.interrupt_before, self.loop.interrupt_after
        if not (before or after):
            return "pending"
        due = set(private.due_nodes(values)) - {private.INPUT_CHANNEL}
        consumed = (name for name in new_versions if name not in values)
        ran = {n.removeprefix(private.BRANCH_PREFIX) for n in consumed} & self.loop.nodes.keys()
        ran.discard(private.INPUT_CHANNEL)
        return "paused" if _is_among(due, before) or _is_among(ran, after) else "pending"

    def failure(self, error: BaseException | None) -> BaseException | None:
        """What stopped the run short. LangGraph raises two of these only after the end."""
        if error is None and self.loop.status == "out_of_steps":
            return GraphRecursionError("the recursion limit was reached")
        if error is None and self.loop.status == "draining":
            return GraphBubbleUp()
        return error

    def final_status(self, progress: Progress, failure: BaseException | None) -> Status | None:
        header = self.hold.thread.header
        if failure is None or progress.status is None:
            return progress.status
        has_raised = isinstance(failure, Exception) and not isinstance(failure, GraphBubbleUp)
        if has_raised and not (self.has_failed_to_store and isinstance(failure, StorageError)):
            return progress.status if progress.refused_answer else "error"
        if progress.status == "finished":
            return "finished"
        return "interrupted" if progress.waiting else header.status


def _is_among(nodes: set[str], breakpoints: Any) -> bool:
    return bool(nodes if breakpoints == "*" else nodes.intersection(breakpoints))


class _Watcher(BaseCallbackHandler):
    """Ends a run whose input LangGraph refuses, as its stack is then never unwound."""

    def __init__(self, end: End) -> None:
        self._end = end

    def on_chain_error(self, error: BaseException, **_: Any) -> None:
        run(self._end(error))


class _AsyncWatcher(AsyncCallbackHandler):
    def __init__(self, end: End) -> None:
        self._end = end

    async def on_chain_error(self, error: BaseException, **_: Any) -> None:
        await arun(self._end(error))


_on_main_thread: dict[Run, End] = {}


@functools.cache
def _end_streams_at_exit() -> None:
    """A script may end with a stream half read. This comes after connecting, so it runs before the
    connections are closed."""

    @atexit.register
    def end_streams() -> None:
        for end in [*_on_main_thread.values()]:
            with suppress(NappaiError):
                run(end(GeneratorExit()))


_collecting: int | None = None  # the OS thread on which the garbage collector is running


def _note_collection(phase: str, _: object) -> None:
    global _collecting
    _collecting = threading.get_ident() if phase == "start" else None


gc.callbacks.append(_note_collection)
