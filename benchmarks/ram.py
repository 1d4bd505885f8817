"""`InMemoryCheckpointer` beside `InMemorySaver`, and beside a saver that stores nothing."""

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph, add_messages

from benchmarks.plots import time_per_turn
from benchmarks.report import (
    beside,
    duration,
    median_of_each,
    medians,
    megabytes,
    samples,
    table,
    timed,
)
from benchmarks.workload import Saver, SupportChat
from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import thread
from tests.support.memory import held_by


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


RIVALS = (InMemoryCheckpointer, InMemorySaver, NoStorage)


class Run(NamedTuple):
    turns: list[float]  # seconds
    cpu: float  # seconds inside the saver
    held: int  # bytes


def run(make: Callable[[], Saver], turns: int, channel: Any = add_messages) -> Run:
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
    return Run(SupportChat(saver, turns, channel).run("t"), sum(spent), held_by(saver))


def summary(runs: list[Run]) -> list[float]:
    return median_of_each((sum(one.turns), one.cpu, one.held) for one in runs)


def tiny_run(make: Callable[[], Saver]) -> float:
    class Counter(TypedDict):
        count: int

    builder = StateGraph(Counter).add_node("add", lambda state: {"count": state["count"] + 1})
    graph = builder.add_edge(START, "add").compile(checkpointer=make())
    return timed(lambda: graph.invoke({"count": 0}, thread()), 50)


def other_channels() -> dict[str, Any]:
    """LangGraph's own ways to keep a chat's storage linear."""
    from langgraph.channels.delta import DeltaChannel
    from langgraph.channels.transcript import TranscriptChannel

    def fold(state: list[Any], batches: Any) -> Any:
        return add_messages(state, [message for batch in batches for message in batch])

    return {"DeltaChannel": DeltaChannel(fold), "TranscriptChannel": TranscriptChannel}


def rows(turns: int, runs: list[list[Run]]) -> Iterator[list[str]]:
    whole, cpu, held = zip(*map(summary, runs), strict=True)
    yield [f"Whole run, {turns} turns", *beside(duration, *whole)]
    yield [f"CPU inside the saver, {turns} turns", *beside(duration, *cpu[:2]), ""]
    yield [f"Memory after {turns} turns", *beside(megabytes, *held[:2]), ""]


def main(plots: Path) -> None:
    counter = medians(41, *(functools.partial(tiny_run, make) for make in RIVALS))
    shortest = samples(61, *(functools.partial(run, make, 5) for make in RIVALS))
    short = samples(9, *(functools.partial(run, make, 50) for make in RIVALS))
    rivals = {make.__name__: functools.partial(run, make, 200) for make in RIVALS} | {
        f"InMemorySaver + {name}": functools.partial(run, InMemorySaver, 200, channel)
        for name, channel in other_channels().items()
    }
    long = samples(3, *rivals.values())
    table(
        "In RAM",
        ["Figure", "Ours", "InMemorySaver", "Storing nothing"],
        [
            ["One turn on one counter", *beside(duration, *counter)],
            *rows(5, shortest),
            *rows(50, short),
            *rows(200, long[: len(RIVALS)]),
        ],
    )
    whole, _, held = zip(*map(summary, [long[0], *long[len(RIVALS) :]]), strict=True)
    table(
        "Other channels",
        ["Figure", "Ours", *list(rivals)[len(RIVALS) :]],
        [
            ["Whole run, 200 turns", *beside(duration, *whole)],
            ["Memory after 200 turns", *beside(megabytes, *held)],
        ],
    )
    times = (median_of_each(one.turns for one in runs) for runs in long)
    time_per_turn(plots / "time-in-ram.png", dict(zip(rivals, times, strict=True)))
