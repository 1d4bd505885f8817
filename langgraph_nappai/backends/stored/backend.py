"""A backend over rows: what SQL databases and Cassandra have in common."""

from __future__ import annotations

import math
import time
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import ormsgpack

from langgraph_nappai.backends.stored.claims import Pace, new_tag
from langgraph_nappai.backends.stored.rows import (
    SHARED,
    STATE_CHUNKS,
    STATES,
    THREAD,
    Change,
    Delete,
    Put,
    Row,
)
from langgraph_nappai.backends.stored.thread import StoredThread, ThreadCache
from langgraph_nappai.checkpoint.backend import Backend, Hold, Thread, ThreadSearch
from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import OutdatedError, check_format, damaged
from langgraph_nappai.core.steps import Steps, ready, together
from langgraph_nappai.format.layout import BATCH_BYTES, MARKER_LIFE
from langgraph_nappai.format.records import Header
from langgraph_nappai.states.encoding import SavedState, SerializedState

# Under this name, the index lists each key for which it misses no thread, and these two marks.
COMPLETE = "complete:keys"
ALL_THREADS = ""
ALL_STATUSES = "\tstatuses"  # format 2 listed no thread as paused
_KEYS_TRUSTED = 60  # seconds
_STATE_FORMAT = 2
_STATE_CHUNKS_PER_READ = 4


def run_name(run_id: str) -> str:
    return f"run:{run_id}"


class StoredBackend(Backend):
    state_form = SerializedState

    def __init__(self, ttl: float, indexed: set[str], keeps_last: bool) -> None:
        self.ttl = ttl
        self.keeps_last = keeps_last
        self.cache = ThreadCache()
        self.pace = Pace()
        self.is_prepared = False
        self.indexed = indexed
        self._complete: set[str] = set()
        self._keys_read_at = -math.inf

    @abstractmethod
    def read_rows(
        self, owner: str, section: str, top: str, bottom: str, limit: int, cursor: Any = None
    ) -> Steps[tuple[list[Row], Any]]:
        """Up to `limit` rows from id `top` down to `bottom`, and a cursor if more may follow."""

    @abstractmethod
    def read_sections(
        self, owner: str, sections: Sequence[str], top: str, bottom: str
    ) -> Steps[list[tuple[str, Row]]]:
        """Every row in that range of ids, with its section."""

    @abstractmethod
    def read_bodies(
        self, owner: str, sections: Sequence[str], top: str, bottom: str, thorough: bool = False
    ) -> Steps[list[tuple[str, bytes]]]:
        """Of the same rows, only the bodies. A `thorough` read asks each replica."""

    @abstractmethod
    def ticket(self) -> Steps[int]:
        """The time, on a clock that all workers share."""

    @abstractmethod
    def _read_state_heads(self, thread_id: str | None) -> Steps[list[Row]]:
        """Their bodies may be left out."""

    @abstractmethod
    def _write_state_rows(
        self, owner: str, changes: list[Change], replaced: Row | None, hold: Hold | None
    ) -> Steps[None]: ...

    @abstractmethod
    def _read_index(self, name: str) -> Steps[list[tuple[str, str]]]:
        """The thread id and the detail of each entry under a name."""

    @abstractmethod
    def _write_keys(self, keys: Iterable[str]) -> Steps[None]: ...

    @abstractmethod
    def _has_threads(self) -> Steps[bool]: ...

    def read(self, thread_id: str, *, use: bool = True) -> Steps[Thread]:
        inputs.check_key(thread_id, "thread_id")
        known = self.cache.get(thread_id)
        thread = yield from StoredThread(self, thread_id, known).read(known)
        if use:
            self.cache.keep(thread)
        return thread

    def read_header(self, thread_id: str) -> Steps[Header]:
        inputs.check_key(thread_id, "thread_id")
        thread = StoredThread(self, thread_id)
        yield from thread.read_header(despite_damage=True)
        return thread.header

    def recall(self, thread_id: str) -> Thread | None:
        return self.cache.get(thread_id)

    def threads_of_runs(self, run_ids: Iterable[str]) -> Steps[set[str]]:
        found = yield from together(self._read_index(run_name(id)) for id in run_ids)
        return {thread_id for entries in found for thread_id, _ in entries}

    def indexed_keys(self) -> Steps[set[str]]:
        """A key that was indexed once must be indexed by every worker from then on."""
        if time.monotonic() > self._keys_read_at + _KEYS_TRUSTED:
            yield from self._read_keys()
        return self.indexed

    def mark_indexed(self, keys: set[str]) -> Steps[None]:
        yield from self._write_keys([ALL_THREADS, ALL_STATUSES, *keys])
        yield from self._read_keys()

    def prepare_to_write(self) -> Steps[None]:
        """A new database is indexed from the start."""
        yield from self._read_keys()
        if not self._complete and not (yield from self._has_threads()):
            yield from self.mark_indexed(self.indexed)
        self.is_prepared = True

    def state_keys(self, thread_id: str | None) -> Steps[list[str]]:
        inputs.check_key(thread_id or "", "thread_id")
        rows = yield from self._read_state_heads(thread_id)
        return sorted(row.id for row in rows if row.note)

    def read_state(self, thread_id: str | None, key: str) -> Steps[SavedState | None]:
        """A state is a row, whose note counts its saves, and chunks for what does not fit there."""
        owner = _state_owner(thread_id, key)
        head = yield from self._state_head(owner, key)
        if not (head and (head.body or head.note)):
            return None
        kind, first, nonce, count, checksum = _state_fields(head)
        ranges = (
            (f"{nonce}{n + _STATE_CHUNKS_PER_READ - 1:04x}", f"{nonce}{n:04x}")
            for n in range(0, count, _STATE_CHUNKS_PER_READ)
        )
        reads = (self.read_bodies(owner, [STATE_CHUNKS + key], *ids) for ids in ranges)
        pages = yield from together(reads, 4)
        chunks = [body for page in pages for _, body in reversed(page)]
        if len(chunks) != count:  # replaced meanwhile, or else really lost
            raise OutdatedError("a chunk of it is missing")
        data = b"".join([first, *chunks])
        if checksum not in (None, _checksum(kind, data)):
            raise damaged("it fails its checksum")
        return SerializedState(_saves(head), kind, data)

    def write_state(
        self,
        thread_id: str | None,
        key: str,
        make: Callable[[int], SavedState | None],
        hold: Hold | None = None,
    ) -> Steps[None]:
        owner, section = _state_owner(thread_id, key), STATE_CHUNKS + key
        head = yield from self._state_head(owner, key)
        state = make(_saves(head))
        changes: list[Change] = []
        if isinstance(state, SerializedState):
            nonce, data = new_tag(), state.data
            life = self.ttl and 2 * self.ttl + 3  # the chunks are written first, and read last
            for number, start in enumerate(range(BATCH_BYTES, len(data), BATCH_BYTES)):
                piece = data[start : start + BATCH_BYTES]
                changes.append(Put(section, f"{nonce}{number:04x}", "", None, piece, life))
            body = (
                _STATE_FORMAT,
                state.kind,
                data[:BATCH_BYTES],
                nonce,
                len(changes),
                _checksum(state.kind, data),
            )
            row = Put(STATES, key, "", str(state.saves), ormsgpack.packb(body), self.ttl)
        elif (
            head and head.body
        ):  # an empty row rather than none, so that a slower clock can outrank it
            row = Put(STATES, key, "", "", b"", min(self.ttl or MARKER_LIFE, MARKER_LIFE))
        else:
            return
        if hold:
            yield from hold.confirm()
        yield from self._write_state_rows(owner, [*changes, Delete(section), row], head, hold)

    def close(self) -> Steps[None]:
        self.cache = ThreadCache()
        return ready(None)

    def _usable_scope(self, search: ThreadSearch) -> Steps[str | None]:
        """One of the search's scopes under which no thread is missing."""
        if not self._complete.intersection(search.scopes or [ALL_THREADS]):
            yield from self._read_keys()
        return next((scope for key, scope in search.scopes.items() if key in self._complete), None)

    def _read_keys(self) -> Steps[None]:
        entries = yield from self._read_index(COMPLETE)
        self._complete = self._complete | {key for _, key in entries}
        self.indexed = self.indexed | (self._complete - {ALL_THREADS, ALL_STATUSES})
        self._keys_read_at = time.monotonic()

    def _state_head(self, owner: str, key: str) -> Steps[Row | None]:
        rows, _ = yield from self.read_rows(owner, STATES, key, key, 2)
        if rows:
            with suppress(ValueError, TypeError, LookupError):  # damage must not stop a save
                check_format(ormsgpack.unpackb(rows[0].body)[0], _STATE_FORMAT, "it")
        return rows[0] if rows else None


def _state_fields(head: Row) -> tuple[str, bytes, str, int, int | None]:
    with suppress(ValueError, TypeError):
        version, kind, first, nonce, count, *rest = ormsgpack.unpackb(head.body)
        fields = kind, first, nonce, count
        if (
            [*map(type, fields)] == [str, bytes, str, int]
            and count >= 0
            and len(rest) == version - 1
        ):
            return kind, first, nonce, count, rest[0] if rest else None
    raise damaged("its row cannot be read")


def _saves(head: Row | None) -> int:
    return int(head.note) if head and head.note and head.note.isdecimal() else 0


def _checksum(kind: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(kind.encode()))


def _state_owner(thread_id: str | None, key: str) -> str:
    inputs.check_key(thread_id or "", "thread_id")
    return SHARED + key if thread_id is None else THREAD + thread_id
