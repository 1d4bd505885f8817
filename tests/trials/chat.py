"""A chat with approvals, in which a message's text and place both follow from its id."""

import contextlib
import hashlib

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt

from langgraph_nappai import CassandraChatMemory, CassandraCheckpointer, CassandraCredential

THREADS = [f"thread-{number}" for number in range(12)]
DELETABLE = THREADS[:3]
PRUNABLE = THREADS[2:9]


def text_of(id):
    return hashlib.shake_128(id.encode()).hexdigest(300)


def message(turn, position):
    id = f"{turn}/{position}"
    if position == 0:
        return HumanMessage(text_of(id), id=id)
    if position == 2:
        return ToolMessage(text_of(id), id=id, tool_call_id=turn)
    calls = [{"name": "refund", "args": {}, "id": turn}] if position == 1 else []
    return AIMessage(text_of(id), id=id, tool_calls=calls)


def turn_of(id):
    return id.partition("/")[0]


def build(saver):
    def adding(position):
        return lambda state: {"messages": [message(turn_of(state["messages"][-1].id), position)]}

    def approve(state):
        if state["messages"][-1].content[0] < "8":  # half of all turns
            interrupt("refund?")

    tools = StateGraph(MessagesState).add_sequence([approve, ("refund", adding(2))])
    steps = [("call", adding(1)), ("tools", tools.add_edge(START, "approve").compile())]
    builder = StateGraph(MessagesState).add_sequence([*steps, ("answer", adding(3))])
    # LangGraph takes an approval of a thread that was just deleted as a start with no messages.
    builder.add_conditional_edges(START, lambda state: "call" if state["messages"] else END)
    return builder.compile(checkpointer=saver)


@contextlib.contextmanager
def connected(with_history=True):
    """A checkpointer and its chat memory, both with default settings."""
    credential = CassandraCredential.from_env()
    with (
        CassandraChatMemory(credential) as memory,
        CassandraCheckpointer(credential, history=memory if with_history else None) as saver,
    ):
        yield saver, memory
