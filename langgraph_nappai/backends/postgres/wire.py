"""One transaction on one connection, in one round trip.

This goes to libpq itself. psycopg's pipeline sends statement by statement, so a worker that stands
still keeps its locks, and one that is interrupted commits the half that it has sent.
"""

from __future__ import annotations

import os
import selectors
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import psycopg
from psycopg import errors, pq
from psycopg.abc import Transformer as Adapter
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGconn, PGresult

from langgraph_nappai.backends.sql.statements import Statement

Connection: TypeAlias = "psycopg.BaseConnection[Any]"  # blocking or async: both wrap libpq's
Rows: TypeAlias = list[Any]

SILENCE = 10  # seconds after which it is in doubt that the server is there
_MOST_PREPARED = 100  # on a connection
_LARGE = 1024 * 1024  # bytes; libpq is slow to send from a much longer queue
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_Shape: TypeAlias = tuple[bytes, tuple[int, ...]]  # a statement, and the types of its values
# The names of what each connection has prepared, by last use. None if it may lose them.
_prepared: weakref.WeakKeyDictionary[Connection, dict[_Shape, bytes] | None]
_prepared = weakref.WeakKeyDictionary()


class LostConnectionError(psycopg.OperationalError):
    """The transaction has landed whole, or not at all."""


class _Command(NamedTuple):
    shape: _Shape
    values: list[Any]
    formats: list[pq.Format] | None


def transact(
    db: Connection,
    statements: Sequence[Statement],
    on_silence: Callable[[], None],
    isolation: str = "READ COMMITTED",
) -> list[Rows]:
    """The rows of each statement. `on_silence` may raise, to end the wait.

    Under a stricter `isolation`, a transaction would not see what it had waited for at a lock.
    """
    adapter = Transformer(db)
    commands = [_command(adapter, *statement) for statement in statements]
    is_new = db not in _prepared
    if is_new:
        commands.append(_command(adapter, "SELECT pg_backend_pid()"))
    names, exchange = _prepared.get(db), _Exchange(db.pgconn, on_silence)
    try:
        results = exchange.run(commands, isolation, names)
    except errors.InvalidSqlStatementName:  # as after DISCARD ALL
        _prepared[db] = None
        results = exchange.run(commands, isolation, None)
    answers = [_rows(adapter, result) for result in results]
    if is_new:  # a pooler gives its clients process ids of its own
        is_direct = answers.pop() == [(db.pgconn.backend_pid,)]
        _prepared[db] = {} if is_direct and db.prepare_threshold is not None else None
    return answers


class _Exchange:
    def __init__(self, link: PGconn, on_silence: Callable[[], None]) -> None:
        self._link = link
        self._on_silence = on_silence

    def run(
        self, commands: list[_Command], isolation: str, names: dict[_Shape, bytes] | None
    ) -> list[PGresult]:
        before, after = [], []
        while names and len(names) > _MOST_PREPARED:
            before.append(_plain(b"DEALLOCATE " + names.pop(next(iter(names)))))
        if len(commands) > 1:
            before.insert(0, _plain(f"BEGIN ISOLATION LEVEL {isolation}".encode()))
            after.append(_plain(b"COMMIT"))
        results = self._round_trip([*before, *commands, *after], names)
        if failure := next(filter(_has_failed, results), None):
            if self._link.transaction_status != pq.TransactionStatus.IDLE:
                self._round_trip([_plain(b"ROLLBACK")], None)
            raise errors.error_from_result(failure)
        return results[len(before) :][: len(commands)]

    def _round_trip(
        self, commands: list[_Command], names: dict[_Shape, bytes] | None
    ) -> list[PGresult]:
        try:
            self._link.enter_pipeline_mode()
            preparing = self._send(commands, names)
            results = self._receive()
            self._link.exit_pipeline_mode()
        except BaseException as error:
            self._link.finish()  # the server undoes a transaction whose end it has not got
            if isinstance(error, psycopg.OperationalError):
                raise LostConnectionError(str(error)) from None
            raise
        outcomes = []  # of the commands, or of preparing them if that has failed
        for shape, result in zip(preparing, results, strict=True):
            if names and shape and result.status != pq.ExecStatus.COMMAND_OK:
                del names[shape]
            if not shape or _has_failed(result):
                outcomes.append(result)
        return outcomes

    def _send(
        self, commands: list[_Command], names: dict[_Shape, bytes] | None
    ) -> list[_Shape | None]:
        """For each result that is to come, the statement whose preparing it reports, if any."""
        link, queued = self._link, 0
        preparing: list[_Shape | None] = []
        for shape, values, formats in commands:
            if names is None or not values:
                link.send_query_params(shape[0], values, shape[1], formats, pq.Format.BINARY)
            else:
                if not (name := names.pop(shape, None)):
                    name = f"nappai_{os.urandom(8).hex()}".encode()
                    link.send_prepare(name, *shape)
                    preparing.append(shape)
                names[shape] = name
                link.send_query_prepared(name, values, formats, pq.Format.BINARY)
            preparing.append(None)
            queued += sum(map(len, filter(None, values)))
            if queued > _LARGE:
                self._flush()
                queued = 0
        link.pipeline_sync()
        self._flush()
        return preparing

    def _flush(self) -> None:
        while self._link.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)

    def _receive(self) -> list[PGresult]:
        results: list[PGresult] = []
        while self._link.status == pq.ConnStatus.OK:
            if self._link.is_busy():
                self._wait(selectors.EVENT_READ)
            elif (result := self._link.get_result()) is None:  # between two commands
                continue
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            elif _has_failed(result) and _ends_session(result):
                cause = errors.error_from_result(result)
                raise psycopg.OperationalError(cause.diag.message_primary or str(cause))
            else:
                results.append(result)
        raise psycopg.OperationalError("the connection is lost")

    def _wait(self, events: int) -> None:
        with _Selector() as selector:
            selector.register(self._link.socket, events)
            while not selector.select(SILENCE):
                self._on_silence()
        self._link.consume_input()


def _command(adapter: Adapter, sql: str, values: Sequence[Any] = ()) -> _Command:
    dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
    return _Command((sql.encode(), adapter.types or ()), list(dumped), adapter.formats)


def _plain(sql: bytes) -> _Command:
    return _Command((sql, ()), [], None)


def _rows(adapter: Adapter, result: PGresult) -> Rows:
    if not result.ntuples:
        return []
    adapter.set_pgresult(result)
    return adapter.load_rows(0, result.ntuples, tuple)


def _has_failed(result: PGresult) -> bool:
    return result.status == pq.ExecStatus.FATAL_ERROR


def _ends_session(result: PGresult) -> bool:
    """A pooler's errors and libpq's own lack this field, and end it too."""
    return result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR"
