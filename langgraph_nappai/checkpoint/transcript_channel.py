"""LangGraph's `TranscriptChannel`, which hands a saver only its new entries.

Each checkpoint holds the whole transcript as one value that shares its chunks with the
parent's. So pruning, copying and expiry need no rules of their own for transcripts.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import ormsgpack
from langgraph.checkpoint import base

from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.core import private
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format import messages
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Entry, Record
from langgraph_nappai.format.values import Target, Value

TYPES: tuple[type, ...] = tuple(filter(None, (private.TranscriptWrite, private.TranscriptRef)))
PREFIX = "nappai:transcript:"


def pointer(value: Value | None) -> Any:
    """The `TranscriptRef` of a stored value, or None if the value is no transcript."""
    if value is None or not value.type.startswith(PREFIX):
        return None
    head, _, transcript_id = value.type.removeprefix(PREFIX).partition(":")
    return private.TranscriptRef(transcript_id, int(head))


def entries_of(codec: Codec, value: Value) -> list[Any]:
    pairs = _pairs(codec, value)
    items = messages.rebuild([entry for _, entry in pairs], codec.inner)
    return [private.TranscriptEntry(n + 1, pairs[n][0], item) for n, item in enumerate(items)]


def as_write(name: str, entries: list[Any], in_parent: Value | None) -> Any:
    """A whole transcript as a saver gets it: with only the entries that the parent lacks."""
    before = pointer(in_parent)
    base = before.head if before and before.transcript_id == name else 0
    return private.TranscriptWrite(name, base, len(entries), entries[base:])


def write(
    codec: Codec,
    thread: Thread,
    ns: str,
    id: str,
    parent: Record | None,
    is_new: bool,
    given: Any,
    target: Target,
) -> Steps[Value]:
    """The value for a `TranscriptWrite` or `TranscriptRef` in checkpoint `id`."""
    if isinstance(given, private.TranscriptRef):
        given = private.TranscriptWrite(given.transcript_id, given.head, given.head)
    _check_shape(given, is_new)
    name = given.transcript_id
    type_ = f"{PREFIX}{given.head}:{name}"
    packed = codec.entries([entry.value for entry in given.entries])
    added = b"".join(
        messages.pack([entry.message_id, one])
        for entry, one in zip(given.entries, packed, strict=True)
    )
    later = yield from thread.scan(ns, bottom=parent.id if parent else "")
    for entry in later:
        if entry.id == id and entry.record:
            return (yield from _replayed(codec, thread, entry.record, given))
    if given.entries and _last_seq(later, name) > given.base:
        raise base.TranscriptConflictError(f"transcript {name} has entries after {given.base}")
    if given.base == 0:
        return codec.chunker.store(type_, added, target._replace(previous=None))

    if is_new:
        source, head = _source_in_parent(parent, given)
    else:
        source, head = yield from _find(thread, ns, None, name, given.head)
    yield from thread.load([source], codec.cipher)
    if head == given.base:
        kept = codec.chunker.join(source)
    else:
        kept = b"".join(map(messages.pack, _pairs(codec, source)[: given.base]))
    return codec.chunker.store(type_, kept + added, target._replace(previous=source))


def read(codec: Codec, thread: Thread, ns: str, id: str | None, ref: Any) -> Steps[Any]:
    value, head = yield from _find(thread, ns, id, ref.transcript_id, ref.head)
    if head == ref.head:
        later = yield from thread.scan(ns, bottom=id or "")
        head = _last_seq(later, ref.transcript_id)
    yield from thread.load([value], codec.cipher)
    entries = entries_of(codec, value)[: ref.head]
    return private.Transcript(ref.transcript_id, entries, head > ref.head)


def _check_shape(given: Any, is_new: bool) -> None:
    seqs = [entry.seq for entry in given.entries]
    if given.head < given.base or seqs != list(range(given.base + 1, given.head + 1)):
        problem = f"its entries must be numbered {given.base + 1} to {given.head}"
    elif not all(isinstance(e.message_id, str) and e.message_id for e in given.entries):
        problem = "each entry needs a message_id"
    elif given.entries and not is_new:
        problem = "only a channel with a new version may carry entries"
    elif (given.parent_transcript_id is None) != (given.fork_seq is None):
        problem = "a fork needs both parent_transcript_id and fork_seq"
    else:
        return
    raise ValueError(f"transcript {given.transcript_id}: {problem}")


def _source_in_parent(parent: Record | None, given: Any) -> tuple[Value, int]:
    for value, head in _versions(parent, given.transcript_id):
        if head == given.base:
            return value, head
    for value, head in _versions(parent, given.parent_transcript_id):
        if head >= given.base == given.fork_seq:
            return value, head
    raise ValueError(
        f"transcript {given.transcript_id} goes on from entry {given.base}, where its parent "
        "checkpoint does not end, or that checkpoint is no longer stored"
    )


def _replayed(codec: Codec, thread: Thread, stored: Record, given: Any) -> Steps[Value]:
    for value, head in _versions(stored, given.transcript_id):
        if head == given.head:
            yield from thread.load([value], codec.cipher)
            held = [message_id for message_id, _ in _pairs(codec, value)[given.base :]]
            if held != [entry.message_id for entry in given.entries]:
                raise base.TranscriptConflictError(f"checkpoint {stored.id} has other entries")
            return value
    raise ValueError(f"checkpoint {stored.id} is stored with another transcript")


def _find(
    thread: Thread, ns: str, id: str | None, name: str, needed: int
) -> Steps[tuple[Value, int]]:
    """A value with the first `needed` entries of a transcript: checkpoint `id`'s, if it has one."""
    own = None
    if id:
        own = yield from thread.entry(ns, id)
    found = [v for v in _versions(own and own.record, name) if v[1] >= needed]
    if not found:
        entries = yield from thread.scan(ns)
        found = [v for entry in entries for v in _versions(entry.record, name) if v[1] >= needed]
    if not found:
        raise ValueError(f"transcript {name} is not stored as far as entry {needed}")
    return found[0]


def _versions(record: Record | None, name: str | None) -> Iterator[tuple[Value, int]]:
    for _, value in record.channels.values() if record else ():
        if value and (ref := pointer(value)) and ref.transcript_id == name:
            yield value, ref.head


def _last_seq(entries: Iterable[Entry], name: str) -> int:
    return max((head for entry in entries for _, head in _versions(entry.record, name)), default=0)


def _pairs(codec: Codec, value: Value) -> list[Any]:
    """Each entry as its message id and its packed message."""
    ref = pointer(value)
    assert ref is not None
    list_header = b"\xdd" + ref.head.to_bytes(4)
    pairs: list[Any] = ormsgpack.unpackb(list_header + codec.chunker.join(value))
    return pairs
