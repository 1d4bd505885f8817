"""The checkpointer for services that have PostgreSQL."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.postgres import schema as layout
from langgraph_nappai.backends.postgres.database import Database
from langgraph_nappai.backends.postgres.pools import Source
from langgraph_nappai.backends.sql.backend import SqlBackend
from langgraph_nappai.backends.sql.statements import Dialect, Statements
from langgraph_nappai.checkpoint.metadata import SECRET_NAMES
from langgraph_nappai.checkpoint.turns import DEFAULT_TIMEOUT
from langgraph_nappai.checkpointer import INDEXED_METADATA, Checkpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.mirror.mirror import HistoryFactory

_STOCK_TABLES = (
    "SELECT attrelid::regclass::text FROM pg_attribute WHERE attname = 'checkpoint_ns' "
    "AND attrelid IN (to_regclass('{}'), to_regclass('{}'), to_regclass('{}')) "
    "AND has_table_privilege(attrelid, 'SELECT') ORDER BY length(attrelid::regclass::text)"
)


class PostgresCheckpointer(Checkpointer):
    """A checkpointer on PostgreSQL, so that any worker can resume any thread.

    It needs the `postgres` extra, and connects on first use. Arguments not listed here are as for
    `InMemoryCheckpointer`.

    Args:
        url_or_pool: A URL, a key-value string, or a pool of psycopg that stays the caller's,
            blocking or async. For a string it opens a pool of up to 10 connections.
        schema: Created if missing. By default the tables are in the role's own.
        table_prefix: How the names of its three tables begin. They are created if missing.
    """

    def __init__(
        self,
        url_or_pool: Source,
        schema: str | None = None,
        table_prefix: str = "nappai",
        *,
        serde: SerializerProtocol | None = None,
        history: HistoryFactory | None = None,
        messages_key: str = "messages",
        keep_last: inputs.Count | None = None,
        ttl: inputs.Duration | None = None,
        busy_timeout: inputs.Duration | None = DEFAULT_TIMEOUT,
        secret_names: Iterable[str] = SECRET_NAMES,
        indexed_metadata: Iterable[str] = INDEXED_METADATA,
        _read_only: bool = False,
    ) -> None:
        names = layout.names_in(schema)
        tables = layout.checkpointer_tables(layout.clean_name(table_prefix, "table_prefix"))
        stock = map(names.of, ("checkpoints", "checkpoint_blobs", "checkpoint_writes"))
        sql = Statements(
            Dialect(
                now=layout.NOW,
                tables=[names.of(table.name) for table in tables],
                stock_saver="PostgresSaver",
                stock_tables=_STOCK_TABLES.format(*stock),
            )
        )
        self._database = Database(url_or_pool, names, tables, sql.sweep, _read_only)
        backend = SqlBackend(
            self._database,
            sql,
            inputs.seconds(ttl, "ttl") or 0,
            inputs.names(indexed_metadata, "indexed_metadata"),
            keeps_last=not inputs.is_blank(keep_last),
        )
        super().__init__(
            backend,
            serde=serde,
            history=history,
            messages_key=messages_key,
            keep_last=keep_last,
            busy_timeout=busy_timeout,
            secret_names=secret_names,
        )

    def schema_sql(self) -> str:
        """The SQL that creates the tables, for a DBA. This does no I/O."""
        return self._database.schema_sql()
