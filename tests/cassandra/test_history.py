"""`history=` where it takes a database to show: cost, restarts, langchain-community's rows."""

import contextlib

import pytest
from langchain_community.chat_message_histories import CassandraChatMessageHistory
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.types import Command

from langgraph_nappai import CassandraChatMemory, InMemoryChatMemory, InMemoryCheckpointer
from tests.cassandra.test_connection import run_program
from tests.support.graphs import echo_graph, said, say, texts, thread
from tests.support.tables import clock_off_by, scratch_keyspace, watching


@pytest.mark.slow
def test_a_warm_turn_costs_the_same_at_turn_1000_as_at_turn_10(on_cassandra):
    memory = on_cassandra.memory()
    graph = echo_graph(InMemoryCheckpointer(history=memory, keep_last=1))
    costs = {}
    for turn in range(1, 1001):
        with watching() as requests:
            say(graph, f"{turn:0500}")
        if turn in (10, 1000):
            costs[turn] = [(r.is_read, r.received if r.is_read else r.sent) for r in requests]
    (is_read, received), *writes = costs[1000]
    assert (is_read, received) == (True, 48)
    assert [(is_read, 1000 < sent < 1800) for is_read, sent in writes] == [(False, True)]
    assert costs[10] == costs[1000]
    assert len(memory("t").messages) == 2000


def test_three_processes_carry_on_one_conversation(on_cassandra, cassandra):
    table = f"{on_cassandra.prefix()}_chat"
    theirs = CassandraChatMessageHistory("t", cassandra.session, cassandra.name, table)
    theirs.add_messages([HumanMessage("old", id=None), AIMessage("re: old", id=None)])
    expected = ["old", "re: old"]
    for text in ("one", "two"):
        program = f"""
            import os
            from tests.support.graphs import echo_graph, said, say
            memory = CassandraChatMemory(credential, table_name="{table}")
            graph = echo_graph(InMemoryCheckpointer(history=memory))
            assert said(graph) == {expected}
            say(graph, "{text}")
            os._exit(0)
        """
        run_program(cassandra, program)
        expected += [text, f"re: {text}"]
    assert texts(theirs.messages) == expected


def test_the_communitys_clear_also_ends_a_summary(on_cassandra, cassandra):
    table = f"{on_cassandra.prefix()}_chat"
    graph = echo_graph(InMemoryCheckpointer(history=on_cassandra.memory(table)))
    say(graph, "private")
    summary = HumanMessage("private", additional_kwargs={"lc_source": "summarization"})
    graph.update_state(thread(), {"messages": [summary]})
    theirs = CassandraChatMessageHistory("t", cassandra.session, cassandra.name, table)
    theirs.clear()
    theirs.add_user_message("anew")
    assert said(graph) == ["anew"]


def test_a_worker_with_a_slow_clock_writes_after_what_it_read(on_cassandra):
    memory = on_cassandra.memory()

    def worker():
        return echo_graph(InMemoryCheckpointer(history=memory))

    memory("t").clear()
    with clock_off_by(-300):
        say(worker(), "one")
    worker().invoke({"messages": [HumanMessage("two", id="2")]}, thread())
    with clock_off_by(-300):
        slow = worker()
        say(slow, "three")
        changes = [HumanMessage("edited", id="2"), RemoveMessage("re-2")]
        slow.update_state(thread(), {"messages": changes})
    assert said(worker()) == ["one", "re: one", "edited", "three", "re: three"]


@pytest.mark.parametrize("keep_last", [None, 1])
def test_a_memory_that_never_had_the_thread_is_filled_from_it(worker, make_memory, keep_last):
    memories = [make_memory(), make_memory()]
    graphs = [echo_graph(worker(history=one, keep_last=keep_last)) for one in memories]
    expected = []
    for turn in range(4):
        assert said(graphs[turn % 2]) == expected
        say(graphs[turn % 2], str(turn))
        expected += [str(turn), f"re: {turn}"]
        assert texts(memories[turn % 2]("t").messages) == said(echo_graph(worker())) == expected
    memories[1]("t").clear()
    assert said(graphs[1]) == []


def test_an_approval_outlives_a_memory_in_ram(worker):
    say(echo_graph(worker(history=InMemoryChatMemory())), "ask")
    memory = InMemoryChatMemory()
    result = echo_graph(worker(history=memory)).invoke(Command(resume="yes"), thread())
    assert texts(result["messages"]) == texts(memory("t").messages) == ["ask", "re: yes"]


@pytest.mark.parametrize("change", ["another keyspace", "a new table"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_memory_of_the_same_name_is_not_the_same_memory(
    worker, on_cassandra, cassandra, change, restart
):
    table = f"{on_cassandra.prefix()}_moved"
    memory = on_cassandra.memory(table)
    saver = worker(history=memory)
    say(echo_graph(saver), "one")
    with contextlib.ExitStack() as stack:
        if change == "a new table":
            cassandra.session.execute(f"DROP TABLE {cassandra.name}.{table}")
            cassandra.session.execute(memory.schema_cql().split("\n\n")[0])
        else:
            other = stack.enter_context(scratch_keyspace(cassandra.credential))
            memory = stack.enter_context(CassandraChatMemory(other.credential, table_name=table))
        if restart or change == "another keyspace":
            saver = worker(history=lambda id: memory(id)) if restart else worker(history=memory)
        state = say(echo_graph(saver), "two")["messages"]
        assert texts(state) == texts(memory("t").messages) == ["one", "re: one", "two", "re: two"]
