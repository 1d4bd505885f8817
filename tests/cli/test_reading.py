"""`threads`, `show`, `transcript`, `schema` and `check`, on a file."""

import datetime
import math
import random
import sqlite3
import sys
import uuid
from contextlib import closing

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import SecretStr

from langgraph_nappai import SqliteCheckpointer
from tests.cli.support import config, fill_file, in_process, opened, say, support_graph

KEY = "sixteen byte key"
READING = [["threads"], ["show", "waits"], ["transcript", "done"], ["check"]]


@pytest.fixture
def ask(nappai, file):
    fill_file(file)
    return lambda *arguments: nappai("--sqlite", file, *arguments)


def ids(result):
    assert (result.status, result.err) == (0, "")
    return [thread["thread_id"] for thread in result.json]


def test_threads_by_status_and_metadata(ask):
    for options, expected in [
        ([], ["broke", "waits", "done"]),
        (["--status", " Interrupted"], ["waits"]),
        (["--filter", "user_id = ana"], ["waits", "done"]),
        (["--filter", "user_id=7"], ["broke"]),
        (["--filter", "user_id=ana", "--filter", "vip:=true"], ["done"]),
        (["--filter", "user_id=nobody"], []),
        (["--locked"], []),
        (["--older-than", "0"], ["broke", "waits", "done"]),
        (["--older-than", "86400"], []),
    ]:
        assert ids(ask("threads", "--json", *options)) == expected


def test_a_table_says_how_to_get_the_next_page(ask):
    first = ask("threads", "--limit", 2)
    rows = [line.split()[:2] for line in first.out.splitlines()]
    assert rows == [["Thread", "Status"], ["broke", "error"], ["waits", "interrupted"]]
    assert ids(ask("threads", "--json", first.err.split()[-1])) == ["done"]


def test_options_may_come_before_or_after_the_command(ask, nappai, file):
    assert nappai("--json", "threads", "--sqlite", file) == ask("threads", "--json")


def test_show(ask):
    shown = ask("show", "waits", "--json").json
    assert (shown["status"], shown["metadata"]) == ("interrupted", {"user_id": "ana"})
    assert [one["value"] for one in shown["interrupts"]] == [{"amount": 40, "currency": "EUR"}]
    steps = [(one["step"], [task["node"] for task in one["tasks"]]) for one in shown["steps"]]
    assert steps == [(-1, []), (0, ["__start__"]), (1, ["answer"])]
    assert '{"amount": 40, "currency": "EUR"}' in ask("show", "waits").out
    assert "RuntimeError('fail now')" in ask("show", "broke").out
    assert [one["step"] for one in ask("show", "done", "--steps", 1, "--json").json["steps"]] == [1]


def test_the_stored_size_is_that_of_the_rows(nappai, file):
    with opened(file) as (saver, _):
        for turn in range(30):
            say(support_graph(saver), "long", random.Random(turn).randbytes(500).hex())
    with closing(sqlite3.connect(file)) as db:
        [(size,)] = db.execute("SELECT sum(length(body)) FROM nappai_rows WHERE owner = 'tlong'")
    shown = nappai("show", "long", "--sqlite", file, "--json").json
    assert (shown["stored_bytes"], shown["checkpoints"], len(shown["steps"])) == (size, 90, 20)


def test_a_transcript_follows_the_current_branch(nappai, file):
    with opened(file) as (saver, _):
        graph = support_graph(saver)
        say(graph, "t", "one")
        fork = graph.get_state(config("t")).config
        say(graph, "t", "two")
        graph.invoke({"messages": [("user", "edited")]}, fork)

    def texts(*options):
        found = nappai("transcript", "t", "--sqlite", file, "--json", *options).json
        return [message["content"] for message in found if message["type"] == "human"]

    assert texts() == ["one", "edited"]
    assert texts("--limit", 2) == ["edited"]
    assert texts("--include-replaced") == ["one", "two", "edited"]


def test_a_transcript_shows_tool_calls_and_names_other_content(nappai, file):
    content = [{"type": "text", "text": "Look."}, {"type": "image", "data": b"\xff"}]
    call = {"name": "pay", "args": {"amount": 40}, "id": "1"}
    with opened(file) as (_, memory):
        memory("t").add_messages([AIMessage(content, tool_calls=[call]), AIMessage("\ud800")])
    shown = nappai("transcript", "t", "--sqlite", file).out.split()
    assert shown[2:] == ["ai", "Look.", "<image>", "pay(amount=40)", "ai", r"\ud800"]
    assert nappai("transcript", "t", "--sqlite", file, "--json").json[1]["content"] == "\ud800"


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_stored_text_takes_no_effect(nappai, file, options):
    text = "[red]:smile:[/nothing]\x1b[2J\x9b\x07\r\u202e"
    with opened(file) as (saver, _):
        say(support_graph(saver, text), text, "refund", title=text)
        say(support_graph(saver), "broke", "fail" + text)
    for command in (["threads"], ["show", text], ["show", "broke"], ["transcript", "broke"]):
        result = nappai("--sqlite", file, *command, *options)
        assert "[red]:smile:[/nothing]" in result.out
        assert result.out.replace("\n", "").isprintable()
    assert nappai("--sqlite", f"{file}{text}", "check").error.isprintable()


def test_any_value_is_shown_as_plain_data(nappai, file):
    question = {
        "when": datetime.datetime(2030, 1, 2),
        "who": uuid.UUID(int=1),
        "password": SecretStr("hunter2"),
        "raw": b"\xff",
        "nan": math.nan,
        (1, 2): {3},
    }
    with opened(file) as (saver, _):
        say(support_graph(saver, question), "t", "refund")
    [shown] = nappai("show", "t", "--sqlite", file, "--json").json["interrupts"]
    expected = ["2030-01-02T00:00:00", str(uuid.UUID(int=1)), "***", "_w==", None, [3]]
    assert list(shown["value"].values()) == expected


def test_a_pickle_is_not_opened(nappai, file):
    with opened(file, serde=JsonPlusSerializer(pickle_fallback=True)) as (saver, _):
        say(support_graph(saver, 1j), "t", "refund")
    assert "<pickle, " in nappai("show", "t", "--sqlite", file).out


def test_no_class_of_the_application_is_imported(file):
    fill_file(file)
    code = """if True:
        import sys
        from langgraph_nappai.cli import main
        for command in (["threads"], ["show", "waits"], ["copy", "--to", sys.argv[1] + "2"]):
            assert main(["--sqlite", sys.argv[1], *command]) == 0
        assert not {"tests", "cassandra"} & sys.modules.keys()
    """
    done = in_process(code, file)
    assert (done.returncode, done.stderr) == (0, "")
    assert '"amount": 40' in done.stdout


def test_reading_changes_and_creates_nothing(ask, nappai, file):
    before = file.read_bytes()
    for command in READING:
        assert ask(*command).status == 0
        assert "missing.db" in nappai("--sqlite", file.with_name("missing.db"), *command).error
    assert (file.read_bytes(), list(file.parent.iterdir())) == (before, [file])


def test_encrypted_threads_need_the_key(nappai, file, monkeypatch):
    fill_file(file, serde=EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode()))
    for key, cause in [("", "LANGGRAPH_AES_KEY"), ("short", "16, 24"), (KEY[::-1], "another key")]:
        monkeypatch.setenv("LANGGRAPH_AES_KEY", key)
        assert cause in nappai("show", "waits", "--sqlite", file).error
        assert cause in nappai("threads", "--sqlite", file).error
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    assert ids(nappai("threads", "--sqlite", file, "--filter=user_id=7", "--json")) == ["broke"]


def test_each_mistake_is_one_line(ask, nappai, file):
    for arguments, cause in [
        (["show", "nobody"], "no thread 'nobody'"),
        (["transcript", "nobody"], "no transcript 'nobody'"),
        (["show"], "ID"),
        (["threads", "--status", "stuck"], "status must be one of"),
        (["threads", "--limit", "many"], "--limit"),
        (["threads", "--before", "x"], "before"),
        (["threads", "--filter", "ana"], "KEY=VALUE"),
        (["threads", "--filter", "a:=b"], "JSON"),
        (["threads", "--filter", "a=1", "--filter", "a=2"], "two values"),
        (["thread"], "No such command"),
        (["schema"], "for a server"),
    ]:
        assert cause in ask(*arguments).error
    assert "--sqlite FILE" in nappai("threads").error
    file.write_text("This is not a database. " * 10)
    assert "not a database" in ask("threads").error


def test_check(ask, nappai, file):
    assert ask("check").out.startswith("OK")
    assert ask("check", "--json").json["transcripts"] is True
    with SqliteCheckpointer(file.with_name("other.db")) as saver:
        saver.list_keys()
    assert (
        nappai("check", "--json", "--sqlite", file.with_name("other.db")).json["transcripts"]
        is False
    )
    file.write_bytes(b"")
    result = ask("check", "--json")
    assert (result.json["ok"], "no tables" in result.error) == (False, True)


def test_schema_needs_only_a_keyspace(nappai):
    cql = nappai("schema", "--keyspace", "App", "--table-prefix", "x", "--chat-table", "chat").out
    assert all(f'"app"."{table}"' in cql for table in ("x_rows", "chat", "chat_marks"))
    assert "--keyspace" in nappai("schema").error


def test_help(nappai):
    assert "transcript" in nappai().out
    assert "postgresql://" in nappai("copy", "--help").out
    assert nappai("--version").out[0].isdigit()


def test_without_the_extra_it_says_how_to_get_it(nappai, monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    assert 'pip install "langgraph-nappai[cli]"' in nappai("threads").error
