"""`CassandraCheckpointer` beside langgraph-checkpoint-cassandra and `PostgresSaver`."""

import contextlib
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cassandra.connection import Connection

from benchmarks.chat import peer_cluster
from benchmarks.plots import time_per_turn
from benchmarks.report import (
    beside,
    duration,
    median_of_each,
    medians,
    megabytes,
    samples,
    scaled,
    table,
    timed,
)
from benchmarks.workload import Saver, SupportChat, new_id
from langgraph_nappai import CassandraCheckpointer
from tests.support.graphs import thread
from tests.support.tables import Keyspace

NAMES = ("CassandraCheckpointer", "langgraph-checkpoint-cassandra", "PostgresSaver")
WARM_UP_CHATS = 80


class Run(NamedTuple):
    thread_id: str
    turns: list[float]  # seconds
    sent: int  # bytes


@contextlib.contextmanager
def cassandra_peer(keyspace: Keyspace) -> Iterator[Saver]:
    from cassandra_asyncio.cluster import Cluster
    from langgraph_checkpoint_cassandra import CassandraSaver

    with peer_cluster(keyspace, kind=Cluster) as cluster:
        saver = CassandraSaver(cluster.connect(), keyspace=keyspace.name, thread_id_type="text")
        saver.setup(replication_factor=1)
        yield saver


@contextlib.contextmanager
def sending() -> Iterator[list[int]]:
    """Lists the size of all that the Cassandra driver hands to its sockets meanwhile."""
    sizes, send = [], Connection.send_msg

    def counting(*args: Any, **kwargs: Any) -> int:
        sizes.append(size := send(*args, **kwargs))
        return size

    Connection.send_msg = counting
    try:
        yield sizes
    finally:
        Connection.send_msg = send


def run(saver: Saver, turns: int, node_time: float = 0) -> Run:
    thread_id = new_id()
    with sending() as sizes:
        return Run(
            thread_id, SupportChat(saver, turns, node_time=node_time).run(thread_id), sum(sizes)
        )


def first_read(connect: Any, thread_id: str) -> float:
    with connect() as saver:
        saver.get_tuple(thread("connect and prepare"))
        return timed(lambda: saver.get_tuple(thread(thread_id)))


def compare(connects: list[Any], savers: list[Saver], plots: Path) -> Iterator[list[str]]:
    for _ in range(scaled(WARM_UP_CHATS)):
        for saver in savers:
            run(saver, 5)
    for turns, rounds in ((5, 31), (50, 7), (200, 3)):
        runs = samples(rounds, *(functools.partial(run, saver, turns) for saver in savers))
        figures = (median_of_each((sum(one.turns), one.sent) for one in each) for each in runs)
        seconds, sent = zip(*figures, strict=True)
        yield [f"Whole run, {turns} turns", *beside(duration, *seconds)]
    slow = samples(5, *(functools.partial(run, saver, 5, 0.03) for saver in savers))
    seconds = [statistics.median(sum(one.turns) for one in each) for each in slow]
    yield ["5 turns, with nodes that take 30 ms", *beside(duration, *seconds)]
    yield [f"Bytes sent in {turns} turns", *beside(megabytes, *sent[:2]), ""]
    reads = (
        functools.partial(first_read, connect, each[0].thread_id)
        for connect, each in zip(connects, runs, strict=True)
    )
    yield [f"A new worker's first read after {turns} turns", *beside(duration, *medians(7, *reads))]
    times = (median_of_each(one.turns for one in each) for each in runs)
    time_per_turn(plots / "time-on-a-server.png", dict(zip(NAMES, times, strict=True)))


def main(keyspace: Keyspace, postgres: str, plots: Path) -> None:
    from langgraph.checkpoint.postgres import PostgresSaver

    connects = [
        functools.partial(CassandraCheckpointer, keyspace.credential),
        functools.partial(cassandra_peer, keyspace),
        functools.partial(PostgresSaver.from_conn_string, postgres),
    ]
    with contextlib.ExitStack() as stack:
        savers = [stack.enter_context(connect()) for connect in connects]
        savers[-1].setup()
        table("On Cassandra", ["Figure", "Ours", *NAMES[1:]], compare(connects, savers, plots))
