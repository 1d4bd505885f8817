"""`list_steps`, `get_values` and `list_messages`."""

import time

import pytest
from langchain_core.messages import AIMessage

from langgraph_nappai import InMemoryChatMemory
from tests.runs.support import in_a_row, message
from tests.support.graphs import CHANNELS, echo_graph, said, say, texts, thread


def nodes(steps):
    return [[task.node for task in step.tasks] for step in reversed(steps)]


def test_a_failed_tool_is_named_with_its_error(saver, shop, call):
    shop.broken = {"lookup"}
    with pytest.raises(ConnectionError):
        say(shop.agent(saver), "lookup")
    [task] = call(saver, "list_steps", "t")[0].tasks
    assert (task.node, task.tool, task.status) == ("tools", "lookup", "error")
    assert "lookup is down" in task.error


def test_a_step_has_its_time_tokens_and_changes(saver, call):
    def think(state):
        time.sleep(0.05)
        usage = {"input_tokens": 7, "output_tokens": 5, "total_tokens": 12}
        return {"messages": [AIMessage("so", usage_metadata=usage)], "note": (1, 2)}

    graph = in_a_row(think=think, echo=lambda state: state).compile(checkpointer=saver)
    graph.invoke(message("hi"), thread())
    steps = call(saver, "list_steps", "t")
    assert nodes(steps) == [[], ["__start__"], ["think"], ["echo"]]
    assert [step.number for step in steps] == [2, 1, 0, -1]
    [[echoed], [thought]] = (step.tasks for step in steps[:2])
    assert (thought.tokens, echoed.tokens, thought.writes["note"]) == (12, None, (1, 2))
    assert thought.seconds >= 0.045
    before, after = (call(saver, "get_values", "t", id) for id in (steps[1].parent_id, steps[1].id))
    assert (texts(before["messages"]), texts(after["messages"])) == (["hi"], ["hi", "so"])
    assert after.keys() == {"messages", "note"}
    assert saver.get_values("unknown") is None


def test_the_wait_for_a_person_is_no_part_of_a_nodes_time(saver):
    graph = echo_graph(saver)
    say(graph, "ask")
    [waiting] = saver.list_steps("t")[0].tasks
    time.sleep(0.2)
    began = time.time()
    saver.answer(graph, "t", {saver.get_thread("t").interrupts[0].id: "yes"})
    elapsed = time.time() - began
    [done] = saver.list_steps("t")[0].tasks
    assert (waiting.status, done.status) == ("interrupted", "finished")
    assert done.seconds <= elapsed


def test_subgraphs_are_linked_and_forks_marked(saver, shop):
    graph = shop.hand_built(saver)
    say(graph, "lookup")
    [work] = [task for step in saver.list_steps("t") for task in step.tasks if task.subgraphs]
    inner = saver.list_steps("t", checkpoint_ns=work.subgraphs[0])
    assert (work.node, nodes(inner)[-2:]) == ("work", [["approve"], ["tools"]])
    assert not any(step.is_fork for step in saver.list_steps("t"))
    second = say(graph, "two")["messages"][-2]
    say(graph, "TWO", saver.config_before("t", second.id))
    assert sum(step.is_fork for step in saver.list_steps("t")) == 1


def test_pages_of_steps_join_up(saver):
    graph = echo_graph(saver)
    for text in ("one", "two", "ask"):
        say(graph, text)
    whole, paged = saver.list_steps("t"), []
    while page := saver.list_steps("t", limit="1", before=paged[-1].id if paged else None):
        paged += page
    assert [(s.id, s.is_fork) for s in paged] == [(s.id, False) for s in whole]
    assert [s.id for s in saver.list_steps("t", after=whole[3].id)] == [s.id for s in whole[:3]]


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("kind", CHANNELS)
def test_messages_come_with_times_a_page_at_a_time(make_saver, call, kind, has_history):
    saver = make_saver(history=InMemoryChatMemory() if has_history else None)
    graph = echo_graph(saver, kind)
    for text in ("one", "two", "three"):
        say(graph, text)
    last = call(saver, "list_messages", "t", limit=4)
    first = call(saver, "list_messages", "t", before=last[0].message.id)
    assert texts(one.message for one in first + last) == said(graph)
    times = [one.at for one in first + last]
    assert all(times)
    assert times == sorted(times)
    assert texts(saver.get_values("t")["messages"]) == said(graph)
    assert saver.list_messages("unknown") == []
