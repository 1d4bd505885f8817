"""Work that could grow faster than it needs to, each at two sizes that are ten times apart."""

import asyncio
import contextlib
import functools
import io
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.report import duration, medians, table, timed
from benchmarks.workload import Saver, new_id, words
from langgraph_nappai import (
    CassandraCheckpointer,
    InMemoryCheckpointer,
    SqliteChatMemory,
    SqliteCheckpointer,
)
from langgraph_nappai.cli import main as nappai
from tests.support.graphs import thread
from tests.support.tables import Keyspace

rng = random.Random(0)


def chat(saver: Saver, window: int | None = 10) -> Callable[[], Any]:
    def reply(state: Any) -> Any:
        old = state["messages"][:-window] if window else []
        return {"messages": [*(RemoveMessage(one.id) for one in old), AIMessage(words(rng, 300))]}

    graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile(saver)
    return lambda: graph.invoke({"messages": [HumanMessage("hi")]}, thread())


def scattered_edits(size: int) -> float:
    rows = [{"id": n, "status": "open", "note": "-" * 100} for n in range(size)]
    builder = StateGraph(TypedDict("State", {"rows": list})).add_node(
        "load", lambda _: {"rows": rows}
    )
    graph = builder.add_edge(START, "load").compile(InMemoryCheckpointer())
    graph.invoke({}, thread())
    for row in rng.sample(rows, size // 75):
        row["status"] = "closed"
    return timed(lambda: graph.invoke({}, thread()))


def at_keep_last(size: int) -> float:
    turn = chat(InMemoryCheckpointer(keep_last=size))
    timed(turn, size // 3 + 10)
    return timed(turn, 100)


def after_removed_keys(make: Callable[[], Any], size: int) -> float:
    with make() as saver:
        (turn := chat(saver))()
        for value in (1, None):
            saver.update_thread("t", {f"key {n}": value for n in range(size)})
        turn()
        return timed(turn, 30)


def config_before(size: int) -> float:
    timed(chat(saver := InMemoryCheckpointer(), window=None), size)
    return timed(lambda: saver.config_before("t", "no such message"))


def piped_transcript(folder: Path, size: int) -> float:
    with SqliteChatMemory(path := folder / new_id()) as memory:
        memory("t").add_messages([("ai", "x" * 9000), *[("user", "hi")] * size])
    with contextlib.redirect_stdout(io.StringIO()):
        return medians(
            3, lambda: timed(lambda: nappai(["--sqlite", str(path), "transcript", "t"]))
        )[0]


def listing_pending(make: Callable[[], Any], size: int) -> float:
    async def fill(first: int) -> None:
        for name in range(first, size, 20):
            await saver.aput(thread(name, checkpoint_ns=""), empty_checkpoint(), {}, {})

    async def fill_all() -> None:
        await asyncio.gather(*map(fill, range(20)))

    with make() as saver:
        asyncio.run(fill_all())
        return timed(lambda: saver.list_threads(status="pending"), 20)


def main(keyspace: Keyspace) -> None:
    def on_cassandra() -> Any:
        return CassandraCheckpointer(keyspace.credential, table_prefix=f"c{new_id()[:8]}")

    with tempfile.TemporaryDirectory() as name:
        folder, partial = Path(name), functools.partial
        in_sqlite = partial(after_removed_keys, lambda: SqliteCheckpointer(folder / new_id()))
        cases = [
            ("A step that edits 1 row in 75 of a table", "rows", 3000, scattered_edits),
            ("A turn in RAM, once `keep_last` is reached", "checkpoints", 100, at_keep_last),
            ("A turn in SQLite after metadata was removed", "keys", 100, in_sqlite),
            ("The same on Cassandra", "keys", 100, partial(after_removed_keys, on_cassandra)),
            ("`config_before` for a message that is not there", "turns", 60, config_before),
            ("`nappai transcript` into a pipe", "messages", 500, partial(piped_transcript, folder)),
            (
                "Listing `pending` on Cassandra",
                "threads",
                300,
                partial(listing_pending, on_cassandra),
            ),
        ]
        rows = (
            [label, f"{size:,} {unit}", duration(small), duration(large), f"{large / small:.1f}"]
            for label, unit, size, work in cases
            for small, large in [(work(size), work(10 * size))]
        )
        table("At ten times the size", ["Work", "Size", "Time", "At ten times", "Ratio"], rows)
