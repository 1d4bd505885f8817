"""Sharing bytes between the versions of a value.

A list, dict or string that grows by appending serializes to the same bytes as before, plus
more, except for a count at its front and perhaps a bracket at its end. So a value is stored
as a chain of pieces, each pointing at the one before, and a short *edge* that holds its
first and last bytes. A new version reuses the longest run of pieces that still matches.
Bytes are compared, never objects, so an edit made in place is noticed.
"""

from __future__ import annotations

import hashlib
import os
from typing import NamedTuple, TypeAlias

from langgraph.checkpoint.serde.base import CipherProtocol

from langgraph_nappai.errors import StorageError

Blob: TypeAlias = bytes | tuple[str, bytes]  # plain, or a cipher's name and its output

LARGEST_PIECE = 256 * 1024
_MARGIN = 16
# msgpack's list, dict and string headers widen as they grow; what follows must not shift.
_HEADER_SIZES = {0xDC: 3, 0xDD: 5, 0xDE: 3, 0xDF: 5, 0xD9: 2, 0xDA: 3, 0xDB: 5}


class Chain:
    """Pieces that are stored side by side, and so are read and dropped together."""

    __slots__ = ("id", "written")

    def __init__(self, id: str) -> None:
        self.id = id
        self.written = 0

    def belongs_to(self, depth: int) -> bool:
        """A subgraph may build on its caller's chain, but only the caller may drop it."""
        return self.id.startswith(f"{depth}.")


class Piece:
    """The bytes of a chain up to offset `end`. `blob` is None until storage has read it."""

    __slots__ = ("base", "blob", "chain", "digest", "end", "nonce")

    def __init__(self, chain: Chain, end: int, nonce: bytes) -> None:
        self.chain = chain
        self.end = end
        self.nonce = nonce  # tells apart the branches of a chain
        self.base: Piece | None = None
        self.blob: Blob | None = None
        self.digest: bytes | None = None

    def lineage(self) -> list[Piece]:
        pieces = []
        piece: Piece | None = self
        while piece is not None:
            pieces.append(piece)
            piece = piece.base
        pieces.reverse()
        return pieces


class Value(NamedTuple):
    """Something serialized. Without a piece, the edge is all of it."""

    type: str
    edge: Blob
    piece: Piece | None = None

    @property
    def size(self) -> int:
        return blob_size(self.edge) + (self.piece.end if self.piece else 0)


def blob_size(blob: Blob) -> int:
    return len(blob if isinstance(blob, bytes) else blob[1])


class Match(NamedTuple):
    """How far new bytes agree with the version before."""

    base: Piece | None = None
    unchanged: int = 0  # leading bytes that, the count aside, are as they were
    appended: bool = False


def _header_size(data: bytes) -> int:
    return _HEADER_SIZES.get(data[0], 1) if data else 0


def _head_size(data: bytes) -> int:
    return _header_size(data) + _MARGIN


class Cutter:
    """Cuts bytes into a value and joins them again, encrypting if there is a cipher."""

    def __init__(self, cipher: CipherProtocol | None, depth: int) -> None:
        self._depth = depth  # of the subgraph whose values these are
        self._cipher = cipher
        # Each piece costs a step on every read, and a cipher makes that step dear.
        self._smallest = 2048 if cipher else 192

    def match(self, previous: Value | None, type_: str, data: bytes) -> Match:
        if previous is None or previous.type != type_:
            return Match()
        base, offset = None, _head_size(data)
        start = offset
        if previous.piece is not None:
            for piece in previous.piece.lineage():
                if type(blob := piece.blob) is bytes:
                    if self._cipher or not data.startswith(blob, offset):
                        break
                elif not self._sealed_holds(piece, data[offset : start + piece.end]):
                    break
                base, offset = piece, start + piece.end
        edge = self._unseal(previous.edge)
        old_head = _head_size(edge)
        if not data.startswith(edge[_header_size(edge) : old_head], _header_size(data)):
            return Match(base)
        if base is previous.piece and data.startswith(edge[old_head:], offset):
            return Match(base, offset + len(edge) - old_head, True)
        return Match(base, offset)

    def cut(self, type_: str, data: bytes, base: Piece | None = None, inline: int = 0) -> Value:
        """Make a value of `data` on top of `base`; up to `inline` bytes get no piece."""
        if len(data) <= inline or (base is None and len(data) <= self._smallest):
            return Value(type_, data if self._cipher is None else self._seal(data))
        # A chain is read by range, abandoned branches included, so their share is bounded.
        if (
            base
            and base.chain.written > 2 * len(data) + 4096
            and base.chain.belongs_to(self._depth)
        ):
            base = None
        return self.graft(type_, data, base)

    def graft(self, type_: str, data: bytes, base: Piece | None, inline: int = 0) -> Value:
        """`cut`, always on `base`; up to `inline` bytes beyond it get no piece."""
        start = _head_size(data)
        rest = memoryview(data)[start + (base.end if base else 0) :]
        if len(rest) <= inline:
            return Value(type_, self._seal(data[:start] + rest), base)
        return self._grow(type_, data[:start], base, rest)

    def extend(self, value: Value, type_: str, data: bytes) -> Value:
        """Append to a value without reading its pieces."""
        edge = self._unseal(value.edge)
        if value.piece is None:
            return self.cut(type_, edge + data)
        start = _head_size(edge)
        return self._grow(type_, edge[:start], value.piece, memoryview(edge[start:] + data))

    def join(self, value: Value) -> bytes:
        edge = self._unseal(value.edge)
        if value.piece is None:
            return edge
        start = _head_size(edge)
        blobs = [piece.blob for piece in value.piece.lineage()]
        body = [blob if type(blob) is bytes else self._unseal(blob) for blob in blobs]
        return b"".join([edge[:start], *body, edge[start:]])

    def _grow(self, type_: str, head: bytes, base: Piece | None, rest: memoryview) -> Value:
        while len(rest) >= self._smallest + _MARGIN:
            size = min(len(rest) - _MARGIN, LARGEST_PIECE)
            chain = base.chain if base else Chain(f"{self._depth}.{os.urandom(8).hex()}")
            piece = Piece(chain, (base.end if base else 0) + size, os.urandom(6))
            piece.base, piece.blob = base, self._seal(bytes(rest[:size]))
            if self._cipher is not None:
                piece.digest = hashlib.sha256(rest[:size]).digest()
            chain.written += size
            base, rest = piece, rest[size:]
        return Value(type_, self._seal(head + rest), base)

    def _sealed_holds(self, piece: Piece, data: bytes) -> bool:
        if piece.digest is None:
            piece.digest = hashlib.sha256(self._unseal(piece.blob)).digest()
        return hashlib.sha256(data).digest() == piece.digest

    def _seal(self, data: bytes) -> Blob:
        return data if self._cipher is None else self._cipher.encrypt(data)

    def _unseal(self, blob: Blob | None) -> bytes:
        if isinstance(blob, bytes):
            return blob
        assert blob is not None, "storage fills a value before it is opened"
        if self._cipher is None:
            raise StorageError("this data is encrypted: pass its EncryptedSerializer as serde")
        try:
            return self._cipher.decrypt(*blob)
        except ValueError as error:
            raise StorageError("cannot decrypt: this data was stored with another key") from error
