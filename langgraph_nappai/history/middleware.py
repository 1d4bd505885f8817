"""Nappai's tip for `create_agent`: show the model only the last few messages."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse

from langgraph_nappai.core import inputs
from langgraph_nappai.history.window import recent_messages


class RecentMessagesMiddleware(AgentMiddleware[Any, Any]):
    """Send the model the last `n` messages, from a human one on, and a leading system message.

    State and transcript keep everything.
    """

    def __init__(self, n: inputs.Count = 10) -> None:
        super().__init__()
        self._n = inputs.count(n, "n")

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(self._windowed(request))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await handler(self._windowed(request))

    def _windowed(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        window = recent_messages(request.messages, self._n, include_system=True, start_on="human")
        return request.override(messages=window)
