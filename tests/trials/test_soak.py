"""100,000 short threads, during which nothing may grow."""

import asyncio
import gc
import sys

import psutil
import pytest
from langchain_core.messages import HumanMessage

from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import echo_graph, thread

pytestmark = [pytest.mark.trial, pytest.mark.timeout(3600)]

THREADS, SAMPLES, AT_ONCE = 100_000, 10, 20


def usage():
    gc.collect()
    process = psutil.Process()
    return {
        "MB": process.memory_info().rss // 10**6,
        "allocations": sys.getallocatedblocks(),
        "OS threads": process.num_threads(),
        "sockets": len(process.net_connections("all")),
    }


async def test_memory_threads_and_sockets_stay_flat(make_saver):
    bounds = {"max_threads": 1000} if make_saver is InMemoryCheckpointer else {}
    saver = make_saver(ttl=30, **bounds)
    graph, samples = echo_graph(saver), []

    async def converse(names):
        for name in names:
            text = "ask" if name % 500 == 0 else "hello"  # nobody answers, so only ttl frees it
            await graph.ainvoke({"messages": [HumanMessage(text)]}, thread(name))

    for start in range(0, THREADS, THREADS // SAMPLES):
        names = iter(range(start, start + THREADS // SAMPLES))
        await asyncio.gather(*(converse(names) for _ in range(AT_ONCE)))
        samples.append(usage())
        print(f"after {start + THREADS // SAMPLES:,} threads: {samples[-1]}")
    assert await saver.aget_thread(THREADS - 1)
    assert await saver.aget_thread(0) is None
    for what, early in samples[1].items():
        assert samples[-1][what] <= 1.05 * early, what
