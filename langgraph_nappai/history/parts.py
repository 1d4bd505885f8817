"""Replacing the parts of a message that cannot be stored, and keeping the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from langchain_core.messages import BaseMessage

from langgraph_nappai.history.rows import as_json

Check = Callable[[Any], object]  # raises on a value that cannot be stored

OMITTED = "[this part could not be stored]"
_DEEPEST = 32  # a part that is still refused at this depth is replaced whole
_ENCLOSING = 16  # levels that a checkpoint or a row may put around a message


def passes(check: Check, value: Any, depth: int = 0) -> bool:
    for _ in range(depth):
        value = [value]
    try:
        check(value)
    except Exception:
        return False
    return True


def replace_refused(value: Any, check: Check, within: tuple[int, ...] = ()) -> Any:
    """`value`, or a copy with text in place of each innermost part that `check` refuses."""
    if passes(check, value, len(within) + _ENCLOSING):
        return value
    if id(value) in within or len(within) == _DEEPEST:
        return OMITTED

    def inner(part: Any) -> Any:
        return replace_refused(part, check, (*within, id(value)))

    if isinstance(value, BaseMessage):
        return value.model_copy(update={name: inner(part) for name, part in value})
    if isinstance(value, dict):
        return {
            key if passes(check, {key: None}) else ascii(key): inner(part)
            for key, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [inner(part) for part in value]
    if isinstance(value, str) or (isinstance(value, int) and passes(str, value)):
        return str(value).encode(errors="replace").decode()
    return OMITTED


def shortened(message: BaseMessage, limit: int) -> BaseMessage:
    """A copy of under `limit` bytes of JSON. The largest parts go, and text keeps its beginning."""
    data = message.model_dump()
    cap = limit
    while (cap := cap // 2) >= 1024:
        fields = {name: _cut(part, cap) for name, part in data.items() if name != "content"}
        content = message.content
        if isinstance(content, str) or cap < 2048:  # the last resort is the text of all blocks
            fields["content"] = _cut_text(message.text, limit // 16 if cap < 2048 else cap)
        else:
            fields["content"] = [_cut_block(block, cap) for block in data["content"]]
        if _size(fields) < limit:
            break
    return message.model_copy(update=fields)


def _cut_block(block: Any, cap: int) -> Any:
    if _size(block) <= cap:
        return block
    if isinstance(block, str):
        return _cut_text(block, cap)
    if "tool" in str(block.get("type")):
        return _cut(block, cap)
    # A provider would reject an image or a file whose data is a note.
    text = block.get("text")
    return {"type": "text", "text": _cut_text(text, cap) if isinstance(text, str) else OMITTED}


def _cut_text(text: str, cap: int) -> str:
    return text if len(text) <= cap else f"{text[:cap]} {OMITTED}"


def _cut(value: Any, cap: int) -> Any:
    if _size(value) <= cap:
        return value
    smaller: Any = OMITTED
    if isinstance(value, dict):
        smaller = {key: _cut(part, cap) for key, part in value.items()}
    elif isinstance(value, list | tuple):
        smaller = [_cut(part, cap) for part in value]
    return smaller if _size(smaller) <= cap else type(smaller)()


def _size(value: Any) -> int:
    try:
        return len(as_json(value))
    except (TypeError, ValueError):
        return len(ascii(value))
