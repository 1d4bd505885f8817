"""What a run's config adds to the metadata of its checkpoints, and to its thread's labels."""

from __future__ import annotations

import base64
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_nappai.checkpoint.backend import Labels, Thread
from langgraph_nappai.core.errors import damaged
from langgraph_nappai.core.secrets import has_secret
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.chunks import text_checksum
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Label
from langgraph_nappai.format.serializer import dump_whole, load_whole

SECRET_NAMES = (
    *("key", "api_key", "api_keys", "token", "jwt", "secret", "secrets", "password", "passwd"),
    *("pwd", "passphrase", "auth", "authorization", "cookie", "cookies", "credential"),
    *("credentials", "pass", "pat", "pem", "passwords", "passcode", "bearer", "private_key"),
    *("secret_key", "access_key"),
)
# These count wherever they stand in a name, unless its last word says that it only describes one.
_UNMISTAKABLE = {"password", "passwd", "passphrase", "secret", "apikey", "privatekey", "accesskey"}
_DESCRIPTIONS = {
    *("id", "name", "type", "path", "file", "url", "arn", "ref", "env", "var", "length"),
    *("count", "required", "status", "policy", "version"),
}
# These say in which form a value comes, or which one it is.
_QUALIFIERS = re.compile(
    r"(_(v|b|base|\d|header|value|str|string|json|raw|hash|prod|dev|test|old|new))+$"
)
_SHORTEST_JOINED = 5  # letters; a shorter name also ends other words, as in `monkey`
# Keys that find something, and unlock nothing.
_LOOKUP_KEYS = {
    f"{kind}key"
    for kind in (
        *("cache", "sort", "partition", "primary", "foreign", "idempotency", "dedup", "routing"),
        *("messages", "state", "input", "output", "memory", "prompt", "checkpoint", "thread"),
        *("project", "issue", "tenant", "object", "public"),
    )
}
OWNER_KEY = "user_id"
DELTA_COUNTERS = "counters_since_delta_snapshot"
STEP_KEYS = {"source", "step", "parents", DELTA_COUNTERS}  # what LangGraph says of each step
_ENGINE_KEYS = {*STEP_KEYS, *base.EXCLUDED_METADATA_KEYS}
_ENGINE_PREFIXES = ("__", "ls_", "lc_")
_SCALARS = (str, int, float, UUID, type(None))
_WITHHELD = object()
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")


class MetadataRules:
    def __init__(self, secret_names: Iterable[str], indexed: set[str]) -> None:
        if not isinstance(secret_names, Iterable):
            raise TypeError("secret_names must be a list of names; write [] for none")
        names = secret_names.split(",") if isinstance(secret_names, str) else secret_names
        self._secrets = {"".join(_WORD.findall(name)).lower() for name in names}
        self._indexed = indexed
        self._is_safe = functools.lru_cache(1024)(self._names_no_secret)

    def offered(self, config: RunnableConfig) -> dict[str, Any]:
        """The entries of a config, with `_WITHHELD` in place of each that must not be stored."""
        configurable, explicit = config["configurable"], config.get("metadata") or {}
        # Anything but a scalar could hold a secret under any name.
        offered = {
            key: value
            if isinstance(value, _SCALARS) and not self.is_secret(key, value)
            else _WITHHELD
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

    def is_secret(self, key: str, value: object) -> bool:
        if key in self._indexed:
            return False
        is_text = self._secrets and isinstance(value, str) and key != "thread_id"
        return not self._is_safe(key) or bool(is_text and has_secret(str(value)))

    def _names_no_secret(self, key: str) -> bool:
        """A key is safe unless its last words, as in `openaiApiKey`, spell a secret's name."""
        words = [word.lower() for word in _WORD.findall(key)]
        core = _QUALIFIERS.sub("", "_".join(words)).split("_")
        found = {"".join(some[start:]) for some in (words, core) for start in range(len(some))}
        if found & _LOOKUP_KEYS:
            found.discard("key")
        joined = "".join(core)  # as in `PGPASSWORD`
        found.update(joined[start:] for start in range(len(joined) - _SHORTEST_JOINED + 1))
        if core[-1] not in _DESCRIPTIONS:
            found |= _UNMISTAKABLE & {*core, *map("".join, pairwise(core))}
        return found.isdisjoint(self._secrets)


def _is_copy(value: object, original: object) -> bool:
    # Comparing other objects, such as arrays, can raise.
    return value == original if isinstance(original, _SCALARS) else type(value) is type(original)


def merged(offered: dict[str, Any], given: base.CheckpointMetadata) -> dict[str, Any]:
    """A checkpoint's metadata."""
    whole = base.get_checkpoint_metadata({"metadata": offered}, given)
    return {key: value for key, value in whole.items() if offered.get(key) is not _WITHHELD}


def passed_in(offered: dict[str, Any], given: base.CheckpointMetadata) -> dict[str, Any]:
    """The part of it that the caller passed, for the thread's metadata."""
    # LangGraph leaves a UUID out of a checkpoint's metadata, but it is a usual user id.
    ids = {key: str(value) for key, value in offered.items() if isinstance(value, UUID)}
    return {
        key: value
        for key, value in (ids | merged(offered, given)).items()
        if key not in _ENGINE_KEYS and not key.startswith(_ENGINE_PREFIXES)
    }


def metadata_of(codec: Codec, thread: Thread) -> Steps[dict[str, Any]]:
    """What the thread's runs have passed, and what `update_thread` has set."""
    header, record = thread.header, thread.latest and thread.latest.record
    metadata: dict[str, Any] = {}
    if header.is_legacy and record and record.thread_metadata:
        yield from thread.load([record.thread_metadata], codec.cipher)
        metadata = codec.unpack(record.thread_metadata)
    elif header.legacy_metadata:
        metadata = from_note(codec.serde, header.legacy_metadata)
    metadata |= dict(from_note(codec.serde, one.note) for one in thread.labels.values() if one.note)
    return {key: value for key, value in metadata.items() if value is not None}


def relabel(
    codec: Codec, thread: Thread, passed: Mapping[str, Any], indexed: set[str]
) -> Steps[Labels]:
    """The changes that give a thread these values too, and exactly one label for each key."""
    known = yield from metadata_of(codec, thread)
    # LangGraph's server passes an empty `user_id` with each run that names no user.
    given = {k: v for k, v in passed.items() if v is not None and not (k in indexed and v == "")}
    if OWNER_KEY in known:  # or else an approver's resume would take the thread from its user
        given.pop(OWNER_KEY, None)
    changes: dict[str, Label | None] = dict.fromkeys(thread.labels)
    for key, value in (known | given).items():
        part = label_part(key)
        old, scope = thread.labels.get(part), scope_of(key, value) if key in indexed else None
        if old is None or known.get(key) != value:
            changes[part] = Label(to_note(codec.serde, [key, value]), scope)
        elif scope and not old.scope:
            changes[part] = Label(old.note, scope)
        else:
            del changes[part]
    return changes


def labels_of(
    serde: SerializerProtocol, metadata: Mapping[str, Any], indexed: set[str]
) -> dict[str, Label]:
    return {
        label_part(key): Label(
            to_note(serde, [key, value]), scope_of(key, value) if key in indexed else None
        )
        for key, value in metadata.items()
    }


def label_part(key: str) -> str:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def scope_of(key: str, value: object) -> str | None:
    """Values that a filter takes for equal share a scope. Its name gives neither away."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    if not isinstance(value, str | int | float | UUID):
        return None
    text = f"{key}\0{str.__str__(value) if isinstance(value, str) else value}"
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def to_note(serde: SerializerProtocol, value: object) -> str:
    type_, data = dump_whole(serde, value)
    text = f"{type_} {base64.b64encode(data).decode()}"
    return f"{text}#{text_checksum(text)}"


def from_note(serde: SerializerProtocol, note: str) -> Any:
    text, has_checksum, checksum = note.rpartition("#")
    if has_checksum and checksum != text_checksum(text):
        raise damaged("a thread's metadata fails its checksum")
    type_, _, data = (text or note).rpartition(" ")
    try:
        stored = base64.b64decode(data)
    except ValueError:
        raise damaged("a thread's metadata is not base64") from None
    return load_whole(serde, (type_, stored))


def thread_matches(metadata: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Equality on each key, where `7` and `"7"`, or a UUID and its text, are one value."""
    return all(
        key in metadata and (metadata[key] == value or _as_id(metadata[key]) == _as_id(value))
        for key, value in wanted.items()
    )


def _as_id(value: object) -> object:
    return str(value) if type(value) is int or isinstance(value, UUID) else value
