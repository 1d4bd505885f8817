"""Nappai's save, load and clear."""

import dataclasses
import enum
import itertools
import re
import threading
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from langgraph_nappai import InMemoryCheckpointer, NamedStateError
from tests.support.graphs import echo_graph, said, say, thread

hashables = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(2**63, 2**80)
    | st.floats(allow_nan=False)
    | st.text(st.characters())
    | st.text().map(lambda text: AIMessage(text).text)
    | st.binary()
    | st.dates()
    | st.times()
    | st.datetimes(timezones=st.none() | st.just(ZoneInfo("Europe/Madrid")))
    | st.timedeltas()
    | st.decimals(allow_nan=False)
    | st.uuids(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)
values = st.recursive(
    hashables | st.sets(hashables, max_size=3) | st.builds(AIMessage, st.text()),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(hashables, inner),
    max_leaves=10,
)


def exactly(value):
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(exactly(item)) for item in value)
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), repr(value)


def test_a_load_returns_exactly_what_was_saved(saver):
    @settings(max_examples=settings().max_examples * 4)
    @given(values)
    def round_trip(state):
        key = saver.save(state).key
        assert exactly(saver.load(key).state) == exactly(state)
        assert saver.clear(key).status == "success"
        assert saver.load(key).status == "error"

    round_trip()


class Size(enum.Enum):
    BIG = 1


class Point(NamedTuple):
    x: Any


class Box(BaseModel):
    content: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    both: tuple


@pytest.mark.parametrize(
    "state",
    [
        Size.BIG,
        Point((1, 2)),
        Box(content=Box(content={(1, 2)})),
        Pair((1, Pair(()))),
        ToolMessage("x", tool_call_id="1", artifact=(1, b"2")),
        [float("nan"), -0.0, 1j, range(3), bytearray(b"x"), "\ud800\0", 2**200],
        OrderedDict(a=deque([1], maxlen=2)),
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Madrid")),
    ],
    ids=lambda state: type(state).__name__,
)
def test_classes_come_back_as_themselves(make_saver, state):
    saver = make_saver(serde=JsonPlusSerializer(allowed_msgpack_modules=[Size, Point, Box, Pair]))
    saver.save(state, "k").raise_for_status()
    assert exactly(saver.load("k").state) == exactly(state)


def test_named_states_behave_as_a_dict(saver):
    rounds = itertools.count()
    keys, scopes = st.sampled_from(["a", "b", "A"]), st.sampled_from([None, "x", "y"])

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model, self.round = {}, next(rounds)

        def teardown(self):
            for key in saver.list_keys():
                saver.clear(key)

        def owner(self, scope):
            return scope and f"{scope}{self.round}"

        @rule(scope=scopes, key=keys, state=values)
        def save(self, scope, key, state):
            saves = self.model.get((scope, key), (None, 0))[1] + 1
            self.model[scope, key] = state, saves
            result = saver.save(state, key, thread_id=self.owner(scope))
            assert result.metadata["version"] == f"{saves}.0"

        @rule(scope=scopes, key=keys)
        def load(self, scope, key):
            result = saver.load(key, thread_id=self.owner(scope))
            if (scope, key) in self.model:
                assert exactly(result.state) == exactly(self.model[scope, key][0])
            else:
                assert result.status == "error"

        @rule(scope=scopes, key=keys)
        def clear(self, scope, key):
            self.model.pop((scope, key), None)
            assert saver.clear(key, thread_id=self.owner(scope)).status == "success"

        @rule(scope=scopes.filter(bool))
        def delete_thread(self, scope):
            self.model = {at: held for at, held in self.model.items() if at[0] != scope}
            saver.delete_thread(self.owner(scope))

        @rule(scope=scopes)
        def list_keys(self, scope):
            expected = sorted(key for owner, key in self.model if owner == scope)
            assert saver.list_keys(thread_id=self.owner(scope)) == expected

    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=20))


async def test_nappais_four_outputs(saver):
    saved = await saver.asave({"step": 2}, key=" proc_data_step1 ", metadata={"cycle": 3})
    loaded = await saver.aload("proc_data_step1")
    assert (saved.status, loaded.status, loaded.checkpointer) == ("saved", "loaded", saver)
    when = loaded.metadata["last_updated"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", when)
    assert saved.metadata["execution_id"].startswith("exec_")
    assert loaded.to_dict() == {
        "Saved Checkpoint": {"execution_context": {"step": 2}, "timestamp": when},
        "Operation Status": "loaded",
        "Updated Metadata": saved.metadata | {"cycle": 3, "version": "1.0"},
        "Checkpointer": {"type": type(saver).__name__, "ready": True},
    }
    assert (await saver.asave(1, "  ", {"version": "mine"})).metadata["version"] == "mine"
    assert len(await saver.alist_keys()) == 2
    assert (await saver.aclear("absent")).status == "success"


@pytest.mark.parametrize(
    ("typed", "added"),
    [
        (" ", {}),
        ("null", {}),
        (' {"a": [1]}', {"a": [1]}),
        ([{"a": 1}, {"b": 2}], {"a": 1, "b": 2}),
    ],
)
def test_metadata_may_come_from_a_form(typed, added):
    stored = InMemoryCheckpointer().save(1, "k", typed).metadata
    assert {key: value for key, value in stored.items() if len(key) == 1} == added


def test_the_outputs_of_a_failure_hold_its_cause():
    failed = InMemoryCheckpointer().load("absent")
    assert failed.to_dict()["Updated Metadata"] == {"error": failed.error}


def test_nothing_mutable_is_shared(saver):
    state, metadata = {"rows": [1]}, {"tags": ["a"]}
    saved = saver.save(state, "k", metadata)
    for result in (saved, saver.load("k")):
        result.state["rows"].append(2)
        result.metadata["tags"].append("b")
    loaded = saver.load("k")
    assert (loaded.state, loaded.metadata["tags"]) == ({"rows": [1]}, ["a"])


def test_a_missing_key_is_an_error_that_names_the_scope(saver):
    missing = saver.load("k", thread_id="t1")
    assert "thread 't1'" in missing.error
    assert "shared" in saver.load("k").error
    assert missing.to_dict()["Operation Status"] == "error"
    with pytest.raises(NamedStateError, match="nothing is saved"):
        _ = missing.state


def test_a_state_that_cannot_be_stored_is_named_logged_and_harmless(saver, caplog):
    saver.save("before", "k")
    failed = saver.save({"rows": [0, 1, 2, threading.Lock()]}, "k")
    assert failed.status == "error"
    assert 'state["rows"][3]' in failed.error
    assert failed.error in caplog.text
    assert 'metadata["lock"]' in saver.save(1, "k", {"lock": threading.Lock()}).error
    assert saver.load("k").state == "before"


def test_a_call_that_is_wrong_in_itself_raises(saver):
    with pytest.raises(TypeError, match="key must be a string"):
        saver.save(1, key=7)
    with pytest.raises(ValueError, match="1024"):
        saver.save(1, key="k" * 1025)
    with pytest.raises(TypeError, match="metadata"):
        saver.save(1, "k", metadata="cycle=3")
    with pytest.raises(ValueError, match="not both"):
        saver.load("k", thread_id="t", shared=True)


def test_inside_a_run_a_key_belongs_to_the_thread(saver):
    both, seen = threading.Barrier(2), []
    saver.save(9, "prices")

    def work():
        saver.save(threading.get_ident(), "step")
        both.wait(30)
        seen.append(saver.load("step").state == threading.get_ident())
        seen.append(saver.load("prices", shared=True).state == 9)

    graph = echo_graph(saver, during=work)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: say(graph, "hi", thread(name)), "ab"))
    assert seen == [True] * 4
    assert (saver.list_keys(), saver.list_keys(thread_id="a")) == (["prices"], ["step"])


def test_a_key_is_not_a_thread(saver):
    graph = echo_graph(saver)
    say(graph, "hi")
    saver.save(1, "t")
    saver.save(1, "t", thread_id="other")
    assert said(graph) == ["hi", "re: hi"]
    assert [found.thread_id for found in saver.list_threads()] == ["t"]
