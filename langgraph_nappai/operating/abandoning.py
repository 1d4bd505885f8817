"""The checkpoints that end an unfinished turn."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.channels import BinaryOperatorAggregate, LastValue

from langgraph_nappai.checkpoint import reading
from langgraph_nappai.checkpoint.backend import Hold, Thread
from langgraph_nappai.checkpoint.writing import PutRequest, add_checkpoint
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry
from langgraph_nappai.mirror import channel, left_calls
from langgraph_nappai.mirror.items import repaired
from langgraph_nappai.operating.agents import Graph
from langgraph_nappai.operating.steps import ABANDONED, state_at


def end_turn(codec: Codec, hold: Hold, graph: Graph, key: str, by: str | None) -> Steps[None]:
    thread, mark = hold.thread, {ABANDONED: by or True}
    # A subgraph that keeps its state would bring its open calls into the next turn.
    for ns in (*thread.header.namespaces, ROOT):
        entry = yield from thread.find(ns, None)
        if entry and ns == ROOT:
            put = yield from _ending(codec, thread, entry, graph, key)
        elif entry and not entry.is_finished:
            put = yield from _subgraphs_ending(codec, thread, ns, entry, key)
        else:
            continue
        yield from add_checkpoint(codec, hold, put._replace(ns=ns, metadata=put.metadata | mark))


def _ending(
    codec: Codec, thread: Thread, entry: Entry, graph: Graph, key: str
) -> Steps[PutRequest]:
    """No node is due in it, each tool call has a result, and what finished tasks wrote stays."""
    head = yield from reading.as_tuple(codec, thread, ROOT, entry)
    written: dict[str, list[Any]] = defaultdict(list)
    for _, name, value in reading.pending_writes(codec, entry.writes, retrying=True):
        written[name].append(value)
    added = [one for write in written.pop(key, ()) for one in channel.listed(write)]
    kept = _reduced(graph, head.checkpoint["channel_values"], written)
    put = yield from left_calls.with_results(codec, thread, key, head, None)
    if put and key in graph.channels:
        kept[key] = [
            taken
            for one in put.checkpoint["channel_values"][key]
            for taken in (_as_taken(graph.channels[key], one) if one in added else [one])
        ]
    return channel.with_values(put or channel.without_work(thread, head), kept)


def _subgraphs_ending(
    codec: Codec, thread: Thread, ns: str, entry: Entry, key: str
) -> Steps[PutRequest]:
    head = yield from reading.as_tuple(codec, thread, ns, entry)
    before = ((yield from state_at(codec, thread, ns, entry.id, key)) or {}).get(key)
    if not isinstance(before, list):
        return channel.without_work(thread, head)
    written = yield from channel.with_task_writes(codec, thread, entry, key, before)
    known = before + [one for one in written[len(before) :] if isinstance(one, BaseMessage)]
    messages = repaired(known, left_calls.CUT_SHORT.format("the turn was abandoned"))
    return channel.with_messages(thread, key, before, messages, head, finished=True)


def _as_taken(kind: Any, written: Any) -> list[Any]:
    """What the reducer makes of an item. One that it refuses would fail every later turn."""
    if isinstance(written, BaseMessage):
        return [written]
    try:
        state = kind.from_checkpoint([])
        state.update([[written]])
        return list(state.get())
    except Exception:
        return []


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
