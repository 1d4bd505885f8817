"""`PostgresCheckpointer` beside `PostgresSaver`, with and without a `DeltaChannel`."""

import functools
from collections.abc import Iterator
from typing import Any

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import add_messages

from benchmarks.cassandra import first_read
from benchmarks.ram import other_channels
from benchmarks.report import beside, duration, kilobytes, medians, megabytes, table
from benchmarks.workload import Saver, SupportChat, new_id
from langgraph_nappai import PostgresCheckpointer

OURS = ("ours.nappai_rows", "ours.nappai_index", "ours.nappai_listing")
THEIRS = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")


def chat(saver: Saver, channel: Any, turns: int, node_time: float = 0, name: str = "") -> float:
    return sum(SupportChat(saver, turns, channel, node_time).run(name or new_id()))


def stored(url: str, rival: Any, tables: tuple[str, ...]) -> tuple[int, int]:
    """After one chat of 200 turns: the size of its tables with their indexes, and of our cells."""
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(f"TRUNCATE {', '.join(tables)}")
        rival(200, name="long")
        sizes = " + ".join(f"pg_total_relation_size('{name}')" for name in tables)
        cells = "sum(octet_length(owner || section || id || part) + coalesce(length(body), 0))"
        return db.execute(f"SELECT {sizes}, (SELECT {cells} FROM {OURS[0]})").fetchone()


def compare(url: str, ours: Saver, theirs: Saver) -> Iterator[list[str]]:
    delta = other_channels()["DeltaChannel"]
    pairs = ((ours, add_messages), (theirs, add_messages), (theirs, delta))
    rivals = [functools.partial(chat, *pair) for pair in pairs]
    medians(10, *(functools.partial(rival, 5) for rival in rivals))  # to warm up
    for label, rounds, *case in (
        ("Whole run, 5 turns", 31, 5),
        ("Whole run, 50 turns", 7, 50),
        ("Whole run, 200 turns", 3, 200),
        ("5 turns, with nodes that take 30 ms", 5, 5, 0.03),
    ):
        seconds = medians(rounds, *(functools.partial(rival, *case) for rival in rivals))
        yield [label, *beside(duration, *seconds)]
    with_delta, _ = stored(url, rivals[2], THEIRS)
    (plain, _), (own, cells) = stored(url, rivals[1], THEIRS), stored(url, rivals[0], OURS)
    yield ["Tables and indexes after 200 turns", *beside(megabytes, own, plain, with_delta)]
    yield ["Keys and values stored for a turn", kilobytes(cells / 200), "", ""]
    connects = (
        lambda: PostgresCheckpointer(url, "ours"),
        lambda: PostgresSaver.from_conn_string(url),
    )
    reads = medians(15, *(functools.partial(first_read, connect, "long") for connect in connects))
    yield ["A new worker's first read after 200 turns", *beside(duration, *reads), ""]


def main(url: str) -> None:
    with PostgresCheckpointer(url, "ours") as ours, PostgresSaver.from_conn_string(url) as theirs:
        theirs.setup()
        header = ["Figure", "Ours", "PostgresSaver", "PostgresSaver + DeltaChannel"]
        table("On PostgreSQL", header, compare(url, ours, theirs))
