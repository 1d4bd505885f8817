"""Changing a thread's metadata and its place in the index, outside any run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint import catalog, inbox
from langgraph_nappai.checkpoint.log.backend import ALL_THREADS
from langgraph_nappai.checkpoint.log.listing import KEPT, index_name
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.threads import Threads
from langgraph_nappai.core.steps import Steps, retrying, sleep, together


def update(
    serde: SerializerProtocol, threads: Threads, thread_id: str, values: Mapping[str, Any]
) -> Steps[None]:
    log, entry = yield from threads.read(thread_id, use=False)
    codec = log.codec(serde)
    info = yield from inbox.describe(codec, log, entry)
    if info is None:
        raise ValueError(f"thread {thread_id!r} does not exist; pass metadata in its first run")
    yield from threads.catalog.prepare_to_write()
    yield from log.write_header(threads.catalog.updates(codec, log, values))
    if threads.catalog.keys & values.keys():
        # A run that ends from then on has seen the update, and one that ended before shows here.
        yield from sleep(threads.backend.header_validity)
        yield from relist(serde, threads, thread_id)


def relist(serde: SerializerProtocol, threads: Threads, thread_id: str) -> Steps[bool]:
    """Enter a thread in the index as it is now, and say whether there is such a thread."""
    yield from threads.catalog.prepare_to_write()
    log, entry = yield from threads.read(thread_id, use=False)
    while True:
        codec, listing, seen = log.codec(serde), log.header.listing, log.stamp
        info = yield from inbox.describe(codec, log, entry)
        if info is None:
            return False
        passed = yield from catalog.gathered(codec, log)
        is_moved = entry and (listing is None or info.status != "pending")
        when = entry.last_stamp if entry and is_moved else 0
        status = info.status if entry else None
        yield from log.write_header(threads.catalog.move(codec, log, when, status, passed))
        log, entry = yield from threads.read(thread_id, use=False)
        if log.stamp <= seen:  # or else a run has listed it too, perhaps as it was before
            return True


def settle(serde: SerializerProtocol, threads: Threads, log: ThreadLog) -> Steps[None]:
    """A copy is listed by a guess. If it is unfinished, its exact status has to be read back."""
    listing = log.header.listing
    if listing and set(listing.statuses) - {"finished"}:
        yield from relist(serde, threads, log.thread_id)


def reindex(serde: SerializerProtocol, threads: Threads) -> Steps[int]:
    backend = threads.backend
    yield from threads.catalog.read_keys()
    keys = set(threads.catalog.keys)
    listed = yield from backend.list_threads(None, 2**30)
    kept = yield from backend.page_index([index_name(ALL_THREADS, KEPT)], None, 2**30)
    names = {*(one.thread_id for one in listed), *(entry.thread_id for entry in kept)}
    done = yield from together(retrying(partial(relist, serde, threads, name)) for name in names)
    yield from threads.catalog.mark_complete(keys)
    return sum(done)
