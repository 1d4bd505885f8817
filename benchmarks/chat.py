"""`CassandraChatMemory` beside langchain-community's history, on one table of one server."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from cassandra import ConsistencyLevel
from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile
from cassandra.policies import DCAwareRoundRobinPolicy, TokenAwarePolicy
from langchain_core.messages import HumanMessage

from benchmarks.report import duration, medians, table, timed
from benchmarks.workload import turn_messages
from langgraph_nappai import CassandraChatMemory
from langgraph_nappai.backends.cassandra.connection.cluster_args import for_cluster
from tests.support.tables import Keyspace

Factory = Callable[[str], Any]
TURN = turn_messages(0)
THOUSAND = [message for turn in range(250) for message in turn_messages(turn)]


def peer_cluster(keyspace: Keyspace, nodelay: bool = True, kind: type = Cluster) -> Any:
    """The driver as a peer's user sets it up, with our consistency, protocol and socket."""
    credential, ours = keyspace.credential, for_cluster({})
    login = credential.username and PlainTextAuthProvider(credential.username, credential.password)
    routing = TokenAwarePolicy(DCAwareRoundRobinPolicy())
    profile = ExecutionProfile(routing, consistency_level=ConsistencyLevel.LOCAL_QUORUM)
    return kind(
        [(host, port or 9042) for host, port in credential._hosts()],
        auth_provider=login,
        protocol_version=ours["protocol_version"],
        sockopts=ours["sockopts"] if nodelay else None,
        execution_profiles={EXEC_PROFILE_DEFAULT: profile},
    )


def last_ten(history: Any) -> list[Any]:
    return history.recent(10) if hasattr(history, "recent") else history.messages[-10:]


def read_then_add(history: Any) -> None:
    last_ten(history)
    history.add_messages(TURN)


def compare(ours: Factory, theirs: Factory, default_socket: Factory) -> Iterator[list[str]]:
    names = map(str, itertools.count())

    def measure(factory: Factory, held: int, times: int, work: Callable[[Any], object]) -> float:
        sessions = [next(names) for _ in range(times)]
        for session in sessions:
            ours(session).add_messages(THOUSAND[:held])
        return timed(lambda: work(factory(sessions.pop())), times)

    large = [HumanMessage("x" * 8000)] * 4
    for name, peer, *case in [
        ("Add a turn of four messages", theirs, 40, 30, lambda h: h.add_messages(TURN)),
        ("Add a session's first turn", theirs, 0, 30, lambda h: h.add_messages(TURN)),
        ("Read the last 10 of 40, then add a turn", theirs, 40, 30, read_then_add),
        ("Add 1,000 messages", theirs, 0, 1, lambda h: h.add_messages(THOUSAND)),
        ("Read the last 10 of 1,000", theirs, 1000, 5, last_ten),
        ("Read all of 1,000", theirs, 1000, 5, lambda h: h.messages),
        ("Add four 8 KB messages, incumbent on its default socket", default_socket, 40, 3,
         lambda h: h.add_messages(large)),
    ]:  # fmt: skip
        rivals = [functools.partial(measure, factory, *case) for factory in (ours, peer)]
        medians(5, *rivals)  # until the server's compiler has seen this work
        mine, other = medians(11, *rivals)
        yield [name, duration(mine), duration(other), f"{other / mine:.1f}"]


def main(keyspace: Keyspace) -> None:
    with warnings.catch_warnings(action="ignore"):
        from langchain_community.chat_message_histories import CassandraChatMessageHistory

    def incumbent(cluster: Any) -> Factory:
        session = cluster.connect()
        return lambda id: CassandraChatMessageHistory(id, session, keyspace.name)

    with (
        CassandraChatMemory(keyspace.credential) as ours,
        peer_cluster(keyspace) as tuned,
        peer_cluster(keyspace, nodelay=False) as default,
    ):
        rows = compare(ours, incumbent(tuned), incumbent(default))
        table("Chat memory", ["Work", "Ours", "Incumbent", "Ratio"], rows)
