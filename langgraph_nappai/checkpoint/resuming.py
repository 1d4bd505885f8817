"""Seeing to it that an answer reaches only its own question, and a resume only a graph that fits.

LangGraph keeps every answer with the checkpoint, and gives it to whichever question comes next.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME
from langgraph.errors import EmptyInputError
from langgraph.pregel import Pregel

from langgraph_nappai.checkpoint import reading
from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.progress import Progress, is_imported, progress_of
from langgraph_nappai.checkpoint.run import Run
from langgraph_nappai.core import private
from langgraph_nappai.core.errors import ResumeError, ThreadBusyError
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry


class NothingToResumeError(ResumeError, EmptyInputError):
    """For `invoke(None)`, where a caller may also expect LangGraph's own error."""


def check(codec: Codec, run: Run, checkpoint_id: str | None) -> Steps[None]:
    """Refuse a resume that cannot be meant, and settle what becomes of each answer."""
    thread, answer = run.hold.thread, getattr(run.loop.input, "resume", None)
    if isinstance(run.parent, Run) and run.is_inside_run and run.parent.loop.durability == "exit":
        raise ThreadBusyError(f"thread {thread.id!r} is not stored until its stream is closed")
    entry = yield from thread.find(ROOT, checkpoint_id)
    is_only_resume = answer is not None or run.loop.input is None
    is_gone = (yield from _never_ran(codec, thread, entry)) if answer is not None else not entry
    if is_only_resume and is_gone and not checkpoint_id:
        raise (ResumeError if answer is not None else NothingToResumeError)(
            f"thread {thread.id!r} has nothing to resume: it was deleted, has expired or never ran"
        )
    if entry is None:
        return
    if not getattr(run.loop.input, "goto", None):
        yield from check_nodes(codec, thread, ROOT, entry, run.loop.nodes)
    if checkpoint_id or run.is_inside_run:  # the caller has chosen the moment, or is still in it
        return
    progress = yield from progress_of(codec, thread)
    has_moved = thread.header.stamp > run.arrived_at
    if answer is None:
        if has_moved and run.loop.input is None:
            raise _moved_on(thread)
        run.keeps_old_answer = _is_old_answer_unused(entry, progress)
    elif isinstance(answer, dict) and answer and all(map(_is_id, answer)):
        _answer_by_id(run, answer, progress, has_moved)
        if entry.writes and all(map(is_imported, entry.writes)):
            yield from _rename_old_questions(codec, run, entry, progress)
    else:
        _answer_whichever(run, progress, has_moved)


def prepare(loop: private.Loop, run: Run, found: CheckpointTuple) -> CheckpointTuple:
    """What the loop of a graph or subgraph should get when it is resumed."""
    checkpoint = found.checkpoint
    if loop is not run.loop:  # a subgraph that is called from within a node is only now known
        _refuse_unknown(run.thread_id, checkpoint, loop.nodes)
    # A breakpoint lets go once every channel is seen, but LangGraph marks only those that it knows.
    versions = checkpoint["channel_versions"]
    if dropped := {name: versions[name] for name in versions if name not in loop.specs}:
        checkpoint["versions_seen"].setdefault(INTERRUPT, {}).update(dropped)
    writes = []
    for task_id, channel, value in found.pending_writes or ():
        if channel == RESUME and task_id == private.NULL_TASK_ID and not run.keeps_old_answer:
            continue
        if channel == RESUME and task_id in run.answered_again:
            value = value[:-1]
            run.answered_again.discard(task_id)
        writes.append((task_id, channel, value))
    return found._replace(pending_writes=writes)


def _answer_by_id(run: Run, answers: dict[str, Any], progress: Progress, has_moved: bool) -> None:
    thread = run.hold.thread
    valid = {
        id
        for id, question in progress.waiting.items()
        if question.has_own_id or not has_moved or question.asked_at <= run.arrived_at
    }
    if not has_moved:
        retried = {task: ids for task, ids in progress.unfinished.items() if ids & answers.keys()}
        run.answered_again = set(retried)
        valid.update(*retried.values())
    kept = {id: answer for id, answer in answers.items() if id in valid}
    if not kept and (has_moved or thread.header.status in ("interrupted", "paused")):
        raise _moved_on(thread)
    if len(kept) < len(answers):
        _replace_answer(run, kept or None)


def _rename_old_questions(codec: Codec, run: Run, entry: Entry, progress: Progress) -> Steps[None]:
    """A question that an older LangGraph asked is asked again under another id."""
    answers = getattr(run.loop.input, "resume", None)
    found = yield from reading.as_tuple(codec, run.hold.thread, ROOT, entry)
    if not answers or found.checkpoint["v"] >= private.CHECKPOINT_VERSION:
        return
    renamed = {
        old: private.question_id(found.checkpoint, found.metadata["step"], name, node)
        for writes in entry.writes
        for name, node in run.loop.nodes.items()
        if (old := private.question_id_of(name, writes.task_id)) in answers
    }
    if len(progress.waiting) == 1 and not renamed:  # it is in a subgraph, which begins again
        _replace_answer(run, *answers.values())
    else:
        _replace_answer(run, answers | {new: answers[old] for old, new in renamed.items()})


def _answer_whichever(run: Run, progress: Progress, has_moved: bool) -> None:
    thread, questions = run.hold.thread, progress.waiting.values()
    if has_moved and not (questions and all(q.asked_at <= run.arrived_at for q in questions)):
        raise _moved_on(thread)
    if questions:
        return
    if progress.unfinished:
        run.answered_again = set(progress.unfinished)
    elif thread.header.status in ("error", "pending"):  # its question is behind it
        _replace_answer(run, None)


def _replace_answer(run: Run, answer: object) -> None:
    command = dataclasses.replace(run.loop.input, resume=answer)
    is_empty = answer is None and command.update is None and not command.goto
    run.loop.input = None if is_empty else command


def _is_old_answer_unused(entry: Entry, progress: Progress) -> bool:
    """Whether a run was given an answer, and stopped before its question could take it."""
    given = (one.stamp for one in entry.writes if one.task_id == private.NULL_TASK_ID)
    given_at, questions = max(given, default=0), progress.waiting.values()
    if progress.refused_answer or progress.unfinished or not questions:
        return False
    is_used = any(not one.stopped and one.stamp > given_at for one in entry.writes)
    return not is_used and all(question.asked_at < given_at for question in questions)


def _never_ran(codec: Codec, thread: Thread, entry: Entry | None) -> Steps[bool]:
    """A read may have brought the messages back from the transcript, but no question with them."""
    if entry is None or entry.record is None:
        return True
    if entry.record.parent_id or not entry.is_finished:
        return False
    yield from thread.load([entry.record.metadata], codec.cipher)
    return bool(codec.unpack(entry.record.metadata).get("source") == "update")


def check_nodes(
    codec: Codec, thread: Thread, ns: str, entry: Entry, nodes: Mapping[str, Any]
) -> Steps[None]:
    assert entry.record is not None
    triggers = {n: v for n, (_, v) in entry.record.channels.items() if v and private.is_trigger(n)}
    yield from thread.load([entry.record.body, *triggers.values()], codec.cipher)
    values = {name: reading.opened(codec, value) for name, value in triggers.items()}
    _refuse_unknown(thread.id, codec.unpack(entry.record.body) | {"channel_values": values}, nodes)
    # The functional API's one node has no trigger of its name.
    for writes in {one.task_id: one for one in entry.writes}.values():
        node = writes.task_path.removeprefix(private.NODE_PATH_PREFIX)
        if writes.stopped and node != writes.task_path and node.partition(", ")[0] not in nodes:
            raise _lacking(thread.id, node)
    due = set(private.due_nodes(values))
    for child in (*entry.children, *thread.header.namespaces):
        caller, _, call = child.rpartition("|")
        name = call.partition(":")[0]
        subgraph = nodes[name].bound if caller == ns and name in due else None
        if isinstance(subgraph, Pregel) and (inner := (yield from thread.find(child, None))):
            yield from check_nodes(codec, thread, child, inner, subgraph.nodes)


def _refuse_unknown(
    thread_id: str, checkpoint: Mapping[str, Any], nodes: Mapping[str, Any]
) -> None:
    values = checkpoint["channel_values"]
    # Other savers keep the trigger of a lost node, though the thread has gone on without it.
    updated = checkpoint.get("updated_channels") or values
    for name in private.due_nodes({name: values[name] for name in updated if name in values}):
        if name not in nodes and name != private.INPUT_CHANNEL:
            raise _lacking(thread_id, name)


def _lacking(thread_id: str, node: str) -> ResumeError:
    return ResumeError(
        f"thread {thread_id!r} waits at the node {node!r}, which this graph does not have"
    )


def _is_id(key: object) -> bool:
    return isinstance(key, str) and private.INTERRUPT_ID.fullmatch(key) is not None


def _moved_on(thread: Thread) -> ResumeError:
    return ResumeError(f"thread {thread.id!r} has moved on: what this resumes no longer waits")
