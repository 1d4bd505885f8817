"""Pruning, copying, expiry and deleting never change a checkpoint that stays."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from langgraph_nappai import ThreadDeletedError
from tests.support.graphs import CHANNELS, echo_graph, put, said, say, texts, thread
from tests.support.model import Shop, approval


def states(graph, config):
    return {
        state.config["configurable"]["checkpoint_id"]: texts(state.values.get("messages", []))
        for state in graph.get_state_history(config)
    }


def namespaces(saver):
    return {found.config["configurable"]["checkpoint_ns"] for found in saver.list(thread())}


@pytest.mark.parametrize("kind", CHANNELS)
def test_survivors_keep_their_state(make_saver, kind):
    saver, names = make_saver(), itertools.count()
    graph = echo_graph(saver, kind)
    actions = st.sampled_from(["say", "say", "say", "fork", "prune", "forget", "copy"])

    @settings(max_examples=settings().max_examples // 3)
    @given(st.lists(st.tuples(actions, st.integers(0, 99)), min_size=8, max_size=16))
    def play(script):
        name, runs = next(names), []
        for action, pick in script:
            before = states(graph, thread(name))
            if action in ("say", "fork") or not before:
                runs.append(f"run-{next(names)}")
                config = thread(name, run_id=runs[-1])
                if action == "fork" and before:
                    config["configurable"]["checkpoint_id"] = sorted(before)[pick % len(before)]
                say(graph, f"{pick} " * 100, config)
                continue
            if action == "prune":
                saver.prune([name])
                expected = {max(before)}
            elif action == "forget":
                run = runs[pick % len(runs)]
                made = saver.list(thread(name), filter={"run_id": run})
                expected = before.keys() - {found.checkpoint["id"] for found in made}
                saver.delete_for_runs([run])
            else:
                source, name, expected = name, next(names), before
                saver.copy_thread(source, name)
                saver.delete_thread(source)
            assert states(graph, thread(name)) == {id: before[id] for id in expected}

    play()


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("kind", CHANNELS)
def test_keep_last(make_saver, kind, durability):
    saver = make_saver(keep_last=" 2 ")
    graph, expected, heads = echo_graph(saver, kind), [], []
    for turn in range(12):
        say(graph, f"{turn} " * 100, durability=durability)
        heads.append(graph.get_state(thread()).config)
        expected += [f"{turn} " * 100, "re: " + f"{turn} " * 100]
        assert said(graph) == expected
    assert len(list(saver.list(thread()))) == 2
    gone = heads[: -6 if kind == "delta" else -2]  # a delta channel replays back to its snapshot
    assert [saver.get_tuple(head) for head in gone] == [None] * len(gone)
    say(graph, "ask", durability=durability)
    graph.invoke(Command(resume="yes"), thread(), durability=durability)
    assert said(graph) == [*expected, "ask", "re: yes"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_subgraph_call_goes_with_its_root_checkpoint(make_saver, durability):
    saver, shop = make_saver(keep_last=1), Shop()
    graph = shop.hand_built(saver)
    for turn in range(3):
        say(graph, "refund", durability=durability)
        assert len(namespaces(saver)) == 2
        saver.prune(["t"])
        graph.invoke(approval(saver.get_thread("t")), thread(), durability=durability)
        assert namespaces(saver) == {""}
        assert shop.refunds == turn + 1


def test_a_subgraph_that_keeps_its_state_is_trimmed_and_remembers(make_saver):
    saver = make_saver(keep_last=1)
    inner = StateGraph(MessagesState).add_edge(START, "count")
    inner.add_node("count", lambda state: {"messages": [AIMessage(str(len(state["messages"])))]})
    inner = inner.compile(checkpointer=True)
    outer = StateGraph(MessagesState).add_edge(START, "call")
    outer.add_node("call", lambda _: {"messages": inner.invoke({"messages": []})["messages"][-1:]})
    graph = outer.compile(checkpointer=saver)
    for _ in range(5):
        graph.invoke({"messages": []}, thread())
    assert said(graph) == ["0", "1", "2", "3", "4"]
    assert len(list(saver.list(thread()))) == 2


def test_pruning_everything_spares_named_states_and_the_id(saver):
    graph = echo_graph(saver)
    say(graph, "ask")
    saver.save(1, "k", thread_id="t")
    saver.prune(["t"], strategy=" Delete ")
    assert saver.list_threads() == saver.list_threads(status="interrupted") == []
    assert saver.load("k", thread_id="t").state == 1
    assert texts(say(graph, "new")["messages"]) == said(graph) == ["new", "re: new"]


def test_deleting_the_latest_run_brings_back_the_status_before_it(saver):
    graph = echo_graph(saver)
    say(graph, "ask")
    say(graph, "later", thread(run_id="later"))
    saver.delete_for_runs(["later"])
    assert [found.thread_id for found in saver.list_threads(status="interrupted")] == ["t"]


def test_ttl_counts_from_the_last_write(make_saver):
    saver = make_saver(ttl=timedelta(seconds=3))
    graph = echo_graph(saver)
    say(graph, "ask", thread("idle"))
    saver.save("old", "idle")
    for turn in range(5):
        say(graph, f"{turn} " * 200)
        saver.save(turn, "busy")
        time.sleep(0.8)
    assert [found.thread_id for found in saver.list_threads()] == ["t"]
    assert saver.list_threads(status="interrupted") == list(saver.list(thread("idle"))) == []
    assert saver.list_keys() == ["busy"]
    assert len(said(graph)) == 10
    say(graph, "again", thread("idle"))
    assert len(list(saver.list(thread("idle")))) == 3


class Gate:
    """Holds a node until the test lets it go."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *_):
        self.reached.set()
        assert self.opened.wait(30)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_run_in_flight_does_not_revive_a_deleted_thread(saver, durability, reuse):
    gate = Gate()
    builder = StateGraph(MessagesState).add_node("wait", gate).add_edge(START, "wait")
    builder.add_node("note", lambda _: saver.save("private", "k") and None)
    builder.add_node("inner", echo_graph(None)).add_edge("wait", "inner").add_edge("wait", "note")
    say(echo_graph(saver), "earlier")
    with ThreadPoolExecutor() as pool:
        run = pool.submit(say, builder.compile(saver), "private", durability=durability)
        assert gate.reached.wait(30)
        saver.delete_thread("t")
        if reuse:
            say(echo_graph(saver), "new")
        gate.opened.set()
        with pytest.raises(ThreadDeletedError):
            run.result()
    assert len(list(saver.list(thread()))) == (3 if reuse else 0)
    assert said(echo_graph(saver)) == (["new", "re: new"] if reuse else [])
    assert saver.list_keys(thread_id="t") == []


def test_a_first_run_that_has_stored_no_checkpoint_is_stopped_too(saver):
    graph = echo_graph(saver, during=lambda: saver.delete_thread("t"))
    with pytest.raises(ThreadDeletedError):
        say(graph, "hi", durability="exit")
    assert said(graph) == []


def test_bare_calls_do_not_revive_a_deleted_thread(saver):
    at = put(saver, thread())
    root_id = at["configurable"]["checkpoint_id"]
    saver.delete_thread("t")
    with pytest.raises(ThreadDeletedError):
        put(saver, at)
    with pytest.raises(ThreadDeletedError):
        saver.put_writes(at, [("x", 1)], "task")
    with pytest.raises(ThreadDeletedError):
        put(saver, thread(checkpoint_ns="inner:1"), parents={"": root_id})
    assert list(saver.list(None)) == []
    saver.put(thread(), empty_checkpoint(), {}, {})
    assert saver.get_thread("t").status == "finished"


def test_a_run_outlives_the_pruning_of_all_it_had(saver):
    graph = echo_graph(saver, during=lambda: saver.prune(["t"], strategy="delete"))
    say(echo_graph(saver), "one " * 200)
    say(graph, "two", durability="sync")
    assert said(graph)[1:] == ["re: " + "one " * 200, "two", "re: two"]
