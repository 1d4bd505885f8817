"""The sizes and lifetimes that all stored things share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

MARKER_LIFE = 86400  # seconds for which a removal is remembered, far more than any clock is off by
LARGEST_STATE = 128 * 1024 * 1024  # bytes, outside RAM
BATCH_BYTES = 256 * 1024


def in_batches(
    rows: Iterable[T], size_of: Callable[[T], int], most: int = BATCH_BYTES
) -> Iterator[list[T]]:
    """Split rows, in order, into batches that any server takes."""
    batch: list[T] = []
    total = 0
    for row in rows:
        size = 100 + size_of(row)  # its key, and the server's own overhead
        if batch and total + size > most:
            yield batch
            batch, total = [], 0
        batch.append(row)
        total += size
    if batch:
        yield batch
