"""A lazy connection with its tables and prepared statements, as operations that never block."""

from __future__ import annotations

import logging
import math
import os
import random
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import cassandra
import cassio.config
from cassandra.cluster import Session
from cassandra.connection import ConnectionBusy
from cassandra.protocol import OverloadedErrorMessage, ServerError
from cassandra.query import BatchStatement, BatchType, SimpleStatement

from langgraph_nappai.backends.cassandra.connection import cluster_args, driver, schema
from langgraph_nappai.backends.cassandra.connection.connect import connect, disconnect
from langgraph_nappai.backends.cassandra.connection.credential import CassandraCredential
from langgraph_nappai.backends.cassandra.connection.times import (
    ServerClock,
    expires_too_late,
    with_ttl_capped,
)
from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, in_thread, outcome, promise, sleep

logger = logging.getLogger(__name__)

Connection: TypeAlias = "CassandraCredential | Session | None"
Call: TypeAlias = tuple[str, tuple[Any, ...]]  # a statement's template, and its values
Rows: TypeAlias = driver.Rows

ALL = 2**31 - 1  # the LIMIT that limits nothing
_NOW = "SELECT now() FROM system.local"
_CLOSED = "the connection to Cassandra is closed"
_SCHEMA_SPREADS = 15  # seconds for a table that was just made to reach every node


def about_tombstones(message: str | BaseException) -> bool:
    """Whether a server's warning or error says that a read met too many tombstones."""
    return any(words in str(message) for words in ("tombstone cells", "TOO_MANY_TOMBSTONES"))


def size_of(call: Call) -> int:
    """Bytes, at most."""
    texts = (value for value in call[1] if isinstance(value, (str, bytes)))
    return sum(len(one) if type(one) is bytes or one.isascii() else 4 * len(one) for one in texts)


@dataclass
class _Connected:
    """A session on which the tables exist and the statements are prepared."""

    shared: driver.SharedSession
    prepared: dict[str, Any]
    clock: ServerClock
    opened_at: float
    missing: list[str]  # the tables that a read-only connection did not find
    in_flight: set[Future[driver.Page]] = field(default_factory=set)
    is_being_replaced: bool = False

    def disconnect(self) -> None:
        # The driver never completes the requests of a session that was shut down.
        for reply in self.in_flight.copy():
            driver.fail(reply, StorageError(_CLOSED))
        disconnect(self.shared.session)

    def may_retry(self, error: BaseException, pause: float) -> bool:
        """Whether a request that failed so should be sent again after `pause` seconds."""
        if isinstance(error, ConnectionBusy):  # the socket is full of earlier requests
            return pause <= 4
        if isinstance(error, OverloadedErrorMessage):  # as Astra answers above its rate limit
            # Each pause is twice the one before, so all together stay within the timeout.
            return 2 * pause <= (self.shared.timeout or math.inf)
        if about_tombstones(error) or time.monotonic() >= self.opened_at + _SCHEMA_SPREADS:
            return False
        # Another worker may have just made a table, which some nodes do not know yet.
        is_unknown = any(words in str(error) for words in ("does not exist", "unconfigured table"))
        return is_unknown or isinstance(error, cassandra.CoordinationFailure | ServerError)


class Database:
    """`statements` are CQL in which `{key}` stands for the table under that key in `tables`.

    With `read_only` it sends nothing but SELECTs, and a table that is missing reads as empty.
    """

    def __init__(
        self,
        connection: Connection,
        keyspace: str | None,
        cluster_kwargs: cluster_args.ClusterKwargs,
        tables: Mapping[str, schema.Table],
        statements: Iterable[str],
        read_only: bool = False,
    ) -> None:
        self._options = cluster_args.normalize(cluster_kwargs)
        self._consistency = cluster_args.consistency(self._options)
        self._source, default_keyspace = _resolve(connection, self._options)
        keyspace = default_keyspace if inputs.is_blank(keyspace) else keyspace
        from_bundle = isinstance(self._source, CassandraCredential) and self._source._is_astra()
        if keyspace is None and not from_bundle:
            raise ValueError("keyspace must be given, as the connection names none")
        self.keyspace = None if keyspace is None else schema.clean_name(keyspace, "keyspace")
        self._tables = tables
        self._statements = [*statements, _NOW]
        self._read_only = read_only
        self._guard = threading.Lock()
        self._pid = os.getpid()
        self._opening: Future[_Connected] | None = None
        self._connected: _Connected | None = None
        self._closed = False
        self._caps_ttl = False  # the server has refused an expiry after 2038

    @property
    def role(self) -> str:
        if isinstance(self._source, CassandraCredential):
            return "token" if self._source._is_astra() else self._source.username or "anonymous"
        return getattr(self._source.cluster.auth_provider, "username", "anonymous")

    def schema_cql(self) -> str:
        return "\n\n".join(table.cql(self.keyspace) for table in self._tables.values())

    def has_tables(self) -> Steps[bool]:
        """False only if it is read-only and none of its tables exists."""
        connected = self._ready() or (yield from outcome(self._connect()))
        return len(connected.missing) < len(self._tables)

    def server_time(self) -> Steps[int]:
        """Microseconds since 1970 on the server's clock. This seldom needs a request."""
        connected = self._ready() or (yield from outcome(self._connect()))
        while (estimate := connected.clock.read()) is None:
            [(moment,)] = yield from self.query(_NOW)
            connected.clock = ServerClock.of(moment)
        return estimate

    def query(
        self,
        template: str,
        *values: Any,
        page_size: int = 2000,
        all_replicas: bool = False,
        warnings: list[str] | None = None,
    ) -> Steps[Rows]:
        """Every row of a result. The server's warnings are added to `warnings`."""
        rows: Rows = []
        cursor = None
        while True:
            calls = [(template, values)]
            more, cursor, warned = yield from self._execute(calls, page_size, cursor, all_replicas)
            rows += more
            if warnings is not None:
                warnings += warned
            if cursor is None:
                return rows

    def page(
        self, template: str, values: tuple[Any, ...], size: int, cursor: bytes | None
    ) -> Steps[tuple[Rows, bytes | None]]:
        rows, cursor, _ = yield from self._execute([(template, values)], size, cursor)
        return rows, cursor

    def write(self, calls: Sequence[Call]) -> Steps[None]:
        """Apply writes that share one partition key, all or none."""
        yield from self._execute(calls, None, None)

    def close(self) -> Steps[None]:
        """Calls that are under way in other threads finish or raise `StorageError`."""
        with self._guard:
            opening, self._opening, self._closed = self._opening, None, True

        def release(opening: Future[_Connected]) -> None:
            connected = None if opening.exception() else opening.result()
            self._connected = None  # so that our listener leaves a session that is the caller's
            if connected and connected.shared.session is not self._source:
                connected.disconnect()

        if opening is not None and self._pid == os.getpid():
            yield from outcome(in_thread(lambda: release(opening)))

    def _execute(
        self,
        calls: Sequence[Call],
        page_size: int | None,
        cursor: bytes | None,
        all_replicas: bool = False,
    ) -> Steps[driver.Page]:
        connected = self._ready() or (yield from outcome(self._connect()))
        if self._read_only and not all(cql.startswith("SELECT") for cql, _ in calls):
            raise StorageError("this connection to Cassandra is read-only")
        if connected.missing and calls[0][0] not in connected.prepared:
            return [], None, []
        pause = 0.005
        while True:
            capped = self._caps_ttl
            statement = self._statement(connected, calls, capped)
            statement.fetch_size = page_size
            if all_replicas:
                statement.consistency_level = cassandra.ConsistencyLevel.ALL
            reply: Future[driver.Page] = promise()
            connected.in_flight.add(reply)  # before the check, so that `close` cannot miss it
            try:
                if self._closed:
                    raise StorageError(_CLOSED)
                connected.shared.send(statement, reply, paging_state=cursor)
                return (yield from outcome(reply))
            except StorageError:
                raise
            except Exception as error:
                if expires_too_late(error) and not capped:
                    logger.warning("this server stores no expiry after January 2038: rows end then")
                    self._caps_ttl = True
                elif not any(connected.may_retry(cause, pause) for cause in driver.causes(error)):
                    self._look_for_hosts(connected)
                    raise self._explained("a Cassandra request failed", error) from error
            finally:
                connected.in_flight.discard(reply)
            yield from sleep(random.uniform(pause / 2, pause))
            pause *= 2

    def _statement(self, connected: _Connected, calls: Sequence[Call], capped: bool) -> Any:
        bound = []
        for template, values in calls:
            prepared = connected.prepared[template]
            bound.append(prepared.bind(with_ttl_capped(prepared, values) if capped else values))
        if len(bound) == 1:
            return self._configure(bound[0])
        batch = self._configure(BatchStatement(BatchType.UNLOGGED))
        for one in bound:
            batch.add(one)
        return batch

    def _ready(self) -> _Connected | None:
        """The open connection, without the locks that asking its future would take."""
        return self._connected if self._pid == os.getpid() and not self._closed else None

    def _connect(self) -> Future[_Connected]:
        """Connect on first use, and again after a fork or a failure to connect."""
        if self._pid != os.getpid():
            if not isinstance(self._source, CassandraCredential):
                raise StorageError("a Session does not survive a fork; pass a CassandraCredential")
            self._opening = self._connected = None
            self._guard, self._pid = threading.Lock(), os.getpid()
        with self._guard:
            if self._closed:
                raise StorageError(_CLOSED)
            if self._opening is None or (self._opening.done() and self._opening.exception()):
                self._opening = in_thread(self._open)
            return self._opening

    def _look_for_hosts(self, old: _Connected) -> None:
        """The driver looks a name up only once, and a host may return under another address."""

        def replace() -> None:
            try:
                with suppress(StorageError):  # the next request that fails tries again
                    new = self._open()
                    with self._guard:
                        unused = new if self._closed else old
                        if not self._closed:
                            self._connected, self._opening = new, promise()
                            self._opening.set_result(new)
                    unused.disconnect()
            finally:
                old.is_being_replaced = False

        is_ours = isinstance(self._source, CassandraCredential)
        with self._guard:
            is_due = is_ours and self._ready() is old and not old.is_being_replaced
            if not is_due or old.shared.nodes_up():
                return
            old.is_being_replaced = True
        in_thread(replace)

    def _open(self) -> _Connected:
        session, keyspace = self._source, self.keyspace
        try:
            if isinstance(session, CassandraCredential):
                session, named = connect(session, self._options)
                keyspace = keyspace or named
        except Exception as error:
            raise self._explained("cannot connect to Cassandra", error) from None
        try:
            if keyspace is None:
                raise StorageError("no keyspace was given, and the bundle names none")
            self.keyspace = schema.clean_name(f'"{keyspace}"', "keyspace")
            connected = self._set_up(driver.SharedSession.of(session), keyspace)
            self._connected = self._connected or connected
            return connected
        except Exception as error:
            if session is not self._source:
                disconnect(session)
            raise self._explained("cannot set up the tables", error) from None

    def _set_up(self, shared: driver.SharedSession, keyspace: str) -> _Connected:
        def query(cql: str, *values: str) -> Rows:
            reply = promise()
            statement = self._configure(SimpleStatement(cql, fetch_size=None))
            shared.send(statement, reply, parameters=values)
            return list(reply.result()[0])

        def create(cql: str) -> None:
            # Workers that start at once all ask one node. Two nodes would make two tables.
            first = min(shared.nodes_up(), key=lambda host: str(host.host_id))
            shared.session.execute(cql, host=first, timeout=30)

        tables = list(self._tables.values())
        absent = schema.ensure(keyspace, tables, query, None if self._read_only else create)
        missing = [table.qualified(keyspace) for table in absent]
        names = {key: table.qualified(keyspace) for key, table in self._tables.items()}
        prepared = {
            template: shared.prepare(cql)
            for template in self._statements
            for cql in [template.format(**names)]
            if not any(name in cql for name in missing)
        }
        [(moment,)] = query(_NOW)
        return _Connected(shared, prepared, ServerClock.of(moment), time.monotonic(), missing)

    def _configure(self, statement: Any) -> Any:
        statement.consistency_level = self._consistency
        statement.is_idempotent = True  # every write carries its own timestamp
        return statement

    def _explained(self, what: str, error: Exception) -> StorageError:
        if isinstance(error, StorageError):
            return error
        causes = driver.causes(error)
        if any(isinstance(cause, cassandra.AuthenticationFailed) for cause in causes):
            detail = f"authentication failed for role {self.role!r}; check the password or token"
        elif any(isinstance(cause, cassandra.Unavailable) for cause in causes):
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
