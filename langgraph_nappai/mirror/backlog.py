"""The threads whose transcripts are behind their checkpoints, and the timer that retries them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core.concurrency import Alarm
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.mirror.thread_mirror import ThreadMirror

logger = logging.getLogger("langgraph_nappai")

FIRST_PAUSE, LONGEST_PAUSE = 1, 30  # seconds between retries


@dataclass(slots=True)
class BacklogEntry:
    serde: SerializerProtocol
    # Its unsent rows are the only copy of the messages, if the thread expires during an outage.
    mirror: ThreadMirror | None = None
    deleted_up_to: str | None = None  # the thread's latest delete when those were planned
    failures: int = 0
    skip_until: float = 0.0  # until then, a run does not wait for this transcript


class Backlog:
    def __init__(self, flush: Callable[[], None]) -> None:
        self.threads: dict[str, BacklogEntry] = {}
        self._flush = flush
        self._guard = threading.Lock()
        self._alarm: Alarm | None = None
        self._closed = False

    def add(self, thread_id: str, serde: SerializerProtocol) -> BacklogEntry:
        entry = self.threads.setdefault(thread_id, BacklogEntry(serde))
        self._retry_after(FIRST_PAUSE)
        return entry

    def close(self) -> bool:
        """Stop retrying, and say whether this is the first call."""
        with self._guard:
            was_open, self._closed = not self._closed, True
            if self._alarm:
                self._alarm.cancel()
        return was_open

    def _retry_after(self, pause: float) -> None:
        with self._guard:
            if self.threads and not (self._closed or self._alarm):
                self._alarm = Alarm(pause, lambda: self._retry(pause))

    def _retry(self, pause: float) -> None:
        try:
            self._flush()
            pause = 0
        except StorageError as error:
            logger.warning("%s", error)
        finally:
            self._alarm = None
            self._retry_after(min(2 * pause or FIRST_PAUSE, LONGEST_PAUSE))
