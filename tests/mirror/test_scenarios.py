"""Twenty things that happen to a conversation, on two kinds of graph, sync and async."""

import asyncio
import contextlib
from functools import partial

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage

from langgraph_nappai import StorageError
from tests.support.faults import outage
from tests.support.graphs import texts, thread
from tests.support.model import Shop, approval, assert_valid

REFUND = ["refund", "calling refund", "refunded", "re: refunded"]
ONE, TWO = ["one", "re: one"], ["two", "re: two"]


class Worker:
    def __init__(self, saver, shop, build, is_async):
        self.saver, self.graph, self.is_async = saver, build(shop, saver), is_async

    def call(self, method, *args, **options):
        if self.is_async:
            return asyncio.run(getattr(self.graph, f"a{method}")(*args, **options))
        return getattr(self.graph, method)(*args, **options)

    def say(self, text, id=None, **options):
        message = {"role": "user", "content": text} | ({"id": id} if id else {})
        return self.call("invoke", {"messages": [message]}, thread(), **options)

    def approve(self):
        return self.call("invoke", approval(self.saver.get_thread("t")), thread())

    def retry(self):
        return self.call("invoke", None, thread())

    def update(self, *messages):
        self.call("update_state", thread(), {"messages": list(messages)}, "model")

    @property
    def messages(self):
        return self.call("get_state", thread()).values.get("messages", [])

    @property
    def state(self):
        return texts(self.messages)


class World:
    def __init__(self, memory, make_saver, build, is_async):
        self.memory, self.shop, self.outage = memory, Shop(), partial(outage, memory)
        self._make = lambda: Worker(make_saver(history=memory), self.shop, build, is_async)
        self.worker = self._make()

    def restarted(self):
        """A worker whose checkpointer is empty: all it has is the chat memory."""
        return self._make()

    @property
    def transcript(self):
        return texts(self.memory("t").messages)


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture(params=[Shop.agent, Shop.hand_built], ids=["agent", "subgraph"])
def world(request, memory, make_saver, is_async):
    return World(memory, make_saver, request.param, is_async)


def test_two_turns(world):
    world.worker.say("one")
    world.worker.say("two")
    assert world.transcript == world.worker.state == ONE + TWO


def test_approve_and_the_transcript_while_waiting(world):
    world.worker.say("refund")
    assert world.transcript == REFUND[:2]
    world.worker.approve()
    assert (world.transcript, world.shop.refunds) == (REFUND, 1)


def test_resume_after_a_tool_failure(world):
    world.shop.broken.add("lookup")
    with pytest.raises(ConnectionError):
        world.worker.say("lookup")
    world.worker.retry()
    assert world.transcript == ["lookup", "calling lookup", "shipped", "re: shipped"]


def test_durability_exit(world):
    world.worker.say("one", durability="exit")
    world.restarted().say("two", durability="exit")
    assert world.transcript == ONE + TWO


def test_a_resend_is_known_by_its_id_alone(world):
    for id in ("same", "same", None):
        world.worker.say("one", id)
    assert world.transcript.count("one") == world.worker.state.count("one") == 2


def test_the_refund_is_recorded_when_the_model_then_fails(world):
    world.worker.say("refund")
    world.shop.broken.add("model")
    with pytest.raises(ConnectionError):
        world.worker.approve()
    assert world.transcript == world.restarted().state == REFUND[:3]


@pytest.mark.parametrize("lands", [False, True], ids=["refused", "answer lost"])
def test_a_failed_write_neither_repeats_the_tool_nor_loses_the_reply(world, lands, caplog):
    world.worker.say("refund")
    with world.outage(lands):
        world.worker.approve()
        with pytest.raises(StorageError, match="1 threads are not yet stored"):
            world.worker.saver.flush()
    assert "goes on without its transcript" in caplog.text
    world.worker.retry()
    assert (world.transcript, world.shop.refunds) == (REFUND, 1)


def test_state_model_input_and_transcript_after_a_restart(world):
    world.worker.say("one")
    worker = world.restarted()
    assert worker.state == ONE
    worker.say("two")
    assert world.shop.prompts[-1] == [*ONE, "two"]
    assert world.transcript == ONE + TWO


def test_a_restart_while_paused_closes_the_call(world):
    world.worker.say("refund")
    worker = world.restarted()
    closure = worker.messages[-1]
    assert ("approval" in closure.content, closure.status) == (True, "error")
    assert worker.saver.list_threads(status="interrupted") == []
    assert world.transcript == REFUND[:2]
    worker.say("one")
    assert world.transcript == world.restarted().state == [*REFUND[:2], closure.content, *ONE]
    assert world.shop.refunds == 0


def test_an_operators_update_is_recorded_at_once(world):
    world.worker.say("one")
    world.worker.update(AIMessage("a note"))
    assert world.transcript == [*ONE, "a note"]


def test_a_removed_message_stays_removed_also_after_a_restart(world):
    world.worker.say("one", "gone")
    world.worker.update(RemoveMessage("gone"))
    world.worker.say("two")
    assert world.worker.state == world.restarted().state == ["re: one", *TWO]
    assert world.transcript == ONE + TWO


def test_an_edit_survives_a_restart(world):
    world.worker.say("card 4111", "card")
    world.worker.update(HumanMessage("card ****", id="card"))
    assert world.transcript == world.restarted().state == ["card ****", "re: card 4111"]


def test_a_fork_survives_a_restart(world):
    worker = world.worker
    worker.say("one")
    base = worker.graph.get_state(thread()).config
    worker.say("two")
    abandoned = worker.graph.get_state(thread()).config
    worker.call("invoke", {"messages": [("user", "other")]}, base)
    assert world.restarted().state == [*ONE, "other", "re: other"]
    assert world.transcript == [*ONE, *TWO, "other", "re: other"]
    worker.call("update_state", abandoned, None, "__copy__")
    assert world.restarted().state == ONE + TWO


def test_old_rows_without_ids(world):
    world.memory("t").add_messages(
        [HumanMessage("one", id=None), AIMessage("re: one", id=None)] * 2
    )
    world.worker.say("two")
    assert world.transcript == world.restarted().state == ONE + ONE + TWO
    world.worker.update(RemoveMessage(world.worker.messages[0].id))
    assert world.restarted().state == ["re: one", *ONE, *TWO]


def test_two_workers_take_turns(world):
    workers, expected = [world.worker, world.restarted()], []
    for turn in range(4):
        workers[turn % 2].say(str(turn), f"id{turn}")
        expected += [str(turn), f"re: {turn}"]
        assert world.shop.prompts[-1] == expected[:-1]
    assert workers[0].state == expected
    workers[1].update(RemoveMessage("id0"), HumanMessage("edited", id="id1"))
    assert workers[0].state == ["re: 0", "edited", *expected[3:]]


def test_additions_and_a_clear_from_outside(world):
    world.worker.say("one")
    world.memory("t").add_ai_message("a notice")
    world.worker.say("two")
    assert world.shop.prompts[-1] == [*ONE, "a notice", "two"]
    world.memory("t").clear()
    world.worker.say("one")
    assert world.transcript == world.worker.state == ONE


def test_additions_wait_while_an_approval_does(world):
    world.worker.say("refund")
    world.memory("t").add_user_message("are you there?")
    assert world.worker.state == REFUND[:2]
    world.worker.approve()
    assert world.shop.refunds == 1
    assert (
        world.worker.state == world.restarted().state == [*REFUND[:3], "are you there?", REFUND[3]]
    )
    world.worker.say("one")
    assert_valid(world.restarted().messages)


def test_a_failed_run_can_be_retried_until_another_worker_moves_on(world):
    world.shop.broken.add("lookup")
    with contextlib.suppress(ConnectionError):
        world.worker.say("lookup")
    world.memory("t").add_ai_message("sorry")
    assert world.worker.state == ["lookup", "calling lookup"]
    assert world.worker.saver.get_thread("t").status == "error"
    world.restarted().say("one")
    world.worker.say("two")
    assert world.shop.prompts[-1][3:] == ["sorry", *ONE, "two"]
