"""A run stops halfway, and another worker goes on while the first one's writes still arrive."""

import contextlib
import threading

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_nappai import InMemoryChatMemory, StorageError
from langgraph_nappai.checkpoint import lease
from langgraph_nappai.core.steps import run
from langgraph_nappai.format.layout import MIRRORED, RECORD
from langgraph_nappai.history import rows
from langgraph_nappai.history.backend import Change
from langgraph_nappai.mirror import backlog
from tests.support.faults import outage
from tests.support.graphs import said, say, texts, thread

FIRST = [("ai", "a"), AIMessage("a", id="a")]


@pytest.fixture(autouse=True)
def no_timer(monkeypatch):
    """Each test flushes at the worst moment for the timer to do so."""
    monkeypatch.setattr(backlog, "FIRST_PAUSE", 600)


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


@contextlib.contextmanager
def timing_out(backend, is_slow):
    """The writes that `is_slow` picks fail, and land only when the yielded function is called."""
    write, held = backend.write, []

    def send(name, changes):
        if not is_slow(changes):
            return (yield from write(name, changes))
        held.append((name, changes))
        raise StorageError("the write timed out")

    def land(without=None):
        for name, changes in held:
            run(write(name, without_part(changes, without) if without else changes))

    backend.write = send
    try:
        yield land
    finally:
        del backend.write
    assert held


def without_part(changes, part):
    return [change for change in changes if getattr(change, "part", None) != part]


def assert_conversation(worker, memory, expected):
    history = memory("t")
    assert texts(history.messages) == texts(history.recent()) == texts(history.page()) == expected
    graph = side_by_side(worker(), a=lambda: ("ai", "re: two"))
    assert said(graph) == expected
    assert texts(say(graph, "two")["messages"]) == [*expected, "two", "re: two"]
    assert texts(history.messages) == [*expected, "two", "re: two"]


@pytest.mark.parametrize("looks", ["the old holder", "the new holder", "a third worker"])
def test_a_checkpoint_that_lands_after_the_handover_is_not_mirrored(worker, memory, looks):
    old, new, answered = worker(), worker(), []

    def is_slow(changes):
        return bool(answered)

    with timing_out(old._threads.backend, is_slow) as land:
        graph = side_by_side(old, a=lambda: answered.append(True) or ("ai", "late"))
        with old.lock("t"), pytest.raises(StorageError):
            say(graph, "one", durability="sync")

    def answer():
        land()
        if looks == "the old holder":
            with contextlib.suppress(StorageError):
                old.flush()
        else:
            (new if looks == "the new holder" else worker()).get_tuple(thread())
        return "ai", "in time"

    with new.lock("t"):
        side_by_side(new, a=answer).invoke(None, thread(), durability="sync")
    old.flush()
    assert_conversation(worker, memory, ["one", "in time"])


def test_a_voided_checkpoint_stays_out_of_a_transcript_that_is_two_holders_behind(worker, memory):
    old, answered = worker(), []
    graph = side_by_side(old, a=lambda: answered.append(True) or ("ai", "late"))
    slow = timing_out(old._threads.backend, lambda changes: bool(answered))
    with slow as land, old.lock("t"), pytest.raises(StorageError):
        say(graph, "one", durability="sync")
    new = worker()
    graph = side_by_side(new, a=lambda: ("ai", "in time"))
    with outage(memory):
        for given in (None, {"messages": ["more"]}):
            with new.lock("t"):
                graph.invoke(given, thread(), durability="sync")
            land()
    worker().get_tuple(thread())
    assert_conversation(worker, memory, ["one", "in time", "more", "in time"])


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


@pytest.mark.parametrize("first", FIRST, ids=["pair", "with id"])
@pytest.mark.parametrize("lock", ["released", "lost", "never taken"])
def test_a_finished_tasks_message_is_mirrored_once(worker, memory, monkeypatch, lock, first):
    monkeypatch.setattr(lease, "LEASE", 3)
    old, new, taken = worker(), worker(), contextlib.ExitStack()

    def lose_lock():
        with monkeypatch.context() as patch:
            patch.setattr(old._threads.backend, "swap_lease", unreachable)
            taken.enter_context(new.lock("t"))

    def unreachable(*arguments):
        raise StorageError("the database is down")

    def flush():
        with contextlib.nullcontext() if lock == "never taken" else pytest.raises(StorageError):
            old.flush()
        threading.Event().wait(new._threads.backend.header_validity)

    with taken:
        if lock == "lost":
            with pytest.raises(StorageError, match="could not be renewed"), old.lock("t"):
                stop_halfway(old, first, lose_lock)
        elif lock == "released":
            with old.lock("t"):
                stop_halfway(old, first)
            taken.enter_context(new.lock("t"))
        else:
            stop_halfway(old, first)
        resume(new, flush)
    assert len(run(memory("t").session.rows())) == 3
    assert_conversation(worker, memory, ["one", "a", "b"])


def test_a_tasks_writes_that_land_while_the_same_worker_redoes_it_are_not_mirrored(worker, memory):
    saver, answered = worker(), []
    graph = side_by_side(saver, a=lambda: answered.append(True) or ("ai", "late"))
    slow = timing_out(saver._threads.backend, lambda changes: bool(answered))
    with slow as land, saver.lock("t"), pytest.raises(StorageError):
        say(graph, "one", durability="sync")

    def answer():
        land(without=RECORD)
        saver.flush()
        return "ai", "in time"

    with saver.lock("t"):
        side_by_side(saver, a=answer).invoke(None, thread(), durability="sync")
    assert_conversation(worker, memory, ["one", "in time"])


def test_a_tasks_message_is_mirrored_once_the_lock_is_free(worker, memory):
    old = worker()
    with old.lock("t"):
        stop_halfway(old, ("ai", "a"))
    with worker().lock("t"):
        with pytest.raises(StorageError, match="passed to another worker"):
            old.flush()
        assert texts(memory("t").messages) == ["one"]
    old.flush()
    assert texts(memory("t").messages) == ["one", "a"]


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


def test_a_reader_mirrors_what_the_present_holder_has_stored(worker, memory):
    holder, seen = worker(), []

    def answer():
        worker().get_tuple(thread())
        seen.extend(run(memory("t").session.rows()))
        return "ai", "a"

    with holder.lock("t"):
        say(side_by_side(holder, a=answer), "one", durability="sync")
    assert len(seen) == 1
    assert_conversation(worker, memory, ["one", "a"])


@pytest.mark.parametrize("first", FIRST, ids=["pair", "with id"])
@pytest.mark.parametrize("goes_on", ["resumed", "with a new message"])
def test_a_tasks_row_that_lands_after_the_next_turn_changes_nothing(worker, memory, first, goes_on):
    old = worker()
    stop_halfway(old, first)
    with timing_out(memory.backend, lambda change: True) as land, pytest.raises(StorageError):
        old.flush()
    if goes_on == "resumed":
        resume(worker(), lambda: None)
        expected = ["one", "a", "b"]
    else:
        say(side_by_side(worker(), a=lambda: ("ai", "c")), "instead")
        expected = ["one", "instead", "c"]
    land()
    old.flush()
    assert texts(memory("t").messages).count("a") == 1
    assert texts(memory("t").page()) == said(side_by_side(worker(), a=str)) == expected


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
    assert left in ([], ["after the clear"])
    assert_conversation(worker, memory, left)


def test_a_row_that_failed_is_not_sent_again_after_another_worker_went_on(worker, memory):
    old = worker()
    stop_halfway(old, ("ai", "a"))
    with timing_out(memory.backend, lambda change: True), pytest.raises(StorageError):
        old.flush()
    resume(worker(), lambda: None)
    old.flush()
    old.get_tuple(thread())
    assert_conversation(worker, memory, ["one", "a", "b"])


def test_a_run_is_resumed_though_its_worker_could_not_note_what_it_had_mirrored(worker, memory):
    old = worker()
    stop_halfway(old, ("ai", "a"))

    def is_slow(changes):
        return without_part(changes, MIRRORED) != changes and len(memory("t").messages) == 2

    with timing_out(old._threads.backend, is_slow), pytest.raises(StorageError):
        old.flush()
    resume(worker(), lambda: None)
    assert_conversation(worker, memory, ["one", "a", "b"])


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
