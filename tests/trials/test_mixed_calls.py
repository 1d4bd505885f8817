"""Seeded callers make all kinds of call at once, blocking and async, on a few threads."""

import asyncio
import contextlib
import itertools
import os
import random
import time
from collections import Counter
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.types import Command, interrupt

from langgraph_nappai import InMemoryChatMemory, ResumeError, ThreadBusyError, ThreadDeletedError
from tests.runs.support import DURABILITIES, in_a_row, message, start
from tests.support.graphs import message_channel, said, texts, thread

pytestmark = pytest.mark.trial

NAMES = ("a", "b", "c")
SHAPES = ("flat", "nested", "delta")
CALLS = 60
SEEDS = range(*map(int, os.environ.get("NAPPAI_SEEDS", "0:3").split(":")))


class World:
    """What the callers share, and what they were told."""

    def __init__(self, peers, deletes, shape):
        self.peers, self.deletes, self.shape = peers, deletes, shape
        self.numbers = itertools.count()
        self.acknowledged = []  # the thread, the text, and when the turn began
        self.deleted_at = dict.fromkeys(NAMES, 0.0)  # when its last delete ended
        self.paid = Counter()
        self.graphs = [self._graph(peer) for peer in peers]

    def _graph(self, saver):
        def think(state, config):
            text = state["messages"][-1].content
            time.sleep(0.03 if text.startswith("slow") else 0)
            if text.startswith("fail"):
                raise ZeroDivisionError
            if text.startswith("peek"):
                saver.list_threads()
                saver.prune([config["configurable"]["thread_id"]])
            if text.startswith("ask"):
                self.paid[interrupt(text)] += 1
            return {"note": text}

        def reply(state):
            return {"messages": [AIMessage(f"re: {state.get('note')}")]}

        channel = message_channel("delta" if self.shape == "delta" else "add_messages")

        class State(TypedDict):
            messages: Annotated[list, channel]
            note: str

        first = in_a_row(State, think=think).compile() if self.shape == "nested" else think
        return in_a_row(State, first=first, reply=reply).compile(checkpointer=saver)


class Caller:
    """Each call is written once. A blocking caller never suspends, so it needs no event loop."""

    def __init__(self, world, seed, is_async):
        self.world, self.random, self.is_async = world, random.Random(seed), is_async
        worker = self.random.randrange(len(world.peers))
        self.saver, self.graph = world.peers[worker], world.graphs[worker]

    async def call(self, owner, method, *arguments, **options):
        if self.is_async:
            return await getattr(owner, f"a{method}")(*arguments, **options)
        return getattr(owner, method)(*arguments, **options)

    async def work(self):
        kinds = [self.say] * 5 + [self.answer] * 2 + [self.stream, self.update, self.read]
        kinds += [self.prune, self.lock, self.tend, self.search, self.operate, self.label]
        kinds += [self.cancel] * 2 * self.is_async + [self.delete] * self.world.deletes
        for _ in range(CALLS):
            with contextlib.suppress(*[ThreadDeletedError] * self.world.deletes):
                await self.random.choice(kinds)(self.random.choice(NAMES))

    def text(self):
        kind = self.random.choice(["hi", "hi", "slow", "ask", "ask", "fail", "peek"])
        return f"{kind} {next(self.world.numbers)}"

    def invoke(self, name, given):
        durability = self.random.choice(DURABILITIES)
        return self.call(self.graph, "invoke", given, thread(name), durability=durability)

    async def say(self, name):
        text, began = self.text(), time.monotonic()
        with contextlib.suppress(ZeroDivisionError):
            await self.invoke(name, message(text))
            self.world.acknowledged.append((name, text, began))

    async def answer(self, name):
        info = await self.call(self.saver, "get_thread", name)
        for question in info.interrupts if info else ():
            with contextlib.suppress(ResumeError, ZeroDivisionError):
                await self.invoke(name, Command(resume={question.id: question.id}))

    async def operate(self, name):
        info = await self.call(self.saver, "get_thread", name)
        with contextlib.suppress(ResumeError, ZeroDivisionError):
            if info and info.interrupts:
                answers = {one.id: one.id for one in info.interrupts}
                await self.call(self.saver, "answer", self.graph, name, answers, by="ana")
            elif info and info.status == "error":
                await self.call(self.saver, "abandon", self.graph, name)
            else:
                await self.call(self.saver, "take_over", self.graph)

    async def label(self, name):
        key = f"key {id(self)}"
        number = next(self.world.numbers)
        await self.call(self.saver, "save", number, key, thread_id=name)
        found = await self.call(self.saver, "load", key, thread_id=name)
        assert self.world.deletes or found.state == number
        with contextlib.suppress(ValueError):  # it does not exist
            await self.call(self.saver, "update_thread", name, {"user_id": f"user {number % 2}"})

    async def stream(self, name):
        given = message(f"hi {next(self.world.numbers)}")
        if self.is_async:
            async with contextlib.aclosing(self.graph.astream(given, thread(name))) as steps:
                await anext(steps)
        else:
            with contextlib.closing(self.graph.stream(given, thread(name))) as steps:
                next(steps)

    async def cancel(self, name):
        kind = self.random.choice([self.say, self.say, self.lock, self.prune, self.search])
        task = asyncio.create_task(kind(name))
        await asyncio.sleep(self.random.uniform(0, 0.05))
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    async def update(self, name):
        text, began = f"by hand {next(self.world.numbers)}", time.monotonic()
        with contextlib.suppress(ThreadBusyError):
            await self.call(self.graph, "update_state", thread(name), message(text), "reply")
            self.world.acknowledged.append((name, text, began))

    async def read(self, name):
        before = self.world.acknowledged.copy()
        state = await self.call(self.graph, "get_state", thread(name))
        if not self.world.deletes:
            wanted = {text for one, text, _ in before if one == name}
            assert wanted <= set(texts(state.values.get("messages", [])))

    async def search(self, name):
        await self.call(self.saver, "list_threads", status=self.random.choice([None, "pending"]))
        await self.call(self.saver, "list_steps", name)

    async def prune(self, name):
        await self.call(self.saver, "prune", self.random.sample(NAMES, self.random.randint(1, 3)))

    async def lock(self, name):
        kinds = [self.say, self.answer, self.update, self.read, self.stream]
        kinds += [self.delete] * self.world.deletes
        async with contextlib.AsyncExitStack() as stack:
            if self.is_async:
                await stack.enter_async_context(self.saver.alock(name))
            else:
                stack.enter_context(self.saver.lock(name))
            for kind in self.random.sample(kinds, 2):
                await kind(name)

    async def tend(self, name):
        await self.call(self.saver, self.random.choice(["reindex", "flush"]))
        copy = f"copy {next(self.world.numbers)}"
        await self.call(self.saver, "copy_thread", name, copy)
        await self.call(self.saver, "delete_thread", copy)

    async def delete(self, name):
        await self.call(self.saver, "delete_thread", name)
        self.world.deleted_at[name] = time.monotonic()


def run_blocking(caller):
    with contextlib.suppress(StopIteration):
        caller.work().send(None)


async def run_async(callers):
    await asyncio.gather(*(caller.work() for caller in callers))
    await asyncio.sleep(0.5)  # for the runs that were cancelled


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("deletes", [False, True], ids=["kept", "deleted"])
@pytest.mark.parametrize("has_history", [False, True], ids=["plain", "history"])
def test_no_call_hangs_and_no_turn_is_lost(make_saver, make_peers, has_history, deletes, seed):
    storage = getattr(make_saver, "__self__", None)
    memory = (storage.memory if storage else InMemoryChatMemory)() if has_history else None
    peers = make_peers(history=memory, keep_last=3 if seed % 2 else None)
    world = World(peers, deletes, SHAPES[seed % len(SHAPES)])
    callers = [Caller(world, f"{seed} {number}", number >= 3) for number in range(6)]
    running = [start(run_blocking, caller) for caller in callers[:3]]
    running.append(start(asyncio.run, run_async(callers[3:])))
    for one in running:
        one.result(120)

    assert max(world.paid.values(), default=1) == 1
    saver, graph = world.peers[0], world.graphs[0]
    for peer in world.peers:
        peer.flush()
    for name in NAMES:
        with saver.lock(name, timeout=5) as info:
            spoken = said(graph, thread(name))
        asked = [text for text in spoken if not text.startswith("re:")]
        assert len(asked) == len(set(asked))
        since = world.deleted_at[name]
        assert {t for n, t, at in world.acknowledged if n == name and at > since} <= set(spoken)
        if info:
            assert name in [one.thread_id for one in saver.list_threads(status=info.status)]
            found = saver.list_threads(filter=info.metadata)
            assert name in [one.thread_id for one in found]
        if memory and info and info.status == "finished":
            assert texts(memory(name).messages) == spoken
