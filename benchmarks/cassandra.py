"""`CassandraCheckpointer` beside langgraph-checkpoint-cassandra, on one server."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from cassandra.connection import Connection

from benchmarks.chat import peer_cluster
from benchmarks.report import duration, medians, megabytes, table, timed
from benchmarks.workload import Saver, SupportChat
from langgraph_nappai import CassandraCheckpointer
from tests.support.graphs import thread
from tests.support.tables import Keyspace

Maker = Callable[[], Saver]
_names = map(str, itertools.count())


def peer_maker(keyspace: Keyspace, stack: contextlib.ExitStack) -> Maker:
    from cassandra_asyncio.cluster import Cluster
    from langgraph_checkpoint_cassandra import CassandraSaver

    def make() -> Saver:
        session = stack.enter_context(peer_cluster(keyspace, kind=Cluster)).connect()
        saver = CassandraSaver(session, keyspace=keyspace.name, thread_id_type="text")
        saver.setup(replication_factor=1)
        return saver

    return make


def bytes_sent(saver: Saver, turns: int, thread_id: str) -> int:
    """All that the driver hands to its sockets during a chat."""
    sizes, send = [], Connection.send_msg

    def counting(*args: Any, **kwargs: Any) -> int:
        sizes.append(send(*args, **kwargs))
        return sizes[-1]

    Connection.send_msg = counting
    try:
        SupportChat(saver, turns).run(thread_id)
    finally:
        Connection.send_msg = send
    return sum(sizes)


def first_read(make: Maker, thread_id: str) -> float:
    saver = make()
    saver.get_tuple(thread("connect and prepare"))
    return timed(lambda: saver.get_tuple(thread(thread_id)))


def compare(makers: list[Maker]) -> Iterator[list[str]]:
    savers = [make() for make in makers]

    def blocking(saver: Saver, turns: int) -> float:
        return sum(SupportChat(saver, turns).run(next(_names)))

    def awaiting(saver: Saver, turns: int) -> float:
        return loop.run(SupportChat(saver, turns).arun(next(_names)))

    def row(name: str, show: Callable[[float], str], ours: float, peer: float) -> list[str]:
        return [name, show(ours), show(peer), f"{peer / ours:.2f}"]

    with asyncio.Runner() as loop:
        medians(60, *(functools.partial(blocking, saver, 5) for saver in savers))  # warm up
        for turns, rounds in ((5, 31), (50, 11), (200, 5)):
            for mode, run in (("sync", blocking), ("async", awaiting)):
                times = medians(rounds, *(functools.partial(run, s, turns) for s in savers))
                yield row(f"Whole run, {turns} turns, {mode}", duration, *times)
    long = next(_names)
    yield row("Bytes sent in 200 turns", megabytes, *(bytes_sent(s, 200, long) for s in savers))
    times = medians(9, *(functools.partial(first_read, make, long) for make in makers))
    yield row("A new worker's first read after 200 turns", duration, *times)


def main(keyspace: Keyspace) -> None:
    with contextlib.ExitStack() as stack:

        def ours() -> Saver:
            return stack.enter_context(CassandraCheckpointer(keyspace.credential))

        header = ["Figure", "Ours", "langgraph-checkpoint-cassandra", "Ratio"]
        table("On Cassandra", header, compare([ours, peer_maker(keyspace, stack)]))
