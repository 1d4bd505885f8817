"""The checkpointer for many processes."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.cassandra import statements
from langgraph_nappai.backends.cassandra.backend import CassandraBackend
from langgraph_nappai.backends.cassandra.connection import database as db
from langgraph_nappai.backends.cassandra.connection.cluster_args import ClusterKwargs
from langgraph_nappai.backends.cassandra.connection.schema import clean_prefix
from langgraph_nappai.backends.cassandra.connection.times import ttl_seconds
from langgraph_nappai.checkpoint.metadata import SECRET_NAMES
from langgraph_nappai.checkpoint.turns import DEFAULT_TIMEOUT
from langgraph_nappai.checkpointer import INDEXED_METADATA, Checkpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.mirror.mirror import HistoryFactory


class CassandraCheckpointer(Checkpointer):
    """A checkpointer on Cassandra or Astra DB, so that any worker can resume any thread.

    It connects on first use. Arguments not listed here are as for `InMemoryCheckpointer`.

    Args:
        connection: A credential, a driver `Session` that stays the caller's, or None for the
            session of `cassio.init()`.
        keyspace: It must exist. By default the connection's.
        table_prefix: How the names of its four tables begin. They are created if missing.
        cluster_kwargs: Arguments for the driver's `Cluster`, as objects or as plain JSON.
    """

    def __init__(
        self,
        connection: db.Connection = None,
        keyspace: str | None = None,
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
        cluster_kwargs: ClusterKwargs = None,
        _read_only: bool = False,
    ) -> None:
        tables = statements.tables(clean_prefix(table_prefix))
        self._database = db.Database(
            connection, keyspace, cluster_kwargs, tables, statements.STATEMENTS, _read_only
        )
        backend = CassandraBackend(
            self._database,
            ttl_seconds(ttl, lifetimes=2),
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

    def schema_cql(self) -> str:
        """The CQL that creates the tables, for a DBA. This does no I/O."""
        return self._database.schema_cql()
