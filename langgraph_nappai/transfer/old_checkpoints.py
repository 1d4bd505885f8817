"""Telling whether a node is due in a checkpoint from before LangGraph 0.3.

There, a node that ends writes to a channel of its own name, and whichever nodes follow it read
that. Only the graph says whether any does. In its place, the other threads of the source show it.
"""

from __future__ import annotations

from contextlib import suppress

from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import INTERRUPT

from langgraph_nappai.core import private
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.records import ROOT
from langgraph_nappai.transfer.savers import SaverReader


def has_node_due(reader: SaverReader, checkpoint: Checkpoint) -> Steps[bool]:
    if checkpoint["v"] >= private.CHECKPOINT_VERSION:
        return False
    if checkpoint.get("pending_sends"):
        return True
    values = checkpoint["channel_values"]
    ended = {name for name in checkpoint["versions_seen"] if isinstance(values.get(name), str)}
    if ended and reader.followed_nodes is None:
        reader.followed_nodes = yield from _followed_nodes(reader)
    return not ended.isdisjoint(reader.followed_nodes or ())


def _followed_nodes(reader: SaverReader) -> Steps[set[str]]:
    """The nodes whose channel has started another in any thread."""
    found: set[str] = set()
    for thread_id in (yield from reader.thread_ids()):
        with suppress(Exception):  # that thread is reported when its own turn comes
            latest = yield from reader.checkpoint(thread_id, (ROOT, ""))
            seen = latest.checkpoint["versions_seen"] if latest else {}
            found.update(*(read for node, read in seen.items() if node != INTERRUPT))
    return found
