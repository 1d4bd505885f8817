"""Stopping a tool call that an answer refuses, in a graph that does not take the answer up.

That cannot always be seen beforehand: a subagent is hidden in its tool, and a `when` is code.
"""

from __future__ import annotations

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from langgraph_nappai.operating import answers

_Call = tuple[str, Any]  # a tool's name, and its arguments


class Refusals(BaseCallbackHandler):
    """Has each such call wait as a question. As a failure, a retry would run it."""

    raise_error = run_inline = True

    def __init__(self) -> None:
        self.stopped: list[str] = []  # the tools' names
        self._allowed: list[_Call] = []
        self._refused: list[tuple[_Call, Any]] = []  # each with what to ask

    def add(self, question: Any, answer: Any) -> None:
        for index, (call, decision) in enumerate(answers.decided(question, answer)):
            if decision["type"] == "approve":
                self._allowed.append((call.name, call.args))
            else:
                self._refused.append(((call.name, call.args), answers.about_one(question, index)))
            if decision["type"] == "edit":
                edited = decision["edited_action"]
                self._allowed.append((edited["name"], edited["args"]))

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **given: Any) -> None:
        call = serialized["name"], given.get("inputs")
        for refused, asked in self._refused:
            if call == refused and call not in self._allowed:
                self.stopped.append(serialized["name"])
                place = given["metadata"]["langgraph_checkpoint_ns"]
                raise GraphInterrupt([Interrupt.from_ns(asked, place)])
