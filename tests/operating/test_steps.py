"""`list_steps`, `get_values` and `list_messages`."""

import operator
import time
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph import func
from langgraph.types import interrupt

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer
from langgraph_nappai.operating.tokens import Tokens
from tests.runs.support import in_a_row, message
from tests.support.graphs import CHANNELS, echo_graph, said, say, texts, thread

USAGE = {"input_tokens": 7, "output_tokens": 5, "total_tokens": 12}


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
        return {"messages": [AIMessage("so", usage_metadata=USAGE)], "note": (1, 2)}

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


@pytest.mark.parametrize("limit", [1, 50])
@pytest.mark.parametrize("has_ids", [False, True])
def test_tokens_count_once_though_a_node_writes_the_whole_chat(has_ids, limit):
    def reply(state):
        number = str(len(state["messages"]))
        new = AIMessage(number, id=number if has_ids else None, usage_metadata=USAGE)
        return {"messages": [*state["messages"], new]}

    saver, idle = InMemoryCheckpointer(), dict.fromkeys("abcd", lambda _: {"note": 1})
    graph = in_a_row(**idle, reply=reply).compile(checkpointer=saver)
    for _ in range(3):
        graph.invoke(message("hi"), thread())
    tasks = [task for step in saver.list_steps("t", limit=limit) for task in step.tasks]
    assert [task.tokens for task in tasks if task.tokens] == [12] * min(limit, 3)


def test_tokens_count_once_for_a_message_that_gets_its_id_later():
    def reply(state):
        return {"messages": [AIMessage("so", usage_metadata=USAGE)]}

    saver = InMemoryCheckpointer()
    builder = in_a_row(reply=reply, review=lambda state: {"messages": state["messages"][-1:]})
    for _ in range(2):
        builder.compile(checkpointer=saver).invoke(message("hi"), thread())
    tasks = [task for step in saver.list_steps("t") for task in step.tasks]
    assert [(task.node, task.tokens) for task in tasks if task.tokens] == [("reply", 12)] * 2


def test_a_task_of_the_functional_api_shows_its_result_and_tokens(saver):
    draft = func.task(name="draft")(lambda: AIMessage("so", usage_metadata=USAGE))

    @func.entrypoint(checkpointer=saver)
    def main(_):
        return interrupt(draft().result().text)

    main.invoke(1, thread())
    caller, called = saver.list_steps("t")[0].tasks
    assert (caller.node, caller.status) == ("main", "interrupted")
    assert (called.writes["return"].text, called.tokens) == ("so", 12)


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


def test_messages_that_were_written_without_ids_have_their_times():
    saver = InMemoryCheckpointer()
    state = TypedDict("State", {"messages": Annotated[list, operator.add]})  # noqa: UP013
    graph = in_a_row(state, reply=lambda _: {"messages": [("ai", "so")]})
    for _ in range(2):
        graph.compile(checkpointer=saver).invoke({"messages": [("user", "hi")]}, thread())
    times = [step.at for step in reversed(saver.list_steps("t")) if step.tasks]
    assert [one.at for one in saver.list_messages("t")] == times
    assert [one.at for one in saver.list_messages("t", before="place-2")] == times[:2]


def test_a_state_without_keys_shows_its_writes():
    saver, builder = (
        InMemoryCheckpointer(),
        in_a_row(Annotated[list, operator.add], add=lambda _: [2]),
    )
    builder.compile(checkpointer=saver).invoke([1], thread())
    assert saver.list_steps("t")[0].tasks[0].writes == {"__root__": [2]}


@pytest.mark.parametrize(
    "ids", [(None, "a", None, "b"), (None, "a", "b", "b"), ("a", "a", None, "b")]
)
def test_tokens_do_not_depend_on_when_older_langgraph_names_a_message(ids):
    tokens, written = Tokens(), (AIMessage("so", id=id, usage_metadata=USAGE) for id in ids)
    assert [tokens.count([[one]]) for one in written] == [12, 0, 12, 0]
