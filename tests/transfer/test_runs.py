"""The report, failures, and what a second run does."""

import gc
import sqlite3
import tracemalloc
import uuid
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from langgraph_nappai import InMemoryCheckpointer, StorageError, copy_threads
from tests.support.faults import Killed, dying_after
from tests.support.graphs import echo_graph, put, said, say, texts, thread
from tests.support.shapes import text
from tests.support.tables import clock_off_by


def test_progress_and_the_report(source, saver):
    for name in "abc":
        say(echo_graph(source), name, thread(name))
    source.get_tuple(thread("only looked at"))
    calls = []
    report = copy_threads(source, saver, progress=lambda *call: calls.append(call))
    assert calls == [("a", 1, 3), ("b", 2, 3), ("c", 3, 3)]
    assert (report.copied, report.skipped, report.failed) == (["a", "b", "c"], [], {})
    again = copy_threads(source, saver)
    assert (again.copied, again.skipped, again.failed) == ([], ["a", "b", "c"], {})


def test_chosen_threads_may_be_numbers_or_uuids(source):
    id, target = uuid.UUID(int=1), InMemoryCheckpointer()
    for name in (7, id, "other"):
        say(echo_graph(source), "hi", thread(name))
    report = copy_threads(source, target, iter([7, "7", id, "unknown"]))
    assert report.copied == ["7", str(id)]
    assert report.failed == {"unknown": "the source has no such thread"}
    assert len(target.list_threads()) == 2


def test_bad_arguments_name_their_cause():
    ours, theirs = InMemoryCheckpointer(), InMemorySaver()
    for arguments, cause in [
        ((ours, "agent.db"), "target must be"),
        ((InMemorySaver(), theirs), "the source or the target must be"),
        (("agent.db", ours), "source must be"),
        ((ours, ours), "the same checkpointer"),
        ((theirs, ours, "t1"), "must be a list of ids"),
        ((theirs, ours, None, True), "progress must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            copy_threads(*arguments)


def test_one_bad_thread_does_not_stop_the_rest(theirs, saver, monkeypatch):
    for name in "abc":
        say(echo_graph(theirs), f"thread {name}", thread(name))
    load = theirs.serde.loads_typed

    def corrupt(data):
        return load((data[0], b"\x92" if b"re: thread b" in data[1] else data[1]))

    monkeypatch.setattr(theirs, "serde", type(theirs.serde)())
    monkeypatch.setattr(theirs.serde, "loads_typed", corrupt)
    report = copy_threads(theirs, saver)
    assert (report.copied, list(report.failed)) == (["a", "c"], ["b"])
    assert saver.get_tuple(thread("b")) is None


def test_a_file_of_an_older_sqlite_saver_is_read_without_being_written(tmp_path):
    path, target = tmp_path / "old.db", InMemoryCheckpointer()
    with SqliteSaver.from_conn_string(str(path)) as old:
        say(echo_graph(old), "hi")
        if "task_path" in repr(old.conn.execute("PRAGMA table_info(writes)").fetchall()):
            old.conn.execute("ALTER TABLE writes DROP COLUMN task_path")
    connection = sqlite3.connect(f"file:{path}?mode=ro", uri=True)
    assert copy_threads(SqliteSaver(connection), target).copied == ["t"]
    connection.close()
    assert said(echo_graph(target)) == ["hi", "re: hi"]


@pytest.mark.parametrize("source_too", [False, True])
def test_a_thread_that_has_moved_on_in_the_target_is_left_alone(source, saver, source_too):
    old, new = echo_graph(source), echo_graph(saver)
    say(old, "ask")
    copy_threads(source, saver)
    new.invoke(Command(resume="here"), thread())
    if source_too:
        old.invoke(Command(resume="there"), thread())
    assert copy_threads(source, saver).skipped == ["t"]
    assert said(new) == ["ask", "re: here"]


def test_another_thread_of_the_same_id_is_left_alone(source, saver):
    say(echo_graph(saver), "ours")
    say(echo_graph(source), "theirs")
    assert copy_threads(source, saver).skipped == ["t"]
    assert said(echo_graph(saver)) == ["ours", "re: ours"]


def test_a_thread_that_went_on_only_in_the_source_is_copied_again(source, saver):
    old, new = echo_graph(source), echo_graph(saver)
    say(old, "ask")
    copy_threads(source, saver)
    assert said(new) == ["ask"]
    old.invoke(Command(resume="yes"), thread())
    assert copy_threads(source, saver).copied == ["t"]
    assert said(new) == ["ask", "re: yes"]
    assert saver.list_threads(status="interrupted") == []


def test_a_second_question_counts_as_going_on_though_it_makes_no_checkpoint(source):
    old, target = echo_graph(source, during=lambda: interrupt("first")), InMemoryCheckpointer()
    say(old, "ask")
    copy_threads(source, target)
    old.invoke(Command(resume="yes"), thread())
    assert copy_threads(source, target).copied == ["t"]
    assert [one.value for one in target.get_thread("t").interrupts] == ["may I?"]


def test_a_pruned_source_still_updates_its_copy_but_an_older_backup_does_not():
    source, backup, target = (InMemoryCheckpointer(keep_last=1) for _ in range(3))
    say(echo_graph(source), "one")
    copy_threads(source, backup)
    copy_threads(source, target)
    say(echo_graph(source), "two")
    source.prune(["t"])
    assert copy_threads(source, target).copied == ["t"]
    assert copy_threads(backup, target).skipped == ["t"]
    assert said(echo_graph(target))[-1] == "re: two"


def test_a_locked_thread_is_reported_and_not_written(make_worker):
    source, saver = InMemorySaver(), make_worker(busy_timeout=0)
    say(echo_graph(source), "hi")
    with make_worker().lock("t"):
        assert "locked" in copy_threads(source, saver).failed["t"]
    assert copy_threads(source, saver).copied == ["t"]


def test_a_copy_that_is_cut_short_at_any_write_is_unusable_and_then_finished(
    make_saver, make_memory
):
    source = InMemoryCheckpointer(history=make_memory())
    for turn in range(2):
        say(echo_graph(source), text(5000, turn))
    source.save({"n": 1}, "draft", thread_id="t")
    whole, refusals = said(echo_graph(source)), 0
    memory = make_memory()
    target = make_saver(history=memory)
    graph = echo_graph(target)
    for allowed in range(100):
        with suppress(Killed), dying_after(allowed, target, memory):
            copy_threads(source, target)
            break
        try:
            assert said(graph) in ([], whole)
        except StorageError:
            refusals += 1
            assert target.list_threads() == []
            with pytest.raises(StorageError, match="only partly copied"):
                say(graph, "too early")
        assert not copy_threads(source, target).failed
        assert said(graph) == texts(memory("t").messages) == whole
        assert target.load("draft", thread_id="t").state == {"n": 1}
        target.delete_thread("t")
    assert refusals >= 2


@pytest.mark.parametrize("kind", ["ours", "SqliteSaver"])
def test_memory_does_not_grow_with_the_number_of_threads(on_sqlite, tmp_path, kind):
    def peak(source, names):
        for name in names:
            put(source, thread(name), {"text": text(100_000, name)})
        target = on_sqlite.saver()
        gc.collect()
        tracemalloc.start()
        try:
            assert not copy_threads(source, target, progress=lambda *_: gc.collect(1)).failed
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with SqliteSaver.from_conn_string(str(tmp_path / "theirs.db")) as theirs:
        source = on_sqlite.saver() if kind == "ours" else theirs
        few, many = peak(source, range(5)), peak(source, range(5, 45))
    assert many - few < 500_000  # the further threads hold 4 MB


def test_a_thread_from_long_ago_is_listed_and_gets_a_whole_ttl(make_saver):
    source, target = InMemorySaver(), make_saver(ttl=3600)
    with clock_off_by(-400 * 86400):
        say(echo_graph(source), "ask", thread(user_id="u1"))
    copy_threads(source, target)
    for query in ({}, {"status": "interrupted"}, {"filter": {"user_id": "u1"}}):
        (found,) = target.list_threads(limit=20, **query)
        assert datetime.now(UTC) - found.updated_at > timedelta(days=399)
    echo_graph(target).invoke(Command(resume="yes"), thread())
    assert [one.status for one in target.list_threads(filter={"user_id": "u1"})] == ["finished"]
