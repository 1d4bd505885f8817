"""The last few messages, cut where a model provider will accept it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from langchain_core import messages as lc
from langchain_core.messages import BaseMessage

from langgraph_nappai.core import inputs
from langgraph_nappai.history.rows import as_message

M = TypeVar("M")
Kind: TypeAlias = str | type[BaseMessage]
StartOn: TypeAlias = Kind | Sequence[Kind] | None

_KINDS: dict[str, type[BaseMessage]] = {
    **dict.fromkeys(("human", "user"), lc.HumanMessage),
    **dict.fromkeys(("ai", "assistant"), lc.AIMessage),
    **dict.fromkeys(("system", "developer"), lc.SystemMessage),
}


def _is_a(message: BaseMessage, kinds: tuple[type[BaseMessage], ...]) -> bool:
    in_role = isinstance(message, lc.ChatMessage) and _KINDS.get(message.role) in kinds
    return in_role or isinstance(message, kinds)


def starts_turn(message: BaseMessage) -> bool:
    return _is_a(message, (lc.HumanMessage,))


def _is_result(message: BaseMessage) -> bool:
    return isinstance(message, lc.ToolMessage | lc.FunctionMessage)


def _is_call(message: BaseMessage) -> bool:
    return isinstance(message, lc.AIMessage) and bool(
        message.tool_calls
        or message.invalid_tool_calls
        or message.additional_kwargs.get("function_call")
    )


def _kinds(start_on: StartOn) -> tuple[type[BaseMessage], ...]:
    if inputs.is_blank(start_on):
        return (BaseMessage,)
    kinds = []
    for given in start_on if isinstance(start_on, list | tuple) and start_on else [start_on]:
        kind = _KINDS.get(given.strip().lower()) if isinstance(given, str) else given
        if not (isinstance(kind, type) and issubclass(kind, BaseMessage)):
            raise ValueError(
                'start_on must be "human", "ai", "system", a class of message or a list of '
                f"these, not {given!r}"
            )
        kinds.append(kind)
    return tuple(kinds)


def recent_messages(
    messages: Sequence[M],
    n: inputs.Count = 10,
    *,
    include_system: bool = False,
    start_on: StartOn = None,
) -> list[M]:
    """The last `n` messages, less any tool calls and results at the front.

    The current turn, from the last human message on, is kept whole even if it is longer.

    Args:
        include_system: Keep the first message, as one of the `n`, if it is a system message.
        start_on: The kind or kinds of message that the rest may begin with, such as "human".
    """

    def at(index: int) -> BaseMessage:
        return as_message(messages[index], f"messages[{index}]")

    def may_open(message: BaseMessage) -> bool:
        return not (_is_result(message) or _is_call(message))

    kinds, end = _kinds(start_on), len(messages)
    wants_system = inputs.flag(include_system, "include_system")
    first = int(wants_system and end > 0 and _is_a(at(0), (lc.SystemMessage,)))
    cut = min(end, max(first, end - inputs.count(n, "n") + first))
    turn = next((index for index in reversed(range(end)) if starts_turn(at(index))), None)
    if turn is not None:
        reach = range(cut, turn)
        start = next((i for i in reach if may_open(at(i)) and _is_a(at(i), kinds)), turn)
    else:
        # With no turn to fall back on, look further back, and then ask for less.
        nearest = [*range(cut, end), *reversed(range(first, cut))] if cut < end else []
        tests: list[Callable[[BaseMessage], bool]] = [
            lambda message: may_open(message) and _is_a(message, kinds),
            may_open,
            lambda message: not _is_result(message),
        ]
        start = next((index for test in tests for index in nearest if test(at(index))), end)
    return [*messages[:first], *messages[start:]]
