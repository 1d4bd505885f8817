"""Many conversations at once, and runs that are cancelled while they write."""

import asyncio
import contextlib
import gc
import logging
import random

import pytest
from langchain_core.messages import HumanMessage
from langgraph.types import Command

from tests.support.graphs import echo_graph, texts, thread


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    noise = [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    assert [record.getMessage() for record in noise] == []


async def test_200_conversations_at_once(make_saver, memory):
    saver = make_saver(history=memory)
    graph = echo_graph(saver)

    async def converse(name):
        for text in (f"I am {name}", "ask"):
            await graph.ainvoke({"messages": [HumanMessage(text)]}, thread(name))

    async def approve(waiting):
        async with saver.alock(waiting.thread_id) as now:
            assert now == waiting
            await graph.ainvoke(Command(resume={now.interrupts[0].id: "yes"}), now.config)

    await asyncio.gather(*map(converse, range(200)))
    await asyncio.gather(*map(approve, await saver.alist_threads(status="interrupted")))
    for name in range(200):
        state = await graph.aget_state(thread(name))
        expected = [f"I am {name}", f"re: I am {name}", "ask", "re: yes"]
        assert texts(state.values["messages"]) == expected
        assert texts(await memory(name).aget_messages()) == expected


@pytest.mark.parametrize("durability", ["sync", "async"])
async def test_a_cancelled_run_leaves_whole_checkpoints(make_saver, memory, durability):
    saver, rng, cancelled = make_saver(history=memory), random.Random(0), 0
    graph = echo_graph(saver)
    await graph.ainvoke({"messages": [HumanMessage("first")]}, thread())
    sent = [f"{turn}:" + "x" * (300_000 if turn % 10 == 0 else 500) for turn in range(40)]
    for text in sent:
        given = {"messages": [HumanMessage(text)]}
        run = asyncio.create_task(graph.ainvoke(given, thread(), durability=durability))
        await asyncio.sleep(rng.uniform(0, 0.01))
        # Again and again, or the engine would finish the write as it cleans up.
        while run.cancel():  # noqa: ASYNC110
            await asyncio.sleep(0)
        with contextlib.suppress(asyncio.CancelledError):
            await run
        cancelled += run.cancelled()
    assert cancelled
    await asyncio.sleep(0.2)
    last = await graph.ainvoke({"messages": [HumanMessage("last")]}, thread())
    whole = {f"{lead}{text}" for text in ("first", *sent, "last") for lead in ("", "re: ")}
    listed = [found.checkpoint["channel_values"] async for found in saver.alist(thread())]
    held = [texts(values.get("messages", [])) for values in reversed(listed)]
    assert held[:3] == [[], ["first"], ["first", "re: first"]]
    assert held[-1] == texts(last["messages"])
    for messages in held[3:]:
        assert messages[:2] == ["first", "re: first"]
        assert set(messages) <= whole
    await saver.aflush()
    state = texts(last["messages"])
    assert state[-2:] == ["last", "re: last"]
    assert len(state) == len(set(state))
    assert [text for text in texts(await memory("t").aget_messages()) if text in state] == state
    gc.collect()  # asyncio reports a lost exception only when its future is freed
