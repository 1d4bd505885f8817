"""Several workers on one thread, with clocks that disagree and requests that cross."""

import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.types import Command

from langgraph_nappai import (
    InMemoryCheckpointer,
    StorageError,
    ThreadBusyError,
    ThreadDeletedError,
    copy_threads,
)
from langgraph_nappai.backends.cassandra.connection import schema
from langgraph_nappai.backends.stored.rows import CLAIMS
from tests.support import faults
from tests.support.faults import outage
from tests.support.graphs import CHANNELS, echo_graph, put, said, say, texts, thread
from tests.support.model import Shop, approval
from tests.support.tables import clock_off_by

LONG = "x" * 1000


@pytest.mark.parametrize("options", [{}, {"keep_last": 2}, {"ttl": 3600}], ids=str)
@pytest.mark.parametrize("kind", CHANNELS)
def test_workers_take_turns_though_their_clocks_disagree(worker, kind, options):
    graphs, expected = [echo_graph(worker(**options), kind) for _ in range(2)], []
    for turn in range(10):
        with clock_off_by((300, -300)[turn % 2]):
            say(graphs[turn % 2], f"{turn}{LONG}")
            say(graphs[turn % 2], "ask")
        with clock_off_by((-300, 300)[turn % 2]):
            graphs[1 - turn % 2].invoke(Command(resume="yes"), thread())
        expected += [f"{turn}{LONG}", f"re: {turn}{LONG}", "ask", "re: yes"]
    assert [said(graph) for graph in (*graphs, echo_graph(worker(**options), kind))] == [
        expected
    ] * 3


@pytest.mark.parametrize("skew", [-300, 300])
def test_deletes_and_named_states_do_not_rest_on_clocks(worker, skew):
    one, other = worker(), worker()
    for turn in range(3):
        say(echo_graph(one), "old")
        for scope in ({"thread_id": "t"}, {}):
            one.save("old", "k", **scope)
            with clock_off_by(skew):
                other.clear("k", **scope)
            assert one.list_keys(**scope) == []
            one.save("new", "k", **scope)
            assert other.load("k", **scope).state == "new"
        with clock_off_by(skew):
            other.delete_thread("t")
        assert said(echo_graph(one)) == one.list_keys(thread_id="t") == []
        with clock_off_by(-skew * (turn % 2)):
            say(echo_graph(one), "new")
        assert said(echo_graph(other)) == ["new", "re: new"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_another_workers_delete_stops_a_run_and_its_transcript(
    worker, on_cassandra, cassandra, prefix, durability
):
    memory = on_cassandra.memory()
    one, other = worker(history=memory), worker(history=memory)
    say(echo_graph(one), "earlier")
    graph = echo_graph(one, during=lambda: other.delete_thread("t"))
    with pytest.raises(ThreadDeletedError):
        say(graph, "ask", thread(run_id="r"), durability=durability)
    assert [row.part for row in cassandra.rows(f"{prefix}_rows")] == ["epoch"]
    assert cassandra.rows(f"{prefix}_threads") == memory("t").messages == []
    assert "t" not in [row.member for row in cassandra.rows(f"{prefix}_index")]


@pytest.mark.parametrize("kind", CHANNELS)
def test_pruning_under_a_running_graph(worker, kind):
    graph, pruner, done = echo_graph(worker(), kind), worker(), threading.Event()

    def prune():
        reader, reads = echo_graph(pruner, kind), 0
        while not done.is_set():
            pruner.prune(["t"])
            stored = len(acknowledged)
            seen = said(reader)
            assert seen == expected[: max(len(seen), 2 * stored)]
            reads += stored > 0
        return reads

    expected = [f"{lead}{turn}{LONG}" for turn in range(40) for lead in ("", "re: ")]
    acknowledged = []
    with ThreadPoolExecutor() as pool:
        pruning = pool.submit(prune)
        try:
            for text in expected[::2]:
                say(graph, text)
                acknowledged.append(text)
        finally:
            done.set()
        assert pruning.result() > 0
    assert said(echo_graph(worker(), kind)) == expected


def test_workers_share_a_thread_and_its_transcript(worker, on_cassandra):
    memory, shop = on_cassandra.memory(), Shop()
    savers = [worker(history=memory) for _ in range(2)]
    one, other = (shop.agent(saver) for saver in savers)
    one.invoke({"messages": [HumanMessage("refund", id="r")]}, thread())
    [waiting] = savers[1].list_threads(status="interrupted")
    other.invoke(approval(waiting), waiting.config)
    one.update_state(thread(), {"messages": [RemoveMessage("r")]}, "model")
    memory("t").add_ai_message("a notice")
    say(other, "two")
    rest = ["calling refund", "refunded", "re: refunded", "a notice", "two", "re: two"]
    assert said(one) == said(shop.agent(worker(history=memory))) == rest
    assert texts(memory("t").messages) == ["refund", *rest]
    memory("t").clear()
    assert said(shop.agent(worker(history=memory))) == []


def test_a_backlog_outlives_its_worker(worker, on_cassandra):
    memory = on_cassandra.memory()
    dying = worker(history=memory, keep_last=1)
    say(echo_graph(dying), "one")
    with outage(memory):
        say(echo_graph(dying), "two")
        with pytest.raises(StorageError):
            dying.close()
    graphs = [echo_graph(worker(history=memory)) for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        states = list(pool.map(said, graphs))
    assert states == [texts(memory("t").messages)] * 4 == [["one", "re: one", "two", "re: two"]] * 4


def test_history_can_be_added_to_threads_that_exist(worker, on_cassandra):
    memory = on_cassandra.memory()
    say(echo_graph(worker()), "one")
    say(echo_graph(worker(history=memory)), "two")
    assert texts(memory("t").messages) == ["one", "re: one", "two", "re: two"]


def test_a_durable_checkpoint_remembers_what_an_append_only_history_cannot(worker, tmp_path):
    from langchain_community.chat_message_histories import FileChatMessageHistory

    def graph():
        return echo_graph(worker(history=lambda id: FileChatMessageHistory(str(tmp_path / id))))

    graph().invoke({"messages": [HumanMessage("one", id="1")]}, thread())
    say(graph(), "two")
    graph().update_state(thread(), {"messages": [RemoveMessage("re-1"), HumanMessage("1", id="1")]})
    assert said(graph()) == ["1", "two", "re: two"]


def test_two_workers_that_approve_at_once_run_the_tool_once(worker):
    shop, start, savers = Shop(), threading.Barrier(2), [worker(), worker()]

    def approve(saver):
        [waiting] = saver.list_threads(status="interrupted")
        start.wait()
        with saver.lock("t") as now:
            if now == waiting:
                shop.agent(saver).invoke(approval(waiting), waiting.config)

    for turn in range(5):
        say(shop.agent(savers[0]), "refund")
        with ThreadPoolExecutor() as pool:
            list(pool.map(approve, savers))
        assert shop.refunds == turn + 1


def test_a_lock_outlasts_its_lease_and_frees_itself_when_its_holder_dies(worker, cassandra, prefix):
    program = f"""
from langgraph_nappai import *
from tests.support.faults import shorten_holds
shorten_holds(None, 3)
with CassandraCheckpointer(CassandraCredential.from_env(), table_prefix="{prefix}").lock("t"):
    input("held\\n")
"""

    def claims():
        return [row for row in cassandra.rows(f"{prefix}_rows") if row.id == CLAIMS]

    saver, pipes = worker(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | cassandra.environment()
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as holder:
        try:
            assert holder.stdout.readline() == b"held\n"
            with pytest.raises(TimeoutError), saver.lock("t", timeout=5):
                pass
        finally:
            holder.kill()
    with saver.lock("t", timeout=30):
        assert len(claims()) == 1
    assert claims() == []


def test_a_slow_first_connection_does_not_use_up_the_lease(on_cassandra, monkeypatch):
    ensure = schema.ensure

    def slowly(*arguments):
        time.sleep(3)
        return ensure(*arguments)

    faults.shorten_holds(monkeypatch, 3)
    monkeypatch.setattr(schema, "ensure", slowly)
    with on_cassandra.saver().lock("t", timeout=0) as now:
        assert now is None


def test_a_fork_of_a_checkpoint_that_was_pruned_meanwhile_is_whole(worker):
    one, other = worker(), worker()
    old = put(one, thread(), {"items": [10 * LONG]})
    put(one, old, {"items": ["y" * 1000]})
    other.prune(["t"])
    put(one, old, {"items": [10 * LONG] * 2})
    assert worker().get(thread())["channel_values"] == {"items": [10 * LONG] * 2}


@pytest.mark.parametrize("skew", [pytest.param(-300, marks=pytest.mark.slow), 300])
@pytest.mark.parametrize("call", ["put", "prune", "prune all", "copy", "delete"])
@pytest.mark.parametrize("lands", ["before the next turn", "during it", "after it"])
def test_a_write_that_timed_out_does_no_harm_when_it_lands(worker, call, lands, skew):
    """Whichever write of the call it is, the next turn stays, and what it was built on."""
    one, other, source = worker(), worker(), InMemoryCheckpointer()
    for number in itertools.count(1):  # the first write is the claim
        config, writes = thread(number), itertools.count()
        say(echo_graph(source), LONG, config)
        copy_threads(source, other, [number])
        say(echo_graph(source), "copied", config)
        head = other.get_tuple(config).config
        calls = {
            "put": partial(echo_graph(one).update_state, head, {"messages": ["noted"]}),
            "prune": partial(one.prune, [number]),
            "prune all": partial(one.prune, [number], strategy="delete"),
            "copy": partial(copy_threads, source, one, [number]),
            "delete": partial(one.delete_thread, number),
        }
        held = []

        def hold_back(send, writes=writes, number=number, held=held):
            if next(writes) != number:
                return send()
            held.append(send)
            raise StorageError("the write timed out")

        def land(moment, held=held):
            if lands == moment:
                held[0]()

        with faults.intercepting(one, hold_back), clock_off_by(skew), suppress(StorageError):
            calls[call]()
        if not held:
            break
        land("before the next turn")
        try:
            result = say(echo_graph(other, during=partial(land, "during it")), "next", config)
        except ThreadDeletedError:  # the delete was asked for, after all
            assert call == "delete"
            continue
        land("after it")
        assert said(echo_graph(worker()), config) == texts(result["messages"])
    assert number > 2


def test_a_turn_that_arrives_during_a_delete_waits_for_it(worker, on_cassandra):
    memory, refusals = on_cassandra.memory(), []
    one, other = worker(history=memory), worker(history=memory, busy_timeout=0)
    say(echo_graph(one), "private")

    def try_a_turn(send):
        result = send()
        if one.get_thread("t") is None and not refusals:
            with pytest.raises(ThreadBusyError) as refusal:
                say(echo_graph(other), "new")
            refusals.append(refusal)
        return result

    with faults.intercepting(one, try_a_turn):
        one.delete_thread("t")
    assert refusals
    say(echo_graph(other), "new")
    assert said(echo_graph(worker())) == texts(memory("t").messages) == ["new", "re: new"]
