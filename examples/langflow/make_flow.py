"""Writes save_a_draft.json, a flow that saves each message under the key "draft"."""

import json
from pathlib import Path

from lfx.components.input_output import ChatInput, ChatOutput
from lfx.graph import Graph

from langgraph_nappai.langflow.components.in_memory_checkpointer import (
    InMemoryCheckpointerComponent,
)

said = ChatInput(_id="ChatInput-said")
saving = InMemoryCheckpointerComponent(_id="InMemoryCheckpointer-draft").set(
    operation="Save", checkpoint_key="draft", state=said.message_response
)
shown = ChatOutput(_id="ChatOutput-status").set(input_value=saving.build_operation_status)

flow = Graph(said, shown).dump("Save a draft", "Saves each message, and shows the status.")
columns = {"ChatInput": 0, "InMemoryCheckpointer": 1, "ChatOutput": 2}
for node in flow["data"]["nodes"]:
    node |= {
        "type": "genericNode",
        "position": {"x": 450 * columns[node["id"].split("-")[0]], "y": 0},
    }
for number, edge in enumerate(flow["data"]["edges"]):  # the editor wants each end as text too
    ends = {name: json.dumps(end, sort_keys=True) for name, end in edge["data"].items()}
    edge |= {"id": f"edge-{number}"} | {name: end.replace('"', "œ") for name, end in ends.items()}
Path(__file__).with_name("save_a_draft.json").write_text(json.dumps(flow, indent=1) + "\n")
