"""Every name of another package that we rest on, though that package does not promise it.

tests/core/test_private.py pins each one, so a release that moves it fails there first.
"""

from __future__ import annotations

import asyncio
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, Protocol, TypeVar
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import id as id_generator
from langgraph.checkpoint.serde import _msgpack, types
from langgraph.checkpoint.serde.types import TASKS
from langgraph.pregel import _algo, _checkpoint
from langgraph.types import Interrupt

T = TypeVar("T")

# The names that LangGraph gives to its own channels and tasks.
INPUT_CHANNEL = "__start__"
BRANCH_PREFIX, JOIN_PREFIX = "branch:to:", "join:"
_EDGE_PREFIXES = ("branch:", JOIN_PREFIX, "start:")  # with those from before LangGraph 0.3
HANDLED_ERROR_CHANNEL = "__error_source_node__"  # written with an error that goes to a handler
NODE_PATH_PREFIX = "~__pregel_pull, "
NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"  # stands for the caller of a run
OVERWRITE_KEY = "__overwrite__"  # marks an `Overwrite` that is given as JSON
CHECKPOINT_VERSION = 4  # the `v` of a checkpoint that LangGraph reads without migrating it
# The state key in which deepagents keeps a summary, with the number of messages that it covers.
DEEP_AGENT_SUMMARY = "_summarization_event"
# With `__dict__`, these hold the whole state of a pydantic model.
PYDANTIC_SLOTS = ("__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")
# LangGraph hands entries of `configurable` down to nodes and subgraphs, and shows none so named.
HIDDEN_CONFIG_PREFIX = "__pregel_"
INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")  # a dict with only such keys answers by id
_PULL = "__pregel_pull"
_UPDATING = ("perform_superstep", "aperform_superstep")
_DEEPEST_CALL = 16  # frames from LangGraph to us, with room for a wrapper around the saver

SAFE_TYPES = _msgpack.SAFE_MSGPACK_TYPES  # which LangGraph builds even in its strict mode
DeltaSnapshot: Any = types._DeltaSnapshot
# `TranscriptChannel` came with langgraph-checkpoint 4.4. Before that, these are None.
Transcript: Any = getattr(types, "_Transcript", None)
TranscriptEntry: Any = getattr(types, "_TranscriptEntry", None)
TranscriptRef: Any = getattr(types, "_TranscriptRef", None)
TranscriptWrite: Any = getattr(types, "_TranscriptWrite", None)


class Loop(Protocol):
    """LangGraph's `PregelLoop`, which carries out one run of a graph or of a subgraph."""

    input: Any
    config: Any
    checkpoint: Any
    checkpoint_config: Any
    checkpointer: Any  # ours, or a wrapper around it
    durability: str
    status: str
    nodes: Mapping[str, Any]
    specs: Mapping[str, Any]  # the graph's channels
    interrupt_before: Any
    interrupt_after: Any
    stack: Any  # an `ExitStack` or `AsyncExitStack` that unwinds after the run's last write
    manager: Any  # the callback manager, which hears of a run that fails before it has a stack


def starting_loop() -> Loop | None:
    """The loop that makes the present call in order to begin, if one does.

    LangGraph tells a saver neither where a run begins nor where it ends.
    """
    frame = _caller(("__enter__", "__aenter__"), "langgraph.pregel._loop")
    return frame and frame.f_locals.get("self")


def updating_saver() -> Any:
    """If `update_state` makes the present call, the checkpointer that its graph has."""
    frame = _caller(_UPDATING, "langgraph.pregel.main")
    return frame and frame.f_locals.get("checkpointer")


def control_of(configurable: Mapping[str, Any]) -> object:
    """An object that all calls of one run have in their config, and other calls have not."""
    return getattr(configurable.get("__pregel_runtime"), "control", None)


def is_in_runnable() -> bool:
    return var_child_runnable_config.get() is not None


def running_config() -> Mapping[str, Any]:
    """The `configurable` of the node that the caller is part of, if any."""
    return (var_child_runnable_config.get() or {}).get("configurable") or {}


def _caller(functions: tuple[str, ...], module: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEEPEST_CALL):
        if frame is None:
            break
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return frame
        frame = frame.f_back
    return None


@functools.lru_cache(1024)
def is_trigger(channel: str) -> bool:
    """Whether LangGraph uses this channel to start a node."""
    is_edge = channel.startswith(_EDGE_PREFIXES)
    return is_edge or channel in (INPUT_CHANNEL, TASKS)


def has_work(values: Mapping[str, Any]) -> bool:
    """Whether these channel values make a node due."""
    return any(_starts_node(name, values[name]) for name in filter(is_trigger, values))


def due_nodes(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if name == TASKS:
            yield from (send.node for send in value if hasattr(send, "node"))
        elif is_trigger(name) and _starts_node(name, value):
            yield name.rpartition(":")[2]


def _starts_node(trigger: str, arrived: Any) -> bool:
    if not trigger.startswith(JOIN_PREFIX):
        return trigger != TASKS or bool(arrived)
    # `join:a+b:c` starts c once both a and b have arrived.
    if isinstance(arrived, tuple | list) and arrived and not isinstance(arrived[0], str):
        arrived = arrived[0]  # a deferred node's barrier also holds a flag
    awaited = trigger.removeprefix(JOIN_PREFIX).rpartition(":")[0]
    return set("+".join(arrived).split("+")) == set(awaited.split("+"))


@functools.cache
def pass_checkpoint_ids_through(adjust: Callable[[str | None, str], str]) -> None:
    """From now on, `adjust` gets each id that a graph makes, with its thread's if that is known."""

    def uuid6(**options: Any) -> str:
        stepping = _caller(("_put_checkpoint", "__enter__", "__aenter__"), "langgraph.pregel._loop")
        updating = _caller(_UPDATING, "langgraph.pregel.main")
        config = stepping.f_locals["self"].config if stepping else None
        config = config or (updating and updating.f_locals.get("input_config")) or {}
        thread_id = config.get("configurable", {}).get("thread_id")
        id = str(id_generator.uuid6(**options))
        return adjust(None if thread_id is None else str(thread_id), id)

    vars(_checkpoint)["uuid6"] = uuid6


def question_id(checkpoint: Mapping[str, Any], step: int, name: str, node: Any) -> str:
    """The id under which a node asks, when it runs from this checkpoint of the outermost graph."""
    hashed = _algo._xxhash_str if checkpoint["v"] > 1 else _algo._uuid5_str
    start = UUID(checkpoint["id"]).bytes
    task_id = hashed(start, name, str(step + 1), name, _PULL, *sorted(node.triggers))
    return question_id_of(name, task_id)


def question_id_of(name: str, task_id: str) -> str:
    return Interrupt.from_ns(None, f"{name}:{task_id}").id


def has_custom_unpacking(serializer: object) -> bool:
    return bool(getattr(serializer, "_custom_unpack_ext_hook", True))


def is_listed(serializer: Any, module: str, name: str) -> bool:
    """Whether a serializer's allowlist has a class. Only in strict mode has it one by default."""
    listed = serializer._allowed_msgpack_modules
    return listed is True or (module, name) in SAFE_TYPES or (module, name) in (listed or ())


def has_allowlist(serializer: object) -> bool:
    return getattr(serializer, "_allowed_msgpack_modules", True) is not True


def with_allowlist_of(source: Any, target: T) -> T:
    if has_allowlist(source):
        target._allowed_msgpack_modules = source._allowed_msgpack_modules  # type: ignore[attr-defined]
    return target


def is_summary(message: Any) -> bool:
    """Whether a summarization middleware wrote this message in place of earlier ones."""
    return bool(message.additional_kwargs.get("lc_source") == "summarization")


def postgres_cursor(saver: Any) -> Any:
    """A context manager for a cursor of LangGraph's Postgres saver, pinned in tests/postgres."""
    return saver._cursor()


def pool_like(pool: Any) -> Any:
    """A small pool of psycopg, not yet open, that makes its connections as this one does."""
    same = {name: getattr(pool, name) for name in ("kwargs", "connection_class")}
    return type(pool)(
        pool.conninfo,
        **same,
        configure=pool._configure,
        min_size=min(pool.min_size, 1),
        max_size=4,
        open=False,
    )


def runs_on(pool: Any, loop: asyncio.AbstractEventLoop) -> bool:
    """An async pool of psycopg names its tasks after itself. tests/postgres pins that."""
    return any(task.get_name().startswith(f"{pool.name}-") for task in asyncio.all_tasks(loop))


def owner_of(node: Any) -> Any:
    """The object whose method a graph's node is, or None."""
    return getattr(getattr(node, "func", None), "__self__", None)


def driver_timer() -> Any:
    """The timer that keeps the Cassandra driver's libev thread alive, or None."""
    loop = getattr(sys.modules.get("cassandra.io.libevreactor"), "_global_loop", None)
    return getattr(loop, "_loop_timer", None)
