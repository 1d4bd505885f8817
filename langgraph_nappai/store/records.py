"""How an item is laid out in rows. CONTRIBUTING.md describes the table."""

from __future__ import annotations

import hashlib
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core.errors import check_format, damaged
from langgraph_nappai.format.serializer import dump_whole, load_whole

FORMAT = 2
VERSION_BYTES = 16
PIECE_BYTES = 512 * 1024

# The sections of a namespace's partition, in the order in which they sort.
BELOW, HEADER, ITEM, VALUE, VECTORS = "below", "header", "item", "value", "vectors"

Namespace: TypeAlias = tuple[str, ...]


def slot_of(text: str) -> bytes:
    """A hash spreads keys evenly, so that a scan can be cut into equal ranges."""
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def partition_of(namespace: Namespace) -> bytes:
    return slot_of(".".join(namespace))


class Part(NamedTuple):
    """An item's value or its vectors, as they are stored."""

    type: str  # the serializer's
    size: int
    checksum: int


@dataclass(slots=True)
class Entry:
    """All about an item but its value and vectors. Times are microseconds on the server's clock."""

    namespace: Namespace
    slot: bytes
    version: bytes  # random for each put. Every row of the item starts with it.
    key: str
    created: int
    updated: int
    written: int  # the entry's write timestamp
    size: int  # of the value, in bytes
    vectors: int
    dims: int
    ttl: int = 0  # 0 for an item that never expires
    expires: int = 0
    kept_until: int = 0  # when the server drops its rows
    # By section, what `Part` says of it. In format 1, parts were plain and had no checksum.
    parts: dict[str, list[Any]] = field(default_factory=dict)

    def encode(self) -> bytes:
        times = [self.created, self.updated, self.written]
        life = [self.ttl, self.expires, self.kept_until]
        fields = [FORMAT, self.key, *times, self.size, self.vectors, self.dims, *life, self.parts]
        return self.version + ormsgpack.packb([*fields, zlib.crc32(ormsgpack.packb(fields))])

    @classmethod
    def decode(cls, namespace: Namespace, slot: bytes, body: bytes) -> Entry:
        with suppress(ValueError, TypeError):
            found, *fields = ormsgpack.unpackb(body[VERSION_BYTES:])
            check_format(found, FORMAT, "an item of the store")
            if found == 1 or fields.pop() == zlib.crc32(ormsgpack.packb([found, *fields])):
                return cls(namespace, slot, body[:VERSION_BYTES], *fields)
        raise damaged(f"an item in {namespace} fails its checksum")

    def is_live(self, now: int) -> bool:
        return not self.ttl or self.expires > now

    def size_of(self, section: str) -> int:
        """As it is stored."""
        if section in self.parts:
            return Part(*self.parts[section]).size
        return self.size if section == VALUE else 4 * self.vectors * self.dims

    def pieces(self, section: str) -> list[tuple[bytes, int]]:
        """The slot and the offset of each piece that follows a section's first row."""
        offsets = range(PIECE_BYTES, self.size_of(section), PIECE_BYTES)
        return [(self.slot + self.version + offset.to_bytes(8), offset) for offset in offsets]


class Record(NamedTuple):
    """An entry, with those of its parts that were asked for, all of one version."""

    entry: Entry
    parts: dict[str, bytes]  # by section, as they are stored

    @staticmethod
    def of(entry: Entry, plain: dict[str, bytes], serde: SerializerProtocol) -> Record:
        parts = {}
        for section, data in plain.items():
            type_, parts[section] = dump_whole(serde, data) if data else ("bytes", data)
            entry.parts[section] = [*Part(type_, len(parts[section]), zlib.crc32(parts[section]))]
        return Record(entry, parts)

    def open(self, section: str, serde: SerializerProtocol) -> bytes:
        entry, stored = self.entry, self.parts[section]
        if not (stored and section in entry.parts):
            return stored
        part = Part(*entry.parts[section])
        if zlib.crc32(stored) != part.checksum:
            raise damaged(f"item {entry.key!r} in {entry.namespace} fails its checksum")
        return stored if part.type == "bytes" else load_whole(serde, (part.type, stored))


def overflow(section: str) -> str:
    """The section for what does not fit in the first row of a value or of its vectors."""
    return section + "+"
