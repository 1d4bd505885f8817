"""Copying to LangGraph's own savers."""

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from langgraph_nappai import InMemoryCheckpointer, acopy_threads, copy_threads
from tests.support.graphs import echo_graph, needs_transcripts, said, say, story, thread


@pytest.mark.parametrize("kind", ["add_messages", "delta"])
def test_a_thread_with_forks_and_a_question_goes_on_there(theirs, kind):
    graph = echo_graph(ours := InMemoryCheckpointer(), kind)
    # An older LangGraph makes up a missing id anew at each replay.
    graph.invoke({"messages": [HumanMessage("one", id="1")]}, thread())
    base = graph.get_state(thread()).config
    for note in "ab":
        graph.update_state(base, {"note": note})
    graph.invoke({"messages": [HumanMessage("ask", id="2")]}, thread())
    assert copy_threads(ours, theirs).copied == copy_threads(ours, theirs).skipped == ["t"]
    there = echo_graph(theirs, kind)
    assert story(there) == story(graph)
    there.invoke(Command(resume="yes"), thread())
    say(there, "two")
    assert copy_threads(ours, theirs).skipped == ["t"]
    assert said(there) == ["one", "re: one", "ask", "re: yes", "two", "re: two"]


def test_a_pruned_delta_channel_and_a_paused_subgraph_are_whole(theirs):
    def outer(saver):
        builder = StateGraph(MessagesState).add_node("inner", echo_graph(None))
        return builder.add_edge(START, "inner").compile(saver)

    ours = InMemoryCheckpointer(keep_last=1)
    for text in "ab":
        say(echo_graph(ours, "delta"), text)
    say(outer(ours), "ask", thread("nested"))
    assert copy_threads(ours, theirs).failed == {}
    assert said(echo_graph(theirs, "delta")) == ["a", "re: a", "b", "re: b"]
    outer(theirs).invoke(Command(resume="yes"), thread("nested"))
    assert said(outer(theirs), thread("nested")) == ["ask", "re: yes"]


@needs_transcripts
def test_a_transcript_channel_goes_to_a_saver_that_takes_one():
    ours = InMemoryCheckpointer()
    for text in "ab":
        say(echo_graph(ours, "transcript"), text)
    assert copy_threads(ours, theirs := InMemorySaver()).failed == {}
    assert said(echo_graph(theirs, "transcript")) == ["a", "re: a", "b", "re: b"]


async def test_an_async_saver_needs_a_serde_if_ours_encrypts(tmp_path):
    ours = InMemoryCheckpointer(EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16))
    say(echo_graph(ours), "one")
    async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "theirs.db")) as theirs:
        with pytest.raises(ValueError, match="serde"):
            await acopy_threads(ours, theirs)
        theirs.serde = ours.serde
        assert (await acopy_threads(ours, theirs)).copied == ["t"]
        assert len((await echo_graph(theirs).aget_state(thread())).values["messages"]) == 2


def test_a_thread_goes_to_and_fro_and_is_named_once_it_has_gone_on_in_both(theirs):
    savers = [theirs, InMemoryCheckpointer()]
    for text in "abcd":
        say(echo_graph(savers[0]), text)
        assert copy_threads(*savers).copied == ["t"]
        savers.reverse()
        assert said(echo_graph(savers[0]))[::2] == [*"abcd".partition(text)[0], text]
    for saver in savers:
        say(echo_graph(saver), type(saver).__name__)
    for source, target in (savers, savers[::-1]):
        report = copy_threads(source, target)
        assert report.skipped == report.diverged == ["t"]
        assert said(echo_graph(target))[-2] == type(target).__name__


def test_an_id_that_was_erased_and_used_again_is_not_joined_to_its_old_history(theirs):
    say(echo_graph(ours := InMemoryCheckpointer()), "ana")
    copy_threads(ours, theirs)
    ours.delete_thread("t")
    say(echo_graph(ours), "bo")
    assert copy_threads(ours, theirs).diverged == ["t"]
    assert said(echo_graph(theirs)) == ["ana", "re: ana"]
