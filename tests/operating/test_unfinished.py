"""`take_over`, `resume`, `abandon` and `check_graph`."""

import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langgraph.func import entrypoint, task
from langgraph.graph import add_messages
from langgraph.types import interrupt
from pydantic import BaseModel

from langgraph_nappai import InMemoryChatMemory, ResumeError, ThreadBusyError
from tests.runs.support import asks, fails, in_a_row, message, says, side_by_side, stored
from tests.support.graphs import CHANNELS, echo_graph, said, say, texts, thread
from tests.support.model import calling


def cut_short(saver, name, text="hi", **configurable):
    """Leaves a run as a worker does that is stopped."""

    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        say(echo_graph(saver, during=stop), text, thread(name, **configurable))
    assert saver.get_thread(name).status == "pending"


def test_take_over_finishes_only_abandoned_runs_and_goes_past_a_failure(saver, call):
    graph = echo_graph(saver)
    for name, text in [("a", "hi"), ("b", "fail"), ("c", "ask")]:
        cut_short(saver, name, text)
    say(graph, "ask", thread("waits"))
    say(graph, "pay", thread("breakpoint"), interrupt_before=["answer"])
    report = call(saver, "take_over", graph)
    assert (report.resumed, report.failed) == (["a", "c"], {"b": "RuntimeError: the node failed"})
    assert {one.thread_id: one.status for one in saver.list_threads()} == {
        "a": "finished",
        "b": "error",
        "c": "interrupted",
        "waits": "interrupted",
        "breakpoint": "paused",
    }
    assert call(saver, "take_over", graph).resumed == []


def test_each_run_is_taken_over_once_however_many_workers_try(make_peers):
    savers, ran = make_peers(3), []
    names = [f"t{number}" for number in range(6)]
    for name in names:
        cut_short(savers[0], name)
    graphs = [echo_graph(one, during=lambda: ran.append(1)) for one in savers]
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda graph: graph.checkpointer.take_over(graph), graphs))
    assert sorted(name for one in reports for name in one.resumed) == names
    assert (len(ran), [one.failed for one in reports]) == (6, [{}] * 3)


def test_take_over_leaves_a_live_run_and_another_graphs_threads(make_peers, gate):
    one, other = make_peers()
    cut_short(one, "ours", app="shop")
    cut_short(one, "theirs", app="bank")
    with gate.holding(say, echo_graph(one, during=gate), "hi", thread(app="shop")):
        report = other.take_over(echo_graph(other), filter={"app": "shop"})
    assert (report.resumed, report.failed) == (["ours"], {})


def test_a_failed_run_is_retried_only_as_it_was_seen(saver, shop, call):
    agent, shop.broken = shop.agent(saver), {"model"}
    with pytest.raises(ConnectionError):
        say(agent, "hi")
    seen = saver.get_thread("t")
    assert texts(call(saver, "resume", agent, seen)["messages"]) == ["hi", "re: hi"]
    say(agent, "refund")
    for method in ("resume", "abandon"):
        with pytest.raises(ResumeError, match="moved on"):
            call(saver, method, agent, seen)
    assert saver.get_thread("t").status == "interrupted"


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("kind", ["agent", "hand_built"])
@pytest.mark.parametrize(
    ("text", "broken"), [("hi", "model"), ("lookup", "lookup"), ("refund", "")]
)
def test_after_abandon_the_chat_goes_on(make_saver, shop, call, kind, text, broken, has_history):
    memory = InMemoryChatMemory() if has_history else None
    saver = make_saver(history=memory)
    graph, shop.broken = getattr(shop, kind)(saver), {broken}
    try:
        say(graph, text)
    except ConnectionError:
        assert broken
    assert call(saver, "abandon", graph, "t") is True
    found = saver.get_thread("t")
    assert (found.status, found.interrupts, found.errors) == ("finished", [], [])
    assert graph.get_state(thread()).next == ()
    assert call(saver, "abandon", graph, "t") is False
    spoken = texts(say(graph, "next")["messages"])  # the model checks that each call has a result
    assert (spoken[0], spoken[-2:], shop.refunds) == (text, ["next", "re: next"], 0)
    assert (text == "hi") != any("abandoned" in one for one in spoken)
    assert memory is None or texts(memory("t").page()) == spoken


@pytest.mark.parametrize("kind", CHANNELS)
def test_abandon_keeps_the_messages_of_every_kind_of_channel(saver, kind):
    graph = echo_graph(saver, kind)
    say(graph, "one")
    say(graph, "ask")
    saver.abandon(graph, "t")
    say(graph, "two")
    assert said(graph) == ["one", "re: one", "ask", "two", "re: two"]


def test_abandon_needs_the_thread_but_not_its_node(make_peers, gate):
    one, other = make_peers(busy_timeout=0)
    in_a_row(old=asks("?")).compile(checkpointer=one).invoke(message("hi"), thread())
    assert other.abandon(echo_graph(other), "t")
    with gate.holding(say, echo_graph(one, during=gate), "two"), pytest.raises(ThreadBusyError):
        other.abandon(echo_graph(other), "t")
    assert said(echo_graph(other)) == ["hi", "two", "re: two"]
    with pytest.raises(ResumeError, match="never ran"):
        other.abandon(echo_graph(other), "unknown")
    assert other.get_thread("unknown") is None


class Strict(BaseModel):
    messages: list
    note: int = 0


def test_check_graph_names_what_a_deploy_would_strand_and_writes_nothing(saver, call):
    def begin(name, note, **nodes):
        graph = in_a_row(**nodes).compile(checkpointer=saver)
        graph.invoke({**message("hi"), "note": note}, thread(name))

    def inner(**nodes):
        return in_a_row(**nodes).compile()

    begin("fits", 1, ask=asks("?"))
    begin("done", "s3cret", gone=says("bye"))
    begin("t", 1, gone=asks("?"))
    begin("invalid", "s3cret", ask=asks("?"))
    begin("nested", 1, work=inner(deep=asks("?")))
    with pytest.raises(RuntimeError):
        begin("failed", 1, broken=fails)
    before = stored(saver), saver.list_threads()
    new = in_a_row(Strict, ask=asks("?"), work=inner(renamed=asks("?"))).compile()
    found = call(saver, "check_graph", new)
    assert found.keys() == {"t", "invalid", "nested", "failed"}
    for name, cause in [("t", "gone"), ("nested", "deep"), ("failed", "broken")]:
        assert f"node {cause!r}" in found[name]
    assert "note: Input should be a valid integer" in found["invalid"]
    assert "s3cret" not in found["invalid"]
    assert (stored(saver), saver.list_threads()) == before


class Booking(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    booked: str
    seats: Annotated[list, operator.add]


def test_abandon_keeps_what_finished_tasks_wrote_and_shows_in_the_steps(saver):
    def book(state):
        return {"messages": [("ai", "booked")], "booked": "B-17", "seats": [2]}

    graph = side_by_side(Booking, ask=asks("?"), book=book).compile(checkpointer=saver)
    graph.invoke({**message("hi"), "seats": [1]}, thread())
    saver.abandon(graph, "t", by=" staff7 ")
    state = graph.get_state(thread()).values
    assert state["messages"][-1].type == "ai"
    assert (said(graph), state["booked"], state["seats"]) == (["hi", "booked"], "B-17", [1, 2])
    [step] = saver.list_steps("t", limit=1)
    assert (step.source, [one.status for one in step.tasks]) == ("abandon", ["dropped", "finished"])
    assert step.abandoned_by == "staff7"


@pytest.mark.parametrize("has_history", [False, True])
def test_abandon_drops_a_message_that_the_reducer_refuses(make_saver, has_history):
    saver = make_saver(history=InMemoryChatMemory() if has_history else None)
    graph = echo_graph(saver)
    say(graph, "one")
    with pytest.raises(NotImplementedError):
        graph.invoke({"messages": [5]}, thread())
    assert saver.abandon(graph, "t")
    assert texts(say(graph, "two")["messages"]) == ["one", "re: one", "two", "re: two"]


def test_abandon_ends_the_turn_of_a_subgraph_that_keeps_its_state(saver, shop):
    graph = in_a_row(work=shop.agent(True)).compile(checkpointer=saver)
    say(graph, "refund")
    assert saver.abandon(graph, "t")
    assert saver.get_thread("t").status == "finished"
    spoken = texts(say(graph, "next")["messages"])  # the model checks that each call has a result
    assert ("re: next" in spoken, shop.refunds) == (True, 0)


def test_a_call_whose_subagent_has_begun_is_not_said_not_to_have_run(saver, shop):
    def delegate():
        """Hand it on."""
        return shop.agent(None).invoke(message("refund"))

    agent = create_agent(calling(("delegate", {})), [delegate], checkpointer=saver)
    say(agent, "go")
    assert saver.check_graph(agent) == {}
    saver.abandon(in_a_row(State, other=fails).compile(), "t")
    assert "Check whether it took effect" in said(agent)[-1]


class State(TypedDict):
    note: str


def test_a_renamed_entrypoint_is_found_and_refused(saver):
    ask = task(name="ask")(lambda: interrupt("?"))

    @entrypoint(checkpointer=saver)
    def old(_):
        return ask().result()

    @entrypoint(checkpointer=saver)
    def new(_):
        return ask().result()

    old.invoke(1, thread())
    answers = {saver.get_thread("t").interrupts[0].id: "yes"}
    assert (saver.check_graph(old), "'old'" in saver.check_graph(new)["t"]) == ({}, True)
    with pytest.raises(ResumeError, match="'old'"):
        saver.answer(new, "t", answers)
    assert saver.answer(old, "t", answers) == "yes"
