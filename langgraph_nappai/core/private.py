"""Every name of another package that we rest on, though that package does not promise it.

tests/core/test_private.py pins each one, so a release that moves it fails there first.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import id as id_generator
from langgraph.checkpoint.serde import types

# The names that LangGraph gives to its own channels and tasks.
INPUT_CHANNEL = "__start__"
BRANCH_PREFIX, JOIN_PREFIX = "branch:to:", "join:"
HANDLED_ERROR_CHANNEL = "__error_source_node__"  # written with an error that goes to a handler
NODE_PATH_PREFIX = "~__pregel_pull, "
NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"  # stands for the caller of a run
OVERWRITE_KEY = "__overwrite__"  # marks an `Overwrite` that is given as JSON
CHECKPOINT_VERSION = 4  # the `v` of a checkpoint that LangGraph reads without migrating it
# The state key in which deepagents keeps a summary, with the number of messages that it covers.
DEEP_AGENT_SUMMARY = "_summarization_event"
# With `__dict__`, these hold the whole state of a pydantic model.
PYDANTIC_SLOTS = ("__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")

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


def is_summary(message: Any) -> bool:
    """Whether a summarization middleware wrote this message in place of earlier ones."""
    return bool(message.additional_kwargs.get("lc_source") == "summarization")


def postgres_cursor(saver: Any) -> Any:
    """A context manager for a cursor of LangGraph's Postgres saver, pinned by `nox -s postgres`."""
    return saver._cursor()


def driver_timer() -> Any:
    """The timer that keeps the Cassandra driver's libev thread alive, or None."""
    loop = getattr(sys.modules.get("cassandra.io.libevreactor"), "_global_loop", None)
    return getattr(loop, "_loop_timer", None)
