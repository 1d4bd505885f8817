"""A lazy connection to PostgreSQL with its tables.

No lock or setting outlasts a transaction. So it works behind a pooler, and a turn holds a
connection only while its statements run.
"""

from __future__ import annotations

import functools
import itertools
import logging
import re
import time
import weakref
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import errors
from psycopg_pool import PoolClosed

from langgraph_nappai.backends.postgres.groups import Job, Runner
from langgraph_nappai.backends.postgres.pools import Source, pool_for
from langgraph_nappai.backends.postgres.schema import NOW, Names, Table
from langgraph_nappai.backends.postgres.wire import LostConnectionError, Rows
from langgraph_nappai.backends.sql.statements import Statement
from langgraph_nappai.core.concurrency import after_fork
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import DONE, Steps, sleep

logger = logging.getLogger("langgraph_nappai")

_PATIENCE = 10  # seconds for which a call waits for a server that has gone
_SWEEP_INTERVAL = 10  # seconds
_SWEEPS_AT_ONCE = 3
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended(?, 0))"
# It fails if the statement changes no row, which undoes the transaction with no further round trip.
_CONDITION = "WITH changed AS ({} RETURNING 1) SELECT 1 / count(*) AS must_still_hold FROM changed"
_COLUMNS = "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass(?) AND attnum > 0"
_SETTINGS = (
    "SELECT current_setting('server_encoding'), current_user::text, to_regnamespace(?) IS NULL"
)
_IDENTITY = (
    "SELECT concat_ws('.', current_database(), relnamespace::regnamespace, relname) || ':' || oid "
    "FROM pg_class WHERE oid = to_regclass(?)"
)
_PASSING = (LostConnectionError, errors.SerializationFailure, errors.DeadlockDetected)


class Database:
    location = '"$POSTGRES_URL"'
    longest_key = 2600  # bytes in an entry of an index

    def __init__(
        self,
        source: Source,
        names: Names,
        tables: list[Table],
        sweep: Sequence[str],
        read_only: bool,
    ) -> None:
        self.role = ""
        self._pool = pool_for(source)
        self._runner = Runner(self._pool)
        self._names = names
        self._tables = tables
        self._sweep = [statement.replace(":now", NOW) for statement in sweep]
        self._read_only = read_only
        self._missing: list[Table] | None = None  # None until it has connected
        self._sweep_at = 0.0
        _databases.add(self)

    def schema_sql(self) -> str:
        statements = self._creating(self._tables, lacks_schema=True)
        return "\n\n".join(f"{statement};" for statement in statements)

    def describe(self, table: str) -> str:
        return table.replace('"', "")

    def has_tables(self) -> Steps[bool]:
        return len((yield from self._set_up())) < len(self._tables)

    def identity(self) -> Steps[str]:
        name = self._names.of(self._tables[0].name)
        found = yield from self.query(_IDENTITY, name)
        if not found:
            raise StorageError(f"table {name} does not exist")
        return str(found[0][0]).replace(" ", "%20")

    def query(self, sql: str, *values: object) -> Steps[Rows]:
        if self._missing is None:
            yield from self._set_up()
        return (yield from self._run([(sql, values)]))

    def transact(
        self,
        statements: Sequence[Statement],
        condition: Statement | None = None,
        *,
        key: str | None = None,
        removes: bool = False,
    ) -> Steps[bool]:
        if self._read_only:
            raise StorageError("this connection to PostgreSQL is read-only")
        if time.monotonic() >= self._sweep_at:
            yield from self._set_up()
            yield from self._remove_expired()
        if condition and not statements:  # with nothing to undo, it need not fail
            return bool((yield from self._run([(f"{condition[0]} RETURNING 1", condition[1])])))
        if not statements:
            return True
        guard = [(_CONDITION.format(condition[0]), condition[1])] if condition else []
        lock = [] if key is None else [(_LOCK, [f"{self._tables[0].name} {key}"])]
        try:
            yield from self._run([*lock, *guard, *statements], key or "")
        except errors.DivisionByZero:
            return False
        return True

    def close(self) -> Steps[None]:
        self._pool.close()
        self._runner = Runner(self._pool)  # the OS threads of the old one end with it
        return DONE

    def _set_up(self) -> Steps[list[Table]]:
        """Create only what is missing, so that a role which may create nothing gets through."""
        if self._missing is not None:
            return self._missing
        schema = f'"{self._names.schema or "pg_catalog"}"'
        [(encoding, self.role, lacks_schema)] = yield from self._run([(_SETTINGS, [schema])])
        if encoding != "UTF8":
            raise StorageError(f"the database's encoding must be UTF8, and it is {encoding}")
        missing = yield from self._find_missing()
        if missing and not self._read_only:
            creating = self._creating(missing, lacks_schema)
            try:  # workers that start at once take turns
                yield from self._run([(_LOCK, ["nappai tables"]), *((one, ()) for one in creating)])
            except StorageError as error:
                if (yield from self._find_missing()):
                    name = self._names.of(missing[0].name)
                    raise StorageError(
                        f"table {name} is missing, and role {self.role!r} cannot create it "
                        f"({error}). Have the statements of schema_sql() run"
                    ) from None
            missing = []
        self._missing = missing
        return missing

    def _find_missing(self) -> Steps[list[Table]]:
        missing = []
        for table in self._tables:
            name = self._names.of(table.name)
            columns = {column for (column,) in (yield from self._run([(_COLUMNS, [name])]))}
            if not columns:
                missing.append(table)
            elif not columns >= {*table.columns, "expires"}:
                raise StorageError(f"table {name} has another shape, so choose another name")
        return missing

    def _creating(self, tables: list[Table], lacks_schema: bool) -> list[str]:
        first = self._names.create_schema() if lacks_schema else []
        return first + [statement for table in tables for statement in self._names.create(table)]

    def _remove_expired(self) -> Steps[None]:
        """All its statements see one moment. If a write gets in its way, a later sweep succeeds."""
        self._sweep_at = time.monotonic() + _SWEEP_INTERVAL
        tables = (self._names.of(table.name) for table in self._tables)
        any_due = " OR ".join(f"(SELECT min(expires) FROM {one}) <= {NOW}" for one in tables)
        sweep = Job([(statement, ()) for statement in self._sweep], is_sweep=True)
        try:
            for _ in range(_SWEEPS_AT_ONCE):
                if not (yield from self._runner.run(Job([(f"SELECT {any_due}", ())])))[0][0]:
                    return
                yield from self._runner.run(sweep)
            self._sweep_at = time.monotonic() + _SWEEP_INTERVAL / 10
        except psycopg.Error as error:
            logger.debug("expired rows were not removed this time: %s", type(error).__name__)

    def _run(self, statements: Sequence[Statement], key: str = "") -> Steps[Rows]:
        """A transaction does no harm if it is repeated, so one whose connection broke is."""
        job = Job([(_numbered(sql), [*map(_escaped, values)]) for sql, values in statements], key)
        deadline, pause = time.monotonic() + _PATIENCE, 0.005
        while True:
            try:
                rows = yield from self._runner.run(job)
                return [tuple(map(_unescaped, row)) for row in rows]
            except errors.DivisionByZero:
                raise
            except psycopg.Error as error:
                if not self._may_pass(error) or time.monotonic() > deadline:
                    raise self._explained(error) from None
            yield from sleep(pause)
            pause = min(2 * pause, 0.25)

    def _may_pass(self, error: psycopg.Error) -> bool:
        """If it has never connected, the address is more likely wrong than the server away."""
        is_away = isinstance(error, psycopg.OperationalError) and error.sqlstate is None
        may_return = self._missing is not None and not isinstance(error, PoolClosed)
        return isinstance(error, _PASSING) or (is_away and may_return)

    def _explained(self, error: psycopg.Error) -> StorageError:
        """The server's further lines may quote a row."""
        cause = error.diag.message_primary or " ".join(str(error).split())
        what = "a PostgreSQL request failed" if error.sqlstate else "cannot connect to PostgreSQL"
        return StorageError(f"{what}: {self._pool.without_password(cause)}")


_databases: weakref.WeakSet[Database] = weakref.WeakSet()


def _start_anew() -> None:
    for database in _databases:
        database._pool.after_fork()
        database._runner = Runner(database._pool)


after_fork(_start_anew)


@functools.lru_cache(512)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def _escaped(value: Any) -> Any:
    """PostgreSQL's text holds no NUL. This keeps the order."""
    if type(value) is str and ("\0" in value or "\1" in value):
        return value.replace("\1", "\1\3").replace("\0", "\1\2")
    return value


def _unescaped(value: Any) -> Any:
    if type(value) is str and "\1" in value:
        return value.replace("\1\2", "\0").replace("\1\3", "\1")
    return value
