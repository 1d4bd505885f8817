"""One thread of ours, read whole, and its values in the form that another serializer needs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_nappai.checkpoint import catalog, transcript_channel
from langgraph_nappai.checkpoint.copying import entries_of, values_of
from langgraph_nappai.checkpoint.log.reader import Survey
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.steps import Steps, retrying
from langgraph_nappai.format import messages
from langgraph_nappai.format.chunks import decrypt, encrypt
from langgraph_nappai.format.codec import Codec, split_serde
from langgraph_nappai.format.records import Record, tips_of
from langgraph_nappai.format.values import Target, Value


class Snapshot(NamedTuple):
    log: ThreadLog
    thread: Survey  # with all its chunks loaded
    passed: dict[str, Any]  # the metadata from its runs
    metadata: dict[str, Any]  # the same, after `update_thread`


def take(saver: Checkpointer, thread_id: str, serde: SerializerProtocol) -> Steps[Snapshot]:
    """Read a thread, and encode it for `serde`."""

    def attempt() -> Steps[Snapshot]:
        # A log of its own keeps this out of the saver's cache, and lets it be changed.
        log = ThreadLog(saver._threads.backend, thread_id, 0, lambda _: None, caches_all=False)
        codec = log.codec(saver.serde)
        yield from log.refresh()
        log.check_not_reserved()
        thread = yield from log.survey()
        yield from log.load_chunks(values_of(thread), codec.cipher)
        passed = yield from catalog.gathered(codec, log)
        yield from log.refresh()  # this raises if the thread was deleted meanwhile
        return Snapshot(log, thread, passed, catalog.with_updates(codec, log, passed))

    yield from saver._threads.expire()
    snapshot = yield from retrying(attempt)
    old, new = snapshot.log.codec(saver.serde), Codec(serde, {}, threading.RLock())
    convert = _reencrypt if reads_same_bytes(saver.serde, serde) else _reserialize
    convert(snapshot.thread, old, new)
    return snapshot


def reads_same_bytes(old: SerializerProtocol, new: SerializerProtocol) -> bool:
    """If so, a copy makes no objects, and needs none of the application's classes."""
    (old, _), (new, _) = split_serde(old), split_serde(new)
    if type(old) is JsonPlusSerializer and type(new) is JsonPlusSerializer:
        return new.pickle_fallback or not old.pickle_fallback
    return old is new


def _reencrypt(thread: Survey, old: Codec, new: Codec) -> None:
    def convert(value: Value) -> Value:
        return value._replace(literal=encrypt(decrypt(value.literal, old.cipher), new.cipher))

    for entry in entries_of(thread):
        entry.writes = tuple(one._replace(payload=convert(one.payload)) for one in entry.writes)
        if entry.record:
            entry.record = _converted(entry.record, convert, lambda _, value: convert(value))
    for tip in tips_of(values_of(thread)):
        if tip.branch:  # a branch holds plain bytes, and is encrypted as it is stored
            tip.branch.encrypted = new.cipher is not None


def _reserialize(thread: Survey, old: Codec, new: Codec) -> None:
    latest: dict[str, Value] = {}

    def small(value: Value) -> Value:
        return new.pack(old.unpack(value))

    def channel(name: str, value: Value) -> Value:
        target = Target(f"{ns}|{name}", latest.get(f"{ns}|{name}"), ":" not in ns)
        if transcript_channel.pointer(value):
            found = transcript_channel.entries_of(old, value)
            packed = new.entries([one.value for one in found])
            pairs = zip((one.message_id for one in found), packed, strict=True)
            value = new.chunker.store(value.type, b"".join(map(messages.pack, pairs)), target)
        else:
            value, _ = new.pack_channel(old.unpack(value), target)
        latest[target.channel] = value
        return value

    def writes(value: Value) -> Value:
        loaded = [(name, old.load(data)) for name, data in old.unpack_writes(value)]
        return new.pack_writes(loaded, ns)

    places = ((ns, entry) for ns, entries in thread.items() for entry in entries)
    for ns, entry in sorted(places, key=lambda place: place[1].id):  # noqa: B007
        if entry.record:
            entry.record = _converted(entry.record, small, channel)
        entry.writes = tuple(one._replace(payload=writes(one.payload)) for one in entry.writes)


def _converted(
    record: Record, small: Callable[[Value], Value], channel: Callable[[str, Value], Value]
) -> Record:
    return record._replace(
        body=small(record.body),
        metadata=small(record.metadata),
        channels={
            name: (version, value and channel(name, value))
            for name, (version, value) in record.channels.items()
        },
        thread_metadata=record.thread_metadata and small(record.thread_metadata),
    )
