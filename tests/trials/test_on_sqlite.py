"""The workers and the checker of the fault trial, on one file and short enough for every run."""

import os
import random
import time

import pytest

from tests.runs.support import YES
from tests.support.graphs import thread
from tests.trials import chat, checker
from tests.trials.crew import Crew
from tests.trials.journal import Event
from tests.trials.phases import WORKERS, finish, freeze_a_holder, phase, stay_locked


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs signals")
def test_nothing_acknowledged_is_lost_when_workers_are_killed_and_frozen(on_sqlite, tmp_path):
    path = tmp_path / "chats.db"
    saver = on_sqlite.saver(path)
    with Crew({"NAPPAI_TRIAL_FILE": str(path), "NAPPAI_TRIAL_HOLD": "2"}, tmp_path) as crew:
        with phase(crew, "all start at once on a new file"):
            crew.start(*WORKERS, "janitor")
        # Briefly, as one that stops inside a transaction holds up all the others.
        with phase(crew, "each frozen at any moment", may_fail=WORKERS):
            for name in (*WORKERS, "janitor"):
                time.sleep(random.uniform(0, 0.1))
                with crew.frozen(name):
                    time.sleep(0.2)
        with phase(crew, "a worker frozen past its hold", may_fail=["sync"]):
            freeze_a_holder(crew, saver, "sync", outside=[path])
        with phase(crew, "workers killed"):
            for name in ("async", "late"):
                kill_a_holder(crew, saver, name, path)
            crew.start("async")
        finish(crew)


def kill_a_holder(crew, saver, name, path):
    for _ in range(10):  # it may be between two turns
        with crew.frozen(name, outside=[path]):
            if stay_locked(saver):
                break
        time.sleep(random.uniform(0, 0.1))
    crew.kill(name)


@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
@pytest.mark.parametrize("name", ["thread-4", "thread-5"], ids=["plain", "supervisor"])
def test_the_checker_tells_a_turn_that_was_cut_short_from_a_broken_one(on_sqlite, name):
    def event(action, began, turn):
        return Event("", action, name, began, began + 1, [f"{turn}/{n}" for n in range(4)], None)

    def found(messages, *events):
        return set(checker.breaches(messages, [event("prune", 0, ""), *events]))

    graph = chat.build(on_sqlite.saver(), name)
    for turn in "ab":
        graph.invoke({"messages": [chat.message(turn, 0)]}, thread(name))
        messages = graph.invoke(YES, thread(name))["messages"]
    a, b = checker.split(messages)
    call = a[: a.index(chat.message("a", 1)) + 1]
    left = chat.message("a", 2).model_copy(update={"id": "left", "content": "It did not run."})

    assert found(a + b, event("turn", 1, "a"), event("turn", 3, "b")) == set()
    assert found(b + a, event("turn", 1, "a"), event("turn", 1.5, "b")) == set()
    assert found(b + a, event("turn", 1, "a"), event("turn", 3, "b")) == {"out of order"}
    assert found([*call, left, *b]) == set()
    assert found([*call, left, *b], event("turn", 1, "a")) == {"lost"}
    assert found(call + b) == {"has a tool call without its one result"}
    assert found(a + b, event("refused", 1, "b")) == {"has a message that was refused"}
    assert "duplicated" in found(a + a)
    assert "partial" in found(a[1:], event("delete", 1, ""), event("turn", 1.5, "a"))
    assert found(a, event("turn", 1, "a"), event("delete", 3, "")) == {"back after a delete"}
