"""`history=`: channels, outages, retention and other histories."""

import itertools
import json
import time
from contextlib import suppress
from typing import TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents.middleware import SummarizationMiddleware
from langchain_community.chat_message_histories import FileChatMessageHistory
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    RemoveMessage,
    ToolMessage,
    message_to_dict,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, interrupt

from langgraph_nappai import (
    InMemoryChatMemory,
    InMemoryCheckpointer,
    RecentMessagesMiddleware,
    StorageError,
    ThreadDeletedError,
    ThreadLimitError,
)
from langgraph_nappai.core.steps import run
from langgraph_nappai.history.backend import Change
from langgraph_nappai.mirror import items
from tests.support.faults import outage
from tests.support.graphs import echo_graph, needs_transcripts, put, said, say, texts, thread
from tests.support.messages import EVERY_KIND, nested, photo
from tests.support.model import Shop, approval

ONE, TWO = ["one", "re: one"], ["two", "re: two"]
OMITTED = "[this part could not be stored]"
TRANSCRIPT = pytest.param("transcript", marks=needs_transcripts)


@pytest.mark.parametrize("kind", ["add_messages", "operator.add", TRANSCRIPT])
def test_each_kind_of_channel_under_any_key(make_saver, memory, kind):
    def worker():
        return echo_graph(make_saver(history=memory, messages_key=" chat "), kind, "chat")

    first = worker()
    say(first, "one", key="chat")
    say(first, "one", key="chat")
    say(worker(), "two", key="chat")
    assert texts(memory("t").messages) == said(first, key="chat") == ONE + ONE + TWO
    say(first, "one", key="chat")
    assert said(worker(), key="chat") == ONE + ONE + TWO + ONE


def test_plain_dicts_without_ids_come_back_as_they_were(make_saver, memory):
    raw = {"role": "user", "content": "one"}
    for turns in (1, 2, 3):
        graph = echo_graph(make_saver(history=memory), "operator.add")
        result = graph.invoke({"messages": [raw]}, thread())
        assert result["messages"][::2] == [raw] * turns
        assert texts(memory("t").messages) == ONE * turns


def test_one_message_added_twice_is_there_twice(make_saver, memory):
    message = HumanMessage("one", id="same")
    for turns in (1, 2, 3):
        graph = echo_graph(make_saver(history=memory), "operator.add")
        graph.invoke({"messages": [message]}, thread())
        assert texts(memory("t").messages) == said(graph) == ONE * turns


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_misspelt_key_fails_at_the_first_step(make_saver, durability):
    calls = []
    saver = make_saver(history=InMemoryChatMemory(), messages_key="mesages")
    with pytest.raises(ValueError, match="messages_key='messages'"):
        say(echo_graph(saver, during=lambda: calls.append(1)), "one", durability=durability)
    assert len(calls) == (durability == "exit")


def test_a_message_that_only_the_transcript_can_hold_does_not_break_the_thread(make_saver, memory):
    graph = echo_graph(make_saver(history=memory))
    say(graph, "one")
    memory("t").add_message(AIMessage("big", additional_kwargs={"n": 10**20}))
    say(graph, "two")
    assert said(graph) == texts(memory("t").messages) == ["one", "re: one", "big", "two", "re: two"]
    assert memory("t").messages[2].additional_kwargs == {"n": 10**20}


def test_a_graph_without_messages_is_not_passed_over_quietly(make_saver, caplog):
    class Job(TypedDict):
        text: str

    builder = StateGraph(Job).add_node("work", lambda job: job).add_edge(START, "work")
    builder.compile(make_saver(history=InMemoryChatMemory())).invoke({"text": ""}, thread())
    assert "found no 'messages'" in caplog.text
    saver = make_saver(history=InMemoryChatMemory(), messages_key="text")
    with pytest.raises(ValueError, match="holds a str"):
        builder.compile(saver).invoke({"text": ""}, thread())
    with pytest.raises(TypeError, match="chat memory"):
        make_saver(history=InMemoryChatMemory()("one session"))
    with pytest.raises(TypeError, match="instance"):
        make_saver(history=InMemoryChatMemory)
    with pytest.raises(TypeError, match="messages_key"):
        make_saver(history=InMemoryChatMemory(), messages_key=None)


@pytest.mark.parametrize("kind", ["add_messages", TRANSCRIPT])
def test_a_restart_gives_back_any_state(make_saver, memory, kind):
    graphs = [echo_graph(make_saver(history=memory), kind) for _ in range(2)]
    names = itertools.count()
    actions = st.sampled_from(["say", "say", "edit", "remove", "shuffle", "summarize", "outside"])

    @settings(max_examples=settings().max_examples // 2)
    @given(st.lists(st.tuples(actions, st.sampled_from(graphs), st.randoms()), max_size=10))
    def play(script):
        name, state, spoken = str(next(names)), [], {}
        for number, (action, graph, rng) in enumerate(script):
            new = HumanMessage(f"text {number}", id=str(number))
            if action == "outside":
                memory(name).add_messages([new])
                state.append(new)
            elif action == "say" or not state:
                graph.invoke({"messages": [new]}, thread(name))
                state += [new, AIMessage(f"re: {new.content}", id=f"re-{number}")]
            else:
                index = rng.randrange(len(state))
                if action == "edit":
                    state[index] = state[index].model_copy(update={"content": new.content})
                elif action == "remove":
                    del state[index]
                elif action == "shuffle":
                    rng.shuffle(state)
                else:
                    new.additional_kwargs["lc_source"] = "summarization"
                    state[:index] = [new]
                rewrite = [RemoveMessage(REMOVE_ALL_MESSAGES), *state]
                graph.update_state(thread(name), {"messages": rewrite}, "answer")
            spoken |= {m.id: m.content for m in state if not m.additional_kwargs}
            assert said(echo_graph(InMemoryCheckpointer(history=memory)), thread(name)) == texts(
                state
            )
            assert texts(memory(name).messages) == list(spoken.values())
        assert [said(graph, thread(name)) for graph in graphs] == [texts(state)] * 2

    play()


def test_a_summary_survives_a_restart_and_stays_out_of_the_transcript(make_saver, memory):
    shop, model = Shop(), FakeListChatModel(responses=["they chatted"])
    summarize = SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
    graph = shop.agent(make_saver(history=memory), [summarize])
    for text in ("one", "two", "one"):
        say(graph, text)
    assert "they chatted" in said(graph)[0]
    assert said(shop.agent(make_saver(history=memory))) == said(graph)
    assert texts(memory("t").messages) == ONE + TWO + ONE


def refilled(memory, *messages):
    """What a restarted process has of these messages."""
    graph = echo_graph(
        InMemoryCheckpointer(JsonPlusSerializer(pickle_fallback=True), history=memory)
    )
    graph.invoke({"messages": [*messages, HumanMessage("one")]}, thread())
    graph = echo_graph(InMemoryCheckpointer(history=memory))
    return graph.get_state(thread()).values["messages"][:-2]


def test_only_the_part_that_cannot_be_stored_is_replaced(caplog):
    question = {"type": "text", "text": "this?"}
    back = refilled(
        InMemoryChatMemory(),
        HumanMessage([question, photo(34_000_000), photo(8)]),
        AIMessage([question], tool_calls=[{"name": "f", "args": {"a": 1, "b": len}, "id": "1"}]),
        ToolMessage("a chart", tool_call_id="1", artifact={"png": b"\xff", "on": object()}),
    )
    assert 'artifact["on"], of type object' in caplog.text
    assert back[0].content == [question, {"type": "text", "text": OMITTED}, photo(8)]
    assert (back[1].content, back[1].tool_calls[0]["args"]) == ([question], {"a": 1, "b": OMITTED})
    assert back[2].artifact == {"png": b"\xff", "on": OMITTED}


def test_a_part_that_json_or_the_serializer_refuses_is_replaced():
    loop = []
    loop += [loop, loop]
    parts = {"n": 10**20, "deep": nested(20_000), "loop": loop, "fine": [1]}
    message, check = AIMessage("hi", additional_kwargs=parts), JsonPlusSerializer().dumps_typed
    fine, kept = items.loadable([EVERY_KIND[1], message], check)
    check(kept)
    assert fine is EVERY_KIND[1]
    assert kept.additional_kwargs["n"] == str(10**20)
    stored = json.loads(items.as_items([message])[0].body)["data"]["additional_kwargs"]
    assert stored["n"] == 10**20
    for left in (kept.additional_kwargs, stored):
        assert (left["fine"], left["loop"]) == ([1], [OMITTED] * 2)
        assert OMITTED in str(left["deep"])


def test_a_placeholder_of_format_1_does_not_replace_the_message(make_saver, memory):
    graph = echo_graph(make_saver(history=memory))
    graph.invoke({"messages": [HumanMessage("one", id="1", raw=b"png")]}, thread())
    row = run(memory.backend.rows("t", None, None))[-1]
    old = HumanMessage("one", id="1", additional_kwargs={"nappai_placeholder": True})
    row = row._replace(body=json.dumps(message_to_dict(old)), written=row.written + 1)
    run(memory.backend.write("t", Change(edited=[row])))
    memory("t").add_user_message("two")
    assert graph.get_state(thread()).values["messages"][0].raw == b"png"


@pytest.mark.parametrize(
    ("field", "ids", "answered"),
    [
        ("invalid_tool_calls", ["1"], ["1"]),
        ("invalid_tool_calls", [None], ["made up"]),
        ("tool_calls", ["0", "0"], ["0", "0"]),
        ("tool_calls", ["", None, "a b"], ["a b", "", "None"]),
    ],
)
def test_results_of_odd_tool_calls_come_back(field, ids, answered):
    args = {} if field == "tool_calls" else "{"
    messages = []
    for _ in range(2):
        messages += [AIMessage("", **{field: [{"name": "f", "args": args, "id": i} for i in ids]})]
        messages += [ToolMessage(str(n), tool_call_id=id) for n, id in enumerate(answered)]
    assert refilled(InMemoryChatMemory(), *messages) == messages


def test_a_removed_message_stays_removed_while_its_row_is_renewed(monkeypatch):
    real, memory = time.monotonic, InMemoryChatMemory(ttl=100)
    graph = echo_graph(InMemoryCheckpointer(history=memory))
    graph.invoke({"messages": [HumanMessage("one", id="1")]}, thread())
    answer = memory("t").messages[-1]
    for seconds, change in [
        (0, AIMessage("edited", id=answer.id)),
        (0, RemoveMessage(answer.id)),
        (80, HumanMessage("two", id="1")),
    ]:
        monkeypatch.setattr(time, "monotonic", lambda seconds=seconds: real() + seconds)
        graph.update_state(thread(), {"messages": [change]}, "answer")
    monkeypatch.setattr(time, "monotonic", lambda: real() + 150)
    assert said(echo_graph(InMemoryCheckpointer(history=memory))) == ["two"]


def test_in_an_outage_an_unknown_thread_raises_and_a_known_one_goes_on(make_saver, memory):
    saver = make_saver(history=memory, keep_last=1)
    graph = echo_graph(saver)
    say(graph, "one")
    with outage(memory):
        with pytest.raises(StorageError, match="down"):
            say(graph, "one", thread("unknown"))
        say(graph, "two")
        graph.update_state(thread(), {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES)]})
        saver.prune(["t"], strategy="delete")
    deadline = time.monotonic() + 30
    while len(memory("t").messages) < 4 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert texts(memory("t").messages) == ONE + TWO
    saver.flush()
    assert said(echo_graph(make_saver(history=memory))) == []


async def test_closing_drains_the_backlog_or_raises(make_saver, memory):
    savers = [make_saver(history=memory) for _ in range(2)]
    for name, saver in enumerate(savers):
        say(echo_graph(saver), "one", thread(name))
    with outage(memory):
        for name, saver in enumerate(savers):
            say(echo_graph(saver), "two", thread(name))
        with pytest.raises(StorageError, match="not yet stored"):
            savers[0].close()
    await savers[1].aclose()
    assert [texts(memory(name).messages) for name in range(2)] == [ONE, ONE + TWO]


def test_deleting_removes_the_transcript_and_its_backlog(make_saver, memory):
    saver = make_saver(history=memory)
    graph = echo_graph(saver)
    say(graph, "one")
    with outage(memory):
        say(graph, "two")
    saver.delete_thread("t")
    saver.flush()
    assert memory("t").messages == said(graph) == []
    with pytest.raises(ThreadDeletedError):
        say(echo_graph(saver, during=lambda: saver.delete_thread("t")), "one", durability="sync")
    assert memory("t").messages == said(graph) == []


def test_a_pruned_or_expired_thread_comes_back(make_saver, memory):
    saver = make_saver(history=memory, ttl=1)
    graph = echo_graph(saver)
    say(graph, "one")
    saver.prune(["t"], strategy="delete")
    assert saver.get_thread("t").expired
    say(graph, "two")
    time.sleep(1.1)
    assert saver.get_thread("t").expired
    assert said(graph) == ONE + TWO


def test_a_message_that_expires_leaves_the_state(make_saver, make_memory):
    graph = echo_graph(make_saver(history=make_memory(ttl=1)))
    say(graph, "one")
    time.sleep(1.1)
    assert said(graph) == []


def test_a_copy_gets_a_transcript_and_a_deleted_run_leaves_the_state(make_saver, memory):
    saver = make_saver(history=memory)
    graph = echo_graph(saver)
    say(graph, "one")
    say(graph, "two", thread(run_id="second"))
    saver.copy_thread("t", "copy")
    saver.delete_for_runs(["second"])
    assert texts(memory("copy").messages) == ONE + TWO
    assert said(graph) == said(echo_graph(make_saver(history=memory))) == ONE


def test_an_evicted_thread_comes_back_and_one_with_a_backlog_is_not_evicted():
    memory = InMemoryChatMemory()
    saver = InMemoryCheckpointer(history=memory, max_threads=1)
    graph = echo_graph(saver)
    for name in "aba":
        say(graph, "one", thread(name))
    assert said(graph, thread("a")) == ONE + ONE
    with outage(memory):
        say(graph, "two", thread("a"))
        with pytest.raises(ThreadLimitError):
            put(saver, thread("another"))
    saver.close()
    assert texts(memory("a").messages) == ONE + ONE + TWO


async def test_another_history_works_in_append_only_form(make_saver, tmp_path):
    def files(session_id):
        return FileChatMessageHistory(str(tmp_path / session_id))

    shop, saver = Shop(), make_saver(history=files)
    graph = shop.agent(saver)
    files("t").add_messages([HumanMessage("one", id=None), AIMessage("re: one", id=None)])
    await graph.ainvoke({"messages": [HumanMessage("refund", id="r")]}, thread())
    await graph.ainvoke(approval(saver.get_thread("t")), thread())
    graph.update_state(thread(), {"messages": [RemoveMessage("r")]}, "model")
    say(shop.agent(make_saver(history=files)), "two")
    rest = ["calling refund", "refunded", "re: refunded", *TWO]
    assert texts(files("t").messages) == [*ONE, "refund", *rest]
    assert said(graph) == ONE + rest
    saver.delete_thread("t")
    assert files("t").messages == []


def test_another_history_that_fails_halfway_gets_no_duplicates(make_saver, tmp_path):
    failures = [None, None, ConnectionError("redis://app:hunter2@cache")]

    class Flaky(FileChatMessageHistory):
        def add_message(self, message):
            super().add_message(message)
            if failures and (failure := failures.pop(0)):
                raise failure

    saver = make_saver(history=lambda id: Flaky(str(tmp_path / id)))
    for text in ("one", "two"):
        say(echo_graph(saver), text, durability="exit")
    saver.flush()
    assert texts(Flaky(str(tmp_path / "t")).messages) == ONE + TWO


async def test_the_middleware_shows_the_model_only_the_last_messages():
    shop = Shop()
    graph = shop.agent(InMemoryCheckpointer(), [RecentMessagesMiddleware("4")])
    graph.invoke({"messages": [("system", "rules"), ("user", "lookup")]}, thread())
    say(graph, "one")
    assert shop.prompts[-1] == ["rules", "one"]
    await graph.ainvoke({"messages": [("user", "two")]}, thread())
    assert shop.prompts[-1] == ["rules", *ONE, "two"]
    assert len(said(graph)) == 9


def test_a_new_worker_sees_the_first_message_of_an_empty_transcript(
    make_worker, make_worker_memory
):
    memory = make_worker_memory()
    builder = StateGraph(MessagesState).add_node("idle", lambda state: {}).add_edge(START, "idle")
    builder.compile(make_worker(history=memory)).invoke({"messages": []}, thread())
    memory("t").add_ai_message("a note")
    state = builder.compile(make_worker(history=memory)).get_state(thread())
    assert texts(state.values["messages"]) == ["a note"]


@pytest.mark.parametrize("asker", ["node", "handler", "after a caught error"])
def test_a_clear_does_not_drop_an_approval_beside_an_error(make_saver, make_memory, asker):
    def fail(_):
        raise ValueError("bad")

    def ask(state):
        if asker == "after a caught error":
            with suppress(ValueError):
                task(fail)(None).result()
        return {"messages": [AIMessage(interrupt("may I?"))]}

    memory, builder = make_memory(), StateGraph(MessagesState).add_edge(START, "n")
    if asker == "handler":
        builder.add_node("n", fail, error_handler=ask)
    else:
        builder.add_node("n", ask)
    graph = builder.compile(make_saver(history=memory))
    say(graph, "hi")
    memory("t").clear()
    graph.invoke(Command(resume="yes"), thread())
    assert said(graph) == texts(memory("t").messages) == ["yes"]
