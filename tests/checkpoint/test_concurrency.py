"""Many writers, readers, pruners and deleters on a few shared threads."""

import asyncio
import contextlib
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from langgraph_nappai import ThreadDeletedError
from tests.support.graphs import thread

NAMES = [f"shared-{n}" for n in range(8)]


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def assert_whole(found):
    values = found.checkpoint["channel_values"]
    assert values["items"] == [f"{n:0200}" for n in range(values["size"])]


def child_of(found, name):
    size = found.checkpoint["channel_values"]["size"] + 1 if found else 1
    versions = {"size": size, "items": size}
    checkpoint = empty_checkpoint() | {
        "channel_values": {"size": size, "items": [f"{n:0200}" for n in range(size)]},
        "channel_versions": versions,
    }
    return found.config if found else thread(name), checkpoint, {"step": size}, versions


async def worker(call, seed, rounds, done):
    rng = random.Random(seed)
    for _ in range(rounds):
        name = rng.choice(NAMES)
        [action] = rng.choices(["put", "list", "threads", "prune", "delete"], [24, 4, 1, 3, 1])
        if action == "put":
            found = await call("get_tuple", thread(name))
            if found:
                assert_whole(found)
            with contextlib.suppress(ThreadDeletedError):
                at = await call("put", *child_of(found, name))
                await call("put_writes", at, [("x", seed)], str(seed))
        elif action == "list":
            for found in await call("list", rng.choice([None, thread(name)]), limit=5):
                assert_whole(found)
        elif action == "threads":
            assert {found.thread_id for found in await call("list_threads")} <= set(NAMES)
        else:
            await (call("prune", [name]) if action == "prune" else call("delete_thread", name))
        done[action] += 1


async def test_16_os_threads_and_100_tasks(saver, request):
    rounds = 60 if "ram" in request.node.name else 12

    async def blocking(method, *args, **kwargs):
        result = getattr(saver, method)(*args, **kwargs)
        return list(result) if method == "list" else result

    async def awaiting(method, *args, **kwargs):
        await asyncio.sleep(0)
        result = getattr(saver, f"a{method}")(*args, **kwargs)
        return [found async for found in result] if method == "list" else await result

    done = Counter()
    with ThreadPoolExecutor(16) as pool:
        threads = [
            pool.submit(asyncio.run, worker(blocking, n, rounds * 4, done)) for n in range(16)
        ]
        tasks = [worker(awaiting, 100 + n, rounds, done) for n in range(100)]
        await asyncio.gather(*map(asyncio.wrap_future, threads), *tasks)
    assert len(done) == 5
    for found in saver.list(None):
        assert_whole(found)
