"""A chat model that follows a script, and the two agents that the tests put it in."""

import inspect
import uuid

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

HAS_MODES = "interrupt_mode" in inspect.signature(HumanInTheLoopMiddleware).parameters
needs_schemas = pytest.mark.skipif(
    "response_schema" not in inspect.signature(interrupt).parameters, reason="an older LangGraph"
)


def assert_valid(messages):
    """What providers demand: each call is answered once, right after it is made."""
    open_calls = set()
    for message in messages:
        if isinstance(message, ToolMessage):
            assert message.tool_call_id in open_calls, f"a result without its call in {messages}"
            open_calls.remove(message.tool_call_id)
        else:
            assert not open_calls, f"a call without its result in {messages}"
            open_calls = {call["id"] for call in getattr(message, "tool_calls", [])}
    assert not open_calls, f"a call without its result in {messages}"


class Shop:
    """What the model saw and what the tools did. `broken` names what fails next, once."""

    def __init__(self):
        self.prompts = []
        self.refunds = 0
        self.broken = set()

    def trip(self, name):
        if name in self.broken:
            self.broken.remove(name)
            raise ConnectionError(f"{name} is down")

    def model(self):
        shop = self

        class Scripted(BaseChatModel):
            _llm_type = property(lambda self: "scripted")

            def bind_tools(self, tools, **kwargs):
                return self

            def _generate(self, messages, stop=None, run_manager=None, **kwargs):
                shop.trip("model")
                assert_valid(messages)
                shop.prompts.append([message.content for message in messages])
                text = messages[-1].content
                if text in ("refund", "lookup"):
                    call = {"name": text, "args": {}, "id": uuid.uuid4().hex}
                    reply = AIMessage(f"calling {text}", tool_calls=[call])
                else:
                    reply = AIMessage(f"re: {text}")
                return ChatResult(generations=[ChatGeneration(message=reply)])

        return Scripted()

    def tools(self):
        @tool
        def lookup():
            """Look up the order."""
            self.trip("lookup")
            return "shipped"

        @tool
        def refund():
            """Refund the order."""
            self.refunds += 1
            return "refunded"

        return [lookup, refund]

    def agent(self, saver, middleware=()):
        approval = HumanInTheLoopMiddleware({"refund": True})
        return create_agent(
            self.model(), self.tools(), middleware=[approval, *middleware], checkpointer=saver
        )

    def hand_built(self, saver):
        def approve(state):
            if state["messages"][-1].tool_calls[0]["name"] == "refund":
                interrupt("refund?")

        work = StateGraph(MessagesState).add_node(approve)
        work.add_node("tools", ToolNode(self.tools(), handle_tool_errors=False))
        work.add_edge(START, "approve").add_edge("approve", "tools")
        model = self.model()
        builder = StateGraph(MessagesState).add_node("work", work.compile())
        builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        builder.add_edge(START, "model").add_edge("work", "model")
        builder.add_conditional_edges(
            "model", lambda state: "work" if state["messages"][-1].tool_calls else END
        )
        return builder.compile(checkpointer=saver)


def approval(waiting):
    return Command(resume={waiting.interrupts[0].id: {"decisions": [{"type": "approve"}]}})


def calling(*calls):
    """A model that makes these tool calls, each a name and its arguments, and then says "done"."""
    replies = [
        AIMessage("", tool_calls=[{"name": name, "args": args, "id": uuid.uuid4().hex}])
        for name, args in calls
    ]

    class Calling(GenericFakeChatModel):
        def bind_tools(self, tools, **kwargs):
            return self

    return Calling(messages=iter([*replies, "done"]), disable_streaming=True)
