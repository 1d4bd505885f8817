"""Copying one thread's checkpoints to another, row for row."""

from __future__ import annotations

from collections.abc import Iterator

from langgraph_nappai.checkpoint.log import index
from langgraph_nappai.checkpoint.log.backend import Delete, Put
from langgraph_nappai.checkpoint.log.header import header_row
from langgraph_nappai.checkpoint.log.reader import Survey
from langgraph_nappai.checkpoint.log.writer import ThreadLog, writes_part
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.steps import Steps, retrying
from langgraph_nappai.format.chunks import Cipher
from langgraph_nappai.format.layout import CHECKPOINTS, CHILD, COPYING, HEADER, HIDDEN, RECORD
from langgraph_nappai.format.records import ROOT, tips_of
from langgraph_nappai.format.values import Value


def copy_thread(threads: Threads, source_id: str, target_id: str, cipher: Cipher) -> Steps[bool]:
    """Say whether there was anything to copy."""

    def load() -> Steps[tuple[ThreadLog, Survey]]:
        source, _ = yield from threads.read(source_id)
        thread = yield from source.survey()
        yield from source.load_chunks(_values(thread), cipher)
        return source, thread

    def store() -> Steps[None]:
        target, head = yield from threads.read(target_id)
        if head is not None:
            raise ValueError(f"thread {target_id!r} has checkpoints; delete it before copying")
        if target.header.format:  # a removal has left rows that no checkpoint shows
            yield from threads.erase(target, with_states=False)
        target = yield from threads.open_for_writing(target_id)
        try:
            yield from _paste(source, thread, target, cipher)
        finally:
            target.gone = True  # it has not seen what it wrote
        target, _ = yield from threads.read(target_id)
        threads.written(target)

    source, thread = yield from retrying(load)
    if source_id == target_id or not any(thread.values()):
        return False
    yield from retrying(store)
    return True


def _paste(source: ThreadLog, thread: Survey, target: ThreadLog, cipher: Cipher) -> Steps[None]:
    at, life, backend = target.header.tick(), target.expiry.life, target.backend
    opening = [header_row(at, COPYING, "", life), *target.expiry.rows_for_write(at, 0, 0)]
    yield from backend.write(target.owner, opening)
    _restamp(thread, max(now() - source.stamp, 0))
    with source.guard:
        changes = source.chunks.unsent(tips_of(_values(thread)), {}, cipher, at, life)
    changes += [Put(at, *key, None, body, life) for key, body in _rows(thread)]
    changes += [header_row(at, CHILD + ns, "", life) for ns in source.header.namespaces]
    yield from target.write_all(changes)
    yield from backend.write_index(at, life, index.entries_in_use(target.thread_id, thread), [])
    latest = next((entry for entry in thread[ROOT] if entry.visible), None)
    summary = [latest.summary(at, life)] if latest else []
    yield from backend.write(target.owner, [*summary, Delete(at, CHECKPOINTS, HEADER, COPYING)])


def _values(thread: Survey) -> list[Value]:
    return [value for entries in thread.values() for entry in entries for value in entry.values()]


def _restamp(thread: Survey, shift: int) -> None:
    """The copy was last written now. Its fences are kept, as they tell which writes count."""
    for entry in (entry for entries in thread.values() for entry in entries):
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
