"""The options that say where the data is, and opening what they name."""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import typer
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.cassandra.connection.credential import CassandraCredential
from langgraph_nappai.backends.sqlite.chat import SqliteChatMemory
from langgraph_nappai.backends.sqlite.checkpointer import SqliteCheckpointer
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.core.steps import run
from langgraph_nappai.history.memory import ChatMemory
from langgraph_nappai.transfer.savers import check_columns

_CHAT_TABLE = "message_store"
_POSTGRES_URL = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_POSTGRES_PAIRS = re.compile(r"(host|hostaddr|port|dbname|user|password|service)\s*=")
_CASSANDRA = re.compile(r"\s*cassandra(?::(?:(?://)?([\w\"]*)(?:\.([\w\"]+))?)?)?\s*", re.I)
_NOT_A_PATH = re.compile(r"://|^\s*(cassandra:|\w+\s*=)", re.IGNORECASE)

_option = partial(typer.Option, rich_help_panel="Storage", show_default=False)
_cassandra = partial(typer.Option, rich_help_panel="Cassandra", show_default=False)


@dataclass(frozen=True)
class Storage:
    """Each field is an option of every command."""

    sqlite: Annotated[
        str | None, _option(metavar="FILE", help="Use this file instead of Cassandra.")
    ] = None
    chat_sqlite: Annotated[
        str | None, _option(metavar="FILE", help="The file of the transcripts, if it is another.")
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
    table_prefix: Annotated[str, _cassandra(help="Default: nappai.")] = "nappai"
    chat_table: Annotated[str | None, _cassandra(help="Default: message_store.")] = None
    cluster_kwargs: Annotated[
        str | None, _cassandra(metavar="JSON", help="Arguments for the driver.")
    ] = None
    tls: Annotated[bool, _cassandra("--tls", help="Encrypt the connection.")] = False
    ca_file: Annotated[str | None, _cassandra(help="The authority of the servers.")] = None
    cert_file: Annotated[str | None, _cassandra(help="The client's certificate.")] = None
    key_file: Annotated[str | None, _cassandra(help="Its private key.")] = None
    server_name: Annotated[str | None, _cassandra(help="The name in their certificates.")] = None

    def __str__(self) -> str:
        if self.sqlite is not None:
            return str(Path(self.sqlite).expanduser().resolve())
        keyspace = self.keyspace or self._credential().keyspace or ""
        return f"cassandra:{keyspace.strip()}.{self.table_prefix.strip()}"

    def at(self, location: str | None) -> Self:
        """The storage that `--from` or `--to` names. The other options carry over."""
        if location is None:
            return self
        if found := _CASSANDRA.fullmatch(location):
            keyspace, prefix = found[1] or self.keyspace, found[2] or self.table_prefix
            return replace(
                self, sqlite=None, chat_sqlite=None, keyspace=keyspace, table_prefix=prefix
            )
        if _NOT_A_PATH.search(location):  # not echoed, as it may hold a password
            raise ValueError("name a file, cassandra:KEYSPACE or, with --from, a postgresql:// URL")
        return replace(self, sqlite=location, chat_sqlite=None)

    def checkpointer(self, read_only: bool = True, **options: Any) -> Checkpointer:
        options |= {
            "indexed_metadata": self.indexed_metadata,
            "ttl": self.ttl,
            "_read_only": read_only,
        }
        if self.sqlite is not None:
            return SqliteCheckpointer(self.sqlite, **options)
        from langgraph_nappai.backends.cassandra.checkpointer import CassandraCheckpointer

        return CassandraCheckpointer(table_prefix=self.table_prefix, **self._cluster(), **options)

    def memory(self, read_only: bool = True, **options: Any) -> ChatMemory:
        options |= {"ttl": self.chat_ttl, "_read_only": read_only}
        if (file := self._chat_file()) is not None:
            return SqliteChatMemory(file, **options)
        from langgraph_nappai.backends.cassandra.chat import CassandraChatMemory

        options["table_name"] = self.chat_table or _CHAT_TABLE
        return CassandraChatMemory(**self._cluster(), **options)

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
            raise StorageError(f"{self} has no tables of a langgraph_nappai checkpointer")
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

    def schema_cql(self) -> str:
        """Only the keyspace is needed, so a credential that is never used stands in."""
        from langgraph_nappai.backends.cassandra.chat import CassandraChatMemory
        from langgraph_nappai.backends.cassandra.checkpointer import CassandraCheckpointer

        keyspace = self.keyspace or os.environ.get("CASSANDRA_KEYSPACE")
        unused = CassandraCredential(
            "unused.invalid", keyspace=keyspace or os.environ.get("ASTRA_DB_KEYSPACE")
        )
        if unused.keyspace is None:
            raise ValueError("give --keyspace, or set CASSANDRA_KEYSPACE")
        saver = CassandraCheckpointer(unused, table_prefix=self.table_prefix)
        memory = CassandraChatMemory(unused, table_name=self.chat_table or _CHAT_TABLE)
        return f"{saver.schema_cql()}\n\n{memory.schema_cql()}"

    def _chat_file(self) -> str | None:
        return self.sqlite if self.chat_sqlite is None else self.chat_sqlite

    def _credential(self) -> CassandraCredential:
        names = ("tls", "ca_file", "cert_file", "key_file", "server_name")
        try:
            return CassandraCredential.from_env(**{name: getattr(self, name) for name in names})
        except ValueError as error:
            raise ValueError(f"without --sqlite FILE this uses Cassandra: {error}") from None

    def _cluster(self) -> dict[str, Any]:
        given = {"keyspace": self.keyspace, "cluster_kwargs": self.cluster_kwargs}
        return {"connection": self._credential(), **given}


class Source(NamedTuple):
    saver: BaseCheckpointSaver[Any]
    thread_ids: list[str] | None = None  # if only these of its threads count


@contextmanager
def open_sources(
    storage: Storage, location: str | None, serde: SerializerProtocol, target: Storage
) -> Iterator[list[Source]]:
    """One of our checkpointers, one of LangGraph's savers or, where a place has both, the two."""
    text = (location or "").strip()
    if _POSTGRES_URL.match(text) or _POSTGRES_PAIRS.match(text):
        with _postgres(_POSTGRES_URL.sub("postgresql://", text), serde) as saver:
            yield [Source(saver)]
        return
    storage = storage.at(location)
    is_target = str(storage) == str(target)
    with ExitStack() as stack:
        sources, left = [], None
        if storage.sqlite is None or storage.has_checkpoints():
            ours, _ = stack.enter_context(storage.open(serde, transcripts=True))
            left = run(ours.threads.backend.left_by_other_saver())
            sources = [] if is_target else [Source(ours)]
            if is_target and not run(ours.threads.backend.other_savers_tables()):
                raise ValueError(f"the source and the target are both {target}")
        if left != []:
            stock = stack.enter_context(_langgraph_sqlite(Path(str(storage)), serde))
            sources.append(Source(stock, left))
        yield sources


@contextmanager
def _postgres(url: str, serde: SerializerProtocol) -> Iterator[BaseCheckpointSaver[Any]]:
    try:
        from langgraph.checkpoint.postgres import PostgresSaver
    except ImportError:
        raise NappaiError(
            'first pip install langgraph-checkpoint-postgres "psycopg[binary]"'
        ) from None
    with PostgresSaver.from_conn_string(url) as saver:
        saver.serde = serde
        yield saver


@contextmanager
def _langgraph_sqlite(file: Path, serde: SerializerProtocol) -> Iterator[BaseCheckpointSaver[Any]]:
    with closing(
        sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, check_same_thread=False)
    ) as db:
        columns = db.execute("SELECT name FROM pragma_table_info('checkpoints')").fetchall()
        if not columns:
            raise StorageError(f"{file} has no tables of a checkpointer")
        check_columns(columns)
        try:
            from langgraph.checkpoint.sqlite import SqliteSaver
        except ImportError:
            raise NappaiError("first pip install langgraph-checkpoint-sqlite") from None
        # The saver switches a file to WAL mode, which would fail on one that is opened read-only.
        db.set_authorizer(
            lambda _, name, *__: (
                sqlite3.SQLITE_IGNORE if name == "journal_mode" else sqlite3.SQLITE_OK
            )
        )
        yield SqliteSaver(db, serde=serde)
