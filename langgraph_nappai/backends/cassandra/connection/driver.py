"""Single requests on a driver `Session`, which the caller and our other objects may share."""

from __future__ import annotations

import contextlib
import time
import weakref
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeAlias

from cassandra import InvalidRequest, OperationTimedOut
from cassandra.cluster import EXEC_PROFILE_DEFAULT, NoHostAvailable, Session
from cassandra.query import tuple_factory

Rows: TypeAlias = list[tuple[Any, ...]]
Page: TypeAlias = tuple[Rows, bytes | None, list[str]]  # rows, a cursor if more follow, warnings

_REPLY = "nappai_reply"  # the attribute in which a statement carries its future to the listener
_shared: weakref.WeakValueDictionary[Session, SharedSession] = weakref.WeakValueDictionary()
_prepared: weakref.WeakKeyDictionary[Any, dict[bytes, Any]] = weakref.WeakKeyDictionary()


class SharedSession:
    """Keeps one listener on a session, for as long as any of our objects uses that session."""

    def __init__(self, session: Session) -> None:
        self.session = session
        session.add_request_init_listener(_watch)
        weakref.finalize(self, session.remove_request_init_listener, _watch)

    @staticmethod
    def of(session: Session) -> SharedSession:
        return _shared.get(session) or _shared.setdefault(session, SharedSession(session))

    def send(self, statement: Any, reply: Future[Page], **options: Any) -> None:
        """Start a request. Its first reply or error completes `reply`."""
        setattr(statement, _REPLY, reply)
        # The driver can skip a listener while another one is being removed.
        _watch(self.session.execute_async(statement, **options))

    def prepare(self, cql: str) -> Any:
        """A statement that the driver can prepare again whenever a server forgets it."""
        fresh, cluster = self._prepare_patiently(cql), self.session.cluster
        # For a batch the driver looks the statement up by id, among weak references to the copies
        # prepared last. So each cluster has one copy, which outlives the object that asked for it.
        kept = _prepared.setdefault(cluster, {}).setdefault(fresh.query_id, fresh)
        cluster.add_prepared(kept.query_id, kept)
        return kept

    @property
    def timeout(self) -> float | None:
        """Seconds that the driver gives a request."""
        profile = self.session.get_execution_profile(EXEC_PROFILE_DEFAULT)
        return profile.request_timeout  # type: ignore[no-any-return]

    def nodes_up(self) -> list[Any]:
        return [host for host in self.session.get_pool_state() if host.is_up]

    def _prepare_patiently(self, cql: str) -> Any:
        """The node that is asked may be frozen, or may not have opened a new table yet."""
        for pause in (0.1, 0.5, 1, 2, 4):
            try:
                return self.session.prepare(cql)
            except (OperationTimedOut, InvalidRequest, NoHostAvailable):
                time.sleep(pause)
        return self.session.prepare(cql)


def causes(error: BaseException) -> list[BaseException]:
    """Each node's own error, where the driver gathered them."""
    each = error.errors if isinstance(error, NoHostAvailable) else None
    return list(each.values()) if each and isinstance(each, dict) else [error]


def fail(reply: Future[Page], error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):  # it was completed first
        reply.set_exception(error)


def _watch(request: Any) -> None:
    """Attach our callbacks before a request is sent, so that they run as each reply is read.

    Any later, the reply to a speculative request may have replaced the first one's cursor.
    """
    reply = getattr(request.query, _REPLY, None)
    if reply is None:
        return
    setattr(request.query, _REPLY, None)

    def on_rows(rows: Rows | None) -> None:
        request.clear_callbacks()  # they refer to the request, which would keep its rows alive
        cursor = request.result().paging_state  # waits until the warnings may be read, too
        with contextlib.suppress(InvalidStateError):
            reply.set_result((rows or [], cursor, request.warnings or []))

    request.row_factory = tuple_factory
    request.add_errback(lambda error: fail(reply, error))
    request.add_callback(on_rows)
