"""The command on a real server."""

import pytest

from langgraph_nappai import CassandraChatMemory, CassandraCheckpointer, StorageError
from tests.cli.support import fill, opened
from tests.support.faults import leave_in_index
from tests.support.server import create_keyspace, session_of
from tests.support.tables import watching

READING = [
    ["threads", "--status", "interrupted"],
    ["threads", "--filter", "user_id=ana", "--unlocked", "--include-expired"],
    ["show", "waits"],
    ["transcript", "done"],
    ["check"],
]


@pytest.fixture
def service(on_cassandra):
    prefix = on_cassandra.prefix()
    memory = on_cassandra.memory(f"{prefix}_chat")
    saver = on_cassandra.saver(prefix, history=memory)
    fill(saver)
    return saver, memory, ["--table-prefix", prefix, "--chat-table", f"{prefix}_chat"]


@pytest.fixture
def ask(cassandra, service, nappai, monkeypatch):
    for name, value in cassandra.environment().items():
        monkeypatch.setenv(name, value)
    return lambda *arguments: nappai(*service[2], *arguments)


def test_reading_sends_only_selects_even_where_the_index_needs_cleaning(ask, service):
    saver = service[0]
    leave_in_index(saver, "gone", "interrupted", age=86400)
    with watching() as requests:
        results = [ask(*command) for command in READING]
    assert [(result.status, result.err) for result in results] == [(0, "")] * len(READING)
    assert ["waits" in result.out for result in results[:3]] == [True] * 3
    assert [request.cql for request in requests if not request.is_read] == []
    with watching() as requests:
        saver.list_threads(status="interrupted")
    assert not all(request.is_read for request in requests)


def test_a_wrong_name_creates_no_table(ask, cassandra):
    assert "no tables" in ask("threads", "--table-prefix", "typo").error
    assert "typo" in ask("delete", "done", "-y", "--chat-table", "typo").error
    assert "does not exist" in ask("check", "--keyspace", "typo").error
    assert cassandra.tables("typo") == []


def test_a_missing_table_reads_as_empty_and_a_write_is_refused(cassandra, service):
    table = f"{service[2][1]}_alone"
    with CassandraChatMemory(cassandra.session, cassandra.name, table) as memory:
        memory("t").add_user_message("hi")
    cassandra.session.execute(f"DROP TABLE {cassandra.name}.{table}_marks")
    with CassandraChatMemory(cassandra.session, cassandra.name, table, _read_only=True) as memory:
        assert [message.text for message in memory("t").page()] == ["hi"]
        with pytest.raises(StorageError, match="read-only"):
            memory("t").clear()
    assert cassandra.tables(table) == [table]


@pytest.mark.slow
def test_back_up_erase_and_restore(ask, service, file):
    saver, memory, _ = service
    assert len(ask("copy", "--to", file, "--json").json["copied"]) == 3
    with opened(file) as (_, copied):
        assert copied("done").messages == memory("done").messages
    erased = ask("delete", "--filter", "user_id=ana", "--yes", "--json").json["deleted"]
    assert (erased, list(memory.sessions())) == (["waits", "done"], ["broke"])
    assert sorted(ask("copy", "--from", file, "--json").json["copied"]) == ["done", "waits"]
    assert saver.get_thread("waits").status == "interrupted"
    assert [message.text for message in memory("done").messages] == ["hi", "Hello."]


@pytest.mark.slow
def test_a_role_that_may_only_select(launcher, nappai, monkeypatch):
    with launcher(secure=True) as servers, session_of(credential := servers.credential()) as admin:
        create_keyspace(admin, "ks")
        for statement in nappai("schema", "--keyspace", "ks", "--json").json:
            admin.execute(statement)
        admin.execute("CREATE ROLE reader WITH LOGIN = true AND PASSWORD = 'hunter2'")
        admin.execute("GRANT SELECT ON KEYSPACE ks TO reader")
        with (
            CassandraChatMemory(admin, "ks") as memory,
            CassandraCheckpointer(admin, "ks", history=memory) as saver,
        ):
            fill(saver)
        monkeypatch.setenv("CASSANDRA_CONTACT_POINTS", ",".join(credential._points()))
        monkeypatch.setenv("CASSANDRA_USERNAME", "reader")
        monkeypatch.setenv("CASSANDRA_PASSWORD", "hunter2")
        options = ["--keyspace", "ks", "--ca-file", credential.ca_file]
        options += ["--cert-file", credential.cert_file, "--key-file", credential.key_file]
        for command in READING:
            result = nappai(*options, *command)
            assert (result.status, result.err) == (0, "")
        assert "MODIFY" in nappai(*options, "delete", "done", "--yes").error
        monkeypatch.setenv("CASSANDRA_PASSWORD", "hunter3")
        error = nappai(*options, "check").error
        assert ("authentication failed" in error, "hunter" in error) == (True, False)
