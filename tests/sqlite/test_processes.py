"""Several processes on one file, and an event loop beside them."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sqlite3
import threading
import time

import pytest
from langchain_core.messages import HumanMessage

from langgraph_nappai import StorageError
from langgraph_nappai.backends.sqlite import database
from tests.support.faults import shorten_holds
from tests.support.graphs import echo_graph, said, say, texts, thread

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


@pytest.fixture
def memory(on_sqlite, path):
    return on_sqlite.memory(path)


@pytest.fixture
def saver(on_sqlite, path, memory):
    return on_sqlite.saver(path, history=memory)


def turns(*spoken):
    return [text for one in spoken for text in (one, f"re: {one}")]


def test_eight_processes_create_one_file_and_take_turns_under_the_lock(saver, memory, start):
    graph, together = echo_graph(saver), multiprocessing.get_context("fork").Barrier(8)

    def work(name):
        together.wait()
        for turn in range(4):
            say(graph, str(turn), thread(name))
            with saver.lock("common", timeout=120):
                say(graph, f"{name}{turn}", thread("common"))

    for child in [start(work, name) for name in "abcdefgh"]:
        child.join(120)
        assert child.exitcode == 0
    common = said(graph, thread("common"))
    assert sorted(common[::2]) == [name + turn for name in "abcdefgh" for turn in "0123"]
    assert texts(memory("common").messages) == common == turns(*common[::2])
    for name in "abcdefgh":
        assert said(graph, thread(name)) == texts(memory(name).messages) == turns(*"0123")


def test_a_lock_is_held_until_its_holder_dies(saver, start, monkeypatch):
    shorten_holds(monkeypatch, 3)
    holding = multiprocessing.get_context("fork").Event()

    def hold():
        with saver.lock("t"):
            holding.set()
            signal.pause()

    holder = start(hold)
    assert holding.wait(60)
    with pytest.raises(TimeoutError), saver.lock("t", timeout=3.5):
        pass
    holder.kill()
    with saver.lock("t", timeout=30):
        pass


def test_a_process_killed_at_any_moment_loses_no_acknowledged_turn(
    saver, memory, path, start, monkeypatch
):
    shorten_holds(monkeypatch, 0.3)
    graph, rng = echo_graph(saver), random.Random(0)

    def work(name, pipe):
        for turn in itertools.count():
            say(graph, str(turn), thread(name))
            os.write(pipe, b".")

    for name in map(str, range(15)):
        reading, writing = os.pipe()
        child = start(work, name, writing)
        os.close(writing)
        with open(reading, "rb") as pipe:
            assert pipe.read(1)
            time.sleep(rng.uniform(0, 0.08))
            child.kill()
            acknowledged = turns(*map(str, range(1 + len(pipe.read()))))
        assert said(graph, thread(name))[: len(acknowledged)] == acknowledged
        assert texts(memory(name).messages)[: len(acknowledged)] == acknowledged
        say(graph, "next", thread(name))
        assert texts(memory(name).messages) == said(graph, thread(name))
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_child_goes_on_after_its_parent_has_closed_the_file(saver, memory, start):
    graph, meeting = echo_graph(saver), multiprocessing.get_context("fork").Barrier(2, timeout=30)

    def asay(text):
        asyncio.run(graph.ainvoke({"messages": [HumanMessage(text)]}, thread()))

    def work():
        asay("two")
        meeting.wait()
        meeting.wait()
        asay("three")

    asay("one")
    child = start(work)
    meeting.wait()
    saver.close()
    memory.close()
    meeting.wait()
    child.join(60)
    assert said(graph) == texts(memory("t").messages) == turns("one", "two", "three")


async def test_async_calls_never_touch_the_file_from_the_loop(saver, memory, monkeypatch):
    callers, attempt = set(), database.Database._attempt

    def noting(*arguments):
        callers.add(threading.current_thread())
        return attempt(*arguments)

    monkeypatch.setattr(database.Database, "_attempt", noting)
    async with saver.alock("t"):
        await echo_graph(saver).ainvoke({"messages": [HumanMessage("ask")]}, thread())
    await saver.alist_threads(status="interrupted")
    await saver.asave(1, "key", shared=True)
    await memory("t").aget_messages()
    await saver.adelete_thread("t")
    assert callers
    assert threading.current_thread() not in callers
    callers.clear()
    saver.list_threads()
    assert callers == {threading.current_thread()}


async def test_a_write_waits_for_another_program_while_the_loop_runs(memory, path, monkeypatch):
    await memory("t").aget_messages()
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        adding = asyncio.create_task(memory("t").aadd_messages([HumanMessage("hi")]))
        await asyncio.sleep(0.2)
        assert not adding.done()
        other.rollback()
        await adding
        monkeypatch.setattr(database, "_LONGEST_WAIT", 0.05)
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StorageError, match="locked"):
            await memory("t").aclear()
    assert texts(await memory("t").aget_messages()) == ["hi"]


def test_a_fork_does_not_split_a_transaction_of_another_thread(memory, in_child):
    stop, added = threading.Event(), []

    def keep_adding():
        while not stop.is_set():
            memory("parent").add_user_message("hi")
            added.append("hi")

    adding = threading.Thread(target=keep_adding)
    adding.start()
    try:
        for _ in range(5):
            in_child(lambda: memory("child").add_user_message("hi"))
    finally:
        stop.set()
        adding.join()
    assert texts(memory("parent").messages) == added
    assert len(memory("child").messages) == 5
