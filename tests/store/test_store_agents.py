"""The store under the libraries that people use it through."""

import json

import pytest
from langchain.agents import create_agent

from tests.support.embeddings import index
from tests.support.graphs import thread
from tests.support.model import calling


def results(state):
    return [message.text for message in state["messages"] if message.type == "tool"]


def test_a_deep_agents_files_outlive_its_thread(worker, on_cassandra):
    deepagents = pytest.importorskip("deepagents")

    def run(name, *calls):
        store = worker(index=None)
        backend = deepagents.backends.StoreBackend(namespace=lambda runtime: ("files", "ana"))
        agent = deepagents.create_deep_agent(
            calling(*calls), backend=backend, store=store, checkpointer=on_cassandra.saver()
        )
        return results(agent.invoke({"messages": ["go"]}, thread(name)))

    files = deepagents.backends.StoreBackend(store=worker(), namespace=lambda _: ("files", "ana"))
    files.upload_files([(f"/old/{n:03}.txt", b"filler") for n in range(230)])
    run("one", ("write_file", {"file_path": "/notes.md", "content": "likes tea\n"}))
    edit = {"file_path": "/notes.md", "old_string": "tea", "new_string": "coffee"}
    _, read, grep, listed = run(
        "two",
        ("edit_file", edit),
        ("read_file", {"file_path": "/notes.md"}),
        ("grep", {"pattern": "coffee"}),
        ("ls", {"path": "/old"}),
    )
    assert "likes coffee" in read
    assert "/notes.md" in grep
    assert [listed.count(f"/old/{n:03}.txt") for n in range(230)] == [1] * 230


@pytest.mark.parametrize("is_async", [False, True])
async def test_langmems_tools_remember_search_and_forget(worker, is_async):
    langmem = pytest.importorskip("langmem")
    namespace = ("memories", "{user_id}")
    tools = [
        langmem.create_manage_memory_tool(namespace),
        langmem.create_search_memory_tool(namespace),
    ]

    async def run(user, *calls):
        store = worker(index=index(fields=["content"]), ttl={"default_ttl": 60})
        agent = create_agent(calling(*calls), tools, store=store)
        given = ({"messages": ["go"]}, {"configurable": {"user_id": user}})
        return results(await agent.ainvoke(*given) if is_async else agent.invoke(*given))

    async def search(user):
        return json.loads((await run(user, ("search_memory", {"query": "b"})))[0])

    await run("ana", *(("manage_memory", {"content": text}) for text in ("aaa", "bbb", "abb")))
    found = await search("ana")
    assert [one["value"]["content"] for one in found] == ["bbb", "abb", "aaa"]
    assert await search("bo") == []
    await run("ana", ("manage_memory", {"action": "delete", "id": found[0]["key"]}))
    assert [one["value"]["content"] for one in await search("ana")] == ["abb", "aaa"]
