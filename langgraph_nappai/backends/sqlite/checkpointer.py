"""The checkpointer for the processes of one machine."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.sql.backend import SqlBackend
from langgraph_nappai.backends.sqlite.database import Database, FilePath
from langgraph_nappai.backends.sqlite.schema import SCHEMA, STATEMENTS
from langgraph_nappai.checkpoint.metadata import SECRET_NAMES
from langgraph_nappai.checkpoint.turns import DEFAULT_TIMEOUT
from langgraph_nappai.checkpointer import INDEXED_METADATA, Checkpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.mirror.mirror import HistoryFactory


class SqliteCheckpointer(Checkpointer):
    """A checkpointer in a file, so that any process on this machine can resume any thread.

    It opens the file on first use. Arguments not listed here are as for `InMemoryCheckpointer`.

    Args:
        path: The file, which is created if missing. Its folder must exist.
    """

    def __init__(
        self,
        path: FilePath,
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
        backend = SqlBackend(
            Database(path, SCHEMA, _read_only),
            STATEMENTS,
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
