"""A flipped bit gives an error or changes nothing, and never stops a delete."""

import random
import sqlite3
from contextlib import closing

import pytest

from langgraph_nappai import SqliteChatMemory, SqliteCheckpointer, StorageError
from tests.support.graphs import echo_graph, said, say, texts, thread

TURNS = ["refund 100 " * 60, "ask"]


@pytest.fixture
def whole(tmp_path):
    path = tmp_path / "whole.db"
    with SqliteChatMemory(path) as memory, SqliteCheckpointer(path, history=memory) as saver:
        for text in TURNS:
            say(echo_graph(saver), text, thread(user_id="ana"))
        saver.save({"refund": 100}, "draft", thread_id="t")
    return path


def readings(path):
    """What each way of reading gives, or None where it raises."""
    with SqliteChatMemory(path) as memory, SqliteCheckpointer(path) as saver:
        for read in (
            lambda: said(echo_graph(saver)),
            lambda: saver.get_thread("t").status,
            lambda: saver.load("draft", thread_id="t").state,
            lambda: texts(memory("t").messages),
        ):
            try:
                yield read()
            except StorageError:
                yield None


def flipped(value, chance):
    raw = bytearray(value.encode() if isinstance(value, str) else value)
    raw[chance.randrange(len(raw))] ^= 1 << chance.randrange(8)
    return bytes(raw)


@pytest.mark.parametrize(
    "column", ["rows.body", "rows.note", "rows.id", "rows.part", "messages.body"]
)
def test_a_flipped_bit_in_any_row(whole, tmp_path, column):
    table, name = f"nappai_{column}".split(".")
    right, chance, noticed = list(readings(whole)), random.Random(1), 0
    # A named state whose key has changed is one under another key.
    only = "AND section != 's'" if name == "id" else ""
    with closing(sqlite3.connect(whole)) as db:
        cells = db.execute(
            f"SELECT rowid, {name} FROM {table} WHERE length({name}) {only}"
        ).fetchall()
    for number, (rowid, value) in enumerate(cells * 2):
        path = tmp_path / f"{number}.db"
        path.write_bytes(whole.read_bytes())
        with closing(sqlite3.connect(path)) as db, db:
            kind = "TEXT" if isinstance(value, str) else "BLOB"
            change = f"UPDATE {table} SET {name} = CAST(? AS {kind}) WHERE rowid = ?"
            db.execute(change, (flipped(value, chance), rowid))
        found = list(readings(path))
        assert all(one in (None, same) for one, same in zip(found, right, strict=True)), value
        noticed += None in found
        with SqliteChatMemory(path) as memory, SqliteCheckpointer(path, history=memory) as saver:
            saver.delete_thread("t")
            assert said(echo_graph(saver)) == saver.list_keys(thread_id="t") == []
    assert noticed or name == "note"


def test_damaged_metadata_is_noticed(whole):
    with closing(sqlite3.connect(whole)) as db, db:
        db.execute(
            "UPDATE nappai_rows SET note = replace(note, 'YW5h', 'YW5i') WHERE part LIKE 'u%'"
        )
        db.execute("UPDATE nappai_rows SET note = replace(note, ' k', ' l') WHERE part LIKE 'u%'")
    with SqliteCheckpointer(whole) as saver, pytest.raises(StorageError, match="damaged"):
        saver.get_thread("t")


def test_a_row_that_is_skipped_stays_in_the_state(whole):
    with closing(sqlite3.connect(whole)) as db, db:
        db.execute(
            "UPDATE nappai_messages SET body = replace(body, 're: refund 1', 're: refund 9')"
        )
    memory = SqliteChatMemory(whole, skip_unreadable=True)
    with memory, SqliteCheckpointer(whole, history=memory) as saver:
        assert texts(say(echo_graph(saver), "hi")["messages"])[:2] == [TURNS[0], f"re: {TURNS[0]}"]


def test_a_missing_state_is_told_from_an_outage(whole, tmp_path):
    with SqliteCheckpointer(whole) as saver, SqliteCheckpointer(tmp_path / "no/folder") as down:
        missing, failed = saver.load("other"), down.load("other")
    assert (missing.missing, failed.missing) == (True, False)
    with pytest.raises(LookupError):
        missing.raise_for_status()
    with pytest.raises(StorageError):
        failed.raise_for_status()


def test_a_state_whose_row_has_lost_its_body_is_not_called_missing(tmp_path):
    with SqliteCheckpointer(path := tmp_path / "states.db") as saver:
        saver.save(1, "key")
        with closing(sqlite3.connect(path)) as db, db:
            assert db.execute("UPDATE nappai_rows SET body = x'' WHERE id = 'key'").rowcount == 1
        found = saver.load("key")
    assert (found.missing, "damaged" in found.error) == (False, True)
