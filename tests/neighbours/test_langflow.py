"""The components in real flows, each saved as JSON and built anew for every run."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
from cassandra.cluster import Cluster
from lfx.components.input_output import ChatInput, ChatOutput, TextInputComponent
from lfx.components.models_and_agents.memory import MemoryComponent
from lfx.extension import load_installed_extensions
from lfx.graph import Graph
from lfx.load import aload_flow_from_json
from lfx.schema.data import Data
from lfx.schema.dataframe import DataFrame

from langgraph_nappai import CassandraChatMemory, __version__
from langgraph_nappai.langflow import shared
from langgraph_nappai.langflow.components.cassandra_chat_memory import CassandraChatMemoryComponent
from langgraph_nappai.langflow.components.in_memory_checkpointer import (
    InMemoryCheckpointerComponent,
)
from tests.support.graphs import texts


def saved(start, end):
    return Graph(start, end).dumps()


async def run(flow, text="", session_id=None):
    """The texts that the flow's Chat Outputs show, and the graph that ran."""
    graph = await aload_flow_from_json(json.loads(flow))
    [ran] = await graph.arun([{"input_value": text}], types=["chat"], session_id=session_id)
    return [output.results["message"].text for output in ran.outputs], graph


def test_langflow_finds_the_components_once_the_package_is_installed():
    [found] = [one for one in load_installed_extensions() if one.extension_id == "langgraph-nappai"]
    assert (found.errors, found.extension_version) == ([], __version__)
    assert sorted(component.klass.display_name for component in found.components) == [
        "Cassandra Chat Memory",
        "In-Memory Checkpointer",
    ]


@pytest.fixture
def table(prefix):
    yield f"{prefix}_chat"
    while shared._memories:
        shared._memories.popitem()[1].close()


@pytest.fixture
def memory_node(cassandra, table):
    fields = {
        "database_ref": f" {cassandra.environment()['CASSANDRA_CONTACT_POINTS']} ",
        "keyspace": cassandra.name.upper(),
        "table_name": table,
        "cluster_kwargs": {"load_balancing_policy": "TokenAwarePolicy", "": ""},
    }
    return lambda **more: CassandraChatMemoryComponent().set(**fields | more)


def wired(text):
    """A run replaces a Session ID that is typed in with its own, but not one that is wired."""
    return TextInputComponent().set(input_value=text).text_response


def storing(memory, message, **fields):
    history = MemoryComponent()
    [output] = history.update_outputs({}, "mode", "Store")["outputs"]
    history.outputs.append(output)
    history._outputs_map[output.name] = output
    fields["sender"] = "User"
    return history.set(mode="Store", message=message, memory=memory.build_message_history, **fields)


def retrieving(memory, **fields):
    history = MemoryComponent().set(memory=memory.build_message_history, **fields)
    return saved(memory, ChatOutput().set(input_value=history.retrieve_messages_as_text))


async def test_message_history_keeps_two_sessions_apart_on_one_connection(
    memory_node, cassandra, table, monkeypatch
):
    connections, connect = [], Cluster.connect
    monkeypatch.setattr(
        Cluster, "connect", lambda *a, **k: connections.append(1) or connect(*a, **k)
    )
    said = ChatInput()
    history = storing(memory_node(), said.message_response)
    store = saved(said, ChatOutput().set(input_value=history.store_message))
    for session, text in [("ana", "Hola"), ("bo", "Hi"), ("ana", "Adiós")]:
        await run(store, text, session)
    retrieve = retrieving(memory_node())
    assert (await run(retrieve, session_id="ana"))[0] == ["User: Hola\nUser: Adiós"]
    assert (await run(retrieve, session_id="bo"))[0] == ["User: Hi"]
    assert len(connections) == 1
    with CassandraChatMemory(cassandra.session, cassandra.name, table) as direct:
        assert texts(direct("ana").messages) == ["Hola", "Adiós"]


async def test_two_message_histories_in_one_flow_share_a_memory(memory_node):
    memory, graph = memory_node(), Graph()
    for session in ("ana", "bo"):
        history = storing(memory, wired(f"from {session}"), session_id=wired(session))
        graph.add_component(ChatOutput().set(input_value=history.store_message))
    graph.prepare()
    assert sorted((await run(graph.dumps()))[0]) == ["from ana", "from bo"]


async def test_the_memorys_own_session_serves_when_no_other_is_named(memory_node):
    memory_node(session_id="7").build_message_history().add_user_message("mine")
    assert (await run(retrieving(memory_node(session_id=wired(" 7 ")))))[0] == ["User: mine"]


def test_a_wrong_field_is_named_and_no_secret_shows(memory_node):
    node = memory_node(username="app", token="hunter2", cluster_kwargs={"timeout": 3})
    with pytest.raises(ValueError, match="timeout") as caught:
        node.build_message_history()
    history = node.set(cluster_kwargs={}).build_message_history()
    assert "hunter2" not in f"{caught.value} {vars(history)} {shared._memories}"


@pytest.fixture(autouse=True)
def no_states():
    yield
    shared.checkpointer.clear_all(shared=True)
    shared.checkpointer.delete_threads(["ana", "bo"])


async def operate(operation, key, text="", session="bo", **fields):
    """Runs a flow in which three outputs are wired, and returns them."""
    said, graph = ChatInput(), Graph()
    node = InMemoryCheckpointerComponent(_id="box").set(
        operation=operation, checkpoint_key=key, state=said.message_response, **fields
    )
    for output in ("saved_checkpoint", "operation_status", "updated_metadata"):
        graph.add_component(ChatOutput().set(input_value=getattr(node, f"build_{output}")))
    graph.prepare()
    outputs = (await run(graph.dumps(), text, session))[1].get_vertex("box").built_object
    return (
        outputs["operation_status"].text,
        outputs["saved_checkpoint"].data["execution_context"],
        outputs["updated_metadata"].data,
    )


async def test_a_state_outlasts_the_run_that_saved_it():
    status, state, metadata = await operate("Save", " step1 ", "draft", metadata={"cycle": 3})
    assert (status, state, metadata["cycle"], metadata["version"]) == ("saved", "draft", 3, "1.0")
    assert await operate("Load", "step1") == ("loaded", "draft", metadata)
    assert (await operate("Clear", "step1"))[0] == "success"
    status, state, metadata = await operate("Load", "step1")
    assert (status, state) == ("error", None)
    assert "step1" in metadata["error"]


async def test_a_blank_key_is_made_up_and_a_scope_keeps_keys_apart():
    key = (await operate("Save", "", "one"))[2]["checkpoint_key"]
    assert shared.checkpointer.list_keys(thread_id="bo") == [key]
    assert (await operate("Load", key, session="cy"))[0] == "error"
    await operate("Save", key, "two", scope="ana")
    assert (await operate("Load", key))[1] == "one"
    assert (await operate("Load", key, scope=" ana "))[1] == "two"


@pytest.mark.parametrize(
    ("state", "plain"), [(Data(data={"step": 2}), {"step": 2}), (DataFrame([{"n": 1}]), [{"n": 1}])]
)
def test_kinds_of_state_and_the_checkpointer_output(state, plain):
    node = InMemoryCheckpointerComponent().set(checkpoint_key="k", state=state)
    assert node.build_checkpointer().load("k").state == plain
    with pytest.raises(ValueError, match="State is not connected"):
        InMemoryCheckpointerComponent().set(checkpoint_key="k").build_operation_status()
    assert shared.checkpointer.load("k").state == plain


def test_the_lfx_command_runs_the_sample_flow():
    flow = Path(__file__).parents[2] / "examples/langflow/save_a_draft.json"
    code = Path(inspect.getfile(InMemoryCheckpointerComponent)).read_text()
    assert json.dumps(code) in flow.read_text(), "run examples/langflow/make_flow.py"
    command = [Path(sys.executable).with_name("lfx"), "run", flow, "draft", "--format", "text"]
    assert subprocess.check_output(command, text=True).split()[-1] == "saved"
