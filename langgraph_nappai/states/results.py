"""Nappai's named states: what `save`, `load` and `clear` return, and how a key is scoped."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from langgraph_nappai.core import inputs
from langgraph_nappai.core.errors import (
    MissingStateError,
    NamedStateError,
    StateStorageError,
    StorageError,
)
from langgraph_nappai.core.private import control_of, running_config


class OperationStatus(StrEnum):
    """One of "saved", "loaded", "success" (after a clear) and "error". It equals that string."""

    SAVED = "saved"
    LOADED = "loaded"
    SUCCESS = "success"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class StateResult:
    """The outcome of `save`, `load` or `clear`.

    Attributes:
        status: An `OperationStatus`.
        key: The key, also if it was generated.
        checkpointer: The checkpointer that was asked.
        metadata: The caller's, with `version`, `execution_id` and `last_updated`.
        error: Why the status is `error`, or None.
    """

    status: OperationStatus
    key: str
    checkpointer: Any = field(repr=False)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    error: str | None = None
    _state: Any = field(default=None, repr=False)
    _cause: Exception | None = field(default=None, repr=False, compare=False)

    @property
    def state(self) -> Any:
        """What was saved or loaded. After an error this raises, so None is always a real None."""
        self.raise_for_status()
        return self._state

    @property
    def missing(self) -> bool:
        """Whether a load found nothing under its key. It is False when storage has failed."""
        return isinstance(self._cause, MissingStateError)

    def raise_for_status(self) -> None:
        """Raise `NamedStateError` if the status is `error`.

        It is a `MissingStateError` if nothing is saved, and a `StorageError` if storage has failed.
        """
        if self.status is OperationStatus.ERROR:
            failed = StateStorageError if isinstance(self._cause, StorageError) else NamedStateError
            raise (MissingStateError if self.missing else failed)(self.error) from self._cause

    def to_dict(self) -> dict[str, Any]:
        """Nappai's four outputs. After an error, the metadata holds its cause under `error`."""
        return {
            "Saved Checkpoint": {
                "execution_context": self._state,
                "timestamp": self.metadata.get("last_updated"),
            },
            "Operation Status": self.status.value,
            "Updated Metadata": self.metadata | ({"error": self.error} if self.error else {}),
            "Checkpointer": {
                "type": type(self.checkpointer).__name__,
                "ready": not isinstance(self._cause, StorageError),
            },
        }


def clean_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"key must be a string, not {type(key).__name__}")
    key = key.strip()
    if not key:
        raise ValueError("key must not be blank")
    inputs.check_key(key, "key")
    return key


def new_key() -> str:
    return f"state_{secrets.token_hex(12)}"


def owner(thread_id: inputs.Id | None, shared: bool, has_served_graph: bool) -> str | None:
    """The thread that a key belongs to, or None if it is shared."""
    if inputs.flag(shared, "shared"):
        if thread_id is not None:
            raise ValueError("a key is either shared or belongs to thread_id, not both")
        return None
    if thread_id is None:
        running = running_config()
        thread_id = running.get("thread_id")
        is_off_main = threading.current_thread() is not threading.main_thread()
        # A tool that a helper thread invokes has a config, but not that of the run.
        if has_served_graph and is_off_main and thread_id is None and not control_of(running):
            raise ValueError(
                "pass thread_id= or shared=True: on this OS thread there is no telling "
                "whether the call comes from a run, and all users would share the key"
            )
    return None if thread_id is None else inputs.identifier(thread_id, "thread_id")


def scope_name(thread_id: str | None) -> str:
    return "the shared scope" if thread_id is None else f"thread {thread_id!r}"


def metadata_maker(metadata: inputs.Dictionary) -> Callable[[int], dict[str, Any]]:
    """Makes a named state's metadata from the number of times that its key has been saved."""
    given = dict(inputs.entries(metadata, "metadata"))
    return lambda saves: {
        "version": f"{saves}.0",
        "execution_id": f"exec_{secrets.token_hex(6)}",
        **given,
        "last_updated": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
