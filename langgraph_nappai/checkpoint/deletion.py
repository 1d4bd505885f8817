"""Deleted stays deleted.

An erase is stamped an hour ahead, so storage ignores whatever a run in flight still writes. It
leaves a marker, from which that run learns that it must stop. A new run starts above the marker.
"""

from __future__ import annotations

import os

from langgraph_nappai.checkpoint.log import index
from langgraph_nappai.checkpoint.log.backend import LAST, Change, Erase
from langgraph_nappai.checkpoint.log.expiry import LONGEST_TRUST
from langgraph_nappai.checkpoint.log.header import header_row
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.runs import Run
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.errors import ThreadDeletedError
from langgraph_nappai.core.steps import Steps, sleep, together
from langgraph_nappai.format.layout import EPOCH, LISTED, MARKER_LIFE, STATES
from langgraph_nappai.format.records import Place


def erase(log: ThreadLog, *, with_states: bool, deleted_up_to: str | None = None) -> Steps[None]:
    """End this life of a thread. With `deleted_up_to`, runs that began in it cannot go on."""
    thread = yield from log.survey()
    header, backend = log.header, log.backend
    at = max(now() + LONGEST_TRUST * 10**6, header.tick() + 10**6)
    changes: list[Change] = [Erase(at, LAST if with_states else STATES)]
    if backend.is_shared:
        note = f"{os.urandom(6).hex()} {deleted_up_to or header.deleted_up_to or ''}"
        changes.append(header_row(at + 1, EPOCH, note, MARKER_LIFE + (at - now()) // 10**6))
    entries = list(index.all_entries(log.thread_id, thread))
    if listing := header.listing:
        stays = listing.kept_for is not None and deleted_up_to is None
        entries += listing.entries(log.thread_id, listing.statuses if stays else None)
        if stays:  # the transcript does, and a user's threads must still be found to erase it
            notes = {part: note for part, (_, note) in header.updates.items()}
            notes[LISTED] = listing._replace(statuses=[]).note()
            changes += [header_row(at + 1, *row, listing.kept_for or 0) for row in notes.items()]
    with log.guard:
        erasing, log.gone = log.write(changes), True
    yield from erasing
    # An index may rank writes by the second, and the next life may bring the same entries back.
    unlisting = backend.write_index(at - 10**6, 0, [], entries)
    # Once every worker's copy of the header has lapsed, no put can pass for stored.
    yield from together([unlisting, sleep(backend.header_validity)])


def refuse_if_deleted(
    log: ThreadLog, run: Run | None, base: Place | None, is_stored: bool
) -> Steps[None]:
    """Raise if a write belongs to a life of the thread that was deleted.

    Outside a run, only the checkpoint that it builds on can tell. Unless that one is known to have
    been stored, it may still be on its way.
    """
    if run is not None:
        return check_run(log, run)
    marker = log.header.deleted_up_to
    if marker and base and (base[1] <= marker or (is_stored and log.head is None)):
        entry = yield from log.recall(*base)
        if entry is None:
            raise _deleted(log)


def check_run(log: ThreadLog, run: Run) -> None:
    marker = log.header.deleted_up_to
    if marker not in (None, run.deleted_up_to):
        run.is_deleted |= run.has_begun
        run.deleted_up_to = marker
    if run.is_deleted:
        raise _deleted(log)


def _deleted(log: ThreadLog) -> ThreadDeletedError:
    return ThreadDeletedError(f"thread {log.thread_id!r} was deleted while this run was in flight")
