"""Files of `SqliteSaver`: from LangGraph 0.2.76, from before that, and at our own path."""

import gzip
import sqlite3
from contextlib import closing

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer, StorageError, copy_threads
from langgraph_nappai.cli import main
from tests.support.graphs import echo_graph, said, say, thread
from tests.transfer.old_langgraph.graphs import FILE, PAUSES, QUESTIONS, build


@pytest.fixture
def notes():
    return InMemoryChatMemory()


@pytest.fixture
def imported(make_saver, notes, tmp_path):
    (tmp_path / "old.db").write_bytes(gzip.decompress(FILE.read_bytes()))
    saver = make_saver(history=notes)
    with SqliteSaver.from_conn_string(str(tmp_path / "old.db")) as old:
        assert copy_threads(old, saver).failed == {}
    return saver


def test_statuses_and_metadata(imported):
    threads = imported.list_threads()
    statuses = dict.fromkeys(PAUSES, "paused") | dict.fromkeys(QUESTIONS, "interrupted")
    assert {one.thread_id: one.status for one in threads} == statuses | {"finished": "finished"}
    assert [one.metadata for one in threads] == [{"user_id": "ana"}] * len(threads)


def test_a_note_ends_no_pause(imported, notes):
    for name in PAUSES:
        notes(name).add_ai_message("a note")
        assert build(name, imported).invoke(None, thread(name))["done"] == ["plan", "pay"]
        assert imported.get_thread(name).status == "finished"


@pytest.mark.parametrize("asked_again", [False, True])
def test_each_question_is_listed_once_by_an_id_that_answers_it(imported, asked_again):
    for name in QUESTIONS:
        graph = build(name, imported)
        if asked_again:
            graph.invoke(None, thread(name))
        questions = imported.get_thread(name).interrupts
        asked = sorted(one.value for one in questions)
        assert asked == (["a", "b"] if name == "two questions" else ["a"])
        answers = {one.id: one.value.upper() for one in questions}
        done = graph.invoke(Command(resume=answers), thread(name))["done"]
        assert done == ["plan", *(f"{one}: {one.upper()}" for one in asked)]


def test_a_file_from_before_0_2_is_named_as_such(tmp_path, capsys):
    with closing(sqlite3.connect(path := tmp_path / "old.db")) as db:
        db.execute("CREATE TABLE checkpoints (thread_id, thread_ts, parent_ts, checkpoint)")
        with pytest.raises(StorageError, match=r"before LangGraph 0\.2"):
            copy_threads(SqliteSaver(db), InMemoryCheckpointer())
    assert main(["copy", "--from", str(path), "--to", str(tmp_path / "new.db")]) == 1
    assert "before LangGraph 0.2" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["agent.db", "new.db"])
def test_changing_the_class_and_keeping_the_path_hides_no_chat(on_sqlite, target):
    path = on_sqlite.folder / "agent.db"
    with SqliteSaver.from_conn_string(str(path)) as stock:
        say(echo_graph(stock), "private-words")
    ours = on_sqlite.saver("agent.db")
    say(echo_graph(ours), "hi", thread("new"))
    for call in (lambda: say(echo_graph(ours), "hi"), lambda: ours.get_thread("t")):
        with pytest.raises(StorageError, match=f"nappai copy --from {path} --to {path}"):
            call()
    assert main(["copy", "--from", str(path), "--to", str(on_sqlite.folder / target)]) == 0
    copy = on_sqlite.saver(target)
    assert said(echo_graph(copy)) == ["private-words", "re: private-words"]
    assert copy.get_thread("new").status == "finished"
    copy.prune(["t"], strategy="delete")
    assert said(echo_graph(copy)) == []
    for saver in (ours, copy):
        saver.delete_thread("t")
    assert said(echo_graph(ours)) == []
    assert b"private-words" not in on_sqlite.contents()
