"""Every name of another package that we rest on, though that package does not promise it.

tests/core/test_private.py pins each one, so a release that moves it fails there first.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import id as id_generator
from langgraph.checkpoint.serde import types

# The names that LangGraph gives to its own channels and tasks.
INPUT_CHANNEL = "__start__"
BRANCH_PREFIX, JOIN_PREFIX = "branch:to:", "join:"
HANDLED_ERROR_CHANNEL = "__error_source_node__"  # written with an error that goes to a handler
NODE_PATH_PREFIX = "~__pregel_pull, "
# The state key in which deepagents keeps a summary, with the number of messages that it covers.
DEEP_AGENT_SUMMARY = "_summarization_event"

DeltaSnapshot: Any = types._DeltaSnapshot
# `TranscriptChannel` came with langgraph-checkpoint 4.4. Before that, these are None.
Transcript: Any = getattr(types, "_Transcript", None)
TranscriptEntry: Any = getattr(types, "_TranscriptEntry", None)
TranscriptRef: Any = getattr(types, "_TranscriptRef", None)
TranscriptWrite: Any = getattr(types, "_TranscriptWrite", None)


def runtime_of(configurable: Mapping[str, Any]) -> Any:
    """The `Runtime` of the graph run that a config belongs to, or None."""
    return configurable.get("__pregel_runtime")


def is_in_task(configurable: Mapping[str, Any]) -> bool:
    return "__pregel_task_id" in configurable


def advance_checkpoint_ids(ticks: int) -> None:
    """Make LangGraph's next checkpoint id later than this time, whatever the clock says."""
    if ticks > (id_generator._last_v6_timestamp or 0):
        id_generator._last_v6_timestamp = ticks  # type: ignore[assignment]


def has_custom_unpacking(serializer: object) -> bool:
    return bool(getattr(serializer, "_custom_unpack_ext_hook", True))


def warnings_of(request: Any) -> list[str]:
    """The server's warnings for a request of the Cassandra driver, while its callbacks run."""
    return request._warnings or []
