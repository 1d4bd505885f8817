"""The checkpointer for one process."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.backends.ram.backend import RamBackend
from langgraph_nappai.checkpoint.metadata import SECRET_NAMES
from langgraph_nappai.checkpoint.turns import DEFAULT_TIMEOUT
from langgraph_nappai.checkpointer import INDEXED_METADATA, Checkpointer
from langgraph_nappai.core import inputs
from langgraph_nappai.mirror.mirror import HistoryFactory


class InMemoryCheckpointer(Checkpointer):
    """A thread-safe checkpointer in RAM, whose memory grows with what is new at each step.

    Args:
        serde: LangGraph's serializer by default; a custom or encrypted one works too.
        history: A chat memory, or any `session_id -> BaseChatMessageHistory`, that keeps each
            thread's transcript and restores its messages after a restart.
        messages_key: The key of the state that holds the messages.
        keep_last: How many checkpoints of the outermost graph each thread keeps.
        ttl: Seconds, or a `timedelta`, that a thread or named state lives after its last write.
        max_threads: Beyond this many threads, the least recently used finished one is dropped.
        busy_timeout: Seconds for which a run waits for another on its thread, before it raises
            `ThreadBusyError`. With 0 it does not wait, and with None it waits for ever.
        secret_names: `configurable` entries whose name ends in one of these are not stored.
        indexed_metadata: The metadata keys by which `list_threads` finds threads without a scan.
    """

    def __init__(
        self,
        serde: SerializerProtocol | None = None,
        *,
        history: HistoryFactory | None = None,
        messages_key: str = "messages",
        keep_last: inputs.Count | None = None,
        ttl: inputs.Duration | None = None,
        max_threads: inputs.Count | None = None,
        busy_timeout: inputs.Duration | None = DEFAULT_TIMEOUT,
        secret_names: Iterable[str] = SECRET_NAMES,
        indexed_metadata: Iterable[str] = INDEXED_METADATA,
    ) -> None:
        backend = RamBackend(
            inputs.seconds(ttl, "ttl") or 0,
            inputs.optional_count(max_threads, "max_threads", 1),
            inputs.names(indexed_metadata, "indexed_metadata"),
        )
        super().__init__(
            backend,
            serde=serde,
            history=history,
            messages_key=messages_key,
            keep_last=keep_last,
            busy_timeout=busy_timeout,
            secret_names=secret_names,
        )
