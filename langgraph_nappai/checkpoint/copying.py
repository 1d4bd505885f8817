"""Copying a thread's checkpoints, row for row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import catalog
from langgraph_nappai.checkpoint.log import index
from langgraph_nappai.checkpoint.log.backend import Change, Delete, Put
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.header import header_row
from langgraph_nappai.checkpoint.log.listing import from_note
from langgraph_nappai.checkpoint.log.reader import Survey
from langgraph_nappai.checkpoint.log.writer import ThreadLog, writes_part
from langgraph_nappai.checkpoint.status import guess_status
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.steps import Steps, retrying
from langgraph_nappai.format.codec import split_serde
from langgraph_nappai.format.layout import (
    CHECKPOINTS,
    CHILD,
    COPYING,
    HEADER,
    HIDDEN,
    RECORD,
    RESERVED,
)
from langgraph_nappai.format.records import ROOT, tips_of
from langgraph_nappai.format.values import Value


def copy_thread(
    threads: Threads, source_id: str, target_id: str, serde: SerializerProtocol
) -> Steps[bool]:
    """Say whether there was anything to copy."""
    _, cipher = split_serde(serde)

    def load() -> Steps[tuple[ThreadLog, Survey]]:
        source, _ = yield from threads.read(source_id)
        thread = yield from source.survey()
        yield from source.load_chunks(values_of(thread), cipher)
        return source, thread

    def store() -> Steps[None]:
        target, head = yield from threads.read(target_id)
        if head is not None:
            raise ValueError(f"thread {target_id!r} has checkpoints; delete it before copying")
        _restamp(thread, max(now() - last_stamp(thread), 0))
        with source.guard:
            chunks = source.chunks.unsent(tips_of(values_of(thread)), {}, cipher, 0, 0)
        yield from replace(threads, target, thread, chunks, source.header.namespaces, listed=listed)

    def listed(target: ThreadLog) -> Steps[list[Change]]:
        codec, latest = source.codec(serde), next((e for e in thread[ROOT] if e.visible), None)
        passed = yield from catalog.gathered(codec, source)
        updates = dict(from_note(serde, note) for _, note in source.header.updates.values())
        yield from target.write_header(threads.catalog.updates(codec, target, updates))
        status = guess_status(latest) if latest else None
        return threads.catalog.move(codec, target, last_stamp(thread), status, passed)

    source, thread = yield from retrying(load)
    if source_id == target_id or not any(thread.values()):
        return False
    yield from retrying(store)
    return True


def replace(
    threads: Threads,
    old: ThreadLog,
    thread: Survey,
    chunks: Iterable[Change],
    namespaces: Iterable[str],
    complete: Callable[[ThreadLog], Steps[None]] | None = None,
    listed: Callable[[ThreadLog], Steps[list[Change]]] | None = None,
) -> Steps[ThreadLog]:
    """Put these checkpoints in the place of a thread's own. Readers see all of them or none.

    `complete` adds what else belongs to the thread, while it is still hidden. As that may lie
    outside the thread's rows, such a copy also refuses runs until it is whole. `listed` gives the
    changes that enter it in the index.
    """
    if old.header.format or old.expired:
        yield from threads.erase(old, with_states=False)
    log = yield from threads.open_for_writing(old.thread_id)
    at, life, backend = log.header.tick(), log.expiry.life, log.backend
    try:
        hiding = header_row(at, COPYING, RESERVED if complete else "", life)
        yield from log.write([hiding, *log.expiry.rows_for_write(at, 0, 0)])
        changes = [chunk._replace(at=at, life=life) for chunk in chunks if isinstance(chunk, Put)]
        changes += [Put(at, *key, None, body, life) for key, body in _rows(thread)]
        changes += [header_row(at, CHILD + ns, "", life) for ns in namespaces]
        yield from log.write_all(changes)
        yield from backend.write_index(at, life, index.entries_in_use(log.thread_id, thread), [])
        if complete:
            yield from complete(log)
        at = log.header.tick()
        latest = next((entry for entry in thread[ROOT] if entry.visible), None)
        last: list[Change] = (yield from listed(log)) if listed else []
        last += [latest.summary(at, life)] if latest else []
        yield from backend.write(log.owner, [*last, Delete(at, CHECKPOINTS, HEADER, COPYING)])
    finally:
        log.gone = True  # it has not seen what it wrote
    log, _ = yield from threads.read(log.thread_id)
    threads.written(log)
    return log


def entries_of(thread: Survey) -> list[Entry]:
    return [entry for entries in thread.values() for entry in entries]


def values_of(thread: Survey) -> list[Value]:
    return [value for entry in entries_of(thread) for value in entry.values()]


def last_stamp(thread: Survey) -> int:
    return max((entry.last_stamp for entry in entries_of(thread)), default=0)


def _restamp(thread: Survey, shift: int) -> None:
    """The copy was last written now. Its fences are kept, as they tell which writes count."""
    for entry in entries_of(thread):
        entry.writes = tuple(w._replace(stamp=w.stamp + shift) for w in entry.writes)
        if record := entry.record:
            stamps = {"stamp": record.stamp + shift, "fence_stamp": record.fence_stamp + shift}
            entry.record = record._replace(**stamps)  # type: ignore[arg-type]


def _rows(thread: Survey) -> Iterator[tuple[tuple[str, str, str], bytes]]:
    for ns, entries in thread.items():
        for entry in (entry for entry in entries if not entry.void):
            parts = {CHILD + child: b"" for child in entry.children}
            parts |= {writes_part(w, body): body for w in entry.writes for body in [w.pack()]}
            if entry.record:
                parts[RECORD] = entry.record.pack()
            if entry.hidden:
                parts[HIDDEN] = b""
            yield from (((CHECKPOINTS + ns, entry.id, part), body) for part, body in parts.items())
