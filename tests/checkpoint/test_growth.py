"""A turn costs what it changed, whatever the graph's shape, and a cold read does not pay for it."""

import contextlib
import functools
import sqlite3
import statistics
import time

import pytest
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from benchmarks.workload import SupportChat
from langgraph_nappai import InMemoryCheckpointer
from tests.support.faults import postpone_commits
from tests.support.graphs import thread
from tests.support.memory import held_by
from tests.support.more_shapes import MORE_SHAPES
from tests.support.shapes import SHAPES
from tests.support.tables import watching

ALL = SHAPES | MORE_SHAPES
# For an average turn from the 26th to the 30th, by when each state is 25 to 100 KB.
KILOBYTES = {
    "agent": 18,
    "react_agent": 22,
    "supervisor": 55,
    "swarm": 30,
    "deep_agent": 20,
    "dict_without_reducer": 10,
    "two_lists_without_reducer": 12,
    "edit_in_the_middle": 14,
    "sliding_window": 12,
    "send_the_state": 14,
    "pydantic_state": 18,
    "dataclass_state": 18,
    "pydantic_subgraph": 24,
    "dataclass_subgraph": 24,
    "nested_subgraphs": 24,
    "subgraph_with_memory": 18,
    "subgraph_in_a_task": 24,
    "growing_string": 10,
    "functional": 20,
    "deep_agent_with_files": 24,
    "whole_history": 24,
}
# Under a cipher, each value repeats up to 512 of its newest bytes until they fill a chunk.
ENCRYPTED = 1.2
WEEK = 7 * 86400
QUICK = ALL.keys() - {"deep_agent", "deep_agent_with_files", "swarm", "dataclass_state"}


def quick(cases, *chosen):
    """All of the cases, of which only the chosen run by default."""
    return [
        case if case in chosen else pytest.param(case, marks=pytest.mark.slow) for case in cases
    ]


def cipher(encrypted=True):
    return EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16) if encrypted else None


def comparable(value):
    """A state without the ids that LangGraph draws and the times that it reads from the clock."""
    if isinstance(value, BaseMessage):
        calls = [(call["name"], call["args"]) for call in getattr(value, "tool_calls", ())]
        return type(value), value.content, value.name, calls
    if isinstance(value, dict):
        return {key: comparable(part) for key, part in value.items() if not key.endswith("_at")}
    return [comparable(item) for item in value] if isinstance(value, list) else value


def state(shape, saver):
    return ALL[shape](saver)[0].get_state(thread()).values


def talk(shape, saver, turns, durability="sync"):
    graph, input_of = ALL[shape](saver)
    for turn in turns:
        graph.invoke(input_of(turn), thread(), durability=durability)


@functools.cache
def expected(shape, turns):
    saver = InMemorySaver()
    talk(shape, saver, range(turns), durability="exit")
    return comparable(state(shape, saver))


def size_of(values):
    return len(JsonPlusSerializer().dumps_typed(values)[1])


@pytest.fixture
def store(request, make_saver):
    """Makes workers on one store, and tells how many bytes they have held, stored or sent."""
    backend = request.node.callspec.params["make_saver"]
    if backend == "ram":
        made = []

        def the_only_worker(**options):
            made[:] = made or [InMemoryCheckpointer(**options)]
            return made[0]

        yield the_only_worker, lambda: held_by(made)
        return
    place = request.getfixturevalue(f"on_{backend}")
    name = place.prefix()

    def in_file():
        with contextlib.closing(sqlite3.connect(place.folder / name)) as file:
            cells = "length(section) + length(id) + length(part) + ifnull(length(body), 0)"
            return file.execute(f"SELECT sum({cells}) FROM nappai_rows").fetchone()[0]

    def in_postgres():
        cells = "octet_length(section || id || part) + coalesce(length(body), 0)"
        return place.server.execute(f"SELECT sum({cells}) FROM {place.schema}.{name}_rows")[0][0]

    with watching() as requests:
        costs = {"sqlite": in_file, "postgres": in_postgres}
        cost = costs.get(backend, lambda: sum(one.sent for one in requests))
        yield functools.partial(place.saver, name), cost


def check_late_turn(store, shape, durability="async", encrypted=False, fresh=False):
    make_worker, cost = store
    worker = functools.partial(make_worker, serde=cipher(encrypted))
    saver = worker()
    talk(shape, saver, range(25), durability=durability)
    before = cost()
    for turn in range(25, 30):
        talk(shape, worker() if fresh else saver, [turn], durability=durability)
    assert 0 < (cost() - before) / 5000 <= KILOBYTES[shape] * (ENCRYPTED if encrypted else 1)
    assert comparable(state(shape, worker())) == expected(shape, 30)


@pytest.mark.parametrize(
    "make_saver", quick(["ram", "sqlite", "postgres", "cassandra"], "ram"), indirect=True
)
@pytest.mark.parametrize("shape", quick(ALL, *QUICK))
def test_a_late_turn_stays_within_its_budget(store, shape):
    check_late_turn(store, shape)


@pytest.mark.parametrize(
    ("shape", "durability", "encrypted"),
    [
        ("edit_in_the_middle", "async", True),
        ("send_the_state", "sync", False),
        ("subgraph_with_memory", "exit", False),
    ],
)
def test_the_budgets_hold_under_other_settings(store, shape, durability, encrypted):
    check_late_turn(store, shape, durability, encrypted)


@pytest.mark.slow
@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
@pytest.mark.parametrize("shape", ALL)
def test_the_budgets_hold_under_all_settings(store, shape, durability, encrypted):
    check_late_turn(store, shape, durability, encrypted)


@pytest.mark.parametrize("make_saver", ["sqlite", "postgres", "cassandra"], indirect=True)
@pytest.mark.parametrize("shape", quick(ALL, "nested_subgraphs"))
def test_a_fresh_worker_for_each_turn_stores_no_more(store, shape):
    check_late_turn(store, shape, fresh=True)


@pytest.mark.parametrize("make_saver", ["sqlite"], indirect=True)
@pytest.mark.parametrize("shape", ["nested_subgraphs", "send_the_state"])
def test_a_fresh_workers_task_shares_the_state_before_its_first_put(store, shape, monkeypatch):
    make_worker, cost = store
    talk(shape, make_worker(), range(25))
    saver, before = make_worker(), cost()
    put = saver.put

    def late_if_first(config, checkpoint, metadata, versions):
        time.sleep(0.3 * (metadata["source"] == "input" and not metadata["parents"]))
        return put(config, checkpoint, metadata, versions)

    monkeypatch.setattr(saver, "put", late_if_first)
    talk(shape, saver, [25], durability="async")
    assert (cost() - before) / 1000 <= KILOBYTES[shape]


def cold_read(on_cassandra, shape, turns, production):
    """The requests that a new worker makes for the latest state, and that state's size."""
    options = {"ttl": WEEK} if production else {}
    if production and shape != "functional":  # which has no messages for history= to keep
        options["history"] = on_cassandra.memory()
    worker = functools.partial(on_cassandra.saver, on_cassandra.prefix(), **options)
    warm, cold = worker(), worker()
    talk(shape, warm, range(turns))
    cold.get_tuple(thread("another"))  # connects
    with watching() as requests:
        values = state(shape, cold)
    assert values == state(shape, warm)
    return requests, size_of(values)


def assert_short(requests, size):
    assert 0 < len(requests) <= 4
    assert sum(request.received for request in requests) <= 3 * size


@pytest.mark.parametrize("production", [False, True], ids=["plain", "production"])
@pytest.mark.parametrize(
    ("shape", "turns"),
    [("sliding_window", 50), ("dict_without_reducer", 5)]
    + [pytest.param(shape, 200, marks=pytest.mark.slow) for shape in ALL],
)
def test_a_cold_read_of_the_checkpoint_is_short(on_cassandra, shape, turns, production):
    requests, size = cold_read(on_cassandra, shape, turns, production)
    assert_short(requests, size)


@pytest.mark.parametrize("make_saver", ["ram", "sqlite"], indirect=True)
@pytest.mark.parametrize("shape", quick(ALL, "sliding_window", "edit_in_the_middle"))
def test_keep_last_frees_what_no_kept_checkpoint_needs(store, shape):
    make_worker, cost = store
    saver, beyond_the_state = make_worker(keep_last=2), []
    talk(shape, saver, range(160))
    for first in range(160, 200, 5):
        talk(shape, saver, range(first, first + 5))
        beyond_the_state.append(cost() - 3 * size_of(state(shape, saver)))
    # Removal comes in bulk, so only the low points tell.
    assert min(beyond_the_state) < 100_000


def requests_a_turn(shape, saver, turns, durability=None):
    """The median, as a turn that a busy machine holds up commits and checks more often."""
    talk(shape, saver, range(3), durability=durability)
    counts = []
    for turn in range(3, 3 + turns):
        with watching() as requests:
            talk(shape, saver, [turn], durability=durability)
        counts.append(len(requests))
    return statistics.median(counts)


def test_a_default_turn_takes_at_most_9_requests(on_cassandra):
    assert requests_a_turn("agent", on_cassandra.saver(), 15, "async") <= 9


def test_the_production_turn_takes_at_most_12_requests(on_cassandra):
    saver = on_cassandra.saver(history=on_cassandra.memory(), ttl=WEEK)
    assert requests_a_turn("agent", saver, 15, "sync") <= 12


@pytest.mark.parametrize("shape", quick(["agent", "supervisor", "subgraph_with_memory"], "agent"))
def test_keep_last_adds_at_most_two_requests_a_turn(on_cassandra, shape):
    keeping_all = requests_a_turn(shape, on_cassandra.saver(), 30, "sync")
    assert requests_a_turn(shape, on_cassandra.saver(keep_last=5), 30, "sync") <= keeping_all + 2


@pytest.mark.parametrize("durability", ["sync", "async"])
@pytest.mark.parametrize("make_saver", ["sqlite", "postgres"], indirect=True)
def test_each_message_of_the_support_chat_is_stored_once(store, durability, monkeypatch):
    postpone_commits(monkeypatch)  # or else a pause may part a task's writes from their step
    make_worker, cost = store
    chat = SupportChat(make_worker(), 20)
    for turn in range(20):
        chat.turn(turn, "t", durability=durability)
    assert cost() / 20 <= 7500
    history = list(SupportChat(make_worker(), 0).graph.get_state_history(thread()))
    assert history[1].tasks[0].result == {"messages": chat.script[-1][-1:]}
