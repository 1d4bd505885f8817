"""Both checkpointers beside every peer, turn by turn through one long conversation."""

import contextlib
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cassandra.query import SimpleStatement
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import add_messages

from benchmarks.cassandra import peer_maker
from benchmarks.plots import draw
from benchmarks.postgres import postgres
from benchmarks.report import duration, megabytes, table
from benchmarks.workload import Saver, SupportChat
from langgraph_nappai import CassandraCheckpointer, InMemoryCheckpointer
from tests.support.memory import held_by
from tests.support.tables import Keyspace

TURNS, ROUNDS = 200, 3
WEIGHED_AT = (5, 10, 25, 50, 100, 200)
Rows = Callable[[str, str], Iterable[Iterable[Any]]]  # of a table, for a thread


class Rival(NamedTuple):
    name: str
    make: Callable[[], Saver]
    weigh: Callable[[Saver, str], int] = lambda saver, thread_id: held_by(saver)
    channel: Any = add_messages


def in_ram() -> Iterator[Rival]:
    from langgraph.channels.delta import DeltaChannel
    from langgraph.channels.transcript import TranscriptChannel

    def fold(state: list[Any], batches: Any) -> Any:
        return add_messages(state, [message for batch in batches for message in batch])

    yield Rival("InMemoryCheckpointer", InMemoryCheckpointer)
    yield Rival("InMemorySaver", InMemorySaver)
    for name, channel in [
        ("DeltaChannel", DeltaChannel(fold)),
        ("TranscriptChannel", TranscriptChannel),
    ]:
        yield Rival(f"InMemorySaver + {name}", InMemorySaver, channel=channel)
    yield Rival(
        "InMemoryCheckpointer + TranscriptChannel", InMemoryCheckpointer, channel=TranscriptChannel
    )


def in_databases(keyspace: Keyspace, stack: contextlib.ExitStack) -> Iterator[Rival]:
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph.checkpoint.sqlite import SqliteSaver

    def rival(name: str, saver: Saver, rows: Rows, *tables: str) -> Rival:
        def weigh(_: Saver, thread_id: str) -> int:
            cells = (cell for one in tables for row in rows(one, thread_id) for cell in row)
            return sum(len(c if isinstance(c, bytes) else str(c or "")) for c in cells)

        return Rival(name, lambda: saver, weigh)

    def cql(column: str, lead: str = "") -> Rows:
        return lambda one, id: keyspace.session.execute(
            SimpleStatement(
                f"SELECT * FROM {keyspace.name}.{one} WHERE {column} = %s", fetch_size=20
            ),
            [lead + id],
        )

    ours = stack.enter_context(CassandraCheckpointer(keyspace.credential))
    yield rival("CassandraCheckpointer", ours, cql("owner", "t"), "nappai_rows", "nappai_threads")
    peer, tables = peer_maker(keyspace, stack)(), ("checkpoints", "checkpoint_writes")
    yield rival("langgraph-checkpoint-cassandra", peer, cql("thread_id"), *tables)

    server = stack.enter_context(PostgresSaver.from_conn_string(stack.enter_context(postgres())))
    server.setup()

    def postgres_rows(one: str, id: str) -> Any:
        found = server.conn.execute(f"SELECT * FROM {one} WHERE thread_id = %s", [id], binary=True)
        return (row.values() for row in found)

    yield rival("langgraph-checkpoint-postgres", server, postgres_rows, *tables, "checkpoint_blobs")

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    file = stack.enter_context(SqliteSaver.from_conn_string(f"{folder}/checkpoints.db"))
    file.conn.execute("PRAGMA synchronous = OFF")

    def sqlite_rows(one: str, id: str) -> Any:
        return file.conn.execute(f"SELECT * FROM {one} WHERE thread_id = ?", [id])

    yield rival("langgraph-checkpoint-sqlite", file, sqlite_rows, "checkpoints", "writes")


def sizes_of(rival: Rival) -> dict[int, float]:
    saver, sizes = rival.make(), {}

    def weigh(turn: int) -> None:
        if turn in WEIGHED_AT:
            sizes[turn] = rival.weigh(saver, "weighed")

    SupportChat(saver, TURNS, rival.channel).run("weighed", weigh)
    return sizes


def measure(title: str, rivals: list[Rival]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Print a table; return each rival's time for each turn, and its bytes after some."""
    sizes = {rival.name: sizes_of(rival) for rival in rivals}  # which also warms each up
    runs: dict[str, list[list[float]]] = {rival.name: [] for rival in rivals}
    for round, rival in itertools.product(range(ROUNDS), rivals):
        runs[rival.name].append(SupportChat(rival.make(), TURNS, rival.channel).run(f"r{round}"))
    times = {
        name: list(map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()
    }
    figures = {
        name: [*(sum(each[:turns]) for turns in (5, 50, TURNS)), sizes[name][TURNS]]
        for name, each in times.items()
    }
    shows, ours = (duration, duration, duration, megabytes), figures[rivals[0].name]
    table(
        title,
        ["Saver", "5 turns", "50 turns", f"{TURNS} turns", f"Stored after {TURNS}"],
        (
            [name, *(f"{s(x)} ({x / o:.3g})" for s, x, o in zip(shows, row, ours, strict=True))]
            for name, row in figures.items()
        ),
    )
    return times, sizes


def main(keyspace: Keyspace, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        groups = {"In RAM": [*in_ram()], "In a database": [*in_databases(keyspace, stack)]}
        results = {title: measure(f"All peers: {title}", one) for title, one in groups.items()}
    draw(folder, results)
