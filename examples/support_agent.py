"""An agent stops for approval, is found waiting, resumes, fails, resumes again, and is restarted.

The transcript is kept in RAM, or on Cassandra when CASSANDRA_CONTACT_POINTS and
CASSANDRA_KEYSPACE are set. The model is scripted unless NAPPAI_MODEL names a real one, as
`init_chat_model` takes it.
"""

import os
import uuid

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.types import Command

from langgraph_nappai import (
    CassandraChatMemory,
    CassandraCredential,
    InMemoryChatMemory,
    InMemoryCheckpointer,
    RecentMessagesMiddleware,
)


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        last = messages[-1]
        if last.type == "tool":
            reply = AIMessage(f"Done: {last.content}.")
        elif "refund" in last.content:
            reply = AIMessage("", tool_calls=[{"name": "refund", "args": {"order": 42}, "id": "1"}])
        else:
            first = next(message for message in messages if message.type == "human")
            reply = AIMessage(f"You asked: {first.content}")
        return ChatResult(generations=[ChatGeneration(message=reply)])


outages = [ConnectionError("the bank did not answer")]


def refund(order: int) -> str:
    """Refund an order."""
    if outages:
        raise outages.pop()
    return f"order {order} is refunded"


def build_agent(checkpointer):
    name = os.environ.get("NAPPAI_MODEL", "").strip()
    return create_agent(
        init_chat_model(name) if name else ScriptedModel(),
        tools=[refund],
        middleware=[HumanInTheLoopMiddleware({"refund": True}), RecentMessagesMiddleware(10)],
        checkpointer=checkpointer,
    )


def main(memory):
    config = {"configurable": {"thread_id": uuid.uuid4(), "user_id": "ana"}}

    with InMemoryCheckpointer(history=memory) as checkpointer:
        agent = build_agent(checkpointer)
        agent.invoke({"messages": [("user", "Please refund order 42.")]}, config)

        for waiting in checkpointer.list_threads(status="interrupted", filter={"user_id": "ana"}):
            [question] = waiting.interrupts
            [action] = question.value["action_requests"]
            print("waiting for approval:", action["name"], action["args"])
            approval = Command(resume={question.id: {"decisions": [{"type": "approve"}]}})
            with checkpointer.lock(waiting.thread_id) as now:
                if now == waiting:  # nobody answered meanwhile
                    try:
                        agent.invoke(approval, waiting.config)
                    except ConnectionError:
                        print("approved, but the run failed")

        for failed in checkpointer.list_threads(status="error"):
            print("retrying after:", *failed.errors)
            print(agent.invoke(None, failed.config)["messages"][-1].text)

    with InMemoryCheckpointer(history=memory) as restarted:
        result = build_agent(restarted).invoke({"messages": [("user", "What did I ask?")]}, config)
        print("after a restart:", result["messages"][-1].text)
        transcript = memory(config["configurable"]["thread_id"]).messages
        print(f"{type(memory).__name__} holds", *(message.type for message in transcript))


if __name__ == "__main__":
    on_cassandra = os.environ.get("CASSANDRA_CONTACT_POINTS", "").strip()
    memory = (
        CassandraChatMemory(CassandraCredential.from_env())
        if on_cassandra
        else InMemoryChatMemory()
    )
    with memory:
        main(memory)
