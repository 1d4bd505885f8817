"""Under a lock on shared storage, a turn's messages go to the transcript in one write."""

import json

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from langgraph_nappai import InMemoryChatMemory, StorageError
from langgraph_nappai.mirror import backlog
from tests.support.faults import outage
from tests.support.graphs import say, texts, thread

pytestmark = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


@pytest.fixture
def memory():
    return InMemoryChatMemory()


@pytest.fixture
def saver(on_cassandra, memory, monkeypatch):
    monkeypatch.setattr(backlog, "FIRST_PAUSE", 600)  # the timer would write a slow turn early
    return on_cassandra.saver(history=memory)


@pytest.fixture
def writes(memory, monkeypatch):
    """The texts of each write to the memory. Looking at them does not count as a read."""
    seen, write = [], memory.backend.write

    def recorded(session, change):
        seen.append([json.loads(row.body)["data"]["content"] for row in change.added])
        return write(session, change)

    monkeypatch.setattr(memory.backend, "write", recorded)
    return seen


def two_steps(saver, **options):
    def second(state):
        text = state["messages"][-2].content
        if text == "fail":
            raise RuntimeError("the node failed")
        return {"messages": [("ai", interrupt("may I?") if text == "ask" else "second")]}

    builder = StateGraph(MessagesState).add_edge(START, "first")
    builder.add_sequence([("first", lambda state: {"messages": [("ai", "first")]}), second])
    return builder.compile(checkpointer=saver, **options)


def assert_stopped_with(writes, spoken, durability):
    assert [text for write in writes for text in write] == spoken
    # With "async", a task's interrupt or error can overtake the checkpoints before it.
    assert len(writes) == 1 or durability == "async"


def test_when_the_run_ends(saver, writes, durability):
    for turn, text in enumerate(("one", "two")):
        with saver.lock("t"):
            say(two_steps(saver), text, durability=durability)
            assert writes[turn:] == [[text, "first", "second"]]
    assert len(writes) == 2


async def test_when_an_async_run_ends(saver, writes, durability):
    async with saver.alock("t"):
        given = {"messages": [("user", "one")]}
        await two_steps(saver).ainvoke(given, thread(), durability=durability)
        assert writes == [["one", "first", "second"]]


def test_when_the_run_is_interrupted(saver, writes, durability):
    graph = two_steps(saver)
    with saver.lock("t"):
        say(graph, "ask", durability=durability)
        assert_stopped_with(writes, ["ask", "first"], durability)
    writes.clear()
    with saver.lock("t"):
        graph.invoke(Command(resume="yes"), thread(), durability=durability)
        assert writes == [["yes"]]


def test_when_the_run_fails(saver, writes, durability):
    with saver.lock("t"):
        with pytest.raises(RuntimeError, match="the node failed"):
            say(two_steps(saver), "fail", durability=durability)
        assert_stopped_with(writes, ["fail", "first"], durability)


def test_when_the_lock_is_released(saver, writes, durability):
    with saver.lock("t"):
        say(two_steps(saver, interrupt_before=["second"]), "one", durability=durability)
    assert writes == [["one", "first"]]


def test_when_the_same_memory_is_read(saver, memory, writes, durability):
    with saver.lock("t"):
        say(two_steps(saver, interrupt_before=["second"]), "one", durability=durability)
        assert texts(memory("t").messages) == ["one", "first"]
    assert writes == [["one", "first"]]


def test_before_the_same_memory_is_added_to(saver, memory, writes, durability):
    with saver.lock("t"):
        say(two_steps(saver, interrupt_before=["second"]), "one", durability=durability)
        memory("t").add_ai_message("a note")
    assert writes == [["one", "first"], ["a note"]]


def test_after_an_outage_that_outlasts_the_lock(saver, memory, durability):
    graph = two_steps(saver)
    say(graph, "one")
    with outage(memory):
        with saver.lock("t"):
            say(graph, "two", durability=durability)
        with pytest.raises(StorageError, match="not yet stored"):
            saver.flush()
    saver.flush()
    assert texts(memory("t").messages) == ["one", "first", "second", "two", "first", "second"]
