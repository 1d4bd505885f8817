"""Listing threads among the tombstones of those that were answered, deleted or have expired."""

import time

import pytest
from cassandra.query import BatchStatement, BatchType

from langgraph_nappai.backends.cassandra import index
from langgraph_nappai.core.clock import now
from tests.support.graphs import echo_graph, say, thread
from tests.support.tables import clock_off_by, watching

TEN_DAYS = 1440  # buckets, which is for how long a server keeps tombstones

pytestmark = pytest.mark.usefixtures("not_reindexed")


@pytest.fixture
def fill(cassandra, prefix):
    """Runs a statement for many values, in which `{}` stands for the tables' prefix."""

    def execute(cql, values):
        prepared = cassandra.session.prepare(cql.format(f"{cassandra.name}.{prefix}"))
        for start in range(0, len(values), 100):
            batch = BatchStatement(BatchType.UNLOGGED)
            for one in values[start : start + 100]:
                batch.add(prepared, one)
            cassandra.session.execute(batch)

    return execute


def listed(saver, status):
    """The ids that are listed, and the server's warnings."""
    with watching() as requests:
        ids = [found.thread_id for found in saver.list_threads(status=status)]
    return ids, [warning for one in requests for warning in one.future.warnings or ()]


def fill_directory(fill, ttl):
    numbers = [now() // index._BUCKET - 12 - age for age in range(TEN_DAYS)]
    fill(
        "UPDATE {}_index USING TIMESTAMP ? AND TTL ? SET listed = true "
        "WHERE name = 'interrupted' AND member = ? AND detail = ''",
        [(number * index._BUCKET, ttl, str(number)) for number in numbers],
    )


def test_buckets_that_have_emptied_cause_no_warning(worker, fill):
    for name, seconds in (("old", -3 * 86400), ("new", 0)):
        with clock_off_by(seconds):
            say(echo_graph(worker()), "ask", thread(name))
    fill_directory(fill, ttl=0)
    saver = worker()
    assert [listed(saver, "interrupted") for _ in range(2)] == [(["new", "old"], [])] * 2
    with watching() as requests:
        saver.list_threads(status="interrupted")
    assert len(requests) <= 7  # the keys, two directories, two buckets and two threads


def test_buckets_that_have_expired_cause_no_warning(worker, fill):
    saver = worker(ttl=3600)
    fill_directory(fill, ttl=1)
    say(echo_graph(saver), "ask")
    time.sleep(1)
    assert listed(saver, "interrupted") == (["t"], [])


def test_a_settled_bucket_that_one_thread_keeps_open_stops_causing_warnings(
    worker, fill, cassandra, prefix
):
    with clock_off_by(-3 * 3600):
        say(echo_graph(worker()), "ask", thread("500 waits"))
        [name] = {
            row.name
            for row in cassandra.rows(f"{prefix}_index")
            if row.name.startswith("interrupted:")
        }
        answered = [(now(), name, str(number)) for number in range(1500)]
    cql = "DELETE FROM {}_index USING TIMESTAMP ? WHERE name = ? AND member = ? AND detail = '1'"
    fill(cql, answered)
    saver = worker()
    saver.list_threads(status="interrupted")
    assert listed(saver, "interrupted") == (["500 waits"], [])


@pytest.mark.parametrize("count", [1500, pytest.param(101_000, marks=pytest.mark.trial)])
def test_threads_that_expired_or_were_deleted_do_not_hinder_a_listing(worker, fill, count):
    saver, names = worker(ttl=3600), [f"live {number}" for number in range(10)]
    for name in names:
        say(echo_graph(saver), "hello", thread(name))
    owners = [(f"t{number}",) for number in range(2 * count)]
    fill("UPDATE {}_threads USING TTL 1 SET summary = 1 WHERE owner = ?", owners[:count])
    fill("DELETE FROM {}_threads WHERE owner = ?", owners[count:])
    time.sleep(1)
    expected = (names[::-1], [])
    assert listed(saver, None) == listed(saver, "finished") == expected
    assert listed(saver, "pending") == ([], [])
    unaware = worker()  # with no ttl of its own, it learns of the tombstones from the server
    assert [found.thread_id for found in unaware.list_threads()] == names[::-1]
    assert listed(unaware, None) == expected


@pytest.mark.trial
def test_the_inbox_outlives_a_bucket_that_the_server_refuses_to_read(worker, fill):
    saver = worker()
    say(echo_graph(saver), "ask")
    name = f"interrupted:{now() // index._BUCKET}"
    say(echo_graph(saver), "ask", thread("later"))
    cql = "DELETE FROM {}_index WHERE name = ? AND member = ? AND detail = '1'"
    fill(cql, [(name, str(number)) for number in range(101_000)])
    assert [found.thread_id for found in saver.list_threads(status="interrupted")] == ["later", "t"]
