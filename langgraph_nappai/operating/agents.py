"""What a graph that LangChain's `create_agent` has built tells of its tools and approvals."""

from __future__ import annotations

from typing import Any

from langgraph.pregel import Pregel

from langgraph_nappai.core import private
from langgraph_nappai.format.records import Entry
from langgraph_nappai.operating import answers

Graph = Pregel[Any, Any, Any, Any]
_GATE = f"{private.BRANCH_PREFIX}HumanInTheLoopMiddleware.after_model"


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


def unasked(graph: Graph, entry: Entry | None, question: Any) -> str | None:
    """Why the graph would not take the answer up, but run the tool whatever the answer is."""
    if entry is None or entry.record is None or entry.children:  # or else a subagent asks
        return None
    record, names = entry.record, {call.name for call in answers.calls_in(question)}
    gates = {
        node: middleware
        for node, one in graph.nodes.items()
        if hasattr(middleware := private.owner_of(one.bound), "interrupt_on")
    }
    if answers.is_batched(question):
        mode = "batched"
        gates = {n: one for n, one in gates.items() if record.value(private.BRANCH_PREFIX + n)}
    else:
        mode = "per_call"
    is_langchains = gates or (mode == "per_call" and _GATE in record.channels)
    for gate in gates.values():
        if getattr(gate, "interrupt_mode", "batched") == mode:
            names -= gate.interrupt_on.keys()
    if not (is_langchains and names):
        return None
    return f"it waits for approval of {min(names)!r}, which this graph does not ask for as {mode}"
