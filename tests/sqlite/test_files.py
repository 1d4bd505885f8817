"""Files that are wrong, full, read-only or shared with others, and what is left in a file."""

import contextlib
import os
import random
import sqlite3
import tempfile
import time
from pathlib import Path

import pytest

from langgraph_nappai import SqliteChatMemory, SqliteCheckpointer, StorageError
from langgraph_nappai.backends.sqlite import database
from langgraph_nappai.core.steps import run
from tests.support.graphs import echo_graph, put, said, say, texts, thread

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
ONE = ["one", "re: one"]


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def contents(path):
    return {one.name: one.read_bytes() for one in path.parent.iterdir()}


def is_in_file(path, text):
    """Closing a file drops this process's locks on it, so no other may be using it."""
    return any(text.encode() in data for data in contents(path).values())


def write_one(path):
    with SqliteChatMemory(path) as memory, SqliteCheckpointer(path, history=memory) as saver:
        say(echo_graph(saver), "one")


def newer(path):
    write_one(path)
    sql(path, "UPDATE nappai_schema SET version = 99")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("notes\n" * 100), "not a database"),
        (lambda path: sql(path, "PRAGMA encoding = 'UTF-16'; CREATE TABLE t (a)"), "UTF-8"),
        (newer, "format 99.*upgrade"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_alone(on_sqlite, path, spoil, cause):
    spoil(path)
    before = contents(path)
    with pytest.raises(StorageError, match=f"agent.db.*{cause}"):
        say(echo_graph(on_sqlite.saver(path)), "one")
    with pytest.raises(StorageError, match=f"agent.db.*{cause}"):
        on_sqlite.memory(path)("t").add_user_message("one")
    assert contents(path) == before


def test_paths_as_people_give_them(on_sqlite, monkeypatch):
    with pytest.raises(StorageError, match=r"the folder .*nowhere does not exist"):
        on_sqlite.saver("nowhere/agent.db").list_threads()
    with pytest.raises(StorageError, match="a folder, not a file"):
        on_sqlite.saver(".").list_threads()
    for no_file in ("", ":memory:"):
        with pytest.raises(ValueError, match="must name a file"):
            SqliteCheckpointer(no_file)
    monkeypatch.setenv("HOME", str(on_sqlite.folder))
    write_one("~/a b?#%é.db")
    assert os.listdir(on_sqlite.folder) == ["a b?#%é.db"]


@needs_fork
@pytest.mark.parametrize("folder_mode", [0o777, 0o555])
def test_a_read_only_file_is_read_and_refuses_writes(in_child, folder_mode):
    def work():
        if os.getuid() == 0:  # root may write to any file
            os.setuid(65534)
        memory, graph = SqliteChatMemory(path), echo_graph(SqliteCheckpointer(path))
        assert said(graph) == texts(memory("t").messages) == ONE
        for write in (lambda: say(graph, "two"), memory("t").clear):
            with pytest.raises(StorageError, match="readonly"):
                write()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent.db")
        write_one(path)
        before = contents(path)
        path.chmod(0o444)
        path.parent.chmod(folder_mode)
        in_child(work)
        assert contents(path) == before


def test_a_reader_creates_nothing_and_follows_a_writer(on_sqlite, path):
    reader, memory = on_sqlite.saver(path, _read_only=True), on_sqlite.memory(path, _read_only=True)
    with pytest.raises(StorageError, match=r"agent\.db"):
        reader.list_threads()
    assert contents(path) == {}
    with SqliteCheckpointer(path) as writer:
        say(echo_graph(writer), "one")
    before = contents(path)
    assert said(echo_graph(reader)) == ONE
    assert memory("t").messages == []
    for write in (lambda: reader.delete_thread("t"), memory("t").clear):
        with pytest.raises(StorageError, match="readonly"):
            write()
    assert contents(path) == before
    assert said(echo_graph(reader)) == ONE
    say(echo_graph(on_sqlite.saver(path)), "two")
    assert said(echo_graph(reader)) == [*ONE, "two", "re: two"]


def test_a_full_database_loses_nothing(on_sqlite, path):
    saver = on_sqlite.saver(path)
    graph = echo_graph(saver)
    say(graph, "one")
    run(saver.threads.backend.database.query("PRAGMA max_page_count = 1"))
    with pytest.raises(StorageError, match="disk is full"):
        put(saver, thread("large"), {"text": random.Random(0).randbytes(100_000)})
    assert saver.get_thread("large") is None
    say(graph, "two")
    assert said(graph) == [*ONE, "two", "re: two"]


@needs_fork
def test_a_file_that_cannot_grow_loses_nothing(on_sqlite, path, in_child):
    def work():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        with pytest.raises(StorageError, match="the disk may be full"):
            say(graph, random.Random(0).randbytes(300_000).hex(), durability="sync")

    write_one(path)
    graph = echo_graph(on_sqlite.saver(path))
    in_child(work)
    say(graph, "two")
    assert said(graph) == [*ONE, "two", "re: two"]


def test_a_memorys_identity_belongs_to_its_table(on_sqlite, path):
    def identity(name):
        with on_sqlite.memory(name) as memory:
            return run(memory.backend.identity())

    first = identity(path)
    assert identity(path) == first != identity("other.db")
    sql(path, "DROP TABLE nappai_messages")
    assert identity(path) != first


@pytest.mark.parametrize("how", ["delete_thread", "clear", "clear_history", "prune", "ttl"])
def test_removed_content_leaves_the_file_and_its_log(on_sqlite, path, how, monkeypatch):
    monkeypatch.setattr(database, "_SWEEP_INTERVAL", 0)
    saver, memory = on_sqlite.saver(path), on_sqlite.memory(path, ttl=0.5 if how == "ttl" else None)
    if how == "clear":
        saver.save("hunter2", "key", shared=True)
    elif how in ("clear_history", "ttl"):
        memory("t").add_user_message("hunter2 " * 2000)
    else:
        put(saver, put(saver, thread(), {"text": "hunter2"}), {"text": "other"})
    assert is_in_file(path, "hunter2")
    {
        "delete_thread": lambda: saver.delete_thread("t"),
        "clear": lambda: saver.clear("key", shared=True),
        "clear_history": memory("t").clear,
        "prune": lambda: saver.prune(["t"]),
        "ttl": lambda: time.sleep(0.6) or memory("other").add_user_message("hi"),
    }[how]()
    assert not is_in_file(path, "hunter2")


def test_what_other_savers_take_in_place_of_a_path_is_named():
    with pytest.raises(ValueError, match="not a URL"):
        SqliteCheckpointer("sqlite:///agent.db")
    with (
        contextlib.closing(sqlite3.connect(":memory:")) as db,
        pytest.raises(TypeError, match="path"),
    ):
        SqliteCheckpointer(db)


def test_a_changed_byte_is_an_error_and_does_not_stop_a_delete(tmp_path):
    path = tmp_path / "a.db"
    with SqliteCheckpointer(path) as saver:
        say(echo_graph(saver), f"{'x' * 400} refund 100 {'y' * 400}")
    path.write_bytes(path.read_bytes().replace(b"refund 100", b"refund 900"))
    with SqliteCheckpointer(path) as saver:
        with pytest.raises(StorageError, match="damaged"):
            said(echo_graph(saver))
        saver.delete_thread("t")
        assert said(echo_graph(saver)) == []
