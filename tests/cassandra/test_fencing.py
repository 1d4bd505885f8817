"""A worker whose lease has passed to another cannot harm that other's turn."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from langgraph_nappai import CassandraCheckpointer, StorageError
from tests.runs.support import Gate
from tests.support.faults import after_read, postpone_commits, shorten_holds
from tests.support.graphs import echo_graph, said, say, texts
from tests.support.proxy import Proxy
from tests.support.tables import clock_off_by

KEPT = ["one", "re: one", "slow", "two", "re: two"]


@pytest.mark.parametrize("kind", ["add_messages", "delta"])
@pytest.mark.parametrize("moment", ["before its put", "with its put on the way"])
def test_the_old_holder_never_overwrites_the_next_turn(
    worker, on_cassandra, cassandra, prefix, monkeypatch, kind, moment
):
    shorten_holds(monkeypatch, 3)
    memory = on_cassandra.memory()
    new = worker(history=memory)
    say(echo_graph(new, kind), "one")

    def stall():
        proxy.pause()
        if moment == "before its put":
            taken_over.result()

    def take_over():
        while "slow" not in said(echo_graph(new, kind)):
            time.sleep(0.05)
        say(echo_graph(new, kind), "two", durability="sync")
        proxy.resume()

    with (
        Proxy(cassandra.credential) as proxy,
        CassandraCheckpointer(
            proxy.credential,
            table_prefix=prefix,
            history=memory,
            cluster_kwargs=proxy.cluster_kwargs,
        ) as old,
        ThreadPoolExecutor() as pool,
    ):
        old.list_keys()
        taken_over = pool.submit(take_over)

        def late_answer():
            stall()
            ahead.enter_context(clock_off_by(300))  # so that its checkpoint has the greatest id
            pool.submit(lambda: time.sleep(0.3) or ahead.close())

        with contextlib.ExitStack() as ahead, pytest.raises(StorageError):
            say(echo_graph(old, kind, during=late_answer), "slow", durability="sync")
        taken_over.result()
        old.flush()
        for saver in (old, new, worker(history=memory), worker()):
            assert said(echo_graph(saver, kind)) == KEPT
    assert texts(memory("t").messages) == KEPT
    say(echo_graph(new, kind), "three")
    assert said(echo_graph(worker(), kind)) == [*KEPT, "three", "re: three"]


def test_a_renewal_that_crosses_the_runs_first_commit_does_not_lose_the_thread(worker, monkeypatch):
    shorten_holds(monkeypatch, 3)
    postpone_commits(monkeypatch)
    say(echo_graph(saver := worker()), "one")
    renewal = Gate()

    def commit_during_renewal():
        with after_read(saver, renewal):
            assert renewal.reached.wait(10)
        saver.list_threads()  # which commits what the run has added
        renewal.opened.set()
        time.sleep(0.2)

    say(echo_graph(saver, during=commit_during_renewal), "two")
    assert said(echo_graph(worker())) == ["one", "re: one", "two", "re: two"]
