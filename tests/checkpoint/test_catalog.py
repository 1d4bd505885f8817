"""A user's threads: pages, updates, expiry, erasure and health."""

import asyncio
import logging
import time
import uuid

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from langgraph_nappai import (
    CassandraCheckpointer,
    CassandraCredential,
    InMemoryChatMemory,
    StorageError,
)
from tests.support.faults import outage
from tests.support.graphs import echo_graph, put, said, say, thread
from tests.support.server import free_port


def ids(threads):
    return [found.thread_id for found in threads]


def pages(saver, limit, between=lambda: None, **query):
    found, before = [], None
    while page := saver.list_threads(limit=limit, before=before, **query):
        assert len(page) <= int(limit)
        found, before = found + ids(page), page[-1].cursor
        between()
    return found


def encrypting(key):
    return EncryptedSerializer.from_pycryptodome_aes(key=key * 16)


def test_pages_add_up_to_the_whole_list(saver):
    graph, order = echo_graph(saver), [*range(12), 3, 0, 7]
    for n in order:
        say(graph, "ask" if n % 3 == 0 else "hi", thread(n, user_id=n % 2, team=n % 4))
    newest = list(dict.fromkeys(reversed(order)))
    for query, wanted in [
        ({}, lambda n: True),
        ({"filter": {"user_id": "1"}}, lambda n: n % 2),
        ({"filter": {"team": 3, "user_id": 1.0}}, lambda n: n % 4 == 3),
        ({"filter": {"team": 2}}, lambda n: n % 4 == 2),
        ({"status": "interrupted"}, lambda n: n % 3 == 0),
        ({"status": "finished", "filter": {"user_id": 0}}, lambda n: n % 3 and not n % 2),
    ]:
        expected = [str(n) for n in newest if wanted(n)]
        assert pages(saver, " 2 ", **query) == ids(saver.list_threads(**query)) == expected


@pytest.mark.parametrize("query", [{}, {"filter": {"user_id": "u"}}], ids=["all", "a user's"])
def test_paging_under_writes_repeats_none_and_skips_none_that_stood_still(saver, query):
    graph, moving = echo_graph(saver), iter([0, 9, 2, 8, 0, 1, 1, 1])
    for n in range(10):
        say(graph, "hi", thread(n, user_id="u"))
    found = pages(saver, 2, lambda: say(graph, "again", thread(next(moving))), **query)
    assert len(found) == len(set(found))
    assert [name for name in found if name in "34567"] == list("76543")


def test_a_tampered_cursor_is_refused(saver):
    put(saver, thread())
    cursor = saver.get_thread("t").cursor
    assert saver.list_threads(before=f" {cursor}\n") == []
    for wrong in (cursor[:-2], "A" + cursor, "é", 7):
        with pytest.raises(ValueError, match="cursor"):
            saver.list_threads(before=wrong)


def test_a_run_that_lost_its_worker_is_pending_and_not_locked(saver):
    def stop():
        raise KeyboardInterrupt

    graph = echo_graph(saver, during=stop)
    for name in ("lost", "running"):
        with pytest.raises(KeyboardInterrupt):
            say(graph, "hi", thread(name, user_id="u"))
    before = saver.get_thread("running")
    with saver.lock("running") as now:
        assert now == before == saver.get_thread("running")
        assert (before.locked, now.locked, saver.get_thread("running").locked) == (
            False,
            True,
            True,
        )
        for filter in (None, {"user_id": "u"}):
            assert ids(saver.list_threads(status="pending", locked=False, filter=filter)) == [
                "lost"
            ]
        assert ids(saver.list_threads(locked="true")) == ["running"]


def test_an_update_changes_the_metadata_and_nothing_else(saver):
    graph, other = echo_graph(saver), uuid.uuid4()
    say(graph, "ask", thread(user_id="ana", draft="x"))
    say(graph, "hi", thread("later", user_id=other))
    before, steps = saver.get_thread("t"), len(list(saver.list(thread())))
    saver.update_thread("t", metadata={"title": "Refund", "draft": None, "user_id": other})
    now = saver.get_thread("t")
    assert (now, len(list(saver.list(thread())))) == (before, steps)
    assert now.metadata == {"user_id": str(other), "title": "Refund"}
    assert saver.list_threads(filter={"user_id": "ana"}) == []
    assert ids(saver.list_threads(filter={"user_id": other}, limit=5)) == ["later", "t"]
    assert ids(saver.list_threads(filter={"user_id": other}, status="interrupted")) == ["t"]
    graph.invoke(Command(resume="yes"), thread(user_id="ana"))
    assert saver.list_threads(filter={"user_id": "ana"}) == []
    assert saver.get_thread("t").metadata == {"user_id": str(other), "title": "Refund"}
    with pytest.raises(ValueError, match="does not exist"):
        saver.update_thread("unknown", metadata={"title": "x"})
    with pytest.raises(ValueError, match="at most"):
        saver.update_thread("t", metadata={"title": "x" * 20_000})


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_an_update_by_another_worker_outlasts_the_run(make_worker, durability):
    one, other = make_worker(), make_worker()
    say(echo_graph(one), "first", thread(user_id="ana"))
    graph = echo_graph(one, during=lambda: other.update_thread("t", {"user_id": "bo", "n": 1}))
    say(graph, "second", thread(user_id="ana"), durability=durability)
    [found] = make_worker().list_threads(filter={"user_id": "bo"})
    assert (found.status, found.metadata) == ("finished", {"user_id": "bo", "n": 1})


@pytest.mark.parametrize("how", ["ttl", "prune"])
def test_metadata_lasts_as_long_as_the_transcript(make_saver, how):
    memory, ana = InMemoryChatMemory(), {"user_id": "ana"}
    saver = make_saver(history=memory, ttl=2 if how == "ttl" else None)
    graph = echo_graph(saver)
    for name, user in [("back", "ana"), ("old", "ana"), ("cleared", "ana"), ("other", "bo")]:
        say(graph, "hi", thread(name, user_id=user))
    saver.update_thread("back", {"title": "Hello"})
    memory("cleared").clear()
    if how == "ttl":
        time.sleep(3)
    else:
        saver.prune(["back", "old", "cleared", "other"], strategy="delete")
    assert saver.list_threads() == saver.list_threads(filter=ana) == []
    expired = saver.list_threads(filter=ana, include_expired=True)
    assert [(found.thread_id, found.expired) for found in expired] == [
        ("old", True),
        ("back", True),
    ]
    assert pages(saver, 1, include_expired=True) == ["other", "old", "back"]
    assert saver.get_thread("old", include_expired=False) is saver.get_thread("cleared") is None
    assert saver.get_thread("old").metadata == ana
    say(graph, "again", thread("back"))
    [back] = saver.list_threads(filter=ana)
    assert (back.metadata, back.expired) == ({"user_id": "ana", "title": "Hello"}, False)
    assert sorted(saver.delete_threads(filter=ana)) == ["back", "cleared", "old"]
    assert list(memory.sessions()) == ids(saver.list_threads(include_expired=True)) == ["other"]
    assert said(graph, thread("old")) == []
    with pytest.raises(ValueError, match="empty"):
        saver.delete_threads(filter={})


def test_a_key_that_was_indexed_later_misses_no_thread(make_worker):
    early, late = make_worker(), make_worker(indexed_metadata=" user_id, team")
    say(echo_graph(early), "ask", thread("before", team="red"))
    say(echo_graph(late), "hi", thread("after", team="red"))
    assert ids(late.list_threads(filter={"team": "red"})) == ["after", "before"]
    assert late.reindex() == 2
    say(echo_graph(make_worker()), "hi", thread("unaware", team="red"))
    assert pages(late, 1, filter={"team": "red"}) == ["unaware", "after", "before"]
    assert ids(late.list_threads(filter={"team": "red"}, status="interrupted")) == ["before"]


def test_an_unreadable_thread_is_skipped_with_a_warning(make_worker, caplog):
    saver = make_worker(serde=encrypting(b"a"))
    for name, writer in [("good", saver), ("bad", make_worker(serde=encrypting(b"b")))]:
        say(echo_graph(writer), "ask", thread(name, user_id="ana"))
    with caplog.at_level(logging.WARNING):
        assert ids(saver.list_threads(status="interrupted", limit=1)) == ["good"]
    assert "'bad' cannot be read" in caplog.text
    with pytest.raises(StorageError, match=r"1 threads were erased.*'bad'"):
        saver.delete_threads(filter={"user_id": "ana"})
    saver.delete_thread("bad")
    assert saver.delete_threads(filter={"user_id": "ana"}) == []


def test_clear_all_empties_one_scope(saver):
    for scope in ({}, {"thread_id": "t"}, {"thread_id": "other"}):
        for key in "ba":
            saver.save(1, key, **scope)
    assert asyncio.run(saver.aclear_all(thread_id="t")) == saver.clear_all() == ["a", "b"]
    assert saver.list_keys() == saver.list_keys(thread_id="t") == saver.clear_all() == []
    assert saver.list_keys(thread_id="other") == ["a", "b"]


def test_health_tells_of_an_outage_and_its_backlog(make_saver):
    memory = InMemoryChatMemory()
    saver = make_saver(history=memory)
    say(echo_graph(saver), "one")
    with outage(memory):
        say(echo_graph(saver), "two")
        health = saver.health()
    assert (health.ok, health.backlog, health.error) == (False, 1, "the memory is down")
    saver.flush()
    health = saver.health()
    assert (health.ok, health.backlog, health.error, health.latency > 0) == (True, 0, None, True)


def test_health_does_not_raise_without_a_server():
    with CassandraCheckpointer(CassandraCredential(f"127.0.0.1:{free_port()}"), "ks") as saver:
        assert "cannot connect" in saver.health().error
