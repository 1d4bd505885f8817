"""A lazy connection with its tables and prepared statements, as operations that never block."""

from __future__ import annotations

import math
import os
import random
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

import cassio.config
from cassandra import (
    AuthenticationFailed,
    CoordinationFailure,
    InvalidRequest,
    OperationTimedOut,
    Unavailable,
)
from cassandra.cluster import NoHostAvailable, Session
from cassandra.connection import ConnectionBusy
from cassandra.protocol import ServerError
from cassandra.query import BatchStatement, BatchType, SimpleStatement, tuple_factory

from langgraph_nappai import inputs
from langgraph_nappai.cassandra import cluster_args, schema
from langgraph_nappai.cassandra.connect import connect, disconnect
from langgraph_nappai.cassandra.credential import CassandraCredential
from langgraph_nappai.errors import StorageError
from langgraph_nappai.steps import Steps, in_thread, outcome, promise, sleep

Connection: TypeAlias = "CassandraCredential | Session | None"
Call: TypeAlias = tuple[str, tuple[Any, ...]]  # a statement's template, and its values
Rows: TypeAlias = list[tuple[Any, ...]]

BATCH_BYTES = 256 * 1024
ALL = 2**31 - 1  # the LIMIT that limits nothing
_LONGEST_TTL = 10 * 365 * 86400  # Cassandra cannot store an expiry after January 2038
_CONDITIONAL_TIMEOUT = 3
_SCHEMA_SPREADS = 15  # seconds for a table that was just made to reach every node


def ttl_seconds(ttl: inputs.Duration | None, lifetimes: int = 1) -> int:
    """Whole seconds, or 0 for never, for rows that live up to `lifetimes` times `ttl`."""
    whole = math.ceil(inputs.seconds(ttl, "ttl") or 0)
    if whole * lifetimes > _LONGEST_TTL:
        raise ValueError(f"ttl must be {10 // lifetimes} years at most")
    return whole


def size_of(call: Call) -> int:
    return 100 + sum(len(value) for value in call[1] if isinstance(value, (str, bytes)))


def in_batches(calls: Iterable[Call]) -> Iterator[list[Call]]:
    """Split calls, in order, into batches that any server takes."""
    batch: list[Call] = []
    total = 0
    for call in calls:
        size = size_of(call)
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(call)
        total += size
    if batch:
        yield batch


class _Link(NamedTuple):
    session: Session
    prepared: dict[str, Any]
    ticks_at_zero: int  # the server's time when this machine's monotonic clock was at 0
    opened: float


class Database:
    """`statements` are CQL in which `{key}` stands for the table under that key in `tables`."""

    def __init__(
        self,
        connection: Connection,
        keyspace: str | None,
        cluster_kwargs: cluster_args.ClusterKwargs,
        tables: Mapping[str, schema.Table],
        statements: Iterable[str],
    ) -> None:
        self._options = cluster_args.normalize(cluster_kwargs)
        self._consistency, self._serial = cluster_args.consistencies(self._options)
        self._source, default_keyspace = _resolve(connection, self._options)
        keyspace = default_keyspace if inputs.is_blank(keyspace) else keyspace
        from_bundle = isinstance(self._source, CassandraCredential) and self._source._is_astra()
        if keyspace is None and not from_bundle:
            raise ValueError("keyspace must be given, as the connection names none")
        self.keyspace = None if keyspace is None else schema.clean_name(keyspace, "keyspace")
        self._tables = tables
        self._statements = list(statements)
        self._guard = threading.Lock()
        self._pid = os.getpid()
        self._link: Future[_Link] | None = None
        self._closed = False
        self._silent_node: Any = None

    @property
    def role(self) -> str:
        if isinstance(self._source, CassandraCredential):
            return "token" if self._source._is_astra() else self._source.username or "anonymous"
        return getattr(self._source.cluster.auth_provider, "username", "anonymous")

    def schema_cql(self) -> str:
        return "\n\n".join(table.cql(self.keyspace) for table in self._tables.values())

    def server_ticks(self) -> Steps[int]:
        """The time on the server's clock, as a UUID counts it. This sends no request."""
        link = yield from outcome(self._linking())
        return link.ticks_at_zero + time.monotonic_ns() // 100

    def query(self, template: str, *values: Any, page_size: int = 2000) -> Steps[Rows]:
        """Every row of a result."""
        rows, cursor = yield from self.page(template, values, page_size, None)
        while cursor is not None:
            more, cursor = yield from self.page(template, values, page_size, cursor)
            rows += more
        return rows

    def page(
        self, template: str, values: Sequence[Any], size: int, cursor: bytes | None
    ) -> Steps[tuple[Rows, bytes | None]]:
        link = yield from outcome(self._linking())
        statement = link.prepared[template].bind(values)
        statement.fetch_size = size
        return (yield from self._send(link, statement, cursor))

    def write(self, calls: Sequence[Call]) -> Steps[None]:
        """Apply writes that share one partition key, all or none."""
        link = yield from outcome(self._linking())
        bound = [link.prepared[template].bind(values) for template, values in calls]
        statement = bound[0]
        if len(bound) > 1:
            statement = self._configure(BatchStatement(BatchType.UNLOGGED))
            for one in bound:
                statement.add(one)
        yield from self._send(link, statement, None)

    def close(self) -> Steps[None]:
        with self._guard:
            link, self._link, self._closed = self._link, None, True
        if link is not None and self._pid == os.getpid():
            try:
                session = (yield from outcome(link)).session
            except StorageError:
                return
            yield from outcome(in_thread(lambda: self._release(session)))

    def _send(
        self, link: _Link, statement: Any, cursor: bytes | None
    ) -> Steps[tuple[Rows, bytes | None]]:
        session, pause = link.session, 0.005
        route = {} if statement.is_idempotent else self._conditional_route(session)
        while True:
            answer = promise()
            try:
                request = session.execute_async(statement, paging_state=cursor, **route)
                request.add_callbacks(
                    _settle,
                    _settle,
                    (answer, answer.set_result),
                    None,
                    (answer, answer.set_exception),
                )
                rows = yield from outcome(answer)
            except Exception as error:
                if route and isinstance(error, OperationTimedOut):
                    self._silent_node = error.last_host
                if not any(_may_pass(cause, link, pause) for cause in _causes(error)):
                    raise self._explained("a Cassandra request failed", error) from error
                yield from sleep(pause)
                pause *= 2
            else:
                return rows or [], request.result().paging_state if request.has_more_pages else None

    def _conditional_route(self, session: Session) -> dict[str, Any]:
        """No speculative request takes a conditional write around a frozen node; its retry must."""
        silent = self._silent_node
        others = silent and [
            host
            for host in _nodes_up(session)
            if host != silent and host.datacenter == silent.datacenter
        ]
        return {"timeout": _CONDITIONAL_TIMEOUT, "host": random.choice(others) if others else None}

    def _linking(self) -> Future[_Link]:
        if self._pid != os.getpid():
            if not isinstance(self._source, CassandraCredential):
                raise StorageError("a Session does not survive a fork; pass a CassandraCredential")
            self._guard, self._link, self._pid = threading.Lock(), None, os.getpid()
        with self._guard:
            if self._closed:
                raise StorageError("the connection to Cassandra is closed")
            if self._link is None or (self._link.done() and self._link.exception()):
                self._link = in_thread(self._open)
            return self._link

    def _open(self) -> _Link:
        session, keyspace = self._source, self.keyspace
        try:
            if isinstance(session, CassandraCredential):
                session, named = connect(session, self._options)
                keyspace = keyspace or named
        except Exception as error:
            raise self._explained("cannot connect to Cassandra", error) from None
        session.add_request_init_listener(self._use_tuples)
        try:
            if keyspace is None:
                raise StorageError("no keyspace was given, and the bundle names none")
            self.keyspace = schema.clean_name(f'"{keyspace}"', "keyspace")
            return self._set_up(session, keyspace)
        except Exception as error:
            self._release(session)
            raise self._explained("cannot set up the tables", error) from None

    def _set_up(self, session: Session, keyspace: str) -> _Link:
        def query(cql: str, *values: str) -> Rows:
            return list(session.execute(self._configure(SimpleStatement(cql)), values))

        def create(cql: str) -> None:
            # Workers that start at once all ask one node. Two nodes would make two tables.
            first = min(_nodes_up(session), key=lambda host: str(host.host_id))
            session.execute(cql, host=first, timeout=30)

        schema.ensure(keyspace, list(self._tables.values()), query, create)
        names = {key: table.qualified(keyspace) for key, table in self._tables.items()}
        prepared = {
            template: self._configure(_prepare(session, template.format(**names)), template)
            for template in self._statements
        }
        [(moment,)] = query("SELECT now() FROM system.local")
        return _Link(session, prepared, moment.time - time.monotonic_ns() // 100, time.monotonic())

    def _configure(self, statement: Any, cql: str = "") -> Any:
        statement.consistency_level = self._consistency
        statement.serial_consistency_level = self._serial
        statement.is_idempotent = " IF " not in cql  # other writes carry their own timestamps
        statement.nappai_owner = id(self)
        return statement

    def _use_tuples(self, request: Any) -> None:
        """Whatever row factory the session has, our statements get tuples."""
        statement = getattr(request.query, "prepared_statement", request.query)
        if getattr(statement, "nappai_owner", None) == id(self):
            request.row_factory = tuple_factory

    def _release(self, session: Session) -> None:
        session.remove_request_init_listener(self._use_tuples)
        if session is not self._source:
            disconnect(session)

    def _explained(self, what: str, error: Exception) -> StorageError:
        if isinstance(error, StorageError):
            return error
        causes = _causes(error)
        if any(isinstance(cause, AuthenticationFailed) for cause in causes):
            detail = f"authentication failed for role {self.role!r}; check the password or token"
        elif any(isinstance(cause, Unavailable) for cause in causes):
            detail = "too few replicas are up for the consistency level"
        else:
            detail = "; ".join(f"{type(cause).__name__}: {cause}" for cause in causes)
        if isinstance(self._source, CassandraCredential):
            for secret in filter(None, (self._source._secret(), self._source.init_string)):
                detail = detail.replace(secret, "***")
        return StorageError(f"{what}: {detail}")


def _resolve(connection: Connection, options: Mapping[str, Any]) -> tuple[Any, str | None]:
    """The credential or session to use, and its own keyspace."""
    if isinstance(connection, CassandraCredential):
        return connection, connection.keyspace
    if connection is not None and not isinstance(connection, Session):
        raise TypeError(
            "connection must be a CassandraCredential, a Session or None, "
            f"not {type(connection).__name__}"
        )
    session = connection or cassio.config.resolve_session()
    if session is None:
        raise ValueError("pass a CassandraCredential or a Session, or call cassio.init() first")
    if unusable := [key for key in options if key not in cluster_args.CONSISTENCIES]:
        raise ValueError(f"cluster_kwargs cannot set {unusable[0]} on a session that is open")
    keyspace = None if connection else cassio.config.resolve_keyspace()
    return session, keyspace or (session.keyspace and f'"{session.keyspace}"')


def _prepare(session: Session, cql: str) -> Any:
    """The node that is asked may be frozen, or may not have heard of a new table or opened it."""
    for pause in (0.1, 0.5, 1, 2, 4):
        try:
            return session.prepare(cql)
        except (OperationTimedOut, InvalidRequest, NoHostAvailable):
            time.sleep(pause)
    return session.prepare(cql)


def _may_pass(error: BaseException, link: _Link, pause: float) -> bool:
    if isinstance(error, ConnectionBusy):  # the socket is full of earlier requests
        return pause <= 4
    # Another worker may have just made a table, which some nodes do not know yet.
    return time.monotonic() < link.opened + _SCHEMA_SPREADS and (
        isinstance(error, (CoordinationFailure, ServerError))
        or any(words in str(error) for words in ("does not exist", "unconfigured table"))
    )


def _nodes_up(session: Session) -> list[Any]:
    return [host for host in session.get_pool_state() if host.is_up]


def _causes(error: BaseException) -> list[BaseException]:
    each = list(error.errors.values()) if isinstance(error, NoHostAvailable) else []
    return each or [error]


def _settle(value: Any, answer: Future[Any], settle: Any) -> None:
    if not answer.done():  # a speculative request may answer a second time
        settle(value)
