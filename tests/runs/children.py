"""What the processes of test_processes.py do."""

import contextlib
import itertools
import os
import time

import langgraph_nappai
from tests.runs.support import DURABILITIES, PATIENCE, Caller, Gate, start
from tests.support.faults import shorten_holds
from tests.support.graphs import echo_graph, thread

HOLD = 2  # seconds
# One process runs a thread in each way at once, so that a test waits for one hold to run out.
CALLERS = {
    f"{form}-{durability}": Caller(form == "awaited", durability)
    for form in ("blocking", "awaited")
    for durability in DURABILITIES
}


@contextlib.contextmanager
def connected(name, environment):
    """`name` is a file's path or, with the environment of a server, a prefix of tables."""
    shorten_holds(None, HOLD)
    os.environ.update(environment)
    if "POSTGRES_URL" in environment:
        place = environment["POSTGRES_URL"], environment["POSTGRES_SCHEMA"]
        memory = langgraph_nappai.PostgresChatMemory(*place, f"{name}_chat")
        saver = langgraph_nappai.PostgresCheckpointer(*place, name, history=memory)
    elif environment:
        credential = langgraph_nappai.CassandraCredential.from_env()
        memory = langgraph_nappai.CassandraChatMemory(credential, None, f"{name}_chat")
        saver = langgraph_nappai.CassandraCheckpointer(credential, None, name, history=memory)
    else:
        memory = langgraph_nappai.SqliteChatMemory(f"{name}_chat")
        saver = langgraph_nappai.SqliteCheckpointer(name, history=memory)
    with memory, saver:
        yield saver


@contextlib.contextmanager
def clock_stopped():
    """As on a machine that sleeps, the monotonic clock leaves this time out."""
    real, before = time.monotonic, time.monotonic()
    time.monotonic = lambda: before
    yield
    missed = real() - before
    time.monotonic = lambda: real() - missed


def stand_in_a_node(place, pipe, sleeps=False):
    """Reports once every run is in its node, goes on when told, and reports what each raised."""
    with connected(*place) as saver, contextlib.ExitStack() as stack:
        runs = {}
        for name, caller in CALLERS.items():
            gate, config = Gate(), thread(name, user_id="ana")
            graph = echo_graph(saver, during=gate)
            runs[name] = stack.enter_context(gate.holding(caller.say, graph, "child", config))
        with clock_stopped() if sleeps else contextlib.nullcontext():
            pipe.send("standing")
            pipe.recv()
        stack.close()
        pipe.send({name: run.exception(PATIENCE) for name, run in runs.items()})


def begin_threads(place, pipe, prefix):
    """Begins one thread after another, in every way at once, until it is killed."""

    def begin(name, caller):
        for number in itertools.count():
            caller.say(graph, "hi", thread(f"{prefix}-{name}-{number}", user_id="ana"))
            if number == 0 and name == "blocking-sync":
                pipe.send("begun")

    with connected(*place) as saver:
        graph = echo_graph(saver)
        for future in [start(begin, *item) for item in CALLERS.items()]:
            future.result()
