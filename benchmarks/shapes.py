"""What a turn adds to storage for ten shapes of graph, beside `InMemorySaver`."""

import functools
import statistics
from pathlib import Path
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.plots import Lines, growth_by_shape
from benchmarks.report import beside, duration, kilobytes, table, timed
from benchmarks.workload import Saver, new_id
from langgraph_nappai import CassandraCheckpointer, InMemoryCheckpointer
from tests.support.graphs import thread
from tests.support.memory import held_by
from tests.support.shapes import SHAPES
from tests.support.tables import Keyspace, watching

WEIGHED_AT = (1, 10, 20, 25, 30, 40, 50)
FROM, TO = 25, 30  # the table gives the mean growth between these turns


def in_ram(shape: Any) -> tuple[Lines, list[float]]:
    """Each saver's bytes after some turns, and the seconds of its median turn."""
    savers = [InMemoryCheckpointer(), InMemorySaver()]
    graphs = [shape(saver) for saver in savers]
    held: list[dict[int, float]] = [{} for _ in savers]
    seconds: list[list[float]] = [[] for _ in savers]
    for turn in range(1, WEIGHED_AT[-1] + 1):
        for (graph, input_of), taken in zip(graphs, seconds, strict=True):
            taken.append(timed(functools.partial(graph.invoke, input_of(turn), thread())))
        if turn in WEIGHED_AT:
            for saver, sizes in zip(savers, held, strict=True):
                sizes[turn] = held_by(saver)
    names = (type(saver).__name__ for saver in savers)
    return dict(zip(names, held, strict=True)), list(map(statistics.median, seconds))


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
            lines[title], seconds = in_ram(shape)
            growth = ((held[TO] - held[FROM]) / (TO - FROM) for held in lines[title].values())
            sent = kilobytes(sent_in_a_turn(shape, saver))
            rows.append([title, sent, *beside(kilobytes, *growth), *beside(duration, *seconds)])
    header = ["Shape", "Sent to Cassandra", "RAM, ours", "RAM, InMemorySaver"]
    table("Ten shapes of graph", [*header, "Time, ours", "Time, InMemorySaver"], rows)
    growth_by_shape(plots / "growth-by-shape.png", lines)
