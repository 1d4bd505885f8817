"""The store that users see: it checks a batch, embeds its texts, then reads, then writes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    InvalidNamespaceError,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)

from langgraph_nappai.backends.cassandra.connection import database as db
from langgraph_nappai.backends.cassandra.connection.cluster_args import ClusterKwargs
from langgraph_nappai.backends.cassandra.connection.schema import clean_prefix
from langgraph_nappai.core import inputs
from langgraph_nappai.core.clock import date_of, ticks_at
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import DONE, Closing, Steps, arun, outcome, run, together, twins
from langgraph_nappai.format.serializer import DEFAULT, checked
from langgraph_nappai.store import checks, cleaning, reading, table, writing
from langgraph_nappai.store.backup import CassandraItems
from langgraph_nappai.store.cache import Cache
from langgraph_nappai.store.listing import Listings
from langgraph_nappai.store.namespaces import list_namespaces
from langgraph_nappai.store.records import VALUE, Entry, slot_of
from langgraph_nappai.store.search import Search
from langgraph_nappai.store.shield import shielded

if TYPE_CHECKING:
    from langgraph_nappai.store.embedding import Embedder, Vectors

_LONGEST_CLOSE = 10  # seconds to wait for a write


class CassandraStore(BaseStore, Closing):
    """LangGraph's long-term memory on Cassandra or Astra DB, to pass as `store=`.

    It has every method of `BaseStore`, blocking and async, and connects on first use.

    Args:
        connection: A credential, a driver `Session` that stays the caller's, or None for the
            session of `cassio.init()`.
        keyspace: It must exist. By default the connection's.
        table_prefix: The table is `<table_prefix>_store`. It is created if missing.
        serde: An `EncryptedSerializer` encrypts values and vectors. Namespaces and keys stay plain.
        index: Turns on semantic search, with LangGraph's `dims`, `embed` and `fields`.
            It needs the `search` extra.
        ttl: LangGraph's `default_ttl`, in minutes, and `refresh_on_read`.
        cache_bytes: The most that this object keeps in RAM of what searches have read.
        max_vectors: A search that would score more vectors than this is refused.
        cluster_kwargs: Arguments for the driver's `Cluster`, as objects or as plain JSON.
    """

    supports_ttl = True

    def __init__(
        self,
        connection: db.Connection = None,
        keyspace: str | None = None,
        table_prefix: str = "nappai",
        *,
        serde: SerializerProtocol | None = None,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        cache_bytes: inputs.Count = 256 * 1024 * 1024,
        max_vectors: inputs.Count = 30_000,
        cluster_kwargs: ClusterKwargs = None,
        _read_only: bool = False,
    ) -> None:
        tables = table.tables(clean_prefix(table_prefix))
        self._database = db.Database(
            connection, keyspace, cluster_kwargs, tables, table.STATEMENTS, _read_only
        )
        self.serde = checked(serde) or DEFAULT
        self._embedder = _embedder(index) if index else None
        self._max_vectors = inputs.count(max_vectors, "max_vectors", least=1)
        # Values have their own share, so that paging through files does not push out the vectors.
        cache_bytes = inputs.count(cache_bytes, "cache_bytes")
        self._cache, self._values = Cache(cache_bytes * 7 // 8), Cache(cache_bytes // 8)
        self._listings = Listings(self._database, self._cache)
        self.stored_items = CassandraItems(self._database, self._listings, self.serde)
        self._unfinished: set[Future[Any]] = set()  # writes whose caller was cancelled
        self.ttl_config = checks.ttl_config(ttl) if ttl else None
        # LangGraph's own stores have these two, and libraries look for them.
        self.index_config = index or None
        self.embeddings = self._embedder.embeddings if self._embedder else None

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Run operations together. Reads come before writes, and a key's last put wins.

        If an operation is refused or the embedder fails, nothing is stored.
        """
        return run(self._batch(ops))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """The async form of `batch`."""
        return await arun(self._batch(ops))

    def _delete_namespace(self, prefix: tuple[str, ...]) -> Steps[None]:
        """Delete every item in this namespace and in all below it. It must not be empty."""
        if not (prefix := checks.namespace(prefix)):
            raise InvalidNamespaceError("delete_namespace refuses an empty prefix, which means all")
        if "*" in prefix and not (yield from self._listings.under(prefix, None)):
            raise InvalidNamespaceError(
                f"'*' is no wildcard in delete_namespace, and nothing is stored under {prefix}"
            )
        yield from cleaning.erase(self._database, prefix)

    delete_namespace, adelete_namespace = twins(_delete_namespace)

    def schema_cql(self) -> str:
        """The CQL that creates the table, for a DBA. This does no I/O."""
        return self._database.schema_cql()

    def _close(self) -> Steps[None]:
        for write in self._unfinished.copy():
            with suppress(StorageError, TimeoutError):
                yield from outcome(write, _LONGEST_CLOSE)
        yield from self._database.close()
        self._cache.clear()
        self._values.clear()

    def _batch(self, given: Iterable[Op]) -> Steps[list[Result]]:
        ops = [checks.operation(op) for op in given]
        puts = {(op.namespace, op.key): self._change(op) for op in ops if isinstance(op, PutOp)}
        changes = list(puts.values())
        queries: dict[str, Vectors] = {}
        if self._embedder:
            changes = yield from self._embedder.with_vectors(changes)
            texts = (op.query for op in ops if isinstance(op, SearchOp) and op.query)
            queries = yield from self._embedder.queries(texts)

        def answer(op: Op) -> Steps[Result]:
            if isinstance(op, SearchOp):
                return self._search(op, queries.get(op.query or ""))
            if isinstance(op, ListNamespacesOp):
                return list_namespaces(self._database, self._listings, op)
            return DONE

        gets = self._get([op for op in ops if isinstance(op, GetOp)])
        items, *answers = yield from together([gets, *map(answer, ops)])
        if changes:  # a write that stopped halfway could leave an item out of the directory
            yield from shielded(writing.apply(self._database, changes), self._unfinished)
        got = iter(items)
        return [
            next(got) if isinstance(op, GetOp) else one
            for op, one in zip(ops, answers, strict=True)
        ]

    def _change(self, op: PutOp) -> writing.Change:
        if op.value is None:
            return writing.Change(op.namespace, op.key, None)
        value = checks.to_json(op.value, op.key)
        texts = self._embedder.texts(value, op.index) if self._embedder else []
        if len(texts) > self._max_vectors:
            raise ValueError(
                f"item {op.key!r} would have {len(texts):,} vectors, "
                f"and max_vectors is {self._max_vectors:,}"
            )
        ttl = max(1, round(op.ttl * 60_000_000)) if op.ttl else 0
        return writing.Change(op.namespace, op.key, value, ttl, texts, serde=self.serde)

    def _get(self, ops: list[GetOp]) -> Steps[list[Item | None]]:
        if not ops:
            return []
        places = [(op.namespace, slot_of(op.key)) for op in ops]
        found = yield from reading.read(self._database, places, VALUE)
        records = [found.get(place) for place in places]
        read = [one.entry for op, one in zip(ops, records, strict=True) if one and op.refresh_ttl]
        yield from writing.refresh(self._database, read, are_current=True)
        return [
            Item(**_fields(one.entry, one.open(VALUE, self.serde))) if one else None
            for one in records
        ]

    def _search(self, op: SearchOp, query: Vectors | None) -> Steps[list[SearchItem]]:
        ranking = None
        if query is not None:
            from langgraph_nappai.store.ranking import Ranking

            ranking = Ranking(self._database, self.serde, self._cache, query)
        most_vectors = self._max_vectors if ranking else None
        listings = yield from self._listings.under(op.namespace_prefix, most_vectors)
        search = Search(self._database, self.serde, self._cache, self._values, op, ranking)
        hits = yield from search.page(listings)
        if op.refresh_ttl:
            yield from writing.refresh(
                self._database, (hit.entry for hit in hits), are_current=False
            )
        return [SearchItem(**_fields(hit.entry, hit.value), score=hit.score) for hit in hits]


def _embedder(index: IndexConfig) -> Embedder:
    try:
        from langgraph_nappai.store.embedding import Embedder
    except ImportError as error:
        raise ImportError("index= needs NumPy: pip install 'langgraph-nappai[search]'") from error
    return Embedder(index)


def _fields(entry: Entry, value: bytes) -> dict[str, Any]:
    return {
        "namespace": entry.namespace,
        "key": entry.key,
        "value": json.loads(value),
        "created_at": date_of(ticks_at(entry.created)),
        "updated_at": date_of(ticks_at(entry.updated)),
    }
