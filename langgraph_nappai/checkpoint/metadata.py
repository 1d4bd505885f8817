"""What a run's config contributes to the metadata of its checkpoints and of its thread."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base

SECRET_NAMES = ("api_key", "password", "token", "secret", "authorization")
DELTA_COUNTERS = "counters_since_delta_snapshot"
_ENGINE_KEYS = {"source", "step", "parents", DELTA_COUNTERS, *base.EXCLUDED_METADATA_KEYS}
_ENGINE_PREFIXES = ("__", "ls_", "lc_")
_SCALARS = (str, int, float, UUID, type(None))
_WITHHELD = object()
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")


class MetadataRules:
    def __init__(self, secret_names: Iterable[str]) -> None:
        if not isinstance(secret_names, Iterable):
            raise TypeError("secret_names must be a list of names; write [] for none")
        names = secret_names.split(",") if isinstance(secret_names, str) else secret_names
        self._secrets = {"".join(_WORD.findall(name)).lower() for name in names}
        self._is_safe = functools.lru_cache(1024)(self._names_no_secret)

    def offered(self, config: RunnableConfig) -> dict[str, Any]:
        """The entries of a config, with `_WITHHELD` in place of each that must not be stored."""
        configurable, explicit = config["configurable"], config.get("metadata") or {}
        # Anything but a scalar could hold a secret under any name.
        offered = {
            key: value if self._is_safe(key) and isinstance(value, _SCALARS) else _WITHHELD
            for key, value in configurable.items()
            if key not in _ENGINE_KEYS and not key.startswith("__")
        }
        # LangGraph's server and older LangChain copy `configurable` into the metadata.
        return offered | {
            key: value
            for key, value in explicit.items()
            if key not in base.EXCLUDED_METADATA_KEYS
            and not (offered.get(key) is _WITHHELD and _is_copy(value, configurable[key]))
        }

    def _names_no_secret(self, key: str) -> bool:
        """A key is safe unless its last words, as in `openaiApiKey`, spell a secret's name."""
        words = [word.lower() for word in _WORD.findall(key)]
        return all("".join(words[start:]) not in self._secrets for start in range(len(words)))


def _is_copy(value: object, original: object) -> bool:
    # Comparing other objects, such as arrays, can raise.
    return value == original if isinstance(original, _SCALARS) else type(value) is type(original)


def gather(
    offered: dict[str, Any], given: base.CheckpointMetadata
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's metadata, and the part of it that the caller passed."""
    merged = base.get_checkpoint_metadata({"metadata": offered}, given)
    metadata = {key: value for key, value in merged.items() if offered.get(key) is not _WITHHELD}
    if not offered and _ENGINE_KEYS.issuperset(metadata):
        return metadata, {}
    # LangGraph leaves a UUID out of a checkpoint's metadata, but it is a usual user id.
    ids = {key: str(value) for key, value in offered.items() if isinstance(value, UUID)}
    return metadata, {
        key: value
        for key, value in (ids | metadata).items()
        if key not in _ENGINE_KEYS and not key.startswith(_ENGINE_PREFIXES)
    }


def thread_matches(metadata: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Equality on each key, where `7` and `"7"`, or a UUID and its text, are one value."""
    return all(
        key in metadata and (metadata[key] == value or _as_id(metadata[key]) == _as_id(value))
        for key, value in wanted.items()
    )


def _as_id(value: object) -> object:
    return str(value) if type(value) is int or isinstance(value, UUID) else value
