"""The moments at which `history=` takes part in a saver's work. By default it takes none."""

from __future__ import annotations

from collections.abc import Callable

from langgraph_nappai.checkpoint.log.entries import Entry
from langgraph_nappai.checkpoint.log.writer import ThreadLog
from langgraph_nappai.checkpoint.writing import PutRequest, WritesRequest, store_checkpoint
from langgraph_nappai.core.steps import DONE, Steps, ready
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Record


class TranscriptHooks:
    has_memory = False

    def refresh(
        self, codec: Codec, log: ThreadLog, entry: Entry | None, starts_run: bool
    ) -> Steps[tuple[ThreadLog, Entry | None]]:
        """The latest root entry, after taking in what has happened to the transcript."""
        return ready((log, entry))

    def store(self, codec: Codec, log: ThreadLog, put: PutRequest) -> Steps[Record]:
        """Store a root checkpoint."""
        record, _ = yield from store_checkpoint(codec, log, put)
        return record

    def store_writes(
        self, codec: Codec, log: ThreadLog, request: WritesRequest, storing: Steps[None]
    ) -> Steps[None]:
        """Store the writes of a task of the root, by running `storing`."""
        return storing

    def catch_up(self, codec: Codec, log: ThreadLog) -> Steps[None]:
        """Bring the transcript in step, or have that done later."""
        return DONE

    def needed_from(self, log: ThreadLog) -> str | None:
        """The id from which checkpoints must stay, because the transcript has yet to see them."""
        return None

    def delete(self, thread_id: str, erase: Callable[[], Steps[None]]) -> Steps[None]:
        """Delete a thread, by calling `erase`."""
        return erase()

    def before_unlock(self, thread_id: str) -> Steps[None]:
        return DONE

    def has_transcript(self, thread_id: str) -> Steps[bool]:
        return ready(True)

    def backlog(self) -> int:
        """The number of threads whose transcript could not be written yet."""
        return 0

    def flush(self) -> Steps[None]:
        return DONE

    def close(self) -> Steps[None]:
        return DONE
