"""The transcript through cancellations, outages and sessions that keep failing."""

import asyncio
import contextlib
import threading
import time

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.messages import HumanMessage

from langgraph_nappai import InMemoryChatMemory, StorageError
from tests.support.faults import outage
from tests.support.graphs import echo_graph, said, say, texts, thread

pytestmark = pytest.mark.filterwarnings("ignore:The class `InMemoryChatMessageHistory`")

ONE, TWO = ["one", "re: one"], ["two", "re: two"]


async def test_a_run_cancelled_at_any_moment_leaves_no_message_out(make_saver, memory):
    saver = make_saver(history=memory)
    graph, names = echo_graph(saver), range(40)
    await graph.ainvoke({"messages": [HumanMessage("connect")]}, thread("other"))
    for name in names:
        turn = graph.ainvoke({"messages": [HumanMessage("one")]}, thread(name), durability="sync")
        run = asyncio.create_task(turn)
        await asyncio.sleep(name / 2500)
        run.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await run
        await saver.aflush()
    for name in names:
        flushed = texts(memory(name).messages)  # before `get_state` can mend the transcript
        stored = saver.get(thread(name)) or {"channel_values": {}}
        assert flushed == texts(stored["channel_values"].get("messages", []))


@pytest.mark.parametrize("goes_on", ["resumed", "with a new message"])
def test_messages_of_a_step_whose_checkpoint_never_came(make_saver, memory, monkeypatch, goes_on):
    saver = make_saver(history=memory)
    graph = echo_graph(saver)
    put = graph.checkpointer.put  # in strict mode, that is a copy

    def only_the_input(config, checkpoint, metadata, versions):
        if metadata["source"] != "input":
            raise KeyboardInterrupt
        return put(config, checkpoint, metadata, versions)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(graph.checkpointer, "put", only_the_input) or graph.invoke(
            {"messages": [("user", "one")]}, thread(), durability="sync"
        )
    saver.flush()
    assert (texts(memory("t").messages), said(graph)) == ([], ["one"])
    assert saver.get_thread("t").status == "pending"
    if goes_on == "resumed":
        assert texts(graph.invoke(None, thread())["messages"]) == texts(memory("t").messages) == ONE
    else:
        assert texts(say(graph, "two")["messages"]) == said(graph) == TWO
        assert texts(memory("t").messages) == TWO


async def test_a_blocking_read_on_the_loop_does_not_wait_for_that_loop(make_saver):
    writing, read = asyncio.Event(), asyncio.Event()

    class Slow(InMemoryChatMessageHistory):
        async def aadd_messages(self, messages):
            writing.set()
            await read.wait()
            self.add_messages(messages)

    history = Slow()
    graph = echo_graph(make_saver(history=lambda _: history))
    turn = graph.ainvoke({"messages": [HumanMessage("one")]}, thread(), durability="sync")
    run = asyncio.create_task(turn)
    await writing.wait()
    assert said(graph) == ONE
    read.set()
    await run
    assert texts(history.messages) == said(graph) == ONE


def test_an_outage_longer_than_the_ttl_loses_nothing(make_saver):
    memory = InMemoryChatMemory()
    saver = make_saver(history=memory, ttl=1)
    say(echo_graph(saver), "one")
    with outage(memory):
        say(echo_graph(saver), "two")
        time.sleep(2.1)
        assert saver.get_thread("t").status == "finished"
    saver.flush()
    assert texts(memory("t").messages) == ONE + TWO
    time.sleep(1.1)
    assert saver.get_thread("t").expired


def test_a_backlog_outlives_its_worker_and_the_ttl(on_cassandra):
    memory, prefix = InMemoryChatMemory(), on_cassandra.prefix()
    # The server counts in whole seconds, so a `ttl` of 1 could end between two turns.
    dying = on_cassandra.saver(prefix, history=memory, ttl=2)
    say(echo_graph(dying), "one")
    with outage(memory):
        say(echo_graph(dying), "two")
        with pytest.raises(StorageError, match="not yet stored"):
            dying.close()
    time.sleep(4.1)
    assert said(echo_graph(on_cassandra.saver(prefix, history=memory, ttl=2))) == ONE + TWO
    assert texts(memory("t").messages) == ONE + TWO


def test_sessions_that_keep_failing_hold_up_no_other(make_saver):
    histories, healed = {}, threading.Event()

    class Sick(InMemoryChatMessageHistory):
        def add_messages(self, messages):
            if not healed.wait(1.1):
                raise ConnectionError("timed out")
            super().add_messages(messages)

    def factory(name):
        return histories.setdefault(
            name, (Sick if "sick" in name else InMemoryChatMessageHistory)()
        )

    saver = make_saver(history=factory)
    for name in ("sick", "well"):
        say(echo_graph(saver), "one", thread(name))
    assert [texts(history.messages) for history in histories.values()] == [[], ONE]
    healed.set()
    saver.flush()
    assert texts(histories["sick"].messages) == ONE
