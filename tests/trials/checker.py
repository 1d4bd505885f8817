"""Holds what is stored against the journals: `python -m tests.trials.checker JOURNALS`.

It prints one line for each broken promise, so nothing if all is well.
"""

import itertools
import math
import sys

from langgraph_nappai import NappaiError
from tests.support.graphs import thread
from tests.trials import chat, journal


def split(messages):
    """Each turn's messages, from its person's message to the next one."""
    turns = []
    for one in messages:
        if one.type == "human" or not turns:
            turns.append([])
        turns[-1].append(one)
    return turns


def shape(turn):
    """A digit for each scripted message, "x" for a call that did not run, and "-" for the rest."""

    def letter(one):
        if chat.scripted([one]):
            return one.id[-1]
        return "x" if one.type == "tool" and "did not run" in one.text else "-"

    return "".join(map(letter, turn))


def flaws(messages, events):
    """What is wrong with a conversation in itself."""
    if len({message.id for message in messages}) < len(messages):
        yield "duplicated"
    whole = "0--12--3" if events and events[0].thread in chat.SUPERVISED else "0123"
    turns = split(messages)
    for turn in turns:
        # A new message may cut a turn short, but never between a tool call and its result.
        found, script = shape(turn), chat.scripted(turn)
        if not whole.startswith(found.removesuffix("x")):
            is_in_order = "0123".startswith(found.removesuffix("x").replace("-", ""))
            yield "has a broken handoff" if is_in_order else "partial"
        if len({chat.turn_of(one.id) for one in script}) != 1:
            yield "partial"
        if any(one.content != chat.text_of(one.id) for one in script):
            yield "partial"
        calls = [call["id"] for one in turn if one.type == "ai" for call in one.tool_calls]
        results = [one.tool_call_id for one in turn if one.type == "tool"]
        if results != (calls[: len(results)] if turn is turns[-1] else calls):
            yield "has a tool call without its one result"


def breaches(messages, events):
    """What is wrong with a conversation, given what its callers were told."""
    yield from flaws(messages, events)
    places = {message.id: place for place, message in enumerate(messages)}
    since = max((e.ended for e in events if e.action == "delete"), default=-math.inf)
    owed = [e for e in events if e.action == "turn" and e.began > since and e.messages]
    if any(id not in places for event in owed for id in event.messages):
        yield "lost"
    elif any(
        # Calls that overlap may have had their turns in either order.
        early.ended < late.began and places[early.messages[-1]] > places[late.messages[-1]]
        for early, late in itertools.permutations(owed, 2)
    ):
        yield "out of order"
    if any(id in places for e in events if e.action == "refused" for id in e.messages):
        yield "has a message that was refused"
    yield from revived(messages, events)


def revived(messages, events):
    deletes = [event.began for event in events if event.action == "delete" and not event.error]
    gone = {id for e in events if e.ended < max(deletes, default=0) for id in e.messages}
    if any(message.id in gone for message in messages):
        yield "back after a delete"


def shown(messages):
    return [(one.id, one.content) for one in messages]


def check(name, events, bare, mirrored, memory):
    # First without history=, which could hide a loss by mending it from the transcript.
    for found in bare.list(thread(name)):
        values, versions = (found.checkpoint[key] for key in ("channel_values", "channel_versions"))
        if "messages" in versions and "messages" not in values:
            yield "checkpoint partial"
        messages = values.get("messages", [])
        for one in (*flaws(messages, events), *revived(messages, events)):
            yield f"checkpoint {one}"
    transcript = memory(name).messages
    for what, saver in (("state", bare), ("state with history", mirrored)):
        state = chat.build(saver, name).get_state(thread(name)).values.get("messages", [])
        yield from (f"{what} {one}" for one in breaches(state, events))
        if shown(transcript) != shown(state):
            yield f"{what} differs from the transcript"
    yield from (f"transcript {one}" for one in breaches(transcript, events))


def main(folder):
    events = journal.read(folder)
    with chat.connected(False) as (bare, _), chat.connected() as (mirrored, memory):
        for name in chat.THREADS:
            own, found = [event for event in events if event.thread == name], set()
            try:
                found.update(check(name, own, bare, mirrored, memory))
            except NappaiError as error:
                found.add(f"unreadable: {error}")
            for one in sorted(found):
                print(f"{name}: {one}")


if __name__ == "__main__":
    main(*sys.argv[1:])
