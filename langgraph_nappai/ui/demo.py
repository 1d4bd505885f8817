"""Scripted threads of a shop's support agent, so that the page has something to show."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt

from langgraph_nappai.backends.ram.chat import InMemoryChatMemory
from langgraph_nappai.backends.ram.checkpointer import InMemoryCheckpointer
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.operating.agents import Graph

# What the model does with each thing that a customer says.
_SCRIPT: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "Where is order 1042?": [("track_order", {"order": 1042})],
    "It came broken. Can I have my money back?": [("refund", {"order": 1042, "amount": 59.9})],
    "I was charged twice for order 977.": [
        ("refund", {"order": 977, "amount": 24.5}),
        ("send_email", {"to": "luis@example.com", "subject": "Sorry for the double charge"}),
    ],
    "Has order 1187 left yet?": [("track_order", {"order": 1187})],
    "Where is order 865?": [("track_order", {"order": 865})],
}
_RESULTS = {
    "track_order": "Order {order} was delivered on Monday.",
    "refund": "Refunded {amount} for order {order}.",
    "send_email": "Wrote to {to}.",
}
_DISCOUNT = "Do you have a discount for 40 chairs?"
_THREADS = [
    ("ticket-101", "mei", ["Where is order 865?", "Thank you!"]),
    ("ticket-102", "ana", ["Where is order 1042?", "It came broken. Can I have my money back?"]),
    ("ticket-103", "luis", ["I was charged twice for order 977."]),
    ("ticket-104", "omar", ["Has order 1187 left yet?"]),
    ("ticket-105", "mei", [_DISCOUNT]),
]


def filled() -> tuple[Checkpointer, Graph]:
    saver = InMemoryCheckpointer(history=InMemoryChatMemory())
    graph = _agent(saver)
    for name, user, texts in _THREADS:
        config: RunnableConfig = {"configurable": {"thread_id": name, "user_id": user}}
        for text in texts:
            with suppress(TimeoutError):
                graph.invoke({"messages": [("user", text)]}, config)
    saver.save({"order": 1042, "damage": "cracked lid"}, "claim", thread_id="ticket-102")
    return saver, graph


def _agent(saver: Checkpointer) -> Graph:
    failing = {1187}  # once, so that a retry succeeds

    def tools(state: MessagesState) -> dict[str, Any]:
        results = []
        for call, decision in _decided(getattr(state["messages"][-1], "tool_calls", [])):
            args = decision.get("edited_action", call)["args"]
            time.sleep(0.05)
            if args.get("order") in failing:
                failing.clear()
                raise TimeoutError("the carrier's tracking service did not answer")
            text = decision.get("message", "A colleague declined this.")
            if decision["type"] in ("approve", "edit"):
                text = _RESULTS[call["name"]].format(**args)
            results.append(ToolMessage(text, name=call["name"], tool_call_id=call["id"]))
        return {"messages": results}

    def next_node(state: MessagesState) -> str:
        return "tools" if getattr(state["messages"][-1], "tool_calls", None) else END

    builder = StateGraph(MessagesState).add_node("model", _model).add_node(tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", next_node).compile(checkpointer=saver)


def _model(state: MessagesState) -> dict[str, Any]:
    last, size = state["messages"][-1], 180 + 45 * len(state["messages"])
    text = f"{last.text} Anything else?" if last.type == "tool" else "You are welcome."
    if last.text == _DISCOUNT:
        text = f"We can offer: {interrupt('Which discount may I offer for 40 chairs?')}"
    calls = [{"name": n, "args": args, "id": uuid4().hex} for n, args in _SCRIPT.get(last.text, ())]
    usage = {"input_tokens": size, "output_tokens": 24, "total_tokens": size + 24}
    time.sleep(size / 3000)
    return {"messages": [AIMessage("" if calls else text, tool_calls=calls, usage_metadata=usage)]}


def _decided(calls: list[Any]) -> list[tuple[Any, Any]]:
    """It asks as LangChain's `HumanInTheLoopMiddleware` does."""
    if calls[0]["name"] == "track_order":
        return [(calls[0], {"type": "approve"})]
    requests = [{"name": call["name"], "args": call["args"]} for call in calls]
    answer = interrupt({"action_requests": requests, "review_configs": []})
    return list(zip(calls, answer["decisions"], strict=True))
