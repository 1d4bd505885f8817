"""A thread's metadata, and keeping the index of threads in step with it.

The index is written when a run ends or stops, in a thread's first put, and when an indexed value
changes. So a turn costs one write to it, which goes before the thread's own rows.
"""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

from langgraph_nappai.checkpoint.log.backend import (
    ALL_THREADS,
    Backend,
    Change,
    Indexed,
    IndexEntry,
)
from langgraph_nappai.checkpoint.log.header import header_row
from langgraph_nappai.checkpoint.log.listing import KEPT, Listing, from_note, to_note
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.steps import DONE, Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.layout import LISTED, UPDATE

_COMPLETE = "complete:keys"  # the index lists under this name each key for which it misses nothing
_KEYS_TRUSTED = 60  # seconds
_LARGEST_UPDATE = 16_000  # characters, as every read of the thread brings them along


def scope_of(key: str, value: object) -> str | None:
    """Values that a filter takes for equal share a scope. Its name gives neither away."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    if not isinstance(value, str | int | float | UUID):
        return None
    text = f"{key}\0{str.__str__(value) if isinstance(value, str) else value}"
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def gathered(codec: Codec, log: ThreadLog) -> Steps[dict[str, Any]]:
    """What the thread's runs have passed as metadata."""
    listing, value = log.header.listing, log.head and log.head.thread_metadata
    if value:
        yield from log.load_chunks([value], codec.cipher)
        return dict(codec.unpack(value))
    return from_note(codec.serde, listing.metadata) if listing and listing.metadata else {}


def with_updates(codec: Codec, log: ThreadLog, metadata: dict[str, Any]) -> dict[str, Any]:
    updates = dict(from_note(codec.serde, note) for _, note in log.header.updates.values())
    merged = metadata | updates
    return {key: value for key, value in merged.items() if value is not None or key not in updates}


def update_part(key: str) -> str:
    return UPDATE + hashlib.blake2b(key.encode(), digest_size=8).hexdigest()


class Catalog:
    def __init__(self, backend: Backend, keys: set[str], kept_for: float | None) -> None:
        self.keys = keys  # those that this worker indexes
        self.complete = set() if backend.is_shared else {ALL_THREADS, *keys}
        self._backend = backend
        self._kept_for = kept_for
        self._read_at = -math.inf if backend.is_shared else math.inf
        self._has_written = not backend.is_shared

    def read_keys(self) -> Steps[None]:
        """A key that was indexed once must be indexed by every worker from then on."""
        entries = yield from self._backend.read_index(_COMPLETE)
        self.complete = self.complete | {entry.detail for entry in entries}
        self.keys = self.keys | (self.complete - {ALL_THREADS})
        self._read_at = time.monotonic() if self._backend.is_shared else math.inf

    def prepare_to_write(self) -> Steps[None]:
        is_current = time.monotonic() < self._read_at + _KEYS_TRUSTED
        return DONE if self._has_written and is_current else self._prepare_to_write()

    def mark_complete(self, keys: Iterable[str]) -> Steps[None]:
        entries = [IndexEntry(_COMPLETE, 0, "", key) for key in (ALL_THREADS, *keys)]
        yield from self._backend.write_index(now(), 0, entries, [])
        yield from self.read_keys()

    def scopes(self, metadata: Mapping[str, Any]) -> list[str]:
        scopes = (scope_of(key, metadata[key]) for key in self.keys if key in metadata)
        return sorted(filter(None, scopes))

    def updates(self, codec: Codec, log: ThreadLog, values: Mapping[str, Any]) -> list[Change]:
        """The rows that set these keys, whatever earlier runs have passed."""
        notes = {update_part(k): to_note(codec.serde, [k, value]) for k, value in values.items()}
        if any(len(note) > _LARGEST_UPDATE for note in notes.values()):
            raise ValueError("a value in a thread's metadata may take 10,000 bytes at most")
        at, life = log.header.tick(), self._life(log, self._outlasts(log))
        return [header_row(at, part, note, life) for part, note in notes.items()]

    def move(
        self,
        codec: Codec,
        log: ThreadLog,
        stamp: int,
        status: str | None,
        passed: dict[str, Any] | None,
    ) -> list[Change]:
        """The changes that list a thread at this time. `passed` is None if it is as before,
        and `status` if the thread has no checkpoints.

        Until a thread finishes, its earlier statuses stay, as any of them may show again. The log
        takes the new listing in at once, so that a write beside this one builds on it.
        """
        with log.guard:
            header, kept_for = log.header, self._outlasts(log)
            old = header.listing or Listing(0, [], [])
            scopes, metadata = old.scopes, old.metadata
            if passed is not None:
                scopes = self.scopes(with_updates(codec, log, passed))
                metadata = None if kept_for is None else to_note(codec.serde, passed)
            statuses = [s for s in old.statuses if s in ("interrupted", "error") and s != status]
            statuses = [status, *statuses * (status != "finished")] if status else []
            new = Listing(max(stamp, old.stamp + 1), scopes, statuses, kept_for, metadata)
            at, life, name = header.tick(), self._life(log, kept_for), log.thread_id
            gone = old.entries(name) if old.stamp else []
            changes: list[Change] = [
                Indexed(at, log.expiry.life, new.entries(name, statuses), gone),
                header_row(at, LISTED, new.note(), life),
            ]
            if kept_for is not None:
                changes.append(Indexed(at, life, new.entries(name, [KEPT]), []))
            if life:  # just above their old timestamps, so that a later update stands
                rows = header.updates.items()
                changes += [header_row(then + 1, part, note, life) for part, (then, note) in rows]
            header.learn(LISTED, new.note(), at)
        return changes

    def is_outdated(self, codec: Codec, log: ThreadLog, passed: dict[str, Any]) -> bool:
        """Whether a thread that goes on must be listed now, not only when it stops."""
        listing, ttl = log.header.listing, log.expiry.ttl
        if listing is None or not listing.statuses or (ttl and listing.stamp < now() - ttl * 10**6):
            return True
        return listing.scopes != self.scopes(with_updates(codec, log, passed))

    def _prepare_to_write(self) -> Steps[None]:
        yield from self.read_keys()
        if not self._has_written and not self.complete:
            has_threads = yield from self._backend.has_threads()
            if not has_threads:
                yield from self.mark_complete(self.keys)
        self._has_written = True

    def _outlasts(self, log: ThreadLog) -> float | None:
        listing = log.header.listing
        return listing.kept_for if listing and self._kept_for is None else self._kept_for

    def _life(self, log: ThreadLog, kept_for: float | None) -> float:
        life = log.expiry.life
        if kept_for is None or (self._backend.is_shared and not life):
            return life
        return kept_for and life + kept_for
