"""`CassandraStore` beside `PostgresStore` with pgvector, and `InMemoryStore`."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from langgraph.store.base import BaseStore, PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import PostgresStore

from benchmarks import report
from langgraph_nappai import CassandraStore
from tests.support.tables import Keyspace

DIMS = 1536
SIZES = (100, 2000, 20_000)
QUERIES = [str(-number) for number in range(1, 6)]


@functools.lru_cache(maxsize=1000)
def vector_of(text: str) -> list[float]:
    return np.random.default_rng(int(text) + 1000).normal(size=DIMS).tolist()


def embed(texts: Sequence[str]) -> list[list[float]]:
    return [vector_of(text) for text in texts]


INDEX = {"dims": DIMS, "embed": embed, "fields": ["text"]}


def main(keyspace: Keyspace, postgres: str) -> None:
    def new_worker() -> CassandraStore:
        store = CassandraStore(keyspace.session, keyspace.name, "bench", index=INDEX)
        store.get(("connect",), "now")
        return store

    # "flat" builds no approximate index, so that all three do the same, exact, search.
    exact = INDEX | {"ann_index_config": {"kind": "flat"}}
    with PostgresStore.from_conn_string(postgres, index=exact) as theirs, new_worker() as ours:
        theirs.setup()
        stores = [ours, theirs, InMemoryStore(index=INDEX)]
        rows = [row for size in SIZES for row in measure(size, stores, new_worker)]
        rows.append(beside_hnsw(ours, theirs))
    header = ["Items", "Work", "`CassandraStore`", "`PostgresStore`", "`InMemoryStore`"]
    report.table("The store", header, rows)


def beside_hnsw(ours: CassandraStore, theirs: PostgresStore) -> list[str]:
    """With the approximate index that `PostgresStore` builds by default, here built last."""
    theirs.conn.execute("SET maintenance_work_mem = '1GB'")
    theirs.conn.execute("CREATE INDEX ON store_vectors USING hnsw (embedding vector_cosine_ops)")
    theirs.conn.execute("ANALYZE")

    def tops(store: BaseStore) -> set[tuple[str, str]]:
        namespace = ("memories", f"user{SIZES[-1]}")
        return {(one, item.key) for one in QUERIES for item in store.search(namespace, query=one)}

    recall = len(tops(ours) & tops(theirs)) / len(tops(ours))
    runs = (functools.partial(report.timed, functools.partial(tops, one)) for one in (ours, theirs))
    taken = [seconds / len(QUERIES) for seconds in report.medians(9, *runs)]
    work = f"A repeated search, where Postgres uses HNSW and finds {recall:.0%} of the top 10"
    return [f"{SIZES[-1]:,}", work, *report.beside(report.duration, *taken), ""]


def measure(
    size: int, stores: list[BaseStore], new_worker: Callable[[], CassandraStore]
) -> list[list[str]]:
    namespace, fill = ("memories", f"user{size}"), [0.0] * len(stores)
    for start in range(0, size, 100):
        texts = [str(number) for number in range(start, start + 100)]
        embed(texts)  # so that no store pays for the stand-in model
        ops = [PutOp(namespace, text, {"text": text, "note": "x" * 200}) for text in texts]
        for place, store in enumerate(stores):
            fill[place] += report.timed(functools.partial(store.batch, ops)) * 100 / size
    stores[1].conn.execute("ANALYZE")
    queries = itertools.cycle(QUERIES)

    def top(store: BaseStore, query: str | None = None) -> list[str]:
        return [item.key for item in store.search(namespace, query=query or next(queries))]

    for query in QUERIES:
        found = [top(store, query) for store in stores]
        assert found[0] == found[1] == found[2], f"the top 10 differ: {found}"

    def each(work: Callable[[BaseStore], object], times: int, rounds: int = 9) -> list[float]:
        runs = (functools.partial(report.timed, lambda s=s: work(s), times) for s in stores)
        return report.medians(rounds, *runs)

    def first_search() -> float:
        with new_worker() as store:
            return report.timed(lambda: top(store))

    def put(store: BaseStore) -> None:
        store.put(namespace, "0", {"text": "0"})

    times = max(1, 2000 // size)
    if size == SIZES[0]:  # the server's code is not yet compiled
        for _ in range(1000):
            put(stores[0])
            top(stores[0])
    repeated = each(top, times)
    figures = {
        "A repeated search": repeated,
        "A worker's first search": [*report.medians(5, first_search), *repeated[1:]],
        "A put, then a search": each(lambda store: (put(store), top(store)), times),
    }
    if size == SIZES[0]:
        figures |= {
            "A get": each(lambda store: store.get(namespace, "1"), 50)[:2],
            "A put": each(put, 20)[:2],
        }
    if size == SIZES[1]:
        figures["A batch of 100 puts"] = fill[:2]
    return [
        [f"{size:,}", work, *report.beside(report.duration, *taken), ""][:5]
        for work, taken in figures.items()
    ]
