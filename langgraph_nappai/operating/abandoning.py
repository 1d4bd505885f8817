"""The checkpoint that ends an unfinished turn."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

from langgraph.channels import BinaryOperatorAggregate, LastValue

from langgraph_nappai.checkpoint import reading
from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.writing import PutRequest
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry
from langgraph_nappai.mirror import channel, left_calls
from langgraph_nappai.operating.agents import Graph
from langgraph_nappai.operating.steps import ABANDONED


def ending(codec: Codec, thread: Thread, entry: Entry, graph: Graph, key: str) -> Steps[PutRequest]:
    """No node is due in it, each tool call has a result, and what finished tasks wrote stays."""
    head = yield from reading.as_tuple(codec, thread, ROOT, entry)
    written: dict[str, list[Any]] = defaultdict(list)
    for _, name, value in reading.pending_writes(codec, entry.writes, retrying=True):
        written[name].append(value)
    written.pop(key, None)
    kept = _reduced(graph, head.checkpoint["channel_values"], written)
    put = yield from left_calls.with_results(codec, thread, key, head, None)
    put = channel.with_values(put or channel.without_work(thread, head), kept)
    return put._replace(metadata={**put.metadata, ABANDONED: True})


def _reduced(graph: Graph, values: dict[str, Any], written: dict[str, list[Any]]) -> dict[str, Any]:
    """A `DeltaChannel` needs nothing, as it replays the writes of earlier checkpoints."""
    kept = {}
    for name, writes in written.items():
        kind = graph.channels.get(name)
        if isinstance(kind, LastValue | BinaryOperatorAggregate):
            with suppress(Exception):  # a reducer that raises may be why the turn is abandoned
                state = kind.from_checkpoint(values[name]) if name in values else kind.copy()
                state.update(writes)
                kept[name] = state.checkpoint()
    return kept
