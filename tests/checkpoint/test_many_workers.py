"""Workers take turns on one thread while they share chunks, hide checkpoints and drop them."""

import operator
import random
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from tests.support.faults import drop_at_once
from tests.support.graphs import message_channel, plain, texts, thread


def noise(seed, size=1500):
    return random.Random(seed).randbytes(size).hex()


def build(saver, kind):
    class State(TypedDict, total=False):
        messages: Annotated[list, message_channel(kind)]
        files: dict
        notes: Annotated[list, operator.add]
        turn: int

    def edit(state):
        turn = state["turn"]
        answer = interrupt("go on?") if turn % 5 == 4 else "fine"
        return {"files": {**state.get("files", {}), str(turn * 7 % 11): noise(turn) + answer}}

    def reply(state):
        old = [RemoveMessage(message.id) for message in state["messages"][:-6]]
        return {"messages": [*old, AIMessage(noise(-state["turn"]), id=f"a{state['turn']}")]}

    class Files(TypedDict):
        files: dict
        turn: int

    builder = StateGraph(State).add_node(reply)
    builder.add_node("edit", StateGraph(Files).add_node(edit).add_edge(START, "edit").compile())
    builder.add_node("note", lambda state: {"notes": [len(state["files"])]})
    builder.add_edge(START, "edit").add_edge("note", "reply")
    return builder.add_conditional_edges("edit", lambda s: [Send("note", s)] * 2).compile(saver)


@pytest.mark.parametrize("keep_last", [None, 1, 3])
@pytest.mark.parametrize("kind", ["add_messages", "delta"])
def test_every_worker_sees_what_the_stock_saver_does(
    make_worker, make_worker_memory, monkeypatch, kind, keep_last
):
    drop_at_once(monkeypatch, 6)
    memory, rng, said = make_worker_memory(), random.Random(f"{kind}{keep_last}"), []
    savers = [make_worker(keep_last=keep_last, history=memory) for _ in range(3)]
    graphs, oracle = [build(saver, kind) for saver in savers], build(InMemorySaver(), kind)
    for turn in range(16):
        given = {"turn": turn, "messages": [HumanMessage(noise(100 + turn, 200), id=f"h{turn}")]}
        said += [noise(100 + turn, 200), noise(-turn)]
        for step in [given, *[Command(resume="yes")] * (turn % 5 == 4)]:
            oracle.invoke(step, thread())
            rng.choice(graphs).invoke(step, thread(), durability=rng.choice(["sync", "async"]))
            if rng.random() < 0.2:
                rng.choice(savers).prune(["t"])
            seen = rng.choice(graphs).get_state(thread()).values
            assert plain(seen) == plain(oracle.get_state(thread()).values)
    cold = build(make_worker(), kind)
    assert plain(cold.get_state(thread()).values) == plain(oracle.get_state(thread()).values)
    assert 1 <= len(list(cold.get_state_history(thread()))) <= (keep_last or 100)
    assert texts(memory("t").messages) == said
