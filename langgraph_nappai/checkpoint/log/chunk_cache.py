"""The chains of one thread that a worker has in memory, and which of their chunks are stored."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator

from langgraph_nappai.checkpoint.log.backend import LAST, Backend, Change, Put, Row
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.chunks import Branch, Cipher, Tip, link
from langgraph_nappai.format.layout import CHUNKS, chunk_id
from langgraph_nappai.format.records import Record, tips_of

_BYTES_PER_READ = 4 * 1024 * 1024
_CHAINS_PER_READ = 20  # Astra DB takes no longer list
_SPARE_BRANCHES = 4  # kept besides those that the latest checkpoint uses
_CHUNK_WEIGHT = 100


class ChunkCache:
    __slots__ = ("_backend", "_branches", "_guard", "_owner", "generation", "stored", "weight")

    def __init__(self, backend: Backend, owner: str, guard: threading.RLock) -> None:
        self._backend = backend
        self._owner = owner
        self._guard = guard
        self._branches: dict[str, list[Branch]] = {}
        # The branches that new values may share, each with the offset up to which it is known
        # to be stored. A write carries whatever it needs beyond that offset.
        self.stored: dict[Branch, int] = {}
        self.generation = 0
        self.weight = 0  # about how many bytes this holds

    def distrust(self) -> None:
        """A prune may take any chunk that no visible checkpoint uses."""
        self.stored.clear()
        self.generation += 1

    def trust(self, tips: Iterable[Tip], generation: int) -> None:
        """These chunks were found to be stored, and no prune has begun since `generation`."""
        with self._guard:
            for tip in tips if generation == self.generation else ():
                if branch := tip.branch:
                    self.stored[branch] = max(self.stored.pop(branch, 0), tip.end)
                    if branch not in self._branches.setdefault(tip.chain, []):
                        self._branches[tip.chain].append(branch)
            self._weigh()

    def unsent(
        self, tips: Iterable[Tip], stored: dict[Branch, int], cipher: Cipher, at: int, life: float
    ) -> list[Change]:
        """The rows for the chunks of these tips, beyond what is `stored` of each branch."""
        reach: dict[Branch, int] = {}
        for tip in tips:
            if tip.branch and tip.end > reach.get(tip.branch, stored.get(tip.branch, 0)):
                reach[tip.branch] = tip.end
        return [
            Put(at, CHUNKS + branch.chain, chunk_id(end), nonce.hex(), None, body, life)
            for branch, high in reach.items()
            for end, nonce, body in branch.packed(stored.get(branch, 0), high, cipher)
        ]

    def trim(self, head: Record) -> None:
        if max(len(self.stored), sum(map(len, self._branches.values()))) > _SPARE_BRANCHES:
            kept = {tip.branch for tip in tips_of(head.values())}
            kept.update(list(self.stored)[-_SPARE_BRANCHES:])
            self._branches = {}
            for branch in filter(None, kept):
                self._branches.setdefault(branch.chain, []).append(branch)
            for branch in self.stored.keys() - kept:
                del self.stored[branch]
            self._weigh()

    def discard(self, chains: Iterable[str]) -> None:
        with self._guard:
            for chain in chains:
                self._branches.pop(chain, None)
            self._weigh()

    def load(self, tips: list[Tip], cipher: Cipher, thorough: bool) -> Steps[list[Tip]]:
        """Read the chains up to these tips, and return the tips that could not be reached."""
        tips = self._link(tips, {}, cipher)
        # First only what lies beyond the bytes in hand. Another branch needs the rest as well.
        for from_start in (thorough, True):
            spans: dict[str, tuple[int, int]] = {}
            for tip in tips:
                known = (len(branch.data) for branch in self._branches.get(tip.chain, ()))
                low = 0 if from_start else max((n for n in known if n < tip.end), default=0)
                before = spans.get(tip.chain, (low, 0))
                spans[tip.chain] = min(before[0], low), max(before[1], tip.end)
            reads = (
                self._backend.read_sections(self._owner, *one, thorough) for one in _reads(spans)
            )
            pages: list[list[tuple[str, Row]]] = yield from together(reads, 4)
            bodies: dict[str, list[bytes]] = {}
            for section, row in (one for page in pages for one in page):
                bodies.setdefault(section[1:], []).append(row.body)
            tips = self._link(tips, bodies, cipher)
            if not tips or not any(low for low, _ in spans.values()):
                break
        return tips

    def _link(self, tips: list[Tip], bodies: dict[str, list[bytes]], cipher: Cipher) -> list[Tip]:
        with self._guard:
            for tip in sorted(tips, key=lambda tip: -tip.end):
                known = self._branches.get(tip.chain, [])
                tip.branch = next((b for b in known if b.has(tip.end, tip.nonce)), None) or link(
                    tip, bodies.get(tip.chain, ()), known, cipher
                )
                if tip.branch and tip.branch not in known:
                    self._branches[tip.chain] = [*known, tip.branch]
            self._weigh()
        return [tip for tip in tips if tip.branch is None]

    def _weigh(self) -> None:
        self.weight = 0
        for branches in self._branches.values():
            for branch in branches:
                self.weight += len(branch.data) + _CHUNK_WEIGHT * len(branch.ends)


def _reads(spans: dict[str, tuple[int, int]]) -> Iterator[tuple[list[str], str, str]]:
    """Sections with a range of ids: short chains together, and long or partly known ones apart."""
    group: list[str] = []
    total = 0
    for chain, (low, high) in spans.items():
        if low or high > _BYTES_PER_READ or len(spans) == 1:
            for start in range(low, high, _BYTES_PER_READ):
                top = min(start + _BYTES_PER_READ, high)
                yield [CHUNKS + chain], chunk_id(top), chunk_id(start + 1)
            continue
        if len(group) == _CHAINS_PER_READ or total + high > _BYTES_PER_READ:
            yield group, LAST, ""
            group, total = [], 0
        group.append(CHUNKS + chain)
        total += high
    if group:
        yield group, LAST, ""
