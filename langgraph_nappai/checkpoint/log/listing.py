"""Where a thread stands in the index, and the metadata that its header keeps.

A thread has an index entry for each *scope* that it is in, which are all threads and each value of
an indexed key, and for each status that it may have. The header notes them, so that the next
writer can remove them, and so that a reader can tell an entry that was left behind.
"""

from __future__ import annotations

import base64
import json
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.log.backend import ALL_THREADS, ORDERED, IndexEntry

# In place of a status: the entry stays when the checkpoints go, for as long as the transcript does.
KEPT = "kept"


def index_name(scope: str, kind: str) -> str:
    return f"{ORDERED}{scope}:{kind}"


class Listing(NamedTuple):
    stamp: int
    scopes: list[str]
    statuses: list[str]
    kept_for: float | None = None  # how long it outlasts the checkpoints; 0 is for ever
    metadata: str | None = None  # what the thread's runs passed, if it outlasts them

    def entries(self, thread_id: str, kinds: list[str] | None = None) -> list[IndexEntry]:
        if kinds is None:
            kinds = self.statuses if self.kept_for is None else [*self.statuses, KEPT]
        names = (index_name(scope, kind) for scope in (ALL_THREADS, *self.scopes) for kind in kinds)
        return [IndexEntry(name, self.stamp, thread_id) for name in names]

    def note(self) -> str:
        return json.dumps(self, separators=(",", ":"))


def to_note(serde: SerializerProtocol, value: object) -> str:
    type_, data = serde.dumps_typed(value)
    return f"{type_} {base64.b64encode(data).decode()}"


def from_note(serde: SerializerProtocol, note: str) -> Any:
    type_, _, data = note.rpartition(" ")
    return serde.loads_typed((type_, base64.b64decode(data)))
