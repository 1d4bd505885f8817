"""The parts of a trial that are the same on any storage."""

import contextlib
import time
from collections import Counter

from tests.trials import chat

WORKERS = ("sync", "async", "late")  # the last one's clock is five minutes behind


def failures(events):
    """A run is meant to fail if its thread is deleted under it, and a call may be refused."""
    return [
        event
        for event in events
        if event.error
        and event.action != "refused"
        and not (event.error.startswith("ThreadDeletedError") and event.thread in chat.DELETABLE)
    ]


@contextlib.contextmanager
def phase(crew, name, may_fail=()):
    began = time.monotonic()
    yield
    crew.work(5)
    events = crew.events(began)
    turns = [e.ended - e.began for e in events if e.action == "turn" and not e.error]
    print(f"{name}: {len(turns)} turns, slowest {max(turns):.1f} s, {len(failures(events))} failed")
    for failure in failures(events):
        assert failure.worker in may_fail, failure
        assert failure.error.startswith("StorageError"), failure


def take_over(crew, absent=None, threads=chat.THREADS):
    """The others can only do so once the hold of an absent worker has run out."""

    def is_done(events):
        turns = (e for e in events if e.action == "turn" and e.worker != absent and not e.error)
        return {turn.thread for turn in turns} >= set(threads)

    crew.wait_until(is_done, "takeover")


def stay_locked(saver):
    """The threads whose holder does not seem to move."""
    looks = []
    for _ in range(6):
        time.sleep(0.05)
        looks.append({found.thread_id for found in saver.list_threads(locked=True)})
    return set.intersection(*looks)


def freeze_a_holder(crew, saver, name, outside=()):
    began = time.monotonic()
    for _ in range(40):  # it may be between two turns, or waiting for one
        with crew.frozen(name, outside):
            take_over(crew, name, stay_locked(saver))
        crew.work(1)
        if failed := failures(crew.events(began)):
            break
    assert {failure.worker for failure in failed} == {name}
    print(f"  {failed[0].error}"[:160])


def finish(crew):
    take_over(crew)  # a killed run's messages reach the transcript only when its thread goes on
    crew.stop()
    print(Counter((e.action, e.error and e.error.partition(":")[0]) for e in crew.events()))
    findings = crew.check()
    assert not findings, findings
