"""examples/langgraph_dev under the real `langgraph dev`, driven through LangGraph's SDK."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from langgraph_sdk import get_sync_client

from langgraph_nappai import CassandraChatMemory, CassandraCheckpointer, CassandraStore
from tests.support.graphs import echo_graph, texts, thread
from tests.support.programs import listening
from tests.support.server import free_port
from tests.support.tables import scratch_keyspace

EXAMPLE = Path(__file__).parents[2] / "examples/langgraph_dev"
OFFLINE = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
}
ANA = {"configurable": {"user_id": "ana", "api_key": "hunter2"}}
DEEP_AGENT = """
from deepagents import create_deep_agent
from tests.support.model import Shop
graph = create_deep_agent(Shop().model(), Shop().tools(), interrupt_on={"refund": True})
"""


@pytest.fixture(scope="module")
def keyspace(cassandra):
    with scratch_keyspace(cassandra.credential) as made:
        yield made


@pytest.fixture(scope="module")
def server(keyspace, tmp_path_factory):
    """Starts the example, with a deep agent added, and gives a client."""
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("dev") / "example")
    settings = json.loads((folder / "langgraph.json").read_text())
    settings["graphs"]["deep"] = "./deep.py:graph"
    (folder / "langgraph.json").write_text(json.dumps(settings))
    (folder / "deep.py").write_text(DEEP_AGENT)
    environment = os.environ | keyspace.environment() | OFFLINE
    environment["PYTHONPATH"] = str(EXAMPLE.parents[1])

    @contextlib.contextmanager
    def started():
        port = free_port()
        command = [
            Path(sys.executable).with_name("langgraph"),
            "dev",
            "--no-browser",
            "--no-reload",
        ]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        with (
            listening(command, port, cwd=folder, env=environment),
            get_sync_client(url=f"http://127.0.0.1:{port}", api_key=None) as client,
        ):
            yield client

    return started


def said(values):
    return [message["content"] for message in values["messages"]]


def test_a_run_is_interrupted_and_resumed_after_a_restart(server, keyspace):
    def say(thread_id, text, graph="support"):
        given = {"messages": [{"role": "user", "content": text}]}
        return client.runs.wait(thread_id, graph, input=given, config=ANA)

    memory = CassandraChatMemory(keyspace.session, keyspace.name)
    saver = CassandraCheckpointer(keyspace.session, keyspace.name, history=memory)
    with server() as client:
        id, deep = (client.threads.create()["thread_id"] for _ in range(2))
        assert said(say(id, "Hi")) == ["Hi", "Refunds so far: 0."]
        assert say(id, "Refund 42")["__interrupt__"][0]["value"] == "Approve this? Refund 42"
        say(deep, "one", "deep")
        say(deep, "refund", "deep")
    waiting = saver.list_threads(status="interrupted", filter={"user_id": "ana"})
    assert [one.thread_id for one in waiting] == [deep, id]

    with server() as client:
        assert client.threads.get_state(id)["next"] == ["support"]
        chat = ["Hi", "Refunds so far: 0.", "Refund 42", "Refunded."]
        assert said(client.runs.wait(id, "support", command={"resume": "yes"}, config=ANA)) == chat
        assert texts(memory(id).messages) == chat
        history = client.threads.get_history(id)
        assert [step["metadata"]["step"] for step in history] == [4, 3, 2, 1, 0, -1]
        assert "hunter2" not in repr([one.metadata for one in saver.list(None)])

        approve = {"resume": {"decisions": [{"type": "approve"}]}}
        refund = ["one", "re: one", "refund", "calling refund", "refunded", "re: refunded"]
        assert said(client.runs.wait(deep, "deep", command=approve)) == refund
        assert (
            texts(memory(deep).messages) == said(client.threads.get_state(deep)["values"]) == refund
        )

        saver.prune([deep])
        assert said(say(deep, "two", "deep")) == [*refund, "two", "re: two"]
        begun = client.threads.create()["thread_id"]
        echo_graph(saver).invoke({"messages": [("user", "one")]}, thread(begun))
        assert said(say(begun, "Hi"))[:3] == ["one", "re: one", "Hi"]
        saver.prune([begun], strategy="delete")
        assert said(say(begun, "again"))[::2] == ["one", "Hi", "again"]

        assert saver.get_thread(deep).metadata["user_id"] == "ana"  # though its resume named no one

        assert said(say(client.threads.create()["thread_id"], "Hi"))[-1] == "Refunds so far: 1."
        [item] = client.store.search_items(["refunds", "ana"])["items"]
        with CassandraStore(keyspace.session, keyspace.name) as store:
            assert store.get(("refunds", "ana"), item["key"]).value == {"request": "Refund 42"}

        copy = client.threads.copy(id)["thread_id"]
        client.threads.delete(id)
        assert (saver.get_thread(id), memory(id).messages) == (None, [])
        assert said(say(copy, "Hi")) == [*chat, "Hi", "Refunds so far: 1."]
    saver.close()
    memory.close()
