"""A thread's values in the form that another serializer needs."""

from __future__ import annotations

import threading

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import copying, transcript_channel
from langgraph_nappai.checkpoint.copying import Snapshot
from langgraph_nappai.checkpoint.metadata import from_note, to_note
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format import messages
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Entry, Survey
from langgraph_nappai.format.serializer import reads_same_bytes, split_serde
from langgraph_nappai.format.values import Target, Value


def take(saver: Checkpointer, thread_id: str, serde: SerializerProtocol) -> Steps[Snapshot]:
    """Read a thread, and encode it for `serde`."""
    keeps_bytes = reads_same_bytes(saver.serde, serde)
    _, cipher = split_serde(serde if keeps_bytes else saver.serde)
    header, survey, metadata = yield from copying.take(
        saver.threads.turns, thread_id, saver.serde, cipher
    )
    if header.error:
        header = header._replace(error=to_note(serde, from_note(saver.serde, header.error)))
    if not keeps_bytes:
        old, new = (Codec(one, {}, threading.RLock()) for one in (saver.serde, serde))
        survey = _reserialized(survey, old, new)
    return Snapshot(header, survey, metadata)


def _reserialized(survey: Survey, old: Codec, new: Codec) -> Survey:
    latest: dict[str, Value] = {}

    def convert(ns: str, entry: Entry) -> Entry:
        def channel(name: str, value: Value) -> Value:
            target = Target(f"{ns}|{name}", latest.get(f"{ns}|{name}"), ":" not in ns)
            if transcript_channel.pointer(value):
                found = transcript_channel.entries_of(old, value)
                packed = new.entries([one.value for one in found])
                pairs = zip((one.message_id for one in found), packed, strict=True)
                value = new.chunker.store(
                    value.type, b"".join(map(messages.pack, map(list, pairs))), target
                )
            else:
                value, _ = new.pack_channel(old.unpack(value), target)
            latest[target.channel] = value
            return value

        def writes(value: Value) -> Value:
            loaded = [(name, old.load(data)) for name, data in old.unpack_writes(value)]
            return new.pack_writes(loaded, ns)

        return copying.converted(entry, lambda value: new.pack(old.unpack(value)), channel, writes)

    # In the order of their making, so that each value can share with those before it.
    places = ((ns, entry) for ns, entries in survey.items() for entry in entries)
    result: Survey = {ns: [] for ns in survey}
    for ns, entry in sorted(places, key=lambda place: place[1].id):
        result[ns].append(convert(ns, entry))
    return {ns: entries[::-1] for ns, entries in result.items()}
