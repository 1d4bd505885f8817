"""What this process knows of one transcript, and the writes that sync it with a graph's state.

A transcript only grows, and an edit rewrites a row in its place. While a graph only appends, its
state is the rows in order. When it removes or moves a message, that row gets a *mark*: a row of
the same id in a second table, with the message's place in the state, or None if it has left.
"""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage

from langgraph_nappai.core.clock import now, ticks_at
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.history import rows
from langgraph_nappai.history.backend import Change, Row
from langgraph_nappai.history.marks import FORMAT
from langgraph_nappai.history.marks import read as read_mark
from langgraph_nappai.history.session import Session, Transcript
from langgraph_nappai.mirror.branches import Fork, TrackedRow, switch, update_spans
from langgraph_nappai.mirror.items import (
    NO_ID,
    UNANSWERED_PREFIX,
    Item,
    digest,
    node_of,
    renamed,
    unique,
)
from langgraph_nappai.mirror.originals import Originals

_BYTES_PER_MESSAGE = 500

EMPTY = "empty"  # the fingerprint of a transcript without rows


class SyncState:
    def __init__(self, transcript: Transcript, note: str | None, position: str | None) -> None:
        self.transcript = transcript
        self.note = note  # what the thread's header says of the transcript while this holds
        self.cursor = position  # the checkpoint that writes are planned up to
        self.digests: dict[str, bytes] = {}  # of that checkpoint's messages, by key and in order
        self.length: int | None = 0  # their number, or None if the next put must compare them all
        self.is_absorbed = False  # the graph's state has all that the transcript had when loaded
        self.was_cleared = False  # lately, and nothing has been added since
        self.postponed_at: int | None = None  # the thread's stamp when absorbing last had to wait
        self._tracked: dict[str, TrackedRow] = {}
        self._ahead: set[str] = set()  # the keys of messages that only a task's writes have
        self._newest: Row | None = None
        self._newest_mark: Row | None = None
        self._expected: dict[UUID, int] = {}  # the write times that `has_changed` should find
        self._clock = 0  # the write time of the latest planned change
        self._unsent: Change | None = None

    @property
    def weight(self) -> int:
        """About how many bytes this takes."""
        newest = self._newest and self._newest.body
        return _BYTES_PER_MESSAGE * len(self._tracked) + len(newest or "")

    def load(self, originals: Originals) -> Steps[list[Any]]:
        """Read the transcript, and return the state that it implies."""
        began = now()
        found, marked, latest = yield from self.transcript.load()
        self._clock, self.was_cleared = max(began, latest), bool(latest and not found)
        self._newest = found[0] if found else None
        self._expected = {row.id: row.written for row in found[:1]}
        self._newest_mark = next((m for m in marked if m.id in self._expected), None)
        marks = {mark.id: read_mark(mark) for mark in marked}
        row_ids = {str(row.id) for row in found} if marks else ()
        hidden = [
            mark._replace(body=marks[mark.id]["body"])
            for mark in marked
            if marks[mark.id].get("witness") in row_ids
        ]
        self._tracked, placed = {}, []
        for row, message in self._decode([*reversed(found), *hidden], originals):
            message.id = message.id or rows.stand_in_id(row.id)
            mark = marks.get(row.id, {})
            place, follows = mark.get("place", row.id.time), mark.get("witness")
            tracked = TrackedRow(row.id, row.written, digest(row.body), place, follows, bool(mark))
            tracked.replaced, tracked.span = mark.get("replaced"), mark.get("span")
            key, own = unique(message.id, self._tracked), None
            if place is not None:
                key, own = originals.take(key, row)
                placed.append((place, own or mark.get("raw") or message))
            self._tracked[key] = tracked
        return [item for _, item in sorted(placed, key=lambda pair: pair[0])]

    def _decode(self, found: list[Row], originals: Originals) -> list[tuple[Row, BaseMessage]]:
        """A row that `skip_unreadable` leaves out must not take its message out of the state."""
        decoded = self.transcript.decode(found)
        if len(decoded) == len(found):
            return decoded
        readable = {row.id for row, _ in decoded}
        mended = (row if row.id in readable else originals.of_unreadable(row) for row in found)
        return self.transcript.decode(filter(None, mended))

    def adopt(self, items: list[Item], ahead: int = 0) -> None:
        """Take these as the messages last synced, of which `ahead` are in no checkpoint yet."""
        self.digests = {
            item.key: item.digest for item in items if not self._is_unwritten_fallback(item.key)
        }
        self.length = len(items) if len(self.digests) == len(items) and not ahead else None
        self._ahead = {item.key for item in items[len(items) - ahead :]}

    def has_changed(self) -> Steps[bool]:
        """Whether another writer has been here. Each change rewrites the newest row or adds one."""
        began, expected = now(), self._expected
        since = min(expected, key=lambda id: id.time, default=None)
        found = yield from self.transcript.stamps(len(expected) + 1, since)
        if found != expected:
            return True
        # Write times advance only at a read, so that a clear made after it hides these writes.
        self._clock = max(self._clock, began)
        self._expected = {self._newest.id: self._newest.written} if self._newest else {}
        return False

    def fingerprint(self) -> str:
        """With this, a worker that has not read the transcript can tell whether it has changed."""
        if self.is_absorbed and not (self._expected or self._tracked):
            return EMPTY
        if not (self.is_absorbed and self._expected and self._tracked):
            return ""
        oldest = next(iter(self._tracked.values())).row_id.time
        since = min(self._expected, key=lambda id: id.time)
        return f"{oldest} {since} {len(self._expected)} {_checksum(self._expected)}"

    def has_turn_of_another_worker(self) -> bool:
        return any(
            tracked.place and rows.is_by_graph(tracked.row_id) and key not in self.digests
            for key, tracked in self._tracked.items()
        )

    def has_row(self, key: str) -> bool:
        return key in self._tracked

    def has_place(self, key: str) -> bool:
        return key in self._tracked and self._tracked[key].place is not None

    def has_seen(self, key: str) -> bool:
        return key in self._tracked or key in self.digests

    def append(self, items: list[Item], stamp: int) -> None:
        """Plan the writes for new messages at the end of the state."""
        self._plan(items, [], stamp, [])
        self.digests.update((item.key, item.digest) for item in items)
        self.length = len(self.digests)

    def replace(self, items: list[Item], stamp: int, fork: Fork | None = None) -> None:
        """Plan the writes for any change. Rows that the graph has never seen are left alone."""
        state = {item.key: item.digest for item in items}
        if not fork and (names := renamed(self.digests, items)):
            self._rename(names)
        self._follow_new_ids(items, state)
        # What a task wrote in a step that was abandoned is a branch that the graph has left.
        left = (key for key in self._tracked if key in self._ahead and key not in state)
        if not fork and (first := next(left, None)):
            fork = Fork(first, [])
        switched, self._ahead = [], set()
        if fork:
            rest = (row for key, row in self._tracked.items() if key not in self.digests)
            switched = switch(self._tracked, fork, {row.row_id for row in rest if row.place})
        # Only its text tells a message without an id from one on another branch.
        for key in state.keys() - self.digests.keys():
            row = self._tracked.get(key)
            if row and row.replaced is not None and key.startswith(NO_ID):
                self._tracked[f"{key} {row.row_id}"] = self._tracked.pop(key)
        self._plan(items, [key for key in self.digests if key not in state], stamp, switched)
        self.digests, self.length = state, len(state)

    def send(self) -> Steps[None]:
        """Write what is planned. After a failure the very same rows are sent again."""
        if self._unsent is not None:
            yield from self.transcript.write(self._unsent)
            self._unsent = None

    def _rename(self, names: dict[str, str]) -> None:
        """A row outside the state gives up its key, if a message of the state now has it."""
        taken = (self._tracked.keys() & names.values()) - names.keys()
        names = names | {key: f"{key} {self._tracked[key].row_id}" for key in taken}
        self._tracked = {names.get(key, key): row for key, row in self._tracked.items()}
        self.digests = {names.get(key, key): one for key, one in self.digests.items()}

    def _follow_new_ids(self, items: list[Item], state: dict[str, bytes]) -> None:
        """A message that was stored without an id keeps its row when a reducer gives it one."""
        leaving = [key for key in self.digests if key.startswith(NO_ID) and key not in state]
        arriving = defaultdict(list)
        for item in items if leaving else ():
            if not self.has_seen(item.key):
                arriving[item.key_without_id()].append(item.key)
        for name, new in arriving.items():
            # Of those with one text, any that left were the first, and any that came are the last.
            old = [key for key in leaving if key.partition("~")[0] == name][-len(new) :]
            for was, key in zip(old, new, strict=False):
                if was in self._tracked:
                    self._tracked[key] = self._tracked.pop(was)
                    self.digests[key] = self.digests.pop(was)

    def _is_unwritten_fallback(self, key: str) -> bool:
        """The fallback result of an unanswered tool call gets a row only when the graph goes on."""
        return key.startswith(UNANSWERED_PREFIX) and key not in self._tracked

    def _plan(
        self, items: list[Item], removed: list[str], stamp: int, switched: list[TrackedRow]
    ) -> None:
        self._clock += 1
        newest = self._newest
        added: list[Row] = []
        edited: list[Row] = []
        marks: list[Row] = []
        for item, tracked, is_new, moved in self._placed(items, stamp):
            if tracked.replaced is not None:  # what is in the state is on the current branch
                tracked.replaced = None
                switched.append(tracked)
            rewritten = item.digest not in (tracked.digest, self.digests.get(item.key))
            if is_new and item.hidden and newest:
                tracked.follows = str(newest.id)
            if (is_new or rewritten) and not tracked.follows:
                # One microsecond more wins over the old row, but not over a later clear.
                tracked.written += not is_new
                (added if is_new else edited).append(
                    Row(tracked.row_id, item.body, tracked.written)
                )
            # A row that is written again lives longer, and so must its mark.
            needs_mark = tracked.marked or tracked.follows or item.raw is not None
            if moved or ((is_new or rewritten) and needs_mark):
                marks.append(self._mark(tracked, item))
            if rewritten:
                tracked.digest = item.digest
        marks += self._marks_outside_state(removed, switched)

        new_ids = {row.id for row in added}
        # `has_changed` reads only from the newest row on, so a change behind it must show there.
        if newest and (
            edited
            or any(mark.id not in new_ids for mark in marks)
            or any(id.time <= newest.id.time for id in new_ids)
        ):
            if all(row.id != newest.id for row in edited):
                edited.append(self._touch(newest))
            mark = self._newest_mark
            if mark and mark.id == newest.id and all(mark.id != other.id for other in marks):
                marks.append(mark._replace(written=mark.written + 1))
        since = min((id.time for id in self._expected), default=0)
        self._expected |= {r.id: r.written for r in (*added, *edited) if r.id.time >= since}
        candidates = filter(None, (newest, *added, *edited))
        self._newest = max(candidates, key=lambda row: (row.id.time, row.written), default=None)
        for mark in marks:
            if self._newest and mark.id == self._newest.id:
                self._newest_mark = mark
        self._clock = max([self._clock, *(row.written for row in (*edited, *marks))])
        if added or edited or marks:
            before = self._unsent or Change()
            new = zip(before, Change(added, edited, marks), strict=True)
            self._unsent = Change(*([*earlier, *later] for earlier, later in new))

    def _marks_outside_state(self, removed: list[str], switched: list[TrackedRow]) -> list[Row]:
        changed = switched + update_spans(self._tracked.values()) if switched else []
        for key in removed:
            if (gone := self._tracked.get(key)) and gone.place is not None:
                gone.place = None
                changed.append(gone)
        outside = {row.row_id: row for row in changed if row.place is None}
        return [self._mark(row, None) for row in outside.values()]

    def _placed(self, items: list[Item], stamp: int) -> list[tuple[Item, TrackedRow, bool, bool]]:
        """Give the items rising places. With each goes its row, whether new, and whether moved."""
        # Ids follow from the checkpoint, so two workers that mirror it write the same rows.
        first = max(ticks_at(stamp), self._newest.id.time + rows.GAP if self._newest else 0)
        fresh = sum(not self.has_seen(item.key) for item in items)
        limit = 2**60
        placed = []
        for item in reversed(items):
            tracked = self._tracked.get(item.key)
            if item.key in self.digests and (tracked is None or tracked.place is None):
                continue  # cleared, expired or removed by someone else since
            if tracked is None:
                fresh -= 1
                limit = min(first + fresh * rows.GAP, limit - 1)
                tail = rows.BY_GRAPH << 48 | node_of(item.key)
                row_id = rows.row_id(limit, tail)
                tracked = TrackedRow(row_id, self._clock, item.digest, limit)
                self._tracked[item.key] = tracked
                placed.append((item, tracked, True, False))
            else:
                limit = min(tracked.place or tracked.row_id.time, limit - 1)
                placed.append((item, tracked, False, limit != tracked.place))
                tracked.place = limit
        return placed[::-1]

    def _touch(self, row: Row) -> Row:
        """The same row with a later write time."""
        for tracked in reversed(self._tracked.values()):
            if tracked.row_id == row.id:
                tracked.written = row.written + 1
                break
        return row._replace(written=row.written + 1)

    def _mark(self, tracked: TrackedRow, item: Item | None) -> Row:
        tracked.marked = True
        mark: dict[str, Any] = {"format": FORMAT, "place": tracked.place}
        if tracked.replaced is not None:
            mark["replaced"] = tracked.replaced
            if tracked.span:
                mark["span"] = tracked.span
        if item and item.raw is not None:
            mark["raw"] = item.raw
        if item and tracked.follows:
            mark |= {"body": item.body, "witness": tracked.follows}
        return Row(tracked.row_id, json.dumps(mark), self._clock)


def is_unchanged(session: Session, fingerprint: str) -> Steps[bool]:
    if fingerprint == EMPTY:
        return not (yield from session.has_rows())
    if " " not in fingerprint:  # none was taken
        return False
    oldest, since, count, checksum = fingerprint.split(" ")
    if session.ttl and int(oldest) < ticks_at(now() - int(session.ttl * 10**6)):
        return False  # a message has expired
    found = yield from session.stamps(int(count) + 1, UUID(since))
    return _checksum(found) == checksum


def _checksum(written: dict[UUID, int]) -> str:
    return digest(repr(sorted(written.items()))).hex()
