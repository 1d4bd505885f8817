"""Listing threads among the tombstones of those that were deleted or have expired."""

import time

import pytest
from cassandra.query import BatchStatement, BatchType

from tests.support.graphs import echo_graph, say, thread
from tests.support.tables import watching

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


def test_waiting_threads_are_found_before_a_database_is_reindexed(worker):
    saver = worker()
    for name, text in [("old", "ask"), ("done", "hello"), ("new", "ask")]:
        say(echo_graph(saver), text, thread(name))
    assert listed(saver, "interrupted") == (["new", "old"], [])
