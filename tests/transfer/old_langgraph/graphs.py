"""The graphs behind 0.2.76.db.gz. Run this under that LangGraph, with langgraph-checkpoint 2.0.16
and langgraph-checkpoint-sqlite 2.0.5, to write the file again."""

import gzip
import operator
import sys
import tempfile
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Send, interrupt

FILE = Path(__file__).with_name("0.2.76.db.gz")


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    done: Annotated[list, operator.add]


def does(name):
    return lambda state: {"done": [name]}


def asks(name):
    return lambda state: {"done": [f"{name}: {interrupt(name)}"]}


def build(kind, saver):
    """A node "plan", and then one of several ways to wait."""
    builder = StateGraph(State).add_node("plan", does("plan")).add_edge(START, "plan")
    if kind == "edge":
        builder.add_node("pay", does("pay")).add_edge("plan", "pay")
    elif kind in ("route", "send"):
        to = "pay" if kind == "route" else [Send("pay", {})]
        builder.add_node("pay", does("pay")).add_conditional_edges("plan", lambda _: to, ["pay"])
    elif kind == "subgraph":
        inner = StateGraph(State).add_node("a", asks("a")).add_edge(START, "a").compile()
        builder.add_node("inner", lambda _: inner.invoke({"done": []})).add_edge("plan", "inner")
    else:
        for name in "a" if kind == "question" else "ab":
            builder.add_node(name, asks(name)).add_edge("plan", name)
    return builder.compile(saver, interrupt_before=["pay"] if "pay" in builder.nodes else None)


PAUSES, QUESTIONS = ("edge", "route", "send"), ("question", "two questions", "subgraph")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "old.db")
        with SqliteSaver.from_conn_string(str(path)) as saver:
            for name in (*PAUSES, *QUESTIONS, "finished"):
                graph = build("edge" if name == "finished" else name, saver)
                config = {"configurable": {"thread_id": name, "user_id": "ana"}}
                graph.invoke({"messages": [("user", "hello")]}, config)
            graph.invoke(None, {"configurable": {"thread_id": "finished", "user_id": "staff"}})
        sys.exit(not FILE.write_bytes(gzip.compress(path.read_bytes(), mtime=0)))
