"""Workers share chats on three nodes while things break. NAPPAI_ROUNDS repeats the faults."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from langgraph_nappai import CassandraChatMemory, CassandraCheckpointer, StorageError
from langgraph_nappai.backends.cassandra.connection import database
from tests.support.graphs import texts, thread
from tests.support.tables import scratch_keyspace
from tests.trials import chat
from tests.trials.crew import Crew
from tests.trials.journal import Journal
from tests.trials.network import Namespaces, best_network
from tests.trials.phases import WORKERS, finish, freeze_a_holder, phase, take_over

pytestmark = [pytest.mark.trial, pytest.mark.timeout(3600)]

ROUNDS = int(os.environ.get("NAPPAI_ROUNDS", 1))


def survive_one_round(servers, crew, saver, node, other):
    with phase(crew, f"node {node} killed, then back"):
        servers.kill(node)
        crew.work(10)
        servers.start(node)
    with phase(crew, f"node {other} frozen, then thawed"):
        servers.freeze(other)
        crew.start("newcomer")
        time.sleep(25)  # past the point where the driver and the other nodes give it up
        crew.work(3)
        servers.thaw(other)
    with phase(crew, "quorum lost, then back", may_fail=(*WORKERS, "janitor", "newcomer")):
        servers.freeze(node)
        servers.kill(other)
        for _ in range(2):
            asked = time.monotonic()
            with pytest.raises(StorageError, match="a Cassandra request failed") as failure:
                saver.get_thread("any")
            print(f"  after {time.monotonic() - asked:.1f} s: {failure.value}"[:160])
        servers.thaw(node)
        servers.start(other)
        crew.work(5)
    with phase(crew, "workers killed"):
        crew.kill("newcomer")
        for name in WORKERS:
            time.sleep(random.random())
            crew.kill(name)
            crew.start(name)
            crew.work(2)
    with phase(crew, "a worker frozen past its lease", may_fail=WORKERS):
        freeze_a_holder(crew, saver, WORKERS[node - 1])
    assert saver.get_thread("any") is None


@pytest.fixture(scope="module")
def servers(launcher):
    with best_network() as network, launcher(nodes=3, durable=True, network=network) as three:
        yield three


def test_a_new_worker_waits_for_a_table_to_reach_every_node(servers, monkeypatch):
    def turn(name):
        memory(name).add_user_message("hi")
        return texts(memory(name).messages)

    monkeypatch.setattr(database, "_SCHEMA_SPREADS", 120)  # dropping the table takes time too
    with (
        scratch_keyspace(servers.credential(), replicas=3) as keyspace,
        CassandraChatMemory(keyspace.credential) as memory,
        ThreadPoolExecutor(64) as pool,
    ):
        assert turn("first") == ["hi"]
        # Making the table again lets requests meet each moment of its way to the nodes.
        keyspace.session.execute(f"DROP TABLE {keyspace.name}.message_store")
        making = pool.submit(keyspace.session.execute, memory.schema_cql().split("\n\n")[0])
        turns = [pool.submit(turn, "early")]
        while not making.done():
            turns.append(pool.submit(turn, len(turns)))
            time.sleep(0.05)
        assert [one.result() for one in turns] == [["hi"]] * len(turns)


def test_nothing_acknowledged_is_lost(servers, tmp_path):
    with (
        scratch_keyspace(servers.credential(), replicas=3) as keyspace,
        CassandraCheckpointer(keyspace.credential) as saver,
        Crew(keyspace.environment(), tmp_path) as crew,
    ):
        with phase(crew, "all start at once on an empty keyspace"):
            crew.start(*WORKERS, "janitor")
        assert saver.get_thread("any") is None
        for round in range(ROUNDS):
            survive_one_round(servers, crew, saver, round % 3 + 1, (round + 1) % 3 + 1)
        finish(crew)


def test_nothing_is_lost_when_the_network_splits(servers, tmp_path):
    if not isinstance(servers.network, Namespaces):
        pytest.skip("network namespaces need Linux, iproute2 and root")
    with (
        scratch_keyspace(servers.credential(), replicas=3) as keyspace,
        Crew(keyspace.environment(), tmp_path) as crew,
    ):
        with phase(crew, "workers start on both sides"):
            crew.start(*WORKERS, "janitor")
            crew.start("far", prefix=servers.network.beside(3))
        for _ in range(ROUNDS):
            with (
                phase(crew, "node 3 and a worker cut off, then back", may_fail=["far"]),
                servers.network.split(),
            ):
                began = time.monotonic()
                time.sleep(25)  # past the lease, and the point where each side gives the other up
                take_over(crew, "far")
                cut_off = [e for e in crew.events() if e.worker == "far" and e.began > began]
                assert {bool(event.error) for event in cut_off} == {True}
        finish(crew)


def test_the_checker_finds_each_way_in_which_a_store_is_broken(servers, tmp_path):
    with (
        scratch_keyspace(servers.credential(), replicas=3) as keyspace,
        CassandraCheckpointer(keyspace.credential) as saver,
        CassandraChatMemory(keyspace.credential) as memory,
        Crew(keyspace.environment(), tmp_path) as crew,
    ):
        crew.start("sync")
        crew.wait_until(
            lambda events: all(sum(e.thread == t for e in events) > 4 for t in chat.THREADS[:6]),
            "turns",
        )
        crew.stop()
        assert crew.check() == []

        cut, torn, doubled, reordered, undeleted, lost = chat.THREADS[:6]
        rows = f"{keyspace.name}.nappai_rows"
        later = f"USING TIMESTAMP {time.time_ns() // 1000 + 10**6} WHERE owner = %s AND section"
        third = list(saver.list(thread(cut, checkpoint_ns="")))[-3].checkpoint["id"]
        keyspace.session.execute(
            f"DELETE FROM {rows} {later} = 'c' AND id > %s AND id < 'z'", [f"t{cut}", third]
        )
        keyspace.session.execute(f"DELETE FROM {rows} {later} >= 'p'", [f"t{torn}"])
        memory(doubled).add_messages(memory(doubled).messages[:1])
        messages = memory(reordered).messages
        memory(reordered).clear()
        memory(reordered).add_messages([*messages[4:8], *messages[:4], *messages[8:]])
        Journal(crew.journals, "janitor").note("delete", undeleted, time.monotonic())
        Journal(crew.journals, "late").note("turn", lost, time.monotonic(), ["never stored/0"])

        assert set(crew.check()) >= {
            f"{lost}: state lost",
            f"{cut}: unreadable: stored data is damaged: "
            f"thread {cut!r} lacks its latest checkpoint",
            f"{torn}: unreadable: a piece of thread {torn!r} is missing",
            f"{doubled}: transcript duplicated",
            f"{doubled}: state differs from the transcript",
            f"{reordered}: transcript out of order",
            f"{undeleted}: state back after a delete",
        }
