"""What happens to a conversation, on the agents of deepagents, langgraph-supervisor and -swarm.

In each, the clerk who has the tools is called by another agent. `InMemorySaver` is the oracle.
"""

import asyncio
import uuid

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver

from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import texts, thread
from tests.support.model import Shop, approval, assert_valid

pytestmark = pytest.mark.filterwarnings("ignore::langgraph.warnings.LangGraphDeprecationWarning")


class Agent(BaseChatModel):
    """Makes one call for each request: to `delegate` if it has one, or to the tool named."""

    delegate: str = ""
    _llm_type = property(lambda self: "scripted")

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        assert_valid(messages)
        start = max(place for place, one in enumerate(messages) if one.type == "human")
        request = messages[start].text
        name = self.delegate or request
        called = [
            call["name"] for one in messages[start:] for call in getattr(one, "tool_calls", [])
        ]
        if name in called or request not in ("refund", "lookup"):
            reply = AIMessage(f"re: {request}")
        else:
            args = {"subagent_type": "clerk", "description": request} if name == "task" else {}
            reply = AIMessage("", tool_calls=[{"name": name, "args": args, "id": uuid.uuid4().hex}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def clerk(shop):
    approvals = HumanInTheLoopMiddleware({"refund": True})
    return create_agent(Agent(), shop.tools(), middleware=[approvals], name="clerk")


def deep(shop, saver):
    subagent = {"name": "clerk", "description": "Has the tools", "runnable": clerk(shop)}
    return pytest.importorskip("deepagents").create_deep_agent(
        Agent(delegate="task"), subagents=[subagent], checkpointer=saver
    )


def supervisor(shop, saver):
    create = pytest.importorskip("langgraph_supervisor").create_supervisor
    return create([clerk(shop)], model=Agent(delegate="transfer_to_clerk")).compile(saver)


def swarm(shop, saver):
    library = pytest.importorskip("langgraph_swarm")
    handoff = library.create_handoff_tool(agent_name="clerk")
    front = create_agent(Agent(delegate="transfer_to_clerk"), [handoff], name="front")
    return library.create_swarm([front, clerk(shop)], default_active_agent="front").compile(saver)


@pytest.fixture(params=[deep, supervisor, swarm], ids=lambda build: build.__name__)
def build(request):
    return request.param


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    def call(graph, given, config=None):
        given = {"messages": [("user", given)]} if isinstance(given, str) else given
        arguments = (given, config or thread(user_id="ana"))
        if request.param == "async":
            return asyncio.run(graph.ainvoke(*arguments))
        return graph.invoke(*arguments)

    return call


def state(graph):
    return texts(graph.get_state(thread()).values["messages"])


def expected(build, *requests):
    graph = build(Shop(), InMemorySaver())
    for request in requests:
        graph.invoke({"messages": [("user", request)]}, thread())
        if (paused := graph.get_state(thread())).interrupts:
            graph.invoke(approval(paused), thread())
    return state(graph)


def test_another_worker_finds_an_approval_and_grants_it_once(
    build, invoke, make_worker, make_worker_memory
):
    shop, memory = Shop(), make_worker_memory()
    invoke(build(shop, make_worker(history=make_worker_memory())), "refund")
    graph = build(shop, saver := make_worker(history=memory))
    [waiting] = saver.list_threads(status="interrupted", filter={"user_id": "ana"})
    for _ in range(2):
        with saver.lock("t") as now:
            if now == waiting:
                invoke(graph, approval(waiting))
    assert (shop.refunds, saver.get_thread("t").status) == (1, "finished")
    assert state(graph) == texts(memory("t").messages) == expected(build, "refund")


def test_a_tool_fails_and_the_run_is_retried(build, invoke, make_saver, memory):
    graph = build(shop := Shop(), saver := make_saver(history=memory))
    invoke(graph, "hello")
    shop.broken.add("lookup")
    with pytest.raises(ConnectionError):
        invoke(graph, "lookup")
    assert saver.get_thread("t").status == "error"
    invoke(graph, None)
    assert state(graph) == texts(memory("t").messages) == expected(build, "hello", "lookup")


def test_a_chat_goes_on_from_its_transcript_alone(build, invoke, make_saver, memory):
    invoke(build(Shop(), make_saver(history=memory)), "lookup")
    graph = build(Shop(), InMemoryCheckpointer(history=memory))
    invoke(graph, "hello")
    assert state(graph) == texts(memory("t").messages) == expected(build, "lookup", "hello")


def test_a_message_is_edited_and_the_thread_is_pruned(build, invoke, make_saver, memory):
    graph = build(Shop(), saver := make_saver(history=memory))
    invoke(graph, "hello")
    invoke(graph, "lookup")
    asked = next(one for one in memory("t").messages if one.text == "lookup")
    invoke(graph, "never mind", saver.config_before("t", asked.id))
    saver.prune(["t"])
    assert state(graph) == texts(memory("t").page()) == expected(build, "hello", "never mind")
