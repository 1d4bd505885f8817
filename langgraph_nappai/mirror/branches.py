"""Which rows of a transcript a fork has replaced.

The rows form a tree. A replaced row names the time of the row before it on its branch, and any
other row follows the last one that is not replaced. So a change of branch needs no checkpoint
but the one that the graph goes on from.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple
from uuid import UUID


@dataclass(slots=True)
class TrackedRow:
    """A message that the transcript has."""

    row_id: UUID
    written: int
    digest: bytes
    place: int | None  # orders the state; None when the message is not in it
    # A summary lives in its mark alone. It counts only while the row that it follows exists,
    # because langchain-community's `clear()` removes rows and knows nothing of marks.
    follows: str | None = None
    marked: bool = False
    replaced: int | None = None  # if it is, the time of the row before it on its branch, or 0
    # At both ends of a series of replaced rows, the times of those ends. Readers skip the rest.
    span: list[int] | None = None


class Fork(NamedTuple):
    """Where a branch leaves the others: before one message, or else after the last of some."""

    before: str | None
    after: list[str]


def switch(tracked: Mapping[str, TrackedRow], fork: Fork, unseen: set[UUID]) -> list[TrackedRow]:
    """Make the rows that lead to `fork` the current branch, and return those that change.

    Rows that the graph has not seen stay, as it will get them on whichever branch it is.
    """
    rows = _in_order(tracked.values())
    parents, last = {}, 0
    for row in rows:
        parents[row.row_id.time] = last if row.replaced is None else row.replaced
        last = row.row_id.time if row.replaced is None else last
    kept = _in_order(tracked[key] for key in fork.after if key in tracked)
    time = kept[-1].row_id.time if kept else 0
    if fork.before and fork.before in tracked:
        time = parents.get(tracked[fork.before].row_id.time, time)
    replaced = {row.row_id.time: row for row in rows if row.replaced is not None}
    restored = []
    while time in replaced:
        restored.append(replaced.pop(time))
        time = parents[time]
    left = [
        row
        for row in rows
        if row.row_id.time > time and row.replaced is None and row.row_id not in unseen
    ]
    for row in left:
        row.replaced = parents[row.row_id.time]
    for row in restored:
        row.replaced = None
    return left + restored


def update_spans(tracked: Iterable[TrackedRow]) -> list[TrackedRow]:
    """Return the rows whose span changes."""
    changed = []
    for is_replaced, group in groupby(_in_order(tracked), lambda row: row.replaced is not None):
        series = list(group)
        ends = [series[0].row_id.time, series[-1].row_id.time]
        for row in series:
            span = ends if is_replaced and row.row_id.time in ends else None
            if span != row.span:
                row.span = span
                changed.append(row)
    return changed


def _in_order(tracked: Iterable[TrackedRow]) -> list[TrackedRow]:
    """A summary is left out, as it has no row."""
    return sorted((row for row in tracked if not row.follows), key=lambda row: row.row_id.time)
