"""Under which names a thread is entered in the index.

An entry is written before what it announces, and removed after that is over. So the index may
name too many threads, never too few, and whoever reads it checks each thread.
"""

from __future__ import annotations

from langgraph_nappai.checkpoint.log.backend import IndexEntry
from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.reader import Survey
from langgraph_nappai.format.records import Writes


def run_name(run_id: str) -> str:
    return f"run:{run_id}"


def run_entry(thread_id: str, ns: str, run_id: str) -> IndexEntry:
    return IndexEntry(run_name(run_id), 0, thread_id, ns)


def status_entry(thread_id: str, writes: Writes) -> IndexEntry:
    return IndexEntry(str(writes.stopped), writes.stamp, thread_id)


def status_entries(thread_id: str, entry: Entry) -> list[IndexEntry]:
    return [status_entry(thread_id, writes) for writes in entry.writes if writes.stopped]


def run_entries(thread_id: str, thread: Survey) -> set[IndexEntry]:
    records = ((ns, entry.record) for ns, entries in thread.items() for entry in entries)
    return {run_entry(thread_id, ns, r.run_id) for ns, r in records if r and r.run_id}


def entries_in_use(thread_id: str, thread: Survey) -> list[IndexEntry]:
    """Those of the thread's runs, and of what stopped its latest checkpoint and those after."""
    head_id = next((entry.id for entry in thread[""] if entry.visible), "")
    latest = (entries[0] for entries in thread.values() if entries and entries[0].id >= head_id)
    stopped = [one for entry in latest for one in status_entries(thread_id, entry)]
    return [*run_entries(thread_id, thread), *stopped]


def all_entries(thread_id: str, thread: Survey) -> set[IndexEntry]:
    """Every entry that these checkpoints may ever have had."""
    entries = (entry for entries in thread.values() for entry in entries)
    stopped = {one for entry in entries for one in status_entries(thread_id, entry)}
    return run_entries(thread_id, thread) | stopped
