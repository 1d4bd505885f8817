"""Real graphs give the same story here as on LangGraph's own saver."""

import operator
import pickle
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from tests.support.faults import forget
from tests.support.graphs import CHANNELS, echo_graph, plain, said, say, story, texts, thread
from tests.support.model import Shop, approval

durabilities = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


class Log(TypedDict):
    log: Annotated[list, operator.add]


class PickleSerializer:
    def dumps_typed(self, obj):
        return "pickled", pickle.dumps(obj)

    def loads_typed(self, data):
        return pickle.loads(data[1])


SERIALIZERS = {
    "default": lambda: None,
    "custom": PickleSerializer,
    "encrypted": lambda: EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16),
    "strict": lambda: JsonPlusSerializer(allowed_msgpack_modules=None),
}


@durabilities
@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.parametrize("serde", SERIALIZERS)
def test_chats_with_pauses_and_forks(make_saver, serde, kind, durability):
    def play(saver):
        graph = echo_graph(saver, kind)

        def send(text, id, config):
            message = HumanMessage(text, id=id)
            graph.invoke({"messages": [message]}, config, durability=durability)

        for turn in range(5):
            send(f"{turn} " * 600, str(turn), thread())
        base = graph.get_state(thread()).config
        send("ask", "ask", thread())
        graph.invoke(Command(resume="yes"), thread(), durability=durability)
        for branch in "ab":
            graph.update_state(base, {"note": branch})
        send("forked", "fork", thread())
        return story(graph)

    ours = play(make_saver(serde=SERIALIZERS[serde]()))
    assert ours == play(InMemorySaver(serde=SERIALIZERS[serde]()))


@durabilities
def test_sends_into_subgraphs_with_parallel_interrupts(saver, durability):
    def play(saver):
        inner = StateGraph(Log).add_node("ask", lambda s: {"log": [interrupt(s["log"][0])]})
        outer = StateGraph(Log).add_node("inner", inner.add_edge(START, "ask").compile())
        outer.add_conditional_edges(START, lambda _: [Send("inner", {"log": [x]}) for x in "abc"])
        graph = outer.compile(checkpointer=saver)
        asked = graph.invoke({"log": []}, thread(), durability=durability)["__interrupt__"]
        paused = graph.get_state(thread(), subgraphs=True)
        inside = [one.state.values for one in paused.tasks]
        for one in sorted(asked, key=lambda one: one.value):
            answer = Command(resume={one.id: one.value.upper()})
            result = graph.invoke(answer, thread(), durability=durability)
        return inside, sorted(result["log"]), [state["next"] for state in story(graph)]

    ours = play(saver)
    assert ours == play(InMemorySaver())
    assert set(ours[1]) == set("ABCabc")


@durabilities
@pytest.mark.parametrize("serde", SERIALIZERS)
def test_nested_subgraphs_that_are_handed_the_conversation(make_saver, serde, durability):
    def play(saver):
        graph = echo_graph(None)
        for checkpointer in (None, saver):
            builder = StateGraph(MessagesState).add_node("inner", graph).add_edge(START, "inner")
            graph = builder.compile(checkpointer)
        for id, text in enumerate([*(f"{turn} " * 1500 for turn in range(4)), "ask"]):
            message = HumanMessage(text, id=str(id))
            graph.invoke({"messages": [message]}, thread(), durability=durability)
        found = sorted(saver.list(thread()), key=lambda one: one.checkpoint["id"])
        return graph, [
            plain(
                [
                    one.checkpoint["channel_values"],
                    [w[2] for w in one.pending_writes if w[1] == "messages"],
                ]
            )
            for one in found
        ]

    saver = make_saver(serde=SERIALIZERS[serde]())
    graph, ours = play(saver)
    assert ours == play(InMemorySaver(serde=SERIALIZERS[serde]()))[1]
    saver.prune(["t"])
    saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    graph.invoke(Command(resume="yes"), thread("copy"), durability=durability)
    saver.prune(["copy"])
    forget(saver)
    assert [len(text) for text in said(graph, thread("copy"))] == [3000, 3004] * 4 + [3, 7]


def test_time_travel_through_a_subgraph_that_keeps_its_state(saver):
    def play(saver):
        inner = StateGraph(Log).add_node("count", lambda s: {"log": [len(s["log"])]})
        inner = inner.add_edge(START, "count").compile(checkpointer=True)
        graph = StateGraph(Log).add_node("inner", inner).add_edge(START, "inner").compile(saver)
        for turn in "abc":
            graph.invoke({"log": [turn]}, thread())
        before_second = [s for s in graph.get_state_history(thread()) if s.next == ("inner",)][1]
        graph.invoke(None, before_second.config)
        return story(graph)

    assert play(saver) == play(InMemorySaver())


@durabilities
async def test_the_functional_api(saver, durability):
    calls = []

    @task
    async def double(number):
        calls.append(number)
        return number * 2

    @task
    def confirm(number):
        return interrupt(number)

    @entrypoint(checkpointer=saver)
    async def flow(number, *, previous=None):
        doubled = await double(number)
        return (previous or 0) + doubled + await confirm(doubled)

    for expected in (7, 14):
        await flow.ainvoke(3, thread(), durability=durability)
        [waiting] = await saver.alist_threads(status="interrupted")
        assert [one.value for one in waiting.interrupts] == [6]
        assert await flow.ainvoke(Command(resume=1), thread(), durability=durability) == expected
    assert calls == [3, 3]


@durabilities
@pytest.mark.parametrize("build", [Shop.agent, Shop.hand_built])
async def test_an_agent_pauses_fails_and_resumes(saver, build, durability):
    shop = Shop()
    graph = build(shop, saver)
    await graph.ainvoke({"messages": [("user", "refund")]}, thread(), durability=durability)
    [waiting] = await saver.alist_threads(status="interrupted")
    shop.broken.add("model")
    with pytest.raises(ConnectionError):
        await graph.ainvoke(approval(waiting), waiting.config, durability=durability)
    [failed] = await saver.alist_threads(status="error")
    assert "model is down" in str(failed.errors[0])
    result = await graph.ainvoke(None, failed.config, durability=durability)
    assert texts(result["messages"]) == ["refund", "calling refund", "refunded", "re: refunded"]
    assert shop.refunds == 1
    assert (await saver.aget_thread("t")).status == "finished"


class Order(BaseModel):
    number: int


def test_a_shallow_copy_with_an_allowlist_shares_the_threads(make_saver):
    strict = make_saver(serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    allowing = strict.with_allowlist([(Order.__module__, "Order")])
    echo_graph(allowing).update_state(thread(), {"note": Order(number=1)})
    assert allowing.get(thread())["channel_values"]["note"] == Order(number=1)
    assert strict.get(thread())["channel_values"]["note"] == {"number": 1}


@pytest.mark.parametrize("kind", CHANNELS)
def test_overlapping_runs_keep_their_own_branches(saver, kind):
    inner = echo_graph(saver, kind)
    say(inner, "first")
    base = inner.get_state(thread()).config
    say(inner, "left", base)
    left = inner.get_state(thread()).config
    say(inner, "right", base)
    assert said(inner)[-1] == "re: right"
    assert said(inner, left) == ["first", "re: first", "left", "re: left"]
