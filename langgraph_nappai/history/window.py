"""The last few messages, cut where a model provider will accept it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from langchain_core.messages import (
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    ToolMessage,
)

from langgraph_nappai import inputs
from langgraph_nappai.history.rows import as_message

M = TypeVar("M")


def starts_turn(message: BaseMessage) -> bool:
    if isinstance(message, ChatMessage):
        return message.role in ("user", "human")
    return isinstance(message, HumanMessage)


def recent_messages(messages: Sequence[M], n: inputs.Count = 10) -> list[M]:
    """The last `n` messages, less any tool results at the front whose call was cut.

    The current turn, from the last human message on, is kept whole even if it is longer.
    """

    def at(index: int) -> BaseMessage:
        return as_message(messages[index], f"messages[{index}]")

    def is_result(index: int) -> bool:
        return isinstance(at(index), ToolMessage | FunctionMessage)

    end = len(messages)
    cut = max(0, end - inputs.count(n, "n"))
    turn = next((index for index in reversed(range(end)) if starts_turn(at(index))), end)
    start = next((index for index in range(cut, end) if not is_result(index)), end)
    if turn == start == end != cut:  # no turn, and only results in reach: go back to their call
        start = next((index for index in reversed(range(cut)) if not is_result(index)), end)
    return list(messages[min(start, turn) :])
