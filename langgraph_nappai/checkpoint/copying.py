"""A thread that was read whole, so that it can be stored again elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.metadata import metadata_of
from langgraph_nappai.checkpoint.progress import current_header
from langgraph_nappai.checkpoint.turns import Turns
from langgraph_nappai.core.errors import OutdatedError
from langgraph_nappai.core.steps import Steps, retrying
from langgraph_nappai.format.chunks import Branch, Cipher, Tip, decrypt, encrypt
from langgraph_nappai.format.records import Entry, Header, Record, Survey, entries_of, values_of
from langgraph_nappai.format.values import Value


class Snapshot(NamedTuple):
    header: Header
    survey: Survey  # its chunks are loaded, and belong to no other thread
    metadata: dict[str, Any]


def take(
    turns: Turns, thread_id: str, serde: SerializerProtocol, new_cipher: Cipher
) -> Steps[Snapshot]:
    def attempt() -> Steps[Snapshot]:
        thread = yield from turns.read(thread_id, use=False)
        yield from turns.backend.check_is_whole(thread)
        codec, marker = thread.codec(serde), thread.deleted_up_to
        header = yield from current_header(codec, thread)
        metadata = yield from metadata_of(codec, thread)
        survey = yield from thread.survey()
        yield from thread.load(values_of(survey), codec.cipher)
        again = yield from turns.read(thread_id, use=False)
        if again.deleted_up_to != marker or (header.status and not again.latest):
            raise OutdatedError(f"thread {thread_id!r} keeps being deleted")
        with thread.guard:
            survey = _detached(survey, codec.cipher, new_cipher)
        stamp = max(header.stamp, last_stamp(survey) if thread.is_locked or again.is_locked else 0)
        return Snapshot(header._replace(stamp=stamp, is_pinned=False), survey, metadata)

    return retrying(attempt)


def last_stamp(survey: Survey) -> int:
    return max((entry.last_stamp for entry in entries_of(survey)), default=0)


def converted(
    entry: Entry,
    small: Callable[[Value], Value],
    channel: Callable[[str, Value], Value],
    payload: Callable[[Value], Value],
) -> Entry:
    """An entry with each of its values replaced, by the function for its kind."""
    record: Record | None = entry.record
    if record:
        record = record._replace(
            body=small(record.body),
            metadata=small(record.metadata),
            channels={
                name: (version, value and channel(name, value))
                for name, (version, value) in record.channels.items()
            },
            thread_metadata=None,
        )
    writes = tuple(
        one._replace(payload=payload(one.payload), resumed=one.resumed and small(one.resumed))
        for one in entry.writes
    )
    return entry._replace(record=record, writes=writes)


def _detached(survey: Survey, old: Cipher, new: Cipher) -> Survey:
    branches: dict[Branch, Branch] = {}

    def copy_tip(tip: Tip) -> Tip:
        assert tip.branch is not None
        if tip.branch not in branches:  # it holds plain bytes, and is encrypted as it is stored
            branches[tip.branch] = tip.branch.copy(len(tip.branch.data), new is not None)
        return Tip(tip.chain, tip.end, tip.nonce, branches[tip.branch])

    def copy(value: Value) -> Value:
        literal = encrypt(decrypt(value.literal, old), new)
        return Value(value.type, literal, tuple(map(copy_tip, value.tips)), value.layout)

    return {
        ns: [converted(entry, copy, lambda _, value: copy(value), copy) for entry in entries]
        for ns, entries in survey.items()
    }
