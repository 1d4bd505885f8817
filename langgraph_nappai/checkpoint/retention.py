"""Removing checkpoints without changing the state of any that stays.

They are hidden first. Then whatever no survivor needs is dropped.
"""

from __future__ import annotations

from collections.abc import Callable

from langgraph_nappai.checkpoint.backend import Hold, Thread
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.records import ROOT, Entry, Place, Survey

# Given a namespace and its visible entries, newest first, returns those that should go.
Choice = Callable[[str, list[Entry]], list[Entry]]


def all_but_latest(spare_from: str | None) -> Choice:
    """Keep the head of the root and of every subgraph that is still reachable."""

    def choose(ns: str, visible: list[Entry]) -> list[Entry]:
        return [e for e in visible[1:] if ns != ROOT or spare_from is None or e.id < spare_from]

    return choose


def of_runs(run_ids: set[str]) -> Choice:
    return lambda _, visible: [e for e in visible if e.record and e.record.run_id in run_ids]


def hide(hold: Hold, choose: Choice) -> Steps[None]:
    survey = yield from hold.thread.survey()
    visible = {ns: [entry for entry in entries if entry.visible] for ns, entries in survey.items()}
    chosen = {(ns, entry.id) for ns, entries in visible.items() for entry in choose(ns, entries)}
    _hide(hold, chosen | _calls_from_hidden(survey, chosen))


def keep_last(hold: Hold, count: int, spare_from: str | None) -> Steps[None]:
    """Hide all but the last `count` checkpoints of the root, and now and then drop the hidden."""
    thread = hold.thread
    entries = yield from thread.scan(ROOT)
    visible = [entry.id for entry in entries if entry.visible]
    going = {(ROOT, id) for id in visible[count:]}
    # A subgraph that keeps its state needs one checkpoint from before the oldest of the root's.
    for ns in thread.header.namespaces if len(visible) >= count else ():
        older = yield from thread.scan(ns, top=visible[count - 1])
        going.update([(ns, entry.id) for entry in older if entry.visible][1:])
    _hide(hold, going)
    # A drop reads the whole thread, so it waits until there is enough to pay for that.
    least = max(hold.drops_at_once, count // 4)
    if len(entries) - count >= least:
        entries = yield from thread.scan(ROOT)
        if len(_unneeded(entries, spare_from)) >= least:
            yield from drop(hold, spare_from)


def drop(hold: Hold, spare_from: str | None) -> Steps[None]:
    """Free what is hidden, except the root's checkpoints from `spare_from` on."""
    thread = hold.thread
    stamp = thread.header.stamp
    survey = yield from thread.survey()
    calls = _calls_from_hidden(survey, set())
    _hide(hold, calls)
    dropped: Survey = {}
    kept: Survey = {}
    for ns, found in survey.items():
        entries = [e._replace(hidden=True) if (ns, e.id) in calls else e for e in found]
        going = _droppable(entries, None if ns else spare_from)
        dropped[ns] = [entry for entry in entries if entry.id in going]
        kept[ns] = [entry for entry in entries if entry.id not in going]
    if any(dropped.values()):
        yield from hold.confirm()
        with thread.guard:
            if thread.header.stamp == stamp:  # or else a run that called this may need more
                hold.drop(dropped, kept)


def kept_for_replay(thread: Thread, ns: str, id: str) -> Steps[Entry | None]:
    """A hidden checkpoint through which a survivor replays a delta channel.

    LangGraph's server asks for each of those by its id, and takes a missing one for the beginning.
    """
    entry = yield from thread.entry(ns, id)
    is_hidden = entry and entry.hidden
    is_needed = is_hidden and id not in _unneeded((yield from thread.scan(ns, bottom=id)), None)
    return entry if is_needed else None


def needed(entries: list[Entry]) -> list[Entry]:
    """The visible checkpoints of a namespace, and the hidden ones that they replay."""
    unneeded = _unneeded(entries, None)
    return [entry for entry in entries if entry.record and entry.id not in unneeded]


def _hide(hold: Hold, places: set[Place]) -> None:
    if places:
        # Oldest first, so that a removal which fails halfway leaves no gap.
        in_order = sorted(places, key=lambda place: place[1])
        with hold.thread.guard:
            hold.add(hold.thread.header, [(ns, Entry(id, hidden=True)) for ns, id in in_order])


def _calls_from_hidden(survey: Survey, going: set[Place]) -> set[Place]:
    """The subgraph calls whose caller is hidden or going, unless a later one has resumed them."""
    hidden = going | {(ns, e.id) for ns, entries in survey.items() for e in entries if e.hidden}
    calls: set[Place] = set()
    for ns in sorted(survey, key=len):  # so that a caller is settled before its calls
        visible = [e.record for e in survey[ns] if e.record and (ns, e.id) not in hidden]
        if visible and (visible[0].caller in hidden or visible[0].caller in calls):
            calls.update((ns, record.id) for record in visible)
    return calls


def _droppable(entries: list[Entry], spare_from: str | None) -> set[str]:
    """Older writes that have no record go too."""
    going = _unneeded(entries, spare_from)
    kept = [entry.id for entry in entries if entry.record and entry.id not in going]
    floor = min(kept) if kept else max(going, default="")
    return going | {
        entry.id for entry in entries if going and not entry.record and entry.id < floor
    }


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
