"""Any other `BaseChatMessageHistory` as a transcript. It can only be read whole and added to.

So row ids, edits and marks are kept here, in RAM, and last as long as this process does.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage

from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, Wait, ready
from langgraph_nappai.history import rows
from langgraph_nappai.history.backend import Change, Row
from langgraph_nappai.mirror.items import as_items

T = TypeVar("T")


def call(blocking: Callable[[], T], awaiting: Callable[[], Awaitable[T]] | None = None) -> Steps[T]:
    try:
        result: T = yield Wait(blocking, awaiting or (lambda: asyncio.to_thread(blocking)))
    except Exception as error:
        # Only the type: its text may hold an address with a password.
        raise StorageError(f"the chat history raised {type(error).__name__}") from error
    return result


def _fingerprint(message: BaseMessage) -> tuple[str, str]:
    """The part of a message that every history keeps. Some drop the id."""
    return message.type, repr(message.content)


class ForeignTranscript:
    def __init__(self, history: BaseChatMessageHistory, id: str) -> None:
        self.id = id
        self._history = history
        self._rows: dict[UUID, Row] = {}
        self._marks: dict[UUID, Row] = {}
        self._seen: Counter[Any] = Counter()
        self._write_failed = False

    def identity(self, fresh: bool = False) -> Steps[str]:
        return ready("other:")

    def load(self) -> Steps[tuple[list[Row], list[Row], int]]:
        yield from self._reread()
        return self._newest_first(), list(self._marks.values()), 0

    def stamps(self, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]:
        yield from self._reread()
        floor = since.time if since else 0
        return {row.id: row.written for row in self._newest_first()[:limit] if row.id.time >= floor}

    def write(self, change: Change) -> Steps[None]:
        messages = [message for _, message in self.decode(change.added)]
        due = messages
        if self._write_failed:  # the last attempt may have stored some
            stored = yield from self._read()
            due = _without(messages, Counter(map(_fingerprint, stored)) - self._seen)
        if due:
            self._write_failed = True
            history = self._history
            yield from call(lambda: history.add_messages(due), lambda: history.aadd_messages(due))
        self._write_failed = False
        self._seen.update(map(_fingerprint, messages))
        self._rows.update((row.id, row) for row in (*change.added, *change.edited))
        self._marks.update((mark.id, mark) for mark in change.marks)

    def clear(self) -> Steps[None]:
        return call(self._history.clear, self._history.aclear)

    def decode(self, found: Iterable[Row]) -> list[tuple[Row, BaseMessage]]:
        return [(row, rows.decode(row, self.id)) for row in found]

    def _read(self) -> Steps[list[BaseMessage]]:
        return call(lambda: list(self._history.messages), self._history.aget_messages)

    def _reread(self) -> Steps[None]:
        messages = yield from self._read()
        now = Counter(map(_fingerprint, messages))
        if self._seen - now:  # cleared, or changed beyond recognition
            self._rows, self._marks, self._seen = {}, {}, Counter()
        ticks = max((id.time for id in self._rows), default=0)
        for item in as_items(_without(messages, self._seen)):
            ticks += rows.GAP
            row = Row(rows.row_id(ticks, 0), item.body, 0)
            self._rows[row.id] = row
        self._seen = now

    def _newest_first(self) -> list[Row]:
        return sorted(self._rows.values(), key=lambda row: row.id.time, reverse=True)


def _without(messages: list[BaseMessage], known: Counter[Any]) -> list[BaseMessage]:
    left = known.copy()
    unknown = []
    for message in messages:
        left[fingerprint := _fingerprint(message)] -= 1
        if left[fingerprint] < 0:
            unknown.append(message)
    return unknown
