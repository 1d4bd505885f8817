"""A worker process: `python -m tests.trials.worker JOURNALS NAME`. SIGTERM ends it in order."""

import asyncio
import faulthandler
import random
import signal
import sys
import threading
import time
import traceback
import uuid

from langgraph.types import Command

from tests.support.graphs import thread
from tests.support.tables import clock_off_by
from tests.trials import chat
from tests.trials.journal import Journal

stopping = threading.Event()


def take_turns(saver, journal, use_async):
    graphs = {name: chat.build(saver, name) for name in chat.THREADS}
    while not stopping.wait(random.uniform(0, 0.1)):
        name, began = random.choice(chat.THREADS), time.monotonic()
        try:
            with saver.lock(name, timeout=0) as now:
                began = time.monotonic()
                if now is None or now.status == "finished":
                    given = {"messages": [chat.message(uuid.uuid4().hex, 0)]}
                elif now.status == "interrupted":
                    given = Command(resume={now.interrupts[0].id: "yes"})
                else:  # its worker died, or lost the database
                    given = None
                if use_async:
                    state = asyncio.run(
                        graphs[name].ainvoke(given, thread(name), durability="sync")
                    )
                else:
                    state = graphs[name].invoke(given, thread(name), durability="sync")
                ids = [message.id for message in chat.scripted((state or {}).get("messages", []))]
                turn = [id for id in ids if chat.turn_of(id) == chat.turn_of(ids[-1])]
                journal.note("turn", name, began, turn)
        except TimeoutError:
            pass  # another worker has this thread
        except Exception as error:
            journal.note("turn", name, began, error=error)
            traceback.print_exception(error)


def tidy_up(saver, journal):
    """Delete and prune without taking any lock, so under whatever is running."""

    def attempt(action, name, began):
        try:
            saver.delete_thread(name) if action == "delete" else saver.prune([name])
        except Exception as error:
            journal.note(action, name, began, error=error)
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
    journal = Journal(folder, name)
    with clock_off_by(-300 if name == "late" else 0), chat.connected() as (saver, _):
        if name == "janitor":
            tidy_up(saver, journal)
        else:
            take_turns(saver, journal, use_async=name == "async")


if __name__ == "__main__":
    main(*sys.argv[1:])
