"""LangGraph's saver contract, call by call."""

import copy
import threading
import uuid

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver

from langgraph_nappai import MissingCheckpointError
from tests.support.graphs import echo_graph, put, said, say, thread


async def test_all_81_conformance_tests_pass(make_saver):
    @checkpointer_test(name="nappai")
    async def factory():
        yield make_saver()

    results = (await validate(factory)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


def test_the_first_ordinary_write_wins_and_the_last_special_one(saver):
    at = put(saver, thread())
    saver.put_writes(at, [("x", 1), ("__interrupt__", "a")], "task")
    saver.put_writes(at, [("x", 2), ("y", 3), ("__interrupt__", "b")], "task")
    saver.put_writes(at, [("__resume__", [1]), ("__resume__", [1, 2])], "task")
    saver.put_writes(at, [], "task")
    assert saver.get_tuple(at).pending_writes == [
        ("task", "__resume__", [1, 2]),
        ("task", "__interrupt__", "b"),
        ("task", "x", 1),
        ("task", "y", 3),
    ]


def test_writes_come_back_in_order_of_path(saver):
    at = put(saver, thread())
    for task, path in [("a", "3"), ("c", "1"), ("b", "2")]:
        saver.put_writes(at, [("x", path)], task, task_path=path)
    assert [value for *_, value in saver.get_tuple(at).pending_writes] == ["1", "2", "3"]


def test_writes_may_come_before_their_checkpoint(saver):
    checkpoint = empty_checkpoint()
    saver.put_writes(thread(checkpoint_id=checkpoint["id"]), [("__interrupt__", ["q"])], "task")
    assert saver.get_tuple(thread()) is None
    assert saver.list_threads() == []
    saver.put(thread(), checkpoint, {"step": -2}, {})
    assert saver.get_tuple(thread()).pending_writes == [("task", "__interrupt__", ["q"])]
    assert [one.interrupts[0].value for one in saver.list_threads(status="interrupted")] == ["q"]


def test_a_checkpoint_comes_back_whole_and_a_repeated_put_changes_nothing(saver):
    versions = {"none": 1, "empty": "2", "bytes": 3.5}
    checkpoint = empty_checkpoint() | {
        "channel_values": {"none": None, "bytes": bytearray(b"abc")},
        "channel_versions": versions,
        "unknown": [1],
    }
    expected = copy.deepcopy(checkpoint)
    for _ in range(2):
        saver.put(thread(), checkpoint, {"step": 0}, versions)
    checkpoint["channel_values"]["bytes"][0] = 0
    saver.get(thread())["channel_versions"].clear()
    [found] = saver.list(thread())
    assert found.checkpoint == expected
    assert [type(v) for v in found.checkpoint["channel_versions"].values()] == [int, str, float]


def test_the_latest_is_the_greatest_id_not_the_last_put(saver):
    older, newer = empty_checkpoint(), empty_checkpoint()
    for checkpoint in (newer, older):
        saver.put(thread(), checkpoint, {}, {})
    assert saver.get(thread())["id"] == newer["id"]


def test_a_put_below_its_parent_is_refused(saver):
    early = empty_checkpoint()
    with pytest.raises(ValueError, match="not later than its parent"):
        saver.put(put(saver, thread()), early, {}, {})


def test_listing(saver):
    at = thread("a")
    for step in range(30):
        at = put(saver, at, step=step, parity=step % 2)
    put(saver, thread("a", checkpoint_ns="sub"), step=30)
    put(saver, thread("b"), step=31)

    def steps(config, **options):
        return [found.metadata["step"] for found in saver.list(config, **options)]

    root = thread("a", checkpoint_ns="")
    assert steps(None, limit=3) == [31, 30, 29]
    assert steps(thread("a"), limit="2") == [30, 29]
    assert steps(root, before=at, limit=2, filter={"parity": 1}) == [27, 25]
    assert steps(root, filter={"step": 0}, limit=1) == [0]
    assert steps(at) == [29]
    assert steps(root, limit=0) == steps(root, limit=-1) == steps(thread("c")) == []


@pytest.mark.parametrize("thread_id", [7, 0, uuid.UUID(int=5)])
def test_an_id_and_its_text_name_one_thread(saver, thread_id):
    graph = echo_graph(saver)
    say(graph, "hi", thread(thread_id))
    saver.save(1, "k", thread_id=thread_id)
    for name in (thread_id, str(thread_id)):
        assert said(graph, thread(name)) == ["hi", "re: hi"]
        assert saver.get_thread(name).thread_id == str(thread_id)
        assert saver.load("k", thread_id=name).state == 1
    with saver.lock(thread_id), pytest.raises(TimeoutError), saver.lock(str(thread_id), 0):
        pass
    saver.copy_thread(thread_id, 8)
    saver.prune([thread_id])
    assert len(list(saver.list(thread(thread_id)))) == 1
    saver.delete_thread(thread_id)
    assert [found.thread_id for found in saver.list_threads()] == ["8"]


@pytest.mark.parametrize("thread_id", ["", " a ", "ñ\0'; DROP TABLE x; --"])
def test_any_text_is_an_id(saver, thread_id):
    say(echo_graph(saver), "hi", thread(thread_id))
    assert [found.thread_id for found in saver.list_threads()] == [thread_id]


def test_wrong_calls_say_what_is_wrong(saver, make_saver):
    with pytest.raises(TypeError, match="list of ids"):
        saver.prune("t")
    with pytest.raises(ValueError, match="keep_latest"):
        saver.prune(["t"], strategy="all")
    with pytest.raises(TypeError, match="thread_id"):
        saver.delete_thread(None)
    for bad in ({"keep_last": 0}, {"keep_last": "1.5"}, {"ttl": -1}, {"ttl": "soon"}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            make_saver(**bad)


def test_a_pruned_checkpoint_cannot_be_invoked_or_updated(saver):
    calls = []
    graph = echo_graph(saver, during=lambda: calls.append(1))
    say(graph, "one")
    old = graph.get_state(thread()).config
    say(graph, "two")
    saver.prune(["t"])
    with pytest.raises(MissingCheckpointError):
        say(graph, "three", old)
    with pytest.raises(MissingCheckpointError):
        graph.update_state(old, {"note": 1})
    with pytest.raises(MissingCheckpointError):
        put(saver, old, step=-1)
    assert len(calls) == 2
    assert said(graph) == ["one", "re: one", "two", "re: two"]


def test_a_copy_does_not_overwrite_a_thread(saver):
    graph = echo_graph(saver)
    say(graph, "one", thread("a"))
    say(graph, "two", thread("b"))
    with pytest.raises(ValueError, match="delete it before copying"):
        saver.copy_thread("a", "b")
    assert said(graph, thread("b")) == ["two", "re: two"]


def test_a_thread_goes_on_after_it_is_moved_from_the_stock_saver(saver):
    stock = InMemorySaver()
    say(echo_graph(stock), "one")
    for old in reversed(list(stock.list(None))):
        versions = old.checkpoint["channel_versions"]
        saver.put(old.parent_config or thread(), old.checkpoint, old.metadata, versions)
    graph = echo_graph(saver)
    say(graph, "two")
    assert said(graph) == ["one", "re: one", "two", "re: two"]


def test_a_deep_copy_of_a_graph_shares_its_threads(saver):
    graph = echo_graph(saver)
    say(echo_graph(copy.deepcopy(graph).checkpointer), "hi")
    assert said(graph) == ["hi", "re: hi"]


def test_the_calls_of_langgraphs_server(saver):
    say(echo_graph(saver), "one")
    newest, *older = [found.checkpoint["id"] for found in saver.list(thread())]
    listed = saver.list(thread(), before={"checkpoint_id": newest})
    assert [found.checkpoint["id"] for found in listed] == older
    saver.prune(["t"], strategy="delete_all")
    assert saver.get_thread("t") is None


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_state_that_cannot_be_stored_is_named_by_its_path(saver, durability):
    graph, bad = echo_graph(saver), {"rows": [0, threading.Lock()]}
    with pytest.raises(TypeError, match=r'\["note"\]\["rows"\]\[1\], of type lock'):
        graph.invoke(
            {"messages": [HumanMessage("hi")], "note": bad}, thread(), durability=durability
        )
    with pytest.raises(TypeError, match=r'state\["note"\]\["rows"\]\[1\]'):
        saver.put_writes(put(saver, thread()), [("fine", 1), ("note", bad)], "task")
