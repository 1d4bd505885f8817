"""`SqliteCheckpointer` beside `SqliteSaver`. Both run in WAL mode with `synchronous = FULL`."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from langgraph.checkpoint.sqlite import SqliteSaver

from benchmarks.report import beside, duration, median_of_each, megabytes, samples, table
from benchmarks.workload import SupportChat
from langgraph_nappai import SqliteCheckpointer
from tests.support.graphs import thread

RIVALS = (SqliteCheckpointer, SqliteSaver.from_conn_string)


def whole_run(connect: Any, turns: int, node_time: float = 0) -> tuple[float, int]:
    """The seconds that a chat takes, and the size of its file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chat.db")
        with connect(str(path)) as saver:
            saver.get_tuple(thread())  # creates the tables
            seconds = sum(SupportChat(saver, turns, node_time=node_time).run("t"))
        return seconds, path.stat().st_size


def support_chat() -> Iterator[list[str]]:
    for turns, rounds in ((5, 31), (50, 7), (200, 3)):
        runs = samples(rounds, *(functools.partial(whole_run, one, turns) for one in RIVALS))
        seconds, sizes = zip(*map(median_of_each, runs), strict=True)
        yield [f"Whole run, {turns} turns", *beside(duration, *seconds)]
        yield [f"File, {turns} turns", *beside(megabytes, *sizes)]
    runs = samples(5, *(functools.partial(whole_run, one, 5, 0.03) for one in RIVALS))
    yield [
        "5 turns, with nodes that take 30 ms",
        *beside(duration, *(median_of_each(one)[0] for one in runs)),
    ]


def main() -> None:
    table("In SQLite", ["Figure", "Ours", "SqliteSaver"], support_chat())
