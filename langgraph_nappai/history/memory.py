"""The chat memory, a factory of histories, and the history of one session."""

from __future__ import annotations

import hashlib
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage

from langgraph_nappai import inputs
from langgraph_nappai.clock import date_of
from langgraph_nappai.history import rows
from langgraph_nappai.history.session import Clock, Session, audit
from langgraph_nappai.history.storage import ChatStorage, Row
from langgraph_nappai.history.window import recent_messages, starts_turn
from langgraph_nappai.steps import Closing, Steps, paged_twins, run, twins

_RETRY_WINDOW = 600  # seconds
_FAILURES_REMEMBERED = 1000


class Attempts:
    """Row ids for new messages. A write that failed may have landed, so its retry gets the same."""

    def __init__(self) -> None:
        self._ids = rows.RowIds()
        self._failed: OrderedDict[bytes, tuple[float, list[UUID]]] = OrderedDict()

    def ids_for(self, session: str, bodies: list[str], newest: int) -> list[UUID]:
        earlier = self._failed.pop(self._key(session, bodies), None) if self._failed else None
        if earlier and time.monotonic() - earlier[0] < _RETRY_WINDOW:
            return earlier[1]
        return self._ids.after(newest, len(bodies))

    def failed(self, session: str, bodies: list[str], ids: list[UUID]) -> None:
        self._failed[self._key(session, bodies)] = (time.monotonic(), ids)
        if len(self._failed) > _FAILURES_REMEMBERED:
            self._failed.popitem(last=False)

    def _key(self, session: str, bodies: list[str]) -> bytes:
        return hashlib.sha256("\n".join([*bodies, repr(session)]).encode()).digest()


class ChatHistory(BaseChatMessageHistory):
    """The messages of one session, oldest first. A chat memory makes it."""

    def __init__(self, session: Session, attempts: Attempts) -> None:
        self.session_id = session.id
        self._session = session
        self._attempts = attempts
        self._just_read: Clock | None = None

    def __repr__(self) -> str:
        return f"ChatHistory({self.session_id!r})"

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        return run(self._get_messages())

    def _get_messages(self) -> Steps[list[BaseMessage]]:
        """The whole transcript."""
        return self._opened((yield from self._newest(None)))

    def _recent(self, n: inputs.Count = 10) -> Steps[list[BaseMessage]]:
        """`recent_messages(history.messages, n)`, reading about `n` rows."""
        wanted = inputs.count(n, "n")
        size = max(wanted, 1)
        page = yield from self._newest(size)
        messages = self._opened(page)
        while len(page) == size and not (
            len(messages) >= wanted and any(map(starts_turn, messages))
        ):
            size = min(2 * size, 1000)
            page = yield from self._session.rows(size, page[-1].id)
            messages = self._opened(page) + messages
        return recent_messages(messages, wanted)

    def _add_messages(self, messages: Sequence[Any]) -> Steps[None]:
        """Append messages in order. If one cannot be stored, none is."""
        is_pair = isinstance(messages, tuple) and [*map(type, messages)] == [str, str]
        if is_pair or isinstance(messages, BaseMessage | str | dict):
            raise TypeError("add_messages takes a list; use add_message for a single message")
        bodies = [rows.encode(one, f"messages[{index}]") for index, one in enumerate(messages)]
        if not bodies:
            return
        clock, self._just_read = self._just_read, None
        clock = clock or (yield from self._session.clock())
        ids = self._attempts.ids_for(self.session_id, bodies, clock.ticks)
        try:
            yield from self._session.append(ids, bodies, clock)
        except BaseException:
            self._attempts.failed(self.session_id, bodies, ids)
            raise

    def _last_added(self) -> Steps[datetime | None]:
        """When the newest message was added, or None if there is none."""
        newest = yield from self._session.stamps(1, None)
        return next((date_of(id.time) for id in newest), None)

    def _clear(self) -> Steps[None]:
        """Erase the session."""
        self._just_read = None
        return self._session.clear()

    def _newest(self, limit: int | None) -> Steps[list[Row]]:
        page = yield from self._session.rows(limit)
        self._just_read = Clock(page[0].id.time, page[0].written) if page else Clock(0, 0)
        return page

    def _opened(self, page: list[Row]) -> list[BaseMessage]:
        return [message for _, message in self._session.decode(reversed(page))]

    aget_messages = twins(_get_messages)[1]
    recent, arecent = twins(_recent)
    add_messages, aadd_messages = twins(_add_messages)
    last_added, alast_added = twins(_last_added)
    clear, aclear = twins(_clear)


class ChatMemory(Closing):
    def __init__(self, storage: ChatStorage, skip_unreadable: bool) -> None:
        self._storage = storage
        self._skip_unreadable = inputs.flag(skip_unreadable, "skip_unreadable")
        self._attempts = Attempts()

    def __call__(self, session_id: inputs.Id) -> ChatHistory:
        """The history of a session. This does no I/O."""
        id = inputs.identifier(session_id, "session_id")
        if not id:
            raise ValueError("session_id must not be empty")
        inputs.check_key(id, "session_id")
        return ChatHistory(Session(self._storage, id, self._skip_unreadable), self._attempts)

    def _sessions(self) -> Iterator[Steps[list[str]]]:
        """The ids of all sessions, lazily and in no particular order."""
        cursor = None

        def page() -> Steps[list[str]]:
            nonlocal cursor
            ids, cursor = yield from self._storage.sessions(cursor)
            audit(self._storage, "list", None)
            return ids

        yield page()
        while cursor is not None:
            yield page()

    def _close(self) -> Steps[None]:
        return self._storage.close()

    sessions, asessions = paged_twins(_sessions)
