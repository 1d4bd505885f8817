"""Where each thing lies among a thread's rows.

Rows belong to an *owner*, such as a thread. Within an owner they are grouped into sections, and a
section is read by id descending, then by part ascending. A `life` is in seconds, and 0 is for ever.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from langgraph_nappai.checkpoint.backend import Purpose

# An owner is one of these letters, followed by a thread id or by the key of a shared named state.
THREAD, SHARED = "t", "k"
# Sections. Those below STATES hold checkpoints and their chunks.
CHECKPOINTS, CHUNKS, STATES, STATE_CHUNKS = "c", "p", "s", "v"
# These ids sort ahead of the root's checkpoints, so one read gets all three.
HEADER = "\U0010ffff"
CLAIMS = HEADER + "c"
# The parts of a checkpoint id. The record sorts last, so whoever has read it has read the rest.
HIDDEN, CHILD, WRITES, RECORD = "h", "n", "w", "z"
GENERATION = "\U0010ffff"  # in such a part, comes before the ledger's generation

# The parts of the header.
BORN = "born"  # holds the format, and lives as long as the oldest row
ALIVE = "alive"  # under a ttl, the thread exists for as long as this row does
EPOCH = "epoch"  # left by a delete
STATE = "state"  # the `Header` and the `Ledger`
PARTS = {BORN, ALIVE, EPOCH, STATE}
LABEL = "u"  # with a hash of its key

CHUNK_ID = "{:010x}"  # of the offset at which a chunk ends
SECTIONS_PER_READ = 20  # Astra DB takes no longer list

# A holder's claim outlives its lease by this many seconds, so that the next holder knows of it.
CLAIM_OUTLIVES = 30 * 86400


class Row(NamedTuple):
    id: str
    part: str
    note: str | None
    life: float | None  # what is left of it; needed only where there is a note
    at: int  # the timestamp of its write, where storage has those
    body: Any


class Put(NamedTuple):
    section: str
    id: str
    part: str
    note: str | None
    body: bytes | None
    life: float = 0


class Delete(NamedTuple):
    """Removes what earlier writes have left: a section, an id in it, or one part of that id."""

    section: str
    id: str | None = None
    part: str | None = None
    and_below: bool = False  # all lower ids too


Change: TypeAlias = Put | Delete


class Claim(NamedTuple):
    """A row by which a worker holds a thread, or waits to."""

    id: str
    purpose: Purpose
    ticket: int  # orders those who wait
    tag: str  # new for each hold, and empty while it waits
    is_live: bool
    at: int


class Listing(NamedTuple):
    """Where a thread stands in an index that has an entry for each scope and kind."""

    stamp: int
    scopes: list[str]
    kinds: list[str]


class Ledger(NamedTuple):
    """The backend's own notes on a thread. They are stored with its header."""

    revision: str = ""  # changes when anything does, other than by adding at the latest checkpoint
    holder: str = ""  # the tag of the hold that wrote this
    ttl: float = 0
    # Of format 2: the latest grant, and the id after which checkpoints of earlier ones are void.
    fence: tuple[int, str] | None = None
    # The rest is for storage that cannot refuse a write.
    generation: str = ""  # only the entries with this mark count
    voids: Mapping[str, int] = {}  # for each hold that was lost, the last stamp that counts
    listing: Listing | None = None
    head: str = ""  # the latest checkpoint, so that a reader can tell if its row is lost
