"""A call that a person has refused does not run, whatever a deploy has done to the graph."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage

from langgraph_nappai import InMemoryCheckpointer, ResumeError
from tests.runs.support import in_a_row, message, stored
from tests.support.graphs import said, say
from tests.support.model import HAS_MODES, calling

PER_CALL = {"interrupt_mode": "per_call"}
MODES = [{}, *[PER_CALL] * HAS_MODES]
NEVER = {"pay": {"allowed_decisions": ["approve", "edit", "reject"], "when": lambda _: False}}
REJECT = {"type": "reject"}


def edit(amount):
    return {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": amount}}}


class Bank:
    def __init__(self):
        self.saver, self.paid = InMemoryCheckpointer(), []
        self.model, self.boss = calling(("pay", {"amount": 9})), calling(("delegate", {}))

    def graph(self, place, options):
        """With None for the middleware's options, there is no middleware."""

        def pay(amount: int, runtime: ToolRuntime):
            """Pay."""
            self.paid.append(amount)
            return "paid"

        def delegate():
            """Hand it on."""
            return agents[0].invoke(message("go"))["messages"][-1].text

        gates = [] if options is None else [{"interrupt_on": {"pay": True}} | options]
        middleware = [HumanInTheLoopMiddleware(**one) for one in gates]
        keeps = True if place == "kept" else None
        agents = [create_agent(self.model, [pay], middleware=middleware, checkpointer=keeps)]
        graph = {
            "top": lambda: agents[0],
            "kept": lambda: in_a_row(work=agents[0]).compile(),
            "nested": lambda: in_a_row(team=in_a_row(work=agents[0]).compile()).compile(),
            "subagent": lambda: create_agent(self.boss, [delegate]),
        }[place]()
        return graph.copy({"checkpointer": self.saver})

    def answers(self, *decisions):
        [question] = self.saver.get_thread("t").interrupts
        is_batched = "action_requests" in question.value
        return {question.id: {"decisions": list(decisions)} if is_batched else decisions[0]}


@pytest.fixture
def bank():
    return Bank()


@pytest.mark.parametrize("place", ["top", "nested", "kept"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"interrupt_on": {"lookup": True}}),
        ({}, None),
        *([(PER_CALL, {}), (PER_CALL, None), ({}, PER_CALL)] if HAS_MODES else []),
    ],
)
def test_a_graph_that_no_longer_asks_is_found_and_takes_no_rejection(bank, place, old, new):
    saver, old, new = bank.saver, bank.graph(place, old), bank.graph(place, new)
    say(old, "go")
    before = stored(saver)
    assert saver.check_graph(old) == {}
    assert "this graph does not" in saver.check_graph(new)["t"]
    with pytest.raises(ResumeError, match="this graph does not"):
        saver.answer(new, "t", bank.answers(REJECT))
    assert stored(saver) == before
    saver.answer(old, "t", bank.answers(REJECT))
    assert (bank.paid, saver.get_thread("t").status) == ([], "finished")


@pytest.mark.parametrize("decision", [REJECT, edit(5)])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("place", "asked"),
    [
        ("subagent", {"lookup": True}),
        *[("top", NEVER)] * HAS_MODES,
    ],
)
def test_where_only_the_run_can_tell_the_call_goes_on_waiting(
    bank, call, caplog, place, asked, mode, decision
):
    saver, new = bank.saver, bank.graph(place, mode | {"interrupt_on": asked})
    say(bank.graph(place, mode), "go")
    for _ in range(2):
        with pytest.raises(ResumeError, match=r"would run 'pay'.*still waits"):
            call(saver, "answer", new, "t", bank.answers(decision))
        assert (bank.paid, saver.get_thread("t").status) == ([], "interrupted")
    call(saver, "answer", new, "t", bank.answers({"type": "approve"}))
    assert (bank.paid, saver.get_thread("t").status) == ([9], "finished")
    assert "amount" not in caplog.text


@pytest.mark.parametrize("amount", [5, 9])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("place", ["top", "subagent"])
def test_an_edited_call_runs(bank, place, mode, amount):
    graph = bank.graph(place, mode)
    say(graph, "go")
    assert bank.saver.check_graph(graph) == {}
    bank.saver.answer(graph, "t", bank.answers(edit(amount)))
    assert (bank.paid, said(graph)[-1]) == ([amount], "done")


def test_of_two_like_calls_one_may_be_approved(bank):
    calls = [{"name": "pay", "args": {"amount": 9}, "id": id} for id in "ab"]
    bank.model.messages = iter([AIMessage("", tool_calls=calls), "done"])
    graph = bank.graph("top", {})
    say(graph, "go")
    bank.saver.answer(graph, "t", bank.answers({"type": "approve"}, REJECT))
    assert (bank.paid, said(graph)[-1]) == ([9], "done")


@pytest.mark.parametrize("asked", [["lookup"], ["lookup", "refund"]])
def test_an_approval_does_not_pass_to_a_call_that_was_not_shown(saver, shop, asked):
    calls = [{"name": name, "args": {}, "id": name} for name in ("refund", "lookup")]
    model = calling()
    model.messages = iter([AIMessage("", tool_calls=calls), "done"])

    def agent(names):
        gate = HumanInTheLoopMiddleware(dict.fromkeys(names, True))
        return create_agent(model, shop.tools(), middleware=[gate], checkpointer=saver)

    def approve(count):
        waiting = saver.get_thread("t")
        decisions = {"decisions": [{"type": "approve"}] * count}
        saver.answer(agent(asked), waiting, {waiting.interrupts[0].id: decisions})

    say(agent(["refund"]), "go")
    assert "'lookup' too" in saver.check_graph(agent(asked))["t"]
    with pytest.raises(ResumeError, match="asks anew"):
        approve(1)
    saver.resume(agent(asked), saver.get_thread("t"))
    assert (saver.check_graph(agent(asked)), shop.refunds) == ({}, 0)
    approve(len(asked))
    assert (saver.get_thread("t").status, shop.refunds) == ("finished", 1)


def test_a_decision_that_is_no_longer_allowed_changes_nothing(bank):
    say(bank.graph("top", {}), "go")
    new = bank.graph("top", {"interrupt_on": {"pay": {"allowed_decisions": ["reject"]}}})
    with pytest.raises(ResumeError, match="does not allow 'edit'"):
        bank.saver.answer(new, "t", bank.answers(edit(5)))
    bank.saver.answer(new, "t", bank.answers(REJECT))
    assert (bank.paid, said(new)[-1]) == ([], "done")


def test_an_edit_is_checked_against_the_tool_of_a_subgraph(bank):
    graph = bank.graph("nested", {})
    say(graph, "go")
    with pytest.raises(ValueError, match="amount"):
        bank.saver.answer(graph, "t", bank.answers(edit("five")))


@pytest.mark.parametrize("is_the_graphs", [False, True])
def test_other_callbacks_are_kept(bank, is_the_graphs):
    heard = []

    class Listener(BaseCallbackHandler):
        def on_tool_start(self, serialized, *_, **__):
            heard.append(serialized["name"])

    say(bank.graph("subagent", {}), "go")
    graph, config = (
        bank.graph("subagent", {"interrupt_on": {"x": True}}),
        {"callbacks": [Listener()]},
    )
    graph, config = (graph.with_config(config), None) if is_the_graphs else (graph, config)
    with pytest.raises(ResumeError, match="still waits"):
        bank.saver.answer(graph, "t", bank.answers(REJECT), config=config)
    assert (heard[0], bank.paid) == ("delegate", [])
