"""LangGraph checkpointers, chat memory and a store: in RAM, SQLite, PostgreSQL or Cassandra."""

import importlib
from typing import TYPE_CHECKING

from langgraph_nappai.backends.cassandra.connection.credential import CassandraCredential
from langgraph_nappai.backends.ram.chat import InMemoryChatMemory
from langgraph_nappai.backends.ram.checkpointer import InMemoryCheckpointer
from langgraph_nappai.checkpoint.status import ThreadInfo
from langgraph_nappai.core.errors import (
    MissingCheckpointError,
    MissingStateError,
    NamedStateError,
    NappaiError,
    ResumeError,
    StorageError,
    ThreadBusyError,
    ThreadDeletedError,
    ThreadLimitError,
    UnreadableMessageError,
)
from langgraph_nappai.format.serializer import ExactSerializer
from langgraph_nappai.health import Health
from langgraph_nappai.history.memory import ChatHistory
from langgraph_nappai.history.window import recent_messages
from langgraph_nappai.operating.driving import TakeOverReport
from langgraph_nappai.operating.inspecting import TimedMessage
from langgraph_nappai.operating.steps import Step, Task
from langgraph_nappai.states.results import OperationStatus, StateResult
from langgraph_nappai.transfer.copier import CopyReport, acopy_threads, copy_threads

__version__ = "0.3.0"

# Imported on first use, so that the rest works without a driver, `sqlite3` or `langchain`.
# Those that need an extra are not in `__all__`, so that `import *` needs none.
_LAZY = {
    "CassandraChatMemory": "backends.cassandra.chat",
    "CassandraCheckpointer": "backends.cassandra.checkpointer",
    "CassandraStore": "store.cassandra",
    "PostgresChatMemory": "backends.postgres.chat",
    "PostgresCheckpointer": "backends.postgres.checkpointer",
    "RecentMessagesMiddleware": "history.middleware",
    "SqliteChatMemory": "backends.sqlite.chat",
    "SqliteCheckpointer": "backends.sqlite.checkpointer",
}

if TYPE_CHECKING:
    from langgraph_nappai.backends.cassandra.chat import CassandraChatMemory
    from langgraph_nappai.backends.cassandra.checkpointer import CassandraCheckpointer
    from langgraph_nappai.backends.postgres.chat import PostgresChatMemory as PostgresChatMemory
    from langgraph_nappai.backends.postgres.checkpointer import (
        PostgresCheckpointer as PostgresCheckpointer,
    )
    from langgraph_nappai.backends.sqlite.chat import SqliteChatMemory
    from langgraph_nappai.backends.sqlite.checkpointer import SqliteCheckpointer
    from langgraph_nappai.history.middleware import (
        RecentMessagesMiddleware as RecentMessagesMiddleware,
    )
    from langgraph_nappai.store.cassandra import CassandraStore
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
        except ImportError as error:
            if name.startswith("Postgres"):
                error.add_note('pip install "langgraph-nappai[postgres]"')
            raise

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "CassandraChatMemory",
    "CassandraCheckpointer",
    "CassandraCredential",
    "CassandraStore",
    "ChatHistory",
    "CopyReport",
    "ExactSerializer",
    "Health",
    "InMemoryChatMemory",
    "InMemoryCheckpointer",
    "MissingCheckpointError",
    "MissingStateError",
    "NamedStateError",
    "NappaiError",
    "OperationStatus",
    "ResumeError",
    "SqliteChatMemory",
    "SqliteCheckpointer",
    "StateResult",
    "Step",
    "StorageError",
    "TakeOverReport",
    "Task",
    "ThreadBusyError",
    "ThreadDeletedError",
    "ThreadInfo",
    "ThreadLimitError",
    "TimedMessage",
    "UnreadableMessageError",
    "acopy_threads",
    "copy_threads",
    "recent_messages",
]
