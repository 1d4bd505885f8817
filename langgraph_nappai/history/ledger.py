"""What this process knows of one transcript, and the writes that bring it in step with a state.

A transcript only grows, and an edit rewrites a row in its place. Which rows are in the graph's
state, and in what order, follows from the rows alone until something other than appending
happens. Then the rows concerned get a *mark*, in a table of its own.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage

from langgraph_nappai.clock import now, ticks_at
from langgraph_nappai.errors import check_format
from langgraph_nappai.history import rows
from langgraph_nappai.history.items import (
    CLOSURE_PREFIX,
    NO_ID,
    Item,
    digest,
    key_without_id,
    unique,
)
from langgraph_nappai.history.session import Transcript
from langgraph_nappai.history.storage import Change, Row
from langgraph_nappai.steps import Steps

FORMAT = 1
_BY_GRAPH = 0x2A17  # the clock sequence in the id of a row that a checkpointer wrote
_BYTES_PER_SLOT = 500


@dataclass(slots=True)
class Slot:
    row_id: UUID
    written: int
    digest: bytes
    place: int | None  # orders the state; None when the message is not in it
    # A hidden message lives in its mark, and counts only while this row of the transcript
    # exists: langchain-community's `clear()` knows nothing of marks.
    witness: str | None = None
    marked: bool = False


class Ledger:
    def __init__(self, transcript: Transcript, noted: str | None) -> None:
        self.transcript = transcript
        self.noted = noted  # the mirror's position that this ledger goes with
        self.cursor = noted  # the checkpoint whose messages `state` lists
        self.state: dict[str, bytes] = {}
        self.length: int | None = 0  # of that list, or None if an append is not enough
        self.put_off: object = ()  # the moment at which news was left for later
        self._slots: dict[str, Slot] = {}
        self._newest: Row | None = None
        self._newest_mark: Row | None = None
        self._unchecked: dict[UUID, int] = {}
        self._clock = 0
        self._unsent: Change | None = None

    @property
    def weight(self) -> int:
        """About how many bytes this takes."""
        return _BYTES_PER_SLOT * len(self._slots) + (
            len(self._newest.body or "") if self._newest else 0
        )

    def load(self, known: Mapping[bytes, Any]) -> Steps[list[Any]]:
        """Read the transcript, and return the state that it implies.

        `known` has the graph's own objects by digest. They are used where nothing has changed.
        """
        began = now()
        found, marked, latest = yield from self.transcript.load()
        self._clock = max(began, latest)
        self._newest = found[0] if found else None
        self._unchecked = {row.id: row.written for row in found[:1]}
        self._newest_mark = next((m for m in marked if m.id in self._unchecked), None)
        marks = {mark.id: _read_mark(mark) for mark in marked}
        witnesses = {str(row.id) for row in found} if marks else ()
        hidden = [
            mark._replace(body=marks[mark.id]["body"])
            for mark in marked
            if marks[mark.id].get("witness") in witnesses
        ]
        self._slots, placed, tails = {}, [], set()
        for row, message in self.transcript.decode([*reversed(found), *hidden]):
            if row.id.clock_seq == _BY_GRAPH:
                if row.id.node in tails and message.id in self._slots:
                    continue  # two workers mirrored one checkpoint at once
                tails.add(row.id.node)
            message.id = message.id or f"row-{row.id}"
            mark = marks.get(row.id, {})
            place = mark.get("place", row.id.time)
            slot = Slot(
                row.id, row.written, digest(row.body), place, mark.get("witness"), bool(mark)
            )
            key = unique(message.id, self._slots)
            self._slots[key] = slot
            if place is not None:
                item = known.get(slot.digest) if key == message.id else None
                if item is None and message.additional_kwargs.get(rows.PLACEHOLDER):
                    item = _original(message, known)
                placed.append((place, item or mark.get("raw") or message))
        return [item for _, item in sorted(placed, key=lambda pair: pair[0])]

    def adopt(self, items: list[Item]) -> None:
        """Take these as the messages that the transcript was last brought in step with."""
        self.state = {item.key: item.digest for item in items if not self._is_owed(item.key)}
        self.length = len(items) if len(self.state) == len(items) else None

    def has_changed(self) -> Steps[bool]:
        """One small read. Whoever edits or marks an older row also rewrites the newest."""
        began, expected = now(), self._unchecked
        since = min(expected, key=lambda id: id.time, default=None)
        if (yield from self.transcript.stamps(len(expected) + 1, since)) != expected:
            return True
        # Only now may writes take the time of day: until a read, a clear must outrank them.
        self._clock = max(self._clock, began)
        self._unchecked = {self._newest.id: self._newest.written} if self._newest else {}
        return False

    def has_turn_from_elsewhere(self) -> bool:
        return any(
            slot.place and slot.row_id.clock_seq == _BY_GRAPH and key not in self.state
            for key, slot in self._slots.items()
        )

    def knows(self, key: str) -> bool:
        return key in self._slots

    def append(self, items: list[Item], stamp: int) -> None:
        """Plan the writes for new messages at the end of the state."""
        self._plan(items, [], stamp)
        self.state.update((item.key, item.digest) for item in items)
        self.length = len(self.state)

    def replace(self, items: list[Item], stamp: int) -> None:
        """Plan the writes for any change. Rows that the graph has never seen are left alone."""
        state = {item.key: item.digest for item in items}
        self._follow_new_ids(items, state)
        self._plan(items, [key for key in self.state if key not in state], stamp)
        self.state, self.length = state, len(state)

    def send(self) -> Steps[None]:
        """Write what is planned. After a failure the very same rows are sent again."""
        if self._unsent is not None:
            yield from self.transcript.write(self._unsent)
            self._unsent = None

    def _follow_new_ids(self, items: list[Item], state: dict[str, bytes]) -> None:
        """A message that was stored without an id keeps its row when a reducer gives it one."""
        leaving = [key for key in self.state if key.startswith(NO_ID) and key not in state]
        for item in reversed(items) if leaving else ():
            if item.key not in self._slots and item.key not in self.state:
                name = key_without_id(item)
                old = next((k for k in reversed(leaving) if k.partition("~")[0] == name), None)
                if old in self._slots:
                    leaving.remove(old)
                    self._slots[item.key] = self._slots.pop(old)
                    self.state[item.key] = self.state.pop(old)

    def _is_owed(self, key: str) -> bool:
        """A tool call is closed on reading, but that is written only when the graph goes on."""
        return key.startswith(CLOSURE_PREFIX) and key not in self._slots

    def _plan(self, items: list[Item], removed: list[str], stamp: int) -> None:
        self._clock += 1
        newest = self._newest
        added: list[Row] = []
        edited: list[Row] = []
        marks: list[Row] = []
        for item, slot, is_new, moved in self._placed(items, stamp):
            rewritten = item.digest not in (slot.digest, self.state.get(item.key))
            if is_new and item.hidden and newest:
                slot.witness = str(newest.id)
            if (is_new or rewritten) and not slot.witness:
                # An edit outranks the row that it replaces, but not a clear since then.
                slot.written += not is_new
                (added if is_new else edited).append(Row(slot.row_id, item.body, slot.written))
            # A row that is written again lives longer, and so must its mark.
            needs_mark = slot.marked or slot.witness or item.raw is not None
            if moved or ((is_new or rewritten) and needs_mark):
                marks.append(self._mark(slot, item))
            if rewritten:
                slot.digest = item.digest
        for key in removed:
            if (gone := self._slots.get(key)) and gone.place is not None:
                gone.place = None
                marks.append(self._mark(gone, None))

        new_ids = {row.id for row in added}
        if newest and (
            edited
            or any(mark.id not in new_ids for mark in marks)
            or any(id.time <= newest.id.time for id in new_ids)
        ):
            edited += self._touch(newest, edited)
            mark = self._newest_mark
            if mark and mark.id == newest.id and all(mark.id != other.id for other in marks):
                marks.append(mark._replace(written=mark.written + 1))
        since = min((id.time for id in self._unchecked), default=0)
        self._unchecked |= {r.id: r.written for r in (*added, *edited) if r.id.time >= since}
        candidates = filter(None, (newest, *added, *edited))
        self._newest = max(candidates, key=lambda row: (row.id.time, row.written), default=None)
        for mark in marks:
            if self._newest and mark.id == self._newest.id:
                self._newest_mark = mark
        self._clock = max([self._clock, *(row.written for row in (*edited, *marks))])
        if added or edited or marks:
            self._unsent = Change(added, edited, marks)

    def _placed(self, items: list[Item], stamp: int) -> list[tuple[Item, Slot, bool, bool]]:
        """Give each item a place above the one before, moving as few as may be."""
        # Ids follow from the checkpoint, so two workers that mirror it write the same rows.
        first = max(ticks_at(stamp), self._newest.id.time + rows.GAP if self._newest else 0)
        fresh = sum(item.key not in self._slots and item.key not in self.state for item in items)
        limit = 2**60
        placed = []
        for item in reversed(items):
            slot = self._slots.get(item.key)
            if item.key in self.state and (slot is None or slot.place is None):
                continue  # cleared, expired or removed by someone else since
            if slot is None:
                fresh -= 1
                limit = min(first + fresh * rows.GAP, limit - 1)
                row_id = rows.row_id(limit, _BY_GRAPH << 48 | int.from_bytes(digest(item.key)[:6]))
                slot = self._slots[item.key] = Slot(row_id, self._clock, item.digest, limit)
                placed.append((item, slot, True, False))
            else:
                limit = min(slot.place or slot.row_id.time, limit - 1)
                placed.append((item, slot, False, limit != slot.place))
                slot.place = limit
        return placed[::-1]

    def _touch(self, newest: Row, edited: list[Row]) -> list[Row]:
        """Rewrite the newest row, which is how other workers learn of a change behind it."""
        if any(row.id == newest.id for row in edited):
            return []
        for slot in reversed(self._slots.values()):
            if slot.row_id == newest.id:
                slot.written = newest.written + 1
                break
        return [newest._replace(written=newest.written + 1)]

    def _mark(self, slot: Slot, item: Item | None) -> Row:
        slot.marked = True
        mark: dict[str, Any] = {"format": FORMAT, "place": slot.place}
        if item and item.raw is not None:
            mark["raw"] = item.raw
        if item and slot.witness:
            mark |= {"body": item.body, "witness": slot.witness}
        return Row(slot.row_id, json.dumps(mark), self._clock)


def _original(placeholder: BaseMessage, known: Mapping[bytes, Any]) -> BaseMessage | None:
    """The graph's own message, which a placeholder in the transcript must not replace."""
    call_id = getattr(placeholder, "tool_call_id", None)
    for message in known.values():
        if isinstance(message, BaseMessage) and (
            message.id == placeholder.id
            or (call_id and not message.id and call_id == getattr(message, "tool_call_id", None))
        ):
            return message
    return None


def _read_mark(row: Row) -> dict[str, Any]:
    mark: dict[str, Any] = json.loads(row.body)
    check_format(mark["format"], FORMAT, "this transcript")
    return mark
