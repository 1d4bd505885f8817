"""Reading the chunks that a thread's values need, beyond those that are in hand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from langgraph_nappai.backends.stored.rows import CHUNK_ID, CHUNKS, HEADER, SECTIONS_PER_READ
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.chunks import Cipher, Tip

if TYPE_CHECKING:
    from langgraph_nappai.backends.stored.thread import StoredThread

_BYTES_PER_READ = 4 * 1024 * 1024


def load(thread: StoredThread, tips: list[Tip], cipher: Cipher) -> Steps[bool]:
    """Give each tip its branch, and say whether all could be reached."""
    missing = yield from _read(thread, tips, cipher, thorough=False)
    if missing:  # a read may have repaired the record of a failed put, but not its chunks
        with suppress(StorageError):
            missing = yield from _read(thread, missing, cipher, thorough=True)
    return not missing


def _read(
    thread: StoredThread, tips: list[Tip], cipher: Cipher, thorough: bool
) -> Steps[list[Tip]]:
    # First only what lies beyond the bytes in hand. Another branch needs the rest as well.
    for from_start in (thorough, True):
        spans: dict[str, tuple[int, int]] = {}
        for tip in tips:
            known = (len(branch.data) for branch in thread.branches.get(tip.chain, ()))
            low = 0 if from_start else max((n for n in known if n < tip.end), default=0)
            before = spans.get(tip.chain, (low, 0))
            spans[tip.chain] = min(before[0], low), max(before[1], tip.end)
        reads = (thread.backend.read_bodies(thread.owner, *r, thorough) for r in _reads(spans))
        bodies: dict[str, list[bytes]] = {}
        for page in (yield from together(reads, 4)):
            for section, body in page:
                bodies.setdefault(section[1:], []).append(body)
        tips = thread.link(tips, bodies, cipher)
        if not tips or not any(low for low, _ in spans.values()):
            break
    return tips


def _reads(spans: dict[str, tuple[int, int]]) -> Iterator[tuple[list[str], str, str]]:
    """Sections with a range of ids: short chains together, and long or partly known ones apart."""
    group: list[str] = []
    total = 0
    for chain, (low, high) in spans.items():
        if low or high > _BYTES_PER_READ or len(spans) == 1:
            for start in range(low, high, _BYTES_PER_READ):
                top = min(start + _BYTES_PER_READ, high)
                yield [CHUNKS + chain], CHUNK_ID.format(top), CHUNK_ID.format(start + 1)
            continue
        if len(group) == SECTIONS_PER_READ or total + high > _BYTES_PER_READ:
            yield group, HEADER, ""
            group, total = [], 0
        group.append(CHUNKS + chain)
        total += high
    if group:
        yield group, HEADER, ""
