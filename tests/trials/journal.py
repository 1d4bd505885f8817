"""What each worker did, in a file of its own that outlives the worker."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple


class Event(NamedTuple):
    worker: str
    action: str  # "turn", "prune", "delete", or "refused" for a call that was told it did nothing
    thread: str
    began: float  # on the monotonic clock, which all processes of a machine share
    ended: float
    messages: list[str]  # the ids of the turn's messages, as the caller was shown or refused them
    error: str | None


class Journal:
    def __init__(self, folder, worker):
        self._worker = worker
        self._file = os.open(Path(folder, worker), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(self, action, thread, began, messages=(), error=None):
        cause = error and f"{type(error).__name__}: {error}"
        event = Event(self._worker, action, thread, began, time.monotonic(), [*messages], cause)
        os.write(self._file, f"{json.dumps(event)}\n".encode())  # whole, even under SIGKILL


def read(folder):
    texts = [path.read_text() for path in Path(folder).iterdir()]
    events = [Event(*json.loads(line)) for text in texts for line in text.split("\n")[:-1]]
    return sorted(events, key=lambda event: event.ended)
