"""If a release of LangGraph hides its loop from us, each write is still safe by itself."""

import pytest

from langgraph_nappai import InMemoryChatMemory, ThreadBusyError, ThreadDeletedError
from tests.runs.support import PATIENCE, YES, questions, start, stored, turns
from tests.support.faults import hidden_loop
from tests.support.graphs import echo_graph, said, texts


def test_a_graph_still_runs_pauses_and_resumes(make_peers, caller):
    def left():
        found = other.get_thread("t")
        assert not found.locked
        return found.status

    memory = InMemoryChatMemory()
    one, other = make_peers(history=memory)
    with hidden_loop():
        caller.say(echo_graph(one), "a")
        assert left() == "finished"
        caller.say(echo_graph(one), "ask")
        assert (left(), questions(other)) == ("interrupted", ["may I?"])
        caller.invoke(echo_graph(other), YES)
        assert left() == "finished"
        assert texts(memory("t").messages) == [*turns("a"), "ask", "re: yes"]
        with pytest.raises(RuntimeError, match="the node failed"):
            caller.say(echo_graph(one), "fail")
        assert left() == "error"
        assert said(echo_graph(other)) == [*turns("a"), "ask", "re: yes", "fail"]


def test_its_writes_do_not_land_beside_another_callers_run(make_peers, caller, gate):
    one, other = make_peers(busy_timeout=0)
    with gate.holding(caller.say, echo_graph(one, during=gate), "a") as run, hidden_loop():
        refusal = start(caller.say, echo_graph(other), "hidden").exception(PATIENCE)
    run.result()
    assert isinstance(refusal, ThreadBusyError)
    assert said(echo_graph(other)) == turns("a")
    assert "hidden" not in repr(list(other.list(None)))


def test_it_does_not_replace_a_turn_that_passed_meanwhile(make_peers, caller, gate):
    one, other = make_peers(busy_timeout=0)
    caller.say(echo_graph(one), "a")
    with hidden_loop(), gate.holding(caller.say, echo_graph(one, during=gate), "b") as slow:
        quick = start(caller.say, echo_graph(other), "c")
        quick.exception(PATIENCE)
    # Either may be refused, as nothing tells who began first.
    returned = [text for text, run in (("b", slow), ("c", quick)) if not run.exception()]
    assert returned
    assert {type(run.exception()) for run in (slow, quick)} <= {type(None), ThreadBusyError}
    assert set(turns("a", *returned)) <= set(said(echo_graph(one)))


def test_a_deleted_thread_stays_deleted(make_peers, caller, gate):
    memory = InMemoryChatMemory()
    one, other = make_peers(history=memory)
    caller.say(echo_graph(one), "a")
    with hidden_loop(), gate.holding(caller.say, echo_graph(one, during=gate), "b") as run:
        other.delete_thread("t")
    assert isinstance(run.exception(), ThreadDeletedError)
    assert stored(one) == stored(other) == (None, {})
    assert memory("t").messages == []
