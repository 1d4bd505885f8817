"""Chains: append-only runs of bytes from which the values of one thread take slices.

A chain is stored as chunks, each of which names the chunk before it. Two workers that append at
the same offset choose different nonces, so a chain may split into branches, and no chunk ever
changes. A chunk together with all those before it is addressed by a `Tip`.
"""

from __future__ import annotations

import random
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import ormsgpack
from langgraph.checkpoint.serde.base import CipherProtocol

from langgraph_nappai.core.concurrency import after_fork
from langgraph_nappai.core.errors import WrongKeyError, damaged

Blob: TypeAlias = bytes | tuple[str, bytes]  # plain bytes, or a cipher's name and its output
Cipher: TypeAlias = CipherProtocol | None

LARGEST_CHUNK = 256 * 1024
_SEALED = b"\xc1"  # begins no MessagePack value, and so no body of format 1 or 2
_LARGEST_SHORTENED = 4096
# Nearly half of a small row is these, so each is stored as two bytes. They are part of the format.
_PHRASES = [
    (phrase, _SEALED + bytes([number]))
    for number, phrase in enumerate(
        (
            _SEALED,
            b"branch:to:",
            b"\xa9__start__",
            b"+00:00\xadversions_seen",
            b"\xa9__input__\x80",
            b"\xb0updated_channels",
            b"\x92\xa7msgpack\xc4",
            b"\x83\xa6source\xa4loop\xa4step",
            b"\xa7parents\x80",
            b"\xafnappai:messages",
            b"\xa8messages",
            b"\x92\xa4null\xc4\x00",
            b"~__pregel_pull, ",
            b"\xadnappai:writes",
            b"\xb1additional_kwargs\x80\xb1response_metadata",
        )
    )
]


# Not `os.urandom`, whose every call hands the interpreter's lock to another thread.
_random = random.Random()
after_fork(_random.seed)


def new_nonce() -> bytes:
    return _random.randbytes(6)


def seal(content: object, key: str = "", *, shorten: bool = True) -> bytes:
    """The body of a row: MessagePack behind a checksum of it and of the row's key."""
    data = ormsgpack.packb(content)
    if shorten and len(data) <= _LARGEST_SHORTENED:
        for phrase, code in _PHRASES:
            data = data.replace(phrase, code)
        data = _SEALED + data
    return _SEALED + _checksum(key, data) + data


def unseal(body: bytes, key: str = "") -> Any:
    body = body if type(body) is bytes else b""
    is_sealed = body.startswith(_SEALED)
    data = body[5:] if is_sealed else body
    if not is_sealed or body[1:5] == _checksum(key, data):
        if is_sealed and data.startswith(_SEALED):
            data = data[1:]
            for phrase, code in reversed(_PHRASES):
                data = data.replace(code, phrase)
        try:
            content = ormsgpack.unpackb(data)
        except ValueError:
            content = None
        if type(content) is list:
            return content
    raise damaged("a row fails its checksum")


def _checksum(key: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode(errors="replace"))).to_bytes(4)


def text_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def encrypt(data: bytes, cipher: Cipher) -> Blob:
    return data if cipher is None else cipher.encrypt(data)


def decrypt(blob: Blob, cipher: Cipher) -> bytes:
    if isinstance(blob, bytes):
        return blob
    if cipher is None:
        raise WrongKeyError("this data is encrypted: pass its EncryptedSerializer as serde")
    try:
        return cipher.decrypt(*blob)
    except ValueError as error:
        raise WrongKeyError("cannot decrypt: this data was stored with another key") from error


class Branch:
    """One line of a chain's chunks from its start, decrypted and joined."""

    __slots__ = ("chain", "data", "encrypted", "ends", "nonces")

    def __init__(self, chain: str, encrypted: bool) -> None:
        self.chain = chain
        self.encrypted = encrypted
        self.data = bytearray()
        self.ends: list[int] = []
        self.nonces: list[bytes] = []

    def has(self, end: int, nonce: bytes) -> bool:
        index = bisect_left(self.ends, end)
        return index < len(self.ends) and (self.ends[index], self.nonces[index]) == (end, nonce)

    def tip(self, offset: int) -> Tip:
        """The first chunk that reaches `offset`."""
        index = bisect_left(self.ends, offset)
        return Tip(self.chain, self.ends[index], self.nonces[index], self)

    def append(self, data: bytes, nonce: bytes | None = None) -> None:
        self.data += data
        self.ends.append(len(self.data))
        self.nonces.append(nonce or new_nonce())

    def up_to(self, end: int) -> Branch:
        """This branch if it stops at `end`, or else a copy that does."""
        return self if end == len(self.data) else self.copy(end, self.encrypted)

    def copy(self, end: int, encrypted: bool) -> Branch:
        copy, count = Branch(self.chain, encrypted), bisect_right(self.ends, end)
        copy.data, copy.ends, copy.nonces = self.data[:end], self.ends[:count], self.nonces[:count]
        return copy

    def packed(self, low: int, high: int, cipher: Cipher) -> Iterator[tuple[int, bytes, bytes]]:
        """The end, nonce and stored form of each chunk between two offsets."""
        ends, nonces, cipher = self.ends, self.nonces, cipher if self.encrypted else None
        for index in range(bisect_right(ends, low), bisect_right(ends, high)):
            before = (ends[index - 1], nonces[index - 1]) if index else None
            blob = encrypt(bytes(self.data[before[0] if before else 0 : ends[index]]), cipher)
            yield (
                ends[index],
                nonces[index],
                seal((ends[index], nonces[index], before, blob), shorten=False),
            )


class Tip:
    """The address of a chunk. `branch` is None until the chain has been read that far."""

    __slots__ = ("branch", "chain", "end", "nonce")

    def __init__(self, chain: str, end: int, nonce: bytes, branch: Branch | None = None) -> None:
        self.chain = chain
        self.end = end
        self.nonce = nonce
        self.branch = branch


def link(tip: Tip, bodies: Iterable[bytes], known: list[Branch], cipher: Cipher) -> Branch | None:
    """The branch that holds `tip`, from stored chunks on top of a known branch; None at a gap."""
    stored = {(one[0], one[1]): one for one in map(unseal, bodies)}
    missing = []
    address, base = (tip.end, tip.nonce), None
    while address and not (base := next((b for b in known if b.has(*address)), None)):
        if address not in stored:
            return None
        missing.append(chunk := stored[address])
        address = chunk[2] and tuple(chunk[2])
    if base and not missing:
        return base
    plain = [(decrypt(blob, cipher), nonce) for _, nonce, _, blob in reversed(missing)]
    encrypted = not isinstance(missing[0][3], bytes)
    branch = base.up_to(address[0]) if base else Branch(tip.chain, encrypted)
    for data, nonce in plain:
        branch.append(data, nonce)
    return branch
