"""Requests, rows and bytes: what the checkpointer sends, reads and leaves behind."""

import contextlib
import itertools
import os
import threading
import time

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from langgraph_nappai import StorageError
from langgraph_nappai.backends.cassandra import expiry, statements
from langgraph_nappai.backends.cassandra.expiry import row_life
from langgraph_nappai.backends.stored import thread as cache
from tests.support.faults import leave_in_index, postpone_commits
from tests.support.graphs import CHANNELS, echo_graph, put, said, say, texts, thread
from tests.support.model import Shop
from tests.support.tables import failing_write, watching

TABLES = statements.tables("")


def stored(cassandra, prefix):
    found = {name: cassandra.rows(prefix + table.name) for name, table in TABLES.items()}
    found["index"] = [row for row in found["index"] if row.name != "complete:keys"]
    return {name: rows for name, rows in found.items() if rows}


@pytest.mark.parametrize("kind", CHANNELS)
def test_a_step_sends_and_reads_only_what_is_new(worker, kind):
    graph, follower, sent, read = echo_graph(worker(), kind), echo_graph(worker(), kind), [], []
    for turn in range(70):
        with watching() as requests:
            say(graph, f"{turn:02000}", durability="sync")
        sent.append(sum(request.sent for request in requests))
        assert max(request.received for request in requests if request.is_read) < 2000  # keys only
        with watching() as requests:
            said(follower)
        read.append(sum(request.received for request in requests))
    for cost in (sent, read):
        assert min(cost[-14:]) < 1.2 * min(cost[14:28])
        # Some turns also rewrite what the last few added, and which ones varies with the ids.
        assert sum(cost[35:]) < 1.6 * sum(cost[:35])  # 3 times, if it grew with the thread


def test_a_subgraph_that_is_handed_the_conversation_sends_only_what_is_new(worker):
    graph, sent = Shop().hand_built(worker()), []
    for _ in range(64):
        with watching() as requests:
            say(graph, "x" * 2000, durability="sync")
            say(graph, "lookup", durability="sync")
        sent.append(sum(request.sent for request in requests))
    assert sum(sent[32:]) < 2.3 * sum(sent[16:32])
    assert len(said(Shop().hand_built(worker()))) == 64 * 6


@pytest.mark.parametrize("kind", CHANNELS)
def test_a_cold_read_takes_as_many_requests_after_100_turns_as_after_9(worker, kind):
    graph, counts = echo_graph(worker(), kind), []
    for turn in range(1, 101):
        say(graph, f"{turn:0500}")
        if turn in (9, 100):
            cold = echo_graph(worker(), kind)
            with watching() as requests:
                assert len(said(cold)) == 2 * turn
            counts.append(len(requests))
    assert counts[0] == counts[1] <= 4


def test_the_cache_keeps_the_threads_used_last(worker, monkeypatch):
    monkeypatch.setattr(cache, "CACHED_THREADS", 5)
    saver = worker()
    graph = echo_graph(saver)
    for name in range(8):
        say(graph, "hi", thread(name))
    assert list(saver.threads.backend.cache._kept) == list("34567")
    assert [len(said(graph, thread(name))) for name in range(8)] == [2] * 8


@pytest.mark.parametrize("way_in", ["put", "put_writes", "get_tuple"])
def test_the_cache_counts_the_bytes_of_a_threads_last_call(worker, monkeypatch, way_in):
    monkeypatch.setattr(cache, "CACHED_BYTES", 250_000)
    saver, other, noise = worker(), worker(), os.urandom(100_000)
    for name in range(5):
        if way_in == "put":
            put(saver, thread(name), {"noise": noise})
        elif way_in == "put_writes":
            saver.put_writes(put(saver, thread(name)), [("noise", noise)], "task")
        else:
            put(other, thread(name), {"noise": noise})
            assert saver.get_tuple(thread(name)).checkpoint["channel_values"] == {"noise": noise}
    assert list(saver.threads.backend.cache._kept) == ["3", "4"]


def test_the_cache_counts_what_it_knows_of_a_transcript(worker, on_cassandra, monkeypatch):
    memory = on_cassandra.memory()
    writer = worker(history=memory, keep_last=1)
    graph = echo_graph(writer)
    for name in range(3):
        memory(name).add_messages([AIMessage("old")] * 200)
        say(graph, "one", thread(name))
        graph.update_state(thread(name), {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES)]})
    writer.flush()
    monkeypatch.setattr(cache, "CACHED_BYTES", 250_000)
    saver = worker(history=memory)
    assert [len(say(echo_graph(saver), "two", thread(n))["messages"]) for n in range(3)] == [2] * 3
    assert list(saver.threads.backend.cache._kept) == ["1", "2"]


def test_a_thread_larger_than_the_cache_still_works(worker, on_cassandra, monkeypatch):
    monkeypatch.setattr(cache, "CACHED_BYTES", 10_000)
    memory = on_cassandra.memory()
    saver, sent = worker(history=memory), ["x" * 20_000, "two", "three"]
    for text in sent:
        say(echo_graph(saver), text)
    expected = [lead + text for text in sent for lead in ("", "re: ")]
    assert said(echo_graph(saver)) == texts(memory("t").messages) == expected
    assert not saver.threads.backend.cache._kept


def test_64_megabytes_go_in_pieces_and_more_than_the_limit_is_refused(worker):
    saver, noise = worker(), os.urandom(64 * 2**20)
    with watching() as requests:
        at = put(saver, thread(), {"noise": noise})
        saver.put_writes(at, [("more", noise[: 2**23])], "task")
        saver.save(noise, "k").raise_for_status()
    assert max(request.sent for request in requests) < 640 * 1024
    found = worker().get_tuple(thread())
    assert found.checkpoint["channel_values"]["noise"] == worker().load("k").state == noise
    assert found.pending_writes == [("task", "more", noise[: 2**23])]
    with watching() as requests:
        with pytest.raises(ValueError, match="the limit is 134,217,728"):
            put(saver, at, {"noise": noise * 2 + b"!"})
        assert "the limit is 134,217,728" in saver.save(noise * 2, "k").error
    assert sum(request.sent for request in requests) < 1000


def test_a_replaced_named_state_leaves_no_chunks(worker, cassandra, prefix):
    saver = worker()
    for size in (10**6, 10**6, 10):
        saver.save(b"x" * size, "k")
        assert len(stored(cassandra, prefix)["shared"]) == size // 2**18 + 1


@pytest.mark.slow
def test_a_thread_pruned_at_each_of_5000_steps_reads_without_warnings(worker, cassandra, prefix):
    saver, at = worker(keep_last=1), thread()
    for step in range(5000):
        if step % 4 == 1:
            inner = thread(checkpoint_ns=f"inner:{step}")
            put(saver, inner, parents={"": at["configurable"]["checkpoint_id"]})
        at = put(saver, at, {"replaced": os.urandom(300)})
    cold = worker()
    with watching() as requests:
        assert [found.config for found in cold.list(thread())] == [at]
        assert cold.get_thread("t").status == "finished"
        cold.copy_thread("t", "copy")
        cold.delete_thread("t")
    assert [request.future.warnings for request in requests if request.future.warnings] == []


def test_pruning_removes_rows_and_deleting_leaves_only_a_marker(worker, cassandra, prefix):
    saver, shop = worker(), Shop()
    graph = shop.hand_built(saver)
    for turn, text in enumerate(["x" * 300_000, "lookup", "refund"]):
        say(graph, text, thread(run_id=f"run-{turn}"), durability="sync")
    saver.save("x" * 300_000, "k", thread_id="t")
    saver.prune(["t"])
    left = stored(cassandra, prefix)
    assert sum(row.part == "z" for row in left["rows"]) == 2
    assert sum(len(row.body or b"") for row in left["rows"] if row.section < "s") < 650_000
    assert {row.name for row in left["index"] if row.name.startswith("run")} == {"run:run-2"}
    saver.delete_thread("t")
    left = stored(cassandra, prefix)
    assert [(row.part, row.body) for row in left.pop("rows")] == [("epoch", None)]
    assert {row.detail for row in left.pop("index")} == {""}  # only directories, naming no thread
    assert left == {}


def test_a_live_thread_outlives_its_rows_and_an_expired_one_leaves(
    worker, cassandra, prefix, monkeypatch
):
    saver, renewals, renew = worker(ttl=2), [], expiry.renew
    monkeypatch.setattr(expiry, "renew", lambda *a: renewals.append(a) or renew(*a))
    graph, until = Shop().hand_built(saver), time.monotonic() + 9
    say(graph, "x" * 5000, thread(run_id="first"))
    say(graph, "lookup")
    kept = [found.checkpoint for found in saver.list(thread())]
    while time.monotonic() < until:
        graph.update_state(thread(), {"messages": [AIMessage("still here")]})
        time.sleep(0.3)
    assert 2 <= len(renewals) <= 5
    assert [found.checkpoint for found in worker(ttl=2).list(thread())][-len(kept) :] == kept
    assert "run:first" in {row.name for row in stored(cassandra, prefix)["index"]}
    say(graph, "refund")
    for scope in ({}, {"thread_id": "t"}):
        saver.save("x" * 300_000, "k", **scope)
    time.sleep(row_life(2) + 0.1)
    assert stored(cassandra, prefix) == {}


def test_removing_the_ttl_makes_a_thread_permanent(worker):
    say(echo_graph(worker(ttl=2)), "x" * 5000)
    say(echo_graph(worker()), "two")
    time.sleep(row_life(2) + 0.1)
    assert len(said(echo_graph(worker()))) == 4


def test_listing_waiting_threads_costs_what_they_do_and_loads_no_state(worker):
    saver, costs = worker(), []
    graph = echo_graph(saver)
    for name in range(3):
        say(graph, "x" * 50_000, thread(f"waiting-{name}"))
        say(graph, "ask", thread(f"waiting-{name}"))
    for others in (range(5), range(5, 100)):
        for name in others:
            say(graph, "ask", thread(name))
            graph.invoke(Command(resume="yes"), thread(name))
        cold = worker()
        with watching() as requests:
            assert len(cold.list_threads(status="interrupted")) == 3
        costs.append(len(requests))
        assert sum(request.received for request in requests) < 15_000
    assert max(costs) <= 8  # the keys, the directory, its buckets, the locks, and each thread


def test_listing_clears_up_after_a_worker_that_died_between_two_writes(worker, cassandra, prefix):
    saver = worker()
    put(saver, thread("other"))
    saver.delete_thread("other")
    leave_in_index(saver, "t", "error", age=7200)
    assert "t" in {row.detail for row in stored(cassandra, prefix)["index"]}
    assert saver.list_threads(status="error") == saver.list_threads(status="error") == []
    assert "t" not in {row.detail for row in stored(cassandra, prefix)["index"]}


def test_the_newest_checkpoint_of_all_costs_a_few_rows(worker):
    graph = Shop().hand_built(worker())
    for name in [*range(12), *[0] * 10]:
        say(graph, "lookup", thread(name))
    newest, cold = graph.get_state(thread(0)).config, worker()
    with watching() as requests:
        assert [found.config for found in cold.list(None, limit=1)] == [newest]
    assert sum(len(request.rows) for request in requests) < 100


@pytest.mark.slow
def test_pages_are_bounded_in_bytes(worker):
    saver = worker()
    at = put(saver, thread())
    for task in range(600):
        saver.put_writes(at, [("x", os.urandom(15_000))], str(task))
    cold = worker()
    with watching() as requests:
        assert len(cold.get_tuple(thread()).pending_writes) == 600
    assert max(request.received for request in requests) < 5 * 2**20


def test_a_copy_that_fails_halfway_shows_nothing_and_can_be_repeated(worker):
    saver = worker()
    for text in ("x" * 900_000, "two", "three"):
        say(echo_graph(saver), text)
    expected = [found.checkpoint for found in saver.list(thread())]
    for failing in itertools.count():
        with contextlib.suppress(StorageError), failing_write(failing):
            saver.copy_thread("t", "copy")
            break
        assert worker().get_tuple(thread("copy")) is None
    assert failing > 2
    assert [found.checkpoint for found in worker().list(thread("copy"))] == expected


def test_a_warm_read_takes_one_request(worker):
    saver = worker()
    say(echo_graph(saver), "x" * 5000)
    with watching() as requests:
        assert len(said(echo_graph(saver))) == 2
    assert len(requests) == 1


@pytest.mark.parametrize(("durability", "commits"), [("async", 1), ("sync", 3)])
def test_task_writes_and_queued_puts_go_together(worker, monkeypatch, durability, commits):
    graph = echo_graph(worker())
    say(graph, "warm")
    postpone_commits(monkeypatch)
    with watching() as requests:
        say(graph, "one", durability=durability)
    assert sum(not request.is_read for request in requests) == commits + 3  # claim, index, release
    assert [len(one.pending_writes) > 0 for one in worker().list(thread())] == [
        False,
        True,
        True,
    ] * 2


def test_what_a_run_has_added_is_stored_while_its_node_runs(worker):
    def look():
        deadline = time.monotonic() + 20
        while said(echo_graph(other)) != ["one"]:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    other = worker()
    assert texts(say(echo_graph(worker(), during=look), "one")["messages"]) == ["one", "re: one"]


def test_erasing_many_threads_never_sleeps(worker, monkeypatch):
    saver = worker()
    for name in range(40):
        put(saver, thread(name, user_id="ana"))
    slept, caller, sleep = [], threading.get_ident(), time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: slept.append(threading.get_ident()) or sleep(s))
    assert len(saver.delete_threads(filter={"user_id": "ana"})) == 40
    assert caller not in slept
