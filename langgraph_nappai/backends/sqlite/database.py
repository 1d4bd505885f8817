"""One connection to an SQLite file: opening it, waiting for other processes, and removing rows."""

from __future__ import annotations

import asyncio
import os
import random
import shlex
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from langgraph_nappai.backends.sql.statements import Statement
from langgraph_nappai.core.errors import StorageError, check_format
from langgraph_nappai.core.steps import Steps, Wait

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")
FilePath: TypeAlias = str | os.PathLike[str]
Work: TypeAlias = Callable[[sqlite3.Connection], T]

# Every table has the column `expires`, in seconds since 1970, where NULL is for ever.
NOW = "((julianday('now') - 2440587.5) * 86400)"
LIVE = f"(expires IS NULL OR expires > {NOW})"

_LONGEST_WAIT = 60  # seconds, for another program's transaction
_LONGEST_SCRUB = 1  # seconds, for readers to leave the write-ahead log
_SWEEP_INTERVAL = 10  # seconds
_FEW_ROWS = 100  # after a sweep that removed fewer, none are left
_open = partial(sqlite3.connect, timeout=0, isolation_level=None, check_same_thread=False, uri=True)
# Without `fullfsync`, macOS reports a write that is still in the disk's cache.
_PRAGMAS = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"
_OLDEST = (3, 24, 0)
_VERSIONS = "nappai_schema (name TEXT PRIMARY KEY, version INTEGER, id TEXT) WITHOUT ROWID"


class Schema(NamedTuple):
    name: str
    version: int
    tables: Mapping[str, str]  # the columns and keys of each, apart from `expires`
    sweep: Sequence[str]  # removes what has expired by `:now`
    indexes: tuple[str, ...] = ()
    fill: tuple[str, ...] = ()  # fills the new tables from those of the version before
    retire: tuple[str, ...] = ()  # then drops what only that version used


class _LogLock:
    """Keeps a checkpoint of the write-ahead log apart from another connection's write.

    Before 3.51.3, SQLite can corrupt a file if the two meet. It takes no locks of its own on the
    log, so closing a descriptor of that file drops none.
    """

    is_needed = sys.platform != "win32" and sqlite3.sqlite_version_info < (3, 51, 3)

    def __init__(self, path: str) -> None:
        self._path = path
        self._log: FileIO | None = None

    def __enter__(self) -> None:
        if self.is_needed and not self._log:
            with suppress(FileNotFoundError):  # then there is nothing to checkpoint
                self._log = FileIO(self._path)
        if self._log:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def __exit__(self, *exc_info: object) -> None:
        if self._log:
            fcntl.flock(self._log, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._log:
            self._log.close()
        self._log = None


class Database:
    role = "local"
    longest_key = 10**9

    def __init__(self, path: FilePath, schema: Schema, read_only: bool) -> None:
        if isinstance(path, sqlite3.Connection):
            raise TypeError("path must be a file's path, such as 'agent.db', not a connection")
        if str(path).startswith("sqlite://"):
            raise ValueError("path must be a file's path, such as 'agent.db', not a URL")
        if str(path).strip() in ("", ":memory:"):
            raise ValueError(f"path must name a file, not {path!r}; the InMemory classes need none")
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self.location = shlex.quote(str(self.path))
        self._schema = schema
        self._read_only = read_only
        self._connection: sqlite3.Connection | None = None
        self._unlocked_state: object = None  # of the file, if it is being read without locks
        self._sweep_at = 0.0
        self._must_scrub = False
        self._log_lock = _LogLock(f"{self.path}-wal")
        self._guard = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "nappai-sqlite")
        self._abandoned: Future[Any] | None = None  # the worker's call, if its caller was cancelled
        with _registry_guard:
            _databases.add(self)

    def describe(self, table: str) -> str:
        return str(self.path)

    def identity(self) -> Steps[str]:
        [(id,)] = yield from self.query(
            "SELECT id FROM nappai_schema WHERE name = ?", self._schema.name
        )
        return f"sqlite:{id}"

    def query(self, sql: str, *values: object) -> Steps[list[Any]]:
        return self._call(lambda: self._retry(lambda db: db.execute(sql, values).fetchall()))

    def has_tables(self) -> Steps[bool]:
        """False only if it is read-only and the file lacks them, so that it reads as empty."""
        [(_, _, file), *_] = yield from self.query("PRAGMA database_list")
        return bool(file)

    def transact(
        self,
        statements: Sequence[Statement],
        condition: Statement | None = None,
        *,
        key: str | None = None,
        removes: bool = False,
    ) -> Steps[bool]:
        def work(db: sqlite3.Connection) -> bool:
            if condition and not db.execute(*condition).rowcount:
                return False
            for statement in statements:
                db.execute(*statement)
            return True

        return self.write(work, removes)

    def write(self, work: Work[T], scrub: bool = False) -> Steps[T]:
        """Do `work` in one transaction. With `scrub`, what it removes also leaves the log."""

        def transaction(db: sqlite3.Connection) -> T:
            with self._log_lock, db:
                db.execute("BEGIN IMMEDIATE")
                swept = time.monotonic() >= self._sweep_at and self._sweep(db)
                result = work(db)
            self._must_scrub |= scrub or swept
            return result

        def commit() -> T:
            result = self._retry(transaction)
            if self._must_scrub:
                with suppress(StorageError):  # the write stands, and the next one tries again
                    self._retry(self._scrub, _LONGEST_SCRUB if scrub else 0)
            return result

        return self._call(commit)

    def close(self) -> Steps[None]:
        def disconnect() -> None:
            with self._guard:
                self._disconnect()

        return self._call(disconnect)

    def _call(self, call: Callable[[], T]) -> Steps[T]:
        def blocking() -> T:
            if self._abandoned:  # or it might land later, and undo this one
                wait([self._abandoned])
            return call()

        async def awaiting() -> T:
            future = self._worker.submit(call)
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                if not future.cancel() and future.running():
                    self._abandoned = future
                raise

        result: T = yield Wait(blocking, awaiting)
        return result

    def _retry(self, work: Work[T], patience: float | None = None) -> T:
        """SQLite's own waiting backs off so far that a busy process can starve the others."""
        deadline = time.monotonic() + (_LONGEST_WAIT if patience is None else patience)
        while True:
            with self._guard:
                try:
                    return self._attempt(work)
                except (sqlite3.Error, OSError) as error:
                    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                    is_busy = code == sqlite3.SQLITE_BUSY or isinstance(error, BlockingIOError)
                    if not is_busy:
                        self._disconnect()
                    if not is_busy or time.monotonic() >= deadline:
                        raise StorageError(f"{self.path}: {self._cause(error, code)}") from error
            time.sleep(random.uniform(0, 0.004))

    def _attempt(self, work: Work[T]) -> T:
        try:
            return work(self._connection or self._connect())
        finally:
            if self._unlocked_state and self._unlocked_state != self._file_state():
                self._disconnect()
                raise BlockingIOError("the file keeps changing")

    def _cause(self, error: Exception, code: int) -> str:
        if not os.path.isdir(self.path.parent):
            return f"the folder {self.path.parent} does not exist"
        if os.path.isdir(self.path):
            return "this is a folder, not a file"
        if code == sqlite3.SQLITE_CANTOPEN:
            return f"{error}: it is missing, or it or its folder is not accessible"
        return f"{error}: the disk may be full" if code == sqlite3.SQLITE_IOERR else str(error)

    def _file_state(self) -> object:
        """What changes when the file is written, or None while a log may hold part of its data."""
        if any(os.path.exists(f"{self.path}-{log}") for log in ("wal", "journal")):
            return None
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise StorageError(
                f"Python has SQLite {sqlite3.sqlite_version}, and 3.24 is the oldest that works"
            )
        may_write = all(os.access(one, os.W_OK) for one in (self.path, self.path.parent))
        read_only = self._read_only or (self.path.exists() and not may_write)
        # To take locks, even a reader would create two files beside this one.
        self._unlocked_state = self._file_state() if read_only else None
        mode = "ro&immutable=1" if self._unlocked_state else "ro" if read_only else "rwc"
        db = _open(f"{self.path.as_uri()}?mode={mode}")
        try:
            db.executescript(_PRAGMAS)
            db.text_factory = partial(str, errors="replace")  # damage must not stop a delete
            if db.execute("PRAGMA encoding").fetchall() != [("UTF-8",)]:  # ids would sort wrongly
                raise StorageError(f"{self.path}: the database's encoding must be UTF-8")
            if not self._is_current(db):
                if read_only and not self._version(db):  # it reads as empty
                    db.close()
                    db = _open(":memory:")
                self._create_tables(db, read_only)
            db.execute("PRAGMA query_only = ON" if read_only else "PRAGMA journal_mode = WAL")
        except BaseException:
            db.close()
            raise
        self._connection = db
        return db

    def _version(self, db: sqlite3.Connection) -> int:
        if "nappai_schema" not in _names(db):
            return 0
        ours = db.execute("SELECT version FROM nappai_schema WHERE name = ?", [self._schema.name])
        version = max((version for (version,) in ours), default=0)
        check_format(version, self._schema.version, str(self.path))
        return int(version)

    def _is_current(self, db: sqlite3.Connection) -> bool:
        schema = self._schema
        return self._version(db) == schema.version and _names(db) >= schema.tables.keys()

    def _create_tables(self, db: sqlite3.Connection, read_only: bool) -> None:
        """A file that is only read gets the tables that it lacks as temporary ones."""
        schema = self._schema
        with db:
            db.execute("BEGIN" if read_only else "BEGIN IMMEDIATE")
            if self._is_current(db):  # another process was first
                return
            version, names = self._version(db), _names(db)
            is_old, leaves_file = 0 < version < schema.version, read_only and version
            for table in (table for table in schema.tables if table not in names):
                kind = "TEMP TABLE" if leaves_file else "TABLE"
                db.execute(f"CREATE {kind} {table} (expires REAL, {schema.tables[table]})")
                db.execute(
                    f"CREATE INDEX {table}_expires ON {table} (expires) WHERE expires IS NOT NULL"
                )
            indexes = (
                one for one in schema.indexes if not leaves_file or _table_of(one) not in names
            )
            for statement in (*(schema.fill if is_old else ()), *indexes):
                db.execute(statement)
            if not leaves_file:
                for statement in schema.retire if is_old else ():
                    db.execute(statement)
                db.execute(f"CREATE TABLE IF NOT EXISTS {_VERSIONS}")
                row = (schema.name, schema.version, os.urandom(12).hex())
                db.execute("REPLACE INTO nappai_schema VALUES (?, ?, ?)", row)

    def _sweep(self, db: sqlite3.Connection) -> bool:
        """Remove what has expired, and say whether there was any."""
        statements = self._schema.sweep
        [(now,)] = db.execute(f"SELECT {NOW}")
        most = max(db.execute(statement, {"now": now}).rowcount for statement in statements)
        if most < _FEW_ROWS:
            self._sweep_at = time.monotonic() + _SWEEP_INTERVAL
        return most > 0

    def _scrub(self, db: sqlite3.Connection) -> None:
        """`secure_delete` blanks a page, but its earlier versions stay in the write-ahead log."""
        with self._log_lock:
            [(self._must_scrub, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if self._must_scrub:
            raise BlockingIOError("the log is in use")

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._log_lock.close()
        self._connection = self._unlocked_state = None


def _table_of(index: str) -> str:
    return index.partition(" ON ")[2].split()[0]


def _names(db: sqlite3.Connection) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM sqlite_master")}


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_registry_guard = threading.Lock()


def _before_fork() -> None:
    """A child that inherits a connection believes it has its parent's locks, and loses data."""
    _registry_guard.acquire()
    for database in _databases:
        database._guard.acquire()
        database._disconnect()


def _after_fork(in_child: bool = False) -> None:
    for database in _databases:
        if in_child:
            database._worker, database._abandoned = ThreadPoolExecutor(1, "nappai-sqlite"), None
        database._guard.release()
    _registry_guard.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=lambda: _after_fork(True)
    )
