"""How an item is laid out in rows. docs/stored-format.md describes the table."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import ormsgpack

from langgraph_nappai.core.errors import check_format

FORMAT = 1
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

    def encode(self) -> bytes:
        times = [self.created, self.updated, self.written]
        life = [self.ttl, self.expires, self.kept_until]
        fields = [FORMAT, self.key, *times, self.size, self.vectors, self.dims, *life]
        return self.version + ormsgpack.packb(fields)

    @classmethod
    def decode(cls, namespace: Namespace, slot: bytes, body: bytes) -> Entry:
        found, *fields = ormsgpack.unpackb(body[VERSION_BYTES:])
        check_format(found, FORMAT, "an item of the store")
        return cls(namespace, slot, body[:VERSION_BYTES], *fields)

    def is_live(self, now: int) -> bool:
        return not self.ttl or self.expires > now

    def size_of(self, section: str) -> int:
        return self.size if section == VALUE else 4 * self.vectors * self.dims

    def pieces(self, section: str) -> list[tuple[bytes, int]]:
        """The slot and the offset of each piece that follows a section's first row."""
        offsets = range(PIECE_BYTES, self.size_of(section), PIECE_BYTES)
        return [(self.slot + self.version + offset.to_bytes(8), offset) for offset in offsets]


class Record(NamedTuple):
    """An entry, with those of its parts that were asked for, all of one version."""

    entry: Entry
    parts: dict[str, bytes]  # by section


def overflow(section: str) -> str:
    """The section for what does not fit in the first row of a value or of its vectors."""
    return section + "+"
