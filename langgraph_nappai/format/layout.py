"""Where each thing lies among a thread's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Sections. Those below STATES hold checkpoints and their chunks.
CHECKPOINTS, CHUNKS, STATES, STATE_CHUNKS = "c", "p", "s", "v"
# The header sorts ahead of the root's checkpoints, so one read gets both.
HEADER, ANY_ID = "\U0010ffff", "\U0010fffe"
# The parts of a checkpoint id. The record sorts last, so whoever has read it has read the rest.
HIDDEN, CHILD, WRITES, RECORD = "h", "n", "w", "z"

# The parts of the header. A CHILD there names a subgraph that keeps its state between calls.
BORN = "born"  # holds the format, and lives as long as the oldest row
ALIVE = "alive"  # under a ttl, the thread exists for as long as this row does
EPOCH = "epoch"  # left by a delete
CUT = "cut"  # changes whenever checkpoints are about to be removed, or have been
MIRRORED = "mirrored"  # the checkpoint that the transcript is in step with
FENCE = "fence"  # left by the latest holder of the lock
LISTED = "listed"  # the thread's entries in the index
UPDATE = "u"  # with a hash of its key, one value that `update_thread` has set
COPYING = "copying"  # hides the thread until a copy into it is complete
RESERVED = "reserved"  # as the note of COPYING: until then, the thread cannot be used at all
COPIED = "copied"  # what `copy_threads` brought, so that it can tell a later change

MARKER_LIFE = 86400  # seconds for which a removal is remembered, far more than any clock is off by
LARGEST_STATE = 128 * 1024 * 1024  # bytes, outside RAM
BATCH_BYTES = 256 * 1024


def chunk_id(end: int) -> str:
    return f"{end:010x}"


def in_batches(rows: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Split rows, in order, into batches that any server takes."""
    batch: list[T] = []
    total = 0
    for row in rows:
        size = 100 + size_of(row)  # its key, and the server's own overhead
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(row)
        total += size
    if batch:
        yield batch
