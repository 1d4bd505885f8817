"""A run stops halfway, and another worker goes on while the first one's writes still arrive."""

import contextlib
import threading

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_nappai import InMemoryChatMemory, StorageError
from langgraph_nappai.core.steps import run
from langgraph_nappai.history import rows
from langgraph_nappai.history.backend import Change
from tests.support.faults import cut_off, outage, postpone_retries, shorten_holds, timing_out
from tests.support.graphs import said, say, texts, thread

FIRST = [("ai", "a"), AIMessage("a", id="a")]


@pytest.fixture(autouse=True)
def no_timer(monkeypatch):
    """Each test flushes at the worst moment for the timer to do so."""
    postpone_retries(monkeypatch)
    shorten_holds(monkeypatch, 2)


@pytest.fixture
def memory():
    return InMemoryChatMemory()


@pytest.fixture
def worker(make_worker, memory):
    return lambda: make_worker(history=memory)


def side_by_side(saver, **nodes):
    """Each node answers with what its function returns."""
    builder = StateGraph(MessagesState)
    for name, answer in nodes.items():
        builder.add_node(name, lambda state, answer=answer: {"messages": [answer()]})
        builder.add_edge(START, name)
    return builder.compile(checkpointer=saver)


def wait_for_tasks(saver, count):
    """Until that many tasks have stored a message after the latest checkpoint."""
    while (
        sum(name == "messages" for _, name, _ in saver.get_tuple(thread()).pending_writes) < count
    ):
        threading.Event().wait(0.01)


def stop_halfway(saver, first, before_failing=lambda: None):
    """Leaves a step in which one task has written `first`, and the other has failed."""

    def fail():
        wait_for_tasks(saver, 1)
        before_failing()
        raise RuntimeError("the node failed")

    with pytest.raises((RuntimeError, StorageError)):
        say(side_by_side(saver, a=lambda: first, b=fail), "one", durability="sync")


def resume(saver, meanwhile):
    graph = side_by_side(saver, a=lambda: "unused", b=lambda: meanwhile() or ("ai", "b"))
    graph.invoke(None, thread(), durability="sync")


def assert_conversation(worker, memory, expected):
    history = memory("t")
    assert texts(history.messages) == texts(history.recent()) == texts(history.page()) == expected
    graph = side_by_side(worker(), a=lambda: ("ai", "re: two"))
    assert said(graph) == expected
    assert texts(say(graph, "two")["messages"]) == [*expected, "two", "re: two"]
    assert texts(history.messages) == [*expected, "two", "re: two"]


def test_a_turn_that_a_fork_replaced_during_an_outage_is_still_mirrored(worker, memory):
    saver = worker()
    graph = side_by_side(saver, a=lambda: ("ai", "a"))
    say(graph, "one")
    first = graph.get_state(thread()).config
    with outage(memory):
        for text, config in [("two", thread()), ("edited", first)]:
            with saver.lock("t"):
                say(graph, text, config)
    worker().get_tuple(thread())
    assert texts(memory("t").messages) == ["one", "a", "two", "a", "edited", "a"]
    assert texts(memory("t").page()) == ["one", "a", "edited", "a"]


def test_a_reader_leaves_the_transcript_to_a_new_holder(worker, memory):
    old, reader = worker(), worker()
    say(side_by_side(old, a=lambda: ("ai", "a")), "one")
    with outage(memory), old.lock("t"):
        say(side_by_side(old, a=lambda: ("ai", "a")), "more")
    with worker().lock("t"):
        assert said(side_by_side(reader, a=str)) == ["one", "a", "more", "a"]
        reader.close()
    old.flush()
    assert_conversation(worker, memory, ["one", "a", "more", "a"])


def test_a_new_message_drops_what_a_dead_workers_task_wrote(worker, memory):
    stop_halfway(worker(), ("ai", "a"))
    say(side_by_side(worker(), a=lambda: ("ai", "c")), "instead")
    assert_conversation(worker, memory, ["one", "instead", "c"])


def test_a_message_that_has_two_rows_is_read_once(worker, memory):
    say(side_by_side(worker(), a=lambda: ("ai", "a")), "one")
    session = memory("t").session
    row, _ = run(session.rows())
    earlier = rows.row_id(row.id.time - 1, rows.BY_GRAPH << 48 | row.id.node)
    run(session.write(Change([row._replace(id=earlier)])))
    assert len(run(session.rows())) == 3
    assert_conversation(worker, memory, ["one", "a"])


def test_a_step_that_is_replayed_shows_its_messages_once(worker, memory):
    saver = worker()
    stop_halfway(saver, ("ai", "a"))
    saver.flush()
    graph = side_by_side(saver, a=lambda: ("ai", "a"), b=lambda: ("ai", "b"))
    graph.invoke(None, graph.get_state(thread()).config)
    assert texts(memory("t").page()) == texts(memory("t").recent()) == ["one", "a", "b"]


def test_a_clear_just_after_a_run_stopped_leaves_nothing(worker, memory):
    saver = worker()
    stop_halfway(saver, ("ai", "a"))
    memory("t").clear()
    saver.flush()
    assert_conversation(worker, memory, [])


def test_a_clear_in_mid_run_is_not_undone_by_a_reader(worker, memory):
    def answer():
        memory("t").clear()
        worker().get_tuple(thread())
        return "ai", "after the clear"

    saver = worker()
    say(side_by_side(saver, a=lambda: ("ai", "a secret")), "one")
    say(side_by_side(saver, a=answer), "more", durability="sync")
    left = texts(memory("t").messages)
    assert left == ["more", "after the clear"]  # as if the clear had come before the turn
    assert_conversation(worker, memory, left)


@pytest.mark.parametrize("order", ["abc", "bac"])
def test_tasks_that_finish_one_by_one_lose_no_message(make_saver, memory, order):
    saver = make_saver(history=memory)
    done = {name: threading.Event() for name in order}

    def node(place):
        if place:
            done[order[place - 1]].wait()
            wait_for_tasks(saver, place)
            saver.flush()
        done[order[place]].set()
        return AIMessage(order[place], id=order[place])

    graph = side_by_side(saver, **{name: lambda n=n: node(n) for n, name in enumerate(order)})
    say(graph, "one", durability="sync")
    assert sorted(texts(memory("t").messages)) == ["a", "b", "c", "one"]
    assert said(graph) == ["one", "a", "b", "c"]


def fail_to_store_an_answer(saver, stack):
    """Returns a call that makes the writes land which timed out from that answer on."""
    answered = []
    land = stack.enter_context(timing_out(saver, lambda: bool(answered)))
    graph = side_by_side(saver, a=lambda: answered.append(True) or ("ai", "late"))
    with pytest.raises(StorageError):
        say(graph, "one", durability="sync")
    return land


@pytest.mark.parametrize("looks", ["the old holder", "the new holder", "a third worker"])
def test_a_checkpoint_that_lands_after_the_handover_is_not_mirrored(worker, memory, looks):
    old, new = worker(), worker()

    def answer():
        stack.close()
        land()
        if looks == "the old holder":
            with pytest.raises(StorageError, match="locked"):
                old.flush()
        else:
            (new if looks == "the new holder" else worker()).get_tuple(thread())
        return "ai", "in time"

    with contextlib.ExitStack() as stack:
        land = fail_to_store_an_answer(old, stack)
        side_by_side(new, a=answer).invoke(None, thread(), durability="sync")
    old.flush()
    assert_conversation(worker, memory, ["one", "in time"])


def test_a_voided_checkpoint_stays_out_of_a_transcript_that_is_two_holders_behind(worker, memory):
    old, new = worker(), worker()
    graph = side_by_side(new, a=lambda: ("ai", "in time"))
    with contextlib.ExitStack() as stack:
        land = fail_to_store_an_answer(old, stack)
        with outage(memory):
            for given in (None, {"messages": ["more"]}):
                graph.invoke(given, thread(), durability="sync")
                land()
    worker().get_tuple(thread())
    assert_conversation(worker, memory, ["one", "in time", "more", "in time"])


@pytest.mark.parametrize("first", FIRST, ids=["pair", "with id"])
@pytest.mark.parametrize("hold", ["given up", "lost"])
def test_a_finished_tasks_message_is_mirrored_once_the_thread_goes_on(worker, memory, hold, first):
    old, new = worker(), worker()
    with contextlib.ExitStack() as stack:

        def lose_hold():
            if hold == "lost":
                stack.enter_context(cut_off(old))

        stop_halfway(old, first, lose_hold)
        assert "a" not in texts(memory("t").messages)
        resume(new, lambda: None)
    old.flush()
    assert len(run(memory("t").session.rows())) == 3
    assert_conversation(worker, memory, ["one", "a", "b"])


@pytest.mark.parametrize("first", FIRST, ids=["pair", "with id"])
def test_rows_that_land_after_the_next_turn_change_nothing(worker, memory, first):
    old = worker()
    with timing_out(memory) as land:
        say(side_by_side(old, a=lambda: first), "one")
    say(side_by_side(worker(), a=lambda: ("ai", "c")), "more")
    land()
    old.flush()
    assert len(run(memory("t").session.rows())) == 4
    assert_conversation(worker, memory, ["one", "a", "more", "c"])


def test_a_worker_that_could_not_note_what_it_had_mirrored_doubles_nothing(worker, memory):
    old = worker()
    with timing_out(old, lambda: bool(memory("t").messages)):
        say(side_by_side(old, a=lambda: ("ai", "a")), "one")
        say(side_by_side(worker(), a=lambda: ("ai", "b")), "more")
    assert len(run(memory("t").session.rows())) == 4
    assert_conversation(worker, memory, ["one", "a", "more", "b"])
