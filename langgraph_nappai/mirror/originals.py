"""The graph's own messages, which the transcript's copies must not replace."""

from __future__ import annotations

import json
from typing import Any

from langgraph_nappai.history import parts, rows
from langgraph_nappai.history.backend import Row
from langgraph_nappai.mirror.items import NO_ID, Item, digest, node_of


class Originals:
    """A row stands for one of these, unless someone has edited it to say something else."""

    def __init__(self, items: list[Item], messages: list[Any]) -> None:
        self._unused = {item.key: (item, one) for item, one in zip(items, messages, strict=True)}

    def take(self, key: str, row: Row) -> tuple[str, Any]:
        """The key and the message that the state has for this row. Else `key`, and None."""
        if key in self._unused:
            candidates = [key]
        else:  # the key of one without an id follows from its row, which may have had less in it
            candidates = (
                [k for k in self._unused if k.startswith(NO_ID)] if key.startswith(NO_ID) else []
            )
        for name in candidates:
            item, message = self._unused[name]
            if item.digest == digest(row.body) or _is_copy(row.body, item, name == key):
                del self._unused[name]
                return name, message
        return key, None

    def of_unreadable(self, row: Row) -> Row | None:
        """The row as it should be, if the state has its message."""
        if rows.is_by_graph(row.id):
            for item, _ in self._unused.values():
                if node_of(item.key) == row.id.node:
                    return row._replace(body=item.body)
        return None


def _is_copy(body: str, item: Item, has_its_id: bool) -> bool:
    copy, own = (json.loads(one).get("data", {}) | {"id": None} for one in (body, item.body))
    if copy == own:  # release 0.2 kept only the readable form
        return True
    is_poorer = rows.PLACEHOLDER in body or parts.OMITTED in body
    same_call = copy.get("tool_call_id") and copy["tool_call_id"] == own.get("tool_call_id")
    return is_poorer and bool(has_its_id or same_call or copy.get("content") == own["content"])
