"""A key covers all that it is given to, and a wrong one does not pass for an empty database."""

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_nappai import (
    ExactSerializer,
    InMemoryChatMemory,
    InMemoryCheckpointer,
    StorageError,
    copy_threads,
)
from tests.support.graphs import echo_graph, said, say, texts, thread

WORDS = "private-words"


def aes(key=b"1"):
    return EncryptedSerializer.from_pycryptodome_aes(key=key * 16)


def test_rows_pieces_marks_and_summaries_are_encrypted(on_shared, make_worker, make_worker_memory):
    memory = make_worker_memory()
    early = memory("t")
    graph = echo_graph(make_worker(serde=aes(), history=memory))
    [first, _] = say(graph, WORDS)["messages"]
    summary = HumanMessage(WORDS, additional_kwargs={"lc_source": "summarization"})
    graph.update_state(thread(), {"messages": [RemoveMessage(first.id), summary]})
    early.add_user_message(WORDS * 400_000)
    echo_graph(graph.checkpointer, "operator.add").invoke(
        {"messages": [{"role": "user", "content": WORDS}]}, thread("raw")
    )
    assert WORDS.encode() not in on_shared.contents()
    restored = InMemoryCheckpointer(history=make_worker_memory(serde=aes()))
    assert said(echo_graph(restored)) == [f"re: {WORDS}", WORDS, WORDS * 400_000]
    for other in ({}, {"serde": aes(b"2")}, {"skip_unreadable": True}):
        with pytest.raises(StorageError, match=r"encrypted|another key"):
            make_worker_memory(**other)("t").page()


def test_a_factory_of_histories_takes_the_key_too(on_shared, make_worker, make_worker_memory):
    memory = make_worker_memory()
    say(echo_graph(make_worker(serde=aes(), history=lambda id: memory(id))), WORDS)
    assert WORDS.encode() not in on_shared.contents()


def test_a_memory_with_a_plain_serde_of_its_own_stays_plain(make_worker, make_worker_memory):
    memory = make_worker_memory(serde=ExactSerializer())
    say(echo_graph(make_worker(serde=aes(), history=memory)), WORDS)
    assert texts(make_worker_memory()("t").messages) == [WORDS, f"re: {WORDS}"]


@pytest.mark.parametrize("old_key", [None, b"1"])
@pytest.mark.parametrize("memories", ["one object", "one table", "two tables"])
def test_a_change_of_key_covers_everything(on_shared, old_key, memories):
    tables = [on_shared.prefix() + "_chat" for _ in range(2)]
    table = tables[memories == "two tables"]
    memory = on_shared.memory(tables[0])
    old = on_shared.saver(serde=old_key and aes(old_key), history=memory)
    say(echo_graph(old), WORDS)
    old.save(WORDS, "draft", thread_id="t")
    new_memory = memory if memories == "one object" else on_shared.memory(table)
    new = on_shared.saver(serde=aes(b"2"), history=new_memory)
    assert copy_threads(old, new).copied == copy_threads(old, new).skipped == ["t"]
    history = on_shared.memory(table, serde=aes(b"2"))("t")
    assert texts(history.messages) == said(echo_graph(new)) == [WORDS, f"re: {WORDS}"]
    assert new.load("draft", thread_id="t").state == WORDS
    with pytest.raises(StorageError):
        on_shared.memory(table, serde=old_key and aes(old_key))("t").page()


def test_plain_rows_stay_readable_under_a_key(make_worker, make_worker_memory):
    say(echo_graph(make_worker(history=make_worker_memory())), "one")
    memory = make_worker_memory()
    say(echo_graph(make_worker(serde=aes(), history=memory)), "two")
    assert texts(memory("t").messages) == ["one", "re: one", "two", "re: two"]


@pytest.mark.parametrize("encrypted", ["checkpointer", "memory"])
def test_a_copy_is_plain_only_if_its_target_says_so(on_sqlite, encrypted):
    memory = on_sqlite.memory(serde=aes() if encrypted == "memory" else None)
    source = on_sqlite.saver(serde=aes() if encrypted == "checkpointer" else None, history=memory)
    say(echo_graph(source), WORDS)
    with pytest.raises(ValueError, match="give the target a serde"):
        copy_threads(source, InMemoryCheckpointer(history=InMemoryChatMemory()))
    target = InMemoryCheckpointer(ExactSerializer(), history=InMemoryChatMemory())
    assert copy_threads(source, target).copied == ["t"]


@pytest.mark.parametrize("wrong", [None, b"2"])
def test_the_wrong_key_fails_the_health_check_and_the_inbox(make_worker, wrong):
    say(echo_graph(make_worker()), "ask", thread("plain"))
    for name in "ab":
        say(echo_graph(make_worker(serde=aes())), "ask", thread(name))
    worker = make_worker(serde=wrong and aes(wrong))
    assert not worker.health().ok
    with pytest.raises(StorageError, match=r"encrypted|another key"):
        worker.list_threads(status="interrupted")
    say(echo_graph(make_worker(serde=aes(b"3"))), "hi", thread("stray"))
    assert make_worker(serde=aes()).health().ok


def test_a_memory_with_the_wrong_key_fails_the_health_check(make_worker, make_worker_memory):
    say(echo_graph(make_worker(history=make_worker_memory(serde=aes()))), "hi")
    assert "another key" in make_worker(history=make_worker_memory(serde=aes(b"2"))).health().error


def test_the_wrong_key_fails_the_health_check_where_there_is_no_thread(
    make_worker, make_worker_memory
):
    make_worker(serde=aes()).save(WORDS, "draft", shared=True)
    make_worker_memory(serde=aes())("t").add_user_message(WORDS)
    for key, fits in ((b"1", True), (b"2", False)):
        assert make_worker(serde=aes(key)).health().ok is fits
        assert InMemoryCheckpointer(aes(key), history=make_worker_memory()).health().ok is fits


def test_a_memory_with_the_wrong_key_spoils_no_session(make_worker_memory):
    history = make_worker_memory(serde=aes())("t")
    history.add_user_message("one")
    with pytest.raises(StorageError, match="another key"):
        make_worker_memory(serde=aes(b"2"))("t").add_user_message("two")
    assert texts(history.messages) == ["one"]


def test_the_stores_values_and_vectors_are_encrypted(on_cassandra, prefix):
    index = {"dims": 2, "embed": lambda found: [[1.0, 0.0] for _ in found]}
    on_cassandra.store(prefix).put(("ana",), "plain", {"text": "old"})
    store, large = on_cassandra.store(prefix, serde=aes(), index=index), WORDS * 100_000
    store.put(("ana",), "key", {"text": large, "plan": {"tier": "gold"}})
    contents = on_cassandra.contents()
    assert WORDS.encode() not in contents
    assert b"\0\0\x80\x3f\0\0\0\0" not in contents  # the vector, as float32
    reader = on_cassandra.store(prefix, serde=aes(), index=index)
    [hit] = reader.search(("ana",), query="a", filter={"plan.tier": "gold"})
    assert (hit.value["text"], hit.score) == (large, 1)
    assert reader.get(("ana",), "plain").value == {"text": "old"}
    with pytest.raises(StorageError, match="another key"):
        on_cassandra.store(prefix, serde=aes(b"2")).get(("ana",), "key")
