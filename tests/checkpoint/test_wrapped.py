"""Behind a wrapper like that of LangGraph's server, and beside clocks that are wrong."""

import datetime as dt
import sys

import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from langgraph_nappai import InMemoryChatMemory, MissingCheckpointError
from langgraph_nappai.core.clock import date_of, ticks_of
from tests.support.graphs import echo_graph, said, say, texts, thread
from tests.support.tables import clock_off_by


class Wrapper(BaseCheckpointSaver):
    """It passes on only the basic calls, and makes versions of its own."""

    get_next_version = InMemorySaver.get_next_version

    def __init__(self, saver):
        super().__init__()
        self.get_tuple, self.put, self.put_writes = saver.get_tuple, saver.put, saver.put_writes


@pytest.mark.parametrize("keep_last", [None, 1])
def test_a_pruned_delta_channel_is_whole_behind_a_wrapper(make_saver, keep_last):
    saver, expected = make_saver(keep_last=keep_last), []
    graph = echo_graph(Wrapper(saver), "delta")
    for text in "abcde":
        expected += [text, f"re: {text}"]
        assert texts(say(graph, text)["messages"]) == expected
        saver.prune(["t"])
    graph.update_state(thread(), {"note": 1})
    assert said(graph) == said(echo_graph(saver, "delta")) == expected


def test_nothing_goes_on_from_a_checkpoint_that_is_kept_only_for_replay(saver):
    graph = echo_graph(saver, "delta")
    say(graph, "a")
    old = graph.get_state(thread()).config
    say(graph, "b")
    saver.prune(["t"])
    with pytest.raises(MissingCheckpointError):
        say(graph, "c", old)
    with pytest.raises(MissingCheckpointError):
        graph.update_state(old, {"note": 1})
    assert said(graph) == ["a", "re: a", "b", "re: b"]


def test_a_thread_goes_back_and_forth_between_a_wrapper_and_a_plain_worker(make_saver):
    saver = make_saver(history=InMemoryChatMemory())
    plain, wrapped = echo_graph(saver), echo_graph(Wrapper(saver))
    say(plain, "ask")
    wrapped.invoke(Command(resume="a"), thread())
    say(plain, "b")
    saver.prune(["t"], strategy="delete")
    wrapped.update_state(thread(), {"note": 1}, "answer")
    assert texts(say(wrapped, "c")["messages"])[1::2] == ["re: a", "re: b", "re: c"]


def test_a_value_without_a_version_is_stored(saver):
    checkpoint = empty_checkpoint() | {"channel_values": {"a": 1, "b": None}}
    found = saver.get_tuple(saver.put(thread(checkpoint_ns=""), checkpoint, {}, {})).checkpoint
    assert (found["channel_values"], found["channel_versions"]) == ({"a": 1, "b": None}, {})


def test_a_thread_from_a_fast_clock_goes_on_in_order_and_misdates_no_other(saver):
    with clock_off_by(86400):
        say(echo_graph(saver), "a", thread("fast"))
    graph = echo_graph(saver, during=lambda: say(echo_graph(saver), "hi", thread("beside")))
    say(graph, "b", thread("fast"))
    graph.update_state(thread("fast"), {"messages": [("ai", "c")]})
    say(echo_graph(saver), "hi", thread("after"))
    assert said(graph, thread("fast")) == ["a", "re: a", "b", "re: b", "c"]
    for name in ("beside", "after"):
        made = date_of(ticks_of(saver.get_tuple(thread(name)).checkpoint["id"]))
        assert max(made, saver.get_thread(name).updated_at) <= dt.datetime.now(dt.UTC)


def test_a_huge_limit_means_all(make_saver, memory):
    saver = make_saver(history=memory)
    say(echo_graph(saver), "hi", thread(user_id="ana"))
    for options in ({}, {"status": "finished"}, {"filter": {"user_id": "ana"}}):
        assert len(saver.list_threads(limit=sys.maxsize, **options)) == 1
    assert len(list(saver.list(thread(), limit=sys.maxsize))) == 3
    assert len(memory("t").page(sys.maxsize)) == len(memory("t").recent(sys.maxsize)) == 2


@pytest.mark.parametrize("wanted", [{"age": {"$gt": 1}}, {"$or": []}])
def test_an_operator_in_a_filter_is_refused(saver, wanted):
    for call in (saver.list_threads, saver.delete_threads):
        with pytest.raises(ValueError, match="no operator"):
            call(filter=wanted)
