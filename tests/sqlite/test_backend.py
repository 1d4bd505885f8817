"""What the rules take for granted in shared storage: timestamps, order, and reads by index."""

import pytest

from langgraph_nappai.backends.sqlite import chat, checkpoints
from langgraph_nappai.checkpoint.log.backend import LAST, Delete, Erase, Put, Summary
from langgraph_nappai.core.steps import run
from langgraph_nappai.history.backend import Change, Row
from langgraph_nappai.history.rows import row_id


@pytest.fixture
def backend(on_sqlite):
    return on_sqlite.saver()._threads.backend


def row(at, section="c", id="1", part=""):
    return Put(at, section, id, part, None, b"", 0)


def stamps_after(backend, *changes):
    for change in changes:
        run(backend.write("tx", [change]))
    return {section: r.at for section, r in run(backend.read_sections("tx", ["c", "s"], LAST, ""))}


def test_the_later_timestamp_stands(backend):
    assert stamps_after(backend, row(5), row(4), Delete(4, "c")) == {"c": 5}
    assert stamps_after(backend, Delete(5, "c", "1")) == {}


def test_an_erase_outranks_late_writes_to_its_sections(backend):
    late = (row(9), row(8, "s"), Summary(9, 1, False, 0))
    assert stamps_after(backend, row(1), Erase(9, "s"), *late) == {"s": 8}
    assert run(backend.list_threads(None, 9)) == []
    assert stamps_after(backend, row(10)) == {"c": 10, "s": 8}


def test_a_clear_outranks_late_writes(on_sqlite):
    backend = on_sqlite.memory().backend
    late, new = Row(row_id(1, 0), "late", 9), Row(row_id(2, 0), "new", 10)
    run(backend.clear("s", 9))
    run(backend.write("s", Change([late, new], marks=[late])))
    run(backend.clear("s", 8))
    assert (run(backend.rows("s", None, None)), run(backend.marks("s"))) == ([new], [])
    assert run(backend.cleared_at("s")) == 10


def test_pages_follow_the_order_of_code_points(backend):
    words = ["", "10", "9", "B", "a", "a\0b", "é", "\uffff", "\U00010000", LAST]
    run(backend.write("tx", [row(1, "c", id, part) for id in words for part in words]))
    rows, cursor = run(backend.read("tx", "c", LAST, "", 7))
    while cursor:
        page, cursor = run(backend.read("tx", "c", LAST, "", 7, cursor))
        rows += page
    assert [r[:2] for r in rows] == [(id, part) for id in reversed(words) for part in words]


@pytest.mark.parametrize("name", ["READ", "READ_KEYS", "LIST_THREADS", "READ_INDEX", "ROWS"])
def test_a_read_neither_scans_nor_sorts(on_sqlite, path, name):
    list(on_sqlite.memory(path).sessions())
    sql = (vars(chat) | vars(checkpoints))[name]
    database = on_sqlite.saver(path)._threads.backend._database
    [(*_, plan)] = run(database.query(f"EXPLAIN QUERY PLAN {sql}", *[1] * sql.count("?")))
    assert plan.startswith("SEARCH")
