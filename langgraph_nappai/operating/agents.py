"""What a graph that LangChain's `create_agent` has built tells of its tools and approvals."""

from __future__ import annotations

from typing import Any, NamedTuple

from langgraph.pregel import Pregel

from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.core import private
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.records import ROOT, Record
from langgraph_nappai.operating import answers

Graph = Pregel[Any, Any, Any, Any]
_GATE = f"{private.BRANCH_PREFIX}HumanInTheLoopMiddleware.after_model"


class Asker(NamedTuple):
    """The node that has asked a question, in its own graph or subgraph."""

    graph: Graph
    node: str
    record: Record  # the checkpoint from which it ran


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


def askers(thread: Thread, graph: Graph, ns: str = ROOT) -> Steps[dict[str, Asker]]:
    """By the id of each stopped task's first question. A graph that code calls stays unseen."""
    entry = yield from thread.find(ns, None)
    if entry is None or entry.record is None:
        return {}
    above = f"{ns}|" if ns else ""
    found = {
        private.question_id_of(above + node, task_id): Asker(graph, node, entry.record)
        for task_id in {one.task_id for one in entry.writes if one.stopped}
        for node in graph.nodes
    }
    for child in (*entry.children, *thread.header.namespaces):
        caller, _, call = child.rpartition("|")
        node = graph.nodes.get(call.partition(":")[0])
        if caller == ns and node and isinstance(node.bound, Pregel):
            found |= yield from askers(thread, node.bound, child)
    return found


def unasked(asker: Asker | None, question: Any) -> str | None:
    """Why the graph would not take the answer up, but run the tool whatever the answer is."""
    if asker is None:
        return None
    names = {call.name for call in answers.calls_in(question)}
    mode = "batched" if answers.is_batched(question) else "per_call"
    gates = [
        middleware
        for node, one in asker.graph.nodes.items()
        if hasattr(middleware := private.owner_of(one.bound), "interrupt_on")
        and (mode == "per_call" or node == asker.node)
    ]
    is_langchains = gates or (mode == "per_call" and _GATE in asker.record.channels)
    for gate in gates:
        if getattr(gate, "interrupt_mode", "batched") == mode:
            names -= gate.interrupt_on.keys()
    if not (is_langchains and names):
        return None
    return f"it waits for approval of {min(names)!r}, which this graph does not ask for as {mode}"
