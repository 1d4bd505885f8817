"""Credentials, names and cluster arguments. None of this needs a server."""

import socket
import uuid

import pytest
from cassandra import ConsistencyLevel, policies
from cassandra.cluster import EXEC_PROFILE_DEFAULT

from langgraph_nappai import CassandraChatMemory, CassandraCredential
from langgraph_nappai.backends.cassandra.connection import cluster_args

LOCAL = CassandraCredential("127.0.0.1")
DATABASE = uuid.UUID("0f8fad5b-d9cb-469f-a165-70867728950e")


@pytest.mark.parametrize(
    ("typed", "hosts"),
    [
        (" 127.0.0.1 , db.test:9142,", [("127.0.0.1", None), ("db.test", 9142)]),
        ("a b;c\r\nd : 1", [("a", None), ("b", None), ("c", None), ("d", 1)]),
        ("[::1]:9142, [::1], ::1", [("::1", 9142), ("::1", None), ("::1", None)]),
        (
            [" a ", ("::1", 1), ["b", "2"], "c:3,d"],
            [("a", None), ("::1", 1), ("b", 2), ("c", 3), ("d", None)],
        ),
    ],
)
def test_hosts_as_people_type_them(typed, hosts):
    assert CassandraCredential(typed)._hosts() == hosts


@pytest.mark.parametrize("typed", [DATABASE, f" {str(DATABASE).upper()} ", [DATABASE.hex]])
def test_a_uuid_means_astra(typed):
    assert CassandraCredential(typed, token="t")._database_id() == DATABASE


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"contact_points": " "}, "must name a host"),
        ({"contact_points": "a:99999"}, "contact point 1"),
        ({"contact_points": "a, cql://app:hunter2@b"}, "contact point 2"),
        ({"contact_points": "AstraCS:hunter2:abc"}, "contact point 1"),
        ({"contact_points": "a", "password": "hunter2"}, "both a username and a password"),
        ({"contact_points": "a", "username": 9042}, "write a port as"),
        ({"contact_points": DATABASE}, "needs a token"),
        ({"contact_points": "a", "tls": "perhaps"}, "tls must be true or false"),
    ],
)
def test_a_bad_credential_is_refused_without_its_secret(given, reason):
    with pytest.raises(ValueError, match=reason) as refusal:
        CassandraCredential(**given)
    assert "hunter2" not in str(refusal.value)


def test_no_repr_shows_a_secret():
    credential = CassandraCredential("a", "app", "hunter2", "hunter2")
    memory = CassandraChatMemory(credential, "ks")
    assert "hunter2" not in f"{credential} {memory} {vars(memory)} {memory('s')!r}"


def test_cassios_variables(monkeypatch):
    for name in ("CONTACT_POINTS", "USERNAME", "PASSWORD", "KEYSPACE"):
        monkeypatch.setenv(f"CASSANDRA_{name}", "")
    monkeypatch.setenv("ASTRA_DB_ID", str(DATABASE))
    monkeypatch.setenv("ASTRA_DB_APPLICATION_TOKEN", "AstraCS:x\n")
    assert CassandraCredential.from_env().token == "AstraCS:x"
    monkeypatch.setenv("CASSANDRA_CONTACT_POINTS", "a")
    assert CassandraCredential.from_env(tls="True") == CassandraCredential("a", tls=True)


@pytest.mark.parametrize("bad", ["", "1st", "a-b", "a; DROP TABLE b", 'a"b', "é", "x" * 49, 7])
def test_a_bad_name_is_refused_at_once(bad):
    with pytest.raises(ValueError, match="table_name must be"):
        CassandraChatMemory(LOCAL, "ks", bad)
    with pytest.raises(ValueError, match="keyspace must be"):
        CassandraChatMemory(LOCAL, bad)


def test_the_cql_for_a_dba_needs_no_connection():
    cql = CassandraChatMemory(LOCAL, '"MyKeyspace"', "Chat").schema_cql()
    assert 'CREATE TABLE IF NOT EXISTS "MyKeyspace"."chat" (' in cql


@pytest.mark.parametrize(
    "given",
    [
        {
            "load_balancing_policy": {"name": "TokenAwarePolicy", "local_dc": "dc"},
            "port": 1,
            "compression": False,
        },
        [
            {" Load_Balancing_Policy ": {"name": " tokenawarepolicy", "local_dc": "dc"}},
            {"port": "1"},
            {"compression": "False", "": ""},
        ],
        '{"load_balancing_policy": {"name": "TokenAwarePolicy", "child_policy": '
        '{"name": "DCAwareRoundRobinPolicy", "local_dc": "dc"}}, "port": 1.0, "compression": 0}',
        {
            "load_balancing_policy": policies.TokenAwarePolicy(
                policies.DCAwareRoundRobinPolicy("dc")
            ),
            "port": 1,
            "compression": False,
        },
    ],
)
def test_cluster_arguments_as_objects_or_json(given):
    arguments = cluster_args.for_cluster(cluster_args.normalize(given))
    policy = arguments["execution_profiles"][EXEC_PROFILE_DEFAULT].load_balancing_policy
    assert (policy._child_policy.local_dc, arguments["port"]) == ("dc", 1)
    assert arguments["compression"] is False
    assert (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1) in arguments["sockopts"]


def test_consistency_levels():
    assert cluster_args.consistency({}) == ConsistencyLevel.LOCAL_QUORUM
    for given in (" quorum", ConsistencyLevel.QUORUM):
        assert cluster_args.consistency({"consistency_level": given}) == ConsistencyLevel.QUORUM


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ('{"port": 1', "cluster_kwargs is not valid JSON"),
        pytest.param("[" * 100_000, "cluster_kwargs is not valid JSON", id="nested"),
        ({"load_balancer": "x"}, "valid ones are .*load_balancing_policy"),
        ({"load_balancing_policy": "os.system"}, "valid ones are TokenAwarePolicy"),
        ({"default_retry_policy": "Never"}, "valid ones are RetryPolicy"),
        ({"reconnection_policy": {"name": "ConstantReconnectionPolicy", "wait": 1}}, "cannot take"),
        ({"consistency_level": "MOST"}, "valid ones are .*LOCAL_QUORUM"),
        ({"connect_timeout": "soon"}, "must be a number"),
        ({"ssl_context": "yes"}, "not JSON"),
        ({"contact_points": ["a"]}, "set by the credential"),
    ],
)
def test_an_unknown_key_or_name_fails_at_once(given, reason):
    with pytest.raises(ValueError, match=reason):
        CassandraChatMemory(LOCAL, "ks", cluster_kwargs=given)
