"""Workers are killed, one in mid-run and one at an approval. Another finishes both threads.

It needs CASSANDRA_CONTACT_POINTS and CASSANDRA_KEYSPACE; `nox -s server` provides them.
"""

import os
import signal
import subprocess
import sys
import uuid
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_nappai import CassandraCheckpointer, CassandraCredential


class Order(TypedDict):
    name: str


def build(checkpointer, die_while_charging=False):
    def reserve(order: Order):
        print(f"{order['name']}: reserved", flush=True)

    def charge(order: Order):
        if die_while_charging:
            os.kill(os.getpid(), signal.SIGKILL)
        print(f"{order['name']}: charged", flush=True)

    def ship(order: Order):
        if order["name"] == "piano":
            interrupt("Ship something this large?")
        print(f"{order['name']}: shipped", flush=True)

    builder = StateGraph(Order).add_sequence([reserve, charge, ship])
    return builder.add_edge(START, "reserve").compile(checkpointer=checkpointer)


def doomed_worker(checkpointer, batch, name):
    config = {"configurable": {"thread_id": f"{batch}-{name}", "batch": batch}}
    graph = build(checkpointer, die_while_charging=name == "book")
    graph.invoke({"name": name}, config, durability="sync")
    os.kill(os.getpid(), signal.SIGKILL)


def surviving_worker(checkpointer, batch):
    graph = build(checkpointer)
    for status in ("pending", "interrupted"):
        for thread in checkpointer.list_threads(status=status, filter={"batch": batch}):
            print(f"found a thread that is {status}")
            answers = {question.id: "yes" for question in thread.interrupts}
            resume = Command(resume=answers) if answers else None
            # This waits until the dead worker's hold has lapsed. A live one would keep the thread.
            graph.invoke(resume, thread.config, durability="sync")
            checkpointer.delete_thread(thread.thread_id)


if __name__ == "__main__":
    with CassandraCheckpointer(CassandraCredential.from_env()) as checkpointer:
        if sys.argv[1:]:
            doomed_worker(checkpointer, *sys.argv[1:])
        batch = uuid.uuid4().hex
        for name in ("book", "piano"):
            worker = subprocess.run([sys.executable, __file__, batch, name])
            print(f"its worker ended with {signal.Signals(-worker.returncode).name}", flush=True)
        surviving_worker(checkpointer, batch)
