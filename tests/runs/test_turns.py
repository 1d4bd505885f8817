"""Runs on one thread take turns, with each other and with `lock`."""

import asyncio
from datetime import timedelta

import pytest

from langgraph_nappai import InMemoryChatMemory, NappaiError, ThreadBusyError
from tests.runs.support import PATIENCE, YES, Caller, message, start, still_waits, stored, turns
from tests.support.graphs import echo_graph, said, say, texts, thread


def test_a_second_run_waits_and_begins_where_the_first_ended(make_peers, caller, gate):
    one, other = make_peers()
    with gate.holding(caller.say, echo_graph(one, during=gate), "a") as first:
        second = caller.queue(echo_graph(other), message("b"))
    assert texts(first.result()["messages"]) == turns("a")
    assert texts(second.result(PATIENCE)["messages"]) == turns("a", "b")
    assert said(echo_graph(one)) == turns("a", "b")


@pytest.mark.parametrize("workers", [(0, 0, 0), (1, 2, 3)], ids=["one worker", "several"])
def test_runs_go_in_the_order_of_their_arrival(make_peers, is_async, gate, workers):
    peers, caller = make_peers(4, busy_timeout=None), Caller(is_async)
    with gate.holding(caller.say, echo_graph(peers[0], during=gate), "a"):
        waiting = [
            caller.queue(echo_graph(peers[worker]), message(text))
            for worker, text in zip(workers, "bcd", strict=True)
        ]
    for future in waiting:
        future.result(PATIENCE)
    assert said(echo_graph(peers[0])) == turns(*"abcd")


def test_every_turn_of_a_crowd_is_in_the_thread_and_its_transcript(make_peers, caller):
    memory = InMemoryChatMemory()
    graphs = [echo_graph(peer) for peer in make_peers(history=memory)]
    crowd = [start(caller.say, graphs[n % 2], str(n)) for n in range(6)]
    seen = sorted((texts(future.result(PATIENCE)["messages"]) for future in crowd), key=len)
    whole = said(graphs[0])
    assert sorted(whole[::2]) == [*"012345"]
    assert seen == [whole[: 2 * n] for n in range(1, 7)]
    assert texts(memory("t").messages) == whole == turns(*whole[::2])


async def test_tasks_of_one_event_loop_take_turns(make_peers, durability):
    graphs = [echo_graph(peer) for peer in make_peers()]
    runs = (
        graphs[n % 2].ainvoke(message(str(n)), thread(), durability=durability) for n in range(8)
    )
    await asyncio.gather(*runs)  # more than the loop has OS threads on a small machine
    whole = said(graphs[0])
    assert sorted(whole[::2]) == [*"01234567"]
    assert whole == turns(*whole[::2])


def test_a_run_on_another_thread_does_not_wait(make_saver, is_async, gate):
    saver, caller = make_saver(busy_timeout=0), Caller(is_async)
    with gate.holding(caller.say, echo_graph(saver, during=gate), "a"):
        assert texts(caller.say(echo_graph(saver), "b", thread("u"))["messages"]) == turns("b")


@pytest.mark.parametrize("busy_timeout", [0, "0.05", timedelta(milliseconds=50)], ids=str)
def test_a_run_that_gives_up_has_run_and_stored_nothing(make_peers, caller, gate, busy_timeout):
    memory, ran = InMemoryChatMemory(), []
    one, other = make_peers(busy_timeout=busy_timeout, history=memory)
    graph = echo_graph(other, during=lambda: ran.append(True))
    with gate.holding(caller.say, echo_graph(one, during=gate), "a") as first:
        refusal = start(caller.say, graph, "b", thread(user_id="bo")).exception(PATIENCE / 2)
    first.result()
    assert isinstance(refusal, ThreadBusyError)
    assert isinstance(refusal, NappaiError)
    assert isinstance(refusal, TimeoutError)
    assert not ran
    assert said(graph) == texts(memory("t").messages) == turns("a")
    assert other.get_thread("t").status == "finished"
    assert other.list_threads(filter={"user_id": "bo"}) == []
    caller.say(graph, "c")  # it has left no place in the queue that would hold this up
    assert said(graph) == turns("a", "c")


def test_a_bad_busy_timeout_is_refused(make_saver):
    make_saver(busy_timeout=1)
    for bad in (-1, "soon", float("nan"), timedelta(seconds=-1), [1]):
        with pytest.raises((TypeError, ValueError), match="busy_timeout"):
            make_saver(busy_timeout=bad)


async def test_a_run_that_is_cancelled_while_it_waits_holds_up_nobody(make_peers, gate):
    one, other = make_peers()
    graph = echo_graph(other)
    with gate.holding(say, echo_graph(one, during=gate), "a"):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(graph.ainvoke(message("b"), thread()), 0.2)
        with pytest.raises(ThreadBusyError):  # nor has it freed the first run's thread
            async with other.alock("t", timeout=0):
                pass
    await graph.ainvoke(message("c"), thread())
    assert said(graph) == turns("a", "c")


def test_lock_waits_for_a_run_and_gives_the_thread_as_the_run_left_it(make_peers, caller, gate):
    def look(timeout):
        with other.lock("t", timeout=timeout) as now:
            return now.status

    async def alook(seconds):
        async with other.alock("t", timeout=seconds) as now:
            return now.status

    def status(timeout):
        return asyncio.run(alook(timeout)) if caller.is_async else look(timeout)

    one, other = make_peers()
    with gate.holding(caller.say, echo_graph(one, during=gate), "ask"):
        with pytest.raises(ThreadBusyError):
            status(0)
        waiting = start(status, None)
        assert still_waits(waiting)
    assert waiting.result(PATIENCE) == "interrupted"


def test_a_lock_keeps_out_other_workers_before_and_after_its_own_runs(make_worker):
    holder, other = make_worker(), make_worker(busy_timeout=0)
    with holder.lock("t"):
        for text in "ab":
            before = stored(other)
            assert isinstance(start(say, echo_graph(other), "no").exception(), ThreadBusyError)
            assert stored(other) == before
            say(echo_graph(holder), text)
    say(echo_graph(other), "c")
    assert said(echo_graph(holder)) == turns(*"abc")


def test_runs_use_their_checkpointers_lock_one_at_a_time(saver, caller, gate):
    with saver.lock("t"):
        with gate.holding(caller.say, echo_graph(saver, during=gate), "a"):
            second = caller.queue(echo_graph(saver), message("b"))
        second.result(PATIENCE)
        assert saver.get_thread("t").locked
    assert not saver.get_thread("t").locked
    assert said(echo_graph(saver)) == turns("a", "b")


def test_a_thread_compares_equal_under_the_lock_until_it_moves(make_peers, caller):
    one, other = make_peers()
    caller.say(echo_graph(one), "ask")
    waiting = one.get_thread("t")
    with other.lock("t") as now:
        assert now == waiting
        caller.invoke(echo_graph(other), YES, waiting.config)
    with one.lock("t") as now:
        assert now != waiting
        assert now.status == "finished"
