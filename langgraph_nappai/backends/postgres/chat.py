"""Chat transcripts on PostgreSQL."""

from __future__ import annotations

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.postgres import schema as layout
from langgraph_nappai.backends.postgres.database import Database
from langgraph_nappai.backends.postgres.pools import Source
from langgraph_nappai.backends.sql.chat import ChatStatements, SqlChatBackend
from langgraph_nappai.core import inputs
from langgraph_nappai.history.memory import ChatMemory


class PostgresChatMemory(ChatMemory):
    """A factory of chat histories on PostgreSQL. It connects on first use.

    Args:
        url_or_pool: As for `PostgresCheckpointer`.
        schema: Created if missing. By default the tables are in the role's own.
        table_name: Created if missing, with two more whose names end in `_marks` and `_clears`.
        serde: An `EncryptedSerializer` encrypts the messages. By default the memory takes the key
            of the checkpointer that it is given to, if that has one.
        ttl: How long each message lives after it is written.
        skip_unreadable: Log and skip a row that is not a message, instead of raising.
    """

    def __init__(
        self,
        url_or_pool: Source,
        schema: str | None = None,
        table_name: str = "nappai_messages",
        *,
        serde: SerializerProtocol | None = None,
        ttl: inputs.Duration | None = None,
        skip_unreadable: bool = False,
        _read_only: bool = False,
    ) -> None:
        names = layout.names_in(schema)
        tables = layout.chat_tables(layout.clean_name(table_name, "table_name"))
        sql = ChatStatements(layout.NOW, [names.of(table.name) for table in tables])
        self._database = Database(url_or_pool, names, tables, sql.sweep, _read_only)
        backend = SqlChatBackend(self._database, sql, inputs.seconds(ttl, "ttl") or 0)
        super().__init__(backend, skip_unreadable, serde)

    def schema_sql(self) -> str:
        """The SQL that creates the tables, for a DBA. This does no I/O."""
        return self._database.schema_sql()
