"""Tool calls that a new message leaves behind. Providers reject a call without a result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.writing import PutRequest
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT
from langgraph_nappai.mirror import channel
from langgraph_nappai.mirror.items import id_of, is_fallback, kind_of, repaired

NOT_RUN = "This tool call did not run: {}."
CUT_SHORT = (
    "This tool call did not run to its end: the run stopped, and {}. "
    "Check whether it took effect before calling it again."
)


def with_results(
    codec: Codec, thread: Thread, key: str, head: CheckpointTuple, given: Any
) -> Steps[PutRequest | None]:
    """A child of `head` in which each such call has a result, if there is such a call.

    `given` is the new input, or None if the turn ends without any.
    """
    entry = yield from thread.entry(ROOT, head.checkpoint["id"])
    at_hand = head.checkpoint["channel_values"].get(key)
    if entry is None:  # a rewind, which ends before a message of the user's
        return None
    if entry.is_finished:
        if not (isinstance(at_hand, list) and _ends_with_open_calls(at_hand)):
            return None
        before = known = at_hand
    else:
        before = yield from channel.stored(codec, thread, entry.record, key)
        written = yield from channel.with_task_writes(codec, thread, entry, key, before)
        # Of parallel calls, those that have finished keep their results.
        added = written[len(before) :]
        known = before + [one for one in added if given is None or kind_of(one) == "tool"]
    incoming = given.get(key) if isinstance(given, Mapping) else getattr(given, key, None)
    was_waiting = thread.header.status not in ("error", "pending")
    was_waiting &= not entry.children  # a subagent may have done part of its work
    cause = "the turn was abandoned" if given is None else "a new message came first"
    text = (NOT_RUN if was_waiting else CUT_SHORT).format(cause)
    afterwards = repaired(channel.replay(known, [incoming or []]))
    still_open, old = {*map(id_of, filter(is_fallback, afterwards))}, set(map(id, known))
    messages = [one for one in repaired(known, text) if id(one) in old or id_of(one) in still_open]
    for one in messages:
        if isinstance(one, dict) and id(one) not in old:
            del one["id"]  # such dicts go to a provider as they are, which may refuse it
    if len(known) == len(before) and old.issuperset(map(id, messages)):
        return None
    return channel.with_messages(thread, key, before, messages, head, finished=True)


def _ends_with_open_calls(messages: list[Any]) -> bool:
    """A graph may finish with calls, for its client to answer."""
    for results, message in enumerate(reversed(messages)):
        if kind_of(message) != "tool":
            fields = message if isinstance(message, dict) else getattr(message, "__dict__", {})
            return len(fields.get("tool_calls") or ()) > results
    return False
