"""Removing checkpoints without changing the state of any that stays.

A checkpoint is hidden first, and dropped only if no survivor replays a delta channel through
it. Between the two the namespace is read again, to see what other workers built meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable

from langgraph_nappai.checkpoint.reading import survey
from langgraph_nappai.checkpoint.records import ROOT, Entry
from langgraph_nappai.checkpoint.storage import ThreadLog
from langgraph_nappai.steps import Steps, together

# Given a namespace's visible entries, newest first, returns those that should go.
Choice = Callable[[list[Entry]], list[Entry]]


def keep_last(log: ThreadLog, count: int, spare_from: str | None) -> Steps[None]:
    """Keep `count` root checkpoints, and what time travel to them needs of each subgraph."""
    kept = yield from _trim(log, ROOT, _older_than(count, spare_from))
    if len(kept) >= count:
        floor = kept[-1].id
        for ns in log.namespaces:
            yield from _trim(log, ns, lambda shelf: [e for e in shelf if e.id < floor][1:])


def keep_latest(log: ThreadLog, spare_from: str | None) -> Steps[None]:
    """Keep the head of the root and of every subgraph that is still reachable."""
    yield from _trim(log, ROOT, _older_than(1, spare_from))
    for ns in (yield from survey(log)):
        if ns != ROOT:
            yield from _trim(log, ns, _older_than(1, None))


def remove_runs(log: ThreadLog, run_ids: set[str]) -> Steps[None]:
    def made_by_runs(shelf: list[Entry]) -> list[Entry]:
        return [entry for entry in shelf if entry.record and entry.record.run_id in run_ids]

    for ns in (yield from survey(log)):
        yield from _trim(log, ns, made_by_runs)


def _older_than(count: int, spare_from: str | None) -> Choice:
    return lambda shelf: [e for e in shelf[count:] if spare_from is None or e.id < spare_from]


def _trim(log: ThreadLog, ns: str, choose: Choice) -> Steps[list[Entry]]:
    """Remove the chosen checkpoints of a namespace, and return the visible ones that stay."""
    with log.exclusive():
        entries = yield from log.scan(ns)
        visible = [entry for entry in entries if entry.visible]
        doomed = choose(visible)
        if doomed:
            going = {entry.id for entry in doomed}
            heirs = [
                entry.id
                for entry in visible
                if entry.id not in going and entry.record and entry.record.parent_id in going
            ]
            yield from log.hide(ns, doomed, heirs)
            entries = yield from log.scan(ns)
            visible = [entry for entry in entries if entry.visible]

        needed = _needed(entries)
        # Writes without a record wait for a put in flight, unless all around them is gone.
        floor = visible[-1].id if visible else doomed[0].id if doomed else ""
        dropped = {
            entry.id: entry
            for entry in entries
            if entry.id not in needed and (entry.hidden or (doomed and entry.id < floor))
        }
        callers = {entry.id: entry for entry in (*doomed, *dropped.values())}.values()
        yield from together(
            _trim(log, child, _called_from(ns, entry.id))
            for entry in callers
            for child in entry.children
        )
        if dropped:
            kept = [entry for entry in entries if entry.id not in dropped]
            yield from log.drop(ns, list(dropped.values()), kept)
        return visible


def _called_from(ns: str, id: str) -> Choice:
    """All of a subgraph call, unless a later checkpoint has resumed it."""
    return lambda shelf: (
        shelf if shelf and shelf[0].record and shelf[0].record.anchor == (ns, id) else []
    )


def _needed(entries: list[Entry]) -> set[str]:
    """The visible checkpoints, and their ancestors back to each delta channel's seed."""
    records = {entry.id: entry.record for entry in entries if entry.record}
    needed = {entry.id for entry in entries if entry.visible}
    due = [(id, name) for id in needed for name in records[id].replays or ()]
    followed = set(due)
    while due:
        id, name = due.pop()
        parent = records.get(records[id].parent_id or "")
        if parent is not None:
            needed.add(parent.id)
            if parent.value(name) is None and (parent.id, name) not in followed:
                followed.add((parent.id, name))
                due.append((parent.id, name))
    return needed
