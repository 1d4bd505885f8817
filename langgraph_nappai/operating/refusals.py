"""Stopping a tool call that an answer refuses, in a graph that does not take the answer up.

That cannot always be seen beforehand: a subagent is hidden in its tool, and a `when` is code.
"""

from __future__ import annotations

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import merge_configs
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from langgraph_nappai.core.errors import ResumeError
from langgraph_nappai.operating import answers
from langgraph_nappai.operating.agents import Graph

_Call = tuple[str, Any]  # a tool's name, and its arguments


class _Stop(GraphInterrupt):
    def __repr__(self) -> str:
        return "a refused tool call was stopped"  # LangChain logs this, so it has no arguments


class Refusals(BaseCallbackHandler):
    """Has each such call wait as a question. As a failure, a retry would run it."""

    raise_error = run_inline = True

    def __init__(self, thread_id: str) -> None:
        self._thread_id = thread_id
        self._stopped: list[str] = []  # the tools' names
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

    def watching(self, graph: Graph, options: dict[str, Any]) -> tuple[Graph, dict[str, Any]]:
        """In older LangGraph, the callbacks of a call replace those of its graph."""
        config: Any = options.get("config") or {}
        if config.get("callbacks"):
            return graph, options | {"config": merge_configs(config, {"callbacks": [self]})}
        return graph.with_config(callbacks=[self]), options

    def check_none_was_stopped(self) -> None:
        if self._stopped:
            raise ResumeError(
                f"this graph would run {self._stopped[0]!r} whatever the answer is, so in thread "
                f"{self._thread_id!r} that call still waits: approve it, or abandon the turn"
            )

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **given: Any) -> None:
        call = serialized["name"], given.get("inputs")
        for refused, asked in self._refused:
            if call == refused and call not in self._allowed:
                self._stopped.append(serialized["name"])
                place = given["metadata"]["langgraph_checkpoint_ns"]
                raise _Stop([Interrupt.from_ns(asked, place)])
