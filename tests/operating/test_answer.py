"""`answer`: once, for its own question, and only if it fits."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langgraph.types import interrupt
from pydantic import BaseModel

from langgraph_nappai import InMemoryCheckpointer, ResumeError
from tests.runs.support import asks, in_a_row, message, questions, side_by_side, stored
from tests.support.graphs import echo_graph, said, say, texts, thread
from tests.support.model import HAS_MODES, calling, needs_schemas

APPROVE = {"decisions": [{"type": "approve"}]}


def asked(saver, name="t"):
    return saver.get_thread(name).interrupts[0].id


def answerers(saver):
    return [by for step in saver.list_steps("t") for one in step.tasks for by in one.answered_by]


def test_an_answer_counts_once_and_names_who_gave_it(saver, shop, call):
    agent = shop.agent(saver)
    say(agent, "refund", thread(user_id="ana"))
    answers = {asked(saver): APPROVE}
    state = call(saver, "answer", agent, "t", answers, by=" staff7 ")
    assert texts(state["messages"])[-1] == "re: refunded"
    say(agent, "refund")
    before = stored(saver)
    with pytest.raises(ResumeError, match="answered already"):
        call(saver, "answer", agent, "t", answers, by="staff8")
    assert (shop.refunds, stored(saver)) == (1, before)
    assert answerers(saver) == ["staff7"]
    assert saver.get_thread("t").metadata == {"user_id": "ana", "answered_by": "staff7"}
    call(saver, "answer", agent, "t", {asked(saver): APPROVE})
    assert saver.get_thread("t").metadata["answered_by"] == ""


def test_of_four_workers_that_answer_at_once_one_pays(make_peers, shop):
    savers = make_peers(4)
    say(shop.agent(savers[0]), "refund")
    answers, agents = {asked(savers[0]): APPROVE}, [shop.agent(one) for one in savers]
    with ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(a.checkpointer.answer, a, "t", answers) for a in agents]
    errors = sorted(type(one.exception()).__name__ for one in sent)
    assert (errors, shop.refunds) == (["NoneType", *["ResumeError"] * 3], 1)


def test_nothing_goes_on_unless_every_question_still_waits(saver, call):
    graph = side_by_side(a=asks("a?"), b=asks("b?")).compile(checkpointer=saver)
    graph.invoke(message("hi"), thread())
    ids = {one.value: one.id for one in saver.get_thread("t").interrupts}
    call(saver, "answer", graph, "t", {ids["a?"]: "A"}, by="ana")
    with pytest.raises(ResumeError):
        call(saver, "answer", graph, "t", {ids["a?"]: "again", ids["b?"]: "B"})
    assert questions(saver) == ["b?"]
    call(saver, "answer", graph, "t", {ids["b?"]: "B"}, by="luis")
    assert said(graph) == ["hi", "A", "B"]
    assert answerers(saver) == ["ana", "luis"]


def test_a_retry_does_not_answer_the_next_question_of_the_same_node(saver):
    def twice(state):
        return {"messages": [AIMessage(f"{interrupt('one?')} {interrupt('two?')}")]}

    graph = in_a_row(twice=twice).compile(checkpointer=saver)
    graph.invoke(message("hi"), thread())
    first = saver.get_thread("t")
    saver.answer(graph, first, {first.interrupts[0].id: "1"})
    for named in (first, "t"):
        with pytest.raises(ResumeError, match="answered already"):
            saver.answer(graph, named, {first.interrupts[0].id: "1"})
    assert questions(saver) == ["two?"]
    saver.answer(graph, saver.get_thread("t"), {asked(saver): "2"})
    assert said(graph) == ["hi", "1 2"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("yes", "one for each call"),
        ({"decisions": []}, "one for each call"),
        ({"decisions": [{"type": "approve"}] * 2}, "one for each call"),
        ({"decisions": ["approve"]}, r"\[0\] does not fit"),
        ({"decisions": [{"type": "aprove"}]}, r'\["type"\] does not fit.*approve'),
        ({"decisions": [{"type": "edit"}]}, "edited_action"),
        ({"decisions": [{"type": "edit", "edited_action": {"name": "x", "args": 1}}]}, "args"),
    ],
)
def test_a_malformed_approval_changes_nothing(saver, shop, answer, cause):
    agent = shop.agent(saver)
    say(agent, "refund")
    before = stored(saver)
    with pytest.raises(ValueError, match=cause):
        saver.answer(agent, "t", {asked(saver): answer})
    assert stored(saver) == before
    saver.answer(agent, "t", {asked(saver): APPROVE})
    assert shop.refunds == 1


@pytest.mark.skipif(not HAS_MODES, reason="an older LangChain")
def test_an_approval_for_each_call_is_checked_too(saver):
    def pay(amount: int):
        """Pay."""
        return f"paid {amount}"

    approval = HumanInTheLoopMiddleware(
        {"pay": {"allowed_decisions": ["approve", "edit"]}}, interrupt_mode="per_call"
    )
    model = calling(("pay", {"amount": 9}))
    agent = create_agent(model, [pay], middleware=[approval], checkpointer=saver)
    say(agent, "go")

    def edit(amount):
        return {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": amount}}}

    for wrong, cause in [(APPROVE, "type"), ({"type": "reject"}, "type"), (edit("x"), "amount")]:
        with pytest.raises(ValueError, match=cause):
            saver.answer(agent, "t", {asked(saver): wrong})
    assert "paid 5" in texts(saver.answer(agent, "t", {asked(saver): edit(5)})["messages"])[-2]


class Delivery(BaseModel):
    days: int
    by: date | None = None


@needs_schemas
def test_an_answer_must_fit_the_schema_of_its_question(saver):
    graph = in_a_row(ask=lambda _: {"note": interrupt("when?", response_schema=Delivery).days})
    graph = graph.compile(checkpointer=saver)
    graph.invoke(message("hi"), thread())
    before = stored(saver)
    with pytest.raises(ValueError, match=r'answer\["days"\]'):
        saver.answer(graph, "t", {asked(saver): {"days": "soon"}})
    with pytest.raises(ValueError, match=r'answer\["by"\]'):
        saver.answer(graph, "t", {asked(saver): {"days": 1, "by": "31/12/2030"}})
    assert stored(saver) == before
    assert saver.answer(graph, "t", {asked(saver): Delivery(days=3)})["note"] == 3


def test_ids_are_taken_as_people_give_them_and_nodes_get_their_config():
    saver, name, users = InMemoryCheckpointer(), uuid.uuid4(), []

    def ask(state, config):
        users.append([config["configurable"].get(one) for one in ("user_id", "tenant", "x")])
        return {"note": interrupt("?")}

    builder = in_a_row(ask=ask)
    builder.compile(checkpointer=saver).invoke(message("hi"), thread(name, user_id="ana", tenant=7))
    answers, options = {f" {asked(saver, name).upper()} ": False}, {"configurable": {"x": 1}}
    state = saver.answer(builder.compile(), name, answers, by=7, config=options)
    assert (state["note"], users) == (False, [["ana", 7, None], ["ana", 7, 1]])
    assert saver.get_thread(name).status == "finished"


def test_wrong_calls_name_their_cause(saver):
    graph = echo_graph(saver)
    with pytest.raises(ResumeError, match="never ran"):
        saver.answer(graph, "t", {"0" * 32: "yes"})
    assert saver.get_thread("t") is None
    with pytest.raises(ValueError, match="answers must be a dict"):
        saver.answer(graph, "t", "yes")
    with pytest.raises(TypeError, match="compiled graph"):
        saver.answer(graph.builder, "t", {"0" * 32: "yes"})


def test_old_questions_are_listed_and_paged_in_either_order(saver):
    graph = echo_graph(saver)
    for name in "abc":
        say(graph, "ask", thread(name))
    say(graph, "hi", thread("d"))

    def names(**options):
        return [one.thread_id for one in saver.list_threads(status="interrupted", **options)]

    assert names(older_than=timedelta(days=1)) == names(older_than="60", oldest_first=True) == []
    assert names(older_than=0) == ["c", "b", "a"]
    assert names(older_than=0, oldest_first=True) == ["a", "b", "c"]
    page = saver.list_threads(status="interrupted", oldest_first=True, limit=2)
    assert [one.thread_id for one in page] == ["a", "b"]
    assert names(oldest_first=True, before=page[-1].cursor) == ["c"]
    counts = saver.count_threads(limit=2)
    if "Cassandra" in type(saver).__name__:
        assert counts is None
    else:
        assert {k: n for k, n in counts.items() if n} == {"interrupted": 2, "finished": 1}


def test_older_than_parts_the_threads_at_that_moment(saver, monkeypatch):
    graph = echo_graph(saver)
    for name in "abc":
        say(graph, "ask", thread(name))
    moment = round(saver.get_thread("b").updated_at.timestamp() * 10**6) + 100
    monkeypatch.setattr("langgraph_nappai.checkpointer.now", lambda: moment + 3600 * 10**6)
    for options in ({}, {"limit": 5}, {"limit": 5, "oldest_first": True}):
        found = saver.list_threads(older_than=timedelta(hours=1), **options)
        assert {one.thread_id for one in found} == {"a", "b"}
