"""The messages in a graph's state, as the transcript sees them."""

from __future__ import annotations

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage

from langgraph_nappai.core import private
from langgraph_nappai.format.exact import Objects
from langgraph_nappai.format.serializer import DEFAULT
from langgraph_nappai.history import parts, rows

logger = logging.getLogger("langgraph_nappai")

UNANSWERED_PREFIX = "unanswered-"  # begins the id of the result that we give a tool call with none
NO_ID = "text-"  # begins the key of a message that has no id
_UNSTORED = "[this message could not be stored]"
_ROOM_FOR_ID = 200  # bytes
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

    @property
    def is_instruction(self) -> bool:
        row = json.loads(self.body)
        is_system = row["type"] == "system" or row["data"].get("role") in ("system", "developer")
        return is_system and not self.hidden

    def key_without_id(self) -> str:
        return NO_ID + self.digest_with_id(None).hex()

    def digest_with_id(self, id: str | None) -> bytes:
        row = json.loads(self.body)
        row["data"]["id"] = id
        return digest(json.dumps(row))


def digest(body: str) -> bytes:
    return hashlib.blake2b(body.encode(), digest_size=12).digest()


def node_of(key: str) -> int:
    """The last six bytes in the id of a message's row."""
    return int.from_bytes(digest(key)[:6])


def unique(name: str, *taken: Container[str]) -> str:
    """`operator.add` lets one id appear twice."""
    key, copies = name, 1
    while any(key in keys for keys in taken):
        key, copies = f"{name}~{copies}", copies + 1
    return key


def renamed(before: Mapping[str, bytes], items: list[Item]) -> dict[str, str]:
    """New keys by old ones, if `items` go on from the messages `before`, under other ids.

    A reducer may drop the ids and make up others, as `add_messages` does with a `format`.
    """
    pairs = [(was, item) for was, item in zip(before, items, strict=False) if was != item.key]
    # Unless more follow, the same words under another id are another message.
    lacks_ids = all(was.startswith(NO_ID) or item.key.startswith(NO_ID) for was, item in pairs)
    if len(items) < len(before) + (0 if lacks_ids else 1):
        return {}
    for was, item in pairs:
        # A result of ours has not been through the reducer, which may drop more than its id.
        is_result = was.startswith(UNANSWERED_PREFIX) and json.loads(item.body)["type"] == "tool"
        if not is_result and item.digest_with_id(was) != before[was]:
            return {}
    return {was: item.key for was, item in pairs}


def as_items(
    state: Iterable[Any], objects: Objects = DEFAULT, earlier: Container[str] = ()
) -> list[Item]:
    items: dict[str, Item] = {}
    for given in state:
        message, body = _storable(given, objects)
        key = unique(message.id or NO_ID + digest(body).hex(), earlier, items)
        if not message.id:
            body = rows.encode(message.model_copy(update={"id": key}), "a message", objects)
        raw = given if not isinstance(given, BaseMessage) and _is_json(given) else None
        hidden = private.is_summary(message) and len(body) < rows.LARGEST_ROW // 4  # fits a mark
        items[key] = Item(key, body, digest(body), raw, hidden)
    return list(items.values())


def loadable(messages: list[Any], check: parts.Check) -> list[Any]:
    """The list with text in place of the parts on which `check`, a serializer, raises."""
    if parts.passes(check, messages, depth=8):
        return messages
    kept = []
    for given in messages:
        message = parts.replace_refused(given, check)
        if message is not given:
            name = getattr(given, "id", None)
            logger.warning("the graph gets message %r without a part that it cannot store", name)
            if isinstance(message, BaseMessage) and not parts.passes(check, message):
                message = parts.replace_refused(_placeholder(message), check)
        kept.append(message)
    return kept


def _storable(given: Any, objects: Objects) -> tuple[BaseMessage, str]:
    message: BaseMessage = AIMessage(_UNSTORED, id=None)
    try:
        message = rows.without_new_id(given, "an item")
        return message, rows.encode(message, "a message", objects, _ROOM_FOR_ID)
    except ValueError as refusal:
        logger.warning("the transcript gets a placeholder: %s", refusal)
    fields = {name: parts.replace_refused(part, rows.as_json) for name, part in message}
    message = message.model_copy(update=fields)
    if not _is_well_formed(message):
        message = _retyped(message)
    for _ in range(2):
        try:
            return message, rows.encode(message, "a message", spare=_ROOM_FOR_ID)
        except rows.TooLargeError:
            message = parts.shortened(message, rows.LARGEST_MESSAGE - 4096)
        except ValueError:
            break
    message = _placeholder(message)
    return message, rows.encode(message, "a placeholder")


def _is_well_formed(message: BaseMessage) -> bool:
    try:
        rows.encode(message, "a message")
    except ValueError as refusal:
        return isinstance(refusal, rows.TooLargeError)
    return True


def _retyped(message: BaseMessage) -> BaseMessage:
    """A message of a standard class, with each field of this one that has the right type."""
    base = _placeholder(message)
    fields = dict(message)
    if isinstance(message, AIMessage):
        fields["tool_calls"] = [{**call, "id": str(call.get("id"))} for call in message.tool_calls]
    kept = {
        name: part
        for name, part in fields.items()
        if name != "type" and _is_well_formed(base.model_copy(update={name: part}))
    }
    return base.model_copy(update=kept)


def _placeholder(message: BaseMessage) -> BaseMessage:
    """Keeps the role, the tool calls and, if it fits, the text, so the conversation stays valid."""
    text = message.content if isinstance(message.content, str) else ""
    fields: dict[str, Any] = {
        "content": text if 0 < len(text) < 100_000 else _UNSTORED,
        "id": None if message.id is None else str(message.id),
        "additional_kwargs": {rows.PLACEHOLDER: True},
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
        rows.as_json(given)
        return len(json.dumps(given)) < rows.LARGEST_SEALED - _ROOM_FOR_ID
    except (TypeError, ValueError, RecursionError):
        return False


def is_fallback(item: Any) -> bool:
    return str(id_of(item)).startswith(UNANSWERED_PREFIX)


def id_of(item: Any) -> Any:
    return item.get("id") if isinstance(item, dict) else getattr(item, "id", None)


def kind_of(item: Any) -> Any:
    """A message's type or role."""
    if isinstance(item, dict):
        return item.get("role") or item.get("type")
    return getattr(item, "type", None)


def repaired(state: list[Any], text: str = LOST) -> list[Any]:
    """The list with each tool call answered once, right after it is made, as providers demand."""
    # Each group is a message with its results, and fallback results for calls that have none.
    groups: list[tuple[list[Any], list[Any]]] = []
    # Some providers give every call one id, or number them from 0 in each turn.
    waiting: dict[str, list[tuple[int, Any]]] = {}
    taken_ids: set[str] = set()
    for given in state:
        try:
            message = rows.as_message(given, "an item")
        except ValueError:
            message = None
        if isinstance(message, ToolMessage):
            taken_ids.add(message.id or "")
            # A call without an id takes whichever result no other call claims.
            if calls := waiting.get(message.tool_call_id) or waiting.get(""):
                index, fallback = calls.pop(0)
                groups[index][0].append(given)
                if fallback:
                    groups[index][1].remove(fallback)
            continue
        groups.append(([given], []))
        made: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for call_id, name in _calls(message) if isinstance(message, AIMessage) else ():
            fallback = None
            if name is not None:
                id = unique(f"{UNANSWERED_PREFIX}{id_of(given)}-{call_id}", taken_ids)
                taken_ids.add(id)
                fallback = _result(given, name, content=text, id=id, tool_call_id=call_id)
                groups[-1][1].append(fallback)
            made[call_id].append((len(groups) - 1, fallback))
        waiting |= made
    return [given for kept, fallbacks in groups for given in (*kept, *fallbacks)]


def _result(call: Any, name: str, **fields: Any) -> Any:
    """In the form of its call, as a graph that keeps dicts can use nothing else."""
    if isinstance(call, dict):
        return {"role" if "role" in call else "type": "tool", **fields}
    return ToolMessage(name=name, status="error", **fields)


def _calls(message: AIMessage) -> list[tuple[str, str | None]]:
    """The id and name of each call. One that no tool node would run gets None for its name."""

    def call_id(call: Mapping[str, Any]) -> str:
        return "" if call.get("id") is None else str(call["id"])

    calls: list[tuple[str, str | None]] = [(call_id(c), c["name"]) for c in message.tool_calls]
    calls += [(call_id(call), None) for call in message.invalid_tool_calls]
    content = () if calls or isinstance(message.content, str) else message.content
    blocks = [block for block in content if isinstance(block, dict)]
    return calls + [
        (call_id(b), None) for b in blocks if b.get("type") in ("tool_use", "tool_call")
    ]
