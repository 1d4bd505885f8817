"""Telling the retry of a failed `add_messages` from new messages that say the same."""

from __future__ import annotations

import hashlib
import time
from collections import OrderedDict
from uuid import UUID

from langgraph_nappai.core.steps import Steps
from langgraph_nappai.history.rows import RowIds
from langgraph_nappai.history.session import Clock, Session

_RETRY_WINDOW = 600  # seconds
_FAILURES_REMEMBERED = 1000


class Attempts:
    """A write that failed may have landed, so its row ids are kept for a retry."""

    def __init__(self) -> None:
        self._ids = RowIds()
        self._failed: OrderedDict[bytes, tuple[float, list[UUID]]] = OrderedDict()

    def append(
        self,
        session: Session,
        bodies: list[str],
        given: list[str],
        named: bool,
        clock: Clock | None,
    ) -> Steps[None]:
        """`given` is `bodies` without made-up ids, and `named` says that each has an id there."""
        key = hashlib.sha256("\n".join([*given, repr(session.id)]).encode()).digest()
        failed_at, ids = self._failed.get(key, (0, []))
        if ids and time.monotonic() - failed_at < _RETRY_WINDOW:
            since = yield from session.stamps(None, ids[0])
            if since.keys() - ids:
                # The session has gone on. Only an id proves that a stored message is this one.
                ids = [id for id in ids if named and id in since]
            clock = None
        else:
            ids = []
        clock = clock or (yield from session.clock())
        ids = ids + self._ids.after(clock.ticks, len(bodies) - len(ids))
        self._failed.pop(key, None)
        try:
            yield from session.append(ids, bodies, clock)
        except BaseException:
            self._failed[key] = (time.monotonic(), ids)
            if len(self._failed) > _FAILURES_REMEMBERED:
                self._failed.popitem(last=False)
            raise
