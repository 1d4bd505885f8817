"""The transcript never replaces good state with a poorer copy, and shows the current branch."""

import datetime as dt
import json
import time
import uuid

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer
from langgraph_nappai.core.steps import run
from tests.support.graphs import CHANNELS, echo_graph, said, say, texts, thread

DAY = dt.date(2026, 1, 2)
EXTRAS = {"found": [Document("text", metadata={"on": DAY})], "id": uuid.UUID(int=1), "pair": (1, 2)}
ONE, TWO = ["one", "re: one"], ["two", "re: two"]


class Opaque:
    def __eq__(self, other):
        return type(other) is Opaque


class TextOnly(InMemoryChatMessageHistory):
    def add_message(self, message):
        self.messages.append(type(message)(message.text))


def extras_after_restart(make_worker, extras, make_history, **options):
    first = echo_graph(make_worker(history=make_history(), **options))
    first.invoke({"messages": [HumanMessage("one", additional_kwargs=extras)]}, thread())
    state = say(echo_graph(make_worker(history=make_history(), **options)), "two")["messages"]
    assert texts(state) == ONE + TWO
    return say(first, "three")["messages"][0].additional_kwargs


def test_a_transcript_has_values_exactly_for_us_and_readable_for_others(memory):
    memory("t").add_message(HumanMessage("one", additional_kwargs=EXTRAS))
    assert repr(memory("t").messages[0].additional_kwargs) == repr(EXTRAS)
    [row] = run(memory.backend.rows("t", None, None))
    readable = json.loads(row.body)["data"]["additional_kwargs"]
    assert readable["found"][0]["metadata"] == {"on": "2026-01-02"}
    assert (readable["id"], readable["pair"]) == (str(EXTRAS["id"]), [1, 2])


def test_a_new_worker_keeps_what_a_transcript_cannot_hold(make_worker, make_worker_memory):
    extras, serde = {"part": Opaque()}, JsonPlusSerializer(pickle_fallback=True)
    assert extras_after_restart(make_worker, extras, make_worker_memory, serde=serde) == extras


def test_a_new_worker_keeps_what_another_librarys_history_drops(make_worker):
    history = TextOnly()
    assert extras_after_restart(make_worker, EXTRAS, lambda: lambda _: history) == EXTRAS
    assert texts(history.messages) == [*ONE, *TWO, "three", "re: three"]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("left", "refilled"), [(0, True), (1, False)])
def test_what_another_librarys_history_evicts_stays(make_worker, restart, left, refilled):
    history = InMemoryChatMessageHistory()
    graph = echo_graph(make_worker(history=lambda _: history))
    say(graph, "one")
    history.messages = history.messages[2 - left :]
    graph = echo_graph(make_worker(history=lambda _: history)) if restart else graph
    assert texts(say(graph, "two")["messages"]) == ONE + TWO
    assert texts(history.messages) == (ONE if refilled else ONE[1:]) + TWO


def test_instructions_outlast_a_memorys_ttl_but_not_a_clear(make_saver):
    memory = InMemoryChatMemory(ttl=1)
    graph = echo_graph(make_saver(history=memory))
    for name in ("t", "cleared"):
        graph.invoke({"messages": [SystemMessage("rules"), HumanMessage("one")]}, thread(name))
    memory("cleared").clear()
    assert said(graph, thread("cleared")) == []
    time.sleep(1.1)
    assert said(graph) == said(graph) == ["rules"]
    assert texts(say(graph, "two")["messages"]) == said(graph) == ["rules", *TWO]
    assert texts(memory("t").messages) == TWO


def test_a_turn_that_a_put_without_a_parent_undoes_leaves_the_branch(make_saver):
    saver = make_saver(history=(memory := InMemoryChatMemory()))
    say(graph := echo_graph(saver), "one")
    before = saver.get_tuple(thread())
    say(graph, "undone")
    again = before.checkpoint | {"id": str(uuid6())}
    saver.put(thread(checkpoint_ns=""), again, before.metadata, again["channel_versions"])
    assert texts(say(graph, "two")["messages"]) == texts(memory("t").page()) == ONE + TWO


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("pruning", ["prune", "keep_last"])
@pytest.mark.parametrize("edited", [0, 1, 4])
@pytest.mark.parametrize("kind", CHANNELS)
def test_a_turn_that_is_edited_in_a_pruned_thread_leaves_the_branch(
    kind, edited, pruning, durability
):
    memory = InMemoryChatMemory()
    saver = InMemoryCheckpointer(history=memory, keep_last=1 if pruning == "keep_last" else None)
    graph = echo_graph(saver, kind)
    for turn in range(5):
        messages = say(graph, str(turn), durability=durability)["messages"]
    saver.prune(["t"])
    say(graph, "two", saver.config_before("t", messages[2 * edited].id), durability=durability)
    expected = texts(messages[: 2 * edited]) + TWO
    assert said(graph) == texts(memory("t").page()) == texts(memory("t").recent(99)) == expected


def test_an_edit_by_a_worker_with_other_checkpoints_still_arrives():
    memory = InMemoryChatMemory()
    one, other = (echo_graph(InMemoryCheckpointer(history=memory)) for _ in range(2))
    reply = say(one, "one")["messages"][1]
    other.update_state(thread(), {"messages": [AIMessage("edited", id=reply.id)]}, "answer")
    assert said(one) == ["one", "edited"]
