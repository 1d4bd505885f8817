"""The named states of one thread, or of none.

A state is one row, with the number of its saves in the `note` column, and chunks for what does
not fit in that row. A thread's states are among its rows; a shared state is an owner by itself.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.log.backend import SHARED, Backend, Change, Delete, Put, Row
from langgraph_nappai.checkpoint.log.expiry import row_life
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import OutdatedError, check_format
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.layout import BATCH_BYTES, MARKER_LIFE, STATE_CHUNKS, STATES
from langgraph_nappai.states import encoding

# Makes a named state's metadata from the number of times that its key has been saved.
MakeMetadata = Callable[[int], dict[str, Any]]

FORMAT = 1
_CHUNKS_PER_READ = 4
_MOST_KEYS = 2**31 - 1
_counting = threading.RLock()  # in RAM, no two saves of a key get the same number


class Scope:
    def __init__(
        self, backend: Backend, ttl: float, serde: SerializerProtocol, log: ThreadLog | None
    ) -> None:
        self._backend = backend
        self._ttl = ttl
        self._serde = serde
        self.log = log
        self._in_ram = not backend.is_shared

    def keys(self) -> Steps[list[str]]:
        if self.log is None:
            rows = yield from self._backend.list_shared()
        else:
            rows = yield from self._backend.read_keys(self.log.owner, STATES, "", _MOST_KEYS)
        return sorted(row.id for row in rows if row.note)

    def save(self, key: str, state: Any, make_metadata: MakeMetadata) -> Steps[dict[str, Any]]:
        if self._in_ram:
            state = encoding.copied(state, "state")
            with _counting:
                saves, at, _ = yield from self._head(key)
                metadata = make_metadata(saves + 1)
                body = (state, encoding.copied(metadata, "metadata"))
                yield from self._replace(key, at, str(saves + 1), body, self._ttl)
            return metadata
        saves, at, _ = yield from self._head(key)
        metadata = make_metadata(saves + 1)
        yield from self._store(key, at, saves + 1, encoding.to_bytes(self._serde, state, metadata))
        return metadata

    def restore(self, key: str, saves: int, stored: tuple[Any, Any]) -> Steps[None]:
        """Store what `read` has returned, as it is."""
        _, at, _ = yield from self._head(key)
        if self._in_ram:
            return (yield from self._replace(key, at, str(saves), stored, self._ttl))
        yield from self._store(key, at, saves, stored)

    def _store(self, key: str, at: int, saves: int, stored: tuple[str, bytes]) -> Steps[None]:
        type_, data = stored
        nonce, life = os.urandom(6).hex(), row_life(self._ttl)
        starts = range(BATCH_BYTES, len(data), BATCH_BYTES)
        owner, section = self._owner(key), STATE_CHUNKS + key
        chunks = (
            Put(at, section, f"{nonce}{n:04x}", "", None, data[start : start + BATCH_BYTES], life)
            for n, start in enumerate(starts)
        )
        yield from together((self._backend.write(owner, [chunk]) for chunk in chunks), 4)
        head = ormsgpack.packb((FORMAT, type_, data[:BATCH_BYTES], nonce, len(starts)))
        yield from self._replace(key, at, str(saves), head, self._ttl)

    def load(self, key: str) -> Steps[tuple[Any, dict[str, Any]] | None]:
        saves, stored = yield from self.read(key)
        if not saves:
            return None
        if self._in_ram:
            return encoding.copied(stored[0], "state"), encoding.copied(stored[1], "metadata")
        return encoding.from_bytes(self._serde, *stored)

    def read(self, key: str) -> Steps[tuple[int, Any]]:
        """How often it was saved, and its type and bytes; in RAM, the state and its metadata."""
        saves, _, head = yield from self._head(key)
        if not saves or self._in_ram:
            return saves, head
        _, type_, first, nonce, count = head
        owner, sections = self._owner(key), [STATE_CHUNKS + key]
        ranges = (
            (f"{nonce}{n + _CHUNKS_PER_READ - 1:04x}", f"{nonce}{n:04x}")
            for n in range(0, count, _CHUNKS_PER_READ)
        )
        reads = (self._backend.read_sections(owner, sections, *ids) for ids in ranges)
        pages = yield from together(reads, 4)
        chunks = [row.body for page in pages for _, row in reversed(page)]
        if len(chunks) != count:  # replaced meanwhile, or else really lost
            raise OutdatedError("a chunk of it is missing")
        return saves, (type_, b"".join([first, *chunks]))

    def clear(self, key: str) -> Steps[None]:
        saves, at, _ = yield from self._head(key)
        if saves and self._in_ram:
            yield from self._backend.write(self._owner(key), [Delete(at, STATES, key)])
        elif saves:  # an empty row rather than none, so that a slower clock can outrank it
            yield from self._replace(key, at, "", b"", min(self._ttl or MARKER_LIFE, MARKER_LIFE))

    def _owner(self, key: str) -> str:
        return self.log.owner if self.log else SHARED + key

    def _head(self, key: str) -> Steps[tuple[int, int, Any]]:
        """How often it was saved, a timestamp above the last time, and the content of its row."""
        rows, _ = yield from self._backend.read(self._owner(key), STATES, key, key, 2)
        row = rows[0] if rows else Row(key, "", "", 0, 0, None)
        content = row.body
        if row.note and not self._in_ram:
            content = ormsgpack.unpackb(content)
            check_format(content[0], FORMAT, "it")
        at = self.log.header.tick(row.at) if self.log else max(now(), row.at + 1)
        return int(row.note or 0), at, content

    def _replace(self, key: str, at: int, note: str, body: Any, life: float) -> Steps[None]:
        older_chunks = Delete(at - 1, STATE_CHUNKS + key)
        changes: list[Change] = [older_chunks, Put(at, STATES, key, "", note, body, life)]
        return self.log.write(changes) if self.log else self._backend.write(SHARED + key, changes)
