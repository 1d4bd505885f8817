"""The contract of `TranscriptChannel`, call by call."""

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint import base
from langgraph.checkpoint.serde import types

from tests.support.graphs import needs_transcripts, put, thread

pytestmark = needs_transcripts


def write(name, after, words, **fork):
    entries = [
        types._TranscriptEntry(seq, word, HumanMessage(word * 300, id=word))
        for seq, word in enumerate(words, after + 1)
    ]
    return {"m": types._TranscriptWrite(name, after, after + len(words), entries, **fork)}


def read(saver, at, name, head):
    found = saver.get_transcript(config=at, ref=types._TranscriptRef(name, head))
    assert [entry.seq for entry in found.entries] == list(range(1, head + 1))
    return "".join(entry.value.content[0] for entry in found.entries), found.has_later_entries


def test_appends_conflicts_and_forks(saver):
    first = put(saver, thread(), write("x", 0, "ab"))
    second = put(saver, first, write("x", 2, "c"))
    with pytest.raises(base.TranscriptConflictError):
        put(saver, first, write("x", 2, "d"))
    assert saver.get_tuple(thread()).config == second
    fork = put(saver, first, write("y", 1, "d", parent_transcript_id="x", fork_seq=1))
    assert saver.get(fork)["channel_values"] == {"m": types._TranscriptRef("y", 2)}
    assert read(saver, first, "x", 2) == read(saver, thread(), "x", 2) == ("ab", True)
    assert read(saver, second, "x", 3) == ("abc", False)
    assert read(saver, fork, "y", 2) == ("ad", False)
    with pytest.raises(ValueError, match="not stored as far"):
        read(saver, second, "x", 4)


def test_a_replay_must_be_the_same_put(saver):
    checkpoint = base.empty_checkpoint() | {"channel_versions": {"m": 1}}

    def replay(words):
        return saver.put(
            thread(), checkpoint | {"channel_values": write("x", 0, words)}, {}, {"m": 1}
        )

    assert read(saver, replay("ab"), "x", 2) == read(saver, replay("ab"), "x", 2)
    with pytest.raises(base.TranscriptConflictError):
        replay("ac")
    with pytest.raises(ValueError, match="another transcript"):
        replay("abc")


def test_a_malformed_write_stores_nothing(saver):
    first = put(saver, thread(), write("x", 0, "ab"))
    good = write("x", 2, "c")["m"]
    for bad in (
        good._replace(head=4),
        good._replace(fork_seq=2),
        good._replace(entries=[good.entries[0]._replace(message_id="")]),
        write("x", 3, "d")["m"],
        write("y", 1, "d", parent_transcript_id="z", fork_seq=1)["m"],
    ):
        with pytest.raises(ValueError, match="transcript"):
            put(saver, first, {"m": bad})
    assert len(list(saver.list(thread()))) == 1
