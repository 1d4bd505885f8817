"""What a turn adds to storage for ten shapes of graph, beside `InMemorySaver`."""

import statistics
from pathlib import Path
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.plots import growth_by_shape
from benchmarks.report import beside, kilobytes, table
from benchmarks.workload import Saver, new_id
from langgraph_nappai import CassandraCheckpointer, InMemoryCheckpointer
from tests.support.graphs import thread
from tests.support.memory import held_by
from tests.support.shapes import SHAPES
from tests.support.tables import Keyspace, watching

RIVALS = (InMemoryCheckpointer, InMemorySaver)
WEIGHED_AT = (1, 8, 16, 25, 30)
FROM, TO = 25, 30  # the table gives the mean growth between these turns


def in_ram(shape: Any, saver: Saver) -> dict[int, float]:
    """The bytes that the saver holds after some turns."""
    (graph, input_of), held = shape(saver), {}
    for turn in range(1, TO + 1):
        graph.invoke(input_of(turn), thread())
        if turn in WEIGHED_AT:
            held[turn] = held_by(saver)
    return held


def sent_in_a_turn(shape: Any, saver: Saver) -> float:
    (graph, input_of), config, sent = shape(saver), thread(new_id()), []
    for turn in range(1, TO + 1):
        with watching() as requests:
            graph.invoke(input_of(turn), config)
        sent.append(sum(request.sent for request in requests))
    return statistics.fmean(sent[FROM:])


def main(keyspace: Keyspace, plots: Path) -> None:
    rows, lines = [], {}
    with CassandraCheckpointer(keyspace.credential) as saver:
        for name, shape in SHAPES.items():
            title = name.replace("_", " ").capitalize()
            lines[title] = {make.__name__: in_ram(shape, make()) for make in RIVALS}
            growth = ((held[TO] - held[FROM]) / (TO - FROM) for held in lines[title].values())
            sent = kilobytes(sent_in_a_turn(shape, saver))
            rows.append([title, sent, *beside(kilobytes, *growth)])
    header = ["Shape", "Sent to Cassandra", "RAM, ours", "RAM, InMemorySaver"]
    table("Ten shapes of graph", header, rows)
    growth_by_shape(plots / "growth-by-shape.png", lines)
