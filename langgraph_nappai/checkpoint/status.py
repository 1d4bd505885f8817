"""Whether a thread has finished, waits for a person, has failed, or has work to do."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, get_args

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME, TASKS

from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import date_of, ticks_at
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Status, Writes

STATUSES: tuple[Status, ...] = get_args(Status)
# LangGraph records these as errors, but they stop a task from outside.
_CANCELLED = re.compile(r"(CancelledError|GeneratorExit|KeyboardInterrupt|SystemExit)\(")
_TIMED_OUT = re.compile(r"NodeTimeoutError\(")
_INVALID = re.compile(r"\d+ validation errors? for ")


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread at one moment. Two are equal only if it did not move on in between.

    Attributes:
        thread_id: The thread's id.
        status: "finished", "interrupted", "error" or "pending".
        interrupts: LangGraph's `Interrupt` objects that wait for an answer.
        errors: What the failed nodes raised, as text.
        updated_at: The time of the last write, in UTC.
        metadata: What the thread's runs passed, and what `update_thread` set.
        cursor: Pass it as `before` to `list_threads`, for the next page.
        locked: Whether anyone holds the thread's lock.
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


def _starts_node(trigger: str, arrived: Any) -> bool:
    if not trigger.startswith(private.JOIN_PREFIX):
        return trigger != TASKS or bool(arrived)
    # `join:a+b:c` starts c once both a and b have arrived.
    if isinstance(arrived, tuple | list) and arrived and not isinstance(arrived[0], str):
        arrived = arrived[0]  # a deferred node's barrier also holds a flag
    awaited = trigger.removeprefix(private.JOIN_PREFIX).rpartition(":")[0]
    return set("+".join(arrived).split("+")) == set(awaited.split("+"))


def how_it_stopped(writes: Sequence[tuple[str, Any]], task_id: str) -> Status | None:
    """Whether a task failed or paused. Only `thread_info` knows what that means for the thread."""
    channels = () if task_id == private.NULL_TASK_ID else [channel for channel, _ in writes]
    return "error" if ERROR in channels else "interrupted" if INTERRUPT in channels else None


def guess_status(entry: Entry) -> Status:
    """This reads nothing, and is exact only about whether the thread has finished."""
    last_attempts = {writes.task_id: writes.stopped for writes in entry.writes}.values()
    if any(last_attempts):
        return "error" if "error" in last_attempts else "interrupted"
    return "finished" if entry.is_finished else "pending"


def is_paused(codec: Codec, log: ThreadLog, entry: Entry) -> Steps[bool]:
    """Whether a task has stopped to ask, or a question is open at any depth."""
    guess = guess_status(entry)
    if guess in ("interrupted", "finished"):
        return guess == "interrupted"
    progress = yield from _progress(codec, log, ROOT, copy(entry))
    return bool(progress.waiting)


def thread_info(
    codec: Codec, log: ThreadLog, entry: Entry, metadata: dict[str, Any], cursor: str
) -> Steps[ThreadInfo]:
    """Describe a thread from its latest root entry, without opening its state."""
    entry = copy(entry)  # as it is now, whatever arrives while this waits
    status: Status = "finished"
    progress = _Progress(entry.last_stamp)
    if not entry.is_finished:
        progress = yield from _progress(codec, log, ROOT, entry)
        status = "error" if progress.errors else "interrupted" if progress.waiting else "pending"
    return ThreadInfo(
        log.thread_id,
        status,
        list(progress.waiting.values()),
        progress.errors,
        date_of(ticks_at(progress.stamp)),
        metadata,
        cursor,
    )


@dataclass(slots=True)
class _Progress:
    """Where a graph stands, with the subgraphs that it is running."""

    stamp: int  # of the last write at any depth
    waiting: dict[object, Any] = field(default_factory=dict)  # interrupts, by id
    raised: set[object] = field(default_factory=set)  # their ids, and those of answered ones
    errors: list[Any] = field(default_factory=list)


@dataclass(slots=True)
class _Task:
    """What all the attempts at one task add up to."""

    id: str
    path: str
    is_done: bool = False  # it will not run again
    waiting: dict[object, Any] = field(default_factory=dict)
    raised: set[object] = field(default_factory=set)
    answers: int = 0  # how many resume values it had when it last raised an interrupt
    interrupted_at: int = 0
    error: Any = None
    failed_at: int = 0  # zero unless the last attempt failed

    @property
    def depth(self) -> int:
        """Above zero for a call of the functional API, whose path holds its caller's."""
        return max(self.path.count("~") - 1, 0)

    def add_attempt(self, codec: Codec, writes: Writes) -> None:
        written = dict(codec.unpack_writes(writes.payload)) if writes.stopped else {}
        answers = len(codec.load(written[RESUME])) if RESUME in written else 0
        self.is_done, self.failed_at = not written or private.HANDLED_ERROR_CHANNEL in written, 0
        if self.is_done or answers > self.answers:
            self.waiting = {}
        if INTERRUPT in written:
            raised = codec.load(written[INTERRUPT])
            asked = raised if isinstance(raised, list | tuple) else [raised]
            self.waiting = {getattr(one, "id", id(one)): one for one in asked}
            self.raised.update(self.waiting)
            self.answers, self.interrupted_at = answers, writes.stamp
        if ERROR in written and not self.is_done:
            self.error = codec.load(written[ERROR])
            if not self.error_is(_CANCELLED):
                self.failed_at = writes.stamp

    def runs(self, subgraph: _Progress, caller: _Task | None) -> bool:
        """Whether it called the subgraph, or passed on its question or error among `@task`s."""
        if caller is self or (self.depth and self.raised & subgraph.raised):
            return True
        if caller is None or caller.depth <= self.depth:
            return False
        return bool(self.failed_at) and repr(caller.error) == repr(self.error)

    def error_is(self, kind: re.Pattern[str]) -> bool:
        """The default serializer stores an exception as its repr."""
        return bool(kind.match(self.error if isinstance(self.error, str) else repr(self.error)))

    def refused_answer(self) -> bool:
        """An answer that does not fit the `response_schema` leaves its question open."""
        schemas = (getattr(one, "response_schema", None) for one in self.waiting.values())
        return any(schemas) and self.error_is(_INVALID)


def _tasks(codec: Codec, log: ThreadLog, batches: Sequence[Writes]) -> Steps[list[_Task]]:
    yield from log.load_chunks(
        [writes.payload for writes in batches if writes.stopped], codec.cipher
    )
    tasks: dict[str, _Task] = {}
    for writes in batches:
        task = tasks.setdefault(writes.task_id, _Task(writes.task_id, writes.task_path))
        task.add_attempt(codec, writes)
    return sorted(tasks.values(), key=lambda task: (task.path, task.id))


def _progress(codec: Codec, log: ThreadLog, ns: str, entry: Entry) -> Steps[_Progress]:
    """Combine the tasks of a checkpoint with the subgraphs that they are running.

    A resumed task writes nothing until it stops again. So its stored interrupt or error is out
    of date if its subgraph has written since.
    """
    tasks = yield from _tasks(codec, log, entry.writes)
    callers = {
        child: caller
        for child, caller in _callers(log, ns, entry, tasks).items()
        if not (caller and caller.is_done)
    }
    found = yield from together(_subgraph(codec, log, child, entry) for child in callers)
    calls = list(zip(callers.values(), found, strict=True))
    progress = _Progress(max([entry.last_stamp, *(call.stamp for call in found)]))
    without_task = [call for caller, call in calls if caller is None]
    for task in tasks:
        own = [call for caller, call in calls if task.runs(call, caller)]
        subgraph_wrote_at = max((call.stamp for call in own), default=0)
        if subgraph_wrote_at > task.interrupted_at:
            task.waiting = {
                key: one
                for call in own
                for key, one in call.waiting.items()
                if call.stamp > task.interrupted_at or key in task.waiting  # else of an old attempt
            }
        # A subgraph that ran out of time may still write as it winds down.
        if subgraph_wrote_at > task.failed_at and not task.error_is(_TIMED_OUT):
            task.failed_at = 0
        # A nested error counts only once it reaches this task, as a caller may catch or retry it.
        if task.failed_at and not task.depth and not task.refused_answer():
            progress.errors.append(task.error)
        # Each caller raises an interrupt again. Only the innermost knows whether it is answered.
        inner = [other for other in tasks if other.depth > task.depth] if task.waiting else []
        repeated = set().union(*(o.raised for o in inner), *(call.raised for call in without_task))
        progress.waiting |= {key: one for key, one in task.waiting.items() if key not in repeated}
        progress.raised |= task.raised
    answered = set().union(*(task.raised for task in tasks if task.is_done))
    for call in without_task:
        progress.waiting |= {key: one for key, one in call.waiting.items() if key not in answered}
        progress.raised |= call.raised
    return progress


def _callers(log: ThreadLog, ns: str, entry: Entry, tasks: list[_Task]) -> dict[str, _Task | None]:
    """The subgraphs that a checkpoint may be running, each with its task if that is known."""
    by_id = {task.id: task for task in tasks}
    callers = {
        child: by_id.get(child.rpartition(":")[2].partition("|")[0])
        for child in sorted(entry.children)
    }
    # The namespace of a subgraph that keeps its state between calls names nodes, not tasks.
    here = _node_names(ns)
    below = [name for name in log.header.namespaces if name.startswith(here) and ":" not in name]
    children = tuple(map(_node_names, [*callers, *below])) if below else ()
    for name in below:
        if not name.startswith(children):
            callers[name] = _task_of(name.removeprefix(here).partition("|")[0], tasks)
    return callers


def _task_of(node: str, tasks: list[_Task]) -> _Task | None:
    """An error handler takes the place of its node's task, and its path extends that task's."""
    path = f"{private.NODE_PATH_PREFIX}{node}, "
    return next((task for task in reversed(tasks) if f"{task.path}, ".startswith(path)), None)


def _node_names(ns: str) -> str:
    return "".join(f"{part.partition(':')[0]}|" for part in ns.split("|") if part)


def _subgraph(codec: Codec, log: ThreadLog, ns: str, caller: Entry) -> Steps[_Progress]:
    if ":" in ns:
        entries = yield from log.scan(ns, limit=1)
        if entries and not entries[0].visible:  # writes can arrive before their checkpoint
            entries = yield from log.scan(ns)
    else:
        # Ids grow with time, so this leaves out the subgraph's earlier calls.
        entries = yield from log.scan(ns, bottom=caller.id)
    entries = [copy(entry) for entry in entries]
    head = next((entry for entry in entries if entry.visible), None)
    if head is None:
        return _Progress(0)
    progress = yield from _progress(codec, log, ns, head)
    earlier = [writes for e in entries if e.id < head.id for writes in e.writes if writes.stopped]
    tasks = yield from _tasks(codec, log, earlier)
    progress.raised.update(*(task.raised for task in tasks))
    return progress
