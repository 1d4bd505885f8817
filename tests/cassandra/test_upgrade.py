"""A rolling upgrade from the last commit that wrote format 1, which runs here as it was."""

import functools
import uuid

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from langgraph_nappai import InMemoryCheckpointer
from tests.support.graphs import thread
from tests.support.releases import GRAPHS, Worker, cipher, process_of
from tests.support.shapes import text

FORMAT_1 = "1f55796"


class RefusedError(Exception):
    """The old worker has asked to be upgraded."""


@pytest.fixture(scope="module")
def old_process(cassandra, tmp_path_factory):
    with process_of(FORMAT_1, tmp_path_factory.mktemp("old"), cassandra.environment()) as call:
        yield call


@pytest.fixture
def setting():
    return "plain"


@pytest.fixture
def old_worker(old_process, prefix, setting):
    """Makes workers of the old commit, each a function of a method's name and its arguments."""

    def call(name, *request):
        answer = old_process(name, prefix, setting, *request)
        error = answer.get("error", "")
        if error.startswith("StorageError") and "upgrade langgraph-nappai" in error:
            raise RefusedError(error)
        assert not error
        return answer["result"]

    return lambda: functools.partial(call, uuid.uuid4().hex)


@pytest.fixture
def new_worker(worker, on_cassandra, prefix, setting):
    def make():
        if setting == "history":
            return Worker(worker(history=on_cassandra.memory(f"{prefix}_chat"), ttl=86400))
        return Worker(worker(serde=cipher() if setting == "encrypted" else None))

    return make


def contents(name, turns):
    stock = Worker(InMemorySaver())
    stock.talk(name, 0, turns)
    return comparable(stock.state(name))


def comparable(state):
    """Ids and times differ from run to run, so messages count by their type and text."""
    if isinstance(state, dict) and "messages" in state:
        return [message[:2] for message in state["messages"]]
    return state


def assert_right_or_refused(old, new, name):
    for method in ("state", "checkpoints"):
        try:
            seen = old(method, name)
        except RefusedError:
            continue
        assert seen == getattr(new, method)(name)


QUICK = [("nested_subgraphs", "history"), ("send_the_state", "encrypted"), ("delta", "plain")]
SLOW = [
    pytest.param(name, setting, marks=pytest.mark.slow)
    for name in GRAPHS
    for setting in ("plain", "encrypted", "history")
    if (name, setting) not in [*QUICK, ("delta", "history")]  # history= takes no delta channel
]


@pytest.mark.parametrize(("name", "setting"), QUICK + SLOW)
def test_an_old_thread_opens_whole_and_goes_on(old_worker, new_worker, name, setting):
    if setting == "history" and name in ("deep_agent", "deep_agent_with_files", "functional"):
        pytest.skip("the old release refuses history= for this graph, so it stored no such thread")
    old, new = old_worker(), new_worker()
    old("talk", name, 0, 5)
    assert new.checkpoints(name) == old("checkpoints", name)
    assert comparable(new.state(name)) == contents(name, 5)
    before = new.checkpoints(name)

    new.talk(name, 5, 8)
    cold = new_worker()
    assert_right_or_refused(old, cold, name)
    assert_right_or_refused(old_worker(), cold, name)
    assert comparable(cold.state(name)) == contents(name, 8)
    assert cold.checkpoints(name).keys() > before.keys()

    cold.saver.prune([name])
    assert comparable(new_worker().state(name)) == contents(name, 8)


def test_a_thread_that_waits_in_a_subgraph_is_resumed(old_worker, new_worker):
    old, new = old_worker(), new_worker()
    old("talk", "shop", 0, 12)
    old("ask_for_refund", "shop")
    before = old("state", "shop")["messages"]
    assert [one.thread_id for one in new.saver.list_threads(status="interrupted")] == ["shop"]
    *same, result, answer = new.approve("shop")["messages"]
    assert (same, result[1], answer[1]) == (before, "refunded", "re: refunded")
    assert_right_or_refused(old, new, "shop")


def test_a_thread_that_waits_in_a_subgraph_of_a_task_is_resumed(old_worker, new_worker):
    old, new = old_worker(), new_worker()
    old("ask_for_refund", "delegated")
    assert new.saver.get_thread("delegated").status == "interrupted"
    new.saver.prune(["delegated"])
    said = [text for _, text, _ in new_worker().approve("delegated")["messages"]]
    assert said == ["refund", "calling refund", "refunded", "re: refunded"]
    spaces = {one.config["configurable"]["checkpoint_ns"] for one in new.saver.list(None)}
    assert len(spaces) == 3


@pytest.mark.parametrize("change", ["writes", "subgraph", "copy"])
def test_a_warm_old_worker_notices_a_change_that_leaves_the_head(old_worker, new_worker, change):
    old, new = old_worker(), new_worker()
    old("talk", "shop", 0, 12)
    old("ask_for_refund", "shop")
    old("checkpoints", "shop")
    state = GRAPHS["shop"](new.saver)[0].get_state(thread("shop"), subgraphs=True)
    update = {"messages": [*state.values["messages"], ("user", text(5000))]}
    if change == "writes":
        new.saver.put_writes(state.config, [*update.items()], "task")
    elif change == "subgraph":
        GRAPHS["shop"](new.saver)[0].update_state(state.tasks[0].state.config, update)
    else:
        new.saver.copy_thread("shop", "shop/copy")
    assert_right_or_refused(old, new, "shop/copy" if change == "copy" else "shop")


def test_an_old_worker_does_not_write_to_an_upgraded_thread(old_worker, new_worker):
    old, new = old_worker(), new_worker()
    old("talk", "agent", 0, 3)
    new.talk("agent", 3, 4)
    before = new.checkpoints("agent")
    with pytest.raises(RefusedError):
        old("talk", "agent", 4, 5)
    assert new_worker().checkpoints("agent") == before


@pytest.mark.parametrize("setting", ["plain", "encrypted"])
def test_named_states_open_and_an_older_worker_refuses_new_ones(old_worker, new_worker):
    old, new = old_worker(), new_worker()
    for thread_id, size in [(None, 10), ("t", 10), (None, 600_000), ("t", 600_000)]:
        key = f"k{size}"
        old("save", {"old": text(size)}, key, thread_id)
        assert new.load(key, thread_id) == {"old": text(size)}
        new.save({"new": text(size)}, key, thread_id)
        with pytest.raises(AssertionError, match="upgrade langgraph-nappai"):
            old("load", key, thread_id)


@pytest.mark.parametrize("setting", ["history"])
def test_a_transcript_goes_on_with_each_message_once(old_worker, new_worker, on_cassandra, prefix):
    old_worker()("talk", "agent", 0, 3)
    memory = on_cassandra.memory(f"{prefix}_chat")
    refilled = Worker(InMemoryCheckpointer(history=memory))
    assert comparable(refilled.state("agent")) == contents("agent", 3)
    new_worker().talk("agent", 3, 5)
    assert [[one.type, one.content] for one in memory("agent").messages] == contents("agent", 5)


@pytest.mark.parametrize("setting", ["history"])
def test_an_old_worker_reads_and_adds_to_a_forked_transcript(old_worker, on_cassandra, prefix):
    memory = on_cassandra.memory(f"{prefix}_chat")
    new = Worker(InMemoryCheckpointer(history=memory))
    new.talk("agent", 0, 3)
    second = [one for one in memory("agent").page() if one.type == "human"][1]
    graph, input_of = GRAPHS["agent"](new.saver)
    graph.invoke(input_of(1), new.saver.config_before("agent", second.id))
    old = old_worker()
    assert comparable(old("state", "agent")) == contents("agent", 2)
    old("talk", "agent", 2, 3)
    shown = memory("agent").page()
    assert [[one.type, one.content] for one in shown] == contents("agent", 3)
    assert memory("agent").page(before=shown[-1].id) == shown[:-1]
