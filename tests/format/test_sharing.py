"""Any bytes come back as they were, and an edit of any kind costs about what it changed."""

import dataclasses
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AnyMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Overwrite, Send
from pydantic import BaseModel

from langgraph_nappai import InMemoryCheckpointer
from langgraph_nappai.format.chunks import link
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import Writes
from langgraph_nappai.format.values import Chunker, Target
from tests.support.graphs import plain, put, thread

CIPHER = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16).cipher
edits = st.tuples(
    st.integers(0, 5),  # which earlier version to build on
    st.floats(0, 1),
    st.sampled_from([0, 1, 40, 300, 5000]),  # bytes removed
    st.sampled_from([0, 1, 40, 300, 5000]),  # bytes added
    st.sampled_from([b"", b"x", b"\xdc", b"ab" * 200]),  # what they repeat, if anything
    st.sampled_from(["state", "subgraph", "write"]),
)


def from_storage(value, cipher):
    """The bytes of a value, from nothing but its stored form and its stored chunks."""
    cold = Writes.unpack(Writes(0, "", "", None, value).pack()).payload
    for tip, warm in zip(cold.tips, value.tips, strict=True):
        chunks = warm.branch.packed(0, warm.end, cipher)
        tip.branch = link(tip, [body for *_, body in chunks], [], cipher)
    return Chunker(cipher, {}, threading.RLock()).join(cold)


@pytest.mark.parametrize("cipher", [None, CIPHER], ids=["plain", "encrypted"])
@given(st.lists(edits, max_size=40))
def test_every_version_comes_back(cipher, steps):
    chunker, noise = Chunker(cipher, {}, threading.RLock()), random.Random(0)
    versions = [(noise.randbytes(3000), None)]
    for back, where, removed, added, pattern, use in steps:
        data, previous = versions[-1 - back % len(versions)]
        at = int(where * len(data))
        new = (pattern * added)[:added] if pattern else noise.randbytes(added)
        data = data[:at] + new + data[at + removed :]
        target = Target(use, None if use == "write" else previous, use == "state")
        versions.append((data, chunker.store("bytes", data, target)))
    for data, value in versions[1:]:
        assert from_storage(value, cipher) == chunker.join(value) == data


class Model(BaseModel):
    messages: list[AnyMessage]
    note: str = "a field that follows the list, and is longer than the end that stays literal"


@dataclasses.dataclass
class Plain:
    messages: list


def text(seed):
    return random.Random(seed).randbytes(500).hex()


def chat(first, last):
    return [AIMessage(text(n), id=str(n)) for n in range(first, last)]


CHANGES = {
    "appended": lambda n: chat(0, n),
    "prepended": lambda n: [text(-n + i) for i in range(n)],
    "a window": lambda n: chat(max(n - 40, 0), n),
    "the last replaced": lambda n: [*chat(0, n), AIMessage(text(-n), id="draft")],
    "edited all over": lambda n: {
        i: text(i + 100 * ((n - i * 37 % 100) // 100)) for i in range(100)
    },
    "a long string": lambda n: "".join(map(text, range(n))),
    "inside a model": lambda n: Model(messages=chat(0, n)),
    "inside a dict": lambda n: {"turn": n, "messages": chat(0, n), "tail": text(0)},
    "the same again": lambda n: Model(messages=[AIMessage(text(0), id=str(i)) for i in range(n)]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_1000_bytes_costs_a_few_thousand(change):
    branches, value, rows = {}, None, 0
    codec = Codec(JsonPlusSerializer(allowed_msgpack_modules=[Model]), branches, threading.RLock())
    for step in range(1, 201):
        value, _ = codec.pack_channel(CHANGES[change](step), Target("key", value, True))
        rows += len(Writes(0, "", "", None, value).pack())
        assert sum(tip.end for tip in value.tips) < 2 * value.size + 2000
    assert plain(codec.unpack(value)) == plain(CHANGES[change](200))
    assert (rows + sum(len(branch.data) for branch in branches)) / 200 < 4000


CARRIERS = {
    "a list": lambda messages: messages,
    "a dict": lambda messages: {"messages": messages, "n": 1},
    "sends": lambda messages: [Send("a", {"state": {"messages": messages}})] * 3,
    "an overwrite": Overwrite,
    "a dataclass": lambda messages: Send("a", Plain(messages)),
    "a model": lambda messages: Send("a", Model(messages=messages)),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_write_that_carries_the_conversation_shares_it(carrier):
    branches, serde, messages = {}, JsonPlusSerializer(), chat(0, 100)
    codec = Codec(serde, branches, threading.RLock())
    channel, _ = codec.pack_channel(messages, Target("|messages", None, True))
    given = CARRIERS[carrier](messages)
    payload = codec.pack_writes([("other", given)], "")
    [(_, serialized)] = codec.unpack_writes(payload)
    assert codec.load(serialized) == serde.loads_typed(serde.dumps_typed(given))
    assert len(messages) == 100
    assert len(payload.literal) + sum(len(b.data) for b in branches) < channel.size + 1000


def test_scattered_edits_take_few_lookups_through_the_whole_value(monkeypatch):
    from langgraph_nappai.format import matching

    real, reach = matching._slice_around, []

    def counting(data, at, places):
        reach.extend(high - low for _, low, high in places)
        return real(data, at, places)

    rows = [{"id": number, "status": "open", "note": "-" * 100} for number in range(30_000)]
    at = put(saver := InMemoryCheckpointer(), thread(), {"rows": rows})
    for row in rows[::75]:
        row["status"] = "closed"
    monkeypatch.setattr(matching, "_slice_around", counting)
    assert (
        saver.get_tuple(put(saver, at, {"rows": rows})).checkpoint["channel_values"]["rows"] == rows
    )
    assert sum(reach) < 60 * 4_000_000
