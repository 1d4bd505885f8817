"""The pieces of one thread that are known to be stored. They never change, so none goes stale."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import ormsgpack

from langgraph_nappai.checkpoint.pieces import Blob, Chain, Piece, Value, blob_size
from langgraph_nappai.steps import Steps, together

_BYTES_PER_READ = 1024 * 1024
_OVERHEAD = 300

# Reads the bodies of a chain's pieces whose end is above one offset and at most another.
ReadRange = Callable[[str, int, int], Steps[list[tuple[Any, ...]]]]


def as_blob(packed: Any) -> Blob:
    return packed if isinstance(packed, bytes) else tuple(packed)


def pack_piece(piece: Piece) -> bytes:
    base = piece.base and (piece.base.end, piece.base.nonce)
    return ormsgpack.packb((piece.end, piece.nonce, base, piece.blob))


class _Known:
    __slots__ = ("chain", "pieces", "reach", "weight")

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.pieces: dict[tuple[int, bytes], Piece] = {}
        self.reach = 0  # the furthest offset whose bytes are here
        self.weight = 0


class PieceCache:
    """A piece has its blob only once all the pieces below it have theirs."""

    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._chains: dict[str, _Known] = {}
        self.weight = 0

    def at(self, chain_id: str, end: int, nonce: bytes) -> Piece:
        """The piece with this address, read or not."""
        with self._guard:
            known = self._chains.get(chain_id) or self._chains.setdefault(
                chain_id, _Known(Chain(chain_id))
            )
            piece = known.pieces.get((end, nonce))
            if piece is None:
                piece = known.pieces[end, nonce] = Piece(known.chain, end, nonce)
            return piece

    def unstored(self, values: Iterable[Value]) -> list[Piece]:
        """The pieces of these values that are still to be written, each after its base."""
        found: dict[Piece, None] = {}
        for value in values:
            piece, lineage = value.piece, []
            while piece is not None and piece not in found and not self._find(piece):
                lineage.append(piece)
                piece = piece.base
            found.update(dict.fromkeys(reversed(lineage)))
        return list(found)

    def stored(self, pieces: Iterable[Piece]) -> None:
        with self._guard:
            for piece in pieces:
                known = self._chains.setdefault(piece.chain.id, _Known(piece.chain))
                known.pieces[piece.end, piece.nonce] = piece
                self._count(known, piece)

    def fill(self, values: Iterable[Value], read: ReadRange) -> Steps[bool]:
        """Read what these values lack, and say whether all of it was there."""
        due = [value.piece for value in values if value.piece and value.piece.blob is None]
        # First only what lies beyond the bytes in hand; a branch needs the rest as well.
        for from_start in (False, True):
            if not (due := self._unfilled(due)):
                return True
            spans: dict[str, tuple[int, int]] = {}
            for piece in due:
                known = self._chains.get(piece.chain.id)
                low = known.reach if known and known.reach < piece.end and not from_start else 0
                before = spans.get(piece.chain.id, (low, 0))
                spans[piece.chain.id] = min(before[0], low), max(before[1], piece.end)
            ranges = [
                (chain_id, start, min(start + _BYTES_PER_READ, high))
                for chain_id, (low, high) in spans.items()
                for start in range(low, high, _BYTES_PER_READ)
            ]
            pages = yield from together((read(*one) for one in ranges), 8)
            for (chain_id, _, _), page in zip(ranges, pages, strict=True):
                self._link(chain_id, page)
        return not self._unfilled(due)

    def drop(self, chain_ids: Iterable[str] | None = None) -> None:
        """Forget these chains, or all."""
        with self._guard:
            for chain_id in list(self._chains if chain_ids is None else chain_ids):
                if known := self._chains.pop(chain_id, None):
                    self.weight -= known.weight

    def _find(self, piece: Piece) -> Piece | None:
        known = self._chains.get(piece.chain.id)
        return known.pieces.get((piece.end, piece.nonce)) if known else None

    def _unfilled(self, pieces: list[Piece]) -> list[Piece]:
        for piece in pieces:  # a record may be older than what is cached now
            if (twin := self._find(piece)) and twin.blob is not None:
                piece.base, piece.blob = twin.base, twin.blob
        return [piece for piece in pieces if piece.blob is None]

    def _link(self, chain_id: str, page: list[tuple[Any, ...]]) -> None:
        with self._guard:
            for (body,) in reversed(page):
                end, nonce, below, blob = ormsgpack.unpackb(body)
                piece, base = self.at(chain_id, end, nonce), below and self.at(chain_id, *below)
                if piece.blob is None and (base is None or base.blob is not None):
                    piece.base, piece.blob = base, as_blob(blob)
                    piece.chain.written += end - (base.end if base else 0)
                    self._count(self._chains[chain_id], piece)

    def _count(self, known: _Known, piece: Piece) -> None:
        weight = _OVERHEAD + blob_size(piece.blob or b"")
        known.reach = max(known.reach, piece.end)
        known.weight += weight
        self.weight += weight
