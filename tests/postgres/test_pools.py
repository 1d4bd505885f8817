"""Our own connections, and pools as people make them."""

import asyncio
import gc
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from langgraph_nappai import PostgresCheckpointer, StorageError
from langgraph_nappai.backends.postgres import pools, spares
from tests.support.chat_worker import until
from tests.support.graphs import echo_graph, said, say, texts, thread

TWO = ["one", "re: one", "two", "re: two"]


def backends(postgres, url, which="usename IS NOT NULL"):
    name = url.split("=")[-1]
    return postgres.execute(
        f"SELECT pid FROM pg_stat_activity WHERE datname = '{name}' AND {which}"
    )


def two_turns(saver):
    say(graph := echo_graph(saver), "one")
    return texts(asyncio.run(graph.ainvoke({"messages": ["two"]}, thread()))["messages"])


def discard_all(db):
    db.execute("DISCARD ALL", prepare=False)


@pytest.mark.parametrize(
    "options",
    [
        {"kwargs": {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}},
        {"kwargs": {"prepare_threshold": None, "cursor_factory": psycopg.ClientCursor}},
        {"kwargs": {"autocommit": True}, "reset": discard_all},
    ],
)
def test_a_pool_of_one_connection_is_enough_and_gets_it_back_as_it_was(url, options):
    with ConnectionPool(url, min_size=1, **options) as pool, PostgresCheckpointer(pool) as saver:
        assert two_turns(saver) == TWO
        with pool.connection() as db:
            assert db.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
            assert db.autocommit == options["kwargs"].get("autocommit", False)
        assert pool.get_stats()["connections_num"] == 1


@pytest.mark.parametrize("kind", [ConnectionPool, AsyncConnectionPool])
def test_a_pool_that_is_not_open_is_said_to_be(url, kind):
    assert "not open yet" in PostgresCheckpointer(kind(url, open=False)).health().error


def test_why_the_callers_pool_cannot_connect_is_named(postgres):
    address = f"{postgres.url} user=nobody password=hunter2"
    with ConnectionPool(address, min_size=1, timeout=0.1) as pool:
        until(lambda: pool.get_stats().get("connections_errors"))
        error = PostgresCheckpointer(pool).health().error
    assert "password authentication failed" in error
    assert "hunter2" not in error


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_pool_serves_a_forked_child_only_if_that_opens_it(url):
    def in_child(check):
        if not (pid := os.fork()):
            try:
                os._exit(0 if check() else 1)
            finally:
                os._exit(2)
        return os.waitpid(pid, 0)[1] == 0

    saver = PostgresCheckpointer(pool := ConnectionPool(url, min_size=1, open=False))
    assert in_child(lambda: pool.open() or two_turns(saver) == TWO)
    with pool:
        assert in_child(lambda: "fork" in saver.health().error)
        assert said(echo_graph(saver)) == TWO


async def test_an_async_pool_is_used_on_its_own_loop_whichever_calls_first(url, monkeypatch):
    monkeypatch.setattr(pools, "_LOOP_PATIENCE", 600)
    loops = set()

    async def check(db):
        loops.add(asyncio.get_running_loop())

    saver = PostgresCheckpointer(pool := AsyncConnectionPool(url, open=False, check=check))
    async with pool, saver:
        await asyncio.to_thread(asyncio.run, saver.asave(1, "key"))
        assert (await saver.aload("key")).state == 1
        assert await asyncio.to_thread(two_turns, saver) == TWO
    assert loops == {asyncio.get_running_loop()}


async def test_a_blocking_run_on_the_loop_of_an_async_pool_never_waits_for_it(url, monkeypatch):
    monkeypatch.setattr(pools, "_LOOP_PATIENCE", 6000)
    async with AsyncConnectionPool(url, open=False) as pool, PostgresCheckpointer(pool) as saver:
        say(graph := echo_graph(saver), "one", durability="sync")
        assert texts(say(graph, "two")["messages"]) == TWO


async def test_a_blocked_loop_stops_no_other_caller_and_loses_no_connection(url, monkeypatch):
    monkeypatch.setattr(pools, "_LOOP_PATIENCE", 0.02)
    pool = AsyncConnectionPool(url, min_size=1, open=False)
    async with pool, PostgresCheckpointer(pool) as saver:
        async with pool.connection():  # so that a request waits in the pool when the loop stops
            with ThreadPoolExecutor(1) as other:
                turns = other.submit(two_turns, saver)
                await asyncio.to_thread(
                    until, lambda: turns.done() or pool.get_stats()["requests_waiting"]
                )
                assert turns.result() == TWO
        for _ in range(2):
            async with pool.connection():
                pass


def test_many_blocking_callers_share_ten_connections_that_go_when_idle(postgres, url, monkeypatch):
    monkeypatch.setattr(pools.wire, "SILENCE", 600)
    waiting = (
        "SELECT 1 FROM pg_stat_activity "
        "WHERE wait_event_type = 'Lock' AND datname = current_database()"
    )
    with PostgresCheckpointer(f"application_name=ours {url}") as saver:
        saver.save(1, "key")
        with ThreadPoolExecutor(30) as workers, psycopg.connect(url) as other:
            other.execute("LOCK TABLE nappai_rows")
            loads = [workers.submit(saver.load, "key") for _ in range(30)]
            until(lambda: len(postgres.execute(waiting, url)) >= 10)
        assert [one.result().state for one in loads] == [1] * 30
        assert len(backends(postgres, url, "application_name = 'ours'")) == 10
        monkeypatch.setattr(spares, "LONGEST_IDLE", -1)
        saver.load("key")
        until(lambda: not backends(postgres, url))


def test_closing_leaves_no_connection_and_no_warning(postgres, url, recwarn):
    with PostgresCheckpointer(url) as saver:
        saver.save(1, "key")
        gc.collect()  # what other tests have left
        recwarn.clear()
    assert [one for one in recwarn if "psycopg" in one.filename] == []
    until(lambda: not backends(postgres, url))


def test_a_session_that_the_server_has_ended_is_replaced_quietly(postgres, url, caplog):
    with PostgresCheckpointer(url) as saver:
        say(graph := echo_graph(saver), "one")
        for (pid,) in backends(postgres, url):
            postgres.execute(f"SELECT pg_terminate_backend({pid}, 60000)")  # it waits for the end
        assert texts(say(graph, "two")["messages"]) == TWO
    ours = [one for one in caplog.records if one.thread == threading.get_ident()]
    assert [one for one in ours if one.levelno > logging.INFO] == []


def test_a_session_that_has_idled_out_is_replaced(postgres, url):
    def idle_out(db):
        if not timed_out.is_set():
            timed_out.set()
            db.execute("SET idle_session_timeout = 1")
            until(lambda: (db.info.backend_pid,) not in backends(postgres, url))

    timed_out = threading.Event()
    with ConnectionPool(url, min_size=1, kwargs={"autocommit": True}, configure=idle_out) as pool:
        assert two_turns(PostgresCheckpointer(pool)) == TWO


def test_a_read_only_server_is_read_and_is_left_at_the_first_write(postgres, url):
    setting = f"ALTER DATABASE {url.split('=')[-1]} SET default_transaction_read_only"
    with PostgresCheckpointer(url) as saver:
        say(graph := echo_graph(saver), "one")
        postgres.execute(f"{setting} = on")
        saver.close()
        assert said(graph) == TWO[:2]
        with pytest.raises(StorageError, match="read-only"):
            saver.update_thread("t", {"title": "a"})
        postgres.execute(f"{setting} = off")  # as when its address has moved to the new primary
        assert texts(say(graph, "two")["messages"]) == TWO


def test_any_text_is_stored_whatever_the_clients_encoding(url, monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "LATIN1")
    with PostgresCheckpointer(url) as saver:
        say(echo_graph(saver), "hi", thread("会話"))
        assert [one.thread_id for one in saver.list_threads()] == ["会話"]
