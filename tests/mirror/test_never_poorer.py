"""The transcript never replaces good state with a poorer copy, and shows the current branch."""

import datetime as dt
import json
import operator
import time
import uuid
from typing import Annotated, TypedDict

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, convert_to_messages
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph

from langgraph_nappai import ExactSerializer, InMemoryChatMemory, InMemoryCheckpointer
from langgraph_nappai.core.steps import run
from tests.support.graphs import echo_graph, fold_messages, put, said, say, texts, thread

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


@pytest.mark.parametrize("has_key", [False, True])
def test_a_class_that_the_checkpointer_allows_comes_back_from_a_transcript(on_sqlite, has_key):
    serde, extras = ExactSerializer(allow=[Opaque]), {"part": Opaque()}
    if has_key:
        serde = EncryptedSerializer.from_pycryptodome_aes(serde, key=b"k" * 16)
    for text in ("one", "two"):
        memory = on_sqlite.memory("chat.db")
        graph = echo_graph(InMemoryCheckpointer(serde, history=memory))
        memory("t").add_message(HumanMessage("a note", additional_kwargs=extras))
        state = graph.invoke({"messages": [HumanMessage(text, additional_kwargs=extras)]}, thread())
    for messages in (state["messages"], memory("t").messages):
        assert [one.additional_kwargs for one in messages] == [extras, extras, {}] * 2


@pytest.mark.parametrize("ids", ["-a-b-", "abcde", "aa-bb"])
def test_messages_whose_ids_a_reducer_drops_or_makes_up_are_stored_once(ids):
    saver, config = InMemoryCheckpointer(history=(memory := InMemoryChatMemory())), thread()
    words = ["hi", "ok", "hi", "ok", "bye"]
    for length, letter in enumerate(ids, 1):
        messages = [
            HumanMessage(text).model_copy(update={"id": None if letter == "-" else f"{letter}{n}"})
            for n, text in enumerate(words[:length])
        ]
        config = put(saver, config, {"messages": messages})
    assert texts(memory("t").messages) == words
    assert said(echo_graph(InMemoryCheckpointer(history=memory))) == words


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


def test_an_edit_by_a_worker_with_other_checkpoints_still_arrives():
    memory = InMemoryChatMemory()
    one, other = (echo_graph(InMemoryCheckpointer(history=memory)) for _ in range(2))
    reply = say(one, "one")["messages"][1]
    other.update_state(thread(), {"messages": [AIMessage("edited", id=reply.id)]}, "answer")
    assert said(one) == ["one", "edited"]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("keep_last", [None, 1])
@pytest.mark.parametrize("edited", [0, 1, 2])
@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("snapshots", [None, 3, 50])
def test_an_edited_turn_leaves_the_branch(snapshots, has_ids, edited, keep_last, durability):
    def update(role, text):
        return {"messages": convert_to_messages([(role, text)]) if has_ids else [(role, text)]}

    def words(messages):
        return texts(convert_to_messages(messages))

    reducer = (
        DeltaChannel(fold_messages, snapshot_frequency=snapshots) if snapshots else operator.add
    )
    builder = StateGraph(TypedDict("State", {"messages": Annotated[list, reducer]}))
    builder.add_node("reply", lambda _: update("ai", "ok")).add_edge(START, "reply")
    history = (memory := InMemoryChatMemory())("t")
    graph = builder.compile(saver := InMemoryCheckpointer(history=memory, keep_last=keep_last))
    for text in "abc":
        graph.invoke(update("user", text), thread(), durability=durability)
    before = saver.config_before("t", history.page()[2 * edited].id)
    graph.invoke(update("user", "x"), before, durability=durability)
    state = graph.invoke(update("user", "y"), thread(), durability=durability)
    expected = [text for asked in "abc"[:edited] + "xy" for text in (asked, "ok")]
    assert (
        words(state["messages"]) == texts(history.page()) == texts(history.recent(99)) == expected
    )
