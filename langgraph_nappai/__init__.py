"""LangGraph checkpointers and chat memory, in RAM and on Apache Cassandra or Astra DB."""

from langgraph_nappai.checkpoint.named import OperationStatus, StateResult
from langgraph_nappai.checkpoint.status import ThreadInfo
from langgraph_nappai.errors import (
    MissingCheckpointError,
    NamedStateError,
    NappaiError,
    StorageError,
    ThreadDeletedError,
    ThreadLimitError,
    UnreadableMessageError,
)
from langgraph_nappai.ram.checkpointer import InMemoryCheckpointer

__all__ = [
    "InMemoryCheckpointer",
    "MissingCheckpointError",
    "NamedStateError",
    "NappaiError",
    "OperationStatus",
    "StateResult",
    "StorageError",
    "ThreadDeletedError",
    "ThreadInfo",
    "ThreadLimitError",
    "UnreadableMessageError",
]
