from __future__ import annotations

from typing import Any

from lfx.custom.custom_component.component import Component
from lfx.io import DropdownInput, HandleInput, MessageTextInput, NestedDictInput, Output
from lfx.schema.data import Data
from lfx.schema.dataframe import DataFrame
from lfx.schema.message import Message

from langgraph_nappai import InMemoryCheckpointer, StateResult
from langgraph_nappai.langflow.shared import checkpointer


class InMemoryCheckpointerComponent(Component):
    display_name = "In-Memory Checkpointer"
    description = "Saves, loads or clears a state under a key, in the server's RAM."
    name = "NappaiInMemoryCheckpointer"
    icon = "save"

    inputs = [
        DropdownInput(
            name="operation",
            display_name="Operation",
            options=["Save", "Load", "Clear"],
            value="Save",
        ),
        HandleInput(
            name="state",
            display_name="State",
            info="What to save.",
            input_types=["Data", "JSON", "Message", "DataFrame", "Table"],
        ),
        NestedDictInput(name="metadata", display_name="Metadata", info="Saved with the state."),
        MessageTextInput(
            name="checkpoint_key",
            display_name="Checkpoint Key",
            info="A save without one makes one up, and gives it in Updated Metadata.",
        ),
        MessageTextInput(
            name="scope",
            display_name="Scope",
            info="Keeps keys apart. If blank, it is the session. Flows with one Scope share keys.",
            advanced=True,
        ),
    ]

    outputs = [
        Output(name=name, display_name=label, method=f"build_{name}", group_outputs=True)
        for name, label in (
            ("saved_checkpoint", "Saved Checkpoint"),
            ("operation_status", "Operation Status"),
            ("updated_metadata", "Updated Metadata"),
            ("checkpointer", "Checkpointer"),
        )
    ]

    def build_saved_checkpoint(self) -> Data:
        return Data(data=self._outcome().to_dict()["Saved Checkpoint"])

    def build_operation_status(self) -> Message:
        return Message(text=self._outcome().status.value)

    def build_updated_metadata(self) -> Data:
        outcome = self._outcome()
        return Data(data=outcome.to_dict()["Updated Metadata"] | {"checkpoint_key": outcome.key})

    def build_checkpointer(self) -> InMemoryCheckpointer:
        self._outcome()
        return checkpointer

    def _pre_run_setup(self) -> None:
        self._state_result: StateResult | None = None

    def _outcome(self) -> StateResult:
        """The operation runs once in a run, however many outputs are read."""
        self._state_result = getattr(self, "_state_result", None) or self._operate()
        return self._state_result

    def _operate(self) -> StateResult:
        operation, key = str(self.operation).strip().lower(), self.checkpoint_key or ""
        scope = (self.scope or "").strip() or self.graph.session_id or None
        where: dict[str, Any] = {"thread_id": scope, "shared": scope is None}
        if operation == "save":
            return checkpointer.save(self._plain_state(), key, self.metadata, **where)
        if operation == "load":
            return checkpointer.load(key, **where)
        if operation == "clear":
            return checkpointer.clear(key, **where)
        raise ValueError(f"Operation must be Save, Load or Clear, not {self.operation!r}")

    def _plain_state(self) -> Any:
        state = self.state
        if isinstance(state, Message):
            return state.text
        if isinstance(state, Data):
            return state.data
        if isinstance(state, DataFrame):
            return state.to_dict(orient="records")
        if state is None or state == "":
            raise ValueError("State is not connected, so there is nothing to save")
        return state
