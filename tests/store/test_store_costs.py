"""Requests and bytes, counted on a real server."""

import asyncio
import gc
import tracemalloc

import pytest
from cassandra.query import BatchStatement, BatchType
from langgraph.store.base import GetOp, PutOp

from langgraph_nappai.store.records import partition_of, slot_of
from tests.support.embeddings import Letters, index, keys
from tests.support.tables import watching

NS = ("memories", "ana")


def received(requests):
    return sum(request.received for request in requests if request.is_read)


def wide(texts):
    return [[len(text)] + [1.0] * 999 for text in texts]


def test_a_get_is_one_request(worker):
    worker().put(NS, "k", {"text": "a"}, ttl=60)
    store = worker()
    for key in ("k", "absent"):
        with watching() as requests:
            store.get(NS, key)
        assert len(requests) == 1


@pytest.mark.parametrize("namespaces", [1, 100])
def test_a_batch_of_100_goes_out_together(worker, monkeypatch, namespaces):
    store = worker(index=index(model := Letters()))
    places = [((f"user{n % namespaces}",), str(n)) for n in range(100)]
    sent_at_first_wait = []

    def run_counting(steps):
        with watching() as requests:
            wait = next(steps)
            try:
                while True:
                    if requests and not sent_at_first_wait:
                        sent_at_first_wait.append(len(requests))
                    wait = steps.send(wait.blocking())
            except StopIteration as done:
                return done.value

    with watching() as requests:
        store.batch([PutOp(*place, {"text": "a" + place[1]}) for place in places])
    assert [len(texts) for texts in model.documents] == [100]
    assert len(requests) <= 6 * namespaces + 4
    monkeypatch.setattr("langgraph_nappai.store.cassandra.run", run_counting)
    with watching() as requests:
        assert all(store.batch([GetOp(*place) for place in places]))
    assert sent_at_first_wait == [len(requests)] == [max(9, namespaces)]


@pytest.mark.parametrize("users", [1000, pytest.param(100_000, marks=pytest.mark.trial)])
@pytest.mark.timeout(1800)
def test_a_users_search_costs_the_same_among_any_number_of_users(worker, users):
    def cost(first, last):
        store = worker(index=None)
        for start in range(first, last, 1000):
            some = range(start, min(last, start + 1000))
            store.batch([PutOp(("memories", f"u{n}"), "k", {"text": "a"}) for n in some])
        store = worker()
        with watching() as requests:
            assert len(store.search(NS, query="a")) == 10
        return len(requests), received(requests)

    worker().batch([PutOp(NS, str(n), {"text": "a"}) for n in range(20)])
    assert cost(0, 100) == cost(100, users)


@pytest.mark.parametrize("files", [600, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("wanted", [None, {"kind": "file"}])
def test_paging_reads_each_value_about_once(worker, files, wanted):
    store = worker(index=None, cache_bytes=files * 4000)  # too small for the values
    value = {"kind": "file", "content": "x" * 20_000}
    store.batch([PutOp(NS, f"/{n:04}.txt", value) for n in range(files)])
    with watching() as requests:
        pages = [store.search(NS, filter=wanted, limit=100, offset=n) for n in range(0, files, 100)]
    assert len({item.key for page in pages for item in page}) == files
    assert received(requests) < 1.05 * files * 20_000


def test_a_page_does_not_read_the_values_before_it(worker):
    worker().batch([PutOp(NS, f"{n:03}", {"content": "x" * 20_000}) for n in range(200)])
    with watching() as requests:
        assert keys(worker().search(NS, offset=198)) == ["198", "199"]
    assert received(requests) < 4 * 20_000


async def test_vectors_are_read_once_and_then_only_those_that_changed(worker):
    writer, reader = (worker(index=index(wide, dims=1000)) for _ in range(2))
    writer.batch([PutOp(NS, str(n), {"text": "a" * n}) for n in range(200)])
    with watching() as requests:
        await asyncio.gather(*(reader.asearch(NS, query="a") for _ in range(10)))
    assert 200 * 4000 < received(requests) < 1.1 * 200 * 4000
    with watching() as requests:
        reader.search(NS, query="a")
    assert len(requests) == 2
    writer.put(NS, "new", {"text": "a" * 500})
    with watching() as requests:
        assert reader.search(NS, query="a" * 500)[0].key == "new"
    assert received(requests) < 0.05 * 200 * 4000


def test_the_cache_keeps_to_its_bytes(worker):
    store = worker(index=index(wide, dims=1000), cache_bytes=1_000_000)
    names = [(f"user{n}",) for n in range(20)]
    value = {"text": "a", "more": "x" * 3000}
    store.batch([PutOp(name, str(n), value) for name in names for n in range(40)])
    store.search(("user0",), query="a")
    tracemalloc.start()
    try:
        for name in names:
            assert len(store.search(name, query="a", filter={"text": "a"}, limit=40)) == 40
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        store.close()
        gc.collect()
        held -= tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 500_000 < held <= 1_000_000


def test_a_search_past_max_vectors_is_refused_before_any_vector_is_read(worker):
    store = worker(index=index(wide, dims=1000), max_vectors=10)
    store.batch([PutOp((*NS, half), str(n), {"text": "a"}) for half in "xy" for n in range(10)])
    with watching() as requests, pytest.raises(ValueError, match=r"more than 10 .* max_vectors"):
        store.search(NS, query="a")
    assert received(requests) < 4000
    assert len(store.search((*NS, "x"), query="a")) == len(store.search(NS)) == 10
    with pytest.raises(ValueError, match="'k' would have 11 vectors"):
        store.put(NS, "k", {"text": list("abcdefghijk")}, index=["text[*]"])


@pytest.fixture
def bury(cassandra, prefix):
    """Leaves the tombstones of so many deleted rows, faster than the store would."""

    def delete(namespace, section, count):
        cql = f"DELETE FROM {cassandra.name}.{prefix}_store "
        cql += "WHERE namespace = ? AND section = ? AND slot = ?"
        prepared = cassandra.session.prepare(cql)
        for start in range(0, count, 2000):
            batch = BatchStatement(BatchType.UNLOGGED)
            for number in range(start, start + 2000):
                batch.add(prepared, (partition_of(namespace), section, slot_of(f"gone{number}")))
            cassandra.session.execute(batch)

    return delete


def warnings_of(call):
    with watching() as requests:
        call()
    return [warning for one in requests for warning in one.future.warnings or ()]


@pytest.mark.parametrize("left", [[], ["a", "b"]])
def test_a_namespace_stays_readable_past_the_servers_limit_on_tombstones(worker, bury, left):
    store = worker()
    store.batch([PutOp(NS, key, {"text": "a"}) for key in ["first", *left]])
    store.delete(NS, "first")
    bury(NS, "item", 104_000)
    assert store.list_namespaces() == [NS] * bool(left)
    assert keys(store.search(NS, query="a")) == left
    store.put(NS, "new", {"text": "b"})
    assert warnings_of(lambda: store.search(NS)) == []
    assert keys(worker().search(("memories",))) == ["new", *left]


def test_the_directory_stays_readable_past_that_limit(store, bury):
    store.put(NS, "k", {})
    bury((), "below", 104_000)
    assert store.list_namespaces() == [NS]


def test_a_namespace_that_is_filled_and_emptied_is_compacted_as_it_is_read(store):
    store.put(NS, "stays", {})
    for round_ in range(2):
        names = [f"{round_}-{n}" for n in range(1100)]
        store.batch([PutOp(NS, name, {}) for name in names])
        store.batch([PutOp(NS, name, None) for name in names])
        assert keys(store.search(NS)) == ["stays"]
        store.put(NS, "stays", {})
        assert warnings_of(lambda: store.search(NS)) == []


def test_an_idle_empty_namespace_leaves_no_row(store, later, rows):
    store.put(NS, "k", {"text": "a"})
    store.delete(NS, "k")
    later(2)
    assert store.list_namespaces() == []
    assert rows() == []
