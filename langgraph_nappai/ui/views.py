"""The pages that only read."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from langgraph_nappai.checkpoint.status import ThreadInfo
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.operating import answers, showing
from langgraph_nappai.operating.steps import UNFINISHED, Step
from langgraph_nappai.ui import chat
from langgraph_nappai.ui.forms import Form
from langgraph_nappai.ui.rendering import Visit

PAGE = 25
AGES = {"3600": "an hour", "86400": "a day", "604800": "a week", "2592000": "30 days"}
_MOST_COUNTED = 1000
_MOST_SUBGRAPHS = 10  # that one page opens; it links to the others
_NESTED_STEPS = 8
_MOST_CHANGES = 50


class Nested(NamedTuple):
    """A step, with the steps of those of its subgraphs that were opened."""

    step: Step
    inner: dict[str, list[Nested]]


class Views:
    def __init__(self, saver: Checkpointer) -> None:
        self._saver = saver

    def threads(self, visit: Visit) -> Response:
        status = visit.get("status").lower()
        found, cursor = self._listed(visit, status=status, include_expired=not status)
        counts = None
        if not visit.get("older_than"):
            counts = self._saver.count_threads(filter=_filter(visit), limit=_MOST_COUNTED)
        return visit.page(
            "threads",
            threads=found,
            cursor=cursor,
            status=status,
            counts=counts,
            most_counted=_MOST_COUNTED,
            ages=AGES,
            about=_about,
        )

    def inbox(self, visit: Visit) -> Response:
        found, cursor = self._listed(visit, status="interrupted", oldest_first=True)
        waiting = [(thread, forms_of(thread, visit)) for thread in found]
        data = {thread.thread_id: thread.interrupts for thread in found}
        return visit.page("inbox", data, waiting=waiting, cursor=cursor, ages=AGES)

    def thread(self, visit: Visit) -> Response:
        saver, name, ns = self._saver, visit.query.get("id", ""), visit.get("ns")
        thread = saver.get_thread(name) or saver.get_thread(name.strip())
        if thread is None:
            if saver.list_keys(thread_id=name):
                return visit.redirect("/states", id=name)
            raise HTTPException(404, f"There is no thread “{name}”. It may have been deleted.")
        name = thread.thread_id
        messages = saver.list_messages(name, limit=PAGE + 1, before=visit.query.get("messages"))
        if visit.get("block"):
            return _picture(visit, [one.message for one in messages])
        steps = saver.list_steps(name, limit=PAGE + 1, before=visit.get("steps"), checkpoint_ns=ns)
        nested = self._nest(name, steps[:PAGE], iter(range(_MOST_SUBGRAPHS)))
        return visit.page(
            "thread",
            {"thread": thread, "messages": messages[-PAGE:], "steps": steps[:PAGE]},
            thread=thread,
            forms=forms_of(thread, visit),
            messages=messages[-PAGE:],
            has_older_messages=len(messages) > PAGE,
            steps=nested,
            has_older_steps=len(steps) > PAGE,
            longest=max((task.seconds or 0 for one in steps for task in one.tasks), default=0),
            keys=saver.list_keys(thread_id=name),
            chat=chat,
        )

    def step(self, visit: Visit) -> Response:
        saver, name = self._saver, visit.query.get("id", "")
        id, ns = visit.get("step"), visit.get("ns")
        is_whole = not id.endswith(UNFINISHED)
        just_above = f"{id}!" if is_whole else None  # ids sort as text
        found = saver.list_steps(name, limit=1, before=just_above, checkpoint_ns=ns)
        if not (found and found[0].id == id):
            raise HTTPException(404, "This step has gone on, or was pruned. Open its thread again.")
        step = found[0]
        before, after = (
            saver.get_values(name, one, checkpoint_ns=ns) if one else None
            for one in (step.parent_id, id if is_whole else None)
        )
        changes = showing.changes(before or {}, after) if after is not None else iter(())
        return visit.page(
            "step",
            {"step": step, "before": before, "after": after},
            thread_id=name,
            step=step,
            before=before,
            after=after,
            changes=list(islice(changes, _MOST_CHANGES)),
            has_more_changes=next(changes, None) is not None,
            longest=max((task.seconds or 0 for task in step.tasks), default=0),
        )

    def states(self, visit: Visit) -> Response:
        name, key = visit.query.get("id"), visit.get("key")
        start = inputs.count(visit.get("start") or 0, "start")
        keys = self._saver.list_keys(thread_id=name, shared=name is None)
        loaded = self._saver.load(key, thread_id=name, shared=name is None) if key else None
        if loaded and loaded.missing:
            raise HTTPException(404, f"Nothing is saved under “{key}”.")
        return visit.page(
            "states",
            loaded and {"metadata": loaded.metadata, key: loaded.state},
            thread_id=name,
            keys=keys[start : start + PAGE],
            next_start=start + PAGE if start + PAGE < len(keys) else None,
            loaded=loaded,
        )

    def _listed(self, visit: Visit, **options: Any) -> tuple[list[ThreadInfo], str | None]:
        found = self._saver.list_threads(
            filter=_filter(visit),
            older_than=visit.get("older_than"),
            before=visit.get("before"),
            limit=PAGE + 1,
            **options,
        )
        return found[:PAGE], found[PAGE - 1].cursor if len(found) > PAGE else None

    def _nest(self, name: str, steps: list[Step], allowance: Iterator[int]) -> list[Nested]:
        """Oldest first. The newest subgraphs are the ones to be opened."""
        nested = []
        for step in steps:
            inner = {}
            called = (ns for task in step.tasks for ns in task.subgraphs)
            for ns, _ in zip(called, allowance, strict=False):
                found = self._saver.list_steps(
                    name, limit=_NESTED_STEPS, checkpoint_ns=ns, **step.span
                )
                inner[ns] = self._nest(name, found, allowance)
            nested.append(Nested(step, inner))
        return nested[::-1]


def forms_of(thread: ThreadInfo, visit: Visit) -> list[Form]:
    return [
        Form(question, visit.shower, visit.context["graph"])
        for question in thread.interrupts[:PAGE]
    ]


def _about(thread: ThreadInfo) -> Any:
    if thread.errors:
        return str(thread.errors[0])
    if not thread.interrupts:
        return thread.metadata.get("title", "")
    names = [call.name for one in thread.interrupts for call in answers.calls_in(one)]
    return f"Asks to run {', '.join(names)}" if names else thread.interrupts[0].value


def _filter(visit: Visit) -> dict[str, str]:
    return {"user_id": visit.get("user")} if visit.get("user") else {}


def _picture(visit: Visit, messages: list[Any]) -> Response:
    wanted = visit.query.get("message"), inputs.count(visit.get("block"), "block")
    for message in messages:
        for number, block in enumerate(chat.blocks_of(message)):
            if (message.id, number) == wanted and chat.is_picture(block):
                body, kind = chat.picture(block)
                return Response(body, media_type=kind)
    raise HTTPException(404, "There is no such image.")
