"""`SqliteCheckpointer` beside `SqliteSaver`. Both run in WAL mode with `synchronous = FULL`."""

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from langgraph.checkpoint.sqlite import SqliteSaver

from benchmarks.report import duration, medians, megabytes, table
from benchmarks.workload import SupportChat
from langgraph_nappai import SqliteCheckpointer
from tests.support.graphs import thread

RIVALS = (SqliteCheckpointer, SqliteSaver.from_conn_string)


def whole_run(connect: Any, turns: int, others: list[tuple[float, int]]) -> float:
    """The seconds that a chat takes. Its CPU time and the size of its file go in `others`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chat.db")
        with connect(str(path)) as saver:
            saver.get_tuple(thread())  # creates the tables
            chat, start = SupportChat(saver, turns), time.process_time()
            seconds = sum(chat.run("t"))
            cpu = time.process_time() - start
        others.append((cpu, path.stat().st_size))
    return seconds


def support_chat() -> Iterator[list[str]]:
    for turns, rounds in ((5, 41), (50, 7), (200, 3)):
        others: list[list[tuple[float, int]]] = [[] for _ in RIVALS]
        runs = zip(RIVALS, others, strict=True)
        seconds = medians(rounds, *(functools.partial(whole_run, c, turns, o) for c, o in runs))
        cpu, size = zip(*(sorted(some)[rounds // 2] for some in others), strict=True)
        for name, show, (ours, stock) in (
            ("Whole run", duration, seconds),
            ("CPU time", duration, cpu),
            ("File", megabytes, size),
        ):
            yield [f"{name}, {turns} turns", show(ours), show(stock), f"{stock / ours:.2f}"]


def main() -> None:
    table("In SQLite", ["Figure", "Ours", "SqliteSaver", "Ratio"], support_chat())
