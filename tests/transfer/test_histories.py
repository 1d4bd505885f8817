"""A copied thread has the same history and status, and goes on as the original does."""

import operator
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint import base
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_nappai import InMemoryCheckpointer, acopy_threads, copy_threads
from tests.support.graphs import CHANNELS, echo_graph, needs_transcripts, plain, said, thread
from tests.support.more_shapes import MORE_SHAPES, as_a_task
from tests.support.shapes import SHAPES

SORTS_WRITES = hasattr(base, "writes_sort_key")


def say(graph, text, config=None):
    """On LangGraph 1.2.0, a delta channel gives a message without an id a new one at each read."""
    graph.invoke({"messages": [HumanMessage(text, id=text[:8])]}, config or thread())


def extend(state, batches):
    return [*state, *(item for batch in batches for item in batch)]


class Log(TypedDict):
    log: Annotated[list, operator.add]


class DeltaLog(TypedDict):
    log: Annotated[list, DeltaChannel(extend)]


def parallel(*nodes, schema=Log):
    builder = StateGraph(schema)
    for index, node in enumerate(nodes):
        builder.add_node(f"p{index}", node).add_edge(START, f"p{index}")
    return builder


def asks(*questions, fails_before=0, fails_after=0):
    left = {"before": fails_before, "after": fails_after}

    def fail(when):
        left[when] -= 1
        if left[when] >= 0:
            raise ValueError(when)

    def node(_):
        fail("before")
        answers = [f"{one}={interrupt(one)}" for one in questions]
        fail("after")
        return {"log": answers}

    return node


def writes(text):
    return lambda _: {"log": [text]}


def in_order(writes):
    """Before 4.3, LangGraph's savers give writes in an order of their own."""
    return writes if SORTS_WRITES else sorted(writes, key=lambda write: write[:2])


def everything(saver, name="t"):
    """Every checkpoint of every namespace, with its writes."""
    return {
        one.checkpoint["id"]: plain(
            [
                one.config,
                one.checkpoint,
                one.metadata,
                one.parent_config,
                in_order(one.pending_writes),
            ]
        )
        for one in saver.list(thread(name))
    }


def history(graph, name="t"):
    return plain([tuple(state) for state in graph.get_state_history(thread(name))])


def status(saver):
    found = saver.get_thread("t")
    assert [one.thread_id for one in saver.list_threads(status=found.status)] == ["t"]
    return found.status, [one.value for one in found.interrupts], len(found.errors)


def answer(saver, question):
    (id,) = (one.id for one in saver.get_thread("t").interrupts if one.value == question)
    return Command(resume={id: "yes"})


@pytest.mark.parametrize("kind", ["add_messages", "delta"])
def test_history_is_the_same_with_a_fork_and_a_paused_thread_resumes(source, saver, kind):
    old, new = echo_graph(source, kind), echo_graph(saver, kind)
    for turn in range(5):
        say(old, f"{turn} " * 400)
    say(old, "edited", list(old.get_state_history(thread()))[3].config)
    say(old, "ask")
    assert copy_threads(source, saver).copied == ["t"]
    assert history(new) == history(old)
    assert status(saver) == ("interrupted", ["may I?"], 0)
    for graph in (old, new):
        graph.invoke(Command(resume="yes"), thread())
    assert said(new) == said(old)
    assert said(new)[-4:] == ["edited", "re: edited", "ask", "re: yes"]


@pytest.mark.parametrize(
    "shape", ["supervisor", "send_the_state", "sliding_window", "subgraph_in_a_task"]
)
def test_every_checkpoint_and_write_is_the_same(source, shape):
    graph, given = (SHAPES | MORE_SHAPES)[shape](source)
    for turn in range(2):
        graph.invoke(given(turn), thread())
    target = InMemoryCheckpointer()
    assert not copy_threads(source, target).failed
    assert everything(target) == everything(source) != {}


@needs_transcripts
def test_a_transcript_channel_is_carried_with_its_forks(saver):
    source = InMemorySaver()
    old, new = echo_graph(source, "transcript"), echo_graph(saver, "transcript")
    for text in "abc":
        say(old, text)
    say(old, "edited", list(old.get_state_history(thread()))[3].config)
    assert copy_threads(source, saver).copied == ["t"]
    assert history(new) == history(old)
    say(new, "d")
    assert said(new) == [*said(old), "d", "re: d"]


def functional(saver):
    first, second = task(name="a")(asks("a")), task(name="b")(asks("b"))

    @entrypoint(saver)
    def both(_):
        return [one.result() for one in [first(None), second(None)]]

    return both


# Each has a graph, and what is sent after the first run: a question to answer, or None to retry.
RUNS = {
    "one of two is answered": (lambda: parallel(asks("a"), asks("b")), ["a"]),
    "both are answered": (lambda: parallel(asks("a"), asks("b")), ["b", "a"]),
    "a node asks again": (lambda: parallel(asks("a", "b")), ["a"]),
    "it fails": (lambda: parallel(asks("a", fails_before=1)), []),
    "it fails once answered": (lambda: parallel(asks("a", fails_after=1)), ["a"]),
    "it asks once retried": (lambda: parallel(asks("a", fails_before=1)), [None]),
    "it ends once retried": (lambda: parallel(asks("a", fails_after=1)), ["a", None]),
}


@pytest.mark.parametrize("nesting", [[], [None], [True], [None, None], ["task"]], ids=str)
@pytest.mark.parametrize("run", RUNS)
def test_the_status_is_what_it_would_have_been_here(theirs, run, nesting):
    def build(saver):
        builder = RUNS[run][0]()
        for kind in nesting:
            inner = builder.compile(checkpointer=kind is True or None)
            builder = parallel(as_a_task(inner) if kind == "task" else inner)
        return builder.compile(saver)

    def send(graph, questions):
        waiting = {}
        for given in [{"log": []}, *questions]:
            given = Command(resume={waiting[given]: "yes"}) if isinstance(given, str) else given
            with suppress(ValueError):
                raised = graph.invoke(given, thread()).get("__interrupt__", [])
                waiting |= {one.value: one.id for one in raised}

    native, target = InMemoryCheckpointer(), InMemoryCheckpointer()
    send(build(native), RUNS[run][1])
    send(build(theirs), RUNS[run][1])
    assert not copy_threads(theirs, target).failed
    assert status(target) == status(native)
    assert everything(target) == everything(theirs)


def test_an_answered_task_of_the_functional_api_is_not_asked_again(source):
    graph, target = functional(source), InMemoryCheckpointer()
    raised = {one.value: one.id for one in graph.invoke({}, thread())["__interrupt__"]}
    graph.invoke(Command(resume={raised["a"]: "yes"}), thread())
    copy_threads(source, target)
    assert status(target) == ("interrupted", ["b"], 0)
    done = functional(target).invoke(answer(target, "b"), thread())
    assert done == [{"log": ["a=yes"]}, {"log": ["b=yes"]}]


@pytest.mark.skipif(not SORTS_WRITES, reason="an older SqliteSaver stores no task paths")
def test_a_step_that_ends_after_the_copy_replays_in_order(source):
    builder = parallel(*map(writes, "abc"), asks("d"), *map(writes, "efg"), schema=DeltaLog)
    builder.compile(source).invoke({"log": []}, thread())
    target = InMemoryCheckpointer()
    copy_threads(source, target)
    graph = builder.compile(target)
    graph.invoke(answer(target, "d"), thread())
    assert graph.get_state(thread()).values["log"] == [*"abc", "d=yes", *"efg"]


def test_metadata_and_the_time_of_the_last_write_are_kept_but_no_secret(theirs):
    graph, target = echo_graph(theirs), InMemoryCheckpointer()
    say(graph, "hi", thread(user_id="u1", api_key="sk-1"))
    copy_threads(theirs, target)
    (found,) = target.list_threads(filter={"user_id": "u1"})
    assert found.metadata == {"user_id": "u1"}
    assert found.updated_at.isoformat()[:19] == graph.get_state(thread()).created_at[:19]
    assert "sk-1" in repr(everything(theirs))
    assert "sk-1" not in repr(everything(target))


class OnlyTheContract(BaseCheckpointSaver):
    def __init__(self, inner):
        self.get_tuple, self.list = inner.get_tuple, inner.list


async def test_an_unknown_saver_keeps_the_order_of_its_writes():
    inner, builder = InMemorySaver(), parallel(*map(writes, "abcdef"), schema=DeltaLog)
    builder.compile(inner).invoke({"log": []}, thread())
    blocking, awaited = InMemoryCheckpointer(), InMemoryCheckpointer()
    copy_threads(OnlyTheContract(inner), blocking)
    await acopy_threads(OnlyTheContract(inner), awaited)
    assert everything(blocking) == everything(awaited) == everything(inner)


@pytest.mark.parametrize("kind", CHANNELS)
async def test_the_async_twin_copies_between_ours(make_saver, kind):
    source, target = make_saver(), make_saver()
    say(echo_graph(source, kind), "hi")
    assert (await acopy_threads(source, target)).copied == ["t"]
    assert history(echo_graph(target, kind)) == history(echo_graph(source, kind))


async def test_the_async_twin_reads_a_blocking_saver(theirs):
    say(echo_graph(theirs), "hi")
    target = InMemoryCheckpointer()
    await acopy_threads(theirs, target)
    assert everything(target) == everything(theirs) != {}


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_an_async_saver_needs_the_async_twin(kind, request):
    opening = AsyncSqliteSaver.from_conn_string(":memory:")
    if kind == "postgres":
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        opening = AsyncPostgresSaver.from_conn_string(request.getfixturevalue("postgres_database"))
    async with opening as source:
        await source.setup()
        await echo_graph(source).ainvoke({"messages": [("user", "hi")]}, thread())
        target = InMemoryCheckpointer()
        with pytest.raises(TypeError, match="use acopy_threads"):
            copy_threads(source, target)
        assert (await acopy_threads(source, target)).copied == ["t"]
    assert said(echo_graph(target)) == ["hi", "re: hi"]
