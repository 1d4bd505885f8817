"""The chat memory, a factory of histories, and the history of one session."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import date_of
from langgraph_nappai.core.steps import Closing, Steps, paged_twins, run, twins
from langgraph_nappai.format.serializer import checked, encrypts
from langgraph_nappai.history import branch
from langgraph_nappai.history.attempts import Attempts
from langgraph_nappai.history.backend import ChatBackend
from langgraph_nappai.history.sealing import Keys
from langgraph_nappai.history.session import Newest, Session, audit
from langgraph_nappai.history.window import StartOn, recent_messages, starts_turn

_KEYS_REMEMBERED = 8


class ChatHistory(BaseChatMessageHistory):
    """The messages of one session, oldest first. A chat memory makes it."""

    def __init__(self, session: Session, memory: ChatMemory) -> None:
        self.session = session
        self.memory = memory
        self._just_read: dict[Session, Newest] = {}  # spares the next write a read

    def __repr__(self) -> str:
        return f"ChatHistory({self.session_id!r})"

    @property
    def session_id(self) -> str:
        """Assigning to it turns this history to another session."""
        return self.session.id

    @session_id.setter
    def session_id(self, session_id: inputs.Id) -> None:
        self.session = self.memory(session_id).session

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        """Every message, oldest first, even those that a fork replaced."""
        return run(self._get_messages())

    def _get_messages(self) -> Steps[list[BaseMessage]]:
        """The async form of `messages`."""
        session = self.session
        page = yield from session.rows()
        self._just_read = {session: Newest(page[0].id.time, page[0].written) if page else Newest()}
        return [message for _, message in session.decode(reversed(page))]

    def _recent(
        self, n: inputs.Count = 10, *, include_system: bool = False, start_on: StartOn = None
    ) -> Steps[list[BaseMessage]]:
        """`recent_messages` of the current branch, reading about `n` rows."""
        session, wanted = self.session, inputs.count(n, "n")
        reader, size = branch.BranchReader(session, guess=True), max(wanted, 1)
        found = yield from reader.read(size)
        while reader.has_more and not any(starts_turn(message) for _, message in found):
            size = min(2 * size, 1000)
            found[:0] = yield from reader.read(size)
        self._just_read = {session: reader.newest}
        if inputs.flag(include_system, "include_system") and reader.has_more:
            found[:0] = yield from reader.first()
        messages = [message for _, message in found]
        return recent_messages(messages, wanted, include_system=include_system, start_on=start_on)

    def _page(
        self, limit: inputs.Count = 50, before: inputs.Id | None = None
    ) -> Steps[list[BaseMessage]]:
        """The last `limit` messages of the current branch, oldest first, as a chat window shows.

        Args:
            before: The id of a message, such as the first of a page. The page ends ahead of it.
        """
        session, most = self.session, inputs.count(limit, "limit")
        id = None if inputs.is_blank(before) else inputs.message_id(before, "before")
        return [message for _, message in (yield from branch.page(session, most, id))]

    def add_user_message(self, message: HumanMessage | str) -> None:
        """Append one message from the user."""
        # A pair has no id of its own, so a retry is the same as the attempt before it.
        self.add_messages([message if isinstance(message, BaseMessage) else ("human", message)])

    def add_ai_message(self, message: AIMessage | str) -> None:
        """Append one message from the model."""
        self.add_messages([message if isinstance(message, BaseMessage) else ("ai", message)])

    def _add_messages(self, messages: Sequence[Any]) -> Steps[None]:
        """Append messages in order. If one is refused, as for its size, none is stored."""
        is_pair = isinstance(messages, tuple) and [*map(type, messages)] == [str, str]
        if is_pair or isinstance(messages, BaseMessage | str | dict):
            raise TypeError("add_messages takes a list; use add_message for a single message")
        if listed := list(messages):
            session = self.session
            newest = self._just_read.pop(session, None)
            yield from self.memory._attempts.append(session, listed, newest)

    def _last_added(self) -> Steps[datetime | None]:
        """When the newest message was added, or None if there is none."""
        newest = yield from self.session.newest()
        return date_of(newest.ticks) if newest.ticks else None

    def _clear(self) -> Steps[None]:
        """Erase the session."""
        self._just_read = {}
        yield from self.session.clear()

    aget_messages = twins(_get_messages)[1]
    page, apage = twins(_page)
    recent, arecent = twins(_recent)
    add_messages, aadd_messages = twins(_add_messages)
    last_added, alast_added = twins(_last_added)
    clear, aclear = twins(_clear)


class ChatMemory(Closing):
    def __init__(
        self, backend: ChatBackend, skip_unreadable: bool, serde: SerializerProtocol | None = None
    ) -> None:
        self.backend = backend
        self.serde = checked(serde)
        self.keys = Keys([serde] if serde else [])
        self._skip_unreadable = inputs.flag(skip_unreadable, "skip_unreadable")
        self._attempts = Attempts()

    def __call__(self, session_id: inputs.Id) -> ChatHistory:
        """The history of a session. This does no I/O."""
        return ChatHistory(self.open_session(session_id, self.keys), self)

    def open_session(self, session_id: inputs.Id, keys: Keys) -> Session:
        id = inputs.identifier(session_id, "session_id")
        if not id:
            raise ValueError("session_id must not be empty")
        inputs.check_key(id, "session_id")
        return Session(self.backend, id, self._skip_unreadable, keys)

    def keys_for(self, serde: SerializerProtocol) -> Keys:
        """Without a `serde` of its own, it takes the key of a checkpointer that encrypts.

        Two checkpointers share a memory while a key is changed. Each then writes with its own.
        In any case it takes the classes that the checkpointer allows.
        """
        self.keys.allow_classes_of(serde)
        if self.serde or not encrypts(serde):
            return self.keys
        if serde not in self.keys.serdes:
            self.keys.use([serde, *self.keys.serdes][:_KEYS_REMEMBERED])
        return Keys([serde, *self.keys.serdes])

    def _sessions(self) -> Iterator[Steps[list[str]]]:
        """The ids of all sessions, lazily and in no particular order."""
        cursor = None

        def page() -> Steps[list[str]]:
            nonlocal cursor
            ids, cursor = yield from self.backend.sessions(cursor)
            audit(self.backend, "list", None)
            return ids

        yield page()
        while cursor is not None:
            yield page()

    def _close(self) -> Steps[None]:
        return self.backend.close()

    sessions, asessions = paged_twins(_sessions)
