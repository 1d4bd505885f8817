"""Small graphs, and ways to compare what two savers hold for them."""

import operator
import os
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import interrupt

try:
    from langgraph.channels.transcript import TranscriptChannel
except ImportError:
    TranscriptChannel = None

needs_transcripts = pytest.mark.skipif(TranscriptChannel is None, reason="LangGraph before 1.3")
needs_any_class = pytest.mark.skipif(
    os.environ.get("LANGGRAPH_STRICT_MSGPACK") == "true",
    reason="strict mode builds only the classes of a graph's schema",
)


def thread(thread_id="t", **configurable):
    return {"configurable": {"thread_id": thread_id, **configurable}}


def fold_messages(state, batches):
    for batch in batches:
        state = add_messages(state, batch)
    return state


def message_channel(kind):
    return {
        "add_messages": add_messages,
        "operator.add": operator.add,
        "delta": DeltaChannel(fold_messages, snapshot_frequency=7),
        "transcript": TranscriptChannel,
    }[kind]


CHANNELS = ["add_messages", "delta", pytest.param("transcript", marks=needs_transcripts)]


def echo_graph(saver, kind="add_messages", key="messages", during=lambda: None):
    """Answers each message. "ask" waits for a person first, and "fail" raises."""
    state_type = TypedDict("State", {key: Annotated[list, message_channel(kind)], "note": Any})

    def answer(state):
        during()
        last = state[key][-1]
        text = last["content"] if isinstance(last, dict) else last.content
        if text == "fail":
            raise RuntimeError("the node failed")
        if text == "ask":
            text = interrupt("may I?")
        return {
            key: [AIMessage(f"re: {text}", id=f"re-{last.id}" if hasattr(last, "id") else None)]
        }

    builder = StateGraph(state_type).add_node(answer)
    return builder.add_edge(START, "answer").add_edge("answer", END).compile(checkpointer=saver)


def say(graph, text, config=None, key="messages", **options):
    return graph.invoke({key: [HumanMessage(text)]}, config or thread(), **options)


def texts(messages):
    return [m["content"] if isinstance(m, dict) else m.content for m in messages]


def said(graph, config=None, key="messages"):
    return texts(graph.get_state(config or thread()).values.get(key, []))


def put(saver, config, values=None, **metadata):
    """Store a checkpoint by hand, with a new version of each of `values`."""
    checkpoint = empty_checkpoint()
    versions = dict.fromkeys(values or {}, checkpoint["id"])
    checkpoint.update(channel_values=values or {}, channel_versions=versions)
    config = {"configurable": {"checkpoint_ns": "", **config["configurable"]}}
    return saver.put(config, checkpoint, {"source": "loop", "step": 0, **metadata}, versions)


def plain(value):
    """A value with its types spelt out, since messages compare equal across some ids."""
    if isinstance(value, BaseMessage):
        return type(value).__name__, plain(dict(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(item) for item in value]
    return type(value).__name__, value


def story(graph, config=None):
    """Every checkpoint of a thread, without the ids that differ from one saver to the next."""
    states = list(graph.get_state_history(config or thread()))
    position = {state.config["configurable"]["checkpoint_id"]: n for n, state in enumerate(states)}
    return [
        {
            "values": plain(state.values),
            "next": state.next,
            "metadata": {**state.metadata, "parents": None},
            "parent": state.parent_config
            and position.get(state.parent_config["configurable"]["checkpoint_id"]),
            "interrupts": sorted(repr(one.value) for one in state.interrupts),
            "errors": [task.error for task in state.tasks],
        }
        for state in states
    ]
