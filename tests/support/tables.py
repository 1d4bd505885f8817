"""Empty tables for each test, and a count of what is sent to them."""

import base64
import contextlib
import dataclasses
import functools
import itertools
import time
import uuid
from typing import Any, NamedTuple

from cassandra.cluster import Session
from cassandra.query import BatchStatement

import langgraph_nappai
from langgraph_nappai.core import clock
from tests.support.server import create_keyspace, session_of


class Keyspace(NamedTuple):
    name: str
    credential: langgraph_nappai.CassandraCredential
    session: Any

    def tables(self, prefix=""):
        query = "SELECT table_name FROM system_schema.tables WHERE keyspace_name = %s"
        return [n for (n,) in self.session.execute(query, [self.name]) if n.startswith(prefix)]

    def rows(self, table):
        """But for the blank slots of workers, which name no thread."""
        found = self.session.execute(f"SELECT * FROM {self.name}.{table}")
        return [row for row in found if not getattr(row, "owner", "").startswith("r") or row.note]

    def environment(self):
        """What points an example at this keyspace."""
        points = ",".join(self.credential._points())
        return {"CASSANDRA_CONTACT_POINTS": points, "CASSANDRA_KEYSPACE": self.name}


@contextlib.contextmanager
def scratch_keyspace(credential, replicas=1):
    name = f"nappai_test_{uuid.uuid4().hex[:8]}"
    with session_of(credential) as session:
        create_keyspace(session, name, replicas)
        # Each saver that shares this session would prepare the same 30 statements again.
        session.prepare = functools.cache(session.prepare)
        try:
            yield Keyspace(name, dataclasses.replace(credential, keyspace=name), session)
        finally:
            session.execute(f"DROP KEYSPACE {name}")


class Tables(contextlib.ExitStack):
    """Tables are emptied and used again, as hundreds of them would slow the server down.

    Savers and memories share the keyspace's driver session, unless they are given a credential.
    """

    def __init__(self, keyspace, connection=None):
        super().__init__()
        self.keyspace = keyspace
        self.connection = connection or keyspace.session
        self.prefixes = []
        self.callback(self._empty)

    def environment(self):
        return self.keyspace.environment()

    def prefix(self):
        self.prefixes.append(f"t{len(self.prefixes):02}")
        return self.prefixes[-1]

    def saver(self, table_prefix=None, **options):
        made = langgraph_nappai.CassandraCheckpointer(
            self.connection, self.keyspace.name, table_prefix or self.prefix(), **options
        )
        return self.enter_context(made)

    def memory(self, table_name=None, **options):
        made = langgraph_nappai.CassandraChatMemory(
            self.connection, self.keyspace.name, table_name or f"{self.prefix()}_chat", **options
        )
        return self.enter_context(made)

    def store(self, table_prefix=None, **options):
        made = langgraph_nappai.CassandraStore(
            self.connection, self.keyspace.name, table_prefix or self.prefix(), **options
        )
        return self.enter_context(made)

    def contents(self):
        rows = (
            row
            for one in self.keyspace.tables(tuple(self.prefixes))
            for row in self.keyspace.rows(one)
        )
        return b"".join(c if isinstance(c, bytes) else str(c).encode() for row in rows for c in row)

    def _empty(self):
        tables = self.keyspace.tables(tuple(self.prefixes))
        session, name = self.keyspace.session, self.keyspace.name
        for request in [session.execute_async(f"TRUNCATE {name}.{table}") for table in tables]:
            request.result()


def cell_to_json(value):
    if isinstance(value, bytes):
        return {"blob": base64.b64encode(value).decode()}
    return {"uuid": str(value)} if isinstance(value, uuid.UUID) else value


def cell_from_json(value):
    if not isinstance(value, dict):
        return value
    return base64.b64decode(value["blob"]) if "blob" in value else uuid.UUID(value["uuid"])


@dataclasses.dataclass
class Request:
    cql: str
    sent: int
    future: Any

    @property
    def is_read(self):
        return self.cql.startswith("SELECT")

    @property
    def rows(self):
        return self.future.result().current_rows

    @property
    def received(self):
        return sum(len(v) if isinstance(v, str | bytes) else 8 for row in self.rows for v in row)


@contextlib.contextmanager
def watching():
    """Lists every request that the driver sends meanwhile. The requests are real."""
    requests, execute = [], Session.execute_async

    def note(session, query, *args, **kwargs):
        future = execute(session, query, *args, **kwargs)
        if isinstance(query, BatchStatement):
            cql = "BATCH"
            values = [v for *_, some in query._statements_and_parameters for v in some]
        else:
            cql = getattr(getattr(query, "prepared_statement", query), "query_string", query)
            values = getattr(query, "values", ())
        requests.append(Request(cql, sum(len(v) for v in values if isinstance(v, bytes)), future))
        return future

    Session.execute_async = note
    try:
        yield requests
    finally:
        Session.execute_async = execute


@contextlib.contextmanager
def clock_off_by(seconds):
    """This process, as if it were a worker that has just started with a wrong clock."""
    from langgraph.checkpoint.base import id as generator

    real = time.time_ns
    time.time_ns = lambda: real() + int(seconds * 1e9)
    generator._last_v6_timestamp = None
    clock._ahead.clear()
    try:
        yield
    finally:
        time.time_ns = real
        generator._last_v6_timestamp = None
        clock._ahead.clear()


@contextlib.contextmanager
def failing_write(number):
    """The write with this number, counted from 0, does not reach the server."""
    writes, execute = itertools.count(), Session.execute_async

    def send(session, query, *args, **kwargs):
        cql = getattr(getattr(query, "prepared_statement", None), "query_string", "")
        if not cql.startswith("SELECT") and next(writes) == number:
            raise ConnectionError("the network is down")
        return execute(session, query, *args, **kwargs)

    Session.execute_async = send
    try:
        yield
    finally:
        Session.execute_async = execute


@contextlib.contextmanager
def before_request(number, action):
    """Runs `action` just before the request with this number is sent. Yields whether it ran."""
    requests, execute, ran = itertools.count(), Session.execute_async, []

    def send(session, *args, **kwargs):
        if next(requests) == number:
            ran.append(True)
            action()
        return execute(session, *args, **kwargs)

    Session.execute_async = send
    try:
        yield ran
    finally:
        Session.execute_async = execute
