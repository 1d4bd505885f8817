"""A transaction is whole, keeps nobody else waiting, and does not wait for ever."""

import asyncio
import contextlib
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from langchain_core.messages import HumanMessage
from psycopg_pool import ConnectionPool

from langgraph_nappai import PostgresChatMemory, PostgresCheckpointer, StorageError
from langgraph_nappai.backends.postgres import database, pools, wire
from langgraph_nappai.core.steps import arun, run
from tests.support.chat_worker import until
from tests.support.graphs import echo_graph, said, say, texts, thread
from tests.support.postgres import Postgres

ADD = "INSERT INTO notes VALUES (?)"
TWO = ["one", "re: one", "two", "re: two"]
HERE = "datname = current_database()"
WAITERS = f"SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND {HERE}"


@pytest.fixture
def db(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def storage(url, db):
    db.execute("CREATE TABLE notes (note text UNIQUE)")
    with PostgresCheckpointer(url) as saver:
        saver.save(1, "key")
        yield saver.threads.backend.database


def await_waiters(db, count):
    until(lambda: len(db.execute(WAITERS).fetchall()) >= count)


def test_a_transaction_that_fails_in_the_worker_leaves_nothing(storage, db):
    with pytest.raises(UnicodeEncodeError):
        run(storage.transact([(ADD, ["first"]), (ADD, ["\ud800"])]))
    assert db.execute("TABLE notes").fetchall() == []


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_worker_that_stands_still_anywhere_holds_no_lock(url, db, autocommit):
    held = (
        "SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid) "
        f"WHERE locktype = 'advisory' AND {HERE}"
    )

    def stand_still(frame, event, argument):
        if event == "call":
            until(lambda: not db.execute(held).fetchall())

    with ConnectionPool(url, kwargs={"autocommit": autocommit}, min_size=1) as pool:
        saver = PostgresCheckpointer(pool)
        saver.save(1, "key")
        sys.setprofile(stand_still)
        try:
            result = saver.save(2, "key")
        finally:
            sys.setprofile(None)
        assert result.status == "saved"


async def test_what_is_wrong_with_one_callers_write_fails_no_other(storage, db):
    notes = [*map(str, range(60)), "\ud800", *map(str, range(60, 120)), "7"]
    writes = (arun(storage.transact([(ADD, [note])])) for note in notes)
    failures = [one for one in await asyncio.gather(*writes, return_exceptions=True) if one != 1]
    assert sorted(type(one).__name__ for one in failures) == ["StorageError", "UnicodeEncodeError"]
    assert db.execute("SELECT count(*) FROM notes").fetchone() == (120,)


async def test_callers_that_wait_for_a_lock_hold_up_no_other(storage, url):
    def add(note):
        return asyncio.create_task(arun(storage.transact([(ADD, [note])])))

    with psycopg.connect(url) as other:
        other.execute("INSERT INTO notes VALUES ('a'), ('b'), ('c')")
        stuck, free = [], []
        for note in "abc":
            free += [add(f"{note}{n}") for n in range(20)]
            stuck.append(add(note))
        assert all(await asyncio.gather(*free))
        assert await add("later")
        other.rollback()
    assert all(await asyncio.gather(*stuck))


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_a_clear_removes_what_it_waited_for_at_any_default_isolation(url, db, level):
    db.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_isolation = '{level}'")
    with PostgresChatMemory(url) as memory, ThreadPoolExecutor(2) as workers:
        memory("s").add_messages([HumanMessage("one")])
        with psycopg.connect(url) as other:
            other.execute("LOCK TABLE nappai_messages IN SHARE MODE")
            adding = workers.submit(memory("s").add_messages, [HumanMessage("two")])
            await_waiters(db, 1)
            clearing = workers.submit(memory("s").clear)
            await_waiters(db, 2)
        adding.result(), clearing.result()
    assert db.execute("SELECT body FROM nappai_messages").fetchall() == []


def test_a_silent_server_is_an_error_and_work_resumes(postgres, monkeypatch):
    with Postgres("fsync=off", "autovacuum=off") as server, PostgresCheckpointer(server.url) as cp:
        say(graph := echo_graph(cp), "one")
        with monkeypatch.context() as patch, server.silent():
            patch.setattr(wire, "SILENCE", 0.01)
            patch.setattr(database, "_PATIENCE", 0)
            patch.setitem(pools._DEFAULTS, "connect_timeout", 2)
            with pytest.raises(StorageError, match="does not answer"):
                said(graph)
        assert texts(say(graph, "two")["messages"]) == TWO


def test_a_slow_statement_is_waited_for_while_the_server_answers(storage, url, monkeypatch):
    checks, check = [], storage._pool.check_on_server

    def check_once():
        monkeypatch.undo()
        checks.append(check())
        other.close()

    with psycopg.connect(url) as other:
        other.execute("LOCK TABLE notes")
        storage._pool.check_on_server = check_once
        monkeypatch.setattr(wire, "SILENCE", 0.01)
        assert run(storage.query("TABLE notes")) == []
    assert checks


@contextlib.contextmanager
def claims_held_back(url, db):
    """Yields what lets them land."""
    db.execute(
        "CREATE FUNCTION stop() RETURNS trigger AS $$ BEGIN PERFORM pg_advisory_xact_lock(1); "
        "RETURN NEW; END $$ LANGUAGE plpgsql; CREATE TRIGGER stop BEFORE INSERT ON nappai_rows "
        "FOR EACH ROW WHEN (NEW.note LIKE 'run %') EXECUTE FUNCTION stop()"
    )
    with psycopg.connect(url) as other:
        other.execute("SELECT pg_advisory_xact_lock(1)")
        yield other.rollback


def test_ctrl_c_while_a_run_claims_its_thread_leaves_that_free(url, db, monkeypatch):
    def interrupt():
        if db.execute(WAITERS).fetchall():
            monkeypatch.undo()
            let_land()
            raise KeyboardInterrupt

    with PostgresCheckpointer(url, busy_timeout=0) as saver:
        say(graph := echo_graph(saver), "one")
        monkeypatch.setattr(saver.threads.backend.database._pool, "check_on_server", interrupt)
        monkeypatch.setattr(wire, "SILENCE", 0.01)
        with claims_held_back(url, db) as let_land, pytest.raises(KeyboardInterrupt):
            say(graph, "lost")
        assert texts(say(graph, "two")["messages"]) == TWO


async def test_a_claim_that_lands_after_its_run_was_cancelled_is_withdrawn(url, db):
    async with PostgresCheckpointer(url, busy_timeout=0) as saver:
        say(graph := echo_graph(saver), "one")
        with claims_held_back(url, db):
            running = asyncio.create_task(graph.ainvoke({"messages": ["lost"]}, thread()))
            await asyncio.to_thread(await_waiters, db, 1)
            running.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await running
        assert texts((await graph.ainvoke({"messages": ["two"]}, thread()))["messages"]) == TWO


async def test_no_write_overtakes_one_whose_caller_was_cancelled(storage, url, db):
    def add(note, key):
        return asyncio.create_task(arun(storage.transact([(ADD, [note])], key=key)))

    storage._sweep_at = math.inf
    with psycopg.connect(url) as other:
        other.execute("INSERT INTO notes VALUES ('a'), ('b')")
        stuck = [add("a", "a"), add("b", "b")]  # so that the next one stays queued for a while
        await asyncio.to_thread(await_waiters, db, 2)
        cancelled = add("first", "key")
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        update = "UPDATE notes SET note = 'second' WHERE note = 'first'", []
        run(storage.transact([update], key="key"))
        other.rollback()
    await asyncio.gather(*stuck)
    assert sorted(db.execute("TABLE notes")) == [("a",), ("b",), ("second",)]


def test_few_statements_stay_prepared_however_many_there_are(storage):
    for number in [*range(150), *range(150)]:
        assert run(storage.query(f"SELECT {number} + ?", 1)) == [(number + 1,)]
    [(count,)] = run(storage.query("SELECT count(*) FROM pg_prepared_statements"))
    assert count == 100


def test_a_statement_that_could_not_be_prepared_works_later(storage, db):
    statements = [("INSERT INTO later VALUES (?)", [1]), (ADD, ["a"])]
    with pytest.raises(StorageError, match='"later" does not exist'):
        run(storage.transact(statements))
    db.execute("CREATE TABLE later (number int)")
    assert run(storage.transact(statements))
    assert run(storage.query("SELECT 1 FROM pg_prepared_statements WHERE statement ~ ?", "later"))
