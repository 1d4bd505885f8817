"""Holds between workers: whose turn it is, what one costs, and when it is lost."""

import asyncio
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from langgraph_nappai import StorageError
from langgraph_nappai.backends.stored.rows import CLAIMS
from tests.support import faults
from tests.support.graphs import echo_graph, said, say
from tests.support.tables import watching


@pytest.fixture
def queued(cassandra, prefix):
    """Waits until so many workers hold or await the thread."""

    def wait(count):
        for _ in range(1000):
            if sum(row.id == CLAIMS for row in cassandra.rows(f"{prefix}_rows")) == count:
                return
            time.sleep(0.01)
        pytest.fail(f"the queue never held {count}")

    return wait


def test_a_busy_worker_does_not_keep_the_others_out(worker):
    savers, order, start = [worker() for _ in range(3)], [], threading.Barrier(3)

    def work(number):
        start.wait()
        for _ in range(4):
            with savers[number].lock("t"):
                order.append(number)
                time.sleep(0.15)
                assert order[-1] == number

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, range(3)))
    assert set(order[:6]) == set(order[6:]) == {0, 1, 2}


def test_of_workers_that_claim_at_once_and_do_not_wait_never_two_get_the_thread(worker):
    savers, inside, winners = [worker() for _ in range(4)], [], []
    start = threading.Barrier(len(savers))

    def claim(saver):
        start.wait()
        try:
            with saver.lock("t", timeout=0):
                inside.append(saver)
                time.sleep(0.05)
                assert inside == [saver]
                winners.append(inside.pop())
        except TimeoutError:
            pass

    with ThreadPoolExecutor(len(savers)) as pool:
        for _ in range(15):
            list(pool.map(claim, savers))
    assert len(winners) >= 12


async def test_waiters_go_in_order_and_those_who_give_up_leave_the_queue(worker, queued):
    holder, *others = (worker() for _ in range(5))
    order, tasks = [], []

    async def take(number):
        async with others[number].alock("t"):
            order.append(number)

    with holder.lock("t"):
        with pytest.raises(TimeoutError), others[0].lock("t", timeout=0.1):
            pass
        queued(1)
        for number in range(4):
            tasks.append(asyncio.create_task(take(number)))
            await asyncio.to_thread(queued, number + 2)
        tasks.pop(1).cancel()
        await asyncio.to_thread(queued, 4)
    await asyncio.gather(*tasks)
    assert order == [0, 2, 3]
    queued(0)


def test_a_waiter_that_has_died_gives_way(worker, queued):
    holder, dying = worker(), worker()
    with ThreadPoolExecutor() as pool, ExitStack() as dead:
        with holder.lock("t"):
            waiting = pool.submit(dying.lock("t").__enter__)
            queued(2)
            dead.enter_context(faults.cut_off(dying))
        with holder.lock("t", timeout=10):
            assert isinstance(waiting.exception(), StorageError)


def test_a_lock_costs_four_requests_and_leaves_one_tombstone(worker):
    saver = worker()
    for _ in range(1100):
        with watching() as requests, saver.lock("t"):
            pass
    assert [request.is_read for request in requests] == [False, True, True, False]
    assert [request.future.warnings for request in requests] == [None] * 4


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_hold_that_lapsed_is_lost_only_if_another_took_the_thread(worker, monkeypatch, is_taken):
    faults.shorten_holds(monkeypatch, 2)
    old, new = worker(), worker()

    def lapse():
        with faults.cut_off(old):
            while new.get_thread("t").locked:
                time.sleep(0.05)
            if is_taken:
                say(echo_graph(new), "two")

    slow = echo_graph(old, during=lapse)
    if is_taken:
        with pytest.raises(StorageError, match="another worker has taken the thread"):
            say(slow, "one", durability="sync")
    else:
        say(slow, "one", durability="sync")
    assert said(echo_graph(worker())) == (
        ["one", "two", "re: two"] if is_taken else ["one", "re: one"]
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_renews_its_own_locks(worker, monkeypatch):
    saver, held = worker(), multiprocessing.get_context("fork").Event()
    faults.shorten_holds(monkeypatch, 2)

    def hold():
        with saver.lock("child"):
            held.set()
            time.sleep(3.5)

    with saver.lock("parent"):
        child = multiprocessing.get_context("fork").Process(target=hold, daemon=True)
        child.start()
        assert held.wait(30)
        with pytest.raises(TimeoutError), saver.lock("child", timeout=2.5):
            pass
        child.join(30)
    assert child.exitcode == 0
