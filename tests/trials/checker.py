"""Holds what is stored against the journals: `python -m tests.trials.checker JOURNALS`.

It prints one line for each broken promise, so nothing if all is well.
"""

import itertools
import math
import sys

from langgraph_nappai import NappaiError
from tests.support.graphs import thread
from tests.trials import chat, journal


def flaws(messages, events):
    """What is wrong with a conversation in itself."""
    if len({message.id for message in messages}) < len(messages):
        yield "duplicated"
    places = [(n, one.id[-1]) for n, one in enumerate(messages) if chat.scripted([one])]
    handoff = 2 if events and events[0].thread in chat.SUPERVISED else 0
    for (before, _), (place, position) in itertools.pairwise(places):
        if place - before - 1 != (handoff if position in "13" else 0):
            yield "has a broken handoff"
    messages = chat.scripted(messages)
    if messages and any(event.action == "delete" for event in events):
        # A turn that began while a delete was under way may have lost its first messages to it.
        first, position = messages[0].id.split("/")
        messages = [*(chat.message(first, n) for n in range(int(position))), *messages]
    ids = [message.id for message in messages]
    turns = dict.fromkeys(map(chat.turn_of, ids))
    whole = [f"{turn}/{position}" for turn in turns for position in range(4)]
    if ids != whole[: len(ids)] or any(one.content != chat.text_of(one.id) for one in messages):
        yield "partial"


def crossed_turns(events):
    """Those that began during the last delete, which may take their first messages."""
    last = max((e for e in events if e.action == "delete"), key=lambda e: e.ended, default=None)
    during = (e for e in events if last and last.began < e.began < last.ended)
    return {chat.turn_of(id) for event in during for id in event.messages}


def after(turns, messages):
    """The messages from the first that belongs to none of these turns."""
    later = (one for one in chat.scripted(messages) if chat.turn_of(one.id) not in turns)
    first = next(later, None)
    return list(itertools.dropwhile(lambda one: turns and one is not first, messages))


def breaches(messages, events):
    """What is wrong with a conversation, given what its callers were told."""
    yield from flaws(messages, events)
    ids = [message.id for message in messages]
    since = max((e.ended for e in events if e.action == "delete"), default=-math.inf)
    in_order = sorted(events, key=lambda e: e.began)  # a frozen worker reports late
    owed = list(dict.fromkeys(id for e in in_order if e.began > since for id in e.messages))
    crossed = crossed_turns(events)
    owed = [id for id in owed if chat.turn_of(id) not in crossed]
    if set(owed) - set(ids):
        yield "lost"
    elif owed != list(dict.fromkeys(id for id in ids if id in set(owed))):
        yield "out of order"
    yield from revived(messages, events)


def revived(messages, events):
    deletes = [event.began for event in events if event.action == "delete" and not event.error]
    gone = {id for e in events if e.ended < max(deletes, default=0) for id in e.messages}
    if any(message.id in gone for message in messages):
        yield "back after a delete"


def agree(transcript, state, name):
    """A delete without the lock may take a turn's first messages from the transcript."""
    skipped = max(len(state) - len(transcript), 0) if name in chat.DELETABLE else 0
    shown = [[(one.id, one.content) for one in some] for some in (transcript, state[skipped:])]
    return (
        shown[0] == shown[1]
        and len({*map(chat.turn_of, (one.id for one in chat.scripted(state[:skipped])))}) <= 1
    )


def check(name, events, bare, mirrored, memory):
    # First without history=, which could hide a loss by mending it from the transcript.
    for found in bare.list(thread(name)):
        values, versions = (found.checkpoint[key] for key in ("channel_values", "channel_versions"))
        if "messages" in versions and "messages" not in values:
            yield "checkpoint partial"
        messages = values.get("messages", [])
        for one in (*flaws(messages, events), *revived(messages, events)):
            yield f"checkpoint {one}"
    transcript, crossed = memory(name).messages, crossed_turns(events)
    for what, saver in (("state", bare), ("state with history", mirrored)):
        state = chat.build(saver, name).get_state(thread(name)).values.get("messages", [])
        yield from (f"{what} {one}" for one in breaches(state, events))
        if not agree(after(crossed, transcript), after(crossed, state), name):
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
