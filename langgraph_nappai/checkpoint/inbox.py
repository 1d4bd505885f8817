"""Finding threads by status and metadata, the last written first."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.locks import Hold
from langgraph_nappai.checkpoint.log.backend import IndexEntry, Listed
from langgraph_nappai.checkpoint.metadata import thread_matches
from langgraph_nappai.checkpoint.status import ThreadInfo, thread_info
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import IndexUnreadableError, StorageError
from langgraph_nappai.core.steps import Steps, retrying, together
from langgraph_nappai.format.records import Status

_INDEXED: tuple[Status, ...] = ("interrupted", "error")
_THREADS_AT_ONCE = 64
_SETTLED = 3600 * 10**6  # no write is in flight for this long, on any clock


def get_thread(
    serde: SerializerProtocol, threads: Threads, name: str, hold: Hold | None = None
) -> Steps[ThreadInfo | None]:
    def attempt() -> Steps[ThreadInfo | None]:
        log, entry = yield from threads.read(name, use=False)
        if hold:
            hold.just_read = log
        return (yield from thread_info(log.codec(serde), log, entry)) if entry else None

    return retrying(attempt)


def list_threads(
    serde: SerializerProtocol,
    threads: Threads,
    status: Status | None,
    metadata: Mapping[str, Any],
    limit: int | None,
) -> Steps[list[ThreadInfo]]:
    yield from threads.expire()
    entries = (yield from _stopped(threads)) if status in _INDEXED else None
    due = [Listed(entry.stamp, entry.thread_id, True) for entry in entries or ()]
    due.sort(reverse=True)
    has_more, last = entries is None, None
    found: list[ThreadInfo] = []
    checked: dict[str, ThreadInfo | None] = {}
    while (due or has_more) and (limit is None or len(found) < limit):
        size = _THREADS_AT_ONCE if metadata or limit is None else limit - len(found)
        if not due:
            due = yield from threads.backend.list_threads(last, size)
            has_more, last = len(due) == size, due[-1] if due else None
        some, due = due[:size], due[size:]
        wanted = (one for one in some if one.unfinished or status in (None, "finished"))
        names = list({one.thread_id: None for one in wanted if one.thread_id not in checked})
        infos = yield from together(get_thread(serde, threads, name) for name in names)
        checked.update(zip(names, infos, strict=True))
        found += [
            info
            for info in infos
            if info and status in (None, info.status) and thread_matches(info.metadata, metadata)
        ]
    yield from _remove_stale(threads, entries or {}, checked)
    return sorted(found, key=lambda info: info.updated_at, reverse=True)[:limit]


def _stopped(threads: Threads) -> Steps[dict[IndexEntry, int] | None]:
    """A subgraph's progress can turn one of these statuses into the other without a new entry."""
    try:
        found = yield from together(map(threads.backend.read_index, _INDEXED))
    except IndexUnreadableError:
        return None
    return {entry: at for entries in found for entry, at in entries.items()}


def _remove_stale(
    threads: Threads, entries: dict[IndexEntry, int], checked: dict[str, ThreadInfo | None]
) -> Steps[None]:
    """Remove what a worker that died between two writes has left in the index."""
    moved_on = {name for name, info in checked.items() if not info or info.status == "finished"}
    stale = [e for e in entries if e.thread_id in moved_on and e.stamp < now() - _SETTLED]
    if stale:
        with suppress(StorageError):  # the listing is right without it, and a role may only read
            yield from threads.backend.write_index(
                max(map(entries.__getitem__, stale)), 0, [], stale
            )
