"""What a message holds, whichever provider wrote it."""

from __future__ import annotations

import base64
import binascii
from typing import Any

from langchain_core.messages import BaseMessage

_RASTER = ("image/png", "image/jpeg", "image/gif", "image/webp")  # an SVG can hold a script
_MOST_BLOCKS = 20


def blocks_of(message: BaseMessage) -> list[Any]:
    """LangChain's standard blocks. Those past a limit are shown as one value."""
    blocks: list[Any] = [*message.content_blocks, *getattr(message, "invalid_tool_calls", ())]
    rest = blocks[_MOST_BLOCKS:]
    return blocks[:_MOST_BLOCKS] + ([{"type": "more", "blocks": rest}] if rest else [])


def is_picture(block: Any) -> bool:
    """An image that is only an address is never fetched."""
    return bool(block.get("mime_type") in _RASTER and isinstance(block.get("base64"), str))


def picture(block: Any) -> tuple[bytes, str]:
    try:
        return base64.b64decode(block["base64"]), block["mime_type"]
    except binascii.Error:
        raise ValueError("this image is not valid base64") from None
