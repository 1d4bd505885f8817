"""A worker process: `python -m tests.trials.worker JOURNALS NAME`. SIGTERM ends it in order.

No worker takes a lock. Each acts on what it saw a moment ago, as a person's browser tab does.
"""

import asyncio
import faulthandler
import os
import random
import signal
import sys
import threading
import time
import traceback
import uuid

from langgraph.errors import EmptyInputError
from langgraph.types import Command

from langgraph_nappai import ResumeError, ThreadBusyError
from tests.support.faults import shorten_holds
from tests.support.graphs import thread
from tests.support.tables import clock_off_by
from tests.trials import chat
from tests.trials.journal import Journal

stopping = threading.Event()


def new_message():
    return {"messages": [chat.message(uuid.uuid4().hex, 0)]}


def input_for(seen):
    if seen is None or seen.status == "finished":
        return new_message()
    if seen.locked and random.random() < 0.5:  # a second tab, beside a run that is under way
        return new_message()
    if seen.status == "interrupted":
        return Command(resume={seen.interrupts[0].id: "yes"})
    return None  # its worker may have died, or lost the database


def take_turns(saver, journal, use_async):
    def invoke(name, given):
        if use_async:
            return asyncio.run(graphs[name].ainvoke(given, thread(name), durability="sync"))
        return graphs[name].invoke(given, thread(name), durability="sync")

    graphs = {name: chat.build(saver, name) for name in chat.THREADS}
    while not stopping.is_set():
        name, began, given = random.choice(chat.THREADS), time.monotonic(), None
        try:
            given = input_for(saver.get_thread(name))
            time.sleep(random.uniform(0, 0.1))
            began = time.monotonic()
            try:
                state = invoke(name, given)
            except EmptyInputError:  # it was deleted, or its first run died before any checkpoint
                state = invoke(name, given := new_message())
            ids = [message.id for message in chat.scripted((state or {}).get("messages", []))]
            turn = [id for id in ids if chat.turn_of(id) == chat.turn_of(ids[-1])]
            journal.note("turn", name, began, turn)
        except (ThreadBusyError, ResumeError) as error:
            sent = given["messages"] if isinstance(given, dict) else []
            journal.note("refused", name, began, [message.id for message in sent], error)
        except Exception as error:
            journal.note("turn", name, began, error=error)
            traceback.print_exception(error)
            time.sleep(0.1)


def tidy_up(saver, journal):
    """Delete and prune, whatever is running."""

    def attempt(action, name, began):
        try:
            saver.delete_thread(name) if action == "delete" else saver.prune([name])
        except Exception as error:
            gave_up = action == "prune" and isinstance(error, ThreadBusyError)
            journal.note("refused" if gave_up else action, name, began, error=error)
            return False
        journal.note(action, name, began)
        return True

    while not stopping.wait(random.uniform(0, 0.4)):
        if random.random() < 0.7:
            attempt("prune", random.choice(chat.PRUNABLE), time.monotonic())
        else:
            name = random.choice(chat.DELETABLE)
            while not attempt("delete", name, time.monotonic()):
                time.sleep(0.5)  # a delete that failed is half done until it is repeated


def main(folder, name):
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    faulthandler.register(signal.SIGUSR1)  # shows where a worker hangs
    if seconds := os.environ.get("NAPPAI_TRIAL_HOLD"):
        shorten_holds(None, int(seconds))
    journal = Journal(folder, name)
    with clock_off_by(-300 if name == "late" else 0), chat.connected() as (saver, _):
        if name == "janitor":
            tidy_up(saver, journal)
        else:
            take_turns(saver, journal, use_async=name == "async")


if __name__ == "__main__":
    main(*sys.argv[1:])
