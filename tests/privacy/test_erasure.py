"""An erasure erases all or nothing, and a thread stays its first user's."""

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from langgraph_nappai import (
    InMemoryChatMemory,
    InMemoryCheckpointer,
    NappaiError,
    PostgresCheckpointer,
    SqliteCheckpointer,
    copy_threads,
)
from tests.support.graphs import echo_graph, said, say, texts, thread

ANA = {"user_id": "ana"}


@pytest.mark.parametrize("expired", [False, True])
@pytest.mark.parametrize("wrong", ["none", "another", "foreign"])
def test_an_erasure_without_the_right_memory_erases_nothing(
    on_shared, make_worker, make_worker_memory, wrong, expired
):
    memory = make_worker_memory()
    right = make_worker(history=memory)
    say(echo_graph(right), "hi", thread("kept", **ANA))
    say(echo_graph(make_worker()), "hi", thread("bare", **ANA))
    right.prune(["kept"] * expired, strategy="delete")
    others = {"another": on_shared.memory(), "foreign": lambda _: InMemoryChatMessageHistory()}
    worker = make_worker(history=others.get(wrong))
    with pytest.raises(NappaiError, match="nothing was erased"):
        worker.delete_threads(filter=ANA)
    with pytest.raises(NappaiError, match="history="):
        worker.delete_thread("kept")
    assert sorted(right.delete_threads(filter=ANA)) == ["bare", "kept"]
    assert memory("kept").messages == []


def test_a_thread_whose_memory_no_longer_exists_can_be_erased(on_shared, make_worker):
    say(echo_graph(make_worker(history=on_shared.memory())), "hi")
    assert make_worker().delete_threads(["t"], transcript_is_gone=True) == ["t"]
    assert make_worker().get_thread("t") is None


def test_a_thread_keeps_its_first_user_until_it_is_updated(saver):
    graph = echo_graph(saver)
    say(graph, "ask", thread(**ANA, stage="new"))
    graph.invoke(Command(resume="yes"), thread(user_id="staff", stage="done"))
    assert saver.get_thread("t").metadata == {**ANA, "stage": "done"}
    saver.update_thread("t", {"user_id": "bo"})
    assert (saver.delete_threads(filter=ANA), saver.delete_threads(filter={"user_id": "bo"})) == (
        [],
        ["t"],
    )


@pytest.mark.parametrize("foreign", [False, True])
def test_an_id_whose_messages_are_kept_is_not_free(make_saver, foreign):
    history = InMemoryChatMessageHistory()
    saver = make_saver(history=(lambda _: history) if foreign else InMemoryChatMemory())
    say(echo_graph(saver), "hi", thread(**ANA))
    saver.prune(["t"], strategy="delete")
    with saver.lock("t") as held:
        assert (held.expired, held.metadata) == (saver.get_thread("t").expired, ANA) == (True, ANA)
    assert saver.delete_threads(filter=ANA) == ["t"]
    assert (saver.get_thread("t"), said(echo_graph(saver))) == (None, [])


@pytest.mark.parametrize("expired", [False, True])
def test_a_backup_forgets_the_user_who_had_an_id_before(make_saver, expired):
    live = InMemoryCheckpointer(history=InMemoryChatMemory())
    backup = make_saver(history=(memory := InMemoryChatMemory()))
    for user in ("ana", "bo"):
        live.delete_thread("t")
        say(echo_graph(live), user, thread(user_id=user))
        live.save(user, f"{user}'s draft", thread_id="t")
        live.prune(["t"] * expired, strategy="delete")
        assert copy_threads(live, backup).copied == ["t"]
    assert texts(memory("t").messages) == said(echo_graph(backup)) == ["bo", "re: bo"]
    assert backup.list_keys(thread_id="t") == ["bo's draft"]
    assert backup.get_thread("t").metadata == {"user_id": "bo"}


def test_a_backup_has_the_threads_that_hold_only_named_states(saver):
    saver.save(1, "draft", thread_id="job")
    saver.save(1, "draft", thread_id="cleared")
    saver.clear("draft", thread_id="cleared")
    report = copy_threads(saver, backup := InMemoryCheckpointer())
    assert (report.copied, report.failed) == (["job"], {})
    assert backup.load("draft", thread_id="job").state == 1


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_user_is_erased_from_a_stock_savers_tables_in_the_same_place(kind, request, tmp_path):
    place, kinds = str(tmp_path / "agent.db"), (SqliteSaver, SqliteCheckpointer)
    if kind == "postgres":
        place = request.getfixturevalue("postgres").new_database()
        kinds = PostgresSaver, PostgresCheckpointer
    with kinds[0].from_conn_string(place) as stock, kinds[1](place) as saver:
        stock.setup()
        graph = echo_graph(stock)
        for name, user in [("hers", "ana"), ("his", "bo"), ("his", "ana")]:
            say(graph, "hi", thread(name, user_id=user))
        assert saver.delete_threads(filter={"user_id": "ana"}) == ["hers"]
        assert {one.config["configurable"]["thread_id"] for one in stock.list(None)} == {"his"}


@pytest.mark.parametrize("ttl", [None, 3600])
@pytest.mark.parametrize("goes_on", [False, True])
def test_named_states_that_outlast_the_checkpoints_go_with_their_user(make_saver, ttl, goes_on):
    saver = make_saver(ttl=ttl)
    for name in ("t", "bare"):
        say(echo_graph(saver), "hi", thread(name, **ANA))
    saver.save("private", "draft", thread_id="t")
    saver.prune(["t", "bare"], strategy="delete")
    assert (saver.get_thread("t").expired, saver.get_thread("bare")) == (True, None)
    if goes_on:
        assert texts(say(echo_graph(saver), "again")["messages"]) == ["again", "re: again"]
    assert saver.delete_threads(filter=ANA) == ["t"]
    assert (saver.list_keys(thread_id="t"), saver.get_thread("t")) == ([], None)
