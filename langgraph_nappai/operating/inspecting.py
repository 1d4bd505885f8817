"""The checkpointer's calls that show a thread to a person. None of them writes anything."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from langchain_core.messages import BaseMessage

from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import date_of
from langgraph_nappai.core.steps import Steps, retrying, twins
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT
from langgraph_nappai.history import branch, rows
from langgraph_nappai.mirror import channel
from langgraph_nappai.operating import steps
from langgraph_nappai.operating.steps import Step
from langgraph_nappai.upkeep import SaverWithUpkeep

T = TypeVar("T")
_PLACE = "place-"  # stands for the id of a message in the state that has none
_STEPS_SEARCHED = 200  # for the times of messages that are in no transcript


class TimedMessage(NamedTuple):
    """A message, and when it was added if that is known."""

    message: BaseMessage
    at: datetime | None


class InspectableSaver(SaverWithUpkeep):
    def _list_steps(
        self,
        thread_id: inputs.Id,
        *,
        limit: inputs.Count = 50,
        before: str | None = None,
        after: str | None = None,
        checkpoint_ns: str = "",
    ) -> Steps[list[Step]]:
        """A thread's steps, newest first. A page costs the same however long the thread is.

        Args:
            before: The `id` of a step. Only older ones are listed.
            after: The `id` of a step. Only newer ones are listed.
            checkpoint_ns: One of a task's `subgraphs`.
        """
        most = inputs.count(limit, "limit")
        top, bottom = (None if inputs.is_blank(id) else str(id).strip() for id in (before, after))
        key = self.threads.messages_key
        page = partial(steps.page, ns=checkpoint_ns, key=key, limit=most, before=top, after=bottom)
        return self._reading(thread_id, page)

    def _get_values(
        self, thread_id: inputs.Id, checkpoint_id: str | None = None, *, checkpoint_ns: str = ""
    ) -> Steps[dict[str, Any] | None]:
        """The state at a checkpoint, by default the latest, or None. It needs no graph.

        A `DeltaChannel` that does not hold the messages is given as its snapshot and its writes.
        """
        id, key = str(checkpoint_id or "").strip(), self.threads.messages_key
        return self._reading(thread_id, partial(steps.state_at, ns=checkpoint_ns, id=id, key=key))

    def _list_messages(
        self, thread_id: inputs.Id, *, limit: inputs.Count = 50, before: inputs.Id | None = None
    ) -> Steps[list[TimedMessage]]:
        """The last messages of a thread, oldest first: from its transcript, or else its state.

        Args:
            before: The id of a message. The page ends ahead of it.
        """
        name, most = inputs.identifier(thread_id, "thread_id"), inputs.count(limit, "limit")
        end = None if inputs.is_blank(before) else inputs.message_id(before, "before")
        session = (yield from self.threads.mirror.session(name)) if self.threads.mirror else None
        if session and (yield from session.has_rows()):
            found = yield from branch.page(session, most, end)
            return [TimedMessage(message, date_of(row.id.time)) for row, message in found]
        return (yield from self._reading(name, partial(self._in_state, limit=most, before=end)))

    def _in_state(
        self, codec: Codec, thread: Thread, limit: int, before: str | None
    ) -> Steps[list[TimedMessage]]:
        key, record = self.threads.messages_key, thread.latest and thread.latest.record
        state = yield from channel.stored(codec, thread, record, key)
        recent = yield from steps.page(
            codec, thread, ROOT, key, min(3 * limit, _STEPS_SEARCHED), None, None
        )
        timed = _timed(state, recent, key)  # the search for `before` uses it up to there
        if before is not None and not any(one.message.id == before for one in timed):
            raise ValueError(f"before: thread {thread.id!r} has no message with the id {before!r}")
        return [*islice(timed, limit)][::-1]

    def _reading(self, thread_id: inputs.Id, read: Callable[[Codec, Thread], Steps[T]]) -> Steps[T]:
        name = inputs.identifier(thread_id, "thread_id")

        def attempt() -> Steps[T]:
            thread = yield from self.threads.read(self.serde, name, absorbing=False)
            return (yield from read(thread.codec(self.serde), thread))

        return retrying(attempt)

    list_steps, alist_steps = twins(_list_steps)
    get_values, aget_values = twins(_get_values)
    list_messages, alist_messages = twins(_list_messages)


def _timed(state: list[Any], recent: list[Step], key: str) -> Iterator[TimedMessage]:
    """Newest first. A message that was written without an id is known by its words."""
    written = [
        TimedMessage(message, step.at)
        for step in recent
        for task in reversed(step.tasks)
        if not task.subgraphs
        for _, message in _from_last(channel.listed(task.writes.get(key, [])))
    ]
    by_id = {message.id: at for message, at in written if message.id}
    by_words = defaultdict[str, deque[datetime | None]](deque)
    for message, at in written:
        if not message.id:
            by_words[message.type + message.text].append(at)
    for place, message in _from_last(state):
        message.id = message.id or f"{_PLACE}{place}"
        alike = None if message.id in by_id else by_words.get(message.type + message.text)
        yield TimedMessage(message, alike.popleft() if alike else by_id.get(message.id))


def _from_last(items: list[Any]) -> Iterator[tuple[int, BaseMessage]]:
    for place in reversed(range(len(items))):
        with suppress(ValueError):
            yield place, rows.without_new_id(items[place], "an item")
