"""`history=` on a `DeltaChannel`, whose value no checkpoint holds."""

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.types import Overwrite

from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import echo_graph, said, say, texts, thread
from tests.support.model import Shop


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_turns_edits_and_restarts(make_saver, memory, durability):
    def restarted():
        return echo_graph(InMemoryCheckpointer(history=memory), "delta")

    graph, spoken = echo_graph(make_saver(history=memory), "delta"), []
    for turn in map(str, range(6)):  # past a snapshot
        graph.invoke({"messages": [HumanMessage(turn, id=turn)]}, thread(), durability=durability)
        spoken += [turn, f"re: {turn}"]
        assert texts(memory("t").messages) == spoken
    changes = [HumanMessage("edited", id="1"), RemoveMessage("0")]
    graph.update_state(thread(), {"messages": changes}, "answer")
    spoken[2] = "edited"
    assert said(restarted()) == said(graph) == spoken[1:]
    say(restarted(), "elsewhere", durability=durability)
    say(graph, "back", durability=durability)
    spoken += ["elsewhere", "re: elsewhere", "back", "re: back"]
    assert said(graph) == said(restarted()) == spoken[1:]
    graph.update_state(thread(), {"messages": Overwrite([HumanMessage("only")])}, "answer")
    assert said(restarted()) == said(graph) == ["only"]
    assert texts(memory("t").messages) == [*spoken, "only"]


def test_a_deep_agent_with_summaries(make_saver, memory):
    deepagents = pytest.importorskip("deepagents")

    class Summarize(SummarizationMiddleware):
        pass  # deepagents has one of its own under the base class's name

    def restarted():
        model = FakeListChatModel(responses=["they chatted"])
        summarize = Summarize(model, trigger=("messages", 6), keep=("messages", 1))
        return deepagents.create_deep_agent(
            shop.model(),
            shop.tools(),
            middleware=[summarize],
            checkpointer=make_saver(history=memory),
        )

    shop = Shop()
    for text in ("lookup", "two", "three"):
        state = restarted().invoke({"messages": [("user", text)]}, thread())
    lookup = ["lookup", "calling lookup", "shipped", "re: shipped"]
    assert texts(memory("t").messages) == [*lookup, "two", "re: two", "three", "re: three"]
    assert "they chatted" in state["messages"][0].text
    assert said(restarted()) == texts(state["messages"])
