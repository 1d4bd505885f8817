"""A small service whose data the command reads."""

import contextlib
import dataclasses
import enum
import os
import subprocess
import sys
from pathlib import Path

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from langgraph_nappai import SqliteChatMemory, SqliteCheckpointer


class Currency(enum.Enum):
    EURO = "EUR"


@dataclasses.dataclass
class Refund:
    amount: int
    currency: Currency


class State(MessagesState):
    refund: Refund


REFUND = Refund(40, Currency.EURO)


def support_graph(saver, question=REFUND):
    def answer(state):
        text = state["messages"][-1].text
        if text.startswith("fail"):
            raise RuntimeError(text)
        return {"messages": [AIMessage(interrupt(question) if text == "refund" else "Hello.")]}

    builder = StateGraph(State).add_node(answer).add_edge(START, "answer")
    return builder.compile(checkpointer=saver)


def config(thread_id, **metadata):
    return {"configurable": {"thread_id": thread_id, **metadata}}


def say(graph, thread_id, text, **metadata):
    try:
        graph.invoke(
            {"messages": [("user", text)], "refund": REFUND}, config(thread_id, **metadata)
        )
    except RuntimeError:
        assert text.startswith("fail")


def fill(saver):
    graph = support_graph(saver)
    say(graph, "done", "hi", user_id="ana", vip=True)
    say(graph, "waits", "refund", user_id="ana")
    say(graph, "broke", "fail now", user_id=7)
    saver.flush()


@contextlib.contextmanager
def opened(file, **options):
    with (
        SqliteChatMemory(file) as memory,
        SqliteCheckpointer(file, history=memory, **options) as cp,
    ):
        yield cp, memory


def fill_file(file, **options):
    with opened(file, **options) as (saver, _):
        fill(saver)


def in_process(code, *arguments):
    """Runs Python in a new process, in which the classes above could be imported."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
