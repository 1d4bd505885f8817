"""What a chat memory asks of storage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple
from uuid import UUID
from weakref import WeakValueDictionary

from langgraph_nappai.core.steps import DONE, Steps, ready

# Seconds by which marks outlive `ttl`. They are written before their rows, and read after them.
MARKS_OUTLIVE = 10
# From the time 1 to the last. Ids of the time 0 are those of chunks and of the index.
ALL_MARKS = (
    UUID("00000001-0000-1000-8000-000000000000"),
    UUID("ffffffff-ffff-1fff-8000-000000000000"),
)


class Row(NamedTuple):
    id: UUID  # its time orders the session
    body: str
    written: int  # microseconds; of two writes to one row, the greater stands


class Change(NamedTuple):
    added: Sequence[Row] = ()
    edited: Sequence[Row] = ()
    marks: Sequence[Row] = ()  # each says where its row is in a graph's state; stored apart
    by_id: Sequence[Row] = ()  # index entries, each with the id of a row as its body


class ChatBackend(ABC):
    """Lists of rows come newest first."""

    ttl: float = 0  # how long a row lives, if not for ever
    checksums_rows = True
    name: str  # what format 1 knew a memory by
    in_this_process: ClassVar[WeakValueDictionary[str, ChatBackend]] = WeakValueDictionary()

    @abstractmethod
    def identity(self, fresh: bool = False) -> Steps[str]:
        """One word that differs for any other table, and for one that was dropped and made again.

        It is remembered, and looked up again only if `fresh`.
        """

    @abstractmethod
    def role_and_table(self) -> tuple[str, str]:
        """The role and the table, for the audit log."""

    @abstractmethod
    def rows(self, session: str, limit: int | None, before: UUID | None) -> Steps[list[Row]]:
        """Fewer than `limit` only if there are no more."""

    @abstractmethod
    def stamps(self, session: str, limit: int | None, since: UUID | None) -> Steps[dict[UUID, int]]:
        """When each row from `since` on was written, without its body."""

    @abstractmethod
    def oldest(self, session: str, since: UUID | None) -> Steps[list[Row]]:
        """The first row from `since` on, if there is one."""

    @abstractmethod
    def marks(self, session: str, between: tuple[UUID, UUID] = ALL_MARKS) -> Steps[list[Row]]:
        """The marks from one id to another, both included."""

    def mark(self, session: str, id: UUID) -> Steps[Row | None]:
        found = yield from self.marks(session, (id, id))
        return found[0] if found else None

    @abstractmethod
    def cleared_at(self, session: str) -> Steps[int]:
        """The time that a write must exceed to outlast the latest clear, or 0."""

    @abstractmethod
    def write(self, session: str, change: Change) -> Steps[None]:
        """Apply a change; a small one atomically. Applying it twice does no harm."""

    @abstractmethod
    def clear(self, session: str, at: int) -> Steps[None]: ...

    @abstractmethod
    def sessions(self, cursor: Any) -> Steps[tuple[list[str], Any]]:
        """A page of ids and the cursor of the next. None is before the first and after the last."""

    def has_tables(self) -> Steps[bool]:
        """False only if it was opened read-only, where nothing was ever stored."""
        return ready(True)

    def close(self) -> Steps[None]:
        return DONE
