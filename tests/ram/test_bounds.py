"""What the RAM checkpointer holds, and what it lets go."""

import logging
import subprocess
import sys
import time

import pytest

from langgraph_nappai import InMemoryCheckpointer, ThreadDeletedError, ThreadLimitError
from tests.support.graphs import CHANNELS, echo_graph, put, say, thread
from tests.support.memory import held_by
from tests.support.model import Shop


def known(saver):
    return sorted(found.thread_id for found in saver.list_threads())


def test_the_least_recently_used_finished_thread_is_dropped(caplog):
    caplog.set_level(logging.INFO)
    saver = InMemoryCheckpointer(max_threads="3")
    graph = echo_graph(saver)
    for name, text in [("waiting", "ask"), ("read", "hi"), ("unread", "hi")]:
        say(graph, text, thread(name))
    saver.save(1, "k", thread_id="unread")
    graph.get_state(thread("read"))
    saver.list_threads()
    say(graph, "hi", thread("new"))
    assert known(saver) == ["new", "read", "waiting"]
    assert saver.list_keys(thread_id="unread") == []
    assert "dropped thread 'unread'" in caplog.text


def test_when_nothing_can_go_a_new_thread_is_refused_before_it_runs():
    saver, calls = InMemoryCheckpointer(max_threads=2), []
    graph = echo_graph(saver, during=lambda: calls.append(1))
    for name in "ab":
        say(graph, "ask", thread(name))
    with pytest.raises(ThreadLimitError, match="2 interrupted"):
        say(graph, "hi", thread("c"))
    with pytest.raises(ThreadLimitError):
        put(saver, thread("c"))
    assert (known(saver), len(calls)) == (["a", "b"], 2)


@pytest.mark.parametrize("kind", CHANNELS)
def test_memory_grows_in_step_with_the_conversation(kind):
    saver = InMemoryCheckpointer()
    graph, sizes = echo_graph(saver, kind), {}
    for turn in range(1, 101):
        say(graph, f"{turn:01000}")
        if turn in (10, 100):
            sizes[turn] = held_by(saver)
    assert sizes[100] < 11 * sizes[10]


@pytest.mark.parametrize("build", [Shop.agent, Shop.hand_built])
def test_memory_grows_in_step_for_agents_and_subgraphs(build):
    saver = InMemoryCheckpointer()
    graph, sizes = build(Shop(), saver), {}
    for turn in range(1, 51):
        say(graph, "x" * 1000)
        say(graph, "lookup")
        if turn in (5, 50):
            sizes[turn] = held_by(saver)
    assert sizes[50] < 11 * sizes[5]


def test_keep_last_frees_old_values_and_subgraph_calls():
    saver = InMemoryCheckpointer(keep_last=2)
    graph, sizes = Shop().hand_built(saver), []
    for turn in range(40):
        say(graph, "lookup", thread(run_id=f"run-{turn}"), durability="sync")
        removals = [{"role": "remove", "content": "", "id": "__remove_all__"}]
        graph.update_state(thread(), {"messages": removals}, "work")
        sizes.append(held_by(saver))
    assert sizes[-1] < sizes[9] + 2000


@pytest.mark.parametrize("how", ["delete", "prune", "runs", "expire"])
def test_what_is_removed_is_freed(how, monkeypatch):
    saver = InMemoryCheckpointer(ttl=3600)
    graph, empty = Shop().hand_built(saver), held_by(saver)
    for name in range(20):
        say(graph, "x" * 20_000, thread(name, run_id=f"a{name}"))
        say(graph, "lookup", thread(name, run_id=f"b{name}"))
        if how in ("delete", "expire"):
            saver.save("x" * 20_000, "k", thread_id=name)
    assert held_by(saver) > 800_000
    if how == "delete":
        for name in range(20):
            saver.delete_thread(name)
    elif how == "prune":
        saver.prune(range(20), strategy="delete")
    elif how == "runs":
        saver.delete_for_runs([f"{run}{name}" for run in "ab" for name in range(20)])
    else:
        later = time.monotonic() + 3601
        monkeypatch.setattr(time, "monotonic", lambda: later)
        saver.get_thread("any")
    assert held_by(saver) < empty + 15_000


def test_a_miss_stores_nothing():
    saver = InMemoryCheckpointer()
    before = held_by(saver)
    for name in range(500):
        assert saver.get_tuple(thread(name)) is saver.get_thread(name) is None
        assert list(saver.list(thread(name))) == saver.list_keys(thread_id=name) == []
        saver.load("k", thread_id=name)
        saver.delete_thread(name)
        with saver.lock(name):
            pass
    assert held_by(saver) < before + 500


def test_a_run_is_stopped_however_many_deletes_follow_its_own():
    saver = InMemoryCheckpointer()

    def purge():
        saver.delete_thread("t")
        for name in range(1000):
            put(saver, thread(name))
            saver.delete_thread(name)

    with pytest.raises(ThreadDeletedError):
        say(echo_graph(saver, during=purge), "hi", durability="sync")
    assert known(saver) == []


def test_it_imports_no_driver_and_writes_no_file():
    program = """
import sys
from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import echo_graph, say
opened = []
sys.addaudithook(lambda name, args: name == "open" and "w" in str(args[1]) and opened.append(args))
saver = InMemoryCheckpointer()
say(echo_graph(saver), "hi")
saver.save(1, "k")
assert not opened, opened
assert not {"cassandra", "cassio", "langchain_community", "langchain"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-B", "-c", program], check=True)
