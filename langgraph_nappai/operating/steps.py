"""A thread's history as steps: which nodes ran, for how long, and what they changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS

from langgraph_nappai.checkpoint import reading, transcript_channel
from langgraph_nappai.checkpoint.backend import LAST_ID, Thread
from langgraph_nappai.checkpoint.progress import is_imported
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import date_of, ticks_at
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry, Record, Writes
from langgraph_nappai.mirror import channel
from langgraph_nappai.operating.tokens import Tokens

ABANDONED = "nappai_abandoned"  # in the metadata of `abandon`'s checkpoint: who did it, or True
_RESULT = "__return__"  # what a `@task` returned
_WHOLE_STATE = "__root__"  # the one channel of a state that has no keys
UNFINISHED = "+"  # follows a checkpoint's id, for the step that began there and has not ended


@dataclass(frozen=True, slots=True)
class Task:
    """One node's part in a step.

    Attributes:
        node: Its name.
        tool: The tool that it was sent to call, or None.
        status: "finished", "interrupted", "error", "pending" if it has not ended, or "dropped"
            if the thread went on without the answer.
        seconds: How long its last attempt took, or None if that is not known.
        tokens: Those of the model's messages that it added, or None.
        error: What it raised, as text, or None.
        answered_by: Who answered its questions, by `answer`.
        writes: What it wrote to each key of the state. A `@task`'s result is under "return".
        subgraphs: The `checkpoint_ns` of each subgraph that it called.
    """

    node: str
    tool: str | None = None
    status: str = "pending"
    seconds: float | None = None
    tokens: int | None = None
    error: str | None = None
    answered_by: list[str] = field(default_factory=list)
    writes: dict[str, Any] = field(default_factory=dict, repr=False)
    subgraphs: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Step:
    """The way from one checkpoint to the next.

    Attributes:
        id: That of the checkpoint which it made. It ends in "+" if the step has not ended.
        parent_id: The checkpoint from which it began, or None.
        number: LangGraph's `step`.
        source: LangGraph's: "input", "loop", "update" or "fork"; or else "abandon".
        at: When it ended, or was last written.
        is_fork: Whether it began from an older checkpoint than the one before it.
        tasks: A `Task` for each node.
        abandoned_by: Who called `abandon`, or None.
    """

    id: str
    parent_id: str | None
    number: int | None
    source: str | None
    at: datetime
    is_fork: bool
    tasks: list[Task]
    abandoned_by: str | None = None

    @property
    def span(self) -> dict[str, Any]:
        """For `list_steps`: of a subgraph that keeps its state, only what it did in this step."""
        return {
            "before": None if self.id.endswith(UNFINISHED) else self.id,
            "after": self.parent_id,
        }


def page(
    codec: Codec,
    thread: Thread,
    ns: str,
    key: str,
    limit: int,
    before: str | None,
    after: str | None,
) -> Steps[list[Step]]:
    """Newest first. It opens the state at most once, and only if a node wrote old messages."""
    top, is_continued = (before or LAST_ID).removesuffix(UNFINISHED), bool(before)
    found = yield from thread.scan(ns, top=top, bottom=after or "", limit=limit + 3)
    entries = [e for e in found if e.visible and (not before or e.id < before)]
    known = {entry.id: entry for entry in found}
    parents = yield from together(_parent(thread, ns, entry, known) for entry in entries)
    reader, steps = _Reader(codec, thread, ns, key), []
    for index in reversed(range(len(entries))):
        older = entries[index + 1].id if index + 1 < len(entries) else None
        steps.append((yield from reader.step(entries[index], parents[index], older)))
    if entries and not entries[0].is_finished and (not is_continued or after):
        steps.append((yield from reader.unfinished(entries[0], steps[-1])))
    return [step for step in reversed(steps) if step.id > (after or "")][:limit]


def state_at(
    codec: Codec, thread: Thread, ns: str, id: str, key: str
) -> Steps[dict[str, Any] | None]:
    """A checkpoint's values. Without the graph's reducers, only messages can be replayed."""
    entry = yield from thread.find(ns, id)
    if entry is None or entry.record is None:
        return None
    record, state = entry.record, dict[str, Any]()
    yield from thread.load(record.values(), codec.cipher)
    for name, (_, value) in record.channels.items():
        if value and transcript_channel.pointer(value):
            state[name] = [one.value for one in transcript_channel.entries_of(codec, value)]
        elif value and (name == private.INPUT_CHANNEL or not private.is_trigger(name)):
            opened = codec.unpack(value)
            state[name] = opened.value if isinstance(opened, private.DeltaSnapshot) else opened
    deltas = yield from reading.delta_history(
        codec, thread, ns, record, [*(record.delta_depths or ())]
    )
    for name, history in deltas.items():
        seed = getattr(history.get("seed"), "value", history.get("seed"))
        writes = [value for *_, value in history["writes"]]
        is_chat = name == key
        state[name] = (
            channel.replay(seed or [], writes) if is_chat else {"snapshot": seed, "writes": writes}
        )
    return state


def _parent(thread: Thread, ns: str, entry: Entry, known: dict[str, Entry]) -> Steps[Entry | None]:
    id = entry.record and entry.record.parent_id
    parent = known.get(id) or (yield from thread.entry(ns, id)) if id else None
    return parent if parent and parent.visible else None


class _Reader:
    """It takes steps oldest first, so that it counts each message's tokens once."""

    def __init__(self, codec: Codec, thread: Thread, ns: str, key: str) -> None:
        self._codec, self._thread, self._ns, self._key = codec, thread, ns, key
        self._tokens = Tokens()

    def step(self, entry: Entry, parent: Entry | None, older: str | None) -> Steps[Step]:
        record = entry.record
        assert record is not None
        yield from self._thread.load([record.metadata], self._codec.cipher)
        metadata = self._codec.unpack(record.metadata)
        tasks = (yield from self._tasks(parent)) if parent else []
        source = "abandon" if ABANDONED in metadata else metadata.get("source")
        if source != "loop":  # it has left behind what had stopped there
            tasks = [
                replace(task, status="dropped") if task.status == "interrupted" else task
                for task in tasks
                if task.status != "finished" or source == "abandon"
            ]
        return Step(
            id=entry.id,
            parent_id=record.parent_id,
            number=metadata.get("step"),
            source=source,
            at=date_of(ticks_at(record.stamp)),
            is_fork=older is not None and (record.parent_id or "") < older,
            tasks=tasks,
            abandoned_by=by if isinstance(by := metadata.get(ABANDONED), str) else None,
        )

    def unfinished(self, entry: Entry, last: Step) -> Steps[Step]:
        return Step(
            id=entry.id + UNFINISHED,
            parent_id=entry.id,
            number=None if last.number is None else last.number + 1,
            source="loop",
            at=date_of(ticks_at(entry.last_stamp)),
            is_fork=False,
            tasks=(yield from self._tasks(entry, with_due=True)),
        )

    def _tasks(self, start: Entry, with_due: bool = False) -> Steps[list[Task]]:
        record, codec = start.record, self._codec
        assert record is not None
        triggers = {n: v for n, (_, v) in record.channels.items() if v and private.is_trigger(n)}
        payloads = (writes.payload for writes in start.writes)
        yield from self._thread.load([*triggers.values(), *payloads], codec.cipher)
        values = {name: codec.unpack(value) for name, value in triggers.items()}
        attempts: dict[str, list[Writes]] = {}
        for writes in start.writes:
            if writes.task_path:  # or else it is the caller's, and no node's
                attempts.setdefault(writes.task_id, []).append(writes)
        due = list(private.due_nodes(values))
        ordered = sorted(attempts.values(), key=lambda some: some[0].task_path)
        tasks = [self._task(start, record, some, values.get(TASKS) or (), due) for some in ordered]
        for index, task in enumerate(tasks):
            tasks[index] = yield from self._with_tokens(task, start)
            if task.node in due:
                due.remove(task.node)
        # An entrypoint of the functional API is started by the input itself.
        if with_due and not (tasks and due == [private.INPUT_CHANNEL]):
            unclaimed = [
                ns for ns in start.children if all(ns not in one.subgraphs for one in tasks)
            ]
            tasks += [Task(node, subgraphs=self._called_by(node, unclaimed)) for node in due]
        return tasks

    def _task(
        self,
        start: Entry,
        record: Record,
        attempts: list[Writes],
        sends: Sequence[Any],
        due: list[str],
    ) -> Task:
        codec, last = self._codec, attempts[-1]
        written = {name: codec.load(data) for name, data in codec.unpack_writes(last.payload)}
        resumes = [codec.unpack(one.resumed) for one in attempts if one.resumed]
        began = resumes[-1][0] if last.resumed else record.stamp
        node, tool = _node_of(last, sends, due)
        subgraphs = [ns for ns in start.children if f":{last.task_id}" in ns]
        subgraphs += self._called_by(node, [])
        changes = {
            name: value
            for name, value in written.items()
            if name == _WHOLE_STATE or not (private.is_trigger(name) or name.startswith("__"))
        }
        if written.get(_RESULT) is not None:
            changes["return"] = written[_RESULT]
        return Task(
            node=node,
            tool=tool,
            status="error"
            if ERROR in written
            else "interrupted"
            if INTERRUPT in written
            else "finished",
            seconds=None if is_imported(last) else max(last.stamp - began, 0) / 1e6,
            error=str(written[ERROR]) if ERROR in written else None,
            answered_by=list(dict.fromkeys(by for _, by in resumes if by)),
            writes=changes,
            subgraphs=subgraphs,
        )

    def _called_by(self, node: str, calls: list[str]) -> list[str]:
        """Among these calls, and the subgraphs that keep their state."""
        here = "".join(f"{part.partition(':')[0]}|" for part in self._ns.split("|") if part != ROOT)
        kept = [ns for ns in self._thread.header.namespaces if ns == here + node]
        return kept + [ns for ns in calls if ns.rpartition("|")[2].startswith(f"{node}:")]

    def _with_tokens(self, task: Task, start: Entry) -> Steps[Task]:
        written = task.writes.values()
        if self._tokens.needs_state(written):
            state = yield from state_at(self._codec, self._thread, self._ns, start.id, self._key)
            self._tokens.note_state((state or {}).values())
        tokens = self._tokens.count(written)
        # Those of a subgraph are shown with its own steps, and an input has used none.
        is_own = not task.subgraphs and task.node != private.INPUT_CHANNEL
        return replace(task, tokens=tokens) if tokens and is_own else task


def _node_of(writes: Writes, sends: Sequence[Any], due: list[str]) -> tuple[str, str | None]:
    """A path names the node of an edge, and of a `Send` only its number."""
    kind, name, *_ = [*writes.task_path.split(", "), ""]
    if writes.task_path.startswith(private.NODE_PATH_PREFIX):
        return name, None
    if name.isdecimal() and int(name) < len(sends):
        send = sends[int(name)]
        call = send.arg[0] if isinstance(send.arg, list) and len(send.arg) == 1 else send.arg
        call = call.get("tool_call", call) if isinstance(call, Mapping) else None
        is_call = isinstance(call, Mapping) and "args" in call
        return send.node, call.get("name") if call and is_call else None
    return due[0] if len(set(due)) == 1 and kind.isdecimal() else "@task", None
