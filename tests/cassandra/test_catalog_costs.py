"""What a page of threads costs, and what the index leaves behind."""

import asyncio

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command, Interrupt

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer, copy_threads
from langgraph_nappai.backends.cassandra.index import DROP_GAP, LAST, SETTLED, name_of
from langgraph_nappai.checkpoint.metadata import scope_of
from langgraph_nappai.core.clock import now
from langgraph_nappai.core.steps import run
from tests.support.chat_worker import until
from tests.support.graphs import echo_graph, put, say, thread
from tests.support.tables import clock_off_by, watching


async def fill(saver, count):
    """One thread in ten is Ana's, and of all, one in seven waits for a person."""

    async def some(first):
        for n in range(first, count, 16):
            config = thread(n, checkpoint_ns="", user_id="ana" if n % 10 == 0 else n)
            at = await saver.aput(config, empty_checkpoint(), {"step": 0}, {})
            if n % 7 == 0:
                await saver.aput_writes(at, [("__interrupt__", [Interrupt("?", id="1")])], "task")

    await asyncio.gather(*map(some, range(16)))


@pytest.mark.parametrize("count", [1500, pytest.param(100_000, marks=pytest.mark.trial)])
@pytest.mark.timeout(1800)
def test_a_page_of_20_takes_25_requests_at_most(worker, count):
    asyncio.run(fill(worker(), count))
    saver = worker()
    for filter in (None, {"user_id": "ana"}):
        for status in (None, "interrupted", "finished"):
            before, times = None, []
            for _ in range(1 if filter and status == "interrupted" else 3):
                with watching() as requests:
                    page = saver.list_threads(status=status, filter=filter, limit=20, before=before)
                assert (len(page), len(requests) <= 25) == (20, True)
                before, times = page[-1].cursor, times + [found.updated_at for found in page]
            assert times == sorted(set(times), reverse=True)


def test_pages_cross_the_hours_by_which_the_index_is_split(worker):
    for hours in range(12, 0, -1):
        with clock_off_by(-3600 * hours):
            put(worker(), thread(hours))
    saver = worker()
    put(saver, thread(9))
    for _ in range(2):  # the first round also removes the hour that has emptied
        first = saver.list_threads(limit=7)
        found = [*first, *saver.list_threads(before=first[-1].cursor)]
        assert [int(one.thread_id) for one in found] == [9, *range(1, 9), 10, 11, 12]


def test_the_index_adds_little_to_a_turn_and_few_tombstones(worker):
    saver = worker()
    graph = echo_graph(saver)
    say(graph, "first", thread(user_id="ana"))
    for turn in ({"messages": [("user", "ask")]}, Command(resume="yes")):
        with watching() as requests:
            graph.invoke(turn, thread(user_id="ana"), durability="sync")
        keys = [request.future.query.routing_key or b"" for request in requests]
        assert sum(key.startswith(b"@") for key in keys) <= 2  # the second also ends the hold
    at = saver.get_tuple(thread()).config
    for _ in range(1100):
        at = put(saver, at)
    with watching() as requests:
        assert saver.list_threads(limit=5) == saver.list_threads(filter={"user_id": "ana"})
    assert [request.future.warnings for request in requests if request.future.warnings] == []


def test_erasing_a_user_leaves_nothing_and_the_index_never_shows_who(worker, cassandra, prefix):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    saver = worker(serde=serde, history=InMemoryChatMemory())
    for name in ("thread-1", "thread-2"):
        say(echo_graph(saver), "ask", thread(name, user_id="ana@example.org"))
        saver.update_thread(name, {"title": "my illness"})
    saver.prune(["thread-2"], strategy="delete")
    everything = repr([cassandra.rows(table) for table in cassandra.tables(prefix)])
    assert "thread-2" in repr(cassandra.rows(f"{prefix}_index"))
    assert not any(word in everything for word in ("ana@", "illness", "title"))
    assert len(saver.delete_threads(filter={"user_id": "ana@example.org"})) == 2
    assert "thread-" not in repr(cassandra.rows(f"{prefix}_index"))
    assert {row.part for row in cassandra.rows(f"{prefix}_rows")} == {"epoch"}


def test_a_thread_that_was_erased_and_restored_is_listed_again(worker):
    saver, backup, ana = worker(), InMemoryCheckpointer(), {"user_id": "ana"}
    say(echo_graph(saver), "hi", thread(**ana))
    before = saver.list_threads(filter=ana)
    copy_threads(saver, backup)
    assert saver.delete_threads(filter=ana) == ["t"]
    copy_threads(backup, saver)
    assert saver.list_threads(filter=ana) == saver.list_threads() == before


def test_an_old_thread_can_be_entered_where_tombstones_were_tidied(worker):
    with clock_off_by(-7200):
        put(worker(), thread(user_id="ana"))
    saver, name = worker(), name_of(scope_of("user_id", "bo"), "finished")
    run(saver._database.write([(DROP_GAP, (now() - SETTLED, name, "", LAST))]))
    saver.update_thread("t", {"user_id": "bo"})
    assert [found.thread_id for found in saver.list_threads(filter={"user_id": "bo"})] == ["t"]


def test_pending_threads_are_listed_without_a_row_for_each_other_thread(worker):
    asyncio.run(fill(saver := worker(), 200))
    stream = echo_graph(worker()).stream(
        {"messages": ["hi"]}, thread("running"), stream_mode="values"
    )
    cancelled = echo_graph(worker()).stream(
        {"messages": ["hi"]}, thread("cancelled"), stream_mode="values"
    )
    next(stream), next(cancelled), cancelled.close()
    until(lambda: saver.get_thread("running"))
    with watching() as requests:
        found = saver.list_threads(status="pending")
    assert {one.thread_id for one in found} == {"running", "cancelled"}
    assert sum(len(request.rows) for request in requests) < 40
    list(stream)
    assert [one.thread_id for one in saver.list_threads(status="pending", limit=5)] == ["cancelled"]


def test_removed_metadata_leaves_later_turns_no_tombstones_to_read(worker):
    say(graph := echo_graph(saver := worker()), "hi", thread(user_id="ana"))
    for value in (1, None):
        saver.update_thread("t", dict.fromkeys(map(str, range(1200)), value))
    say(graph, "hi")
    with watching() as requests:
        say(graph, "hi")
    assert [request.future.warnings for request in requests if request.future.warnings] == []
    assert worker().get_thread("t").metadata == {"user_id": "ana"}
