"""Files of `SqliteSaver`: from LangGraph 0.2.76, from before that, and at our own path."""

import gzip
import sqlite3
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, TypedDict

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_nappai import (
    ExactSerializer,
    InMemoryChatMemory,
    InMemoryCheckpointer,
    StorageError,
    copy_threads,
)
from langgraph_nappai.cli import main
from tests.support.graphs import echo_graph, needs_any_class, said, say, thread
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


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_failed_task_counts_as_it_does_here_though_its_path_was_not_stored(is_caught):
    outage = [ValueError("down")]

    @task
    def pay():
        if outage:
            raise outage[0]

    def flow(_):
        with suppress(*[ValueError] * is_caught):
            pay().result()
        return interrupt("may I?")

    with SqliteSaver.from_conn_string(":memory:") as old:
        with suppress(ValueError):
            entrypoint(old)(flow).invoke(1, thread())
        with suppress(sqlite3.OperationalError):  # older releases have no such column
            old.conn.execute("UPDATE writes SET task_path = ''")
        copy_threads(old, saver := InMemoryCheckpointer())
    found = saver.get_thread("t")
    expected = ("interrupted", []) if is_caught else ("error", ["ValueError('down')"])
    assert (found.status, found.errors) == expected
    outage.clear()
    entrypoint(saver)(flow).invoke(None, thread())
    found = saver.get_thread("t")
    assert (found.status, found.errors, len(found.interrupts)) == ("interrupted", [], 1)
    assert entrypoint(saver)(flow).invoke(Command(resume="yes"), thread()) == "yes"


@dataclass
class Order:
    number: int


@pytest.mark.parametrize("has_key", [False, True])
@needs_any_class
def test_an_import_keeps_the_objects_whose_classes_it_lacks(monkeypatch, has_key):
    builder = StateGraph(TypedDict("State", {"orders": Any, "paid": Any}))
    builder.add_node("pay", lambda order: {"paid": (order, interrupt(order))})
    builder.add_conditional_edges(START, lambda state: [Send("pay", state["orders"][0])])
    serde = JsonPlusSerializer(allowed_msgpack_modules=[Order])
    if has_key:
        serde = EncryptedSerializer.from_pycryptodome_aes(serde, key=b"k" * 16)
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        old, saver = SqliteSaver(db, serde=serde), InMemoryCheckpointer(ExactSerializer())
        builder.compile(old).invoke({"orders": [Order(1)]}, thread())
        with monkeypatch.context() as patch:
            patch.delattr(sys.modules[__name__], "Order")
            patch.setattr("langgraph_nappai.format.classes._stored", {})
            assert copy_threads(old, saver).copied == ["t"]
            refused = copy_threads(old, InMemoryCheckpointer(JsonPlusSerializer()))
    assert f"{__name__}.Order" in refused.failed["t"]
    [question] = saver.get_thread("t").interrupts
    assert question.value == Order(1)
    found = builder.compile(saver).invoke(Command(resume={question.id: "yes"}), thread())
    assert found == {"orders": [Order(1)], "paid": (Order(1), "yes")}
