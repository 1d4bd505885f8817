"""`python -m tests.runs.under_gevent FILE`: greenlets share an OS thread, but not a run."""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import asyncio
import sys

import gevent

from langgraph_nappai import InMemoryCheckpointer, SqliteCheckpointer, ThreadBusyError
from tests.runs.support import DURABILITIES, Gate, turns
from tests.support.faults import shorten_holds
from tests.support.graphs import echo_graph, said, say, thread

HOLD = 2  # seconds


def take_turns(*savers):
    graphs = [echo_graph(saver, during=lambda: gevent.sleep(0.01)) for saver in savers]
    crowd = [
        gevent.spawn(say, graphs[n % len(graphs)], str(n), durability=DURABILITIES[n % 3])
        for n in range(6)
    ]
    gevent.joinall(crowd, raise_error=True)
    whole = said(graphs[0])
    assert sorted(whole[::2]) == [*"012345"], whole
    assert whole == turns(*whole[::2]), whole


def outlast_a_hold(holder, other):
    gate, config = Gate(), thread("long")
    with gate.holding(say, echo_graph(holder, during=gate), "a", config) as run:
        try:
            with other.lock("long", timeout=HOLD + 0.5):
                raise AssertionError("the hold was not renewed")
        except ThreadBusyError:
            pass
        asyncio.run(asyncio.sleep(0))  # raises if a greenlet of ours has an event loop running
    run.result()
    assert said(echo_graph(other), config) == turns("a")


def main(path):
    shorten_holds(None, HOLD)
    take_turns(InMemoryCheckpointer())
    with SqliteCheckpointer(path) as one, SqliteCheckpointer(path) as other:
        take_turns(one, other)
        outlast_a_hold(one, other)
    print("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
