"""Any other `BaseChatMessageHistory` as a transcript. It can only be read whole and added to.

So row ids, edits and marks are kept here, in RAM, and last as long as this process does. Such a
history may keep less than it was given, or evict it. So only what others add to it reaches the
graph's state, and one that comes back empty is filled again.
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
from langgraph_nappai.core.private import is_summary
from langgraph_nappai.core.secrets import masked
from langgraph_nappai.core.steps import Steps, Wait, ready
from langgraph_nappai.history import marks, rows
from langgraph_nappai.history.backend import Change, Row
from langgraph_nappai.mirror.items import Item, as_items

T = TypeVar("T")
_NO_ROW = UUID(int=0)


def call(blocking: Callable[[], T], awaiting: Callable[[], Awaitable[T]] | None = None) -> Steps[T]:
    try:
        result: T = yield Wait(blocking, awaiting or (lambda: asyncio.to_thread(blocking)))
    except Exception as error:
        reason = masked(f"{type(error).__name__}: {error}")
        raise StorageError(f"the chat history raised {reason}") from None
    return result


def _fingerprint(message: BaseMessage) -> tuple[str, str]:
    """The part of a message that every history keeps. Some drop the id."""
    return message.type, str(message.text)


class ForeignTranscript:
    ttl = 0

    def __init__(self, history: BaseChatMessageHistory, id: str) -> None:
        self.id = id
        self.own: list[Item] = []  # the graph's messages, when the transcript was last loaded
        self._history = history
        self._rows: dict[UUID, Row] = {}
        self._marks: dict[UUID, Row] = {}
        self._seen: Counter[Any] = Counter()
        self._last = 0  # the time of the newest row
        self._write_failed = False

    def identity(self, fresh: bool = False) -> Steps[str]:
        return ready("other:")

    def has_rows(self) -> Steps[bool]:
        return bool((yield from self._read()))

    def load(self) -> Steps[tuple[list[Row], list[Row], int]]:
        yield from self._reread()
        return self._newest_first(), list(self._marks.values()), 0

    def stamps(self, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]:
        yield from self._reread()
        floor = since.time if since else 0
        return {row.id: row.written for row in self._newest_first()[:limit] if row.id.time >= floor}

    def write(self, change: Change) -> Steps[None]:
        yield from self._add([message for _, message in self.decode(change.added)])
        self._rows.update((row.id, row) for row in (*change.added, *change.edited))
        self._last = max([self._last, *(row.id.time for row in change.added)])
        self._marks.update((mark.id, mark) for mark in change.marks)

    def clear(self) -> Steps[None]:
        return call(self._history.clear, self._history.aclear)

    def decode(self, found: Iterable[Row]) -> list[tuple[Row, BaseMessage]]:
        return [(row, rows.decode(row, self.id)) for row in found]

    def _read(self) -> Steps[list[BaseMessage]]:
        return call(lambda: list(self._history.messages), self._history.aget_messages)

    def _add(self, messages: list[BaseMessage]) -> Steps[None]:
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

    def _reread(self) -> Steps[None]:
        stored = yield from self._read()
        new = _without(stored, self._seen)
        self._seen = Counter(map(_fingerprint, stored))
        if self.own and not self._rows:
            own = [rows.decode(self._append(item), self.id) for item in self.own]
            new = _after(own, stored)
        elif new:
            self._take_own(new := self._unknown(new))
        for item in as_items(new):
            self._append(item)
        if self._rows and not stored:
            yield from self._add(self._in_state())

    def _unknown(self, messages: list[BaseMessage]) -> list[BaseMessage]:
        ids = {marks.message_id(row) for row in self._rows.values()} - {None}
        return [message for message in messages if message.id not in ids]

    def _take_own(self, messages: list[BaseMessage]) -> None:
        """Put the graph's messages in place of the copies that another worker has written."""
        own = self._unknown([rows.decode(Row(_NO_ROW, item.body, 0), self.id) for item in self.own])
        for index, copy in enumerate(messages):
            same = (
                one for one in own if one.id == copy.id or _fingerprint(one) == _fingerprint(copy)
            )
            if original := next(same, None):
                messages[index] = original
                own.remove(original)

    def _append(self, item: Item) -> Row:
        self._last += rows.GAP
        row = Row(rows.row_id(self._last, 0), item.body, 0)
        self._rows[row.id] = row
        return row

    def _in_state(self) -> list[BaseMessage]:
        removed = {id for id, mark in self._marks.items() if marks.read(mark)["place"] is None}
        kept = self.decode(row for row in self._newest_first()[::-1] if row.id not in removed)
        return [message for _, message in kept if not is_summary(message)]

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


def _after(own: list[BaseMessage], stored: list[BaseMessage]) -> list[BaseMessage]:
    """Those that follow the graph's last. Any others the graph has removed from its state."""
    ids, texts = {message.id for message in own}, set(map(_fingerprint, own))
    keeps_ids = any(message.id in ids for message in stored)
    known = [m.id in ids if keeps_ids else _fingerprint(m) in texts for m in stored]
    return stored[max((index + 1 for index, is_own in enumerate(known) if is_own), default=0) :]
