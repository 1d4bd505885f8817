"""`CassandraChatMemory` beside langchain-community's history, on one table of one server."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from cassandra import ConsistencyLevel
from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile
from cassandra.policies import DCAwareRoundRobinPolicy, TokenAwarePolicy

from benchmarks.report import beside, duration, medians, table, timed
from benchmarks.workload import new_id, turn_messages
from langgraph_nappai import CassandraChatMemory
from langgraph_nappai.backends.cassandra.connection.cluster_args import for_cluster
from tests.support.tables import Keyspace

Factory = Callable[[str], Any]
TURN = turn_messages(0)
THOUSAND = [message for turn in range(250) for message in turn_messages(turn)]


def peer_cluster(keyspace: Keyspace, kind: type = Cluster) -> Any:
    """The driver as a peer's user sets it up, with our consistency, protocol and socket."""
    credential, ours = keyspace.credential, for_cluster({})
    login = credential.username and PlainTextAuthProvider(credential.username, credential.password)
    routing = TokenAwarePolicy(DCAwareRoundRobinPolicy())
    profile = ExecutionProfile(routing, consistency_level=ConsistencyLevel.LOCAL_QUORUM)
    return kind(
        [(host, port or 9042) for host, port in credential._hosts()],
        auth_provider=login,
        protocol_version=ours["protocol_version"],
        sockopts=ours["sockopts"],
        execution_profiles={EXEC_PROFILE_DEFAULT: profile},
    )


def last_ten(history: Any) -> list[Any]:
    return history.recent(10) if hasattr(history, "recent") else history.messages[-10:]


def read_then_add(history: Any) -> None:
    last_ten(history)
    history.add_messages(TURN)


def compare(ours: Factory, theirs: Factory) -> Iterator[list[str]]:
    def measure(factory: Factory, held: int, times: int, work: Callable[[Any], object]) -> float:
        sessions = [new_id() for _ in range(times)]
        for session in sessions:
            ours(session).add_messages(THOUSAND[:held])
        return timed(lambda: work(factory(sessions.pop())), times)

    for name, *case in [
        ("Add a turn of four messages", 40, 30, lambda history: history.add_messages(TURN)),
        ("Add 1,000 messages", 0, 1, lambda history: history.add_messages(THOUSAND)),
        ("Read the last 10 of 40, then add a turn", 40, 30, read_then_add),
        ("Read the last 10 of 1,000", 1000, 3, last_ten),
    ]:
        rivals = [functools.partial(measure, factory, *case) for factory in (ours, theirs)]
        medians(5, *rivals)  # until the server's compiler has seen this work
        yield [name, *beside(duration, *medians(11, *rivals))]


def main(keyspace: Keyspace) -> None:
    with warnings.catch_warnings(action="ignore"):
        from langchain_community.chat_message_histories import CassandraChatMessageHistory

    with CassandraChatMemory(keyspace.credential) as ours, peer_cluster(keyspace) as cluster:
        session = cluster.connect()
        rows = compare(ours, lambda id: CassandraChatMessageHistory(id, session, keyspace.name))
        table("Chat memory", ["Work", "Ours", "langchain-community"], rows)
