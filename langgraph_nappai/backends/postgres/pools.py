"""Where connections come from: a pool of our own, or the caller's, blocking or async."""

from __future__ import annotations

import asyncio
import inspect
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any, TypeAlias, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolClosed, PoolTimeout

from langgraph_nappai.backends.postgres import wire
from langgraph_nappai.backends.postgres.spares import Spares
from langgraph_nappai.backends.postgres.wire import Connection
from langgraph_nappai.core import private
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.secrets import without_passwords
from langgraph_nappai.core.steps import in_thread

T = TypeVar("T")
Source: TypeAlias = "str | ConnectionPool[Any] | AsyncConnectionPool[Any]"

POOL_SIZE = 10
_ASYNC_POOLS_SHARE = 4  # connections at once, and as many stand-ins
_LONGEST_WAIT = 30  # seconds, for a connection that others use
_ALL_IN_USE = f"all connections were in use for {_LONGEST_WAIT} seconds"
_LOOP_PATIENCE = 2  # seconds after which an event loop counts as blocked
_URL = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}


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
    return OwnPool(as_conninfo(str(source)))


def as_conninfo(text: str) -> str:
    """SQLAlchemy's form of a URL, which names a driver, is taken too."""
    if not text.strip():
        raise ValueError("the URL is blank")
    return _URL.sub("postgresql://", text.strip())


class Pool(ABC):
    """It lends connections to OS threads that may block."""

    def __init__(self, conninfo: Any, options: Any = None) -> None:
        self._settings = conninfo, options

    @abstractmethod
    def connection(self) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def after_fork(self) -> None: ...

    def note_caller(self) -> None:  # noqa: B027
        """Called on the caller's own OS thread."""

    def close(self) -> None:  # noqa: B027
        """Close the connections that are ours. This does not block."""

    def check_on_server(self) -> None:
        """A statement may take any time, so long as the server answers a new connection."""
        try:
            with closing(self._connect()) as db:
                wire.transact(db, [("SELECT 1", ())], _give_up)
        except (errors.ConnectionTimeout, wire.LostConnectionError):
            _give_up()
        except psycopg.Error:  # a refusal is an answer
            pass

    def without_password(self, text: str) -> str:
        """A URL may lack its scheme."""
        given = [one for one in self._settings if isinstance(one, str)]
        return without_passwords(text, [one if "://" in one else f"://{one}" for one in given])

    def _connect(self) -> psycopg.Connection[Any]:
        conninfo, given = map(_resolved, self._settings)
        options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(conninfo or "") | (given or {})
        options["client_encoding"] = "UTF8"
        try:
            return psycopg.connect("", **options)
        except UnicodeError:  # its arguments may hold a part of the password
            raise psycopg.OperationalError("the host's name is not valid") from None


class OwnPool(Pool):
    def __init__(self, conninfo: str) -> None:
        super().__init__(conninfo)
        self._spares = Spares()
        self._places = threading.Semaphore(POOL_SIZE)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with _one_of(self._places), self._spares.lend(self._connect) as db:
            yield db

    def after_fork(self) -> None:
        self._spares = Spares()
        self._places = threading.Semaphore(POOL_SIZE)

    def close(self) -> None:
        self._spares.close()


class CallersPool(Pool):
    def __init__(self, pool: ConnectionPool[Any] | AsyncConnectionPool[Any]) -> None:
        super().__init__(pool.conninfo, pool.kwargs)
        self._given: Any = pool
        self._is_inherited = False

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        if self._is_inherited:
            raise StorageError("an open pool does not survive a fork; open it later, or pass a URL")
        if self._given.closed:
            raise PoolClosed(f"the pool {self._given.name!r} is closed, or not open yet")
        try:
            with self._borrowed() as db:
                yield db
        except PoolTimeout:
            if self._given.get_stats().get("connections_errors"):
                self._connect().close()  # this raises the reason, which a pool keeps to itself
            raise

    def after_fork(self) -> None:
        self._is_inherited = not self._given.closed

    @contextmanager
    def _borrowed(self) -> Iterator[Connection]:
        db = self._given.getconn()
        try:
            yield db
        finally:
            self._given.putconn(db)


class CallersAsyncPool(CallersPool):
    """It lends only on its event loop. While that is blocked or unknown, spares stand in."""

    def __init__(self, pool: AsyncConnectionPool[Any]) -> None:
        super().__init__(pool)
        self._spares = Spares()
        self._places = threading.Semaphore(_ASYNC_POOLS_SHARE)
        self._share = asyncio.Semaphore(_ASYNC_POOLS_SHARE)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._overdue: Future[None] | None = None  # the loop is blocked until it has done this
        self.note_caller()

    def note_caller(self) -> None:
        """A caller may be on any loop, and the pool works only on its own."""
        loop = asyncio._get_running_loop()
        if self._loop is None and loop and private.runs_on(self._given, loop):
            self._loop = loop

    def close(self) -> None:
        self._spares.close()

    @contextmanager
    def _borrowed(self) -> Iterator[Connection]:
        loop = self._loop
        if loop and loop is asyncio._get_running_loop() and not self._is_blocked():
            self._overdue = _on(loop, asyncio.sleep(0))  # this very call blocks it
        if loop and (db := self._ask(loop)):
            try:
                yield db
            finally:
                _on(loop, self._give_back(db))
                self._spares.trim()
        else:
            with _one_of(self._places), self._spares.lend(self._stand_in) as db:
                yield db

    def _ask(self, loop: asyncio.AbstractEventLoop) -> Connection | None:
        """The wait may be long if the pool is in full use, but the loop must show signs of life."""
        if not loop.is_running() or self._is_blocked():
            return None
        asked: Future[Connection] = _on(loop, self._take())
        db = None
        try:
            while not wait([asked], _LOOP_PATIENCE / 2).done:
                sign = _on(loop, asyncio.sleep(0))
                if not wait([sign], _LOOP_PATIENCE / 2).done:
                    self._overdue = sign
                    return None
            db = None if asked.cancelled() else asked.result()
            return db
        finally:
            if db is None:
                asked.add_done_callback(partial(self._give_back_late, loop))

    def _is_blocked(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def _give_back_late(self, loop: asyncio.AbstractEventLoop, asked: Future[Connection]) -> None:
        if not (asked.cancelled() or asked.exception()):
            _on(loop, self._give_back(asked.result()))

    async def _take(self) -> Connection:
        """With only a share, the stand-ins do not come on top of a pool that we have filled."""
        try:
            async with asyncio.timeout(_LONGEST_WAIT):
                await self._share.acquire()
        except TimeoutError:
            raise PoolTimeout(_ALL_IN_USE) from None
        try:
            db: Connection = await self._given.getconn()
        except BaseException:
            self._share.release()
            raise
        return db

    async def _give_back(self, db: Connection) -> None:
        try:
            await self._given.putconn(db)
        finally:
            self._share.release()

    def _stand_in(self) -> Connection:
        """It is set up as the caller's are, or it might reach other tables."""

        async def connect() -> Connection:
            async with private.pool_like(self._given) as pool:
                await pool.wait(self._given.timeout)  # or it would make a second one
                db: Connection = await pool.getconn()
                return db

        return _on_new_loop(connect())


@contextmanager
def _one_of(places: threading.Semaphore) -> Iterator[None]:
    if not places.acquire(timeout=_LONGEST_WAIT):
        raise PoolTimeout(_ALL_IN_USE)
    try:
        yield
    finally:
        places.release()


def _give_up() -> None:
    raise psycopg.OperationalError("the server does not answer")


def _resolved(setting: Any) -> Any:
    """A pool may have a function in its place, blocking or async."""
    value = setting() if callable(setting) else setting
    return _on_new_loop(value) if inspect.iscoroutine(value) else value


def _on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> Future[T]:
    """A loop that has been closed is like one that is blocked for ever."""
    try:
        return asyncio.run_coroutine_threadsafe(work, loop)
    except RuntimeError:
        work.close()
        return Future()


def _on_new_loop(work: Coroutine[Any, Any, T]) -> T:
    def run() -> T:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            return runner.run(work)

    return in_thread(run).result()
