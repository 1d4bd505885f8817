"""`delete`, `copy` and `reindex`, on files."""

import socket
import sqlite3
import time
from contextlib import closing

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from langgraph_nappai import SqliteChatMemory, SqliteCheckpointer
from tests.cli.support import REFUND, config, fill, fill_file, opened, say, support_graph
from tests.support import graphs
from tests.support.graphs import needs_any_class
from tests.support.shapes import SHAPES

ALL = {"done", "waits", "broke"}


def aes(key):
    return EncryptedSerializer.from_pycryptodome_aes(key=key.encode())


def left(file, **options):
    with opened(file, **options) as (saver, memory):
        return {thread.thread_id for thread in saver.list_threads()}, set(memory.sessions())


def history(saver, thread_id):
    states = support_graph(saver).get_state_history(config(thread_id))
    return [(one.values, one.next, one.interrupts, one.metadata, one.config) for one in states]


def test_delete_asks_first(nappai, file):
    fill_file(file)
    for typed in ("", "\n", "n\n"):
        result = nappai("--sqlite", file, "delete", "done", typed=typed)
        assert (result.status, "Erase 1 thread ('done')" in result.err) == (1, True)
    assert left(file) == (ALL, ALL)
    assert nappai("--sqlite", file, "delete", "done", typed="y\n").status == 0
    assert left(file) == (ALL - {"done"},) * 2


def test_delete_by_filter_reaches_the_transcripts_of_expired_threads(nappai, file):
    fill_file(file)
    with opened(file, ttl=0.2) as (saver, _):
        say(support_graph(saver), "old", "hi", user_id="ana")
        while saver.list_threads(limit=1)[0].thread_id == "old":
            time.sleep(0.05)
    result = nappai("--sqlite", file, "delete", "--filter", "user_id=ana", "--yes", "--json")
    assert sorted(result.json["deleted"]) == ["done", "old", "waits"]
    assert left(file) == ({"broke"}, {"broke"})


def test_delete_refuses_what_is_unclear_and_reports_unknown_ids(nappai, file):
    fill_file(file)
    for arguments in ([], ["done", "--filter", "user_id=ana"], ["--filter", ""]):
        assert "--filter" in nappai("--sqlite", file, "delete", "-y", *arguments).error
    other = file.with_name("other.db")
    assert "other.db" in nappai("--sqlite", other, "delete", "done", "-y").error
    assert "other.db" in nappai("--sqlite", file, "--chat-sqlite", other, "delete", "done").error
    assert (left(file), other.exists()) == ((ALL, ALL), False)
    assert "no thread 'typo'" in nappai("--sqlite", file, "delete", "done", "typo", "-y").error
    assert left(file)[0] == ALL - {"done"}


def test_delete_with_transcripts_in_another_file(nappai, file):
    chat = file.with_name("chat.db")
    with SqliteChatMemory(chat) as memory, SqliteCheckpointer(file, history=memory) as saver:
        fill(saver)
        assert "--chat-sqlite" in nappai("--sqlite", file, "delete", "done", "-y").error
        assert saver.get_thread("done").status == "finished"
        nappai("--sqlite", file, "--chat-sqlite", chat, "delete", "done", "waits", "-y")
        assert list(memory.sessions()) == ["broke"]


def test_a_thread_that_cannot_be_decrypted_is_deleted_by_id(nappai, file):
    fill_file(file, serde=aes("k" * 16))
    assert nappai("--sqlite", file, "delete", "--filter", "user_id=ana", "-y").error
    assert nappai("--sqlite", file, "delete", "waits", "-y").status == 0
    assert left(file, serde=aes("k" * 16)) == (ALL - {"waits"},) * 2


@pytest.mark.parametrize("serde", [None, JsonPlusSerializer(pickle_fallback=True)])
@needs_any_class
def test_a_copy_keeps_the_applications_objects(nappai, file, serde):
    backup = file.with_name("backup.db")
    with opened(file, serde=serde) as (saver, _):
        fill(saver)
        say(support_graph(saver, 1j if serde else "Why?"), "odd", "refund")
        saver.save(REFUND, "draft", thread_id="waits")
    before = file.read_bytes()
    result = nappai("--sqlite", file, "copy", "--to", backup)
    assert result == (0, "Copied 4 threads, skipped 0.\n", "")
    assert file.read_bytes() == before
    with opened(file, serde=serde) as (old, said), opened(backup, serde=serde) as (new, copied):
        for name in (*ALL, "odd"):
            assert history(new, name) == history(old, name)
            assert copied(name).messages == said(name).messages
        assert new.load("draft", thread_id="waits").state == REFUND
    assert "skipped 4" in nappai("--sqlite", backup, "copy", "--from", file).out


def test_copy_from_langgraphs_sqlite_saver(nappai, file):
    old = file.with_name("old.db")
    with SqliteSaver.from_conn_string(str(old)) as saver:
        say(support_graph(saver), "waits", "refund")
        say(support_graph(saver), "done", "hi")
        expected = history(saver, "waits")
    with closing(sqlite3.connect(old)) as db:
        db.execute("PRAGMA journal_mode = DELETE")  # as in a backup
    before = old.read_bytes()
    result = nappai("copy", "waits", "--from", old, "--to", file, "--json")
    assert (result.json["copied"], old.read_bytes()) == (["waits"], before)
    with opened(file) as (saver, _):
        assert history(saver, "waits") == expected
        state = support_graph(saver).invoke(Command(resume="Paid."), config("waits"))
    assert (state["messages"][-1].text, state["refund"]) == ("Paid.", REFUND)
    said = nappai("--sqlite", file, "transcript", "waits", "--json").json
    assert [message["content"] for message in said] == ["refund", "Paid."]


@pytest.mark.parametrize("shape", ["send_the_state", "deep_agent"])
def test_an_import_keeps_langgraphs_own_objects(nappai, file, shape):
    def everything(saver):
        found = saver.list(config("t"))
        return {one.checkpoint["id"]: graphs.plain([one[1], one.pending_writes]) for one in found}

    old = file.with_name("old.db")
    with SqliteSaver.from_conn_string(str(old)) as saver:
        graph, given = SHAPES[shape](saver)
        graph.invoke(given(0), config("t"))
        expected = everything(saver)
    assert nappai("copy", "--from", old, "--to", file).status == 0
    with opened(file) as (saver, _):
        assert everything(saver) == expected != {}


def test_copy_from_postgres(nappai, file, postgres):
    from langgraph.checkpoint.postgres import PostgresSaver

    address = postgres.new_database()
    with PostgresSaver.from_conn_string(address) as saver:
        assert "checkpoints" in nappai("copy", "--from", address, "--to", file).error
        saver.setup()
        say(support_graph(saver), "waits", "refund", user_id="ana")
        expected = history(saver, "waits")
        url = "postgresql+psycopg:///?" + address.replace(" ", "&")
        assert nappai("copy", "--from", url, "--to", file, "--json").json["copied"] == ["waits"]
    with opened(file) as (saver, _):
        assert history(saver, "waits") == expected
        assert saver.list_threads(filter={"user_id": "ana"})[0].interrupts[0].value == REFUND


def test_copy_changes_the_key_and_reports_a_bad_thread(nappai, file, monkeypatch):
    fill_file(file, serde=aes("a" * 16))
    with opened(file, serde=aes("x" * 16)) as (saver, _):
        say(support_graph(saver), "bad", "hi")
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "a" * 16)
    monkeypatch.setenv("NAPPAI_TARGET_AES_KEY", "b" * 16)
    result = nappai("copy", "--from", file, "--to", file.with_name("new.db"), "--json")
    assert list(result.json["failed"]) == ["bad"]
    assert "1 thread could not be copied" in result.error
    assert left(file.with_name("new.db"), serde=aes("b" * 16)) == (ALL, ALL)


def test_copy_draws_a_bar_on_a_terminal(nappai, file, monkeypatch):
    fill_file(file)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = nappai("copy", "--from", file, "--to", file.with_name("new.db"), "--json")
    assert ("3/3" in result.err, len(result.json["copied"])) == (True, 3)


def test_a_copy_that_cannot_start_creates_nothing(nappai, file):
    fill_file(file)
    new, empty = file.with_name("new.db"), file.with_name("empty.db")
    empty.touch()
    for arguments, cause in [
        (["--sqlite", new], "--from"),
        (["--from", file, "--to", file], "both"),
        (["--from", empty, "--to", new], "no tables"),
        (["--from", file.with_name("typo.db"), "--to", new], "typo.db"),
        (["--from", "mysql://localhost", "--to", new], "name a file"),
    ]:
        assert cause in nappai("copy", *arguments).error
    assert set(file.parent.iterdir()) == {file, empty}


@pytest.mark.parametrize("password", ["hunter2", "hunter2%zz", "hunter2%40x", "hunter2 x"])
def test_no_error_shows_a_password(nappai, file, password):
    fill_file(file)
    with socket.socket() as refusing:  # it is bound but does not listen
        refusing.bind(("127.0.0.1", 0))
        port = refusing.getsockname()[1]
        url = f"postgresql://app:{password}@127.0.0.1:{port}/db"
        for arguments in (
            ["copy", "--from", url],
            ["copy", "--to", url],
            ["threads", url],
            ["threads", "--sqlite", url],
            ["copy", "--from", f"host=127.0.0.1 port={port} password='{password}'"],
        ):
            assert "hunter2" not in nappai("--sqlite", file, *arguments).error


def test_reindex(nappai, file):
    fill_file(file, indexed_metadata=[])
    assert nappai("--sqlite", file, "reindex", "--indexed-metadata", "user_id, vip") == (
        0,
        "Indexed 3 threads.\n",
        "",
    )
    with opened(file, indexed_metadata=["user_id", "vip"]) as (saver, _):
        assert [one.thread_id for one in saver.list_threads(filter={"vip": True})] == ["done"]
