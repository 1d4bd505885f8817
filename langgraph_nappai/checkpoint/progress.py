"""Where a thread stands, going by its tasks' writes: the questions that wait, and the errors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.core import private
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry, Header, Status, Writes

# LangGraph records these as errors, but they stop a task from outside.
_CANCELLED = re.compile(r"(CancelledError|GeneratorExit|KeyboardInterrupt|SystemExit)\(")
_TIMED_OUT = re.compile(r"NodeTimeoutError\(")
_INVALID = re.compile(r"\d+ validation errors? for ")


class Question(NamedTuple):
    interrupt: Any
    asked_at: int  # asking it again does not change this stamp
    has_own_id: bool  # older LangGraph gives all of a task's questions one id


def progress_of(codec: Codec, thread: Thread) -> Steps[Progress]:
    """This opens no state."""
    entry = thread.latest
    if entry is None or entry.is_finished:
        return Progress(entry.last_stamp if entry else 0, "finished" if entry else None)
    progress = yield from _progress(codec, thread, ROOT, entry)
    progress.status = (
        "error" if progress.errors else "interrupted" if progress.waiting else "paused"
    )
    return progress


def current_header(codec: Codec, thread: Thread) -> Steps[Header]:
    """The thread's header, with a status even if its format had none."""
    header = thread.header
    if not header.is_legacy:
        return header
    progress = yield from progress_of(codec, thread)
    return header._replace(
        status=progress.status,
        stamp=progress.stamp or header.stamp,
        is_legacy=False,
        legacy_metadata=None,
    )


@dataclass(slots=True)
class Progress:
    """Where a graph stands, with the subgraphs that it is running."""

    stamp: int  # of the last write at any depth
    status: Status | None = None  # as far as writes can tell, which is never "pending"
    waiting: dict[object, Question] = field(default_factory=dict)  # by the id of the interrupt
    raised: set[object] = field(default_factory=set)  # their ids, and those of answered ones
    errors: list[Any] = field(default_factory=list)
    # The tasks that stopped short after they had used an answer, each with its question's ids.
    unfinished: dict[str, set[object]] = field(default_factory=dict)
    refused_answer: bool = False  # the last answer did not fit its `response_schema`


@dataclass(slots=True)
class _Task:
    """What all the attempts at one task add up to."""

    id: str
    path: str
    is_done: bool = False  # it will not run again
    waiting: dict[object, Question] = field(default_factory=dict)
    answered: set[object] = field(default_factory=set)  # the ids of the question answered last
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
            self.answered, self.waiting = set(self.waiting) or self.answered, {}
        if INTERRUPT in written:
            raised = codec.load(written[INTERRUPT])
            asked = raised if isinstance(raised, list | tuple) else [raised]
            by_id = {getattr(one, "id", id(one)): one for one in asked}
            self.waiting = {key: self._question(key, one, writes) for key, one in by_id.items()}
            self.raised.update(self.waiting)
            self.answers, self.interrupted_at = answers, writes.stamp
        if ERROR in written and not self.is_done:
            self.error = codec.load(written[ERROR])
            if not self.error_is(_CANCELLED):
                self.failed_at = writes.stamp

    def _question(self, key: object, interrupt: Any, writes: Writes) -> Question:
        if earlier := self.waiting.get(key):
            return earlier._replace(interrupt=interrupt)
        return Question(interrupt, writes.stamp, key not in self.raised)

    def runs(self, subgraph: Progress, caller: _Task | None) -> bool:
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
        asked = (question.interrupt for question in self.waiting.values())
        has_schema = any(getattr(one, "response_schema", None) for one in asked)
        return has_schema and self.error_is(_INVALID)


def is_imported(writes: Writes) -> bool:
    """Whether another saver had it, without its path. A number then keeps its place."""
    return writes.task_path.isdecimal()


def _tasks(codec: Codec, thread: Thread, batches: Sequence[Writes]) -> Steps[list[_Task]]:
    yield from thread.load([writes.payload for writes in batches if writes.stopped], codec.cipher)
    tasks: dict[str, _Task] = {}
    # A task that an older LangGraph ran may have another id now, so its next attempt replaces it.
    by_runs = {one.task_id for one in batches if one.task_path.startswith("~")}
    if by_runs:
        batches = [one for one in batches if one.task_id in by_runs or not is_imported(one)]
    for writes in batches:
        task = tasks.setdefault(writes.task_id, _Task(writes.task_id, writes.task_path))
        task.add_attempt(codec, writes)
    return sorted(tasks.values(), key=lambda task: (task.path, task.id))


def _progress(codec: Codec, thread: Thread, ns: str, entry: Entry) -> Steps[Progress]:
    """Combine the tasks of a checkpoint with the subgraphs that they are running.

    A resumed task writes nothing until it stops again. So its stored interrupt or error is out
    of date if its subgraph has written since.
    """
    tasks = yield from _tasks(codec, thread, entry.writes)
    callers = {
        child: caller
        for child, caller in _callers(thread, ns, entry, tasks).items()
        if not (caller and caller.is_done)
    }
    found = yield from together(_subgraph(codec, thread, child, entry) for child in callers)
    calls = list(zip(callers.values(), found, strict=True))
    progress = Progress(max([entry.last_stamp, *(call.stamp for call in found)]))
    progress.unfinished = {id: ids for call in found for id, ids in call.unfinished.items()}
    without_task = [call for caller, call in calls if caller is None]
    for task in tasks:
        own = [call for caller, call in calls if task.runs(call, caller)]
        subgraph_wrote_at = max((call.stamp for call in own), default=0)
        inside = {
            key: one
            for call in own
            for key, one in call.waiting.items()
            if call.stamp > task.interrupted_at or key in task.waiting  # else of an old attempt
        }
        if subgraph_wrote_at > task.interrupted_at:
            task.waiting = inside
        else:
            task.waiting = {key: inside.get(key, one) for key, one in task.waiting.items()}
        # A subgraph that ran out of time may still write as it winds down.
        if subgraph_wrote_at > task.failed_at and not task.error_is(_TIMED_OUT):
            task.failed_at = 0
        # A nested error counts only once it reaches this task, as a caller may catch or retry it.
        if task.failed_at and task.refused_answer():
            progress.refused_answer = True
        elif task.failed_at and not task.depth:
            progress.errors.append(task.error)
        if task.answered and not (task.is_done or task.waiting):
            progress.unfinished[task.id] = task.answered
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


def _callers(thread: Thread, ns: str, entry: Entry, tasks: list[_Task]) -> dict[str, _Task | None]:
    """The subgraphs that a checkpoint may be running, each with its task if that is known."""
    by_id = {task.id: task for task in tasks}
    replaced = {writes.task_id for writes in entry.writes} - by_id.keys()
    callers = {
        child: by_id.get(task_id)
        for child in sorted(entry.children)
        if (task_id := child.rpartition(":")[2].partition("|")[0]) not in replaced
    }
    # The namespace of a subgraph that keeps its state between calls names nodes, not tasks.
    here = _node_names(ns)
    below = [name for name in thread.header.namespaces if name.startswith(here) and ":" not in name]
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


def _subgraph(codec: Codec, thread: Thread, ns: str, caller: Entry) -> Steps[Progress]:
    if ":" in ns:
        entries = yield from thread.scan(ns, limit=1)
        if entries and not entries[0].visible:  # writes can arrive before their checkpoint
            entries = yield from thread.scan(ns)
    else:
        # Ids grow with time, so this leaves out the subgraph's earlier calls.
        entries = yield from thread.scan(ns, bottom=caller.id)
    head = next((entry for entry in entries if entry.visible), None)
    if head is None:
        return Progress(0)
    progress = yield from _progress(codec, thread, ns, head)
    earlier = [writes for e in entries if e.id < head.id for writes in e.writes if writes.stopped]
    tasks = yield from _tasks(codec, thread, earlier)
    progress.raised.update(*(task.raised for task in tasks))
    return progress
