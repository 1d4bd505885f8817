"""The server's limits, a throttled or moved host, a machine that slept, and a process that ends."""

import dataclasses
import os
import socket
import subprocess
import sys
import time
import uuid

import pytest
from cassandra.concurrent import execute_concurrent_with_args
from cassandra.query import BatchStatement, BatchType
from cassandra.util import uuid_from_time
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

from langgraph_nappai import CassandraCheckpointer, InMemoryCheckpointer, StorageError, copy_threads
from tests.support.chat_worker import until
from tests.support.graphs import echo_graph, said, say, texts, thread
from tests.support.proxy import Proxy

TOO_MANY = 101_000  # tombstones for one request


@pytest.fixture
def expire(cassandra):
    """Writes rows of which nothing but tombstones is left a second later."""

    def write(table, columns, rows):
        marks = ", ".join("?" * len(rows[0]))
        cql = f"INSERT INTO {cassandra.name}.{table} ({columns}) VALUES ({marks}) USING TTL 1"
        prepared, requests = cassandra.session.prepare(cql), []
        for start in range(0, len(rows), 200):
            batch = BatchStatement(BatchType.UNLOGGED)
            for row in rows[start : start + 200]:
                batch.add(prepared, row)
            requests.append(cassandra.session.execute_async(batch))
        for request in requests:
            request.result()
        time.sleep(1.1)

    return write


@pytest.mark.slow
def test_sessions_and_messages_are_read_among_expired_rows(on_cassandra, prefix, expire):
    memory, began = on_cassandra.memory(table := f"{prefix}_chat"), time.time() - 1000
    memory("long").add_user_message("last")
    ids = [uuid_from_time(began + number / 1000) for number in range(TOO_MANY)]
    sessions = ["long", "dead"]
    rows = [(name, id, "") for name in sessions for id in ids]
    rows += [(f"old {number // 100}", id, "") for number, id in enumerate(ids)]
    expire(table, "partition_id, row_id, body_blob", rows)
    assert list(memory.sessions()) == ["long"]
    history = memory("long")
    assert texts(history.messages) == texts(history.recent(include_system=True)) == ["last"]
    history.clear()


@pytest.mark.slow
def test_keys_are_listed_and_backed_up_among_expired_ones(on_cassandra, prefix, expire):
    saver, columns = on_cassandra.saver(prefix), "owner, section, id, part, note"
    for scope in (None, "job"):
        saver.save(1, "état", thread_id=scope)
    keys = [f"state_{uuid.uuid4().hex}" for _ in range(TOO_MANY)]
    expire(f"{prefix}_shared", columns, [("t" + key, "s", key, "", "1") for key in keys])
    rows = [("tjob", "s", key, "", "1") for key in keys]
    expire(f"{prefix}_rows", columns, rows)
    assert saver.list_keys() == saver.list_keys(thread_id="job") == ["état"]
    copy_threads(saver, backup := InMemoryCheckpointer(), ["job"])
    assert backup.list_keys(thread_id="job") == ["état"]
    saver.delete_thread("job")


def test_a_thread_with_many_subgraph_calls_and_runs_is_copied_renewed_and_erased(
    on_cassandra, prefix
):
    inner = StateGraph(MessagesState).add_node("step", lambda _: {}).add_edge(START, "step")
    builder = StateGraph(MessagesState).add_node("call", inner.compile())
    builder.add_conditional_edges(START, lambda _: [Send("call", {"messages": []})] * 20)
    source, name = InMemoryCheckpointer(), "长" * 300
    for _ in range(30):
        say(builder.compile(source), "hi", thread(name, run_id=str(uuid.uuid4())))
    saver = on_cassandra.saver(prefix)
    assert copy_threads(source, saver).copied == [name]
    saver.copy_thread(name, "copy")
    renewing = on_cassandra.saver(prefix, ttl=3600)
    assert len(say(builder.compile(renewing), "hi", thread(name))["messages"]) == 31
    saver.delete_thread(name)
    assert [one.thread_id for one in saver.list_threads()] == ["copy"]


def test_a_turn_waits_out_throttling_but_not_beyond_the_timeout(cassandra, prefix):
    with Proxy(cassandra.credential) as proxy:
        options = proxy.cluster_kwargs | {"request_timeout": 1}
        with CassandraCheckpointer(proxy.credential, None, prefix, cluster_kwargs=options) as saver:
            say(graph := echo_graph(saver), "a")
            proxy.overloaded_until = time.monotonic() + 0.2
            say(graph, "b")
            assert said(graph) == ["a", "re: a", "b", "re: b"]
            proxy.overloaded_until = time.monotonic() + 3600
            with pytest.raises(StorageError, match="overloaded"):
                said(graph)


def test_a_host_that_returns_under_another_address_is_found(cassandra, prefix, monkeypatch):
    names, real = {"moving.test": "127.0.0.2"}, socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: real(names.get(host, host), *a, **k)
    )
    with Proxy(cassandra.credential, ("127.0.0.2", 0)) as old:
        credential = dataclasses.replace(old.credential, contact_points=f"moving.test:{old.port}")
        new = Proxy(cassandra.credential, ("127.0.0.3", old.port))
        with new, CassandraCheckpointer(credential, None, prefix) as saver:
            say(echo_graph(saver), "a")
            names["moving.test"] = "127.0.0.3"
            old.close()
            until(lambda: saver.health().ok, seconds=40)
            assert said(echo_graph(saver)) == ["a", "re: a"]


@pytest.mark.parametrize("clock", ["monotonic_ns", "time_ns"])
def test_the_store_keeps_the_servers_time_when_a_clock_jumps(
    on_cassandra, prefix, monkeypatch, clock
):
    store, real = on_cassandra.store(prefix), getattr(time, clock)
    store.get(("ana",), "key")
    with monkeypatch.context() as jumped:
        jumped.setattr(time, clock, lambda: real() - 7200 * 10**9)
        store.put(("ana",), "key", {}, ttl=10)
    assert on_cassandra.store(prefix).get(("ana",), "key") is not None


def test_a_damaged_item_of_the_store_is_an_error(on_cassandra, cassandra, prefix):
    on_cassandra.store(prefix).put(("ana",), "key", {"refund": 100})
    change = f"INSERT INTO {cassandra.name}.{prefix}_store (namespace, section, slot, body) "
    rows = [
        (*row[:3], row.body.replace(b"100", b"900")) for row in cassandra.rows(f"{prefix}_store")
    ]
    later = f"VALUES (%s, %s, %s, %s) USING TIMESTAMP {2**62}"
    execute_concurrent_with_args(cassandra.session, change + later, rows)
    with pytest.raises(StorageError, match="damaged"):
        on_cassandra.store(prefix).get(("ana",), "key")


def test_without_libev_it_works_and_closes_at_exit(cassandra, prefix):
    program = f"""
import atexit, sys
sys.modules["cassandra.io.libevwrapper"] = None
from langgraph_nappai import CassandraCheckpointer, CassandraCredential
saver = CassandraCheckpointer(CassandraCredential.from_env(), table_prefix="{prefix}")
print(saver.save(1, "key").status)
atexit.register(lambda: print(saver.close() or "closed"))
"""
    environment = os.environ | cassandra.environment()
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.stdout.split() == [b"saved", b"closed"], done.stderr
