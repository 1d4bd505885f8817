"""Every way out of a run frees the thread, and leaves the status that says what happened."""

import asyncio
import contextlib
import contextvars
import inspect
import itertools
import sys
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import EmptyInputError, GraphDrained, GraphRecursionError
from langgraph.graph import add_messages
from langgraph.runtime import RunControl
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ValidationError

from langgraph_nappai import InMemoryChatMemory, StorageError, copy_threads
from tests.runs.support import (
    PATIENCE,
    YES,
    Caller,
    asks,
    fails,
    in_a_row,
    message,
    questions,
    refuse_rows,
    says,
    side_by_side,
    start,
    stored,
    turns,
)
from tests.support.chat_worker import until
from tests.support.graphs import echo_graph, said, say, texts, thread

STATUSES = ("finished", "interrupted", "error", "paused", "pending")


def assert_left(saver, status):
    found = saver.get_thread("t")
    assert (found.status, found.locked) == (status, False)
    assert [one for one in STATUSES if saver.list_threads(status=one)] == [status]
    assert_free(saver)


def assert_free(saver):
    def take():
        with saver.lock("t", timeout=0):
            pass

    start(take).result(PATIENCE)  # this OS thread might pass for the inside of a leaked run


def two_steps(second=None):
    return in_a_row(first=says("one"), second=second or says("two"))


def refusing_state():
    def refuse(old, new):
        return fails(new) if new == ["bad"] else new

    return TypedDict(
        "State", {"messages": Annotated[list, add_messages], "items": Annotated[list, refuse]}
    )


def with_reducer_error():
    return in_a_row(refusing_state(), first=says("one"), second=lambda _: {"items": ["bad"]})


def with_inner_breakpoint():
    return two_steps(in_a_row(inner=says("two")).compile(interrupt_before=["inner"]))


# The graph, the options of its run, what it raises, and the status. Each has said "one" by then.
ENDINGS = {
    "the end": (lambda: in_a_row(first=says("one")), {}, None, "finished"),
    "a question": (lambda: two_steps(asks("may I?")), {}, None, "interrupted"),
    "a node's error": (lambda: two_steps(fails), {}, RuntimeError, "error"),
    "a router's error": (
        lambda: two_steps(lambda _: None).add_conditional_edges("second", fails),
        {},
        RuntimeError,
        "error",
    ),
    "a reducer's error": (with_reducer_error, {}, RuntimeError, "error"),
    "the recursion limit": (
        lambda: two_steps(lambda _: None).add_edge("second", "second"),
        {},
        GraphRecursionError,
        "error",
    ),
    "a breakpoint before": (two_steps, {"interrupt_before": ["second"]}, None, "paused"),
    "a breakpoint after": (two_steps, {"interrupt_after": ["first"]}, None, "paused"),
    "a breakpoint in a subgraph": (with_inner_breakpoint, {}, None, "paused"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_status_index_and_transcript_are_written_at_the_end(make_peers, caller, ending):
    build, options, raised, status = ENDINGS[ending]
    memory = InMemoryChatMemory()
    one, other = make_peers(history=memory)
    config = {**thread(user_id="ana"), "recursion_limit": 4}
    with pytest.raises(raised) if raised else contextlib.nullcontext():
        caller.say(build().compile(one), "hi", config, **options)
    assert texts(memory("t").messages) == ["hi", "one"]
    assert_left(other, status)
    [found] = other.list_threads(status=status, filter={"user_id": "ana"})
    assert bool(found.errors) == bool(raised)
    assert raised is not RuntimeError or "it broke" in found.errors[0]
    caller.say(echo_graph(other), "next")
    assert said(echo_graph(one)) == ["hi", "one", *turns("next")]
    assert_left(one, "finished")


def test_a_breakpoint_after_the_last_node_leaves_nothing_due(saver, caller):
    caller.say(two_steps().compile(saver), "hi", interrupt_after=["second"])
    assert_left(saver, "finished")


def test_a_drained_run_is_pending_and_can_be_taken_over(make_peers, caller):
    (one, other), control = make_peers(), RunControl()
    builder = in_a_row(first=lambda _: control.request_drain(), second=says("two"))
    with pytest.raises(GraphDrained):
        caller.say(builder.compile(one), "hi", control=control)
    assert_left(other, "pending")
    assert texts(caller.invoke(builder.compile(other), None)["messages"]) == ["hi", "two"]
    assert_left(one, "finished")


def test_ctrl_c_leaves_the_thread_pending(make_peers, durability):
    def press(state):
        raise KeyboardInterrupt

    one, other = make_peers()
    with pytest.raises(KeyboardInterrupt):
        say(two_steps(press).compile(one), "hi", durability=durability)
    assert_left(other, "pending")
    assert texts(two_steps().compile(other).invoke(None, thread())["messages"])[1:] == [
        "one",
        "two",
    ]


def test_a_break_out_of_a_stream_leaves_the_thread_pending(make_peers, durability):
    one, other = make_peers()
    for _ in two_steps().compile(one).stream(message("hi"), thread(), durability=durability):
        break
    assert_left(other, "pending")


async def test_a_break_out_of_an_async_stream_leaves_the_thread_pending(make_peers, durability):
    def look():
        with other.lock("t") as now:
            return now.status

    one, other = make_peers()
    async for _ in two_steps().compile(one).astream(message("hi"), thread(), durability=durability):
        break
    assert await asyncio.wrap_future(start(look)) == "pending"  # the event loop closes it later
    assert_left(other, "pending")


async def cancel(builder_of, saver, durability, *, again_after=None):
    """Cancels a run once its slow node has begun, and again after so many turns of the loop."""

    async def slow(state):
        reached.set()
        await asyncio.Event().wait()

    reached = asyncio.Event()
    graph = builder_of(slow).compile(saver)
    run = asyncio.create_task(graph.ainvoke(message("hi"), thread(), durability=durability))
    await asyncio.wait_for(reached.wait(), PATIENCE)
    run.cancel()
    if again_after:
        for _ in range(again_after):
            await asyncio.sleep(0)
        run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run


async def test_a_cancelled_run_is_pending_and_can_be_taken_over(make_peers, durability):
    one, other = make_peers()
    await cancel(two_steps, one, durability)
    await asyncio.to_thread(until, lambda: not other.get_thread("t").locked, 5)
    assert_left(other, "pending")
    state = await two_steps().compile(other).ainvoke(None, thread())
    assert texts(state["messages"]) == ["hi", "one", "two"]


async def test_a_second_cancellation_does_not_cut_the_end_short(make_peers, durability):
    one, other = make_peers()
    # At one of these moments LangGraph loses the task that would unwind its loop, unstarted.
    for moment in (*range(1, 9), 13, 21):
        await echo_graph(other).ainvoke(message("a"), thread())
        before = said(echo_graph(other))
        await cancel(two_steps, one, durability, again_after=moment)
        # The end may go on in the background, but the hold must not be left to run out.
        await asyncio.to_thread(until, lambda: not other.get_thread("t").locked, 5)
        assert_free(other)
        # Under "exit", LangGraph may be stopped before it hands over anything to store.
        assert other.get_thread("t").status == "pending" or said(echo_graph(other)) == before


async def test_a_cancelled_run_that_leaves_a_question_is_interrupted(saver, durability):
    async def ask(state):
        asked.set()
        interrupt("may I?")

    def builder_of(slow):
        async def later(state):
            await asked.wait()
            await asyncio.sleep(0.05)  # for LangGraph to take note of the question
            await slow(state)

        return side_by_side(ask=ask, later=later)

    asked = asyncio.Event()
    await cancel(builder_of, saver, durability)
    await asyncio.to_thread(until, lambda: not saver.get_thread("t").locked, 5)
    assert_left(saver, "interrupted")
    assert questions(saver) == ["may I?"]


def test_a_refused_input_frees_the_thread_and_changes_nothing(make_peers, caller):
    one, other = make_peers()
    with pytest.raises(EmptyInputError) as kept:  # with the run's frames, so nothing is collected
        caller.invoke(echo_graph(one), None)
    assert_free(other)
    assert stored(other) == (None, {})
    graph = side_by_side(left=asks("left?"), right=asks("right?")).compile(one)
    caller.say(graph, "hi")
    before = stored(other)
    with pytest.raises(RuntimeError, match="multiple pending interrupts") as kept:  # noqa: F841
        caller.invoke(graph, YES)
    assert_left(other, "interrupted")
    assert stored(other) == before


@pytest.mark.skipif(
    "response_schema" not in inspect.signature(interrupt).parameters, reason="older LangGraph"
)
def test_an_answer_that_fails_its_schema_leaves_the_question_waiting(saver, caller):
    class Order(BaseModel):
        number: int

    def ask(state):
        return {"note": interrupt("which?", response_schema=Order).number}

    graph = in_a_row(ask=ask).compile(saver)
    caller.say(graph, "hi")
    with pytest.raises(ValidationError):
        caller.invoke(graph, Command(resume={"number": "that one"}))
    assert_left(saver, "interrupted")
    assert questions(saver) == ["which?"]
    assert caller.invoke(graph, Command(resume={"number": 7}))["note"] == 7


def test_an_error_keeps_the_question_that_it_did_not_use_up(saver, caller):
    def fail_on_resume(state):
        interrupt("the other?")
        fails(state)

    graph = side_by_side(ask=asks("may I?"), fail=fail_on_resume).compile(saver)
    asked = {one.value: one.id for one in caller.say(graph, "hi")["__interrupt__"]}
    with pytest.raises(RuntimeError, match="it broke"):
        caller.invoke(graph, Command(resume={asked["the other?"]: "yes"}))
    assert_left(saver, "error")
    assert questions(saver) == ["may I?"]


def test_a_run_is_pending_while_it_is_under_way(make_peers, caller, gate):
    one, other = make_peers()
    caller.say(echo_graph(one), "ask")
    with gate.holding(caller.invoke, echo_graph(one, during=gate), YES):
        found = other.get_thread("t")
        assert (found.status, found.locked) == ("pending", True)
        assert other.list_threads(status="pending", locked=False) == []
    assert_left(other, "finished")


def test_update_state_pauses_a_thread_only_if_it_leaves_a_node_due(saver, is_async):
    graph, caller = two_steps().compile(saver), Caller(is_async)
    caller.say(graph, "hi")
    caller.call(graph, "update_state", thread(), {"note": 1}, "first")
    assert_left(saver, "paused")
    caller.call(graph, "update_state", thread(), {"note": 2}, "second")
    assert_left(saver, "finished")


def test_an_imported_thread_with_a_node_due_is_paused(saver):
    source = InMemorySaver()
    say(two_steps().compile(source), "hi", interrupt_before=["second"])
    copy_threads(source, saver)
    assert_left(saver, "paused")


def test_a_run_that_its_checkpointers_storage_failed_is_pending(on_sqlite, caller):
    saver = on_sqlite.saver("agent.db")
    caller.say(echo_graph(saver), "a")
    refuse_rows(on_sqlite.folder / "agent.db", "re: b")
    with pytest.raises(StorageError, match="no room"):
        caller.say(echo_graph(saver, during=lambda: saver.get_thread("t")), "b")  # stores its start
    assert_left(on_sqlite.saver("agent.db"), "pending")


def test_a_storage_error_of_a_nodes_own_is_an_error(saver, is_async):
    def search(state):
        raise StorageError("the store is down")

    with pytest.raises(StorageError):
        Caller(is_async).say(two_steps(search).compile(saver), "hi")
    assert_left(saver, "error")


def test_a_sync_step_is_stored_before_the_next_and_its_transcript_at_the_end(
    make_peers, is_async, gate
):
    memory = InMemoryChatMemory()
    one, other = make_peers(history=memory)
    with gate.holding(Caller(is_async, "sync").say, two_steps(gate).compile(one), "hi"):
        values = other.get_tuple(thread()).checkpoint["channel_values"]
        assert texts(values["messages"]) == ["hi", "one"]
        assert memory("t").messages == []
    assert texts(memory("t").messages) == ["hi", "one"]


def test_a_run_that_fails_is_trimmed_too(make_peers, caller):
    one, other = make_peers(keep_last=1)
    caller.say(echo_graph(one), "a")
    with pytest.raises(RuntimeError, match="it broke"):
        caller.say(two_steps(fails).compile(one), "hi")
    assert len(list(other.list(thread()))) == 1


def test_a_first_run_that_stops_in_a_subgraph_is_erased_with_its_user(saver, caller):
    graph = in_a_row(inner=in_a_row(ask=asks("may I?")).compile()).compile(saver)
    caller.say(graph, "hi", thread(user_id="ana"))
    assert saver.delete_threads(filter={"user_id": "ana"}) == ["t"]
    assert stored(saver) == (None, {})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("make_saver", ["ram", "sqlite"], indirect=True)
def test_ctrl_c_in_any_of_our_functions_frees_the_thread(make_peers):
    def interrupted(name, calls):
        def trace(frame, event, _):
            if "/langgraph_nappai/" in frame.f_code.co_filename and not next(calls):
                raise KeyboardInterrupt

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                say(graph, "cut short", thread(name))
        finally:
            sys.settrace(before)
        return next(calls) < 0

    graph, other = map(echo_graph, make_peers())
    for count in itertools.count():
        say(graph, "first", thread(count))
        if not contextvars.Context().run(interrupted, count, itertools.count(count, -1)):
            break
        say(other, "there", thread(count))
        assert texts(say(graph, "here", thread(count))["messages"])[-4:] == turns("there", "here")
    assert count > 100
