"""Several workers on one thread, with clocks that disagree and requests that cross."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.types import Command

from langgraph_nappai import StorageError, ThreadDeletedError
from langgraph_nappai.backends.cassandra.connection import schema
from langgraph_nappai.checkpoint import lease
from langgraph_nappai.core.steps import ready, run
from tests.support.faults import outage
from tests.support.graphs import CHANNELS, echo_graph, put, said, say, texts, thread
from tests.support.model import Shop, approval
from tests.support.tables import clock_off_by

LONG = "x" * 1000
SHARED = 10 * LONG  # so long that a short value which replaces it starts a chain of its own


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


def crossing(saver, monkeypatch, meanwhile):
    """Have `meanwhile` happen just before the saver's next write reaches the server."""
    database = saver._database
    write = database.write

    def delayed(calls):
        monkeypatch.setattr(database, "write", write)
        meanwhile()
        return write(calls)

    monkeypatch.setattr(database, "write", delayed)


@pytest.fixture
def prune(cassandra, prefix):
    """Prunes the thread, and checks that this took the chunks of `SHARED` from under a writer."""

    def pruned(saver):
        saver.prune(["t"])
        assert not any(b"x" * 100 in (row.body or b"") for row in cassandra.rows(f"{prefix}_rows"))

    return pruned


def test_a_fork_that_crosses_a_prune_is_whole(worker, monkeypatch, prune):
    one, other = worker(), worker()
    old = put(one, thread(), {"items": [SHARED]})
    put(one, old, {"items": ["y" * 1000]})
    crossing(one, monkeypatch, lambda: prune(other))
    put(one, old, {"items": [SHARED, SHARED]})
    assert worker().get(thread())["channel_values"] == {"items": [SHARED, SHARED]}


def test_a_put_that_crosses_a_rivals_put_and_prune_is_whole(worker, monkeypatch, prune):
    one, other = worker(), worker()
    head = put(one, thread(), {"items": [SHARED]})

    def rival():
        with clock_off_by(-300):  # so that its checkpoint is not the latest
            other.get_tuple(head)
            put(other, head, {"items": ["y" * 1000]})
        prune(other)

    crossing(one, monkeypatch, rival)
    with clock_off_by(300):
        put(one, head, {"items": [SHARED, SHARED]})
    assert worker().get(thread())["channel_values"] == {"items": [SHARED, SHARED]}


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
    dying._hooks._backlog.threads.clear()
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
from langgraph_nappai.checkpoint import lease
lease.LEASE = 3
with CassandraCheckpointer(CassandraCredential.from_env(), table_prefix="{prefix}").lock("t"):
    input("held\\n")
"""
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
        assert len(cassandra.rows(f"{prefix}_locks")) == 1
    assert cassandra.rows(f"{prefix}_locks") == []


def test_a_holder_is_told_that_it_lost_the_lock(worker, cassandra, prefix, monkeypatch):
    monkeypatch.setattr(lease, "LEASE", 2)
    held = lease.Lease(worker()._threads.backend, "t")
    run(held.take(0))
    cassandra.session.execute(f"TRUNCATE {cassandra.name}.{prefix}_locks")
    time.sleep(1.1)
    with pytest.raises(StorageError, match="another worker may have held it"):
        run(held.release())


def test_a_slow_first_connection_does_not_use_up_the_lease(on_cassandra, monkeypatch):
    ensure = schema.ensure

    def slowly(*arguments):
        time.sleep(lease.LEASE)
        return ensure(*arguments)

    monkeypatch.setattr(lease, "LEASE", 5)
    monkeypatch.setattr(schema, "ensure", slowly)
    with on_cassandra.saver().lock("t", timeout=0) as now:
        assert now is None


@pytest.mark.timeout(60)
def test_catching_up_a_transcript_ends_though_another_worker_moves_on(
    worker, on_cassandra, monkeypatch
):
    memory, bare = on_cassandra.memory(), echo_graph(worker())
    say(bare, "one")
    rows = memory.backend.rows

    def overtaken(*arguments):
        monkeypatch.undo()
        say(bare, "two")
        return rows(*arguments)

    monkeypatch.setattr(memory.backend, "rows", overtaken)
    worker(history=memory).prune(["t"])
    assert said(echo_graph(worker(history=memory))) == ["one", "re: one", "two", "re: two"]
    assert texts(memory("t").messages) == ["one", "re: one", "two", "re: two"]


def test_a_failed_put_that_lands_late_does_not_hide_a_slow_clocks_turn(worker, monkeypatch):
    one, held = worker(), []
    at = put(one, thread(), {"text": "first"})
    with monkeypatch.context() as patch:
        patch.setattr(one._database, "write", lambda calls: ready(held.append(calls)))
        put(one, at, {"text": "timed out"})
    time.sleep(0.1)
    with clock_off_by(-300):
        slow = worker()
        put(slow, slow.get_tuple(thread()).config, {"text": "acknowledged"})
    for calls in held:
        run(one._database.write(calls))
    assert worker().get(thread())["channel_values"] == {"text": "acknowledged"}


def test_a_turn_that_begins_during_a_delete_does_not_bring_the_thread_back(
    worker, on_cassandra, monkeypatch
):
    memory = on_cassandra.memory()
    one, other = worker(history=memory), worker(history=memory)
    say(echo_graph(one), "private")
    erase = one._threads.erase

    def then_a_turn(*arguments, **options):
        yield from erase(*arguments, **options)
        say(echo_graph(other), "new")

    monkeypatch.setattr(one._threads, "erase", then_a_turn)
    one.delete_thread("t")
    kept = [found.checkpoint["channel_values"] for found in worker().list(thread())]
    assert kept
    assert "private" not in str([kept, memory("t").messages])
