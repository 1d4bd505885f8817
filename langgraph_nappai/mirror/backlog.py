"""The threads whose transcripts are behind their checkpoints, and the timer that retries them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.core.errors import StorageError

logger = logging.getLogger("langgraph_nappai")

FIRST_PAUSE, LONGEST_PAUSE = 1, 30  # seconds between retries


@dataclass(slots=True)
class BacklogEntry:
    serde: SerializerProtocol
    # The thread's messages, in case its checkpoints expire while storage cannot be reached.
    messages: list[Any] = field(default_factory=list)
    deleted_up_to: str | None = None  # the thread's latest delete when those were taken
    since: float = field(default_factory=time.monotonic)
    is_deferred: bool = False  # nothing failed: its rows wait for the run to stop
    has_failed: bool = False  # rather than only waiting for its run to stop
    failures: int = 0
    writes_after: str = ""  # a checkpoint whose tasks' messages are in no later checkpoint yet
    skip_until: float = 0.0  # until then, a run does not wait for this transcript


class Backlog:
    def __init__(self, flush: Callable[[dict[str, BacklogEntry]], None]) -> None:
        self.threads: dict[str, BacklogEntry] = {}
        self._flush = flush
        self._guard = threading.Lock()
        self._timer: threading.Timer | None = None
        self._closed = False

    def add(self, thread_id: str, serde: SerializerProtocol) -> BacklogEntry:
        entry = self.threads.setdefault(thread_id, BacklogEntry(serde))
        self._retry_after(FIRST_PAUSE)
        return entry

    def close(self) -> bool:
        """Stop retrying, and say whether this is the first call."""
        with self._guard:
            was_open, self._closed = not self._closed, True
            if self._timer is not None:
                self._timer.cancel()
        return was_open

    def _retry_after(self, pause: float) -> None:
        with self._guard:
            if self.threads and not self._closed and not (self._timer and self._timer.is_alive()):
                self._timer = threading.Timer(pause, self._retry, [pause])
                self._timer.daemon = True
                self._timer.start()

    def _retry(self, pause: float) -> None:
        try:
            # A thread that has only just joined is likely to be written by its own run.
            joined_by = time.monotonic() - FIRST_PAUSE / 2
            self._flush({k: v for k, v in self.threads.copy().items() if v.since <= joined_by})
            pause = 0
        except StorageError as error:
            logger.warning("%s", error)
        finally:
            self._timer = None
            self._retry_after(min(2 * pause or FIRST_PAUSE, LONGEST_PAUSE))
