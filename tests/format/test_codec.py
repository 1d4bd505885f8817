"""Sharing bytes, and the quick path for messages, against LangGraph's serializer."""

import enum
import gc
import json
import os
import threading
import uuid
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_nappai import StorageError
from langgraph_nappai.format import codec as codecs
from langgraph_nappai.format.values import Target
from tests.support.graphs import plain

SERDE = JsonPlusSerializer()
ENCRYPTED = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)


class Codec(codecs.Codec):
    """For one channel of a thread of its own."""

    def __init__(self, serde):
        self.branches = {}
        super().__init__(serde, self.branches, threading.RLock())

    def pack_channel(self, obj, previous):
        return super().pack_channel(obj, Target("channel", previous, lasting=True))

    def stored(self):
        return sum(len(branch.data) for branch in self.branches)


class Colour(enum.StrEnum):
    RED = "red"


class JsonSerializer:
    def dumps_typed(self, obj):
        return "text", json.dumps(obj).encode()

    def loads_typed(self, data):
        return json.loads(data[1])


def changed(message, **fields):
    for name, value in fields.items():
        setattr(message, name, value)
    return message


RAW_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
oddities = st.sampled_from(
    [
        (1, 2),
        {1: 2},
        {3},
        b"x",
        "\ud800",
        1.0,
        True,
        Colour.RED,
        uuid.UUID(int=1),
        datetime.now(UTC),
    ]
)
text = st.text(max_size=3).map(lambda text: text * 150)
messages = st.one_of(
    st.builds(HumanMessage, text, id=st.none() | st.just("a")),
    st.builds(SystemMessage, st.lists(text, max_size=2)),
    st.builds(ChatMessage, text, role=text),
    st.builds(FunctionMessage, text, name=text),
    st.builds(AIMessageChunk, text),
    st.builds(ToolMessage, text, tool_call_id=text, artifact=oddities),
    st.builds(HumanMessage, text, unknown_field=oddities),
    st.builds(AIMessage, text, response_metadata=st.fixed_dictionaries({"odd": oddities})),
    st.builds(lambda id: changed(HumanMessage("x"), id=id), st.sampled_from([7, uuid.UUID(int=2)])),
    st.builds(
        lambda: changed(AIMessage("", additional_kwargs={"tool_calls": [RAW_CALL]}), tool_calls=[])
    ),
    st.builds(lambda: changed(AIMessage(""), tool_calls=[{"name": "f", "args": {}, "id": "1"}])),
    st.just({"role": "user", "content": "raw"}),
)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@given(st.lists(st.tuples(st.integers(0, 9), st.lists(messages, max_size=3))))
def test_messages_come_back_as_from_the_serializer(steps):
    codec, value, items = Codec(SERDE), None, []
    for kept, added in steps:
        items = items[:kept] + added
        value, _ = codec.pack_channel(items, value)
        expected = SERDE.loads_typed(SERDE.dumps_typed(items))
        assert plain(codec.unpack(value)) == plain(expected)


def test_a_rebuilt_message_is_a_whole_model():
    codec = Codec(SERDE)
    value, _ = codec.pack_channel([AIMessage("x", id="1")], None)
    [first], [second] = codec.unpack(value), codec.unpack(value)
    [slow] = SERDE.loads_typed(SERDE.dumps_typed([first]))
    assert first.__getstate__() == slow.__getstate__()
    first.additional_kwargs["a"] = first.extra = 1
    assert second.__getstate__() == slow.__getstate__()


def test_changing_one_rebuilt_message_leaves_its_neighbour_alone():
    codec = Codec(SERDE)
    value, _ = codec.pack_channel([AIMessage("x", id="1"), AIMessage("y", id="2")], None)
    changed_one, neighbour = codec.unpack(value)
    before = neighbour.model_dump(exclude_unset=True)
    changed_one.additional_kwargs["a"] = changed_one.extra = changed_one.name = "new"
    assert neighbour == AIMessage("y", id="2")
    assert neighbour.model_dump(exclude_unset=True) == before
    assert changed_one.model_dump(exclude_unset=True)["extra"] == "new"


@pytest.mark.parametrize("serde", [SERDE, ENCRYPTED, JsonSerializer()])
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 20), st.lists(text, max_size=8))))
def test_no_version_is_changed_by_a_later_one(serde, steps):
    codec, versions = Codec(serde), [([], None)]
    for parent, kept, added in steps:
        items, value = versions[-1 - parent % len(versions)]
        items = items[:kept] + added
        versions.append((items, codec.pack_channel(items, value)[0]))
    for items, value in versions[1:]:
        assert codec.unpack(value) == items


def test_an_edit_in_place_is_noticed_even_between_equal_values():
    codec = Codec(SERDE)
    items = [AIMessage("x" * 500, response_metadata={"n": 1}) for _ in range(3)]
    before, _ = codec.pack_channel(items, None)
    items[0].response_metadata["n"] = True
    after, appended = codec.pack_channel(items, before)
    assert not appended
    assert codec.unpack(after)[0].response_metadata["n"] is True


GROWTH = {
    "list": lambda n: [f"{i:0300}" for i in range(n)],
    "dict": lambda n: {str(i): f"{i:0300}" for i in range(n)},
    "text": lambda n: "x" * 300 * n,
}


@pytest.mark.parametrize("serde", [SERDE, ENCRYPTED, JsonSerializer()])
@pytest.mark.parametrize("shape", GROWTH)
def test_appending_costs_what_is_new(serde, shape):
    codec, value = Codec(serde), None
    for size in range(1, 300):
        value, _ = codec.pack_channel(GROWTH[shape](size), value)
    assert value.size > 89_000
    assert codec.stored() + len(value.literal) + 2 * len(value.layout) < 97_000


def test_encrypted_data_needs_its_serializer():
    value, _ = Codec(ENCRYPTED).pack_channel([HumanMessage("private " * 900)], None)
    [(_, _, chunk)] = value.tips[0].branch.packed(0, value.size, ENCRYPTED.cipher)
    assert b"private" not in value.literal[1] + chunk
    with pytest.raises(StorageError, match="encrypted"):
        Codec(SERDE).unpack(value)
    with pytest.raises(StorageError, match="another key"):
        Codec(EncryptedSerializer.from_pycryptodome_aes(key=b"x" * 16)).unpack(value)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_read_collects_garbage(monkeypatch):
    from langgraph_nappai.format import messages

    def fork(*_):
        assert not gc.isenabled()
        if not (pid := os.fork()):
            os._exit(gc.isenabled())
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    monkeypatch.setattr(messages, "rebuild", fork)
    assert messages.unpack(b"\x90", None) == 1
