"""A call from a node, or from the loop that consumes the stream, never waits for that run.

Each checkpointer here has a short `busy_timeout`, so a call that waits raises.
"""

import asyncio
import contextlib
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.types import Command

from langgraph_nappai import InMemoryChatMemory, ThreadBusyError
from tests.runs.support import PATIENCE, YES, Caller, asks, in_a_row, message, says, start, turns
from tests.support.chat_worker import until
from tests.support.graphs import echo_graph, said, say, texts, thread


@pytest.fixture
def saver(make_saver):
    return make_saver(busy_timeout=1)


def calls_on(graph):
    return {
        "get_state": (graph, "get_state", thread()),
        "update_state": (graph, "update_state", thread(), {"note": "inside"}, "answer"),
        "invoke": (graph, "invoke", message("inner"), thread()),
        "prune": (graph.checkpointer, "prune", ["t"]),
    }


def is_kept_out(saver):
    return isinstance(start(take, saver).exception(PATIENCE), ThreadBusyError)


def take(saver):
    with saver.lock("t", timeout=0):
        pass


@pytest.mark.parametrize("call", ["get_state", "update_state", "invoke", "prune"])
def test_a_node_may_use_its_own_thread(saver, caller, call):
    owner, method, *arguments = calls_on(echo_graph(saver))[call]

    def node(state):
        getattr(owner, method)(*arguments)
        return {"note": is_kept_out(saver)}

    async def anode(state):
        await getattr(owner, f"a{method}")(*arguments)
        return {"note": is_kept_out(saver)}

    say(echo_graph(saver), "a")
    graph = in_a_row(use=anode if caller.is_async else node, answer=says("re: b")).compile(saver)
    state = caller.say(graph, "b")
    assert state["note"], "the inner call gave the thread up"
    assert texts(state["messages"]) == said(graph) == turns("a", "b")
    take(saver)


def test_a_node_may_take_its_own_threads_lock(saver, is_async):
    def node(state):
        with saver.lock("t", timeout=1):
            pass
        return {"note": is_kept_out(saver)}

    # Under `ainvoke` this node runs on another OS thread than its run.
    assert Caller(is_async).say(in_a_row(node=node).compile(saver), "a")["note"]
    take(saver)


def consume(caller, graph, text, react):
    """Streams a run, and in the loop makes the call that `react` gives for a chunk, if any."""
    arguments, options = (message(text), thread()), {"durability": caller.durability}

    async def aconsume():
        async for chunk in graph.astream(*arguments, **options):
            if call := await asyncio.to_thread(react, chunk):
                await getattr(call[0], f"a{call[1]}")(*call[2:])

    if caller.is_async:
        return asyncio.run(aconsume())
    for chunk in graph.stream(*arguments, **options):
        if call := react(chunk):
            getattr(call[0], call[1])(*call[2:])


@pytest.mark.parametrize("on_a_pool", [False, True])
def test_a_turn_that_is_begun_beside_a_stream_is_not_lost(make_saver, durability, on_a_pool):
    memory = InMemoryChatMemory()
    saver = make_saver(history=memory)
    graph = in_a_row(first=says("1"), second=says("2"), third=says("3")).compile(saver)
    stream = graph.stream(message("a"), thread(), durability=durability)
    with ThreadPoolExecutor(1) as pool:

        def call(*work):
            return pool.submit(*work).result() if on_a_pool else work[0](*work[1:])

        call(next, stream)
        returned = texts(call(say, echo_graph(saver), "b")["messages"])
        assert texts(memory("t").page()) == returned
        with pytest.raises(ThreadBusyError, match="another run has gone on"):
            call(list, stream)
    assert said(graph) == returned
    assert saver.get_thread("t").status == "finished"


@pytest.mark.parametrize("call", ["get_state", "update_state", "prune"])
def test_the_consumer_of_a_stream_may_use_its_thread(saver, caller, call):
    def react(chunk):
        kept_out.append(is_kept_out(saver))
        return "first" in chunk and calls_on(echo_graph(saver))[call]

    graph, kept_out = in_a_row(first=lambda state: None, answer=says("re: b")).compile(saver), []
    say(echo_graph(saver), "a")
    consume(caller, graph, "b", react)
    assert kept_out[0]  # the last chunk comes only once the run has ended
    assert said(graph) == turns("a", "b")
    take(saver)


@pytest.mark.parametrize("durability", ["sync", "async"])  # "exit" has stored no question by then
def test_the_consumer_of_a_stream_may_answer_its_question(saver, caller):
    def react(chunk):
        if "__interrupt__" in chunk:
            until(lambda: graph.get_state(thread()).interrupts, PATIENCE)
            return graph, "invoke", YES, thread()

    graph = echo_graph(saver)
    consume(caller, graph, "ask", react)
    assert said(graph) == ["ask", "re: yes"]
    assert saver.get_thread("t").status == "finished"
    take(saver)


def test_being_inside_one_run_gives_no_right_to_another_thread(make_saver, is_async, gate):
    saver = make_saver(busy_timeout=0)

    def intrude(state):
        with pytest.raises(ThreadBusyError):
            echo_graph(saver).update_state(thread(), {"note": "intruder"}, "answer")
        return {"note": "refused"}

    with gate.holding(say, echo_graph(saver, during=gate), "a", durability="sync") as run:
        state = Caller(is_async).say(in_a_row(intrude=intrude).compile(saver), "b", thread("u"))
    assert state["note"] == "refused"
    assert "note" not in run.result()


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("method", ["astream", "astream_events"])
def test_the_state_can_be_edited_right_after_a_break_from_an_async_stream(
    saver, durability, method, locked
):
    graph = in_a_row(first=says("1"), ask=asks("sure?")).compile(saver)

    async def edit():
        async for chunk in getattr(graph, method)(message("a"), thread(), durability=durability):
            if "__interrupt__" in str(chunk):
                break
        async with saver.alock("t", timeout=1) if locked else contextlib.nullcontext():
            await graph.aupdate_state(thread(), {"note": "edited"}, "first")

    asyncio.run(edit())
    assert graph.get_state(thread()).values["note"] == "edited"
    assert said(graph) == ["a", "1"]
    assert saver.get_thread("t").status == "paused"


def test_an_answer_right_after_a_break_from_an_async_stream_is_for_its_question(saver, durability):
    graph = in_a_row(first=asks("one?"), second=asks("two?")).compile(saver)

    async def answer_both():
        for given in (message("a"), Command(resume="1")):
            async for chunk in graph.astream(given, thread(), durability=durability):
                if "__interrupt__" in chunk:
                    break
        await graph.ainvoke(Command(resume="2"), thread(), durability=durability)

    asyncio.run(answer_both())
    assert said(graph) == ["a", "1", "2"]


def test_a_stream_that_has_stored_nothing_cannot_be_answered_from_its_loop(saver):
    graph = in_a_row(first=says("1"), ask=asks("sure?")).compile(saver)
    stream = graph.stream(message("a"), thread(), durability="exit")
    assert "first" in next(stream)
    with pytest.raises(ThreadBusyError, match="until its stream is closed"):
        graph.invoke(YES, thread())
    list(stream)
    assert texts(graph.invoke(YES, thread())["messages"]) == ["a", "1", "yes"]


@pytest.mark.parametrize("own_context", [False, True])
def test_a_run_that_a_node_leaves_running_does_not_undo_the_nodes_turn(saver, own_context):
    tasks = []

    async def slowly(state):
        await asyncio.sleep(0.2)
        return says("re: later")(state)

    async def spawn(state):
        later = in_a_row(slowly=slowly).compile(saver).ainvoke(message("later"), thread())
        context = contextvars.Context() if own_context else None
        tasks.append(asyncio.create_task(later, context=context))
        await asyncio.sleep(0.05)

    async def both():
        await graph.ainvoke(message("a"), thread())
        return await asyncio.gather(*tasks, return_exceptions=True)

    graph = in_a_row(spawn=spawn, answer=says("re: a")).compile(saver)
    [outcome] = asyncio.run(both())
    assert isinstance(outcome, dict if own_context else ThreadBusyError)
    assert said(graph) == (turns("a", "later") if own_context else turns("a"))
    assert saver.get_thread("t").status == "finished"
