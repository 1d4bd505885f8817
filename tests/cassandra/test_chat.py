"""The chat memory's table, and what it sends there."""

import uuid

import pytest
from cassandra.cluster import Session
from langchain_community.chat_message_histories import CassandraChatMessageHistory
from langchain_core.messages import AIMessage, HumanMessage

from langgraph_nappai import InMemoryCheckpointer, UnreadableMessageError
from tests.support.graphs import echo_graph, plain, texts, thread
from tests.support.messages import EVERY_KIND, photo
from tests.support.tables import watching

TURN = [HumanMessage("q"), AIMessage("call"), AIMessage("result"), AIMessage("a")]


@pytest.mark.parametrize("creator", ["ours", "theirs"])
def test_the_community_history_and_ours_share_a_table(on_cassandra, cassandra, creator):
    name = f"{on_cassandra.prefix()}_Made_By_{creator}"
    ours = on_cassandra.memory(f" {name} ")("s")
    if creator == "ours":
        ours.clear()
    theirs = CassandraChatMessageHistory("s", cassandra.session, cassandra.name, name)
    for writer in (ours, theirs, ours, theirs):
        writer.add_messages(EVERY_KIND)
    assert plain(ours.messages) == plain(theirs.messages) == plain(EVERY_KIND * 4)
    bodies = [row.body_blob for row in cassandra.rows(name.lower())]
    assert bodies[: len(EVERY_KIND)] == bodies[-len(EVERY_KIND) :]
    for clearer, writer in [(theirs, ours), (ours, theirs)]:
        clearer.clear()
        writer.add_user_message("anew")
        assert texts(ours.messages) == texts(theirs.messages) == ["anew"]


def test_a_large_message_leaves_a_row_that_others_can_read(on_cassandra, cassandra):
    name = f"{on_cassandra.prefix()}_chat"
    ours = on_cassandra.memory(name, ttl=1000)("s")
    large = [
        HumanMessage([{"type": "text", "text": "this?"}, photo(6_000_000)]),
        AIMessage("ñ" * 900_000, additional_kwargs={"signature": b"\xff"}),
    ]
    ours.add_messages(large)
    assert ours.messages == large
    question, answer = CassandraChatMessageHistory(
        "s", cassandra.session, cassandra.name, name
    ).messages
    assert (question.text[:5], answer.text[:1000]) == ("this?", "ñ" * 1000)
    assert all(len(row.body_blob) < 5_000_000 for row in cassandra.rows(name))
    marks = f"SELECT TTL(body_blob) FROM {cassandra.name}.{name}_marks WHERE partition_id = 's'"
    assert {900 < ttl < 1100 for (ttl,) in cassandra.session.execute(marks)} == {True}
    format_1_reads = f"{marks} AND row_id > 00000000-0000-1000-8000-000000000000"
    assert list(cassandra.session.execute(format_1_reads)) == []
    ours.clear()
    assert not any(row.body_blob for row in cassandra.rows(f"{name}_marks"))


def test_an_edit_erases_the_pieces_of_a_large_message(on_cassandra, cassandra):
    name = f"{on_cassandra.prefix()}_chat"
    graph = echo_graph(InMemoryCheckpointer(history=on_cassandra.memory(name)))
    large = HumanMessage([photo(5_000_000)], id="1")
    graph.invoke({"messages": [large, HumanMessage("one")]}, thread())
    assert any("AAAAAAAA" in row.body_blob for row in cassandra.rows(f"{name}_marks"))
    graph.update_state(thread(), {"messages": [HumanMessage("redacted", id="1")]}, "answer")
    assert not any("AAAAAAAA" in row.body_blob for row in cassandra.rows(f"{name}_marks"))


def test_a_short_page_is_not_the_end(on_cassandra, monkeypatch):
    history, execute = on_cassandra.memory()("s"), Session.execute_async
    history.add_messages(TURN * 5)

    def with_short_pages(session, query, *args, **kwargs):
        query.fetch_size = 3
        return execute(session, query, *args, **kwargs)

    monkeypatch.setattr(Session, "execute_async", with_short_pages)
    assert (history.recent(12), history.messages) == (TURN * 3, TURN * 5)


def test_pages_shrink_where_messages_are_large(on_cassandra):
    history = on_cassandra.memory()("s")
    history.add_messages([HumanMessage("x" * 45_000)] * 220)
    with watching() as requests:
        assert len(history.messages) == 220
    assert max(request.received for request in requests) < 5_000_000


def test_a_turn_is_one_write_and_the_last_ten_are_ten_rows(on_cassandra):
    memory = on_cassandra.memory()
    memory("s").add_messages(TURN * 250)
    with watching() as requests:
        history = memory("s")
        assert requests == []
        history.recent(10)
        history.add_messages(TURN)
    read, write = requests
    assert (len(read.rows), write.cql) == (10, "BATCH")
    with watching() as requests:
        memory("s").add_messages(TURN)
    newest, write = requests
    assert (newest.received, write.cql) == (16, "BATCH")


@pytest.mark.parametrize("body", ["not json", '{"type": "whisper", "data": {}}', None])
def test_an_unreadable_row_is_named_and_can_be_skipped(on_cassandra, cassandra, body, caplog):
    name, bad = f"{on_cassandra.prefix()}_chat", uuid.uuid1()
    memory = on_cassandra.memory(name)
    memory("s").add_messages(TURN)
    insert = (
        f"INSERT INTO {cassandra.name}.{name} (partition_id, row_id, body_blob) VALUES (%s, %s, %s)"
    )
    cassandra.session.execute(insert, ("s", bad, body))
    with pytest.raises(UnreadableMessageError, match=f"row {bad} of session 's'"):
        _ = memory("s").messages
    lenient = on_cassandra.memory(name, skip_unreadable="true")("s")
    assert lenient.messages == lenient.recent(10) == TURN
    assert str(bad) in caplog.text


async def test_sessions_are_listed_a_page_at_a_time(on_cassandra):
    memory = on_cassandra.memory()
    for number in range(1100):
        memory(number).add_messages(TURN[:1])
    with watching() as requests:
        next(memory.sessions())
    assert len(requests) == 1
    assert sorted([int(id) async for id in memory.asessions()]) == list(range(1100))


def test_a_table_with_the_longest_name_gets_its_companion(on_cassandra):
    memory = on_cassandra.memory(on_cassandra.prefix().ljust(48, "x"))
    memory("s").add_messages(TURN)
    assert memory("s").messages == TURN


@pytest.mark.parametrize("writer", [pytest.param("graph", marks=pytest.mark.slow), "add_messages"])
def test_a_page_costs_the_same_in_a_long_session(on_cassandra, writer):
    memory, costs = on_cassandra.memory(), []
    graph = echo_graph(InMemoryCheckpointer(history=memory))
    for size in (100, 10_000):
        messages = [HumanMessage("hi", id=f"{number:05}") for number in range(size)]
        if writer == "graph":
            graph.invoke({"messages": messages}, thread(size))
        else:
            memory(size).add_messages(messages)
        with watching() as requests:
            assert len(memory(size).page()) == 50
            assert memory(size).page(before="00060") == messages[10:60]
        costs.append([len(request.rows) for request in requests])
    assert costs == [[50, 0, 1, 1, 1, 50, 0, 1]] * 2


def test_the_index_adds_no_request_to_a_large_write(on_cassandra):
    history = on_cassandra.memory()("s")
    assert history.messages == []
    with watching() as requests:
        history.add_messages([HumanMessage("hi", id=str(number)) for number in range(800)])
    assert [request.cql for request in requests if not request.is_read] == ["BATCH"]
    assert len(requests) == 2  # the other asks when the empty session was cleared


def test_the_rows_of_the_community_are_paged_and_it_reads_a_forked_session(on_cassandra, cassandra):
    name = f"{on_cassandra.prefix()}_chat"
    memory = on_cassandra.memory(name)
    messages = [HumanMessage(str(number), id=str(number)) for number in range(6)]
    memory("t").add_messages(
        messages[::-1]
    )  # their index entries outlast langchain-community's clear
    theirs = CassandraChatMessageHistory("t", cassandra.session, cassandra.name, name)
    theirs.clear()
    theirs.add_messages(messages)
    assert memory("t").page(2, before="3") == messages[1:3]
    graph = echo_graph(saver := InMemoryCheckpointer(history=memory))
    graph.invoke({"messages": [HumanMessage("x")]}, saver.config_before("t", "2"))
    assert texts(memory("t").page()) == ["0", "1", "x", "re: x"]
    assert texts(theirs.messages) == [*"012345", "x", "re: x"]
