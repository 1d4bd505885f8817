"""The agent of chat_service.py. Its model is scripted unless NAPPAI_MODEL names a real one."""

import logging
import os
import re
import uuid

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain.tools import ToolRuntime
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from langgraph_nappai import RecentMessagesMiddleware

logger = logging.getLogger("uvicorn.error")


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return generate_from_stream(self._stream(messages))

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        last = messages[-1]
        if last.type == "human" and (order := re.search(r"refund\D*(\d+)", last.text, re.I)):
            call = {"name": "refund", "args": {"order": int(order[1])}, "id": str(uuid.uuid4())}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_calls=[call]))
            return
        said = " / ".join(message.text for message in messages if message.type == "human")
        for word in re.findall(
            r"\S+\s*", last.text if last.type == "tool" else f"You said: {said}"
        ):
            yield ChatGenerationChunk(message=AIMessageChunk(word))


def pay(order, idempotency_key):
    logger.info("paying for order %s under the key %s", order, idempotency_key)


def refund(order: int, runtime: ToolRuntime) -> str:
    """Refund an order."""
    # A tool runs again if its worker dies in it. The call's id lets the bank see the repeat.
    pay(order, idempotency_key=runtime.tool_call_id)
    return f"Order {order} is refunded."


def make_agent(checkpointer):
    model = os.environ.get("NAPPAI_MODEL", "").strip()
    return create_agent(
        init_chat_model(model) if model else ScriptedModel(),
        tools=[refund],
        middleware=[HumanInTheLoopMiddleware({"refund": True}), RecentMessagesMiddleware(10)],
        checkpointer=checkpointer,
    )
