"""`InMemoryCheckpointer` beside `InMemorySaver`, and beside a saver that stores nothing."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from benchmarks.report import duration, medians, megabytes, table, timed
from benchmarks.workload import Saver, SupportChat
from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import put, thread
from tests.support.memory import held_by

RIVALS = (InMemoryCheckpointer, InMemorySaver)


class NoStorage(BaseCheckpointSaver[int]):
    """The limit: it hands back the last checkpoint's own objects, and copies nothing."""

    latest: CheckpointTuple | None = None

    def get_tuple(self, config: Any) -> CheckpointTuple | None:
        return self.latest and self.latest._replace(checkpoint=copy_checkpoint(self.latest[1]))

    def put(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        at = thread(config["configurable"]["thread_id"], checkpoint_id=checkpoint["id"])
        self.latest = CheckpointTuple(at, checkpoint, metadata, None, [])
        return at

    def put_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        pass


def memory_after(make: Callable[[], Saver], turns: int) -> int:
    saver = make()
    SupportChat(saver, turns).run("t")
    return held_by(saver)


def cpu_inside(make: Callable[[], Saver], turns: int) -> float:
    saver, spent = make(), []

    def clocked(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any) -> Any:
            start = time.thread_time()
            result = method(*args)
            spent.append(time.thread_time() - start)
            return result

        return call

    for name in ("get_tuple", "put", "put_writes"):
        setattr(saver, name, clocked(getattr(saver, name)))
    SupportChat(saver, turns).run("t")
    return sum(spent)


def whole_run(make: Callable[[], Saver], turns: int) -> float:
    return sum(SupportChat(make(), turns).run("t"))


def tiny_run(make: Callable[[], Saver]) -> float:
    class Counter(TypedDict):
        count: int

    builder = StateGraph(Counter).add_node("add", lambda state: {"count": state["count"] + 1})
    graph = builder.add_edge(START, "add").compile(checkpointer=make())
    return timed(lambda: graph.invoke({"count": 0}, thread()), 50)


def support_chat() -> Iterator[list[str]]:
    def row(name: str, show: Callable[[float], str], ours: float, stock: float) -> list[str]:
        return [name, show(ours), show(stock), f"{stock / ours:.2f}"]

    def compare(rounds: int, measure: Callable[..., float], *args: int, limit: bool = False) -> Any:
        makers = (*RIVALS, NoStorage) if limit else RIVALS
        return medians(rounds, *(functools.partial(measure, make, *args) for make in makers))

    for turns in (20, 200):
        yield [*row(f"Memory after {turns} turns", megabytes, *compare(1, memory_after, turns)), ""]
    for turns, rounds in ((50, 15), (200, 5)):
        cpu = compare(rounds, cpu_inside, turns)
        yield [*row(f"CPU inside the saver, {turns} turns", duration, *cpu), ""]
        *both, limit = compare(rounds, whole_run, turns, limit=True)
        yield [*row(f"Whole run, {turns} turns", duration, *both), duration(limit)]
    *both, limit = compare(61, tiny_run, limit=True)
    yield [*row("Whole run on one counter", duration, *both), duration(limit)]


def at_scale(make: Callable[[], Saver], size: int) -> list[float]:
    deep, wide, at = make(), make(), thread()
    for number in range(size):
        at = put(deep, at, {"count": number})
        put(wide, thread(str(number)), {"count": number})
    names = map(str, range(size))
    # The stock saver cannot list threads; its nearest call stands in.
    listing = getattr(wide, "list_threads", lambda limit: list(wide.list(None, limit=limit)))
    calls = [
        lambda: deep.get_tuple(thread()),
        lambda: wide.delete_thread(next(names)),
        lambda: listing(limit=20),
    ]
    return medians(5, *(functools.partial(timed, call, 20) for call in calls))


def main() -> None:
    header = ["Figure", "Ours", "InMemorySaver", "Ratio", "Storing nothing"]
    table("In RAM", header, support_chat())
    columns = [at_scale(make, size) for make in RIVALS for size in (1000, 100_000)]
    names = ["Latest of N checkpoints", "Delete one of N threads", "List 20 of N threads"]
    table(
        "In RAM, at scale",
        ["Call", "Ours, 1,000", "Ours, 100,000", "InMemorySaver, 1,000", "InMemorySaver, 100,000"],
        ([name, *map(duration, row)] for name, *row in zip(names, *columns, strict=True)),
    )
