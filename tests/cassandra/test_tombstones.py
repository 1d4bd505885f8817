"""Listing threads among the tombstones of those that were answered, deleted or have expired."""

import time

import pytest
from cassandra.query import BatchStatement, BatchType

from langgraph_nappai.cassandra import index
from langgraph_nappai.clock import now
from tests.support.graphs import echo_graph, say, thread
from tests.support.tables import clock_off_by, watching

TEN_DAYS = 1440  # buckets, which is for how long a server keeps tombstones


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
    assert len(requests) <= 5  # the directory, two buckets and two threads


def test_buckets_that_have_expired_cause_no_warning(worker, fill):
    saver = worker(ttl=3600)
    fill_directory(fill, ttl=1)
    say(echo_graph(saver), "ask")
    time.sleep(1)
    assert listed(saver, "interrupted") == (["t"], [])
