"""Chat transcripts in an SQLite file."""

from __future__ import annotations

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.sql.chat import ChatStatements, SqlChatBackend
from langgraph_nappai.backends.sqlite.database import NOW, Database, FilePath, Schema
from langgraph_nappai.core import inputs
from langgraph_nappai.history.memory import ChatMemory

_COLUMNS = "at INTEGER, session TEXT, time INTEGER, id BLOB, body TEXT, UNIQUE (session, time, id)"
_CLEARS = "at INTEGER, session TEXT UNIQUE"
_TABLES = {"nappai_messages": _COLUMNS, "nappai_marks": _COLUMNS, "nappai_clears": _CLEARS}
STATEMENTS = ChatStatements(NOW, [*_TABLES])
SCHEMA = Schema("chat", 1, _TABLES, STATEMENTS.sweep)


class SqliteChatMemory(ChatMemory):
    """A factory of chat histories in a file, which may be a checkpointer's. It opens on first use.

    Args:
        path: The file, which is created if missing. Its folder must exist.
        serde: An `EncryptedSerializer` encrypts the messages. By default the memory takes the key
            of the checkpointer that it is given to, if that has one.
        ttl: How long each message lives after it is written.
        skip_unreadable: Log and skip a row that is not a message, instead of raising.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        serde: SerializerProtocol | None = None,
        ttl: inputs.Duration | None = None,
        skip_unreadable: bool = False,
        _read_only: bool = False,
    ) -> None:
        database, seconds = Database(path, SCHEMA, _read_only), inputs.seconds(ttl, "ttl")
        super().__init__(SqlChatBackend(database, STATEMENTS, seconds or 0), skip_unreadable, serde)
