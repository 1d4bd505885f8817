"""Connecting, forking and closing, against a real server."""

import asyncio
import gc
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import cassio
import pytest
from cassandra import ConsistencyLevel, policies
from cassandra.cluster import ResponseFuture, Session
from langchain_core.messages import HumanMessage

from langgraph_nappai import (
    CassandraChatMemory,
    CassandraCheckpointer,
    CassandraCredential,
    StorageError,
)
from langgraph_nappai.backends.cassandra.chat import SESSIONS
from langgraph_nappai.backends.cassandra.connection import database, times
from langgraph_nappai.core.steps import run
from tests.support.graphs import echo_graph, said, say, texts, thread
from tests.support.server import free_port, session_of
from tests.support.tables import scratch_keyspace, watching


def round_trip(memory):
    memory("s").clear()
    memory("s").add_user_message("hi")
    return texts(memory("s").messages)


def run_program(cassandra, program):
    setup = "from langgraph_nappai import *\ncredential = CassandraCredential.from_env()\n"
    command = [sys.executable, "-c", setup + textwrap.dedent(program)]
    subprocess.run(command, env=os.environ | cassandra.environment(), check=True, timeout=120)


def test_nappais_cluster_arguments_and_our_defaults(on_cassandra, monkeypatch):
    memory = on_cassandra.memory(cluster_kwargs={"load_balancing_policy": "TokenAwarePolicy"})
    assert round_trip(memory) == ["hi"]
    monkeypatch.delattr(Session, "prepare")
    with watching() as requests:
        round_trip(memory)
    for request in (one.future for one in requests):
        assert request.message.consistency_level == ConsistencyLevel.LOCAL_QUORUM
        assert request._connection._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_callers_session_stays_the_callers(cassandra, on_cassandra):
    table = f"{on_cassandra.prefix()}_chat"
    with session_of(cassandra.credential) as session:
        profile = session.get_execution_profile(
            next(iter(session.cluster.profile_manager.profiles))
        )
        profile.row_factory = lambda names, rows: [repr(row) for row in rows]
        session.set_keyspace(cassandra.name)
        with CassandraChatMemory(session, table_name=table) as memory:
            assert round_trip(memory) == ["hi"]
        assert session.execute(f"SELECT partition_id FROM {table}").one() == "('s',)"
        with pytest.raises(ValueError, match="session that is open"):
            CassandraChatMemory(session, cluster_kwargs={"port": 1})


def test_a_shared_session_outlives_one_object_and_the_servers_prepared_statements(cassandra):
    def used():
        memory = CassandraChatMemory(session, cassandra.name, table_name="forgotten")
        assert memory("other").messages == []
        return memory

    with session_of(cassandra.credential) as session:
        kept, dropped = used(), used()
        assert len(session._request_init_callbacks) == 1
        dropped.close()
        del dropped
        gc.collect()
        # A change of shape makes the server forget the table's statements, as a restart does.
        session.execute(f"ALTER TABLE {cassandra.name}.forgotten ADD extra int")
        kept("s").add_messages([HumanMessage("one"), HumanMessage("two")])
        assert texts(kept("s").messages) == ["one", "two"]
        kept.close()
        gc.collect()
        assert session._request_init_callbacks == []


def test_objects_on_one_session_keep_their_own_consistency(cassandra, on_cassandra):
    table, levels = f"{on_cassandra.prefix()}_chat", [ConsistencyLevel.ONE, ConsistencyLevel.ALL]
    memories = [
        CassandraChatMemory(
            cassandra.session,
            cassandra.name,
            table_name=table,
            cluster_kwargs={"consistency_level": level},
        )
        for level in levels
    ]
    for memory in memories:
        round_trip(memory)
    for memory, level in zip(memories, levels, strict=True):
        with watching() as requests:
            round_trip(memory)
        assert {one.future.message.consistency_level for one in requests} == {level}


def test_rows_and_their_cursor_come_from_one_reply(on_cassandra, monkeypatch):
    memory, outcome = on_cassandra.memory(), database.outcome
    for name in "abc":
        memory(name).add_user_message("hi")
    everything = (-(2**63), 2**63 - 1, 100)

    def with_a_second_reply(future):
        result = yield from outcome(future)
        if requests:
            request, answered = requests.pop().future, threading.Event()
            request.message.fetch_size = 100  # so this reply has no cursor
            request.row_factory = lambda names, rows: answered.set() or rows
            request._query(request.coordinator_host)  # as a speculative request does
            assert answered.wait(20)
        return result

    monkeypatch.setattr(database, "outcome", with_a_second_reply)
    with watching() as requests:
        rows, cursor = run(memory._database.page(SESSIONS, everything, 2, None))
    assert len(rows) == 2
    assert cursor is not None


def test_a_ttl_that_ends_after_january_2038_is_still_stored(cassandra, on_cassandra, monkeypatch):
    years = 19 * 365 * 86400  # ends as ten years will, counted from a later day
    monkeypatch.setattr(times, "_LONGEST_TTL", years)
    table = f"{on_cassandra.prefix()}_chat"
    history = on_cassandra.memory(table, ttl=years)("s")
    history.add_messages([HumanMessage("one"), HumanMessage("two")])
    history.add_user_message("three")
    assert texts(history.messages) == ["one", "two", "three"]
    for (left,) in cassandra.session.execute(
        f"SELECT TTL(body_blob) FROM {cassandra.name}.{table}"
    ):
        assert time.time() + left > 2**31 - 86400
    graph = echo_graph(on_cassandra.saver(ttl=years // 2))
    say(graph, "hi", thread())
    assert said(graph, thread()) == ["hi", "re: hi"]


def test_two_tenants_never_mix_and_cassios_session_is_left_alone(
    cassandra, on_cassandra, monkeypatch
):
    table = f"{on_cassandra.prefix()}_chat"
    monkeypatch.setattr(cassio.config, "default_session", None)
    monkeypatch.setattr(cassio.config, "default_keyspace", None)
    own = on_cassandra.memory(table)
    assert round_trip(own) == ["hi"]
    with pytest.raises(ValueError, match=r"cassio\.init"):
        CassandraChatMemory()
    with scratch_keyspace(cassandra.credential) as other:
        cassio.init(session=other.session, keyspace=other.name)
        with CassandraChatMemory(table_name=table) as tenant:
            cassio.init(session=cassandra.session, keyspace=cassandra.name)
            tenant("s").add_user_message("theirs")
            assert (texts(own("s").messages), texts(tenant("s").messages)) == (["hi"], ["theirs"])


def test_several_workers_start_at_once_on_an_empty_keyspace(cassandra):
    def start(name):
        memory = workers.enter_context(CassandraChatMemory(empty.credential))
        saver = workers.enter_context(CassandraCheckpointer(empty.credential, history=memory))
        graph = echo_graph(saver)
        say(graph, "hi", thread(name))
        return graph

    with (
        scratch_keyspace(cassandra.credential) as empty,
        ExitStack() as workers,
        ThreadPoolExecutor(4) as pool,
    ):
        for name, graph in enumerate(list(pool.map(start, range(4)))):
            assert said(graph, thread((name + 1) % 4)) == ["hi", "re: hi"]


def test_a_worker_starts_on_a_table_that_is_still_being_made(cassandra):
    listed = "SELECT * FROM system_schema.columns WHERE keyspace_name = %s AND table_name = %s"

    def start(table, name):
        while name and not first.done() and not empty.session.execute(listed, (empty.name, table)):
            pass
        with CassandraChatMemory(empty.session, keyspace=empty.name, table_name=table) as memory:
            memory(name).add_user_message("hi")
            return texts(memory(name).messages)

    with scratch_keyspace(cassandra.credential) as empty, ThreadPoolExecutor(4) as pool:
        for table in (f"t{number}" for number in range(15)):  # the gap is hit only now and then
            first = pool.submit(start, table, 0)
            others = [pool.submit(start, table, name) for name in (1, 2, 3)]
            assert [worker.result() for worker in (first, *others)] == [["hi"]] * 4


def test_a_dropped_table_is_not_waited_for_once_a_connection_has_settled(cassandra, monkeypatch):
    monkeypatch.setattr(database, "_SCHEMA_SPREADS", 0)
    with (
        scratch_keyspace(cassandra.credential) as own,
        CassandraChatMemory(own.credential) as memory,
    ):
        assert memory("s").messages == []
        own.session.execute(f"DROP TABLE {own.name}.message_store")
        with watching() as requests, pytest.raises(StorageError, match="message_store"):
            memory("s").recent(1)
        assert len(requests) == 1


async def test_connecting_does_not_block_the_event_loop(on_cassandra, monkeypatch):
    loop_ran, prepare = threading.Event(), Session.prepare

    def prepare_once_the_loop_runs(*args):
        assert loop_ran.wait(20)
        return prepare(*args)

    monkeypatch.setattr(Session, "prepare", prepare_once_the_loop_runs)
    reading = asyncio.create_task(on_cassandra.memory()("s").aget_messages())
    await asyncio.sleep(0.2)
    loop_ran.set()
    assert await reading == []


def test_a_forked_child_connects_anew(cassandra, on_cassandra):
    program = f"""
        import os
        history = CassandraChatMemory(credential, table_name="{on_cassandra.prefix()}_chat")("s")
        history.add_user_message("parent")
        if os.fork() == 0:
            history.add_user_message("child")
            os._exit(0)
        os.wait()
        assert [message.content for message in history.messages] == ["parent", "child"]
    """
    run_program(cassandra, program)


def test_closing_leaves_no_thread_or_socket(cassandra, on_cassandra):
    program = f"""
        import gc, socket, threading
        def open_sockets():
            return [s for s in gc.get_objects() if type(s) is socket.socket and s.fileno() >= 0]
        memory = CassandraChatMemory(credential, table_name="{on_cassandra.prefix()}_chat")
        assert threading.active_count() == 1 and not open_sockets()
        memory("s").add_user_message("hi")
        assert open_sockets()
        memory.close()
        memory.close()
        for other in set(threading.enumerate()) - {{threading.main_thread()}}:
            other.join(5)
        assert threading.active_count() == 1, threading.enumerate()
        assert not open_sockets()
    """
    run_program(cassandra, program)


async def test_closing_ends_the_calls_that_are_under_way(on_cassandra, monkeypatch):
    memory, sent = on_cassandra.memory(cluster_kwargs={"request_timeout": 600}), threading.Event()
    round_trip(memory)
    # The driver drops a retry like this once its session is shut down.
    monkeypatch.setattr(ResponseFuture, "send_request", lambda *args, **kwargs: sent.set())
    reading = asyncio.create_task(memory("s").aget_messages())
    assert await asyncio.to_thread(sent.wait, 20)
    await memory.aclose()
    with pytest.raises(StorageError, match="closed"):
        await asyncio.wait_for(reading, 20)


def test_threads_that_use_a_checkpointer_as_it_closes_all_raise(on_cassandra):
    saver, busy, errors = on_cassandra.saver(), threading.Semaphore(0), []
    graph = echo_graph(saver)

    def chat(name):
        try:
            while True:
                say(graph, "hi", thread(name))
                busy.release()
        except StorageError as error:
            errors.append(str(error))

    workers = [threading.Thread(target=chat, args=(n,), daemon=True) for n in range(8)]
    for one in workers:
        one.start()
    assert all(busy.acquire(timeout=60) for _ in workers)
    saver.close()
    for one in workers:
        one.join(5)
    assert ["closed" in error for error in errors] == [True] * 8


@pytest.mark.parametrize("as_object", [False, True])
def test_a_wrong_data_centre_is_named_beside_the_real_one(cassandra, on_cassandra, as_object):
    policy = {"name": "TokenAwarePolicy", "local_dc": "mars"}
    if as_object:
        policy = policies.TokenAwarePolicy(policies.DCAwareRoundRobinPolicy("mars"))
    real = cassandra.session.cluster.metadata.all_hosts()[0].datacenter
    memory = on_cassandra.memory(cluster_kwargs={"load_balancing_policy": policy})
    before = set(threading.enumerate())
    with pytest.raises(StorageError, match=f"local_dc is 'mars'.*{real}"):
        round_trip(memory)
    for started in set(threading.enumerate()) - before:
        started.join(5)
        assert not started.is_alive()


def test_a_closed_memory_says_so(on_cassandra):
    with on_cassandra.memory() as memory:
        pass
    with pytest.raises(StorageError, match="closed"):
        round_trip(memory)


def test_an_unreachable_host_is_named():
    memory = CassandraChatMemory(CassandraCredential(f"127.0.0.1:{free_port()}"), "ks")
    with memory, pytest.raises(StorageError, match=r"cannot connect.*127\.0\.0\.1.*refused"):
        round_trip(memory)


def test_a_missing_keyspace_is_named_and_not_created(cassandra):
    with CassandraChatMemory(cassandra.credential, "nappai_absent") as memory:
        for _ in range(2):
            with pytest.raises(StorageError, match="keyspace nappai_absent does not exist"):
                round_trip(memory)


@pytest.mark.parametrize(
    "shape",
    [
        "(id int PRIMARY KEY)",
        "(partition_id text, row_id timeuuid, body_blob text, PRIMARY KEY (partition_id, row_id))",
    ],
)
def test_a_table_of_another_shape_is_refused(cassandra, on_cassandra, shape):
    name = f"odd_{len(shape)}"
    cassandra.session.execute(f"CREATE TABLE {cassandra.name}.{name} {shape}")
    with pytest.raises(StorageError, match=f"{name} has another shape"):
        round_trip(on_cassandra.memory(name))
    assert cassandra.tables(name) == [name]
