"""Workers take turns under the lock while writes time out: some are lost, and some land late."""

import contextlib
import random
import threading
import time

import pytest
from langgraph.types import Command

from langgraph_nappai import StorageError
from tests.support import faults
from tests.support.graphs import thread
from tests.trials import chat, checker
from tests.trials.journal import Event

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent has been moved")

SEEDS = [4, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 25))]


class Network:
    """Stands between the workers and their storage."""

    def __init__(self, rng):
        self.is_faulty = True
        self.meanwhile = lambda: None
        self._rng = rng
        self._share = rng.choice([0.08, 0.2])  # of the writes time out
        self._late = []

    def carry(self, send):
        self.land(0.15)
        self.meanwhile()
        if not (self.is_faulty and self._rng.random() < self._share):
            return send()
        if self._rng.random() < 0.8:
            self._late.append(send)
            self.land(0.3)
        raise StorageError("the write timed out")

    def land(self, chance):
        for _ in range(len(self._late)):
            with contextlib.suppress(IndexError):  # a graph writes from several OS threads
                late = self._late.pop(0)
                late() if self._rng.random() < chance else self._late.append(late)


def take_turn(saver, name, turn, durability):
    with saver.lock(name) as now:
        if now is None or now.status == "finished":
            given = {"messages": [chat.message(turn, 0)]}
        else:
            given = Command(resume="yes") if now.status == "interrupted" else None
        state = chat.build(saver, name).invoke(given, thread(name), durability=durability)
    ids = [message.id for message in chat.scripted((state or {}).get("messages", []))]
    return [id for id in ids if chat.turn_of(id) == chat.turn_of(ids[-1])]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("name", ["thread-4", "thread-5"], ids=["plain", "supervisor"])
def test_state_and_transcript_have_each_acknowledged_turn_once(
    on_sqlite, monkeypatch, name, durability, seed
):
    faults.shorten_holds(monkeypatch, 2)
    faults.postpone_retries(monkeypatch)  # the idle workers retry in its place
    rng, events = random.Random(seed), []
    network, workers = Network(rng), []
    for _ in range(3):
        memory = on_sqlite.memory("chat.db")
        workers.append(on_sqlite.saver("threads.db", history=memory))
        for target in (memory, workers[-1]):
            on_sqlite.enter_context(faults.intercepting(target, network.carry))

    busy = {worker: threading.Lock() for worker in workers}

    def meanwhile():
        other = rng.choice(workers)
        if rng.random() < 0.4 and busy[other].acquire(blocking=False):
            with contextlib.suppress(StorageError):
                faults.retry_now(other) if rng.random() < 0.6 else other.get_tuple(thread(name))
            busy[other].release()

    network.meanwhile = meanwhile
    for turn in range(20):
        network.is_faulty = turn < 18
        saver, began = rng.choice(workers), time.monotonic()
        with busy[saver], contextlib.suppress(StorageError):
            ids = take_turn(saver, name, f"turn-{turn}", durability)
            events.append(Event("", "turn", name, began, time.monotonic(), ids, None))
    network.land(1)
    for saver in workers:
        saver.flush()
    memory = on_sqlite.memory("chat.db")
    savers = on_sqlite.saver("threads.db"), on_sqlite.saver("threads.db", history=memory)
    assert set(checker.check(name, events, *savers, memory)) == set()
    assert len(events) >= 2
