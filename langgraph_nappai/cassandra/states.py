"""Named states on Cassandra: in their thread's partition or, if shared, in one of their own."""

from __future__ import annotations

import os
from typing import Any

import ormsgpack
from cassandra.query import UNSET_VALUE

from langgraph_nappai.cassandra import exact, layout
from langgraph_nappai.cassandra.database import BATCH_BYTES, Call, Database
from langgraph_nappai.cassandra.layout import ROWS, SHARED, STATES, statement
from langgraph_nappai.cassandra.thread_reader import ThreadReader
from langgraph_nappai.checkpoint.codec import Codec
from langgraph_nappai.checkpoint.storage import Describe, OutdatedError, ThreadLog
from langgraph_nappai.clock import now
from langgraph_nappai.errors import NamedStateError, NappaiError, check_format
from langgraph_nappai.steps import Steps, together

_THREAD_KEYS = statement(f"SELECT id, note FROM {{rows}} WHERE owner = ? AND section = '{STATES}'")
_SHARED_KEYS = statement("SELECT id, note FROM {shared} PER PARTITION LIMIT 1")
_CHUNKS_PER_READ = 4


def list_keys(database: Database, log: ThreadLog | None) -> Steps[list[str]]:
    if log is None:
        rows = yield from database.query(_SHARED_KEYS)
    else:
        rows = yield from database.query(_THREAD_KEYS, layout.owner_key(log.thread_id))
    return [key for key, saves in rows if saves]


class NamedState:
    """A head row, whose note counts the saves, and chunks for what does not fit in it."""

    def __init__(self, database: Database, ttl: int, log: ThreadLog | None, key: str) -> None:
        assert log is None or isinstance(log, ThreadReader)
        self._database = database
        self._ttl = ttl
        self._facts = log.facts if log else None
        self._cql = ROWS if log else SHARED
        self._owner = layout.owner_key(log.thread_id if log else key)
        self._key = key
        self._chunks = f"v{key}"

    def save(self, codec: Codec, state: Any, describe: Describe) -> Steps[dict[str, Any]]:
        tree = exact.take_apart(state, "state", codec.inner)
        saves, at, _ = yield from self._head()
        metadata = describe(saves + 1)
        trees = [tree, exact.take_apart(metadata, "metadata", codec.inner)]
        try:
            type_, data = codec.serde.dumps_typed(ormsgpack.packb(trees))
        except Exception as error:
            raise NamedStateError(f"it cannot be serialized: {error}") from None
        if "pickle" in type_:
            raise NamedStateError("the serializer pickles, and a named state is never unpickled")
        if len(data) > layout.LARGEST_STATE:
            raise NamedStateError(
                f"it takes {len(data):,} bytes, the limit is {layout.LARGEST_STATE:,}"
            )
        nonce, life = os.urandom(6).hex(), layout.life_of(self._ttl)
        starts = range(BATCH_BYTES, len(data), BATCH_BYTES)
        chunks = (
            self._put(
                at, life, (self._chunks, f"{nonce}{n:04x}"), UNSET_VALUE, data[s : s + BATCH_BYTES]
            )
            for n, s in enumerate(starts)
        )
        yield from together((self._database.write([chunk]) for chunk in chunks), 4)
        head = ormsgpack.packb((layout.STATE_FORMAT, type_, data[:BATCH_BYTES], nonce, len(starts)))
        yield from self._replace(at, self._ttl, str(saves + 1), head)
        return metadata

    def load(self, codec: Codec) -> Steps[tuple[Any, dict[str, Any]] | None]:
        saves, _, head = yield from self._head()
        if not saves:
            return None
        _, type_, first, nonce, count = head
        pages = yield from together(
            (
                self._read(
                    self._chunks, f"{nonce}{n + _CHUNKS_PER_READ - 1:04x}", f"{nonce}{n:04x}"
                )
                for n in range(0, count, _CHUNKS_PER_READ)
            ),
            4,
        )
        chunks = [row[-1] for page in pages for row in reversed(page)]
        if len(chunks) != count:  # replaced meanwhile, or else really lost
            raise OutdatedError("a piece of it is missing")
        try:
            trees = ormsgpack.unpackb(exact.load(codec.serde, type_, b"".join([first, *chunks])))
            state, metadata = (exact.put_together(tree, codec.inner) for tree in trees)
        except NappaiError:
            raise
        except Exception as error:
            raise NamedStateError(
                f"this serializer cannot read it ({type(error).__name__})"
            ) from error
        return state, metadata

    def clear(self) -> Steps[None]:
        saves, at, _ = yield from self._head()
        if saves:  # an empty row rather than a tombstone, which a slower clock could not see
            yield from self._replace(
                at, min(self._ttl or layout.MARKER_LIFE, layout.MARKER_LIFE), "", b""
            )

    def _head(self) -> Steps[tuple[int, int, list[Any]]]:
        """How often it was saved, a timestamp above the last time, and the head's body."""
        rows = yield from self._read(STATES, self._key, self._key)
        saves, written, body = (rows[0][2], rows[0][4], rows[0][-1]) if rows else ("", 0, b"")
        head = ormsgpack.unpackb(body) if saves else [layout.STATE_FORMAT]
        check_format(head[0], layout.STATE_FORMAT, "it")
        at = self._facts.tick(written) if self._facts else max(now(), written + 1)
        return int(saves or 0), at, head

    def _replace(self, at: int, life: int, note: str, body: bytes) -> Steps[None]:
        older_chunks = (self._cql.drop_section, (at - 1, self._owner, self._chunks))
        return self._database.write(
            [older_chunks, self._put(at, life, (STATES, self._key), note, body)]
        )

    def _put(self, at: int, life: int, key: tuple[str, str], note: Any, body: bytes) -> Call:
        return self._cql.put, (at, life, note, body, self._owner, *key, "")

    def _read(self, section: str, top: str, bottom: str) -> Steps[list[tuple[Any, ...]]]:
        return self._database.query(self._cql.read, self._owner, section, top, bottom)
