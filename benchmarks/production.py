"""A turn with the settings of docs/production.md, beside a turn with the defaults."""

import functools
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from benchmarks.report import (
    beside,
    duration,
    kilobytes,
    median_of_each,
    samples,
    scaled,
    table,
    timed,
)
from benchmarks.workload import Saver, SupportChat, new_id
from langgraph_nappai import CassandraChatMemory, CassandraCheckpointer
from tests.support.tables import Keyspace, watching

Turn = Callable[[SupportChat, int, str], None]
WARM_UP_CHATS = 80


def production_turn(chat: SupportChat, number: int, thread_id: str) -> None:
    chat.turn(number, thread_id, durability="sync")


def run(saver: Saver, turn: Turn, turns: int) -> list[float]:
    """A turn's seconds, CPU seconds and requests, as the mean over one chat."""
    chat, thread_id = SupportChat(saver, turns), new_id()
    with watching() as requests:
        start = time.process_time()
        seconds = timed(lambda: [turn(chat, number, thread_id) for number in range(turns)])
        cpu = time.process_time() - start
    return [total / turns for total in (seconds, cpu, len(requests))]


def stored(keyspace: Keyspace, prefix: str) -> int:
    """The bytes of all cells in the tables whose names begin with `prefix`."""
    cells = (cell for one in keyspace.tables(prefix) for row in keyspace.rows(one) for cell in row)
    return sum(len(c) if isinstance(c, str | bytes) else 8 for c in cells if c is not None)


def compare(keyspace: Keyspace, plain: Saver, production: Saver) -> Iterator[list[str]]:
    rivals = [
        functools.partial(run, plain, SupportChat.turn),
        functools.partial(run, production, production_turn),
    ]
    for _ in range(scaled(WARM_UP_CHATS)):
        for rival in rivals:
            rival(5)
    one, other, transcripts = (
        stored(keyspace, prefix) / (5 * scaled(WARM_UP_CHATS))
        for prefix in ("plain", "production", "transcripts")
    )
    yield ["Checkpoints stored, chat of 5 turns", *beside(kilobytes, one, other)]
    yield ["Transcript stored, chat of 5 turns", "", kilobytes(transcripts)]
    for turns, rounds in ((5, 31), (50, 7)):
        runs = samples(rounds, *(functools.partial(rival, turns) for rival in rivals))
        seconds, cpu, requests = zip(*map(median_of_each, runs), strict=True)
        yield [f"Time, chat of {turns} turns", *beside(duration, *seconds)]
        yield [f"The worker's CPU, chat of {turns} turns", *beside(duration, *cpu)]
        yield [f"Requests, chat of {turns} turns", *beside("{:.1f}".format, *requests)]


def main(keyspace: Keyspace) -> None:
    credential, day = keyspace.credential, timedelta(days=1)
    with (
        CassandraCheckpointer(credential, table_prefix="plain") as plain,
        CassandraChatMemory(credential, table_name="transcripts", ttl=90 * day) as memory,
        CassandraCheckpointer(
            credential, table_prefix="production", history=memory, ttl=7 * day
        ) as production,
    ):
        header = ["For one turn", "Plain", "Production"]
        table("The production turn", header, compare(keyspace, plain, production))
