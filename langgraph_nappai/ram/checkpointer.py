"""The checkpointer for one process."""

from __future__ import annotations

from collections.abc import Iterable

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai import inputs
from langgraph_nappai.checkpoint.checkpointer import Checkpointer
from langgraph_nappai.checkpoint.metadata import SECRET_NAMES
from langgraph_nappai.history.mirror import HistoryFactory, Mirror
from langgraph_nappai.ram.checkpoints import RamStorage


class InMemoryCheckpointer(Checkpointer):
    """A thread-safe checkpointer in RAM, whose memory grows with what is new at each step.

    Args:
        serde: LangGraph's serializer by default; a custom or encrypted one works too.
        history: A chat memory, or any `session_id -> BaseChatMessageHistory`, that keeps each
            thread's transcript and restores its messages after a restart.
        messages_key: The state key that `history` mirrors.
        keep_last: How many root checkpoints each thread keeps.
        ttl: How long a thread or named state lives after its last write.
        max_threads: Beyond this many threads, the least recently used finished one is dropped.
        secret_names: `configurable` entries whose name ends in one of these are not stored.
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
        secret_names: Iterable[str] = SECRET_NAMES,
    ) -> None:
        storage = RamStorage(
            inputs.seconds(ttl, "ttl"), inputs.optional_count(max_threads, "max_threads", 1)
        )
        mirror = None if history is None else Mirror(history, messages_key, storage)
        super().__init__(
            storage, serde=serde, mirror=mirror, keep_last=keep_last, secret_names=secret_names
        )
