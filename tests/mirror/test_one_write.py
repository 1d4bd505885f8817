"""A run's messages go to the transcript in one write, however the run ends."""

import json
from contextlib import suppress

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from langgraph_nappai import InMemoryChatMemory, StorageError
from tests.support.faults import outage, postpone_retries
from tests.support.graphs import say, texts, thread

pytestmark = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


@pytest.fixture
def memory():
    return InMemoryChatMemory()


@pytest.fixture
def saver(make_saver, memory, monkeypatch):
    postpone_retries(monkeypatch)
    return make_saver(history=memory)


@pytest.fixture
def writes(memory, monkeypatch):
    """The texts of each write to the memory."""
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


async def test_when_it_finishes(saver, writes, durability):
    say(two_steps(saver), "one", durability=durability)
    await two_steps(saver).ainvoke({"messages": ["two"]}, thread(), durability=durability)
    assert writes == [["one", "first", "second"], ["two", "first", "second"]]


def test_when_it_is_interrupted_and_resumed(saver, writes, durability):
    say(two_steps(saver), "ask", durability=durability)
    two_steps(saver).invoke(Command(resume="yes"), thread(), durability=durability)
    assert writes == [["ask", "first"], ["yes"]]


def test_when_it_fails(saver, writes, durability):
    with suppress(RuntimeError):
        say(two_steps(saver), "fail", durability=durability)
    assert writes == [["fail", "first"]]


def test_when_it_stops_at_a_breakpoint_under_the_lock(saver, writes, durability):
    with saver.lock("t"):
        say(two_steps(saver, interrupt_before=["second"]), "one", durability=durability)
        assert writes == [["one", "first"]]


def test_after_an_outage(saver, memory, writes, durability):
    graph = two_steps(saver)
    say(graph, "one")
    with outage(memory):
        say(graph, "two", durability=durability)
        with pytest.raises(StorageError, match="not yet stored"):
            saver.flush()
    saver.flush()
    assert writes == [["one", "first", "second"], ["two", "first", "second"]]
    assert len(texts(memory("t").messages)) == 6
