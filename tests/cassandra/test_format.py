"""What is in the tables: old dumps still open, and nothing there is readable or trusted unduly.

`format_N.json` is written once, by `pytest tests/cassandra/test_format.py` when it is missing,
and never again: every later release must open it.
"""

import dataclasses
import json
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import ormsgpack
import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from langgraph_nappai import (
    CassandraCheckpointer,
    CassandraCredential,
    InMemoryCheckpointer,
    StorageError,
)
from langgraph_nappai.backends.cassandra import statements
from langgraph_nappai.backends.stored import rows as layout
from langgraph_nappai.format import records
from tests.support.graphs import (
    TranscriptChannel,
    echo_graph,
    needs_transcripts,
    put,
    said,
    say,
    texts,
    thread,
)
from tests.support.model import Shop, approval
from tests.support.server import free_port
from tests.support.tables import cell_from_json, cell_to_json

LONG = "a long message " * 200
STATE = {
    "pair": (1, Decimal("2.50")),
    3: {datetime(2024, 5, 20, tzinfo=UTC)},
    "m": HumanMessage("m", id="lc_cf9da605-e9a2-4977-8f29-395bfa5d1478"),
}
DUMPS = Path(__file__).parent / "dumps"


def encrypting():
    return EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)


def fill(worker, memory):
    saver = worker(history=memory)
    chat = echo_graph(saver)
    chat.invoke({"messages": [HumanMessage(LONG, id="1")]}, thread("chat", run_id="run"))
    summary = HumanMessage("summary", additional_kwargs={"lc_source": "summarization"})
    chat.update_state(thread("chat"), {"messages": [RemoveMessage("1"), summary]})
    say(Shop().hand_built(saver), "refund", thread("waiting", user_id="ana"))
    for text in (LONG, "two"):
        say(echo_graph(worker(keep_last=1), "delta"), text, thread("delta"))
        say(echo_graph(worker(), "transcript"), text, thread("transcript"))
    say(echo_graph(worker(serde=encrypting())), LONG, thread("encrypted"))
    saver.save(STATE, "k", {"cycle": 3})
    saver.save(STATE, "k", thread_id="chat")
    saver.delete_thread("deleted")


def everything_in(cassandra, prefix):
    return {
        table.removeprefix(prefix): [row._asdict() for row in cassandra.rows(table)]
        for table in cassandra.tables(prefix)
    }


def kinds_of_rows(dump):
    """Each row's table, filled columns, kind of section and name in the header."""
    return {
        (
            table,
            *sorted(column for column, value in row.items() if value is not None),
            row.get("section", "")[:1],
            row["part"] if row.get("id") == layout.HEADER else "",
        )
        for table, rows in dump.items()
        for row in rows
    }


@needs_transcripts
def test_the_current_format_has_a_dump(worker, on_cassandra, cassandra, prefix):
    path = DUMPS / f"format_{records.FORMAT}.json"
    fill(worker, on_cassandra.memory(f"{prefix}_chat"))
    with worker().lock("held"):
        dump = everything_in(cassandra, prefix)
    if not path.exists():
        path.write_text(json.dumps(dump, default=cell_to_json, indent=0) + "\n")
        pytest.fail(f"wrote {path.name}: commit it")
    tables = {table.name for table in statements.tables("").values()} | {"_chat", "_chat_marks"}
    kept = json.loads(path.read_text())
    assert {name for name, rows in kept.items() if rows} == tables
    assert kinds_of_rows(dump) == kinds_of_rows(kept), "what is written changed, but not FORMAT"


@pytest.mark.parametrize("path", sorted(DUMPS.glob("*.json")), ids=lambda path: path.stem)
def test_a_dump_opens_whole(worker, on_cassandra, cassandra, prefix, path):
    memory = on_cassandra.memory(f"{prefix}_chat")
    assert list(memory.sessions()) == []
    saver = worker(history=memory)
    dump = json.loads(path.read_text())
    dump.pop("_locks", None)  # of older formats, whose workers must have stopped
    for table, rows in dump.items():
        for row in rows:
            cells = {
                name: cell_from_json(value) for name, value in row.items() if value is not None
            }
            places = ", ".join(["%s"] * len(cells))
            insert = f"INSERT INTO {cassandra.name}.{prefix}{table} ({', '.join(cells)})"
            cassandra.session.execute(f"{insert} VALUES ({places})", list(cells.values()))

    # The first has no transcript, from which it could refill a channel that came back empty.
    for each in (worker(), saver, InMemoryCheckpointer(history=memory)):
        assert said(echo_graph(each), thread("chat")) == [f"re: {LONG}", "summary"]
    assert texts(memory("chat").messages) == [LONG, f"re: {LONG}"]
    for kind in ["delta", "transcript"] if TranscriptChannel else ["delta"]:
        assert said(echo_graph(worker(), kind), thread(kind)) == [
            LONG,
            f"re: {LONG}",
            "two",
            "re: two",
        ]
    assert said(echo_graph(worker(serde=encrypting())), thread("encrypted"))[0] == LONG
    assert saver.load("k").state == saver.load("k", thread_id="chat").state == STATE
    assert saver.load("k").metadata["cycle"] == 3
    with saver.lock("held", timeout=0) as held:  # a claim without a lease has lapsed
        assert held is None
    [waiting] = saver.list_threads(status="interrupted", filter={"user_id": "ana"})
    result = Shop().hand_built(saver).invoke(approval(waiting), waiting.config)
    assert texts(result["messages"])[-1] == "re: refunded"
    saver.delete_for_runs(["run"])
    assert len(list(saver.list(thread("chat")))) == 1


def test_a_newer_format_is_refused_and_left_alone(worker, on_cassandra, cassandra, prefix):
    memory, execute = on_cassandra.memory(f"{prefix}_chat"), cassandra.session.execute
    graph = echo_graph(worker(history=memory))
    graph.invoke({"messages": [HumanMessage("one", id="1")]}, thread())
    graph.update_state(thread(), {"messages": [RemoveMessage("1")]})
    worker().save(1, "k")
    where = "WHERE owner = %s AND section = %s AND id = %s AND part = %s"
    tables = f"{cassandra.name}.{prefix}"
    execute(f"UPDATE {tables}_rows SET note = '99' {where}", ("tt", "c", layout.HEADER, "born"))
    execute(
        f"UPDATE {tables}_shared SET body = %s {where}", (ormsgpack.packb([99]), "tk", "s", "k", "")
    )
    [mark] = [row for row in cassandra.rows(f"{prefix}_chat_marks") if row.row_id.time]
    update = (
        f"UPDATE {tables}_chat_marks SET body_blob = %s WHERE partition_id = 't' AND row_id = %s"
    )
    execute(update, ('{"format": 99}', mark.row_id))
    before = everything_in(cassandra, prefix)
    for call in (
        lambda: say(graph, "two"),
        lambda: worker().delete_thread("t"),
        lambda: said(echo_graph(InMemoryCheckpointer(history=memory))),
    ):
        with pytest.raises(StorageError, match=r"format 99.*upgrade"):
            call()
    assert "format 99" in worker().load("k").error
    assert "format 99" in worker().save(2, "k").error
    assert everything_in(cassandra, prefix) == before


def test_a_missing_piece_is_an_error_not_an_empty_channel(worker, cassandra, prefix):
    put(worker(), thread(), {"items": [LONG]})
    for text in ("one", "two"):
        say(echo_graph(worker(), "delta"), text, thread("delta"))
    rows = cassandra.rows(f"{prefix}_rows")
    piece = next(row for row in rows if row.owner == "tt" and row.section.startswith("p"))
    ancestor = [row for row in rows if row.owner == "tdelta" and row.part == "z"][3]
    delete = (
        f"DELETE FROM {cassandra.name}.{prefix}_rows WHERE owner = %s AND section = %s AND id = %s"
    )
    for row in (piece, ancestor):
        cassandra.session.execute(delete, (row.owner, row.section, row.id))
    with pytest.raises(StorageError, match="piece of thread 't' is missing"):
        worker().get_tuple(thread())
    with pytest.raises(StorageError, match="which delta channel 'messages' needs"):
        said(echo_graph(worker(), "delta"), thread("delta"))


@pytest.mark.parametrize("encrypted", [True, False])
def test_encryption_leaves_nothing_readable(worker, cassandra, prefix, encrypted):
    saver = worker(serde=encrypting() if encrypted else None)
    for kind in ["add_messages", "delta", *(["transcript"] if TranscriptChannel else [])]:
        graph = echo_graph(saver, kind)
        for text in ("secret-message", "secret-message" * 999, "ask"):
            say(graph, text, thread(kind, user_id="secret-user", api_key="hunter2"))
        graph.invoke(Command(resume="secret-answer"), thread(kind))
    for scope in ({}, {"thread_id": "t"}):
        saver.save(["secret-state"] * 50_000, "k", {"note": "secret-note"}, **scope)
    everything = repr([cassandra.rows(table) for table in cassandra.tables(prefix)])
    for word in ("message", "user", "answer", "state", "note"):
        assert (f"secret-{word}" in everything) != encrypted
    assert ("may I?" in everything) != encrypted
    assert "hunter2" not in everything


@dataclasses.dataclass
class Order:
    number: int


def test_a_named_state_follows_the_allowlist_and_is_never_pickled(worker):
    strict = worker(serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    assert 'state["rows"][1], of type Order' in strict.save({"rows": [0, Order(1)]}, "k").error
    worker(serde=JsonPlusSerializer(allowed_msgpack_modules=[Order])).save(Order(1), "k")
    assert "cannot load its Order" in strict.load("k").error
    pickling = worker(serde=JsonPlusSerializer(pickle_fallback=True))
    assert "of type object" in pickling.save([object()], "k").error
    loop = []
    loop.append(loop)
    assert "contains itself" in strict.save(loop, "k").error


def test_an_unreachable_database_gives_the_status_error():
    with CassandraCheckpointer(CassandraCredential(f"127.0.0.1:{free_port()}"), "ks") as saver:
        for result in (saver.save(1, "k"), saver.load("k"), saver.clear("k")):
            assert "cannot connect" in result.error
            assert result.to_dict()["Checkpointer"] == {
                "type": "CassandraCheckpointer",
                "ready": False,
            }
