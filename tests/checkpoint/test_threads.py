"""Status, metadata and locks."""

import asyncio
import operator
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer
from tests.support.graphs import echo_graph, say, thread
from tests.support.model import Shop, approval


class Log(TypedDict):
    log: Annotated[list, operator.add]


def ids(threads):
    return [found.thread_id for found in threads]


def test_threads_are_listed_by_status_and_metadata_newest_first(saver):
    graph = echo_graph(saver)
    for name, text, user in [("a", "ask", 1), ("b", "hi", 1), ("c", "ask", 2), ("d", "ask", 1)]:
        say(graph, text, thread(name, user_id=user))
    with pytest.raises(RuntimeError):
        say(graph, "fail", thread("e"))
    assert ids(saver.list_threads()) == ["e", "d", "c", "b", "a"]
    assert ids(saver.list_threads(limit="2")) == ["e", "d"]
    assert ids(saver.list_threads(status=" Interrupted ", filter={"user_id": "1"})) == ["d", "a"]
    assert ids(saver.list_threads(status="interrupted", filter={"user_id": 2}, limit=1)) == ["c"]
    assert ids(saver.list_threads(status="finished")) == ["b"]
    assert saver.list_threads(status="pending") == saver.list_threads(limit=0) == []
    [failed] = saver.list_threads(status="error")
    assert failed.errors == ["RuntimeError('the node failed')"]
    assert failed.config == thread("e")
    assert saver.get_thread("unknown") is None
    with pytest.raises(ValueError, match="finished, interrupted, error, paused, pending"):
        saver.list_threads(status="waiting")


def test_metadata_is_gathered_across_runs(saver):
    graph, user = echo_graph(saver), uuid.uuid4()
    say(graph, "ask", thread(user_id=user) | {"metadata": {"plan": "free"}})
    graph.invoke(Command(resume="yes"), thread() | {"metadata": {"plan": "paid"}})
    [found] = saver.list_threads(filter={"user_id": user})
    assert found.metadata == {"user_id": str(user), "plan": "paid"}
    assert "user_id" not in saver.get_tuple(thread()).metadata


def test_secrets_in_the_config_are_not_stored(saver, make_saver):
    names = ["api_key", "PASSWORD", "access_token", "openaiApiKey", "X-API-Key", "Authorization"]
    config = thread(max_tokens=5, **dict.fromkeys(names, "hunter2"))
    say(Shop().hand_built(saver), "lookup", config | {"metadata": {"token": "explicit"}})
    assert "hunter2" not in repr(list(saver.list(thread())))
    assert saver.get_thread("t").metadata == {"max_tokens": 5, "token": "explicit"}
    own = make_saver(secret_names=["pin"])
    say(echo_graph(own), "hi", thread("own", card_pin=1, token="kept"))
    assert own.get_thread("own").metadata == {"token": "kept"}


@pytest.mark.parametrize("also_in_config", [False, True])
def test_secrets_that_a_server_copies_into_the_metadata_are_not_stored(saver, also_in_config):
    copied = {"openai_api_key": "hunter2", "llm": {"key": "hunter2"}, "user_id": "u1"}
    config = thread(checkpoint_ns="", **copied) | {"metadata": copied if also_in_config else {}}
    saver.put(config, empty_checkpoint(), {"step": -1, "labels": ["a"], **copied}, {})
    assert saver.get_tuple(thread()).metadata == {"step": -1, "labels": ["a"], "user_id": "u1"}
    assert saver.get_thread("t").metadata == {"labels": ["a"], "user_id": "u1"}


def test_only_the_scalars_of_a_runs_metadata_are_stored(saver):
    say(echo_graph(saver), "hi", thread() | {"metadata": {"n": 1, "list": [1], "dict": {"a": 1}}})
    assert saver.get_thread("t").metadata == {"n": 1}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_the_last_word_of_a_task_decides(saver, durability):
    failures = [True, False, True, False]

    def node(_):
        if failures.pop(0):
            raise ValueError("bad")
        return {"log": [interrupt("?")]}

    graph = StateGraph(Log).add_node(node).add_edge(START, "node").compile(saver)
    seen = []
    for given in [{"log": []}, None, None, Command(resume=1)]:
        try:
            graph.invoke(given, thread(), durability=durability)
        except ValueError:
            assert ids(saver.list_threads(status="error")) == ["t"]
            assert saver.list_threads(status="interrupted") == []
        seen.append(saver.get_thread("t").status)
    assert seen == ["error", "interrupted", "error", "finished"]


def test_of_parallel_interrupts_only_the_unanswered_remain(saver):
    builder = StateGraph(Log).add_node("ask", lambda name: {"log": [interrupt(name)]})
    builder.add_conditional_edges(START, lambda _: [Send("ask", "a"), Send("ask", "b")])
    graph = builder.compile(saver)
    graph.invoke({"log": []}, thread())
    first, second = saver.get_thread("t").interrupts
    graph.invoke(Command(resume={first.id: 1}), thread())
    assert saver.get_thread("t").interrupts == [second]


@pytest.mark.parametrize("defer", [False, True])
def test_a_pause_before_a_join_is_paused(saver, defer):
    builder = StateGraph(Log).add_node("join", lambda _: None, defer=defer)
    for name in "ab":
        builder.add_node(name, lambda _: None).add_edge(START, name)
    graph = builder.add_edge(["a", "b"], "join").compile(saver, interrupt_before=["join"])
    graph.invoke({"log": []}, thread())
    assert ids(saver.list_threads(status="paused")) == ["t"]
    graph.invoke(None, thread())
    assert saver.get_thread("t").status == "finished"


def test_a_join_that_never_fills_is_finished(saver):
    builder = StateGraph(Log)
    for name in ("a", "b", "join"):
        builder.add_node(name, lambda _: None)
    builder.add_edge(START, "a").add_edge(["a", "b"], "join")
    builder.compile(saver).invoke({"log": []}, thread())
    assert saver.get_thread("t").status == "finished"


def test_two_simultaneous_approvals_run_the_tool_once(saver):
    shop, start = Shop(), threading.Barrier(2)
    graph = shop.agent(saver)

    def approve(waiting):
        start.wait()
        with saver.lock(waiting.thread_id, timeout=30) as now:
            if now == waiting:
                graph.invoke(approval(waiting), waiting.config)

    for turn in range(5):
        say(graph, "refund")
        with ThreadPoolExecutor() as pool:
            list(pool.map(approve, saver.list_threads(status="interrupted") * 2))
        assert shop.refunds == turn + 1


def test_the_same_question_asked_again_is_another_moment(saver):
    def insist(_):
        while interrupt("age?") != 42:
            pass

    graph = StateGraph(Log).add_node(insist).add_edge(START, "insist").compile(saver)
    graph.invoke({"log": []}, thread())
    before = saver.get_thread("t")
    assert saver.get_thread("t") == before
    graph.invoke(Command(resume=1), thread())
    assert saver.get_thread("t") != before


async def test_a_waiter_that_times_out_or_is_cancelled_leaves_the_lock_usable(saver):
    async def take(seconds):
        async with saver.alock("t", seconds) as now:
            return now

    async with saver.alock("t"):
        with pytest.raises(TimeoutError, match="'t' is still locked"):
            await take("0.05")
        cancelled, patient = asyncio.create_task(take(None)), asyncio.create_task(take(30))
        await asyncio.sleep(0.05)
        cancelled.cancel()
        assert not patient.done()
    assert await patient is None
    assert await take(0) is None


def test_slips_that_would_hit_the_wrong_threads_or_none(make_saver):
    saver = make_saver()
    say(echo_graph(saver), "one")
    assert saver.list_threads(filter={"user_id": None}) == []
    [found] = saver.list_threads()
    with pytest.raises(TypeError, match="ThreadInfo"):
        saver.delete_thread(found)
    with pytest.raises(TypeError, match="filter"):
        saver.list_threads(filter="user_id=1")
    with pytest.raises(TypeError, match="secret_names"):
        make_saver(secret_names=None)


def test_an_empty_user_id_leaves_the_owner(saver):
    graph = echo_graph(saver)
    say(graph, "hi", thread(user_id="ana", note="first"))
    say(graph, "hi", thread(user_id="", note=""))
    [found] = saver.list_threads(filter={"user_id": "ana"})
    assert found.metadata == {"user_id": "ana", "note": ""}


def test_a_newcomers_mistakes_are_named():
    with pytest.raises(TypeError, match="pass the chat memory as history="):
        InMemoryCheckpointer(InMemoryChatMemory())
    with pytest.raises(TypeError, match=r"Checkpointer\.list_threads\(\) got an unexpected"):
        InMemoryCheckpointer().list_threads(user_id="ana")
