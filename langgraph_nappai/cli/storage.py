"""The options that say where the data is, and opening what they name."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import typer
from langgraph.checkpoint.serde.base import SerializerProtocol

import langgraph_nappai as nappai
from langgraph_nappai.backends.cassandra.connection.credential import CassandraCredential
from langgraph_nappai.backends.sqlite.chat import SqliteChatMemory
from langgraph_nappai.backends.sqlite.checkpointer import SqliteCheckpointer
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.secrets import without_passwords
from langgraph_nappai.core.steps import run
from langgraph_nappai.history.memory import ChatMemory

_POSTGRES = re.compile(
    r"\s*(postgres(ql)?(\+\w+)?://|(host|hostaddr|port|dbname|user|password|service)\s*=)", re.I
)
_CASSANDRA = re.compile(r"\s*cassandra(?::(?:(?://)?([\w\"]*)(?:\.([\w\"]+))?)?)?\s*", re.I)
_NOT_A_PATH = re.compile(r"://|^\s*(cassandra:|\w+\s*=)", re.IGNORECASE)

_option = partial(typer.Option, rich_help_panel="Storage", show_default=False)
_cassandra = partial(typer.Option, rich_help_panel="Cassandra", show_default=False)


class NoTablesError(StorageError):
    """A place holds no threads."""


@dataclass(frozen=True)
class Storage:
    """Each field is an option of every command."""

    sqlite: Annotated[
        str | None, _option(metavar="FILE", help="Use this file instead of Cassandra.")
    ] = None
    postgres: Annotated[
        str | None, _option(metavar="URL", help="Use this database instead of Cassandra.")
    ] = None
    schema: Annotated[str | None, _option(help="On PostgreSQL. Default: the role's.")] = None
    chat_sqlite: Annotated[
        str | None, _option(metavar="FILE", help="The file of the transcripts, if it is another.")
    ] = None
    store_sqlite: Annotated[
        str | None, _option(metavar="FILE", help="The file of the store, if it is another.")
    ] = None
    indexed_metadata: Annotated[
        str, _option(metavar="KEYS", help="The application's, with commas. Default: user_id.")
    ] = "user_id"
    ttl: Annotated[
        str | None, _option(metavar="SECONDS", help="The application's, for copy and reindex.")
    ] = None
    chat_ttl: Annotated[
        str | None, _option(metavar="SECONDS", help="The chat memory's, for copy.")
    ] = None
    messages_key: Annotated[str, _option(help="The application's, for copy.")] = "messages"
    keyspace: Annotated[str | None, _cassandra(help="Default: from the environment.")] = None
    table_prefix: Annotated[str, _option(help="Default: nappai.")] = "nappai"
    chat_table: Annotated[str | None, _option(help="Default: that of the chat memory's class.")] = (
        None
    )
    cluster_kwargs: Annotated[
        str | None, _cassandra(metavar="JSON", help="Arguments for the driver.")
    ] = None
    tls: Annotated[bool, _cassandra("--tls", help="Encrypt the connection.")] = False
    ca_file: Annotated[str | None, _cassandra(help="The authority of the servers.")] = None
    cert_file: Annotated[str | None, _cassandra(help="The client's certificate.")] = None
    key_file: Annotated[str | None, _cassandra(help="Its private key.")] = None
    server_name: Annotated[str | None, _cassandra(help="The name in their certificates.")] = None

    def __post_init__(self) -> None:
        if self.sqlite is not None and self.postgres is not None:
            raise ValueError("give either --sqlite or --postgres")

    def __str__(self) -> str:
        if self.postgres is not None:
            tables = ".".join(filter(None, (self.schema, self.table_prefix.strip())))
            return f"{without_passwords(self.postgres.strip(), [self.postgres])} ({tables})"
        if self.sqlite is not None:
            return str(Path(self.sqlite).expanduser().resolve())
        keyspace = self.keyspace or self._credential().keyspace or ""
        return f"cassandra:{keyspace.strip()}.{self.table_prefix.strip()}"

    def at(self, location: str | None) -> Self:
        """The storage that `--from` or `--to` names. The other options carry over."""
        if location is None:
            return self
        elsewhere = replace(self, sqlite=None, postgres=None, chat_sqlite=None, store_sqlite=None)
        if _POSTGRES.match(location):
            return replace(elsewhere, postgres=location)
        if found := _CASSANDRA.fullmatch(location):
            keyspace, prefix = found[1] or self.keyspace, found[2] or self.table_prefix
            return replace(elsewhere, keyspace=keyspace, table_prefix=prefix)
        if _NOT_A_PATH.search(location):  # not echoed, as it may hold a password
            raise ValueError("name a file, cassandra:KEYSPACE or a postgresql:// URL")
        return replace(elsewhere, sqlite=location)

    def checkpointer(self, read_only: bool = True, **options: Any) -> Checkpointer:
        options |= {
            "indexed_metadata": self.indexed_metadata,
            "ttl": self.ttl,
            "_read_only": read_only,
        }
        if self.sqlite is not None:
            return SqliteCheckpointer(self.sqlite, **options)
        options["table_prefix"] = self.table_prefix
        if self.postgres is not None:
            return nappai.PostgresCheckpointer(self.postgres, self.schema, **options)
        return nappai.CassandraCheckpointer(**self.cluster(), **options)

    def memory(self, read_only: bool = True, **options: Any) -> ChatMemory:
        options |= {"ttl": self.chat_ttl, "_read_only": read_only}
        if (file := self._chat_file()) is not None:
            return SqliteChatMemory(file, **options)
        options |= self._chat_table()
        if self.postgres is not None:
            return nappai.PostgresChatMemory(self.postgres, self.schema, **options)
        return nappai.CassandraChatMemory(**self.cluster(), **options)

    def has_checkpoints(self) -> bool:
        with self.checkpointer() as saver:
            return run(saver.threads.backend.has_tables())

    def has_transcripts(self) -> bool:
        """It is an error if a chat table or file was named and is not there."""
        file = self._chat_file()
        with self.memory() as memory:
            found = run(memory.backend.has_tables())
        if not found and (named := self.chat_sqlite or (file is None and self.chat_table)):
            raise StorageError(f"{named} holds no transcripts: its tables are missing")
        return found

    @contextmanager
    def open(
        self, serde: SerializerProtocol, *, read_only: bool = True, transcripts: bool = False
    ) -> Iterator[tuple[Checkpointer, ChatMemory | None]]:
        """What exists already. With `transcripts`, the chat memory too, if there is one."""
        if not self.has_checkpoints():
            raise NoTablesError(f"{self} has no tables of a langgraph_nappai checkpointer")
        with self.create(serde, read_only, transcripts and self.has_transcripts()) as opened:
            yield opened

    @contextmanager
    def create(
        self, serde: SerializerProtocol, read_only: bool, transcripts: bool
    ) -> Iterator[tuple[Checkpointer, ChatMemory | None]]:
        with ExitStack() as stack:
            memory = (
                stack.enter_context(self.memory(read_only, serde=serde)) if transcripts else None
            )
            saver = self.checkpointer(
                read_only, serde=serde, history=memory, messages_key=self.messages_key
            )
            yield stack.enter_context(saver), memory

    def postgres_connection(self) -> Any:
        """For LangGraph's own classes, which have no argument for a schema."""
        import psycopg

        from langgraph_nappai.backends.postgres import pools, schema

        connection = psycopg.connect(
            pools.as_conninfo(self.postgres or ""), autocommit=True, prepare_threshold=None
        )
        if name := schema.names_in(self.schema).schema:
            connection.execute(f'SET search_path = "{name}"')
        return connection

    def statements(self) -> str:
        """Those that create the tables. Where no credential is given, an unused one stands in."""
        if self.sqlite is not None:
            raise ValueError("schema is for a server; an SQLite file gets its tables on first use")
        if self.postgres is not None:
            place = self.postgres, self.schema
            tables = nappai.PostgresCheckpointer(*place, self.table_prefix).schema_sql()
            chat = nappai.PostgresChatMemory(*place, **self._chat_table()).schema_sql()
            return f"{tables}\n\n{chat}"
        keyspace = self.keyspace or os.environ.get("CASSANDRA_KEYSPACE")
        unused = CassandraCredential(
            "unused.invalid", keyspace=keyspace or os.environ.get("ASTRA_DB_KEYSPACE")
        )
        if unused.keyspace is None:
            raise ValueError("give --keyspace, or set CASSANDRA_KEYSPACE")
        saver = nappai.CassandraCheckpointer(unused, table_prefix=self.table_prefix)
        memory = nappai.CassandraChatMemory(unused, **self._chat_table())
        return f"{saver.schema_cql()}\n\n{memory.schema_cql()}"

    def _chat_table(self) -> dict[str, Any]:
        return {"table_name": self.chat_table} if self.chat_table else {}

    def _chat_file(self) -> str | None:
        return self.sqlite if self.chat_sqlite is None else self.chat_sqlite

    def _credential(self) -> CassandraCredential:
        names = ("tls", "ca_file", "cert_file", "key_file", "server_name")
        try:
            return CassandraCredential.from_env(**{name: getattr(self, name) for name in names})
        except ValueError as error:
            raise ValueError(
                f"without --sqlite FILE or --postgres URL this uses Cassandra: {error}"
            ) from None

    def cluster(self) -> dict[str, Any]:
        given = {"keyspace": self.keyspace, "cluster_kwargs": self.cluster_kwargs}
        return {"connection": self._credential(), **given}
