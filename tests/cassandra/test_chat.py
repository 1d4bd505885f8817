"""The chat memory's table, and what it sends there."""

import uuid

import pytest
from langchain_community.chat_message_histories import CassandraChatMessageHistory
from langchain_core.messages import AIMessage, HumanMessage

from langgraph_nappai import UnreadableMessageError
from tests.support.graphs import plain, texts
from tests.support.messages import EVERY_KIND
from tests.support.tables import watching

TURN = [HumanMessage("q"), AIMessage("call"), AIMessage("result"), AIMessage("a")]


@pytest.mark.parametrize("creator", ["ours", "theirs"])
def test_the_incumbent_and_ours_share_a_table(on_cassandra, cassandra, creator):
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
