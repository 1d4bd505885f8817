"""Edit and regenerate: `config_before`, and what `page` and `recent` show afterwards."""

import random
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langgraph.graph import START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer, MissingCheckpointError
from tests.support.graphs import CHANNELS, echo_graph, message_channel, said, texts, thread
from tests.support.model import Shop


def send(graph, text, config=None, **options):
    sent = {"messages": [HumanMessage(text, id=text)]}
    return texts(graph.invoke(sent, config or thread(), **options)["messages"])


def turns(questions):
    return [text for question in questions for text in (question, f"re: {question}")]


def shown(memory, limit=3):
    pages, before = [], None
    while page := memory("t").page(limit, before):
        pages[:0], before = texts(page), page[0].id
    return pages


def chat(saver, kind="add_messages", questions="abc", **options):
    graph = echo_graph(saver, kind)
    for text in questions:
        send(graph, text, **options)
    return graph


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("kind", [*CHANNELS, "operator.add"])
def test_any_message_can_be_edited(make_saver, memory, kind, durability):
    saver = make_saver(history=memory)
    graph = chat(saver, kind, durability=durability)
    for old, new, left in [("c", "d", "abd"), ("b", "e", "ae"), ("a", "f", "f"), ("f", "g", "g")]:
        before = said(graph)
        config = saver.config_before("t", old)
        assert (said(graph), said(graph, config)) == (before, turns(left[:-1]))
        assert send(graph, new, config, durability=durability) == said(graph) == turns(left)
        assert shown(memory) == texts(memory("t").recent(10)) == turns(left)
        assert saver.config_before("t", old) is None
    assert texts(memory("t").messages) == turns("abcdefg")
    assert said(echo_graph(InMemoryCheckpointer(history=memory), kind)) == turns("g")


@pytest.mark.parametrize("edited", [0, 1])
@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.parametrize("loss", ["refilled", "pruned", "keep_last"])
def test_the_checkpoints_before_the_message_may_be_gone(make_saver, memory, loss, kind, edited):
    saver = make_saver(history=memory, keep_last=1 if loss == "keep_last" else None)
    graph = chat(saver, kind)
    if loss != "keep_last":
        saver.prune(["t"], strategy="delete" if loss == "refilled" else "keep_latest")
    with saver.lock("t"):
        send(graph, "x", saver.config_before("t", "abc"[edited]))
    assert send(graph, "y") == shown(memory) == turns("abc"[:edited] + "xy")


@pytest.mark.parametrize("edited", [0, 2])
def test_a_deep_agent(make_saver, memory, edited):
    deepagents = pytest.importorskip("deepagents")
    shop, saver = Shop(), make_saver(history=memory)
    graph = deepagents.create_deep_agent(shop.model(), shop.tools(), checkpointer=saver)
    for text in "ab":
        graph.invoke({"messages": [("user", text)]}, thread())
    config = saver.config_before("t", memory("t").page()[edited].id)
    graph.invoke({"messages": [("user", "x")]}, config)
    assert said(graph) == shown(memory) == turns("ax" if edited else "x")
    assert shop.prompts[-1][1:] == said(graph)[:-1]


@pytest.mark.parametrize("kind", CHANNELS)
async def test_the_config_works_wherever_a_config_does(saver, kind):
    graph = chat(saver, kind)
    await graph.ainvoke(None, await saver.aconfig_before("t", "re-b"))
    assert said(graph) == turns("ab")
    only_the_id = (await saver.aconfig_before("t", "a"))["configurable"]["checkpoint_id"]
    for text in "xy":
        sent = {"messages": [AIMessage(text, id=text)]}
        await graph.aupdate_state(thread(checkpoint_id=only_the_id), sent, "answer")
        assert said(graph) == [text]


def test_other_keys_go_back_too_and_a_paused_turn_can_be_edited():
    graph = echo_graph(saver := InMemoryCheckpointer(history=(memory := InMemoryChatMemory())))
    for text in ("a", "b", "ask"):
        graph.invoke({"messages": [HumanMessage(text, id=text)], "note": text}, thread())
    send(graph, "c", saver.config_before("t", "ask"))
    assert (graph.get_state(thread()).values["note"], shown(memory)) == ("b", turns("abc"))
    send(graph, "ask", saver.config_before("t", "a"))
    state = graph.invoke(Command(resume="yes"), thread())
    assert (state.get("note"), shown(memory)) == (None, ["ask", "re: yes"])


@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.parametrize(("edited", "notes"), [("a", "x"), ("re-b", "aabx"), ("pruned", "aabbx")])
def test_other_channels_go_back_as_far_as_they_can(saver, kind, edited, notes):
    def answer(state):
        last = state["messages"][-1].id
        return {"messages": [AIMessage("", id=f"re-{last}")], "notes": [AIMessage(last)]}

    keys = {name: Annotated[list, message_channel(kind)] for name in ("messages", "notes")}
    builder = StateGraph(TypedDict("State", keys)).add_node(answer).add_edge(START, "answer")
    graph = builder.compile(saver)
    for text in "ab":
        graph.invoke(
            {"messages": [HumanMessage(text, id=text)], "notes": [AIMessage(text)]}, thread()
        )
    if edited == "pruned":
        saver.prune(["t"])
    config = saver.config_before("t", "b" if edited == "pruned" else edited)
    state = graph.invoke({"messages": [HumanMessage("x", id="x")]}, config)
    assert texts(state["notes"]) == said(graph, key="notes") == list(notes)


def test_an_edit_may_keep_the_id(memory):
    graph = chat(saver := InMemoryCheckpointer(history=memory))
    graph.invoke({"messages": [HumanMessage("x", id="b")]}, saver.config_before("t", "b"))
    assert shown(memory) == said(graph) == turns("ax")


def test_messages_that_came_together_are_split(memory):
    graph = echo_graph(saver := InMemoryCheckpointer(history=memory))
    graph.invoke({"messages": [SystemMessage("rules"), HumanMessage("a", id="a")]}, thread())
    assert send(graph, "x", saver.config_before("t", "a")) == ["rules", *turns("x")]
    memory("t").add_messages([HumanMessage("b", id=None), HumanMessage("c", id=None)])
    send(graph, "y", saver.config_before("t", memory("t").page(1)[0].id))
    assert said(graph) == shown(memory) == ["rules", *turns("x"), "b", *turns("y")]


def test_recent_takes_the_system_message_of_the_current_branch(memory):
    graph, config = echo_graph(saver := InMemoryCheckpointer(history=memory)), thread()
    for rules in ("old", "new"):
        graph.invoke({"messages": [SystemMessage(rules, id=rules), HumanMessage("hi")]}, config)
        chat(saver, questions=[rules + "1", rules + "2"])
        assert texts(memory("t").recent(3, include_system=True)) == [rules, *turns([rules + "2"])]
        config = saver.config_before("t", rules)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_the_page_follows_any_series_of_trims_and_forks(make_worker, make_worker_memory, seed):
    dice, memory = random.Random(seed), make_worker_memory()
    savers = [make_worker(history=make_worker_memory()) for _ in range(2)]
    visited, asked = [], []
    for text in map(str, range(25)):
        graph = echo_graph(saver := dice.choice(savers))
        action, config = dice.choice(["say", "say", "trim", "empty", "edit", "return"]), None
        if action == "edit" and asked:
            index = dice.randrange(len(asked))
            config, asked = saver.config_before("t", asked[index]), asked[:index]
        elif action == "return" and visited:
            config, asked = dice.choice(visited)
        elif action in ("trim", "empty") and asked:
            old = [one.id for one in graph.get_state(thread()).values["messages"][:-1]]
            removals = map(RemoveMessage, old if action == "trim" else [REMOVE_ALL_MESSAGES])
            graph.update_state(thread(), {"messages": list(removals)}, "answer")
        send(graph, text, config)
        asked = [*asked, text]
        visited.append((graph.get_state(thread()).config, asked))
        assert shown(memory, 7) == turns(asked)


def test_a_page_skips_a_long_replaced_branch(memory, monkeypatch):
    graph = chat(saver := InMemoryCheckpointer(history=memory), questions="a")
    long = [HumanMessage("old", id=str(number)) for number in range(500)]
    graph.invoke({"messages": long}, thread())
    send(graph, "x", saver.config_before("t", "0"))
    rows, limits = memory.backend.rows, []
    monkeypatch.setattr(memory.backend, "rows", lambda *a: limits.append(a[1]) or rows(*a))
    assert texts(memory("t").page(10)) == turns("ax")
    assert sum(limits) <= 30


def test_what_is_not_there(saver):
    assert saver.config_before("t", "a") is None
    graph = chat(saver)
    assert [saver.config_before("t", id) for id in ("re: a", "", 7, "\ud800")] == [None] * 4
    with pytest.raises(TypeError, match=r"message_id must be the id of a message"):
        saver.config_before("t", HumanMessage("a", id="a"))
    config = saver.config_before("t", "a")
    saver.prune(["t"])
    with pytest.raises(MissingCheckpointError, match="pruned"):
        send(graph, "x", config)
    assert said(graph) == turns("abc")


def test_an_edit_adds_nothing_to_the_threads_metadata():
    saver = InMemoryCheckpointer(history=InMemoryChatMemory())
    send(chat(saver), "x", saver.config_before("t", "a"))
    assert saver.get_thread("t").metadata == {}
