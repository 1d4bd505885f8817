"""Read repair copies only the rows that were read, so a record can spread without its pieces."""

import itertools
import time

import pytest
from cassandra import ConsistencyLevel, ReadFailure, ReadTimeout, Unavailable
from cassandra.cluster import NoHostAvailable
from cassandra.query import SimpleStatement

from langgraph_nappai import CassandraCheckpointer
from tests.support.graphs import put, thread
from tests.support.server import create_keyspace, session_of

pytestmark = [pytest.mark.trial, pytest.mark.timeout(1200)]

# Only a read spreads a row, and a quorum is always the first two live replicas on the ring.
NO_HINTS_AND_FIXED_ORDER = {"hinted_handoff_enabled": False, "dynamic_snitch": False}
STATE = {"text": "long enough to be stored as a piece " * 1000}


def threads_read_from_nodes_2_and_3(session):
    for name in map(str, itertools.count()):
        *_, last = session.cluster.metadata.get_replicas("repair", f"t{name}".encode())
        if last.address == "127.0.0.1":
            yield name


def kinds_of_rows(session, name, consistency):
    query = SimpleStatement(
        "SELECT section, part FROM repair.nappai_rows WHERE owner = %s",
        consistency_level=consistency,
    )
    rows = list(session.execute(query, [f"t{name}"]))
    pieces = {"piece" for section, _ in rows if section.startswith("p")}
    return pieces | {"record" for row in rows if tuple(row) == ("c", "z")}


def wait_for_replicas(servers, node, consistency):
    """Until the nodes up to `node` can each serve a read. They learn of a change with a delay."""
    deadline = time.monotonic() + 120
    with session_of(servers.credential()) as session:
        query = SimpleStatement(
            "SELECT part FROM repair.nappai_rows WHERE owner = 'unused'",
            consistency_level=consistency,
        )
        hosts = sorted(session.cluster.metadata.all_hosts(), key=lambda host: host.address)
        for host in hosts[:node]:
            while True:
                try:
                    session.execute(query, host=host)
                    break
                except (Unavailable, ReadFailure, ReadTimeout, NoHostAvailable):
                    assert time.monotonic() < deadline, f"{host} cannot reach enough replicas"
                    time.sleep(0.3)


def test_a_record_that_was_repaired_without_its_pieces_is_read_whole(launcher):
    def worker(**options):
        return CassandraCheckpointer(servers.credential(), "repair", **options)

    with launcher(nodes=3, durable=True, settings=NO_HINTS_AND_FIXED_ORDER) as servers:
        with session_of(servers.credential()) as session:
            create_keyspace(session, "repair", replicas=3)
            with worker() as saver:
                assert saver.get_thread("any") is None
            session.execute("ALTER TABLE repair.nappai_rows WITH speculative_retry = 'NONE'")
            repaired, unread = itertools.islice(threads_read_from_nodes_2_and_3(session), 2)

        # This leaves what a put leaves when it times out after one replica has taken it.
        servers.kill(2)
        servers.kill(3)
        wait_for_replicas(servers, 1, ConsistencyLevel.ONE)
        with worker(cluster_kwargs={"consistency_level": "ONE"}) as saver:
            for name in (repaired, unread):
                put(saver, thread(name), STATE)

        servers.start(2)
        wait_for_replicas(servers, 2, ConsistencyLevel.QUORUM)
        with worker() as saver:
            assert saver.get_thread(repaired)  # reads the record from nodes 1 and 2, but no state

        servers.start(3)
        wait_for_replicas(servers, 3, ConsistencyLevel.ALL)
        with session_of(servers.credential()) as session:
            assert kinds_of_rows(session, unread, ConsistencyLevel.QUORUM) == set()
            assert kinds_of_rows(session, repaired, ConsistencyLevel.QUORUM) == {"record"}

            with worker() as saver:
                assert saver.get_tuple(thread(repaired)).checkpoint["channel_values"] == STATE

            assert kinds_of_rows(session, repaired, ConsistencyLevel.QUORUM) == {"record", "piece"}
