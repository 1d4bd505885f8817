"""Each name in `core/private.py` still exists in its package, and means what we take it to."""

import subprocess
import sys
from typing import TypedDict

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage
from langgraph.channels.binop import BinaryOperatorAggregate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import ERROR, RESUME
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Overwrite
from pydantic import BaseModel

from langgraph_nappai.core import private
from tests.runs.support import Caller
from tests.support.graphs import echo_graph, needs_transcripts, say, texts, thread
from tests.support.model import Shop


class Recorder(InMemorySaver):
    """LangGraph's own saver, with a list of what it was handed."""

    def __init__(self):
        super().__init__()
        self.configs, self.checkpoints, self.tasks = [], [], []

    def get_tuple(self, config):
        self.configs.append(config["configurable"])
        return super().get_tuple(config)

    def put(self, config, checkpoint, *args):
        self.configs.append(config["configurable"])
        self.checkpoints.append({**checkpoint, "values": dict(checkpoint["channel_values"])})
        return super().put(config, checkpoint, *args)

    def put_writes(self, config, writes, task_id, task_path=""):
        self.tasks.append((task_id, task_path, {channel for channel, _ in writes}))
        return super().put_writes(config, writes, task_id, task_path)

    def values(self, channel):
        return [one["values"][channel] for one in self.checkpoints if channel in one["values"]]


class State(TypedDict):
    n: int


def test_the_channels_that_start_nodes_and_the_paths_of_tasks():
    builder, saver = StateGraph(State), Recorder()
    for name in "abc":
        builder.add_node(name, lambda state: {})
    builder.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "c")
    builder.compile(checkpointer=saver).invoke({"n": 1}, thread(), durability="sync")
    assert [set(one["values"]) - {"n"} for one in saver.checkpoints] == [
        {private.INPUT_CHANNEL},
        {private.BRANCH_PREFIX + "a", private.BRANCH_PREFIX + "b"},
        {private.JOIN_PREFIX + "a+b:c"},
        {private.JOIN_PREFIX + "a+b:c"},
    ]
    assert saver.values(private.JOIN_PREFIX + "a+b:c")[-1] == set()
    assert private.NODE_PATH_PREFIX + "c" in [path for _, path, _ in saver.tasks]
    assert {one["v"] for one in saver.checkpoints} == {private.CHECKPOINT_VERSION}


def test_only_a_handled_error_is_written_with_its_channel():
    def fail(state):
        raise RuntimeError("the node failed")

    def channels(**options):
        saver = Recorder()
        builder = StateGraph(State).add_node(fail, **options).add_edge(START, "fail")
        try:
            builder.compile(checkpointer=saver).invoke({"n": 1}, thread(), durability="sync")
        except RuntimeError:
            assert not options
        return set().union(*(written for *_, written in saver.tasks if ERROR in written))

    assert private.HANDLED_ERROR_CHANNEL in channels(error_handler=lambda state: {"n": 2})
    assert channels() == {ERROR}


def test_the_path_of_an_error_handler_extends_its_nodes():
    builder = StateGraph(State).add_node("c", lambda _: 1 / 0, error_handler=lambda _: {"n": 2})
    builder.add_edge(START, "c").compile(saver := Recorder()).invoke({"n": 1}, thread())
    assert any(path.startswith(private.NODE_PATH_PREFIX + "c, ") for _, path, _ in saver.tasks)


def test_the_caller_writes_under_the_null_task():
    graph = echo_graph(saver := Recorder())
    say(graph, "ask")
    saver.tasks.clear()
    graph.invoke(Command(resume="yes"), thread(), durability="sync")
    assert (private.NULL_TASK_ID, "", {RESUME}) in saver.tasks


def test_a_control_tells_runs_apart():
    graph, controls = echo_graph(saver := Recorder()), []
    for _ in range(2):
        saver.configs.clear()
        say(graph, "hi")
        [control] = {private.control_of(one) for one in saver.configs}
        controls.append(control)
    assert None not in controls
    assert controls[0] is not controls[1]
    graph.get_state(thread())
    assert private.control_of(saver.configs[-1]) is None


class Watcher(Recorder):
    """Notes who makes each read, and marks a run's config and stack as we do."""

    def __init__(self):
        super().__init__()
        self.readers, self.ends = [], []

    def get_tuple(self, config):
        loop = private.starting_loop()
        self.readers.append(
            "loop" if loop else "update" if private.updating_saver() is self else "other"
        )
        if loop:
            named = set(private.Loop.__annotations__) - {"status", "checkpoint"}  # set later
            assert named <= set(vars(loop))
            for one in (loop.config, loop.checkpoint_config):
                one["configurable"][private.HIDDEN_CONFIG_PREFIX + "mark"] = True
            loop.stack.callback(lambda: self.ends.append((loop.status, len(self.checkpoints))))
        return super().get_tuple(config)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_loop_shows_in_a_runs_first_read_and_its_stack_unwinds_last(is_async):
    """If this fails, runs no longer take turns as a whole: only each write does."""
    graph, caller = echo_graph(saver := Watcher()), Caller(is_async)
    caller.say(graph, "hi")
    assert (saver.readers, saver.ends) == (["loop"], [("done", 3)])
    assert all(private.HIDDEN_CONFIG_PREFIX + "mark" in one for one in saver.configs)
    caller.call(graph, "get_state", thread())
    caller.call(graph, "update_state", thread(), {"note": 1})
    assert saver.readers[1:3] == ["other", "update"]


def test_the_statuses_of_a_loop():
    graph = echo_graph(saver := Watcher())
    say(graph, "ask")
    with pytest.raises(RecursionError):
        say(graph, "hi", thread() | {"recursion_limit": 1})
    assert [status for status, _ in saver.ends] == ["pending", "out_of_steps"]


def test_a_hidden_entry_of_the_config_is_not_streamed():
    chunks = echo_graph(Watcher()).stream({"messages": ["hi"]}, thread(), stream_mode="checkpoints")
    assert "mark" not in repr(list(chunks))


def test_the_form_of_an_interrupts_id():
    [asked] = say(echo_graph(Recorder()), "ask")["__interrupt__"]
    assert private.INTERRUPT_ID.fullmatch(asked.id)


@pytest.mark.parametrize(
    "write", [{private.OVERWRITE_KEY: ["new"]}, {"type": private.OVERWRITE_KEY, "value": ["new"]}]
)
def test_an_overwrite_as_json(write):
    if "type" in write and not hasattr(Overwrite([]), "type"):
        pytest.skip("this LangGraph knows only the first form")
    channel = BinaryOperatorAggregate(list, lambda old, new: old + new)
    channel.update([["old"]])
    channel.update([write])
    assert channel.get() == ["new"]


def test_a_delta_channel_stores_its_whole_value_as_a_snapshot():
    graph = echo_graph(saver := Recorder(), "delta")
    for text in "abcd":
        say(graph, text, durability="sync")
    [snapshot] = saver.values("messages")
    assert isinstance(snapshot, private.DeltaSnapshot)
    assert texts(snapshot.value)[:3] == ["a", "re: a", "b"]


@needs_transcripts
def test_the_fields_of_a_transcript_channel_in_their_order():
    assert private.Transcript._fields[:2] == ("transcript_id", "entries")
    assert private.Transcript("t", [], True).has_later_entries
    assert private.TranscriptEntry._fields[:3] == ("seq", "message_id", "value")
    assert private.TranscriptRef._fields == ("transcript_id", "head")
    write = private.TranscriptWrite("t", 1, 2)
    assert (write.transcript_id, write.base, write.head) == ("t", 1, 2)
    assert (list(write.entries), write.parent_transcript_id, write.fork_seq) == ([], None, None)


def test_a_serializer_says_whether_it_has_an_unpacking_hook():
    custom = JsonPlusSerializer(__unpack_ext_hook__=lambda code, data: data)
    assert private.has_custom_unpacking(custom)
    assert not private.has_custom_unpacking(JsonPlusSerializer())


def test_a_pydantic_model_has_no_state_but_its_slots():
    assert set(BaseModel.__slots__) == {"__dict__", *private.PYDANTIC_SLOTS}
    message = HumanMessage("hi", id="1", unknown_field=2)
    rebuilt = object.__new__(HumanMessage)
    for name in ("__dict__", *private.PYDANTIC_SLOTS):
        object.__setattr__(rebuilt, name, getattr(message, name))
    assert rebuilt == message
    assert rebuilt.model_dump(exclude_unset=True) == message.model_dump(exclude_unset=True)


def test_a_summary_is_told_from_other_messages():
    model = FakeListChatModel(responses=["they chatted"])
    summarize = SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 1))
    graph = Shop().agent(InMemorySaver(), [summarize])
    say(graph, "one")
    messages = say(graph, "two")["messages"]
    assert "they chatted" in messages[0].text
    assert list(map(private.is_summary, messages)) == [True, False, False]


def test_where_a_deep_agent_keeps_its_summary():
    summarization = pytest.importorskip("deepagents.middleware.summarization")
    assert private.DEEP_AGENT_SUMMARY in summarization.SummarizationState.__annotations__


def test_the_timer_of_the_driver(cassandra):
    if "libev" not in cassandra.session.cluster.connection_class.__module__:
        pytest.skip("the driver was built without libev")
    assert callable(private.driver_timer().stop)


def test_the_module_does_not_import_the_driver():
    code = "import sys, langgraph_nappai.core.private; sys.exit('cassandra' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_id_of_a_question_is_known_before_it_is_asked():
    graph = echo_graph(saver := InMemorySaver())
    [asked] = say(graph, "ask")["__interrupt__"]
    found = saver.get_tuple(thread())
    place = found.checkpoint, found.metadata["step"], "answer", graph.nodes["answer"]
    assert private.question_id(*place) == asked.id


def test_each_checkpoint_id_can_be_adjusted_with_its_threads_id_in_hand(monkeypatch):
    from langgraph.pregel import _checkpoint

    threads = []
    monkeypatch.setattr(_checkpoint, "uuid6", _checkpoint.uuid6)  # to put it back afterwards
    private.pass_checkpoint_ids_through(lambda name, id: threads.append(name) or id)
    graph = echo_graph(InMemorySaver())
    say(graph, "hi")
    graph.update_state(thread(), {"note": 1})
    assert len(threads) >= 4
    assert set(threads) == {"t"}


def test_a_serializer_tells_its_allowlist():
    strict = JsonPlusSerializer(allowed_msgpack_modules=[("app", "Refund")])
    names = [("app", "Refund"), ("uuid", "UUID"), ("app", "Other")]
    assert [private.is_listed(strict, *name) for name in names] == [True, True, False]
    assert not private.has_allowlist(JsonPlusSerializer(allowed_msgpack_modules=True))
