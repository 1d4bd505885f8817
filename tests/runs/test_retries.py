"""Going on after an error or a deploy, where LangGraph's own savers stick or go wrong."""

from typing import Any, TypedDict

import pytest
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

from tests.runs.support import YES, Chat, fails, in_a_row, questions, says
from tests.support.graphs import texts


def in_a_node(work, saver, is_async=False):
    return in_a_row(work=lambda state: {"note": work()}).compile(saver)


def in_a_subgraph(work, saver, is_async):
    return in_a_row(team=in_a_node(work, None)).compile(saver)


def in_an_entrypoint(work, saver, is_async):
    return entrypoint(saver)(lambda given: {"note": work()})


def in_a_task(work, saver, is_async):
    def main(given):
        return {"note": task(work)().result()}

    async def amain(given):
        return {"note": await task(work)()}

    return entrypoint(saver)(amain if is_async else main)


@pytest.fixture(params=[in_a_node, in_a_subgraph, in_an_entrypoint, in_a_task])
def graph_of(request, saver, is_async):
    return lambda work: request.param(work, saver, is_async)


def test_the_right_answer_replaces_a_malformed_one_and_no_earlier_one(saver, caller, graph_of):
    def work():
        return [interrupt("who?"), int(interrupt("how many?"))]

    graph = graph_of(work)
    caller.say(graph, "hi")
    caller.invoke(graph, Command(resume="ana"))
    for malformed in ("a few", "several"):
        with pytest.raises(ValueError, match=malformed):
            caller.invoke(graph, Command(resume=malformed))
        assert saver.get_thread("t").status == "error"
    assert caller.invoke(graph, Command(resume="3"))["note"] == ["ana", 3]
    assert saver.get_thread("t").status == "finished"


@pytest.mark.parametrize("retry", ["the same answer", "another by id", "None"])
def test_a_retry_does_not_answer_the_next_question(saver, caller, graph_of, retry):
    def work():
        first = interrupt("refund?")
        if outages:
            raise outages.pop()
        return [first, interrupt("close the account?")]

    graph, outages = graph_of(work), [ConnectionError()]
    [asked] = caller.say(graph, "hi")["__interrupt__"]
    with pytest.raises(ConnectionError):
        caller.invoke(graph, YES)
    given, first = {
        "the same answer": (YES, "yes"),
        "another by id": (Command(resume={asked.id: "half"}), "half"),
        "None": (None, "yes"),
    }[retry]
    caller.invoke(graph, given)
    assert saver.get_thread("t").status == "interrupted"
    assert questions(saver) == ["close the account?"]
    assert caller.invoke(graph, Command(resume="no"))["note"] == [first, "no"]


def test_after_a_router_raised_its_node_runs_again_and_the_run_goes_on(saver, caller):
    def draft(state):
        ran.append("draft")
        return says("draft")(state)

    def route(state):
        return fails(state) if len(ran) == 1 else "send"

    ran, builder = [], in_a_row(draft=draft).add_node("send", says("sent"))
    graph = builder.add_conditional_edges("draft", route).compile(saver)
    with pytest.raises(RuntimeError, match="it broke"):
        caller.say(graph, "hi")
    assert texts(caller.invoke(graph, None)["messages"]) == ["hi", "draft", "sent"]
    assert ran == ["draft", "draft"]
    assert saver.get_thread("t").status == "finished"


def test_a_breakpoint_lets_go_after_a_deploy_dropped_a_key(saver, caller):
    def deployed(state):
        builder = in_a_row(state, pay=says("paid"), mail=says("mailed"))
        return builder.compile(saver, interrupt_before=["pay", "mail"])

    before = TypedDict("Before", {**Chat.__annotations__, "coupon": Any})
    caller.invoke(deployed(before), {"messages": ["hi"], "coupon": "spring"})
    assert texts(caller.invoke(deployed(Chat), None)["messages"]) == ["hi", "paid"]
    assert saver.get_thread("t").status == "paused"
    assert texts(caller.invoke(deployed(Chat), None)["messages"]) == ["hi", "paid", "mailed"]
