"""With `history=`, no model is sent a tool call that a new message left without a result."""

import contextlib
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import Send, interrupt

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer
from tests.runs.support import YES, Caller, fails
from tests.support.graphs import CHANNELS, message_channel, thread


def outline(messages):
    def line(one):
        if one.type != "tool":
            return one.content
        return f"{one.tool_call_id}: {'did not run' if 'did not run' in one.text else one.text}"

    return [line(one) for one in messages]


class Agent:
    """Its model calls the tools that a message lists. "refund" asks first, and "crash" raises."""

    def __init__(self, saver, kind="add_messages"):
        class State(TypedDict):
            messages: Annotated[list, message_channel(kind)]

        self.prompts = []
        builder = StateGraph(State).add_node(self.model).add_node(self.tool)
        builder.add_edge(START, "model").add_conditional_edges("model", self.route)
        self.graph = builder.add_edge("tool", "model").compile(saver)

    def model(self, state):
        self.prompts.append(outline(state["messages"]))
        verb, *names = state["messages"][-1].content.split()
        calls = [{"name": name, "args": {}, "id": name} for name in names if verb == "call"]
        reply = AIMessage(
            "calling" if calls else "ok", tool_calls=calls, id=f"m{len(self.prompts)}"
        )
        return {"messages": [reply]}

    def route(self, state):
        return [Send("tool", call) for call in state["messages"][-1].tool_calls] or END

    def tool(self, call):
        if call["name"] == "refund":
            interrupt("may I?")
        if call["name"] == "crash":
            fails(call)
        return {"messages": [ToolMessage("done", tool_call_id=call["id"], id=f"r-{call['id']}")]}

    def state(self):
        return outline(self.graph.get_state(thread()).values["messages"])


@pytest.fixture
def memory():
    return InMemoryChatMemory()


@pytest.fixture
def saver(make_saver, memory):
    return make_saver(history=memory)


@pytest.mark.parametrize("kind", [*CHANNELS, "operator.add"])
@pytest.mark.parametrize("stop", ["a question", "an error", "a breakpoint"])
def test_a_call_that_is_left_behind_gets_a_result(saver, memory, caller, kind, stop):
    agent = Agent(saver, kind)
    tool = {"a question": "refund", "an error": "crash", "a breakpoint": "search"}[stop]
    with pytest.raises(RuntimeError) if tool == "crash" else contextlib.nullcontext():
        caller.say(agent.graph, f"call {tool}", interrupt_before=["tool"] * (tool == "search"))
    caller.say(agent.graph, "never mind")
    expected = [f"call {tool}", "calling", f"{tool}: did not run", "never mind"]
    assert agent.prompts[-1] == expected
    caller.say(agent.graph, "thanks")
    assert agent.state() == outline(memory("t").messages) == [*expected, "ok", "thanks", "ok"]


@pytest.mark.parametrize("kind", [*CHANNELS, "operator.add"])
def test_a_parallel_call_that_had_finished_keeps_its_result(saver, memory, caller, kind):
    agent = Agent(saver, kind)
    caller.say(agent.graph, "call search refund")
    caller.say(agent.graph, "never mind")
    prompt = agent.prompts[-1]
    assert sorted(prompt[2:-1]) == ["refund: did not run", "search: done"]
    assert agent.state() == outline(memory("t").messages) == [*prompt, "ok"]


def test_a_call_that_the_input_answers_is_left_alone(saver, memory, caller):
    agent = Agent(saver)
    caller.say(agent.graph, "call search refund", interrupt_before=["tool"])
    given = [ToolMessage("by hand", tool_call_id="refund"), HumanMessage("go on")]
    caller.invoke(agent.graph, {"messages": given})
    prompt = agent.prompts[-1]
    assert sorted(prompt[2:-1]) == ["refund: by hand", "search: did not run"]
    assert agent.state() == outline(memory("t").messages) == [*prompt, "ok"]


def test_a_call_that_still_waits_is_left_alone(saver, memory, caller):
    agent = Agent(saver)
    caller.say(agent.graph, "call refund")
    caller.invoke(agent.graph, None)
    assert agent.state() == outline(memory("t").messages) == ["call refund", "calling"]
    caller.invoke(agent.graph, YES)
    assert agent.state() == outline(memory("t").messages)
    assert agent.state() == ["call refund", "calling", "refund: done", "ok"]


def test_without_history_the_state_is_as_langgraph_leaves_it(is_async):
    agent, caller = Agent(InMemoryCheckpointer()), Caller(is_async)
    caller.say(agent.graph, "call refund")
    caller.say(agent.graph, "never mind")
    assert agent.prompts[-1] == ["call refund", "calling", "never mind"]


@pytest.mark.parametrize("restart", [False, True])
def test_a_graph_that_keeps_dicts_gets_a_dict(memory, restart):
    call = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": "{}"}}

    def model(state):
        calls = [call] * (state["messages"][-1]["content"] == "refund")
        return {"messages": [{"role": "assistant", "content": "ok", "tool_calls": calls}]}

    def tool(state):
        if state["messages"][-1]["tool_calls"]:
            interrupt("may I?")

    builder = StateGraph(TypedDict("State", {"messages": Annotated[list, operator.add]}))
    builder.add_sequence([model, tool]).add_edge(START, "model")
    saver = InMemoryCheckpointer(history=memory)
    for text in ("refund", "never mind", "thanks"):
        saver = InMemoryCheckpointer(history=memory) if restart else saver
        given = {"messages": [{"role": "user", "content": text}]}
        messages = builder.compile(saver).invoke(given, thread())["messages"]
    roles = ["user", "assistant", "tool", *["user", "assistant"] * 2]
    assert [one["role"] for one in messages] == roles
    assert messages[2]["tool_call_id"] == "c"
    assert restart or messages[2].keys() == {"role", "content", "tool_call_id"}
    assert [one.text for one in memory("t").messages] == [one["content"] for one in messages]


def test_a_result_that_the_reducer_reformats_is_stored_once(memory):
    reducer = add_messages(format="langchain-openai")
    builder = StateGraph(TypedDict("State", {"messages": Annotated[list, reducer]}))
    builder.add_node("model", lambda _: None).add_edge(START, "model")
    graph = builder.compile(InMemoryCheckpointer(history=memory))
    call = AIMessage("calling", tool_calls=[{"name": "refund", "args": {}, "id": "c"}])
    for message in (call, HumanMessage("never mind")):
        graph.invoke({"messages": [message]}, thread(), durability="sync")
    assert outline(memory("t").messages) == ["calling", "c: did not run", "never mind"]
