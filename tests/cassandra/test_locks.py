"""The lock between workers: whose turn it is, what it costs, and when it is lost."""

import asyncio
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from langgraph_nappai import StorageError
from langgraph_nappai.checkpoint import lease
from langgraph_nappai.checkpoint.lease import Lease
from langgraph_nappai.core.steps import run, sleep
from tests.support.tables import watching


@pytest.fixture
def table(cassandra, prefix):
    return f"{cassandra.name}.{prefix}_locks"


@pytest.fixture
def queued(cassandra, table):
    """Waits until so many workers hold or await the lock, and returns its remaining life."""

    def wait(count):
        for _ in range(1000):
            row = cassandra.session.execute(f"SELECT holder, TTL(holder) FROM {table}").one()
            if len(lease._queue(row and row[0])) == count:
                return row and row[1]
            time.sleep(0.01)
        pytest.fail(f"the queue never held {count}")

    return wait


def renewers():
    return [thread for thread in threading.enumerate() if thread.name == "nappai-lease"]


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


def test_waiters_do_not_prolong_a_dead_waiters_turn(worker, cassandra, table, queued):
    holder, other = worker(), worker()
    with holder.lock("t"):
        [(text,)] = cassandra.session.execute(f"SELECT holder FROM {table}")
        cassandra.session.execute(
            f"UPDATE {table} USING TTL 10 SET holder = %s WHERE owner = 'tt' IF EXISTS",
            [f"{text} dead dead-too"],
        )
    assert queued(2) <= 3
    for _ in range(40):
        try:
            with other.lock("t", timeout=0.2):
                return
        except TimeoutError:
            pass
    pytest.fail("the dead waiters kept the lock")


def test_a_free_lock_costs_two_requests_and_asking_about_it_only_reads(worker):
    database = worker()._threads.backend
    for _ in range(2):
        one = Lease(database, "t")
        with watching() as requests:
            run(one.take(0))
            one.check()
            assert run(database.read_leases(["t"]))
            run(one.release())
            assert not run(database.read_leases(["t"]))
        assert [request.is_read for request in requests] == [False, True, False, True]


def test_workers_of_format_1_and_ours_exclude_each_other(worker, cassandra, table):
    saver, old = worker(), "0123456789abcdef01234567"

    def as_format_1(condition):
        cql = f"UPDATE {table} USING TTL 10 SET holder = %s WHERE owner = 'tt' IF {condition}"
        return cassandra.session.execute(cql, [old, old]).was_applied

    with saver.lock("t"):
        assert not as_format_1("holder IN (null, %s)")
    assert as_format_1("holder IN (null, %s)")
    with ThreadPoolExecutor() as pool:
        waiter = Lease(saver._threads.backend, "t")
        waiting = pool.submit(run, waiter.take(time.monotonic() + 30))
        with pytest.raises(TimeoutError), saver.lock("t", timeout=0.3):
            pass
        assert as_format_1("holder = %s")
        assert not waiting.done()
        cassandra.session.execute(f"DELETE FROM {table} WHERE owner = 'tt' IF holder = %s", [old])
    run(waiter.release())


def test_one_os_thread_renews_all_locks_and_a_late_renewal_loses_only_its_own(worker, monkeypatch):
    saver = worker()
    monkeypatch.setattr(lease, "LEASE", 3)
    late, landed = Lease(worker()._threads.backend, "late"), threading.Event()
    swap = late._backend.swap_lease

    def answered_late(*arguments):
        held = yield from swap(*arguments)
        yield from sleep(1.9)
        landed.set()
        return held

    with ExitStack() as stack:
        for name in range(10):
            stack.enter_context(saver.lock(name))
        run(late.take(0))
        late._backend.swap_lease = answered_late
        [renewer] = renewers()
        assert landed.wait(30)
        late._backend.swap_lease = swap
        time.sleep(0.3)
        for ask in (late.check, lambda: run(late.release())):
            with pytest.raises(StorageError, match="another worker may have held it"):
                ask()
    renewer.join(30)
    assert renewers() == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_renews_its_own_locks(worker, monkeypatch):
    saver = worker()

    def hold():
        monkeypatch.setattr(lease, "LEASE", 3)
        with saver.lock("child"):
            time.sleep(2.2)

    with saver.lock("parent"):
        child = multiprocessing.get_context("fork").Process(target=hold, daemon=True)
        child.start()
        child.join(30)
    assert child.exitcode == 0
