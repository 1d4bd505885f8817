"""An agent stops for approval, and its process ends. Another finds it waiting and resumes it.

The two share only an SQLite file. The transcript goes to Cassandra when CASSANDRA_CONTACT_POINTS
and CASSANDRA_KEYSPACE are set. The model is scripted unless NAPPAI_MODEL names a real one, as
`init_chat_model` takes it.
"""

import multiprocessing
import os
import sys
import tempfile
import uuid

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from langgraph_nappai import (
    CassandraChatMemory,
    CassandraCredential,
    RecentMessagesMiddleware,
    SqliteChatMemory,
    SqliteCheckpointer,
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


def ask(checkpointer, config):
    build_agent(checkpointer).invoke({"messages": [("user", "Please refund order 42.")]}, config)
    thread = checkpointer.get_thread(config["configurable"]["thread_id"])
    print("the process ends while its thread is", thread.status)


def approve(checkpointer, config):
    agent = build_agent(checkpointer)
    for waiting in checkpointer.list_threads(status="interrupted", filter={"user_id": "ana"}):
        [question] = waiting.interrupts
        [action] = question.value["action_requests"]
        print("another process finds it waiting for approval:", action["name"], action["args"])
        approval = {question.id: {"decisions": [{"type": "approve"}]}}
        try:
            checkpointer.answer(agent, waiting, approval, by="staff7")
        except ConnectionError:
            print("approved, but the run failed")

    for failed in checkpointer.list_threads(status="error"):
        print("retrying after:", *failed.errors)
        print(checkpointer.resume(agent, failed)["messages"][-1].text)

    print(agent.invoke({"messages": [("user", "What did I ask?")]}, config)["messages"][-1].text)


def open_memory(path):
    if os.environ.get("CASSANDRA_CONTACT_POINTS", "").strip():
        return CassandraChatMemory(CassandraCredential.from_env())
    return SqliteChatMemory(path)


def work(step, path, thread_id):
    with open_memory(path) as memory, SqliteCheckpointer(path, history=memory) as checkpointer:
        step(checkpointer, {"configurable": {"thread_id": thread_id, "user_id": "ana"}})


def main(path):
    thread_id = uuid.uuid4()
    first = multiprocessing.get_context("spawn").Process(target=work, args=(ask, path, thread_id))
    first.start()
    first.join()
    if first.exitcode:
        sys.exit(first.exitcode)
    work(approve, path, thread_id)
    with open_memory(path) as memory:
        transcript = memory(thread_id).messages
        print(f"{type(memory).__name__} holds", *(message.type for message in transcript))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(os.path.join(folder, "agent.db"))
