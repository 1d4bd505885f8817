"""Calls in either form, and ways to keep a run in one place while something else happens."""

import asyncio
import contextlib
import sqlite3
import threading
from concurrent.futures import Future, wait
from typing import Annotated, Any, NamedTuple, TypedDict

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Command, interrupt

from tests.support.graphs import thread

PATIENCE = 30  # seconds, after which a call counts as hung
DURABILITIES = ("sync", "async", "exit")
YES = Command(resume="yes")


class Chat(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    note: Any


def message(text):
    return {"messages": [HumanMessage(text)]}


def turns(*spoken):
    return [text for one in spoken for text in (one, f"re: {one}")]


def says(text):
    return lambda state: {"messages": [AIMessage(text)]}


def asks(question):
    return lambda state: {"messages": [AIMessage(interrupt(question))]}


def fails(state):
    raise RuntimeError("it broke")


def in_a_row(state=Chat, /, **nodes):
    return StateGraph(state).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def side_by_side(state=Chat, /, **nodes):
    builder = StateGraph(state)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder


def questions(saver):
    return [one.value for one in saver.get_thread("t").interrupts]


def stored(saver):
    """Differs once anything has been written to the thread."""
    rows = {one.checkpoint["id"]: repr(one.pending_writes) for one in saver.list(thread())}
    return saver.get_thread("t"), rows


def refuse_rows(path, text):
    """From now on the file refuses each row that holds this text, in whatever table."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        for (table,) in db.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table'"
        ).fetchall():
            columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            holds = (f"instr(CAST(NEW.[{c}] AS BLOB), X'{text.encode().hex()}')" for c in columns)
            db.execute(
                f"CREATE TRIGGER refuse_{table} BEFORE INSERT ON {table} "
                f"WHEN {' OR '.join(holds)} BEGIN SELECT RAISE(ABORT, 'no room'); END"
            )


def start(work, *arguments, **options):
    """Calls `work` on an OS thread of its own, which cannot keep the process alive."""
    future = Future()

    def call():
        try:
            future.set_result(work(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def still_waits(future, seconds=0.1):
    return not wait([future], seconds).done


class Gate:
    """A node that stands still until it is let go."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, state=None):
        self.reached.set()
        assert self.opened.wait(2 * PATIENCE)

    @contextlib.contextmanager
    def holding(self, work, *arguments, **options):
        """Yields the future of a call that stands at the gate, and that ends with the block."""
        future = start(work, *arguments, **options)
        future.add_done_callback(lambda _: self.reached.set())
        try:
            assert self.reached.wait(PATIENCE)
            assert not future.done(), future.result()
            yield future
        finally:
            self.opened.set()
            wait([future], PATIENCE)


class Arrival(BaseCallbackHandler):
    def __init__(self):
        self.happened = threading.Event()

    def on_chain_start(self, *arguments, **options):
        self.happened.set()


class Caller(NamedTuple):
    """Makes each call in its blocking form, or in its async form on a new event loop."""

    is_async: bool
    durability: str | None = None

    def call(self, owner, method, *arguments, **options):
        if self.is_async:
            return asyncio.run(getattr(owner, f"a{method}")(*arguments, **options))
        return getattr(owner, method)(*arguments, **options)

    def invoke(self, graph, given, config=None, **options):
        config = config or thread()
        return self.call(graph, "invoke", given, config, durability=self.durability, **options)

    def say(self, graph, text, config=None, **options):
        return self.invoke(graph, message(text), config, **options)

    def queue(self, graph, given):
        """The future of a run that has arrived, and waits."""
        arrival = Arrival()
        future = start(self.invoke, graph, given, {**thread(), "callbacks": [arrival]})
        assert arrival.happened.wait(PATIENCE)
        # Nothing public shows who waits, so the run gets a moment to take its place.
        # It is given in slices, as one pause of the whole process could use all of it up.
        assert all(still_waits(future, 0.01) for _ in range(25)), future.result()
        return future
