"""The checkpointer for many processes."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai import inputs
from langgraph_nappai.cassandra import layout
from langgraph_nappai.cassandra.checkpoints import CassandraStorage
from langgraph_nappai.cassandra.cluster_args import ClusterKwargs
from langgraph_nappai.cassandra.database import Connection, Database, ttl_seconds
from langgraph_nappai.cassandra.schema import LONGEST_NAME, clean_name
from langgraph_nappai.checkpoint.checkpointer import Checkpointer
from langgraph_nappai.checkpoint.metadata import SECRET_NAMES
from langgraph_nappai.history.mirror import HistoryFactory, Mirror


class CassandraCheckpointer(Checkpointer):
    """A checkpointer on Cassandra or Astra DB, so that any worker can resume any thread.

    It connects on first use. Arguments not listed here are as for `InMemoryCheckpointer`.

    Args:
        connection: A credential, a driver `Session` that stays the caller's, or None for the
            session of `cassio.init()`.
        keyspace: It must exist. By default the connection's.
        table_prefix: How the names of its five tables begin. They are created if missing.
        cluster_kwargs: Arguments for the driver's `Cluster`, as objects or as plain JSON.
    """

    def __init__(
        self,
        connection: Connection = None,
        keyspace: str | None = None,
        table_prefix: str = "nappai",
        *,
        serde: SerializerProtocol | None = None,
        history: HistoryFactory | None = None,
        messages_key: str = "messages",
        keep_last: inputs.Count | None = None,
        ttl: inputs.Duration | None = None,
        secret_names: Iterable[str] = SECRET_NAMES,
        cluster_kwargs: ClusterKwargs = None,
    ) -> None:
        tables = layout.tables(clean_name(table_prefix, "table_prefix", LONGEST_NAME - 8))
        self._database = Database(connection, keyspace, cluster_kwargs, tables, layout.STATEMENTS)
        storage = CassandraStorage(
            self._database, ttl_seconds(ttl, lifetimes=2), not inputs.is_blank(keep_last)
        )
        mirror = None if history is None else Mirror(history, messages_key, storage)
        super().__init__(
            storage, serde=serde, mirror=mirror, keep_last=keep_last, secret_names=secret_names
        )

    def schema_cql(self) -> str:
        """The CQL that creates the tables, for a DBA. This does no I/O."""
        return self._database.schema_cql()
