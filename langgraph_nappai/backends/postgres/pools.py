"""Running statements on a pool: one that we open, or the caller's, blocking or async."""

from __future__ import annotations

import asyncio
import os
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeAlias

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout

from langgraph_nappai.backends.sql.statements import Statement
from langgraph_nappai.core import private
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.secrets import without_passwords
from langgraph_nappai.core.steps import Steps, Wait, in_thread, outcome, promise

Source: TypeAlias = "str | ConnectionPool[Any] | AsyncConnectionPool[Any]"
Rows: TypeAlias = list[Any]

POOL_SIZE = 10
_WORKERS = 2  # OS threads that serve async callers
_LARGEST_GROUP = 32  # each job holds a lock until its group ends
_URL = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
_LOOP_PATIENCE = 0.5  # seconds for an event loop to take up a blocking caller's statements
# After a transaction that failed, psycopg may be wrong about what a connection has prepared.
OUT_OF_STEP = (errors.InvalidSqlStatementName, errors.DuplicatePreparedStatement)
_inherited: list[object] = []  # in a forked child, to close these would cut the parent off


class Job(NamedTuple):
    """Statements that are one transaction, sent together. The last may give rows."""

    statements: Sequence[Statement]
    key: str = ""  # of the lock that it takes
    is_apart: bool = False  # it needs a BEGIN of its own


_ASK_FOR_PID = Job([("SELECT pg_backend_pid()", ())])


def pool_for(source: Source) -> Pool:
    if isinstance(source, AsyncConnectionPool):
        return CallersAsyncPool(source)
    if isinstance(source, ConnectionPool):
        return CallersPool(source)
    if not (isinstance(source, str) or hasattr(source, "scheme")):  # as pydantic's URLs have
        raise TypeError(
            "the first argument must be a URL, a key-value string or a pool of psycopg_pool, "
            f"not a {type(source).__name__}"
        )
    return Pool(as_conninfo(str(source)))


def as_conninfo(text: str) -> str:
    """SQLAlchemy's form of a URL, which names a driver, is taken too."""
    if not text.strip():
        raise ValueError("the URL is blank")
    return _URL.sub("postgresql://", text.strip())


class Pool:
    """Our own. It opens on first use, and again in a forked child."""

    def __init__(self, conninfo: Any, options: Any = None) -> None:
        self._conninfo = conninfo
        self._options = options
        self._may_prepare = False
        self._pool: ConnectionPool[Any] | None = None
        self._reset()

    def run(self, job: Job) -> Steps[Rows]:
        if self._pid != os.getpid():
            self._after_fork()
        rows: Rows = yield Wait(lambda: self._run(job), lambda: self._arun(job))
        return rows

    def learn_of_pooler(self) -> Steps[None]:
        """A pooler gives its clients process ids of its own, and may lose what they prepare."""
        on_server, as_told = yield from self.run(_ASK_FOR_PID)
        self._may_prepare = on_server == as_told

    def close(self) -> Steps[None]:
        pool, self._pool = self._pool, None
        if pool and self._pid == os.getpid():
            yield from outcome(in_thread(pool.close))

    def without_password(self, text: str) -> str:
        given = [self._conninfo] if isinstance(self._conninfo, str) else []
        return without_passwords(text, given)

    def _reset(self) -> None:
        self._pid, self._guard = os.getpid(), threading.Lock()
        self._workers = ThreadPoolExecutor(_WORKERS, "nappai-postgres")
        self._waiting: SimpleQueue[tuple[Job, Future[Rows]]] = SimpleQueue()

    def _after_fork(self) -> None:
        _inherited.append(self._pool)
        self._pool = None
        self._reset()

    def _run(self, job: Job) -> Rows:
        return self._run_together([job])[0]

    def _run_together(self, jobs: list[Job]) -> list[Rows]:
        """All of them in one transaction and one round trip."""
        with self._connection() as db, _closing_if_out_of_step(db):
            cursors = [psycopg.RawCursor(db, row_factory=tuple_row) for _ in jobs]
            pipeline = (
                db.pipeline() if len(jobs) > 1 or len(jobs[0].statements) > 1 else nullcontext()
            )
            with pipeline, db.transaction() if jobs[0].is_apart else nullcontext():
                for job, cursor in zip(jobs, cursors, strict=True):
                    for sql, values in job.statements:
                        cursor.execute(
                            sql, values, prepare=self._may_prepare and bool(values), binary=True
                        )
            return [
                _answer(job, db, cursor.fetchall() if cursor.description else [])
                for job, cursor in zip(jobs, cursors, strict=True)
            ]

    async def _arun(self, job: Job) -> Rows:
        """Group commit: what gathers while the workers are busy goes together."""
        result: Future[Rows] = promise()
        self._waiting.put((job, result))
        self._workers.submit(self._serve)
        return await asyncio.wrap_future(result)

    def _serve(self) -> None:
        group: list[tuple[Job, Future[Rows]]] = []
        with suppress(Empty):
            while len(group) < _LARGEST_GROUP:
                group.append(self._waiting.get_nowait())
        group.sort(key=lambda one: one[0].key)  # so that two groups take their locks in one order
        is_mixed = any(job.is_apart for job, _ in group)
        if group and (is_mixed or not self._settle(group)):
            for one in group:
                self._settle([one])

    def _settle(self, group: list[tuple[Job, Future[Rows]]]) -> bool:
        """False if the server has refused one of several, which must not fail the others."""
        try:
            answers = self._run_together([job for job, _ in group])
        except Exception as error:
            if len(group) > 1 and getattr(error, "sqlstate", None):
                return False
            for _, result in group:
                result.set_exception(error)
        else:
            for (_, result), rows in zip(group, answers, strict=True):
                result.set_result(rows)
        return True

    @contextmanager
    def _connection(self) -> Iterator[psycopg.Connection[Any]]:
        pool = self._pool or self._open()
        try:
            db = pool.getconn(timeout=1)
        except PoolTimeout:
            self._probe()
            raise
        try:
            yield db
        finally:
            pool.putconn(db)
            if db.broken:  # then so are the others, most likely
                pool.check()

    def _open(self) -> ConnectionPool[Any]:
        with self._guard:
            if self._pool is None:
                conninfo, options = self._probe()
                self._pool = ConnectionPool(
                    conninfo,
                    kwargs=options,
                    min_size=1,
                    max_size=POOL_SIZE,
                    reconnect_timeout=1,  # or else it backs off for minutes
                    open=True,
                )
                weakref.finalize(self, _close_in, os.getpid(), self._pool)
            return self._pool

    def _probe(self) -> tuple[str, dict[str, Any]]:
        """A pool says only that it has no connection. This raises the reason."""
        conninfo, given = (
            one() if callable(one) else one for one in (self._conninfo, self._options)
        )
        options: dict[str, Any] = (
            _DEFAULTS | conninfo_to_dict(conninfo) | (given or {}) | {"autocommit": True}
        )
        psycopg.connect("", **options).close()
        return "", options


class CallersPool(Pool):
    def __init__(self, pool: ConnectionPool[Any]) -> None:
        super().__init__(pool.conninfo, pool.kwargs)
        self._given = pool

    def _after_fork(self) -> None:
        raise StorageError("a pool does not survive a fork; pass a URL")

    def _connection(self) -> AbstractContextManager[psycopg.Connection[Any]]:  # type: ignore[override]
        return self._given.connection()


class CallersAsyncPool(Pool):
    """It works only on its event loop. While that is blocked or gone, a twin of it stands in."""

    def __init__(self, pool: AsyncConnectionPool[Any]) -> None:
        super().__init__(pool.conninfo, pool.kwargs)
        self._given = pool
        self._loop = asyncio._get_running_loop()
        self._twin: tuple[asyncio.AbstractEventLoop, AsyncConnectionPool[Any]] | None = None

    def close(self) -> Steps[None]:
        twin, self._twin = self._twin, None
        if twin and self._pid == os.getpid():
            loop, pool = twin
            yield from outcome(asyncio.run_coroutine_threadsafe(pool.close(), loop))
            loop.call_soon_threadsafe(loop.stop)

    def _after_fork(self) -> None:
        raise StorageError("a pool does not survive a fork; pass a URL")

    def _run(self, job: Job) -> Rows:
        loop, once = self._loop, threading.Lock()

        async def unless_too_late() -> Rows:
            return await self._on(self._given, job) if once.acquire(blocking=False) else []

        if loop and loop.is_running() and loop is not asyncio._get_running_loop():
            result = asyncio.run_coroutine_threadsafe(unless_too_late(), loop)
            with suppress(TimeoutError):
                return result.result(_LOOP_PATIENCE)
            if not once.acquire(blocking=False):
                return result.result()
        loop, pool = self._twin or self._open_twin()
        return asyncio.run_coroutine_threadsafe(self._on(pool, job), loop).result()

    def _open_twin(self) -> tuple[asyncio.AbstractEventLoop, AsyncConnectionPool[Any]]:
        """Its connections are set up as the caller's are, or they might reach other tables."""

        async def opened() -> AsyncConnectionPool[Any]:
            pool: AsyncConnectionPool[Any] = private.pool_like(self._given)
            await pool.open()
            return pool

        with self._guard:
            if self._twin is None:
                loop = asyncio.SelectorEventLoop()
                in_thread(loop.run_forever).add_done_callback(lambda _: loop.close())
                self._twin = loop, asyncio.run_coroutine_threadsafe(opened(), loop).result()
            return self._twin

    async def _arun(self, job: Job) -> Rows:
        self._loop = self._loop or asyncio.get_running_loop()
        is_there = self._loop is asyncio.get_running_loop()
        # A caller that is cancelled must not cut a commit short.
        return await asyncio.shield(
            self._on(self._given, job) if is_there else asyncio.to_thread(self._run, job)
        )

    async def _on(self, pool: AsyncConnectionPool[Any], job: Job) -> Rows:
        async with (
            pool.connection() as db,
            psycopg.AsyncRawCursor(db, row_factory=tuple_row) as cursor,
        ):
            pipeline = db.pipeline() if len(job.statements) > 1 else nullcontext()
            with _closing_if_out_of_step(db):
                async with pipeline, db.transaction() if job.is_apart else nullcontext():
                    for sql, values in job.statements:
                        prepare = self._may_prepare and bool(values)
                        await cursor.execute(sql, values, prepare=prepare, binary=True)
            return _answer(job, db, await cursor.fetchall() if cursor.description else [])


@contextmanager
def _closing_if_out_of_step(db: psycopg.BaseConnection[Any]) -> Iterator[None]:
    try:
        yield
    except OUT_OF_STEP:
        db.pgconn.finish()  # so that its pool replaces it
        raise


def _answer(job: Job, db: psycopg.BaseConnection[Any], rows: Rows) -> Rows:
    return [*rows, (db.info.backend_pid,)] if job is _ASK_FOR_PID else rows


def _close_in(pid: int, pool: ConnectionPool[Any]) -> None:
    if pid == os.getpid():
        with suppress(RuntimeError):  # the collector may run on one of the pool's own threads
            pool.close()
