"""The messages in a graph's state, as the transcript sees them."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, ToolCall, ToolMessage

from langgraph_nappai.history import rows

logger = logging.getLogger("langgraph_nappai")

CLOSURE_PREFIX = "unanswered-"
LOST = (
    "No result: the run stopped before this tool call was answered, and any approval that it "
    "was waiting for was lost. Check whether it took effect before calling it again."
)


class Item(NamedTuple):
    key: str  # the message's id, made unique
    body: str
    digest: bytes
    raw: Any  # the dict, pair or text that stands in the state, if it is no message object
    hidden: bool  # in the state but not part of the conversation, as a summary is


def digest(body: str) -> bytes:
    return hashlib.blake2b(body.encode(), digest_size=12).digest()


def unique(name: str, *taken: Container[str]) -> str:
    """`operator.add` lets one id appear twice."""
    key, copies = name, 1
    while any(key in keys for keys in taken):
        key, copies = f"{name}~{copies}", copies + 1
    return key


def describe(state: Iterable[Any], earlier: Container[str] = ()) -> list[Item]:
    items: dict[str, Item] = {}
    for given in state:
        message, body = _storable(given)
        key = unique(message.id or f"text-{digest(body).hex()}", earlier, items)
        if not message.id:
            body = rows.encode(message.model_copy(update={"id": key}), "a message")
        raw = given if not isinstance(given, BaseMessage) and _is_json(given) else None
        hidden = message.additional_kwargs.get("lc_source") == "summarization"
        items[key] = Item(key, body, digest(body), raw, hidden)
    return list(items.values())


def _storable(given: Any) -> tuple[BaseMessage, str]:
    message: BaseMessage = ChatMessage(content="", role="unknown", id=None)
    try:
        message = rows.as_message(given, "an item")
        if message is not given and not (isinstance(given, dict) and given.get("id")):
            message.id = None  # an id made up just now would differ each time
        return message, rows.encode(message, "a message", spare=200)
    except ValueError as refusal:
        logger.warning("the transcript gets a placeholder: %s", refusal)
        placeholder = _placeholder(message)
        return placeholder, rows.encode(placeholder, "a placeholder")


def _placeholder(message: BaseMessage) -> BaseMessage:
    """Keeps the role, the tool calls and, if it fits, the text, so the conversation stays valid."""
    text = message.content if isinstance(message.content, str) else ""
    fields: dict[str, Any] = {
        "content": text if 0 < len(text) < 100_000 else "[this message could not be stored]",
        "id": None if message.id is None else str(message.id),
        "additional_kwargs": {"nappai_placeholder": True},
    }
    if isinstance(message, ToolMessage):
        return ToolMessage(tool_call_id=str(message.tool_call_id), **fields)
    if isinstance(message, AIMessage):
        calls = [
            ToolCall(name=str(call.get("name")), args={}, id=str(call.get("id")))
            for call in message.tool_calls
        ]
        return AIMessage(tool_calls=calls, **fields)
    role = message.type if message.type in ("human", "system") else "ai"
    return rows.as_message((role, ""), "").model_copy(update=fields)


def _is_json(given: object) -> bool:
    try:
        return len(json.dumps(given)) < rows.LARGEST_MESSAGE - 200
    except (TypeError, ValueError):
        return False


def repaired(state: list[Any]) -> list[Any]:
    """The list with each tool call answered once, right after it is made, as providers demand."""
    parts: list[list[Any]] = []
    unanswered: dict[str, tuple[list[Any], ToolMessage]] = {}

    def close(call_id: str) -> None:
        part, closure = unanswered.pop(call_id)
        part.append(closure)

    for given in state:
        try:
            message = rows.as_message(given, "an item")
        except ValueError:
            message = None
        if isinstance(message, ToolMessage):
            if waiting := unanswered.pop(message.tool_call_id, None):
                waiting[0].append(given)
            continue
        parts.append([given])
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            call_id = call["id"] or ""
            if call_id in unanswered:  # some providers number their calls from 0 in every turn
                close(call_id)
            id = f"{CLOSURE_PREFIX}{message and message.id}-{call_id}"
            closure = ToolMessage(
                LOST, id=id, tool_call_id=call_id, name=call["name"], status="error"
            )
            unanswered[call_id] = parts[-1], closure
    for call_id in list(unanswered):
        close(call_id)
    return [given for part in parts for given in part]
