"""A deep agent, whose reducer and summaries make assumptions about the list of messages."""

from importlib.metadata import version

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import BaseMessage, HumanMessage

from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import say, texts, thread
from tests.support.model import Shop

deepagents = pytest.importorskip("deepagents")
summarization = pytest.importorskip("deepagents.middleware.summarization")


def deep_agent(shop, saver, *middleware):
    return deepagents.create_deep_agent(
        shop.model(), shop.tools(), middleware=middleware, checkpointer=saver
    )


def messages_of(graph):
    messages = graph.get_state(thread()).values["messages"]
    assert [one for one in messages if not isinstance(one, BaseMessage)] == []
    return texts(messages)


@pytest.mark.parametrize("given", [("user", "two"), {"role": "user", "content": "two"}, "two"])
def test_raw_inputs_come_back_as_messages(make_saver, memory, given):
    graph = deep_agent(Shop(), make_saver(history=memory))
    say(graph, "one")
    graph.invoke({"messages": [given]}, thread())
    memory("t").add_ai_message("a note")
    spoken = ["one", "re: one", "two", "re: two", "a note"]
    assert messages_of(graph) == spoken
    assert messages_of(deep_agent(Shop(), InMemoryCheckpointer(history=memory))) == spoken
    say(graph, "three")
    assert messages_of(graph) == texts(memory("t").messages) == [*spoken, "three", "re: three"]


@pytest.fixture
def summarized(make_saver, memory):
    """An agent whose model sees a summary in place of the first five messages."""
    if version("deepagents").startswith("0.6."):
        pytest.skip("this deepagents does not let its summarizer be replaced")
    shop, model = Shop(), FakeListChatModel(responses=["a private chat", "a second summary"])
    summarize = summarization.SummarizationMiddleware(
        model,
        backend=deepagents.backends.StateBackend(),
        trigger=("messages", 7),
        keep=("messages", 2),
    )
    graph = deep_agent(shop, make_saver(history=memory), summarize)
    for text in "abcd":
        say(graph, text)
    assert "a private chat" in shop.prompts[-1][1]
    return shop, graph


def test_a_summary_goes_with_the_messages_that_it_covers(summarized, memory):
    shop, graph = summarized
    memory("t").clear()
    spoken = []
    for text in "xyz":
        say(graph, text)
        assert shop.prompts[-1][1:] == [*spoken, text]
        spoken += [text, f"re: {text}"]


def test_a_summary_stays_when_someone_else_appends(summarized, memory):
    shop, graph = summarized
    memory("t").add_messages([HumanMessage("a note")])
    say(graph, "e")
    assert "a private chat" in shop.prompts[-1][1]
    assert shop.prompts[-1][2:] == ["re: c", "d", "re: d", "a note", "e"]
