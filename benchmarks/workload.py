"""The support chat: each turn is one `invoke` that adds four messages of seeded random words."""

import random
import string
import time
import uuid
from functools import partial
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import END, START, StateGraph, add_messages

from benchmarks.report import timed
from tests.support.graphs import thread

_letters = random.Random(0)
WORDS = [
    "".join(_letters.choices(string.ascii_lowercase, k=_letters.randint(2, 9))) for _ in range(5000)
]
Saver = BaseCheckpointSaver[Any]


def new_id() -> str:
    return uuid.uuid4().hex


def words(rng: random.Random, length: int) -> str:
    return " ".join(rng.choices(WORDS, k=length // 3))[:length]


def turn_messages(turn: int) -> list[BaseMessage]:
    rng = random.Random(turn)

    def from_model(id: str, content: str, calls: list[dict[str, Any]]) -> AIMessage:
        return AIMessage(
            content,
            id=id,
            tool_calls=calls,
            usage_metadata={"input_tokens": 900, "output_tokens": 100, "total_tokens": 1000},
            response_metadata={"model_name": "a-chat-model", "finish_reason": "stop"},
        )

    call = {"name": "search", "args": {"query": words(rng, 40)}, "id": f"call-{turn}"}
    return [
        HumanMessage(words(rng, 150), id=f"{turn}-0"),
        from_model(f"{turn}-1", "", [call]),
        ToolMessage(words(rng, 1500), tool_call_id=f"call-{turn}", name="search", id=f"{turn}-2"),
        from_model(f"{turn}-3", words(rng, 600), []),
    ]


class SupportChat:
    def __init__(
        self, saver: Saver, turns: int, channel: Any = add_messages, node_time: float = 0
    ) -> None:
        self.script = script = [turn_messages(turn) for turn in range(turns)]

        def next_message(state: Any) -> dict[str, Any]:
            if node_time:
                time.sleep(node_time)
            turn, position = divmod(len(state["messages"]), 4)
            return {"messages": [script[turn][position]]}

        builder = StateGraph(TypedDict("State", {"messages": Annotated[list, channel]}))
        builder.add_node("model", next_message).add_node("tools", next_message)
        builder.add_edge(START, "model").add_edge("tools", "model")
        builder.add_conditional_edges(
            "model", lambda state: "tools" if state["messages"][-1].tool_calls else END
        )
        self.graph = builder.compile(checkpointer=saver)

    def turn(self, number: int, thread_id: str, **options: Any) -> None:
        self.graph.invoke({"messages": self.script[number][:1]}, thread(thread_id), **options)

    def run(self, thread_id: str) -> list[float]:
        """The seconds that each turn took."""
        return [timed(partial(self.turn, n, thread_id)) for n in range(len(self.script))]

    async def arun(self, thread_id: str) -> None:
        for turn in self.script:
            state = await self.graph.ainvoke({"messages": turn[:1]}, thread(thread_id))
        assert len(state["messages"]) == 4 * len(self.script), "the saver lost messages"
