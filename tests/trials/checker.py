"""Holds what is stored against the journals: `python -m tests.trials.checker JOURNALS`.

It prints one line for each broken promise, so nothing if all is well.
"""

import math
import sys

from langgraph_nappai import NappaiError
from tests.support.graphs import thread
from tests.trials import chat, journal


def flaws(messages, events):
    """What is wrong with a conversation in itself."""
    if messages and any(event.action == "delete" for event in events):
        # A turn that began while a delete was under way may have lost its first messages to it.
        first, position = messages[0].id.split("/")
        messages = [*(chat.message(first, n) for n in range(int(position))), *messages]
    ids = [message.id for message in messages]
    if len(set(ids)) < len(ids):
        yield "duplicated"
    turns = dict.fromkeys(map(chat.turn_of, ids))
    whole = [f"{turn}/{position}" for turn in turns for position in range(4)]
    if ids != whole[: len(ids)] or any(one.content != chat.text_of(one.id) for one in messages):
        yield "partial"


def breaches(messages, events):
    """What is wrong with a conversation, given what its callers were told."""
    yield from flaws(messages, events)
    ids = [message.id for message in messages]
    since = max((e.ended for e in events if e.action == "delete"), default=-math.inf)
    owed = list(dict.fromkeys(id for e in events if e.began > since for id in e.messages))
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


def check(name, events, bare, mirrored, memory):
    # First without history=, which could hide a loss by mending it from the transcript.
    for found in bare.list(thread(name)):
        values, versions = (found.checkpoint[key] for key in ("channel_values", "channel_versions"))
        if "messages" in versions and "messages" not in values:
            yield "checkpoint partial"
        messages = values.get("messages", [])
        for one in (*flaws(messages, events), *revived(messages, events)):
            yield f"checkpoint {one}"
    for what, saver in (("state", bare), ("state with history", mirrored)):
        state = chat.build(saver).get_state(thread(name)).values.get("messages", [])
        yield from (f"{what} {one}" for one in breaches(state, events))
    yield from (f"transcript {one}" for one in breaches(memory(name).messages, events))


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
