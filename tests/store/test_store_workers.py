"""One worker acts between any two requests of another, or fails at any write."""

import asyncio
import functools
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.store.base import PutOp

from langgraph_nappai import StorageError
from tests.support.embeddings import keys
from tests.support.tables import before_request, failing_write

SIZES = pytest.mark.parametrize("size", [0, 1_100_000], ids=["small", "in pieces"])


def interleavings(set_up, first, second):
    """Runs `second` before each request of `first` in turn, each time in a new namespace."""
    for number in itertools.count():
        set_up(name := (f"case{number}", "ana"))
        with before_request(number, lambda name=name: second(name)) as ran:
            result = first(name)
        if not ran:
            assert number > 0
            return
        yield name, result


def value(letter, size=0):
    return {"text": letter, "large": letter * size}


def assert_whole(found, size=0):
    """Under the query "a", the letter tells the score."""
    for item in found:
        assert item.value == value(item.value["text"], size)
        assert item.score == (item.value["text"] == "a")


@SIZES
@pytest.mark.parametrize("change", [None, "b"], ids=["delete", "overwrite"])
def test_a_search_never_pairs_a_value_with_another_vector(worker, size, change):
    reader, writer = worker(), worker()
    for name, found in interleavings(
        lambda name: writer.put(name, "k", value("a", size)),
        lambda name: reader.search(name[:1], query="a"),
        lambda name: writer.batch([PutOp(name, "k", change and value(change, size))]),
    ):
        assert_whole(found, size)
        assert found or change is None
        assert [item.score for item in reader.search(name, query="a")] == [0] * bool(change)


@SIZES
def test_a_search_during_a_put_is_whole_and_the_next_one_sees_the_put(worker, size):
    reader, writer = worker(), worker()
    for name, _ in interleavings(
        lambda name: writer.put(name, "k", value("a", size)),
        lambda name: writer.put(name, "k", value("b", size)),
        lambda name: assert_whole(reader.search(name, query="a"), size),
    ):
        assert [item.value["text"] for item in reader.search(name, query="a")] == ["b"]


def test_a_put_that_lands_after_a_later_one_is_seen(worker):
    slow, fast = worker(), worker()
    for name, _ in interleavings(
        lambda name: None,
        lambda name: slow.put(name, "slow", {}),
        lambda name: (fast.put(name, "fast", {}), fast.search(name)),
    ):
        assert sorted(keys(fast.search(name[:1]))) == ["fast", "slow"]


@pytest.mark.parametrize("put_is_first", [True, False])
@pytest.mark.parametrize("others", [0, 1])
def test_a_put_outlives_a_cleaning(worker, later, monkeypatch, put_is_first, others):
    writer, cleaner = worker(), worker()
    monkeypatch.setattr(  # as if the server had warned of tombstones
        "langgraph_nappai.store.table.re.findall", lambda pattern, text: ["5000"]
    )

    def set_up(name):
        writer.batch([PutOp(name, str(n), {}) for n in range(1 + others)])
        writer.delete(name, "0")
        later(2)

    acts = [lambda name: writer.put(name, "k", {}), lambda name: cleaner.search(name[:1])]
    for name, _ in interleavings(set_up, *(acts if put_is_first else reversed(acts))):
        assert keys(writer.search(name[:1])) == ["k", "1"][: 1 + others]


@pytest.mark.parametrize("put_is_first", [True, False])
def test_a_put_beside_delete_namespace_is_stored_whole_or_erased(worker, put_is_first):
    writer, eraser = worker(), worker()
    acts = [
        lambda name: (writer.put(name, "k", value("a")), writer.search(name)),
        lambda name: eraser.delete_namespace(name[:1]),
    ]
    for name, _ in interleavings(
        lambda name: writer.put(name, "old", value("b")),
        *(acts if put_is_first else reversed(acts)),
    ):
        found = writer.search(name[:1], query="a")
        assert keys(found) == (["k"] if writer.get(name, "k") else [])
        assert_whole(found)


@pytest.mark.parametrize("minutes", [0.5, 1.5], ids=["the entry", "all rows"])
@pytest.mark.parametrize("change", [None, {"new": True}], ids=["delete", "overwrite"])
def test_a_refresh_never_undoes_a_write(worker, later, minutes, change):
    reader, writer = worker(), worker()

    def set_up(name):
        writer.put(name, "k", {"text": "a"}, ttl=1)
        later(min(minutes, 0.9))
        if minutes > 1:
            writer.get(name, "k")
            later(minutes - 0.9)

    def write_with_a_slow_clock(name):
        later(-0.1)
        writer.batch([PutOp(name, "k", change)])
        later(0.1)

    for name, _ in interleavings(set_up, reader.search, write_with_a_slow_clock):
        found = writer.get(name, "k")
        assert (found and found.value) == change


@pytest.mark.parametrize("deletes", [True, False])
def test_a_refresh_that_lands_after_the_expiry(worker, later, deletes):
    reader, other, name = worker(), worker(), ("memories",)
    other.put(name, "k", {}, ttl=1)
    later(0.9)

    def meanwhile():
        later(0.2)
        assert other.search(name) == []
        if deletes:
            other.delete(name, "k")

    with before_request(1, meanwhile):
        assert reader.get(name, "k")
    assert bool(other.get(name, "k")) == bool(other.search(name)) == (not deletes)


def test_two_puts_with_one_timestamp_leave_one_of_them_whole(worker, later):
    first, second, name = worker(), worker(), ("memories",)
    later(1)
    first.put(name, "from a fast clock", {})
    later(-1)
    for key in map(str, range(20)):
        put = functools.partial(second.put, name, key, value("b"), ttl=(600.6 + int(key) / 7) / 60)
        with before_request(2, put):
            first.put(name, key, value("a"), ttl=(600.4 + int(key) / 7) / 60)
    assert_whole(first.search(name, query="a", limit=20))


async def test_a_put_that_is_cancelled_beside_an_erase_can_be_erased(worker):
    writer, eraser, name = worker(), worker(), ("memories", "ana", "notes")
    writer.put(name, "old", {})
    put = asyncio.ensure_future(writer.aput(name, "k", {}, index=False))

    def erase_and_cancel():
        eraser.delete_namespace(name[:2])
        put.cancel()

    with before_request(2, erase_and_cancel), pytest.raises(asyncio.CancelledError):
        await put
    await writer.aclose()
    assert keys(eraser.search(())) == ["k"]
    eraser.delete_namespace(name[:2])
    assert eraser.get(name, "k") is None


def test_a_later_put_wins_though_its_clock_is_behind(worker, later):
    name = ("memories",)
    later(10)
    worker().put(name, "k", {"n": 1})
    worker().delete_namespace(("erased",))
    later(-10)
    store = worker()
    for one in (name, ("erased",)):
        store.put(one, "k", {"n": 2})
        assert [item.value for item in store.search(one)] == [{"n": 2}]


@SIZES
def test_a_put_that_fails_at_any_write_leaves_the_old_item_or_the_new(worker, size):
    store, reader = worker(), worker()
    for number in itertools.count():
        store.put(name := (f"case{number}",), "k", value("a", size))
        try:
            with failing_write(number):
                store.put(name, "k", value("b", size))
            break
        except StorageError:
            assert_whole(found := reader.search(name, query="a"), size)
            assert len(found) == 1
    assert number > 1


def test_a_lost_row_is_an_error_and_a_put_mends_it(store, cassandra, prefix, rows):
    store.put(("n",), "k", {"n": 1})
    [row] = [row for row in rows() if row.section == "value"]
    cassandra.session.execute(
        f"DELETE FROM {cassandra.name}.{prefix}_store WHERE namespace = %s AND section = 'value'",
        [row.namespace],
    )
    with pytest.raises(StorageError, match="item 'k'"):
        store.get(("n",), "k")
    store.put(("n",), "k", {"n": 2})
    assert store.get(("n",), "k").value == {"n": 2}


def test_threads_that_write_and_search_one_namespace(worker):
    stores, name = [worker(), worker()], ("shared",)

    def work(number):
        for round_ in range(15):
            stores[number % 2].put(name, "contended", value("ab"[(number + round_) % 2]))
            stores[number % 2].put(name, own := f"{number}-{round_}", value("a"))
            found = stores[1 - number % 2].search(name, query="a", limit=100)
            assert own in keys(found)
            assert_whole(found)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_forked_child_connects_anew(cassandra, prefix):
    program = f"""
import os
from langgraph_nappai import CassandraCredential, CassandraStore
store = CassandraStore(CassandraCredential.from_env(), table_prefix="{prefix}")
store.put(("n",), "parent", {{}})
store.search(("n",))
if os.fork() == 0:
    store.put(("n",), "child", {{"saw": len(store.search(("n",)))}})
    os._exit(0)
os.wait()
assert [item.value for item in store.search(("n",))] == [{{"saw": 1}}, {{}}]
"""
    subprocess.run([sys.executable, "-c", program], env=cassandra.environment(), check=True)
