"""A stored value: a few literal bytes, and slices of the thread's chains for the rest.

A new version first takes over the slices of the version before, as far as they still match, and
then searches the chains for the remainder. What is found nowhere is appended to the chain of the
value's channel, right after what the version before appended, so a growing list stays one slice.
"""

from __future__ import annotations

import functools
import math
import re
import threading
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from langgraph_nappai.format.chunks import (
    LARGEST_CHUNK,
    Blob,
    Branch,
    Cipher,
    Tip,
    decrypt,
    encrypt,
    new_nonce,
    text_checksum,
)
from langgraph_nappai.format.matching import SHORTEST_SLICE, Slice, agreeing, search

# A value that no later version builds on keeps this many new bytes in its own row.
INLINE = 2048
# The end of a value stays literal, as a closing bracket moves when the value grows.
_MARGIN = 48
# A value looks for its bytes in the end of a chain, at most this many times its own size.
_REACH = 16
# msgpack's list, dict and string headers widen as they grow, which shifts all that follows.
_HEADER_SIZES = {0xDC: 3, 0xDD: 5, 0xDE: 3, 0xDF: 5, 0xD9: 2, 0xDA: 3, 0xDB: 5}


@dataclass(slots=True)  # smaller than a named tuple, and a thread in RAM has thousands
class Value:
    """Something serialized. Without tips, the literal is all of it."""

    type: str
    literal: Blob
    tips: tuple[Tip, ...] = ()
    # For each slice: the number of literal bytes before it, its tip's index, its start and size.
    layout: Sequence[int] = ()

    @property
    def size(self) -> int:
        literal = self.literal if isinstance(self.literal, bytes) else self.literal[1]
        return len(literal) + sum(self.layout[3::4])


class Target(NamedTuple):
    """What a value is stored for."""

    channel: str  # with its namespace
    previous: Value | None = None
    lasting: bool = False  # it is part of the thread's state, so it must stay cheap to read


class Match(NamedTuple):
    slices: list[Slice]
    unchanged: int = 0  # leading bytes that, the header aside, are as in the version before
    appended: bool = False  # all of the version before is among them
    extends: bool = False  # that is one whole chain, to which the rest can be appended


_NOTHING = Match([])


def _header_size(data: bytes) -> int:
    return _HEADER_SIZES.get(data[0], 1) if data else 0


def _parts(value: Value, literal: bytes) -> Iterator[bytes | tuple[Branch, int, int]]:
    """Literal bytes and (branch, start, size) by turns, beginning and ending with the former."""
    layout, used = value.layout, 0
    if value.tips and not layout:  # format 1: a whole chain, 16 bytes after the header
        layout = (_header_size(literal) + 16, 0, 0, value.tips[0].end)
    for index in range(0, len(layout), 4):
        count, tip, start, size = layout[index : index + 4]
        branch = value.tips[tip].branch
        assert branch is not None, "a value's chunks are loaded before it is opened"
        yield literal[used : used + count]
        yield branch, start, size
        used += count
    yield literal[used:]


class Chunker:
    """Turns bytes into values and back, with the chains of one thread."""

    def __init__(self, cipher: Cipher, shareable: dict[Branch, int], guard: threading.RLock):
        self._cipher = cipher
        self._shareable = shareable  # the last used comes last
        self._guard = guard  # a branch cannot grow while it is being compared
        # Each chunk costs a step on a cold read, and a cipher makes that step dear.
        self._smallest = 512 if cipher else SHORTEST_SLICE

    def join(self, value: Value) -> bytes:
        literal = decrypt(value.literal, self._cipher)
        if not value.tips:
            return literal
        with self._guard:
            return b"".join(
                [
                    part if isinstance(part, bytes) else _view(*part)
                    for part in _parts(value, literal)
                ]
            )

    def finder(self, needle: bytes) -> Callable[[Value], bool]:
        """Tells whether a value has these bytes. It searches each chain once, for any number."""
        edge = len(needle)

        @functools.cache
        def places(branch: Branch) -> list[int]:
            return [found.start() for found in re.finditer(re.escape(needle), bytes(branch.data))]

        def has(value: Value) -> bool:
            seams = []  # the value without the middles of its slices
            for part in _parts(value, decrypt(value.literal, self._cipher)):
                if isinstance(part, bytes):
                    seams.append(part)
                    continue
                branch, start, size = part
                found, end = places(branch), start + size
                if bisect_left(found, start) < bisect_left(found, end - edge + 1):
                    return True
                ends = (start, min(start + edge, end)), (max(end - edge, start + edge), end)
                seams += [bytes(branch.data[low:high]) for low, high in ends]
            return needle in b"".join(seams)

        return has

    def shared_with(self, value: Value, tips: list[Tip]) -> Value:
        """A literal value, with slices for the bytes that the ends of these chains hold."""
        data = self.join(value)
        slices: list[Slice] = []
        with self._guard:
            ends = [
                (tip.branch, max(tip.end - _REACH * len(data), 0)) for tip in tips if tip.branch
            ]
            search(data, slices, [(branch, low) for branch, low in ends if self._may_use(branch)])
            return self._value(value.type, data, slices, tips) if slices else value

    def store(self, type_: str, data: bytes, target: Target, match: Match | None = None) -> Value:
        inline = self._smallest + _MARGIN if target.lasting or target.previous else INLINE
        if len(data) <= inline:
            return Value(type_, self._cipher.encrypt(data) if self._cipher else data)
        with self._guard:
            slices, _, _, extends = match or self.match(data, target)
            if extends and (grown := self._grow(type_, data, *slices)):
                return grown
            slices = _affordable(slices, len(data), target) if target.previous else slices
            home = self._home(target)
            if target.lasting and _is_wasteful(slices, len(data), home):
                slices, home = [], None
            elif home and not target.previous and len(home.data) > 2 * len(data) + 65536:
                home = None  # or a chain that only passing values use would never be freed
            return self._build(type_, data, slices, home, target, inline)

    def match(self, data: bytes, target: Target) -> Match:
        previous = target.previous
        if previous is None and not target.lasting and len(data) <= INLINE:
            return _NOTHING
        with self._guard:
            match = Match([])
            if previous:
                match = self._extension(data, previous, target) or self._common_start(
                    data, previous
                )
            if match.extends or len(data) - match.unchanged < SHORTEST_SLICE:
                return match
            if previous is None:
                branches: Collection[Branch] = list(reversed(self._shareable))
            else:
                # Slices of other chains would break up what is appended here, step after step.
                own = [tip.branch for tip in previous.tips if not match.appended]
                branches = dict.fromkeys(filter(None, [self._home(target), *own]))
            seen = (
                {tip.branch: tip.end for tip in previous.tips}
                if previous and match.appended
                else {}
            )
            sources = [
                (branch, max(len(branch.data) - _REACH * len(data), seen.get(branch, 0)))
                for branch in branches
                if self._may_use(branch)
            ]
            search(data, match.slices, [one for one in sources if one[1] < len(one[0].data)])
            return match

    def _extension(self, data: bytes, previous: Value, target: Target) -> Match | None:
        """The usual step of a chat, which needs no search."""
        literal, tips, layout = previous.literal, previous.tips, previous.layout
        branch = tips[0].branch if len(layout) == 4 else None
        if not (branch and type(literal) is bytes and not self._cipher):
            return None
        at, size, end = _header_size(data), len(branch.data), literal[layout[0] :]
        is_whole = (layout[0], layout[2], layout[3]) == (_header_size(literal), 0, size)
        is_home = branch.chain.startswith(_chain_prefix(target.channel))
        if (
            is_whole
            and is_home
            and data.startswith(branch.data, at)
            and data.startswith(end, at + size)
        ):
            return Match([Slice(at, size, branch, 0)], at + size + len(end), True, True)
        return None

    def _grow(self, type_: str, data: bytes, old: Slice) -> Value | None:
        at, size, branch, _ = old
        new = data[at + size : -_MARGIN]
        if size != len(branch.data) or not SHORTEST_SLICE <= len(new) <= LARGEST_CHUNK:
            return None
        branch.append(new)
        self._shareable[branch] = self._shareable.pop(branch, 0)
        size += len(new)
        literal = data[:at] + data[-_MARGIN:]
        return Value(type_, literal, (branch.tip(size),), array("I", (at, 0, 0, size)))

    def _may_use(self, branch: Branch) -> bool:
        return branch.encrypted == (self._cipher is not None)

    def _common_start(self, data: bytes, previous: Value) -> Match:
        literal = decrypt(previous.literal, self._cipher)
        slices: list[Slice] = []
        at, skipped = _header_size(data), _header_size(literal)
        for part in _parts(previous, literal):
            if isinstance(part, bytes):
                if not data.startswith(part[skipped:], at):
                    return Match(slices, slices[-1].stop if slices else 0)
                at, skipped = at + len(part) - skipped, 0
                continue
            branch, start, size = part
            same = agreeing(data, at, branch, start, min(size, max(len(data) - at, 0)))
            if self._may_use(branch) and same >= min(size, SHORTEST_SLICE):
                slices.append(Slice(at, same, branch, start))
            at += same
            if same < size:
                return Match(slices, at)
        return Match(slices, at, appended=True)

    def _home(self, target: Target) -> Branch | None:
        """The branch to which this channel's new bytes go."""
        prefix = _chain_prefix(target.channel)
        used = [tip.branch for tip in target.previous.tips] if target.previous else []
        for branch in (*reversed(used), *reversed(self._shareable)):
            if branch and branch.chain.startswith(prefix) and self._may_use(branch):
                return branch
        return None

    def _build(
        self,
        type_: str,
        data: bytes,
        slices: list[Slice],
        home: Branch | None,
        target: Target,
        inline: int,
    ) -> Value:
        if slices and slices[0].at < _header_size(data):  # the header must stay literal
            _, size, branch, start = slices[0]
            cut = _header_size(data) - slices[0].at
            slices = [Slice(_header_size(data), size - cut, branch, start + cut), *slices[1:]]
        complete: list[Slice] = []
        new = bytearray()  # all gaps share a chunk, so that scattered edits make no small ones
        is_small = len(data) - sum(one.size for one in slices) <= inline
        at = _header_size(data)
        for following in (*slices, None):
            stop = following.at if following else len(data) - _MARGIN
            if stop - at >= SHORTEST_SLICE and not is_small:
                home = home or Branch(
                    _chain_prefix(target.channel) + new_nonce().hex(), self._cipher is not None
                )
                _extend(complete, Slice(at, stop - at, home, len(home.data) + len(new)))
                new += memoryview(data)[at:stop]
            if following:
                _extend(complete, following)
                at = following.stop
        if home:
            for start in range(0, len(new), LARGEST_CHUNK):
                home.append(bytes(new[start : start + LARGEST_CHUNK]))
        return self._value(type_, data, complete, target.previous.tips if target.previous else ())

    def _value(self, type_: str, data: bytes, slices: list[Slice], old: Sequence[Tip]) -> Value:
        reach: dict[Branch, int] = {}
        for one in slices:
            reach[one.branch] = max(reach.get(one.branch, 0), one.start + one.size)
        branches, literal, at = list(reach), [], 0
        layout = array("I")  # far smaller than a tuple of many numbers
        for one in slices:
            literal.append(data[at : one.at])
            layout.extend((one.at - at, branches.index(one.branch), one.start, one.size))
            at = one.stop
        for branch in branches:
            self._shareable[branch] = self._shareable.pop(branch, 0)
        known = {(tip.branch, tip.end): tip for tip in old}  # in RAM, these are worth sharing
        tips = tuple(known.get((branch, end)) or branch.tip(end) for branch, end in reach.items())
        blob = encrypt(b"".join([*literal, data[at:]]), self._cipher)
        return Value(type_, blob, tips, layout[:])


def _view(branch: Branch, start: int, size: int) -> memoryview:
    return memoryview(branch.data)[start : start + size]


@functools.lru_cache(256)
def _chain_prefix(channel: str) -> str:
    return text_checksum(channel)


def _extend(slices: list[Slice], new: Slice) -> None:
    last = slices[-1] if slices else None
    if last and (last.stop, last.branch, last.start + last.size) == (new.at, new.branch, new.start):
        slices[-1] = Slice(last.at, last.size + new.size, last.branch, last.start)
    else:
        slices.append(new)


def _affordable(slices: list[Slice], size: int, target: Target) -> list[Slice]:
    """All of the slices or, if they are too many, the first few, so that the rest is stored anew.

    Each version repeats its layout and the small gaps between its slices. Near the square root
    of the size, that costs as much over time as the occasional new copy does.
    """
    if len(slices) < 2:
        return slices
    limit = (3 if target.lasting else 6) * math.isqrt(size) + 256
    gaps = (after.at - before.stop for before, after in pairwise(slices))
    costs = list(accumulate(8 + (gap if gap < SHORTEST_SLICE else 0) for gap in gaps))
    return slices[: bisect_left(costs, limit // 8) + 1] if costs[-1] > limit else slices


def _is_wasteful(slices: list[Slice], size: int, home: Branch | None) -> bool:
    """Chains are read whole and freed whole, so at least half of them must be in use."""
    branches = {one.branch for one in slices} | {home}
    new = size - sum(one.size for one in slices)
    return new + sum(len(branch.data) for branch in branches if branch) > 2 * size + 1024
