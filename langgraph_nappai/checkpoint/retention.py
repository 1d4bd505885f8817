"""Removing checkpoints without changing the state of any that stays.

A removal has two halves. First the checkpoints are hidden, and all workers are told. Once each of
them must have heard, the thread is read again, and whatever no survivor needs is dropped.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from langgraph_nappai.checkpoint.log import index
from langgraph_nappai.checkpoint.log.backend import Delete, Put
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.reader import Survey
from langgraph_nappai.checkpoint.log.writer import Removal, ThreadLog
from langgraph_nappai.core.steps import Steps, sleep
from langgraph_nappai.format.layout import CHECKPOINTS, CHUNKS, HEADER, HIDDEN
from langgraph_nappai.format.records import ROOT, Place, Record, tips_of

# Given a namespace and its visible entries, newest first, returns those that should go.
Choice = Callable[[str, list[Entry]], list[Entry]]

_DROPPED_AT_ONCE = 64  # `keep_last` lets this many hidden checkpoints gather


def keep_latest(log: ThreadLog, spare_from: str | None) -> Steps[None]:
    """Keep the head of the root and of every subgraph that is still reachable."""

    def choose(ns: str, visible: list[Entry]) -> list[Entry]:
        return [e for e in visible[1:] if ns != ROOT or spare_from is None or e.id < spare_from]

    return _remove(log, choose, spare_from)


def remove_runs(log: ThreadLog, run_ids: set[str]) -> Steps[None]:
    def choose(ns: str, visible: list[Entry]) -> list[Entry]:
        return [entry for entry in visible if entry.record and entry.record.run_id in run_ids]

    return _remove(log, choose, None)


def beyond_last(log: ThreadLog, count: int, new_id: str, ends_run: bool) -> Steps[list[Place]]:
    """The checkpoints that a new one of the root pushes out of the last `count`."""
    entries = yield from log.scan_cached(ROOT)
    visible = sorted({new_id, *(entry.id for entry in entries if entry.visible)}, reverse=True)
    going = [(ROOT, id) for id in visible[count:]]
    # A subgraph that keeps its state needs one checkpoint from before the oldest of the root's.
    for ns in log.header.namespaces if ends_run and len(visible) >= count else ():
        older = yield from log.scan(ns, top=visible[count - 1])
        going += [(ns, entry.id) for entry in older if entry.visible][1:]
    return going


def collect(log: ThreadLog, record: Record, spare_from: str | None) -> Steps[None]:
    """Now and then, drop what `keep_last` has hidden. A later put does the second half."""
    if removal := log.removal:
        if time.monotonic() >= removal.ready_at:
            log.removal = None
            yield from _drop(log, removal, spare_from)
        return
    entries = yield from log.scan_cached(ROOT)
    is_prompt = not log.backend.is_shared  # in RAM this costs no request, so every run tidies up
    least = 1 if is_prompt and not record.scheduled else _DROPPED_AT_ONCE
    if sum(entry.hidden for entry in entries) < least:
        return
    count = len(_unneeded(entries, spare_from))
    if count >= 2 * least or is_prompt:
        # Workers that each make only a few puts would never get to the second half.
        yield from _remove(log, lambda *_: [], spare_from)
    elif count >= least:
        log.removal = yield from _hide(log, lambda *_: [], spare_from)


def _remove(log: ThreadLog, choose: Choice, spare_from: str | None) -> Steps[None]:
    removal = yield from _hide(log, choose, spare_from)
    if removal:
        yield from sleep(removal.ready_at - time.monotonic())
        yield from _drop(log, removal, spare_from)


def _hide(log: ThreadLog, choose: Choice, spare_from: str | None) -> Steps[Removal | None]:
    thread = yield from log.survey()
    head = next((entry for entry in thread[ROOT] if entry.visible), None)
    chosen = [
        (ns, e) for ns, es in thread.items() for e in choose(ns, [e for e in es if e.visible])
    ]
    for _, entry in chosen:
        entry.hidden = True
    chosen += _calls_from_hidden(thread)
    if not chosen and not any(
        _unneeded(es, None if ns else spare_from) for ns, es in thread.items()
    ):
        return None
    hidden = {(ns, entry.id) for ns, entries in thread.items() for entry in entries if entry.hidden}
    kept_children = [
        entry.id
        for ns, entries in thread.items()
        for entry in entries
        if entry.visible and (ns, entry.visible.parent_id) in hidden
    ]
    at, life = log.header.tick(), log.expiry.life
    # Oldest first, so that a removal which fails halfway leaves no gap.
    rows = [Put(at, CHECKPOINTS + ns, e.id, HIDDEN, None, b"", life) for ns, e in reversed(chosen)]
    at = yield from log.cut(rows, kept_children)
    removal = Removal(at, time.monotonic() + log.backend.header_validity, hidden)
    if head and head.hidden:
        yield from log.relist()
    return removal


def _calls_from_hidden(thread: Survey) -> Iterator[tuple[str, Entry]]:
    """Hide each subgraph call whose caller is hidden, unless a later checkpoint has resumed it."""
    callers = {(ns, entry.id): entry for ns, entries in thread.items() for entry in entries}
    for ns in sorted(thread, key=len):  # so that a caller is settled before its calls
        visible = [entry for entry in thread[ns] if entry.visible]
        place = visible[0].record.caller if visible and visible[0].record else None
        if place and place in callers and callers[place].hidden:
            for entry in visible:
                entry.hidden = True
                yield ns, entry


def _drop(log: ThreadLog, removal: Removal, spare_from: str | None) -> Steps[None]:
    thread = yield from log.survey()
    dropped: Survey = {}
    kept: Survey = {}
    for ns, entries in thread.items():
        going = _droppable(ns, entries, removal.hidden, None if ns else spare_from)
        dropped[ns] = [entry for entry in entries if entry.id in going]
        kept[ns] = [entry for entry in entries if entry.id not in going]
    # Stamped as the announcement was, these leave alone whatever a writer has sent again since.
    at, unused_chains = removal.at, _chains(dropped) - _chains(kept)
    changes = [Delete(at, CHUNKS + chain) for chain in unused_chains]
    for ns in sorted(thread, key=len, reverse=True):  # a caller is the only way to its calls
        # Tombstones that are open at the old end merge into one; single ones pile up.
        oldest_kept = kept[ns][-1].id if kept[ns] else HEADER
        ids = [entry.id for entry in dropped[ns]]
        changes += [Delete(at, CHECKPOINTS + ns, id) for id in ids if id > oldest_kept]
        if below := [id for id in ids if id < oldest_kept]:
            changes.append(Delete(at, CHECKPOINTS + ns, below[0], and_below=True))
    if changes:
        yield from log.cut(changes)
        log.chunks.discard(unused_chains)
        unused = index.all_entries(log.thread_id, dropped) - index.run_entries(log.thread_id, kept)
        yield from log.backend.write_index(at, 0, [], list(unused))
    yield from log.refresh()


def _droppable(ns: str, entries: list[Entry], hidden: set[Place], spare: str | None) -> set[str]:
    """Only what all workers have heard of may go; and with it, writes that have no record."""
    going = {id for id in _unneeded(entries, spare) if (ns, id) in hidden}
    kept = [entry.id for entry in entries if entry.record and entry.id not in going]
    floor = min(kept) if kept else max(going, default="")
    return going | {
        entry.id for entry in entries if going and not entry.record and entry.id < floor
    }


def _chains(thread: Survey) -> set[str]:
    entries = (entry for entries in thread.values() for entry in entries)
    return {tip.chain for entry in entries for tip in tips_of(entry.values())}


def _unneeded(entries: list[Entry], spare_from: str | None) -> set[str]:
    """The hidden checkpoints through which no survivor replays a delta channel."""
    records = {entry.id: entry.record for entry in entries if entry.record}
    needed = {e.id for e in entries if e.visible or (spare_from is not None and e.id >= spare_from)}
    due = [(id, name) for id in needed & records.keys() for name in records[id].delta_depths or ()]
    followed = set(due)
    while due:
        id, name = due.pop()
        parent = records.get(records[id].parent_id or "")
        if parent is not None:
            needed.add(parent.id)
            if parent.value(name) is None and (parent.id, name) not in followed:
                followed.add((parent.id, name))
                due.append((parent.id, name))
    return {entry.id for entry in entries if entry.hidden} - needed
