"""`--graph`: importing the application's graph, and choosing the checkpointer to go with it."""

from __future__ import annotations

import asyncio
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.cli import serializers
from langgraph_nappai.cli.storage import Storage
from langgraph_nappai.core.errors import NappaiError, reason_of
from langgraph_nappai.core.steps import run
from langgraph_nappai.operating.agents import Graph


@contextmanager
def open_with_graph(
    storage: Storage, target: str | None, read_only: bool
) -> Iterator[tuple[Checkpointer, Graph | None]]:
    """The graph's own checkpointer has the application's settings, so it is used if it can be."""
    graph = None if target is None else load(target)
    own = graph.checkpointer if graph and isinstance(graph.checkpointer, Checkpointer) else None
    if own and _is_at(own, storage, read_only):
        with own:
            yield own, graph
        return
    serde = serializers.for_showing() if graph is None else serializers.for_running(own)
    with storage.open(serde, read_only=read_only, transcripts=True) as (saver, _):
        yield saver, graph


def load(target: str) -> Graph:
    """From `module:name` or `file.py:name`: a graph, compiled or not, or a function for one."""
    place, _, name = (part.strip() for part in target.rpartition(":"))
    if not (place and name):
        raise ValueError(f"--graph takes module:name, such as agent:graph, not {target!r}")
    sys.path.insert(0, os.getcwd())
    if place.endswith(".py"):
        sys.path.insert(0, str(Path(place).resolve().parent))
        place = Path(place).stem
    try:
        found: Any = getattr(importlib.import_module(place), name)
        if inspect.isfunction(found):
            found = asyncio.run(found()) if inspect.iscoroutinefunction(found) else found()
    except Exception as error:
        raise NappaiError(f"cannot load the graph {target}: {reason_of(error)}") from None
    graph = found.compile() if isinstance(found, StateGraph) else found
    if not isinstance(graph, Pregel):
        raise ValueError(f"{target} is not a graph, but a {type(found).__name__}")
    return graph


def _is_at(saver: Checkpointer, storage: Storage, read_only: bool) -> bool:
    is_named = storage != Storage()
    if is_named and read_only:  # the graph's own would upgrade a file that older workers still use
        return False
    identity = run(saver.threads.backend.identity())
    if identity is None or not is_named:
        return identity is not None
    with storage.open(serializers.for_showing()) as (named, _):
        return run(named.threads.backend.identity()) == identity
