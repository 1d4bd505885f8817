"""What a graph that LangChain's `create_agent` has built tells of its tools and approvals."""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import product
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage
from langgraph.pregel import Pregel

from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.core import private
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Record
from langgraph_nappai.operating import answers
from langgraph_nappai.operating.answers import ToolCallToApprove
from langgraph_nappai.operating.steps import state_at

Graph = Pregel[Any, Any, Any, Any]
_GATE = f"{private.BRANCH_PREFIX}HumanInTheLoopMiddleware.after_model"
_KEY = "messages"


class Asker(NamedTuple):
    """The node that has asked a question, in its own graph or subgraph."""

    graph: Graph
    node: str
    record: Record  # the checkpoint from which it ran
    calls: set[str]  # if it asks for a batch: the tools that the model has called


def tool_schemas(graph: Graph, question: Any) -> dict[str, Any]:
    """The JSON Schema of the arguments, for each of the question's tools that the graph has."""
    tools = getattr(getattr(graph.nodes.get("tools"), "bound", None), "tools_by_name", {})
    asked = (call.name for call in answers.calls_in(question))
    schemas = {name: tools[name].tool_call_schema for name in asked if name in tools}
    return {
        name: one.model_json_schema() if hasattr(one, "model_json_schema") else one
        for name, one in schemas.items()
        if isinstance(one, dict) or hasattr(one, "model_json_schema")
    }


def askers(
    codec: Codec, thread: Thread, graph: Graph, ids: Container[object], ns: str = ROOT
) -> Steps[dict[str, Asker]]:
    """For those of these questions that are their task's first, unless code calls its graph."""
    entry, found = (yield from thread.find(ns, None)), dict[str, Asker]()
    if entry is None or entry.record is None:
        return found
    above, stopped = f"{ns}|" if ns else "", {one.task_id for one in entry.writes if one.stopped}
    for node, task_id in product(graph.nodes, stopped):
        if (id := private.question_id_of(above + node, task_id)) in ids:
            is_gate = node in _gates(graph)
            state = (yield from state_at(codec, thread, ns, entry.id, _KEY)) if is_gate else None
            found[id] = Asker(graph, node, entry.record, _last_calls((state or {}).get(_KEY, [])))
    for child in (*entry.children, *thread.header.namespaces):
        caller, _, call = child.rpartition("|")
        called = graph.nodes.get(call.partition(":")[0])
        if caller == ns and called and isinstance(called.bound, Pregel):
            found |= yield from askers(codec, thread, called.bound, ids, child)
    return found


def objection(
    asker: Asker | None, question: Any, decided: Sequence[tuple[ToolCallToApprove, Any]] = ()
) -> str | None:
    """Why the graph would not do as these decisions say, or without them, as some might."""
    if asker is None or not answers.calls_in(question):
        return None
    mode = "batched" if answers.is_batched(question) else "per_call"
    gates = {
        n: one for n, one in _gates(asker.graph).items() if mode != "batched" or n == asker.node
    }
    if not (gates or (mode == "per_call" and _GATE in asker.record.channels)):
        return None
    asked = {call.name for call in answers.calls_in(question)}
    rules = {
        name: rule
        for gate in gates.values()
        if getattr(gate, "interrupt_mode", "batched") == mode
        for name, rule in gate.interrupt_on.items()
    }
    # Decisions go to calls by their place, so each must be asked about as before.
    if more := {n for n in asker.calls - asked if n in rules and not rules[n].get("when")}:
        return f"this graph asks about {min(more)!r} too: resume the thread, and it asks anew"
    is_approved = decided and all(one["type"] == "approve" for _, one in decided)
    is_harmless = is_approved and asked.isdisjoint(rules)  # all of it runs, as was wanted
    if (fewer := asked - rules.keys()) and not is_harmless:
        return f"this graph does not ask for approval of {min(fewer)!r}, or not as {mode}"
    for call, decision in decided:
        if call.name in rules and decision["type"] not in rules[call.name]["allowed_decisions"]:
            return f"this graph does not allow {decision['type']!r} for {call.name!r}"
    return None


def _gates(graph: Graph) -> dict[str, Any]:
    """Each `HumanInTheLoopMiddleware`, by its node."""
    owners = {name: private.owner_of(node.bound) for name, node in graph.nodes.items()}
    return {name: one for name, one in owners.items() if hasattr(one, "interrupt_on")}


def _last_calls(messages: list[Any]) -> set[str]:
    last = next((one for one in reversed(messages) if isinstance(one, AIMessage)), None)
    return {call["name"] for call in last.tool_calls} if last else set()
