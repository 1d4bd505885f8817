"""Keeping a held thread's place in the index.

Entries go in before the rows that they announce, and leave after them. So the index may name too
many threads, but never too few.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from langgraph_nappai.backends.cassandra import index
from langgraph_nappai.backends.cassandra.connection.database import Call
from langgraph_nappai.backends.stored.backend import ALL_THREADS, run_name
from langgraph_nappai.backends.stored.hold import Commit, labels_life
from langgraph_nappai.backends.stored.legacy import KEPT
from langgraph_nappai.backends.stored.rows import Listing
from langgraph_nappai.checkpoint.backend import Position
from langgraph_nappai.core.clock import now
from langgraph_nappai.format.records import Label


def scopes_of(labels: Iterable[Label | None]) -> list[str]:
    return sorted(label.scope for label in labels if label and label.scope)


def next_listing(commit: Commit, scopes: list[str], must_move: bool) -> Listing | None:
    """Where a commit puts its thread. One with a run under way is moved when that ends."""
    header, old = commit.header, commit.ledger.listing
    if commit.is_empty:
        return None
    if header.is_legacy and commit.has_rows:
        return old
    if header.is_legacy and old:  # it has no labels for these yet
        scopes = sorted({*scopes, *old.scopes})
    kinds: list[str] = [header.status] if header.status else []
    if header.kept_for is not None or not header.status:
        kinds.append(KEPT)
    if old and not must_move:
        is_relabelled = old.scopes != scopes or scopes_of(commit.labels.values())
        has_moved = old.kinds != kinds or header.stamp > old.stamp
        is_under_way = header.status == "pending" and old.kinds[0] != KEPT
        keeps_kept = (KEPT in kinds) == (KEPT in old.kinds)
        if not is_relabelled and keeps_kept and (is_under_way or not has_moved):
            return old
    is_copy = commit.clears and commit.has_rows  # which keeps its age
    least = old.stamp + 1 if old and not is_copy else 0
    return Listing(max(header.stamp or now(), least), scopes, kinds)


class Lister:
    """Remembers each entry that a hold has made or moved on from, so that it can remove them."""

    def __init__(self, thread_id: str) -> None:
        self._thread_id = thread_id
        self._entered: list[Position] = []
        self.runs: set[str] = set()

    def entering(
        self, commit: Commit, new: Listing | None, scopes: list[str], at: int, life: float
    ) -> list[Call]:
        """`scopes` may name some to which `update_thread` has added the thread meanwhile."""
        id, old = self._thread_id, commit.ledger.listing
        self.runs |= commit.new_runs
        calls: list[Call] = [
            (index.PUT, (at, math.ceil(life), run_name(run), id, "")) for run in commit.new_runs
        ]
        if old and new != old:
            self._entered += index.entries(id, old, {ALL_THREADS, *old.scopes, *scopes})
        if new and new != old:
            entries = self._entries(new)
            self._entered += entries
            kept_life = labels_life(commit.header, life, commit.has_rows)
            calls += index.additions(entries, at, life, kept_life)
        return calls

    def leaving_all_but(self, current: Listing | None, at: int) -> list[Call]:
        kept = self._entries(current) if current else []
        return index.removals(index.other_rows(self._entered, kept), at)

    def leaving_runs(self, run_ids: Iterable[str], at: int) -> list[Call]:
        return [(index.DROP_MEMBER, (at, run_name(id), self._thread_id)) for id in run_ids]

    def _entries(self, listing: Listing) -> list[Position]:
        return index.entries(self._thread_id, listing, [ALL_THREADS, *listing.scopes])
