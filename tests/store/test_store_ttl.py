import time

import pytest

from tests.support.embeddings import keys
from tests.support.tables import watching

NS = ("memories", "ana")
READS = {
    "get": lambda store, **how: store.get(NS, "k", **how),
    "search": lambda store, **how: store.search(NS, **how),
    "query": lambda store, **how: store.search(NS, query="a", **how),
}
each_read = pytest.mark.parametrize("read", READS.values(), ids=READS)


@each_read
def test_an_item_expires_even_from_the_cache(worker, later, read):
    store = worker(ttl={"default_ttl": "2", "refresh_on_read": "false"})
    store.put(NS, "k", {"text": "a"})
    later(1.9)
    assert read(store)
    later(0.2)
    assert not read(store)
    assert store.list_namespaces() == []


@each_read
def test_a_read_starts_the_ttl_anew_unless_told_not_to(worker, later, read):
    store, other = worker(ttl={"default_ttl": 2}), worker()
    store.put(NS, "k", {"text": "a"})
    first = store.get(NS, "k")
    for _ in range(4):
        later(1.5)
        assert read(store)
        assert other.search(NS, refresh_ttl=False) == [first]
    later(1.5)
    assert read(store, refresh_ttl=False)
    later(1)
    assert not read(store)


def test_only_the_items_that_a_search_returns_are_refreshed(worker, later):
    store = worker(ttl={"default_ttl": 2})
    store.put(NS, "near", {"text": "a"})
    store.put(NS, "far", {"text": "b"})
    store.put(NS, "for ever", {}, ttl=None)
    later(1.5)
    store.search(NS, query="a", limit=1)
    later(1.5)
    assert keys(store.search(NS)) == ["for ever", "near"]


def test_a_put_replaces_the_ttl(store, later):
    store.put(NS, "k", {}, ttl=1)
    store.put(NS, "k", {})
    later(2)
    assert store.get(NS, "k")


@each_read
def test_reading_often_writes_seldom_and_little(store, later, read):
    store.put(NS, "k", {"text": "a", "large": "x" * 100_000}, ttl=100)
    later(2)
    with watching() as requests:
        for _ in range(5):
            read(store)
    assert [request.sent < 200 for request in requests if not request.is_read] == [True]


def test_the_server_keeps_what_is_refreshed_and_then_drops_it(store, rows):
    value = {"text": "a", "large": "x" * 600_000}
    store.put(NS, "k", value, ttl=1.5 / 60)
    until = time.monotonic() + 5.5  # past the life of the rows that the put wrote
    while time.monotonic() < until:
        assert store.get(NS, "k").value == value
        time.sleep(0.2)
    assert store.search(NS, query="a")[0].score == 1
    time.sleep(5.1)
    assert {row.section for row in rows()} == {"below", "header"}
