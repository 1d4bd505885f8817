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


def whole_run(connect: Any, turns: int) -> tuple[float, int]:
    """The seconds that a chat takes, and the size of its file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chat.db")
        with connect(str(path)) as saver:
            saver.get_tuple(thread())  # creates the tables
            seconds = sum(SupportChat(saver, turns).run("t"))
        return seconds, path.stat().st_size


def support_chat() -> Iterator[list[str]]:
    for turns, rounds in ((5, 31), (50, 7), (200, 3)):
        runs = samples(rounds, *(functools.partial(whole_run, one, turns) for one in RIVALS))
        seconds, sizes = zip(*map(median_of_each, runs), strict=True)
        yield [f"Whole run, {turns} turns", *beside(duration, *seconds)]
        yield [f"File, {turns} turns", *beside(megabytes, *sizes)]


def main() -> None:
    table("In SQLite", ["Figure", "Ours", "SqliteSaver"], support_chat())
