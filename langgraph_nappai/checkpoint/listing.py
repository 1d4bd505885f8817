"""Finding the checkpoints for `list`, newest first, without reading past the last one wanted."""

from __future__ import annotations

from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.backend import LAST_ID, Thread
from langgraph_nappai.checkpoint.inbox import all_thread_ids
from langgraph_nappai.checkpoint.turns import Turns
from langgraph_nappai.core.clock import time_of
from langgraph_nappai.core.steps import Steps, retrying, together
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry

Found = tuple[Thread, str, Entry]
_MOST_THREADS_AT_ONCE = 64


class Query(NamedTuple):
    before: str | None
    metadata: dict[str, Any]
    limit: int | None

    def newest(self, found: list[Found]) -> list[Found]:
        return sorted(found, key=lambda one: one[2].id, reverse=True)[: self.limit]


def in_all_threads(serde: SerializerProtocol, turns: Turns, query: Query) -> Steps[list[Found]]:
    """Threads come last written first, so the search ends at one older than all it has found."""
    thread_ids = yield from all_thread_ids(turns)
    found: list[Found] = []
    done, size = 0, 2
    while done < len(thread_ids) and query.limit != 0:
        names, done = thread_ids[done : done + size], done + size
        results = yield from together(in_thread(serde, turns, n, None, None, query) for n in names)
        found += [one for some, _ in results for one in some]
        if query.limit is not None and len(found) >= query.limit:
            found = query.newest(found)
            if any(0 < written < time_of(found[-1][2].id) for _, written in results):
                break
        size = min(2 * size, _MOST_THREADS_AT_ONCE)
    return query.newest(found)


def in_thread(
    serde: SerializerProtocol,
    turns: Turns,
    thread_id: str,
    ns: str | None,
    id: str | None,
    query: Query,
) -> Steps[tuple[list[Found], int]]:
    """The matches in one namespace, or with None in all; and when the thread was last written."""

    def attempt() -> Steps[tuple[list[Found], int]]:
        thread = yield from turns.read(thread_id, use=False)
        codec = thread.codec(serde)
        due = [ROOT, *thread.header.namespaces] if ns is None else [ns]
        found: list[Found] = []
        searched: set[str] = set()
        while due:
            exact = id if ns is not None else None
            wide = query._replace(limit=None) if id else query
            results = yield from together(_search(codec, thread, name, exact, wide) for name in due)
            searched.update(due)
            found += [one for some, _ in results for one in some if id in (None, one[2].id)]
            called = {child for _, children in results for child in children}
            due = sorted(called - searched) if ns is None else []
        return query.newest(found), thread.header.stamp

    return retrying(attempt)


def _search(
    codec: Codec, thread: Thread, ns: str, id: str | None, query: Query
) -> Steps[tuple[list[Found], set[str]]]:
    """The newest matches in a namespace, and the subgraphs called from the entries on the way."""
    found: list[Found] = []
    children: set[str] = set()
    before, limit = query.before, query.limit
    size = None if limit is None else limit + 1
    while True:
        page = yield from thread.scan(ns, top=id or before or LAST_ID, bottom=id or "", limit=size)
        children.update(child for entry in page if not entry.hidden for child in entry.children)
        visible = [(e, e.visible) for e in page if before is None or e.id < before]
        pairs = [(entry, record.metadata) for entry, record in visible if record]
        if query.metadata:
            yield from thread.load([metadata for _, metadata in pairs], codec.cipher)
            pairs = [pair for pair in pairs if _has(codec.unpack(pair[1]), query.metadata)]
        found += [(thread, ns, entry) for entry, _ in pairs]
        if size is None or limit is None or len(page) < size or len(found) >= limit:
            return found[:limit], children
        before, size = page[-1].id, size * 4


def _has(metadata: dict[str, Any], wanted: dict[str, Any]) -> bool:
    return all(metadata.get(key) == value for key, value in wanted.items())
