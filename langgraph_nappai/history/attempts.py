"""Appending messages, and telling the retry of a failed append from a repeat of its words."""

from __future__ import annotations

import hashlib
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from langgraph_nappai.core.clock import now, ticks_at
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.history import rows
from langgraph_nappai.history.session import Newest, Session

_RETRY_WINDOW = 600  # seconds
_FAILURES_REMEMBERED = 1000
_random = random.SystemRandom()


class Attempts:
    """A write that failed may have landed, so its row ids are kept for a retry."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._next_ticks = 0
        self._failed: OrderedDict[bytes, tuple[float, list[UUID]]] = OrderedDict()

    def append(
        self, session: Session, messages: Sequence[Any], newest: Newest | None
    ) -> Steps[None]:
        """Add messages after `newest`, which is read if None. If one cannot be stored, none is."""
        bodies, given, names = [], [], []
        objects = session.keys.objects
        for index, one in enumerate(messages):
            label = f"messages[{index}]"
            bodies.append(rows.encode(one, label, objects))
            message = rows.without_new_id(one, label)  # a made-up id would differ in a retry
            given.append(bodies[-1] if message is one else rows.encode(message, label, objects))
            names.append(message.id)
        key = hashlib.sha256("\n".join([*given, repr(session.id)]).encode()).digest()
        failed_at, ids = self._failed.get(key, (0, []))
        if ids and time.monotonic() - failed_at < _RETRY_WINDOW:
            since = yield from session.stamps(None, ids[0])
            if since.keys() - ids:
                # The session has gone on. Only an id proves that a stored message is this one.
                ids = [id for id in ids if all(names) and id in since]
            newest = None
        else:
            ids = []
        if newest is None:
            newest = yield from session.newest()
        ids = ids + self._new_ids(newest.ticks, len(bodies) - len(ids))
        self._failed.pop(key, None)
        try:
            yield from session.append(ids, bodies, names, newest)
        except BaseException:
            self._failed[key] = (time.monotonic(), ids)
            if len(self._failed) > _FAILURES_REMEMBERED:
                self._failed.popitem(last=False)
            raise

    def _new_ids(self, after: int, count: int) -> list[UUID]:
        """Consecutive ids, so that two turns that are written at once do not interleave."""
        with self._guard:
            start = max(self._next_ticks, ticks_at(now()))
            self._next_ticks = start + count * rows.GAP
        if start <= after:  # the last writer's clock is ahead of ours
            start = after + rows.GAP * _random.randint(1, 1000)
        tail = _random.getrandbits(62)
        return [rows.row_id(start + index * rows.GAP, tail) for index in range(count)]
