"""`history=` on LangChain's own Redis and Postgres chat histories, against real servers."""

import subprocess
import uuid

import psycopg
import pytest
from langchain_community import chat_message_histories as community
from langchain_core.messages import RemoveMessage
from langchain_postgres import PostgresChatMessageHistory

from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import texts, thread
from tests.support.model import Shop, approval
from tests.support.postgres import Postgres
from tests.support.programs import listening
from tests.support.server import free_port

ONE, TWO = ["one", "re: one"], ["two", "re: two"]
REFUND = ["refund", "calling refund", "refunded", "re: refunded"]


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with listening(command, port, cwd=tmp_path_factory.mktemp("redis"), stdout=subprocess.DEVNULL):
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def postgres_url():
    with Postgres() as server:
        yield server.url


@pytest.fixture(params=["redis", "postgres", "community postgres"])
async def history(request):
    """The function to pass as `history=`."""
    if request.param == "redis":
        url = request.getfixturevalue("redis_url")
        yield lambda session_id: community.RedisChatMessageHistory(session_id, url)
    elif request.param == "community postgres":
        url = request.getfixturevalue("postgres_url")
        yield lambda session_id: community.PostgresChatMessageHistory(session_id, url)
    else:
        url = request.getfixturevalue("postgres_url")
        async with await psycopg.AsyncConnection.connect(url, autocommit=True) as awaiting:
            with psycopg.connect(url, autocommit=True) as blocking:
                PostgresChatMessageHistory.create_tables(blocking, "chats")
                both = {"sync_connection": blocking, "async_connection": awaiting}
                yield lambda session_id: PostgresChatMessageHistory("chats", session_id, **both)


@pytest.fixture
def session():
    return str(uuid.uuid4())  # langchain-postgres takes no other id


@pytest.fixture(params=["sync", "async"])
def send(request, session):
    async def call(graph, given):
        given = {"messages": [("user", given)]} if isinstance(given, str) else given
        if request.param == "async":
            return texts((await graph.ainvoke(given, thread(session)))["messages"])
        return texts(graph.invoke(given, thread(session))["messages"])

    return call


async def test_a_chat_with_an_approval_is_kept_and_comes_back(make_saver, history, session, send):
    agent = Shop().agent(saver := make_saver(history=history))
    await send(agent, "one")
    await send(agent, "refund")
    assert texts(history(session).messages) == [*ONE, *REFUND[:2]]
    await send(agent, approval(saver.get_thread(session)))
    assert texts(history(session).messages) == [*ONE, *REFUND]
    restarted = Shop().agent(InMemoryCheckpointer(history=history))
    assert await send(restarted, "two") == texts(history(session).messages) == [*ONE, *REFUND, *TWO]


async def test_changes_from_outside_and_a_delete(make_saver, history, session, send):
    agent = Shop().agent(saver := make_saver(history=history))
    await send(agent, "one")
    history(session).add_ai_message("a note")
    assert await send(agent, "two") == texts(history(session).messages) == [*ONE, "a note", *TWO]
    await saver.adelete_thread(session)
    assert history(session).messages == []


async def test_a_trimmed_message_stays_in_the_transcript_only(make_worker, history, session, send):
    agent = Shop().agent(make_worker(history=history))
    await send(agent, "one")
    first = agent.get_state(thread(session)).values["messages"][0]
    agent.update_state(thread(session), {"messages": [RemoveMessage(first.id)]}, "model")
    assert await send(Shop().agent(make_worker(history=history)), "two") == ["re: one", *TWO]
    assert texts(history(session).messages) == [*ONE, *TWO]


async def test_postgres_with_only_an_async_connection(make_saver, postgres_url, session):
    async with await psycopg.AsyncConnection.connect(postgres_url, autocommit=True) as connection:
        await PostgresChatMessageHistory.acreate_tables(connection, "chats")

        def history(id):
            return PostgresChatMessageHistory("chats", id, async_connection=connection)

        for text in ("one", "two"):
            async with make_saver(history=history) as saver:
                await Shop().agent(saver).ainvoke({"messages": [("user", text)]}, thread(session))
        assert texts(await history(session).aget_messages()) == [*ONE, *TWO]
