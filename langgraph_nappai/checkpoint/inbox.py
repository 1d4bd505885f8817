"""Describing threads, and finding them by status and metadata, a page at a time."""

from __future__ import annotations

import base64
import dataclasses
import logging
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Interrupt

from langgraph_nappai.checkpoint.backend import Position, Thread, ThreadSearch
from langgraph_nappai.checkpoint.metadata import from_note, metadata_of, scope_of, thread_matches
from langgraph_nappai.checkpoint.progress import progress_of
from langgraph_nappai.checkpoint.status import ThreadInfo
from langgraph_nappai.checkpoint.turns import Turns
from langgraph_nappai.core.clock import date_of, ticks_at
from langgraph_nappai.core.errors import OutdatedError, StorageError, UnreadableError, WrongKeyError
from langgraph_nappai.core.steps import Steps, ready, retrying, together
from langgraph_nappai.format.records import Status

logger = logging.getLogger("langgraph_nappai")

_THREADS_AT_ONCE = 64
_ALL = 2**30


class ThreadQuery(NamedTuple):
    status: Status | None = None
    metadata: Mapping[str, Any] = {}
    limit: int | None = None
    before: Position | None = None
    locked: bool | None = None
    # If given, threads without checkpoints are listed too, where this says yes.
    include_expired: Callable[[Thread], Steps[bool]] | None = None
    written_until: int | None = None  # a stamp
    oldest_first: bool = False


def cursor_of(position: Position) -> str:
    data = position.stamp.to_bytes(8) + position.thread_id.encode(errors="surrogatepass")
    return base64.urlsafe_b64encode(zlib.crc32(data).to_bytes(4) + data).decode().rstrip("=")


def parse_cursor(cursor: object) -> Position:
    text = cursor.strip() if isinstance(cursor, str) else ""
    with suppress(ValueError):
        data = base64.urlsafe_b64decode(text + "===")
        position = Position(int.from_bytes(data[4:12]), data[12:].decode(errors="surrogatepass"))
        if cursor_of(position) == text:
            return position
    raise ValueError("before must be the cursor of a thread that was listed, unchanged")


def describe(serde: SerializerProtocol, thread: Thread) -> Steps[ThreadInfo]:
    """A thread without checkpoints is described as expired. No state is opened."""
    codec, header, is_expired = thread.codec(serde), thread.header, thread.latest is None
    progress = yield from progress_of(codec, thread)
    metadata = yield from metadata_of(codec, thread)
    status, stamp = header.status, header.stamp
    if header.is_legacy:
        status, stamp = progress.status, progress.stamp or stamp
    if thread.is_starting:
        status = "pending"
    errors = []
    if status == "error":
        errors = progress.errors or ([from_note(serde, header.error)] if header.error else [])
    return ThreadInfo(
        thread_id=thread.id,
        status=status if status and not is_expired else "finished",
        interrupts=[_as_interrupt(question.interrupt) for question in progress.waiting.values()],
        errors=errors,
        updated_at=date_of(ticks_at(stamp)),
        metadata=metadata,
        cursor=cursor_of(Position(stamp, thread.id)),
        locked=thread.is_locked,
        expired=is_expired,
    )


def _as_interrupt(asked: Any) -> Any:
    """A serializer may give a stand-in for what it will not open, such as a pickle."""
    return asked if hasattr(asked, "value") else Interrupt(asked)


def all_thread_ids(turns: Turns, *, include_expired: bool = False) -> Steps[list[str]]:
    """The last written first. Some may have gone."""
    yield from turns.commit_all()
    search = ThreadSearch(include_expired=include_expired)
    found, _ = yield from turns.backend.find(search, None, _ALL)
    return list(dict.fromkeys(position.thread_id for position in found))


def to_erase(
    serde: SerializerProtocol, turns: Turns, metadata: Mapping[str, Any]
) -> Steps[tuple[list[str], dict[str, str]]]:
    """All threads with this metadata, expired or in a stock saver's tables, and unreadable ones."""
    search = Search(
        serde, turns, ThreadQuery(metadata=metadata, include_expired=lambda _: ready(True))
    )
    names = [one.thread_id for one in (yield from search.run(despite_unreadable=True))]
    for name, first in (yield from turns.backend.other_savers_metadata()).items():
        if name not in names and thread_matches(first, metadata):
            own = yield from turns.backend.read(name, use=False)
            names += [] if own.latest or own.labels else [name]  # it may have another owner now
    return names, search.unreadable


class Search:
    """One listing. The backend names candidates, and each is checked against its thread."""

    def __init__(self, serde: SerializerProtocol, turns: Turns, query: ThreadQuery) -> None:
        self.unreadable: dict[str, str] = {}  # the reason, by thread id
        self._wrong_keys: list[WrongKeyError] = []
        self._serde = serde
        self._turns = turns
        self._query = query
        # A whole list must miss no thread that moves up meanwhile. A page must not repeat one.
        self._is_whole = query.limit is None and query.before is None

    def run(self, *, despite_unreadable: bool = False) -> Steps[list[ThreadInfo]]:
        query, found, checked = self._query, dict[str, ThreadInfo](), 0
        scopes = {key: scope_of(key, value) for key, value in query.metadata.items()}
        search = ThreadSearch(
            query.status,
            {key: scope for key, scope in scopes.items() if scope},
            query.include_expired is not None,
            query.oldest_first,
        )
        yield from self._turns.commit_all()
        due: list[Position] = []
        before, has_more, until = query.before, True, query.written_until
        if until is not None and not query.oldest_first:
            before = min(filter(None, [before, Position(until + 1, "")]))
        while (due or has_more) and (query.limit is None or len(found) < query.limit):
            size = _THREADS_AT_ONCE if query.limit is None else query.limit - len(found)
            size = min(max(size, min(checked, _THREADS_AT_ONCE)), 1000)  # most may not match
            if not due:
                wanted = _ALL if self._is_whole else size
                due, has_more = yield from self._turns.backend.find(search, before, wanted)
                before = due[-1] if due else None
                if until is not None and before and before.stamp > until:
                    due, has_more = [one for one in due if one.stamp <= until], False
            some, due, checked = due[:size], due[size:], checked + size
            for info in (yield from together(map(self._check, some), 32)):
                if info:
                    found.setdefault(info.thread_id, info)
        if len(self._wrong_keys) > len(found):
            raise self._wrong_keys[0]
        # A few unreadable threads are skipped, but they must not pass for there being none.
        if self.unreadable and not (found or query.before or despite_unreadable):
            name, cause = min(self.unreadable.items())
            raise UnreadableError(f"no thread is listed, and {name!r} cannot be read: {cause}")
        infos = list(found.values())
        if self._is_whole:
            infos.sort(key=lambda info: info.updated_at, reverse=not query.oldest_first)
        return infos[: query.limit]

    def _check(self, position: Position) -> Steps[ThreadInfo | None]:
        query, name, backend = self._query, position.thread_id, self._turns.backend

        def attempt() -> Steps[tuple[Thread, ThreadInfo | None]]:
            thread = yield from backend.read(name, use=False)
            is_listed = (yield from backend.is_listed(thread, position)) or self._is_whole
            return thread, (yield from describe(self._serde, thread)) if is_listed else None

        try:
            thread, info = yield from retrying(attempt)
        except Exception as error:
            if type(error) is StorageError:  # it is storage that fails, not this one thread
                raise
            cause = error if isinstance(error, UnreadableError | OutdatedError) else type(error)
            logger.warning("thread %r cannot be read, so it is not listed: %s", name, cause)
            self.unreadable[name] = str(cause)
            self._wrong_keys += [error] if isinstance(error, WrongKeyError) else []
            return None
        if not (info and query.status in (None, info.status)):
            return None
        if query.written_until is not None and thread.header.stamp > query.written_until:
            return None
        is_wanted = query.locked in (None, info.locked)
        is_wanted = is_wanted and thread_matches(info.metadata, query.metadata)
        if is_wanted and info.expired:
            is_wanted = bool(query.include_expired and (yield from query.include_expired(thread)))
        return dataclasses.replace(info, cursor=cursor_of(position)) if is_wanted else None
