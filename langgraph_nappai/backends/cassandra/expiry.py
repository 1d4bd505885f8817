"""Each row expires by itself, so those of a thread in use are written again in time."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from langgraph_nappai.backends.cassandra.connection.database import size_of
from langgraph_nappai.backends.cassandra.statements import call_for
from langgraph_nappai.backends.stored.rows import BORN, CHUNKS, Put
from langgraph_nappai.backends.stored.thread import StoredThread, sections_of
from langgraph_nappai.checkpoint.backend import LAST_ID
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.format.layout import in_batches
from langgraph_nappai.format.records import runs_of

if TYPE_CHECKING:
    from langgraph_nappai.backends.cassandra.backend import CassandraBackend


def row_life(ttl: float) -> float:
    """A new checkpoint rests on old chunks, so rows outlive `ttl`, and are renewed in time."""
    return 2 * ttl + 3 if ttl else 0


def is_due(thread: StoredThread, ttl: float, seconds_since_read: float) -> bool:
    """Whether its oldest row could expire before the thread does, or later than it should."""
    born, life = thread.rows.get(BORN), row_life(ttl)
    if born is None or not (born.life or life):
        return False
    left = (born.life or math.inf) - seconds_since_read
    return not life or left > life or left < ttl + 2


def renew(backend: CassandraBackend, thread: StoredThread, ttl: float) -> Steps[set[str]]:
    """Returns the ids of the thread's runs, whose entries in the index must be renewed too."""
    survey = yield from thread.detached().survey()
    with thread.guard:
        sections = {CHUNKS + branch.chain for branch in thread.shareable}
    sections |= sections_of(survey)
    life = row_life(ttl)
    yield from together((_renew_section(backend, thread.owner, one, life) for one in sections), 4)
    return runs_of(survey)


def _renew_section(backend: CassandraBackend, owner: str, section: str, life: float) -> Steps[None]:
    cursor = None
    while True:
        rows, cursor = yield from backend.read_rows(owner, section, LAST_ID, "", 64, cursor)
        # Only just above the old timestamp, so that a removal since then stands.
        calls = (
            call_for(owner, Put(section, r.id, r.part, r.note, r.body, life), r.at + 1)
            for r in rows
        )
        for batch in in_batches(calls, size_of):
            yield from backend.database.write(batch)
        if cursor is None:
            return
