"""Graphs in the shapes that people build, for the growth tests and the benchmarks.

`SHAPES` maps a name to a function from a saver to (graph, input of turn n). Texts are random, so
that nothing is shared by luck, and seeded, so that two graphs of one shape say the same.
"""

import operator
import random
import warnings
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent
from langgraph.types import Send
from langgraph.warnings import LangGraphDeprecationWarning

QUESTION, RESULT, ANSWER, NOTE = 150, 1500, 600, 1000  # characters


def text(size, *seed):
    return random.Random(repr((size, seed))).randbytes(size // 2).hex()


def question(turn):
    return {"messages": [("user", text(QUESTION, turn))]}


def numbered(turn):
    return {"turn": turn}


@tool
def look_up(topic: str) -> str:
    """Look up a topic."""
    return text(RESULT, topic)


class Model(BaseChatModel):
    """After each question it calls `tool` once, with `arguments(a word)`, and then answers."""

    tool: str = "look_up"
    arguments: Any = lambda word: {"topic": word}

    _llm_type = property(lambda self: "scripted")

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        called = set()
        for message in reversed(messages):
            if isinstance(message, HumanMessage):
                break
            called |= {call["name"] for call in getattr(message, "tool_calls", ())}
        seed = (self.tool, message.content)
        if self.tool in called:
            reply = AIMessage(text(ANSWER, seed))
        else:
            call = {"name": self.tool, "args": self.arguments(text(6, seed)), "id": text(32, seed)}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Desk(TypedDict, total=False):
    turn: int
    files: dict
    notes: list
    sources: list
    results: Annotated[list, operator.add]


def single(schema, node, saver):
    return StateGraph(schema).add_node("work", node).add_edge(START, "work").compile(saver)


def _react(**options):
    with warnings.catch_warnings(action="ignore", category=LangGraphDeprecationWarning):
        return create_react_agent(Model(), [look_up], **options)


def agent(saver):
    return create_agent(Model(), [look_up], checkpointer=saver), question


def react_agent(saver):
    return _react(checkpointer=saver), question


def supervisor(saver):
    from langgraph_supervisor import create_supervisor

    model = Model(tool="transfer_to_clerk", arguments=lambda word: {})
    with warnings.catch_warnings(action="ignore", category=LangGraphDeprecationWarning):
        return create_supervisor([_react(name="clerk")], model=model).compile(saver), question


def swarm(saver):
    from langgraph_swarm import create_swarm

    members = [create_agent(Model(), [look_up], name=name) for name in ("sales", "billing")]
    return create_swarm(members, default_active_agent="sales").compile(saver), question


def deep_agent(saver):
    from deepagents import create_deep_agent

    return create_deep_agent(Model(), [look_up], checkpointer=saver), question


def dict_without_reducer(saver):
    def add_file(state):
        turn = state["turn"]
        return {"files": state.get("files", {}) | {f"{turn}.md": text(NOTE, turn)}}

    return single(Desk, add_file, saver), numbered


def two_lists_without_reducer(saver):
    def add_to_both(state):
        keys = ("notes", "sources")
        return {key: [*state.get(key, ()), text(NOTE, key, state["turn"])] for key in keys}

    return single(Desk, add_to_both, saver), numbered


def edit_in_the_middle(saver):
    def rewrite_one(state):
        files = dict(state.get("files") or ((f"{n}.md", text(NOTE, n)) for n in range(100)))
        files[f"{state['turn'] * 37 % 100}.md"] = text(NOTE, "edit", state["turn"])
        return {"files": files}

    return single(Desk, rewrite_one, saver), numbered


def sliding_window(saver):
    def keep_forty(state):
        messages = state["messages"]
        dropped = [RemoveMessage(message.id) for message in messages[:-39]]
        return {"messages": [*dropped, AIMessage(text(NOTE, messages[-1].content))]}

    return single(MessagesState, keep_forty, saver), question


def send_the_state(saver):
    def work(state):
        return {"results": [text(300, state["turn"], state["part"])]}

    def fan_out(state):
        return [Send("work", {**state, "part": part}) for part in range(3)]

    builder = StateGraph(Desk).add_node(work).add_conditional_edges(START, fan_out)
    return builder.compile(saver), numbered


SHAPES = {
    shape.__name__: shape
    for shape in (
        agent,
        react_agent,
        supervisor,
        swarm,
        deep_agent,
        dict_without_reducer,
        two_lists_without_reducer,
        edit_in_the_middle,
        sliding_window,
        send_the_state,
    )
}
