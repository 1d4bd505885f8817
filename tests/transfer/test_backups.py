"""Between two of ours: backing up, restoring, and changing a key."""

import sys
from dataclasses import dataclass

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from langgraph_nappai import (
    ExactSerializer,
    InMemoryChatMemory,
    InMemoryCheckpointer,
    StorageError,
    copy_threads,
)
from tests.support.graphs import CHANNELS, echo_graph, put, said, say, story, texts, thread
from tests.support.shapes import text
from tests.support.tables import clock_off_by


def keyed(letter):
    return EncryptedSerializer.from_pycryptodome_aes(key=letter.encode() * 32)


class Reversing:
    """A serializer whose bytes no other can read."""

    def dumps_typed(self, obj):
        type_, data = JsonPlusSerializer().dumps_typed(obj)
        return f"reversed {type_}", data[::-1]

    def loads_typed(self, data):
        type_ = data[0].partition("reversed ")[2]
        return JsonPlusSerializer().loads_typed((type_, data[1][::-1]))


@dataclass
class Order:
    number: int


def test_a_backup_restores_all_of_a_deleted_thread(make_saver, make_memory, on_sqlite):
    memory = make_memory()
    live, backup = make_saver(history=memory), on_sqlite.saver(history=on_sqlite.memory())
    graph, config = echo_graph(live), thread(user_id="u1")
    first = say(graph, "one", config)["messages"]
    graph.update_state(config, {"messages": [RemoveMessage(one.id) for one in first]})
    say(graph, "ask", config)
    memory("no thread").add_user_message("hello")
    saved = live.save({"large": text(300_000)}, "draft", thread_id="t")
    live.save((1, 2), "settings", shared=True)
    before = live.get_thread("t"), story(graph), memory("t").messages, memory("t").last_added()

    assert copy_threads(live, backup).copied == ["t", "no thread"]
    assert copy_threads(live, backup).skipped == ["t", "no thread"]
    live.delete_thread("t")
    live.clear("settings", shared=True)
    memory("no thread").clear()
    assert copy_threads(backup, live).copied == ["t", "no thread"]

    assert (
        live.get_thread("t"),
        story(graph),
        memory("t").messages,
        memory("t").last_added(),
    ) == before
    assert live.list_threads(status="interrupted", filter={"user_id": "u1"}) == [before[0]]
    assert texts(memory("no thread").messages) == ["hello"]
    loaded = live.load("draft", thread_id="t")
    assert (loaded.state, loaded.metadata) == (saved.state, saved.metadata)
    assert live.load("settings", shared=True).state == (1, 2)
    assert live.save(0, "draft", thread_id="t").metadata["version"] == "2.0"
    graph.invoke(Command(resume="yes"), config)
    assert said(graph) == ["ask", "re: yes"]
    assert texts(memory("t").messages) == ["one", "re: one", "ask", "re: yes"]
    # Only the marks can tell a thread without checkpoints which messages had left its state.
    assert said(echo_graph(InMemoryCheckpointer(history=memory))) == ["ask", "re: yes"]


def test_a_transcript_is_made_from_the_checkpoints_if_the_source_has_none(memory):
    source, target = InMemorySaver(), InMemoryCheckpointer(history=memory)
    for word in ("one", "two"):
        say(echo_graph(source), word)
        copy_threads(source, target)
        assert texts(memory("t").messages) == said(echo_graph(source))


def test_two_checkpointers_may_share_one_memory(memory):
    source, target = (InMemoryCheckpointer(history=memory) for _ in range(2))
    say(echo_graph(source), "one")
    assert copy_threads(source, target).copied == ["t"]
    say(echo_graph(target), "two")
    assert texts(memory("t").messages) == ["one", "re: one", "two", "re: two"]


def test_leaving_the_transcripts_behind_is_warned_of(caplog):
    copy_threads(InMemoryCheckpointer(history=InMemoryChatMemory()), InMemoryCheckpointer())
    assert "transcripts are not copied" in caplog.text


@pytest.mark.parametrize("left", [[], ["one", "re: one", "a note"]])
def test_a_transcript_that_was_changed_in_the_target_is_left_alone(on_sqlite, left):
    memory = on_sqlite.memory()
    source, target = (
        InMemoryCheckpointer(history=InMemoryChatMemory()),
        on_sqlite.saver(history=memory),
    )
    say(echo_graph(source), "one")
    copy_threads(source, target)
    memory("t").add_user_message("a note") if left else memory("t").clear()
    say(echo_graph(source), "two")
    assert copy_threads(source, target).skipped == ["t"]
    assert texts(memory("t").messages) == left


def test_the_later_save_of_a_named_state_stands(make_saver):
    source, target = make_saver(), make_saver()
    for key in "ab":
        source.save("old", key, thread_id="t")
    assert copy_threads(source, target, ["t"]).copied == ["t"]
    source.save("from the source", "a", thread_id="t")
    target.save("from the target", "b", thread_id="t")
    assert copy_threads(source, target, ["t"]).copied == ["t"]
    found = [target.load(key, thread_id="t").state for key in "ab"]
    assert found == ["from the source", "from the target"]


SERDES = {
    "plain": ExactSerializer,
    "a": lambda: keyed("a"),
    "b": lambda: keyed("b"),
    "own": Reversing,
}


@pytest.mark.parametrize("kind", CHANNELS)
@pytest.mark.parametrize("change", ["a b", "plain b", "a plain", "own b", "a own"])
def test_the_copy_is_readable_with_the_targets_serializer_alone(on_shared, change, kind):
    old, new = (SERDES[name] for name in change.split())
    source, name = on_shared.saver(serde=old()), on_shared.prefix()
    for words in (text(3000, 1), text(3000, 2), "ask"):
        # Without an id, older LangGraph makes a new one each time that it replays a message.
        given = {"messages": [HumanMessage(words, id=words[:20])]}
        echo_graph(source, kind).invoke(given, thread(user_id="u1"))
    source.save({"n": 1}, "draft", thread_id="t")
    source.save({"n": 2}, "settings", shared=True)
    assert not copy_threads(source, on_shared.saver(name, serde=new())).failed
    target = on_shared.saver(name, serde=new())
    graph = echo_graph(target, kind)
    assert story(graph) == story(echo_graph(source, kind))
    assert target.list_threads(filter={"user_id": "u1"}) == [source.get_thread("t")]
    assert target.load("draft", thread_id="t").state == {"n": 1}
    assert target.load("settings", shared=True).state == {"n": 2}
    graph.invoke(Command(resume="yes"), thread())
    assert said(graph)[-1] == "re: yes"


def test_an_encrypted_copy_holds_no_readable_text_and_refuses_the_old_key(on_sqlite):
    source, secret = InMemoryCheckpointer(), "a secret of the user's"
    say(echo_graph(source), secret * 300, thread(user_id=secret))
    source.save(secret, "draft", thread_id="t")
    with on_sqlite.saver("a.db", serde=keyed("a")) as first:
        copy_threads(source, first)
        stored = b"".join(file.read_bytes() for file in on_sqlite.folder.glob("a.db*"))
        assert b"draft" in stored
        assert secret.encode() not in stored
        copy_threads(first, on_sqlite.saver("b.db", serde=keyed("b")))
        in_place = copy_threads(first, on_sqlite.saver("a.db", serde=keyed("b")))
        assert "another key" in in_place.failed["t"]
    wrong = on_sqlite.saver("b.db", serde=keyed("a"))
    with pytest.raises(StorageError, match="another key"):
        wrong.get_tuple(thread())
    assert "another key" in copy_threads(wrong, InMemoryCheckpointer(ExactSerializer())).failed["t"]


def test_a_backup_needs_none_of_the_applications_classes(on_sqlite, monkeypatch):
    serde = JsonPlusSerializer(allowed_msgpack_modules=[Order])
    source, target = on_sqlite.saver(serde=serde), on_sqlite.saver(serde=serde)
    put(source, thread(), {"order": Order(1)})
    source.save(Order(2), "draft", thread_id="t").raise_for_status()
    with monkeypatch.context() as patch:
        patch.delattr(sys.modules[__name__], "Order")
        assert copy_threads(source, target).copied == ["t"]
        assert copy_threads(source, target).skipped == ["t"]
    assert target.get(thread())["channel_values"] == {"order": Order(1)}
    assert target.load("draft", thread_id="t").state == Order(2)


def test_an_update_is_carried_until_the_target_makes_its_own(make_saver):
    source, target = make_saver(), make_saver()
    say(echo_graph(source), "one", thread(user_id="u1", draft="x"))
    for changes in ({"title": "Refund", "draft": None}, {"user_id": "u2"}):
        source.update_thread("t", metadata=changes)
        assert copy_threads(source, target).copied == ["t"]
        assert copy_threads(source, target).skipped == ["t"]
    (found,) = target.list_threads(filter={"user_id": "u2"})
    assert found.metadata == {"user_id": "u2", "title": "Refund"}
    assert target.list_threads(filter={"user_id": "u1"}) == []
    target.update_thread("t", metadata={"title": "Mine"})
    say(echo_graph(source), "two")
    assert copy_threads(source, target).skipped == ["t"]
    assert target.get_thread("t").metadata["title"] == "Mine"


def test_a_users_threads_keep_their_order(make_saver):
    source, target = make_saver(), make_saver()
    for name, words in zip("bca", ("hi", "ask", "hi"), strict=True):
        say(echo_graph(source), words, thread(name, user_id="u1"))
    copy_threads(source, target, ["a", "b", "c"])
    query = {"filter": {"user_id": "u1"}, "limit": 3}
    assert target.list_threads(**query) == source.list_threads(**query) != []


def test_a_thread_of_which_only_the_transcript_is_left_can_still_be_erased(make_saver, make_memory):
    source, memory = InMemoryCheckpointer(history=InMemoryChatMemory()), make_memory()
    target = make_saver(history=memory)
    say(echo_graph(source), "one", thread(user_id="u1"))
    source.update_thread("t", metadata={"title": "Refund"})
    source.prune(["t"], strategy="delete")
    assert copy_threads(source, target).copied == ["t"]
    assert copy_threads(source, target).skipped == ["t"]
    query = {"filter": {"user_id": "u1"}, "include_expired": True}
    (found,) = target.list_threads(**query)
    assert (found.expired, found.metadata) == (True, {"user_id": "u1", "title": "Refund"})
    assert texts(memory("t").messages) == ["one", "re: one"]
    assert target.delete_threads(filter={"user_id": "u1"}) == ["t"]
    assert memory("t").messages == []


def test_a_copied_transcript_pages_through_its_current_branch(memory):
    source = InMemoryCheckpointer(history=InMemoryChatMemory())
    graph = echo_graph(source)
    say(graph, "one")
    second = say(graph, "two")["messages"][2]
    say(graph, "edited", source.config_before("t", second.id))
    copy_threads(source, InMemoryCheckpointer(history=memory))
    page = memory("t").page()
    assert texts(page) == ["one", "re: one", "edited", "re: edited"]
    assert texts(memory("t").page(before=page[2].id)) == ["one", "re: one"]
    assert len(memory("t").messages) == 6


def test_a_copied_thread_is_as_old_as_it_was(make_saver):
    source, target = InMemoryCheckpointer(), make_saver()
    with clock_off_by(-7200):
        say(echo_graph(source), "ask", thread(user_id="u1"))
    for _ in range(2):
        assert copy_threads(source, target).copied == ["t"]
        for options in ({}, {"status": "interrupted"}, {"filter": {"user_id": "u1"}}):
            found = target.list_threads(older_than=3600, limit=5, **options)
            assert [one.thread_id for one in found] == ["t"]
        target.prune(["t"], strategy="delete")
