"""A resume answers only the question that it was given for, or is refused before anything runs."""

import pytest
from langgraph.errors import EmptyInputError
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_nappai import InMemoryChatMemory, NappaiError, ResumeError
from tests.runs.support import (
    PATIENCE,
    YES,
    Caller,
    Chat,
    asks,
    in_a_row,
    questions,
    says,
    side_by_side,
    stored,
    turns,
)
from tests.support.graphs import echo_graph, said, say, texts, thread


def answer_to(asked):
    return Command(resume={asked.id: "yes"})


@pytest.mark.parametrize("by_id", [False, True], ids=["no id", "by id"])
@pytest.mark.parametrize("then", ["the end", "next node asks", "same node asks"])
def test_a_double_click_pays_once_and_answers_nothing_else(make_peers, caller, gate, then, by_id):
    def pay(state):
        paid.append(interrupt("pay?"))
        gate()
        if then == "same node asks":
            interrupt("again?")

    after = asks("again?") if then == "next node asks" else says("done")
    paid, (one, other) = [], make_peers()
    builder = in_a_row(pay=pay, after=after)
    [asked] = caller.say(builder.compile(one), "hi")["__interrupt__"]
    click = answer_to(asked) if by_id else YES
    with gate.holding(caller.invoke, builder.compile(one), click) as first:
        second = caller.queue(builder.compile(other), click)
    first.result()
    assert isinstance(second.exception(PATIENCE), ResumeError)
    assert paid == ["yes"]
    assert questions(other) == ([] if then == "the end" else ["again?"])
    assert other.get_thread("t").status == ("finished" if then == "the end" else "interrupted")


def test_an_answer_that_came_before_its_question_is_refused(make_peers, caller, gate):
    one, other = make_peers()
    with gate.holding(caller.say, echo_graph(one, during=gate), "ask"):
        early = caller.queue(echo_graph(other), YES)
    assert isinstance(early.exception(PATIENCE), ResumeError)
    assert questions(other) == ["may I?"]
    assert texts(caller.invoke(echo_graph(other), YES)["messages"]) == ["ask", "re: yes"]


def test_an_answer_that_waited_goes_on_if_its_question_still_waits(make_peers, caller, gate):
    def slow(state):
        interrupt("slow?")
        gate()

    builder = side_by_side(slow=slow, quick=asks("quick?"))
    one, other = (builder.compile(peer) for peer in make_peers())
    asked = {found.value: found for found in caller.say(one, "hi")["__interrupt__"]}
    with gate.holding(caller.invoke, one, answer_to(asked["slow?"])):
        second = caller.queue(other, answer_to(asked["quick?"]))
    assert texts(second.result(PATIENCE)["messages"]) == ["hi", "yes"]
    assert one.checkpointer.get_thread("t").status == "finished"


@pytest.mark.parametrize("given", [YES, None], ids=["an answer", "None"])
def test_a_resume_that_waited_for_a_lock_goes_on_if_nothing_moved(make_worker, given):
    builder = in_a_row(step=asks("may I?") if given else says("yes"))
    holder, other = make_worker(), builder.compile(make_worker())
    say(other, "hi", interrupt_before=None if given else ["step"])
    with holder.lock("t"):
        waiting = Caller(False).queue(other, given)
        holder.update_thread("t", {"title": "which is no move"})
    assert texts(waiting.result(PATIENCE)["messages"]) == ["hi", "yes"]


def test_a_second_go_ahead_does_not_pass_the_next_breakpoint(make_peers, caller, gate):
    builder = in_a_row(check=gate, pay=says("paid"))
    one, other = (builder.compile(peer, interrupt_before="*") for peer in make_peers())
    caller.say(one, "hi")
    with gate.holding(caller.invoke, one, None):
        second = caller.queue(other, None)
    assert isinstance(second.exception(PATIENCE), ResumeError)
    assert said(other) == ["hi"]
    assert other.checkpointer.get_thread("t").status == "paused"
    assert texts(caller.invoke(other, None)["messages"]) == ["hi", "paid"]


@pytest.mark.parametrize("past", ["never used", "deleted", "only its transcript"])
def test_an_answer_to_a_thread_without_checkpoints_is_refused(make_saver, caller, past):
    memory, ran = InMemoryChatMemory(), []
    saver = make_saver(history=memory if past == "only its transcript" else None)
    if past != "never used":
        caller.say(echo_graph(saver), "ask")
        saver.delete_thread("t") if past == "deleted" else saver.prune(["t"], strategy="delete")
    graph = echo_graph(saver, during=lambda: ran.append(True))
    with pytest.raises(ResumeError) as refusal:
        caller.invoke(graph, YES)
    assert isinstance(refusal.value, NappaiError)
    assert not ran
    assert saver.list_threads() == []
    assert texts(memory("t").messages) == (["ask"] if past == "only its transcript" else [])


def test_an_unknown_thread_with_history_refuses_an_answer_and_has_no_input(make_saver, is_async):
    saver, caller = make_saver(history=InMemoryChatMemory()), Caller(is_async)
    with pytest.raises(ResumeError):
        caller.invoke(echo_graph(saver), YES)
    with pytest.raises(EmptyInputError):
        caller.invoke(echo_graph(saver), None)
    assert stored(saver) == (None, {})


def test_a_late_answer_to_a_finished_thread_does_nothing(saver, caller):
    graph = echo_graph(saver)
    [asked] = caller.say(graph, "ask")["__interrupt__"]
    caller.invoke(graph, YES)
    for late in (Command(resume="no"), Command(resume={asked.id: "no"})):
        assert texts(caller.invoke(graph, late)["messages"]) == ["ask", "re: yes"]
        assert saver.get_thread("t").status == "finished"
    caller.say(graph, "ask")
    assert questions(saver) == ["may I?"]


@pytest.mark.parametrize("status", ["interrupted", "paused"])
def test_an_answer_whose_id_no_longer_waits_is_refused(saver, caller, status):
    builder = in_a_row(ask=asks("may I?"), pay=asks("pay?") if status != "paused" else says("paid"))
    graph = builder.compile(saver, interrupt_before=["pay"] if status == "paused" else None)
    [asked] = caller.say(graph, "hi")["__interrupt__"]
    caller.invoke(graph, answer_to(asked))
    before = stored(saver)
    with pytest.raises(ResumeError):
        caller.invoke(graph, answer_to(asked))
    assert stored(saver) == before
    assert saver.get_thread("t").status == status


def test_answers_by_id_go_on_if_one_of_them_waits(saver, is_async):
    graph, caller = in_a_row(ask=asks("may I?"), pay=asks("pay?")).compile(saver), Caller(is_async)
    [old] = caller.say(graph, "hi")["__interrupt__"]
    [new] = caller.invoke(graph, answer_to(old))["__interrupt__"]
    state = caller.invoke(graph, Command(resume={old.id: "no", new.id: "pay"}))
    assert texts(state["messages"]) == ["hi", "yes", "pay"]


def at_a_question(name, saver):
    return in_a_row(**{name: asks("may I?")}).compile(saver)


def in_a_subgraph(name, saver):
    return in_a_row(team=at_a_question(name, None)).compile(saver)


def at_a_send(name, saver):
    builder = StateGraph(Chat).add_node(name, asks("may I?"))
    return builder.add_conditional_edges(START, lambda state: [Send(name, state)]).compile(saver)


def at_a_join(name, saver):
    builder = side_by_side(left=lambda _: None, right=lambda _: None)
    return builder.add_node(name, asks("may I?")).add_edge(["left", "right"], name).compile(saver)


def at_a_breakpoint(name, saver):
    return in_a_row(**{name: says("yes")}).compile(saver, interrupt_before=[name])


@pytest.mark.parametrize(
    "build", [at_a_question, in_a_subgraph, at_a_send, at_a_join, at_a_breakpoint]
)
def test_a_resume_at_a_node_that_the_graph_lacks_is_refused(saver, caller, build):
    old, new = build("countersign", saver), build("approve", saver)
    caller.say(old, "hi")
    before = stored(saver)
    for given in (YES, None):
        with pytest.raises(ResumeError, match="countersign"):
            caller.invoke(new, given)
        assert stored(saver) == before
    state = caller.invoke(old, None if build is at_a_breakpoint else YES)
    assert texts(state["messages"]) == ["hi", "yes"]


def test_a_node_that_is_gone_stops_neither_a_new_message_nor_a_later_question(saver, is_async):
    caller = Caller(is_async)
    caller.say(at_a_question("countersign", saver), "hi")
    graph = echo_graph(saver)
    caller.say(graph, "a")
    caller.say(graph, "ask")
    caller.invoke(graph, YES, thread())
    assert said(graph) == ["hi", *turns("a"), "ask", "re: yes"]
