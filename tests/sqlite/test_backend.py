"""What the rules take for granted in SQLite: order, and reads by index."""

import asyncio
import contextlib
import sqlite3
import threading

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from langgraph_nappai.backends.sqlite import chat
from langgraph_nappai.backends.sqlite.schema import STATEMENTS
from langgraph_nappai.core.steps import arun, run
from langgraph_nappai.history.backend import Change, Row
from langgraph_nappai.history.rows import row_id
from tests.support.faults import replacing
from tests.support.graphs import thread


def test_a_clear_outranks_late_writes(on_sqlite):
    backend = on_sqlite.memory().backend
    late, new = Row(row_id(1, 0), "late", 9), Row(row_id(2, 0), "new", 10)
    run(backend.clear("s", 9))
    run(backend.write("s", Change([late, new], marks=[late])))
    run(backend.clear("s", 8))
    assert (run(backend.rows("s", None, None)), run(backend.marks("s"))) == ([new], [])
    assert run(backend.cleared_at("s")) == 10


async def test_no_write_overtakes_one_whose_caller_was_cancelled(on_sqlite, path):
    database = on_sqlite.saver(path).threads.backend.database
    landed, has_begun = [], threading.Event()
    run(database.transact([]))
    with (
        contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other,
        replacing(database, "_attempt", lambda real: lambda work: has_begun.set() or real(work)),
    ):
        other.execute("BEGIN IMMEDIATE")
        first = asyncio.create_task(arun(database.write(lambda _: landed.append("first"))))
        await asyncio.to_thread(has_begun.wait)
        first.cancel()
        await asyncio.wait([first])
    run(database.write(lambda _: landed.append("second")))
    assert landed == ["first", "second"]


def test_pages_follow_the_order_of_code_points(on_sqlite):
    saver, words = on_sqlite.saver(), ["10", "9", "B", "a", "a\0b", "é", "\uffff", "\U00010000"]
    for id in words:
        at = saver.put(thread(), empty_checkpoint() | {"id": id}, {}, {})
        for task in range(20):
            saver.put_writes(at, [("x", id)], str(task))
    found = list(saver.list(thread()))
    assert [(one.checkpoint["id"], len(one.pending_writes)) for one in found] == [
        (id, 20) for id in reversed(words)
    ]


@pytest.mark.parametrize(
    "sql",
    [
        STATEMENTS.read,
        STATEMENTS.read_index,
        STATEMENTS.relist,
        STATEMENTS.list_scopes,
        chat.STATEMENTS.rows,
    ],
)
def test_a_read_neither_scans_nor_sorts(on_sqlite, path, sql):
    list(on_sqlite.memory(path).sessions())
    database = on_sqlite.saver(path).threads.backend.database
    plan = run(database.query(f"EXPLAIN QUERY PLAN {sql}", *[1] * sql.count("?")))
    assert {step.split()[0] for *_, step in plan} == {"SEARCH"}
