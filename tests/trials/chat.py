"""A chat with approvals, in which a message's text and place both follow from its id.

On some threads a supervisor leads it, and adds messages of its own for each handoff.
"""

import contextlib
import hashlib
import os
import re
from datetime import timedelta

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from langgraph_supervisor import create_supervisor

from langgraph_nappai import (
    CassandraChatMemory,
    CassandraCheckpointer,
    CassandraCredential,
    PostgresChatMemory,
    PostgresCheckpointer,
    SqliteChatMemory,
    SqliteCheckpointer,
)

THREADS = [f"thread-{number}" for number in range(12)]
DELETABLE = THREADS[:3]
PRUNABLE = THREADS[2:9]
SUPERVISED = THREADS[2::3]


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


def scripted(messages):
    """The messages that are neither part of a handoff nor the result of a call that did not run."""
    return [one for one in messages if re.fullmatch(r"[^/]+/[0-3]", one.id or "")]


def last_turn(messages):
    return turn_of(scripted(messages)[-1].id)


class Supervisor(BaseChatModel):
    _llm_type = property(lambda self: "scripted")

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        turn = last_turn(messages)
        call = {"name": "transfer_to_clerk", "args": {}, "id": f"handoff-{turn}"}
        is_new = isinstance(messages[-1], HumanMessage)
        reply = AIMessage("", tool_calls=[call]) if is_new else message(turn, 3)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def build(saver, name):
    def adding(position):
        return lambda state: {"messages": [message(last_turn(state["messages"]), position)]}

    def approve(state):
        if state["messages"][-1].content[0] < "8":  # half of all turns
            interrupt("refund?")

    tools = StateGraph(MessagesState).add_sequence([approve, ("refund", adding(2))])
    steps = [("call", adding(1)), ("tools", tools.add_edge(START, "approve").compile())]
    builder, first = StateGraph(MessagesState).add_sequence(steps), "call"
    if name in SUPERVISED:
        clerk = builder.add_edge(START, first).compile(name="clerk")
        builder = create_supervisor([clerk], model=Supervisor(), output_mode="full_history")
        first = "supervisor"
        builder.edges.remove((START, first))
    else:
        builder.add_node("answer", adding(3)).add_edge("tools", "answer")
    return builder.add_edge(START, first).compile(checkpointer=saver)


@contextlib.contextmanager
def connected(with_history=True):
    """A checkpointer and its chat memory, with the settings that docs/production.md recommends.

    They are in the file that NAPPAI_TRIAL_FILE names, at NAPPAI_TRIAL_URL, or else on Cassandra.
    """
    if place := os.environ.get("NAPPAI_TRIAL_FILE"):
        make_memory, make_saver = SqliteChatMemory, SqliteCheckpointer
    elif place := os.environ.get("NAPPAI_TRIAL_URL"):
        make_memory, make_saver = PostgresChatMemory, PostgresCheckpointer
    else:
        place = CassandraCredential.from_env()
        make_memory, make_saver = CassandraChatMemory, CassandraCheckpointer
    with (
        make_memory(place, ttl=timedelta(days=90)) as memory,
        make_saver(
            place,
            history=memory if with_history else None,
            ttl=timedelta(days=7),
            busy_timeout=0.5,  # or all workers would soon wait for the thread of a frozen one
        ) as saver,
    ):
        yield saver, memory
