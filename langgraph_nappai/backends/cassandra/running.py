"""Which threads have a run under way, so that listing those reads no row for any other thread.

An entry in the index would leave a tombstone at each turn. So a worker has a few *slots*, rows that
it uses over and over. A run's claim names its thread in one, and its release blanks that again.
"""

from __future__ import annotations

import itertools
import os
import zlib

from langgraph_nappai.backends.cassandra import index, statements
from langgraph_nappai.backends.cassandra.connection.database import Call, Database
from langgraph_nappai.checkpoint.backend import Position
from langgraph_nappai.core.steps import Steps, together

_PARTITIONS = 4  # of the table of rows, under owners that no thread has
_SECTION = "r"
_BLANK_LIFE = 86400  # seconds
PREFIX = "slot "


class Slots:
    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._numbers = itertools.count()
        self._free: list[int] = []

    def take(self) -> int:
        try:
            return self._free.pop()
        except IndexError:
            return next(self._numbers)

    def free(self, number: int) -> None:
        self._free.append(number)

    def fill(self, number: int, thread_id: str | None, at: int) -> Call:
        """With None it is blanked."""
        note, life = ("", _BLANK_LIFE) if thread_id is None else ("t" + thread_id, 0)
        id = f"{self._worker}{os.getpid()}.{number}"
        return statements.PUT, (at, life, note, b"", _owner(id), _SECTION, id, "")


def read(database: Database) -> Steps[list[Position]]:
    """Each thread is placed by when its run began."""
    owners = (f"r{number}" for number in range(_PARTITIONS))
    reads = (database.query(statements.READ_KEYS, one, _SECTION, "", index.LAST) for one in owners)
    rows = (row for some in (yield from together(reads)) for row in some)
    return [Position(at, note[1:], PREFIX + id) for id, _, note, _, at, _ in rows if note]


def removal(position: Position) -> Call:
    id = position.found_in.removeprefix(PREFIX)
    return statements.DELETE_ID, (position.stamp, _owner(id), _SECTION, id)


def _owner(id: str) -> str:
    return f"r{zlib.crc32(id.encode()) % _PARTITIONS}"
