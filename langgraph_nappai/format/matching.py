"""Finding which parts of some bytes a thread's chains already hold.

Bytes are compared, never objects, so an edit made in place is noticed and any type of value can
share. All the work on bytes is done by `find` and `startswith`, which run at C speed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from langgraph_nappai.format.chunks import Branch

SHORTEST_SLICE = 256  # above what two unrelated messages have in common
_NEAR = 4096  # bytes
_WIDE_LOOKUPS = 32
_CHEAP = 32 * 1024 * 1024  # bytes of further lookups, so that small sources are hardly rationed
_PROBE = 48  # bytes that are looked up at a time


class Slice(NamedTuple):
    """`size` bytes at offset `at` of a value, which `branch` holds at offset `start`."""

    at: int
    size: int
    branch: Branch
    start: int

    @property
    def stop(self) -> int:
        return self.at + self.size


def agreeing(data: bytes, at: int, branch: Branch, start: int, most: int, step: int = 1) -> int:
    """How many bytes agree from these offsets on or, if `step` is -1, just before them."""
    with memoryview(branch.data) as held:
        done, size = 0, most
        while size:
            offset = done if step > 0 else -done - size
            if data.startswith(held[start + offset : start + offset + size], at + offset):
                done += size
                size = min(size, most - done)
            else:
                size //= 2
    return done


def search(data: bytes, slices: list[Slice], sources: Sequence[tuple[Branch, int]]) -> None:
    """Add slices for what follows the last one. A source is a branch, and where to look from.

    The stride doubles with each miss, so new bytes cost few lookups. What a stride skips
    is won back by growing the next hit backwards. After an edit the bytes go on near where they
    left off, so that is tried first, and the lookups through whole sources are rationed.
    """
    reach = sum(len(branch.data) - low for branch, low in sources)
    ration = _WIDE_LOOKUPS + _CHEAP // (reach + 1)
    at, stride = slices[-1].stop if slices else 0, _PROBE // 2
    while sources and at + _PROBE <= len(data):
        found = None
        if slices:
            _, size, branch, start = last = slices[-1]
            near = (branch, start + size, start + size + at - last.stop + _NEAR)
            found = _slice_around(data, at, [near])
        if found is None and ration > 0:
            ration -= 1
            found = _slice_around(data, at, [(one, low, len(one.data)) for one, low in sources])
        if found is None:
            at, stride = at + stride, 2 * stride
            continue
        while slices and slices[-1].at >= found.at:
            slices.pop()
        overlap = max(slices[-1].stop - found.at, 0) if slices else 0
        _, size, branch, start = found
        slices.append(Slice(found.at + overlap, size - overlap, branch, start + overlap))
        at, stride = found.stop, _PROBE // 2


def _slice_around(data: bytes, at: int, places: list[tuple[Branch, int, int]]) -> Slice | None:
    probe = data[at : at + _PROBE]
    for branch, low, high in places:
        start = branch.data.find(probe, low, high)
        if start >= 0:
            after = agreeing(data, at, branch, start, min(len(data) - at, len(branch.data) - start))
            before = agreeing(data, at, branch, start, min(at, start), -1)
            if before + after >= SHORTEST_SLICE:
                return Slice(at - before, before + after, branch, start - before)
    return None
