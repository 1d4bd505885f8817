"""Many async conversations in one process, beside `AsyncPostgresSaver` with a pool."""

import asyncio
import contextlib
import functools

from benchmarks.report import beside, duration, medians, table, timed
from benchmarks.workload import Saver, SupportChat, new_id
from langgraph_nappai import CassandraCheckpointer, PostgresCheckpointer
from tests.support.tables import Keyspace

CONVERSATIONS, TURNS, POOL_SIZE = 200, 5, 20


async def open_savers(
    stack: contextlib.AsyncExitStack, keyspace: Keyspace, postgres: str
) -> list[Saver]:
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    pool = AsyncConnectionPool(postgres, min_size=POOL_SIZE, kwargs=options, open=False)
    peer = AsyncPostgresSaver(await stack.enter_async_context(pool))
    await peer.setup()
    ours = (PostgresCheckpointer(postgres, "ours"), CassandraCheckpointer(keyspace.credential))
    return [peer, *[await stack.enter_async_context(one) for one in ours]]


async def converse(saver: Saver, turns: int) -> None:
    chat = SupportChat(saver, turns)
    await asyncio.gather(*(chat.arun(new_id()) for _ in range(CONVERSATIONS)))


def main(keyspace: Keyspace, postgres: str) -> None:
    def run(saver: Saver, turns: int) -> float:
        return timed(lambda: loop.run(converse(saver, turns)))

    with asyncio.Runner() as loop:
        stack = contextlib.AsyncExitStack()
        try:
            savers = loop.run(open_savers(stack, keyspace, postgres))
            for saver in savers:
                run(saver, 1)  # to warm up
            seconds = medians(3, *(functools.partial(run, saver, TURNS) for saver in savers))
        finally:
            loop.run(stack.aclose())
    peer, *ours = seconds
    table(
        f"{CONVERSATIONS} conversations of {TURNS} turns at once",
        ["On", "Ours", "AsyncPostgresSaver", "Our turns a second"],
        [
            [name, *beside(duration, own, peer), f"{CONVERSATIONS * TURNS / own:.0f}"]
            for name, own in zip(("PostgreSQL", "Cassandra"), ours, strict=True)
        ],
    )
