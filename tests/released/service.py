"""The service whose data is frozen: its graphs, and all that a user can see of its threads.

The fixtures depend on the names of these nodes and channels, and on what `seen` returns.
"""

import hashlib
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import StateSnapshot

from tests.support.graphs import echo_graph, thread

KEY = "sixteen byte key"
TTL = 30 * 86400
LONG = "a long message " * 200  # goes into a chunk
STATE = {
    "pair": (1, Decimal("2.50")),
    3: {datetime(2024, 5, 20, tzinfo=UTC)},
    "other": [None, 2**70, 1.5, b"\xff", UUID(int=7)],
    "message": HumanMessage("m", id="m"),
}
LARGE_STATE = [f"{number:03} " * 2000 for number in range(80)]  # three chunks


def encrypting():
    return EncryptedSerializer.from_pycryptodome_aes(key=KEY.encode())


def nested_graph(saver, keeps_state):
    inner = echo_graph(keeps_state or None)
    builder = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    return builder.compile(checkpointer=saver)


def parallel_graph(saver, during=lambda: None):
    def quick(state):
        return {"messages": [AIMessage("quick", id=f"quick-{len(state['messages'])}")]}

    def slow(state):
        during()
        return {"messages": [AIMessage("slow", id=f"slow-{len(state['messages'])}")]}

    builder = StateGraph(MessagesState).add_node(quick).add_node(slow)
    return builder.add_edge(START, "quick").add_edge(START, "slow").compile(checkpointer=saver)


def graph_of(saver, name, **options):
    """The end of a thread's name says which graph it belongs to."""
    kind = name.rpartition("-")[2]
    if kind in ("subgraph", "stateful"):
        return nested_graph(saver, keeps_state=kind == "stateful")
    if kind == "parallel":
        return parallel_graph(saver, **options)
    channels = {"delta": "delta", "transcript": "transcript", "raw": "operator.add"}
    return echo_graph(saver, channels.get(kind, "add_messages"), **options)


def message(text):
    return {"messages": [HumanMessage(text, id=text[:20])]}


def seen(value):
    """A value as JSON that tells types apart, with a digest in place of a long text."""
    if isinstance(value, BaseMessage):
        # Empty fields come and go with releases of LangChain.
        return {type(value).__name__: seen({name: one for name, one in value if one})}
    if isinstance(value, dict):
        return {k if isinstance(k, str) else repr(k): seen(one) for k, one in value.items()}
    if isinstance(value, list):
        return [seen(one) for one in value]
    if isinstance(value, tuple):
        return {"tuple": seen(list(value))}
    if isinstance(value, str) and len(value) > 200:
        return f"{len(value)} characters, {hashlib.sha256(value.encode()).hexdigest()[:16]}"
    return value if isinstance(value, str | int | float | None) else {"repr": repr(value)}


def seen_info(info):
    return info and {
        "thread_id": info.thread_id,
        "interrupts": [[one.id, seen(one.value)] for one in info.interrupts],
        "errors": list(info.errors),
        "updated_at": info.updated_at.isoformat(),
        "metadata": seen(dict(info.metadata)),
        "locked": info.locked,
        "expired": info.expired,
    }


def place(config):
    return config and [config["configurable"][key] for key in ("checkpoint_ns", "checkpoint_id")]


def seen_state(state):
    return {
        "at": state.created_at and place(state.config),
        "parent": place(state.parent_config),
        "created_at": state.created_at,
        "values": seen(state.values),
        "next": list(state.next),
        "metadata": seen(state.metadata),
        "tasks": [
            {
                "id": task.id,
                "name": task.name,
                "error": task.error and str(task.error),
                "interrupts": [[one.id, seen(one.value)] for one in task.interrupts],
                "result": seen(task.result),
                "state": seen_state(task.state) if isinstance(task.state, StateSnapshot) else None,
            }
            for task in state.tasks
        ],
    }


def seen_checkpoints(saver, name):
    graph, config = graph_of(saver, name), thread(name)
    return {
        "state": seen_state(graph.get_state(config, subgraphs=True)),
        "history": [seen_state(state) for state in graph.get_state_history(config)],
        "in every namespace": sorted(
            [*place(one.config), sorted([task, channel] for task, channel, _ in one.pending_writes)]
            for one in saver.list(config)
        ),
    }


def seen_transcript(history):
    pages, added = [history.page(3)], history.last_added()
    while pages[-1]:
        pages.append(history.page(3, before=pages[-1][0].id))
    return {
        "messages": seen(history.messages),
        "pages": seen(pages),
        "recent": seen(history.recent(3)),
        "last_added": added and added.isoformat(),
    }


def seen_named_states(saver, name):
    results = {key: saver.load(key, thread_id=name) for key in saver.list_keys(thread_id=name)}
    return {key: seen([result.state, dict(result.metadata)]) for key, result in results.items()}


def infos(saver, **options):
    found = saver.list_threads(**options)
    # 0.2 lists a half-finished copy as expired, which the manual does not promise.
    return [info for info in found if not (info.expired and info.thread_id == "reserved")]


def listed(saver, **options):
    return [info.thread_id for info in infos(saver, **options)]
