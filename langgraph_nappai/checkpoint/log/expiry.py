"""When a thread expires.

A thread lasts for `ttl` after its last write, but a new checkpoint rests on old chunks. So one
row, ALIVE, lives for `ttl` and is rewritten by every write, and all others live twice as long. A
thread that is still in use has those renewed before they can run out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from langgraph_nappai.checkpoint.log.backend import Put, Row
from langgraph_nappai.checkpoint.log.header import header_row
from langgraph_nappai.format.layout import ALIVE, BORN
from langgraph_nappai.format.records import FORMAT

# A worker that has not read a header for an hour could stamp a write above a delete.
LONGEST_TRUST = 3600


def row_life(ttl: float) -> float:
    return 2 * ttl + 3 if ttl else 0


def has_expired(header: Mapping[str, Row], has_checkpoints: bool) -> bool:
    """Whether rows are left of a thread that must no longer be seen."""
    born = header.get(BORN)
    return bool(born.life and ALIVE not in header) if born else has_checkpoints


class Expiry:
    """The lifetimes of one thread's rows. Times are on the monotonic clock."""

    __slots__ = ("_born_until", "_configured", "life", "renew_by", "trusted_until", "ttl")

    def __init__(self, ttl: float) -> None:
        self._configured = self.ttl = ttl
        self.life = row_life(ttl)
        self.renew_by = math.inf
        self.trusted_until = -math.inf  # from then on, the thread may have expired
        self._born_until = 0.0

    def pin(self, pinned: bool) -> None:
        """Keep the thread whatever its `ttl`, or let it expire again, from the next renewal on."""
        ttl = 0 if pinned else self._configured
        if ttl != self.ttl:
            self.ttl, self.life, self.renew_by = ttl, row_life(ttl), -math.inf

    def read(self, header: Mapping[str, Row], at: float) -> None:
        self.trusted_until = at + LONGEST_TRUST
        if born := header.get(BORN):
            self._oldest_row_has(born.life or 0, at)
            if born.life:
                self._alive_for(header[ALIVE].life or 0, at)

    def rows_for_write(self, at: int, format: int, now: float) -> list[Put]:
        """What goes with each write. `format` is the thread's, or 0 for a new one."""
        rows = [header_row(at, ALIVE, "", self.ttl)] if self.ttl else []
        if format != FORMAT:
            left = self._born_until and max(1, int(self._born_until - now))
            rows.append(header_row(at, BORN, str(FORMAT), left if format else self.life))
        return rows

    def written(self, at: float, all_rows: bool) -> None:
        if all_rows:
            self._oldest_row_has(self.life, at)
        if self.ttl:
            self._alive_for(self.ttl, at)

    def _oldest_row_has(self, life: float, at: float) -> None:
        self._born_until = life and at + life
        if bool(life) != bool(self.ttl) or life > self.life:
            self.renew_by = -math.inf  # it was stored under another ttl
        else:
            self.renew_by = at + life - self.ttl - 2 if self.ttl else math.inf

    def _alive_for(self, life: float, at: float) -> None:
        if life < LONGEST_TRUST:
            self.trusted_until = at + life - 1  # a backend may count in whole seconds
