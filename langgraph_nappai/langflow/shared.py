"""What outlives a run of a flow: one checkpointer, and one connection for each database."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextvars import ContextVar

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage

from langgraph_nappai.backends.cassandra.chat import CassandraChatMemory
from langgraph_nappai.backends.cassandra.connection.credential import CassandraCredential
from langgraph_nappai.backends.ram.checkpointer import InMemoryCheckpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.history.memory import ChatMemory

checkpointer = InMemoryCheckpointer()

_guard = threading.Lock()
_memories: dict[tuple[CassandraCredential, str, str], CassandraChatMemory] = {}


def chat_memory(
    credential: CassandraCredential, table_name: str, cluster_kwargs: inputs.Dictionary
) -> CassandraChatMemory:
    """The process's memory for these settings. Another password gets another connection."""
    # The editor sends a row with no key for a table that was left empty.
    given = inputs.entries(cluster_kwargs, "Cluster arguments")
    options = {name: value for name, value in given if not inputs.is_blank(name)}
    key = (credential, table_name.strip(), repr(sorted(options.items())))
    with _guard:
        if key not in _memories:
            _memories[key] = CassandraChatMemory(
                credential, None, table_name, cluster_kwargs=options
            )
        return _memories[key]


class FlowHistory(BaseChatMessageHistory):
    """A history whose session each component that it is wired to may set for itself.

    Message History assigns `session_id` and then awaits, while others of its kind run beside it.
    So an assignment holds only for the task that made it. A blank one leaves the default.
    """

    def __init__(self, memory: ChatMemory, session_id: inputs.Id | None) -> None:
        self._memory = memory
        self._default = _trimmed(session_id)
        self._assigned = ContextVar("session_id", default="")

    @property
    def session_id(self) -> str:
        return self._assigned.get() or self._default

    @session_id.setter
    def session_id(self, session_id: inputs.Id | None) -> None:
        self._assigned.set(_trimmed(session_id))

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        return self._memory(self.session_id).messages

    async def aget_messages(self) -> list[BaseMessage]:
        return await self._memory(self.session_id).aget_messages()

    def add_messages(self, messages: Sequence[BaseMessage]) -> None:
        self._memory(self.session_id).add_messages(messages)

    async def aadd_messages(self, messages: Sequence[BaseMessage]) -> None:
        await self._memory(self.session_id).aadd_messages(messages)

    def clear(self) -> None:
        self._memory(self.session_id).clear()

    async def aclear(self) -> None:
        await self._memory(self.session_id).aclear()


def _trimmed(session_id: inputs.Id | None) -> str:
    return "" if session_id is None else str(session_id).strip()
