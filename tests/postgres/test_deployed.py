"""PostgreSQL as it is deployed: pools, a pooler, schemas, roles, and neighbours."""

import asyncio
import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from langgraph_nappai import PostgresChatMemory, PostgresCheckpointer, StorageError
from langgraph_nappai.backends.postgres import pools
from langgraph_nappai.cli import main
from tests.runs.support import Gate
from tests.support.chat_worker import until
from tests.support.faults import before_write, shorten_holds
from tests.support.graphs import echo_graph, said, say, texts, thread
from tests.support.server import free_port

ONE = ["one", "re: one"]


def chat(place, *names, **options):
    """Uses every kind of statement."""
    with (
        PostgresChatMemory(place, *names, ttl=60) as memory,
        PostgresCheckpointer(
            place, *names, history=memory, ttl=60, keep_last=2, **options
        ) as saver,
    ):
        graph, config = echo_graph(saver), thread(name := os.urandom(4).hex(), user_id=name)
        say(graph, "ask", config)
        saver.update_thread(name, {"title": "a"})
        [waiting] = saver.list_threads(status="interrupted", filter={"user_id": name})
        asyncio.run(graph.ainvoke(Command(resume="yes"), waiting.config))
        assert texts(memory(name).page()) == ["ask", "re: yes"]
        assert saver.save(1, "key", thread_id=name).status == "saved"
        assert saver.delete_threads(filter={"user_id": name}) == [name]


def test_eight_workers_start_at_once_behind_pgbouncer(postgres, url):
    with postgres.behind_pgbouncer() as pooler, ThreadPoolExecutor(8) as workers:
        list(workers.map(chat, [f"{pooler} {url.split()[-1]}"] * 8, [" My-App "] * 8))
    schemas = postgres.execute(
        "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename ~ 'nappai'", url
    )
    assert schemas == [("my-app",)]


@pytest.mark.parametrize("options", [{}, {"autocommit": True, "row_factory": dict_row}])
def test_the_callers_blocking_pool_serves_both_kinds_of_call_and_stays_open(url, options):
    with ConnectionPool(url, kwargs=options, min_size=1) as pool:
        chat(pool)
        assert not pool.closed


@pytest.mark.parametrize("kind", ["url", "async pool", "async pool on a slow loop"])
async def test_200_conversations_run_on_10_connections(postgres, url, kind, monkeypatch):
    if "slow" in kind:
        monkeypatch.setattr(pools, "_LOOP_PATIENCE", 0.01)
    arrived, peak = asyncio.Barrier(200), []

    async def reply(state):
        if not await arrived.wait():  # all 200 are in a node
            count = (
                "SELECT count(*) FROM pg_stat_activity "
                f"WHERE datname = '{url.split('=')[-1]}' AND backend_type = 'client backend'"
            )
            peak.append(postgres.execute(count)[0][0])
        return {"messages": [("ai", "ok")]}

    builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
    pool = AsyncConnectionPool(url, min_size=1, max_size=10, open=False)
    async with (
        pool if kind != "url" else contextlib.nullcontext(url) as place,
        PostgresCheckpointer(place) as saver,
    ):
        graph = builder.compile(saver)
        await asyncio.gather(*(graph.ainvoke({"messages": ["hi"]}, thread(n)) for n in range(200)))
        assert peak[0] <= 10
        assert len(await saver.alist_threads(status="finished")) == 200
        assert (
            said(graph, thread(1))
            == await asyncio.to_thread(said, graph, thread(2))
            == ["hi", "ok"]
        )


async def test_an_async_call_leaves_the_loop_free_while_the_server_waits(url):
    async with PostgresCheckpointer(url) as saver:
        await saver.asave(1, "key")
        async with await psycopg.AsyncConnection.connect(url) as other:
            await other.execute("LOCK TABLE nappai_rows")
            loading = asyncio.create_task(saver.aload("key"))
            await asyncio.sleep(0.1)
            assert not loading.done()
        assert (await loading).state == 1


def test_a_role_that_cannot_create_tables(postgres, url):
    role = url.split("=")[-1]
    postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'hunter2'")
    limited = f"{url} user={role} password=hunter2"
    with PostgresCheckpointer(limited, "shop") as saver:
        assert "schema_sql()" in saver.health().error
        postgres.execute(saver.schema_sql() + PostgresChatMemory(url, "shop").schema_sql(), url)
    postgres.execute(f"GRANT USAGE ON SCHEMA shop TO {role}", url)
    postgres.execute(
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA shop TO {role}", url
    )
    postgres.execute("CREATE PUBLICATION everything FOR ALL TABLES", url)
    chat(limited, "shop")


def test_what_is_wrong_with_an_address_is_named_without_the_password(postgres):
    here = f"127.0.0.1:{postgres.port}"
    causes = {
        f"postgresql://app:hunter2@{here}/postgres": "password authentication failed",
        f"postgresql+psycopg://postgres:hunter2@{here}/nowhere": '"nowhere" does not exist',
        f" postgres://app:hunter2@127.0.0.1:{free_port()}/db ": "refused",
        f"postgresql://app:hunter2%zz@{here}/db": "invalid percent-encoded",
        f"app:hunter2@{here}/db": "missing",
        "postgresql://app:hunter2@no..name/db": "host",  # refused before any look-up
        "nonsense password=hunter2": "nonsense",
        postgres.new_database("ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"): "UTF8",
    }
    for address, cause in causes.items():
        saver = PostgresCheckpointer(address)
        with saver, pytest.raises(StorageError, match=cause) as raised:
            saver.get_thread("t")
        assert "hunter2" not in f"{raised.value} {raised.value.__cause__} {saver!r}"
    with psycopg.connect(postgres.url) as connection, pytest.raises(TypeError, match="pool"):
        PostgresCheckpointer(connection)


def test_nul_and_any_other_text_round_trip(on_postgres):
    saver = on_postgres.saver(history=(memory := on_postgres.memory()))
    names = ["\0", "\1", "\1\2", "a'; --?$1%s", "\U0010ffff"]
    for name in names:
        say(echo_graph(saver), name, thread(name, user_id=name + "!", run_id="r" + name))
        saver.save(name, f"k{name}k", thread_id=name)
    for name in names:
        assert (
            texts(memory(name).messages)
            == said(echo_graph(saver), thread(name))
            == [name, f"re: {name}"]
        )
        assert saver.list_keys(thread_id=name) == [f"k{name}k"]
    assert (
        sorted(memory.sessions())
        == sorted(one.thread_id for one in saver.list_threads())
        == sorted(names)
    )


def test_a_ttl_frees_its_rows_with_no_job(on_postgres):
    def worker():
        return on_postgres.saver("a", ttl=0.2, history=on_postgres.memory("b", ttl=0.2))

    say(echo_graph(worker()), "private-words", thread("old"))
    assert b"private-words" in on_postgres.contents()
    time.sleep(0.3)
    say(echo_graph(worker()), "hi")
    assert b"private-words" not in on_postgres.contents()


def test_beside_the_tables_of_postgres_saver(url, capsys):
    with PostgresSaver.from_conn_string(url) as stock, PostgresCheckpointer(url) as saver:
        stock.setup()
        say(echo_graph(stock), "one")
        say(echo_graph(saver), "hi", thread("new"))
        with pytest.raises(StorageError, match=r"PostgresSaver.*nappai copy"):
            say(echo_graph(saver), "two")
        assert main(["copy", "--from", url, "--to", url]) == 0
        assert said(echo_graph(saver)) == said(echo_graph(stock)) == ONE
        capsys.readouterr()
        assert main(["--postgres", url, "threads", "--json"]) == 0
        assert [one["thread_id"] for one in json.loads(capsys.readouterr().out)] == ["new", "t"]
        assert main(["--postgres", url, "delete", "t", "--yes"]) == 0
        assert said(echo_graph(saver)) == said(echo_graph(stock)) == []


def test_the_command_prints_tables_that_work(postgres, url, capsys):
    assert main(["--postgres", url, "--schema", "shop", "check"]) == 1
    capsys.readouterr()
    assert main(["--postgres", url, "--schema", "shop", "schema"]) == 0
    postgres.execute(capsys.readouterr().out, url)
    assert main(["--postgres", f"{url} password=hunter2", "--schema", "shop", "check"]) == 0
    assert "hunter2" not in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_connections_of_its_own(on_postgres):
    graph = echo_graph(saver := on_postgres.saver())
    say(graph, "one")
    if not (pid := os.fork()):
        try:
            asyncio.run(graph.ainvoke({"messages": ["two"]}, thread()))
            saver.close()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert said(graph) == [*ONE, "two", "re: two"]


def test_a_connection_that_has_lost_its_prepared_statements_is_replaced(url):
    with ConnectionPool(url, min_size=1, max_size=1) as pool, PostgresCheckpointer(pool) as saver:
        graph = echo_graph(saver)
        say(graph, "one")
        with pool.connection() as db:
            assert db.execute("SELECT 1 FROM pg_prepared_statements").fetchone()
            db.execute("DO $$ BEGIN EXECUTE 'DEALLOCATE ALL'; END $$")  # unseen by psycopg
        assert texts(say(graph, "two")["messages"]) == [*ONE, "two", "re: two"]


async def test_blocking_calls_reach_the_schema_that_an_async_pool_sets(postgres, url):
    async def configure(connection):
        await connection.execute("SET search_path TO tenant")

    postgres.execute("CREATE SCHEMA tenant", url)
    options = {"kwargs": {"autocommit": True}, "configure": configure, "open": False}
    async with (
        AsyncConnectionPool(url, **options) as pool,
        PostgresCheckpointer(pool) as tenant,
        PostgresCheckpointer(url) as public,
    ):
        for saver in (public, tenant):
            await echo_graph(saver).ainvoke({"messages": ["one"]}, thread())
        tenant.delete_thread("t")  # on the loop, which it blocks
        assert (await tenant.aget_thread("t"), said(echo_graph(public))) == (None, ONE)


def test_no_part_of_a_password_with_a_space_is_shown():
    assert "RET" not in PostgresCheckpointer("host=127.0.0.1 password=S3C RET").health().error


def test_a_renewal_that_comes_after_the_release_is_no_error_on_the_server(url, monkeypatch):
    shorten_holds(monkeypatch, 1)
    with PostgresCheckpointer(url) as saver, psycopg.connect(url, autocommit=True) as db:
        renewal, stack = Gate(), contextlib.ExitStack()

        def await_renewal():
            stack.enter_context(before_write(saver, renewal))
            assert renewal.reached.wait(10)

        with stack:
            say(echo_graph(saver, during=await_renewal), "one", durability="sync")
            renewal.opened.set()
            time.sleep(0.3)
        saver.close()
        others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() OFFSET 1"
        until(lambda: not db.execute(others).fetchall())  # a backend reports when it ends
        rollbacks = "SELECT xact_rollback FROM pg_stat_database WHERE datname = current_database()"
        assert db.execute(rollbacks).fetchall() == [(0,)]
