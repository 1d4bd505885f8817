"""Opening the long-term store of a place: ours on Cassandra, and elsewhere LangGraph's own."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from langgraph.checkpoint.serde.base import SerializerProtocol

import langgraph_nappai as nappai
from langgraph_nappai.cli.storage import Storage
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.store.items import Items
from langgraph_nappai.store.records import Namespace
from langgraph_nappai.transfer.stores import PostgresItems, SqliteItems


@contextmanager
def open_store(storage: Storage, serde: SerializerProtocol, read_only: bool) -> Iterator[Items]:
    if (file := storage.store_sqlite or storage.sqlite) is not None:
        path = Path(file).expanduser().resolve()
        if read_only and not path.is_file():
            raise StorageError(f"{path} does not exist")
        uri = f"{path.as_uri()}?mode={'ro' if read_only else 'rwc'}"
        with closing(sqlite3.connect(uri, timeout=30, uri=True)) as db:
            yield SqliteItems(db, serde)
    elif storage.postgres is not None:
        with storage.postgres_connection() as connection:
            yield PostgresItems(connection)
    else:
        with nappai.CassandraStore(
            **storage.cluster(),
            table_prefix=storage.table_prefix,
            serde=serde,
            _read_only=read_only,
        ) as store:
            yield store.stored_items


def has_store(storage: Storage, serde: SerializerProtocol) -> bool:
    with open_store(storage, serde, read_only=True) as items:
        return items.exist()


@contextmanager
def existing_store(storage: Storage, serde: SerializerProtocol, read_only: bool) -> Iterator[Items]:
    if not has_store(storage, serde):
        place = storage.store_sqlite or storage
        raise StorageError(f"{place} has no tables of a store; see --store-sqlite")
    with open_store(storage, serde, read_only) as items:
        yield items


def parse_namespaces(given: list[str] | None) -> list[Namespace]:
    """A namespace that lies in another is left out."""
    found = {tuple(label.strip() for label in text.split(".")) for text in given or ()}
    if any("" in one for one in found):
        raise ValueError("--namespace takes labels with dots between them, such as memories.ana")
    return sorted(one for one in found if not any(one[:n] in found for n in range(len(one))))


def count_items(items: Items, namespaces: list[Namespace]) -> int:
    counts = {".".join(one): len(items.times(one)) for one in namespaces}
    for name, count in counts.items():
        if not count and any(mark in name for mark in "/,*("):
            raise ValueError(
                f"nothing is stored under {name!r}: "
                "--namespace takes labels with dots between them, and no wildcard"
            )
    return sum(counts.values())
