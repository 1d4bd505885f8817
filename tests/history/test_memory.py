"""What both chat memories promise."""

import itertools
import logging
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from langchain_core import messages as lc
from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langgraph_nappai import StorageError, recent_messages
from tests.support.faults import outage
from tests.support.graphs import plain, texts
from tests.support.messages import EVERY_KIND, nested, photo
from tests.support.tables import clock_off_by

json_values = st.recursive(
    st.none()
    | st.binary()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
ids = st.none() | st.sampled_from("abc")
messages = st.one_of(
    st.builds(HumanMessage, st.text(), id=ids),
    st.builds(
        AIMessage, st.text(), id=ids, response_metadata=st.dictionaries(st.text(), json_values)
    ),
    st.builds(ToolMessage, st.text(), id=ids, tool_call_id=st.text(), artifact=json_values),
)


def test_a_history_behaves_as_a_list(memory):
    rounds = itertools.count()
    sessions = st.sampled_from(["a", "A", " a", "'; --"]) | st.text(st.characters(codec="utf-8"))

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model, self.round = {}, next(rounds)

        def history(self, session):
            return memory(f"{self.round}:{session}")

        @rule(session=sessions, added=st.lists(messages, max_size=5))
        def add(self, session, added):
            self.history(session).add_messages(added)
            self.model.setdefault(session, []).extend(added)

        @rule(session=sessions)
        def clear(self, session):
            self.history(session).clear()
            self.model.pop(session, None)

        @rule(n=st.integers(0, 6))
        def read(self, n):
            for session in {"a", *self.model}:
                expected = self.model.get(session, [])
                assert plain(self.history(session).messages) == plain(expected)
                assert plain(self.history(session).recent(n)) == plain(recent_messages(expected, n))

    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=15))


async def test_every_class_and_field_comes_back(memory):
    history = memory("s")
    assert isinstance(history, BaseChatMessageHistory)
    await history.aadd_messages(EVERY_KIND)
    assert plain(await history.aget_messages()) == plain(history.messages) == plain(EVERY_KIND)
    assert await history.arecent(100) == EVERY_KIND
    assert [session async for session in memory.asessions()] == ["s"]
    assert abs(datetime.now(UTC) - await history.alast_added()) < timedelta(minutes=5)
    await history.aclear()
    assert history.last_added() is None
    assert history.messages == list(memory.sessions()) == []


def test_messages_may_be_given_as_langchain_takes_them(memory):
    history = memory(uuid.UUID(int=7))
    history.add_user_message("a")
    history.add_messages([("ai", "b"), {"role": "user", "content": "c"}])
    assert [m.type for m in memory(str(uuid.UUID(int=7))).messages] == ["human", "ai", "human"]
    for single in (HumanMessage("d"), ("user", "d")):
        with pytest.raises(TypeError, match="add_message"):
            history.add_messages(single)


def changed(message, **fields):
    return message.model_copy(update=fields)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (
            ToolMessage("private", tool_call_id="1", artifact=[len]),
            r"\.artifact\[0\], of type built",
        ),
        (ToolMessage("private", tool_call_id="1", artifact=nested(20_000)), "artifact.*too deeply"),
        (AIMessage("private", response_metadata={"on": object()}), r'\["on"\], of type object'),
        (lc.BaseMessage("private", type="whisper"), "whisper"),
        (changed(HumanMessage("private"), name=7), "wrong type"),
        (HumanMessage("private" * 4_800_000), "the limit is 33,554,432"),
        (object(), "is not a message"),
    ],
    ids=["function", "depth", "part", "type", "field", "size", "object"],
)
def test_a_message_that_cannot_be_stored_is_refused_before_anything_is_written(memory, bad, reason):
    with pytest.raises(ValueError, match=rf"messages\[1\].*{reason}") as refusal:
        memory("s").add_messages([HumanMessage("fine"), bad])
    assert "private" not in str(refusal.value)
    assert memory("s").messages == []


def test_the_largest_message_is_stored(memory):
    large = HumanMessage([{"type": "text", "text": "this?"}, photo(33_554_000), {"raw": b"\xff"}])
    memory("s").add_messages([large, AIMessage("a cat")])
    assert memory("s").messages[0] == large


def test_a_history_follows_its_session_id(memory):
    history = memory("ann")
    history.add_user_message("a")
    history.session_id = 7
    history.add_user_message("b")
    with pytest.raises(ValueError, match="session_id"):
        history.session_id = ""
    assert (history.session_id, texts(history.messages)) == ("7", ["b"])
    assert texts(memory("ann").messages) == ["a"]


@pytest.mark.parametrize("bad", [None, "", "\ud800", "x" * 1025], ids=repr)
def test_a_bad_session_id_is_refused(memory, bad):
    with pytest.raises((TypeError, ValueError), match="session_id"):
        memory(bad)


def test_a_long_session_comes_back_in_order(memory):
    expected = [str(number) for number in range(5500)]
    memory("s").add_messages([HumanMessage(text) for text in expected])
    assert texts(memory("s").messages) == expected


def test_turns_written_at_once_stay_whole(memory):
    def add(turn):
        memory("s").add_messages([HumanMessage(str(turn))] * 4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(40)))
    assert [len(list(run)) for _, run in itertools.groupby(texts(memory("s").messages))] == [4] * 40


def test_order_survives_a_clock_that_is_behind(memory):
    def other_worker():
        memory._attempts = type(memory._attempts)()
        return memory("s")

    memory("s").add_user_message("question")
    with clock_off_by(-300):
        other_worker().add_ai_message("answer")
        assert texts(memory("s").messages) == ["question", "answer"]
        memory("s").clear()
        assert memory("s").messages == []
    memory("s").clear()
    with clock_off_by(-300):
        other_worker().add_user_message("after the clear")
    assert texts(memory("s").messages) == ["after the clear"]


def test_a_retry_after_a_lost_answer_does_not_duplicate(memory, monkeypatch):
    write = memory.backend.write

    def lose_the_answer(*args):
        yield from write(*args)
        raise StorageError("timed out")

    turn = [HumanMessage("q"), AIMessage("a")]
    with monkeypatch.context() as patch:
        patch.setattr(memory.backend, "write", lose_the_answer)
        with pytest.raises(StorageError):
            memory("s").add_messages(turn)
    memory("s").add_messages(turn)
    assert texts(memory("s").messages) == ["q", "a"]
    memory("s").add_messages(turn)
    assert texts(memory("s").messages) == ["q", "a", "q", "a"]


@pytest.mark.parametrize("lands", [False, True])
def test_a_retry_never_reorders_or_drops(memory, lands):
    def fail(session, add):
        history = memory(session)
        history.add_ai_message("sure?")
        history.recent()
        with outage(memory, lands), pytest.raises(StorageError):
            add(history)
        return memory(session)

    history = fail("at once", lambda history: history.add_user_message("yes"))
    history.add_user_message("yes")
    assert texts(history.messages) == ["sure?", "yes"]

    history = fail("another", lambda history: history.add_messages([HumanMessage("yes", id=None)]))
    history.add_ai_message("really?")
    history.add_messages([HumanMessage("yes", id=None)])
    assert texts(history.messages) == ["sure?", *["yes"] * lands, "really?", "yes"]

    yes = HumanMessage("yes", id="1")
    history = fail("later", lambda history: history.add_message(yes))
    history.add_ai_message("hello?")
    history.add_message(yes)
    assert texts(history.messages)[1:] == (["yes", "hello?"] if lands else ["hello?", "yes"])


def test_each_message_expires_on_its_own(make_memory):
    memory = make_memory(ttl="3")
    memory("gone").add_user_message("x")
    memory("s").add_messages([AIMessage("call")])
    time.sleep(2)
    memory("s").add_messages([ToolMessage("result", tool_call_id="1"), AIMessage("answer")])
    time.sleep(1.05)
    history = memory("s")
    assert (texts(history.messages), texts(history.recent())) == (["result", "answer"], ["answer"])
    assert list(memory.sessions()) == ["s"]


def test_the_audit_log_says_who_did_what_but_not_what_was_said(memory, caplog):
    caplog.set_level(logging.INFO, "langgraph_nappai.audit")
    memory("s\n1").add_user_message("private")
    memory("s\n1").recent()
    memory("s\n1").clear()
    lines = [record for record in caplog.records if record.name == "langgraph_nappai.audit"]
    assert [(r.action, r.session_id) for r in lines] == [
        (action, "s\n1") for action in ("write", "read", "clear")
    ]
    assert all(r.role and r.table in r.message and "\n" not in r.message for r in lines)
    assert "private" not in caplog.text


def conversation(script):
    kinds = {"h": HumanMessage, "a": AIMessage, "t": lambda x: ToolMessage(x, tool_call_id="1")}
    kinds["s"] = lc.SystemMessage
    kinds["c"] = lambda x: AIMessage(x, tool_calls=[{"name": "f", "args": {}, "id": "1"}])
    return [kinds[letter](letter) for letter in script]


@pytest.mark.parametrize(
    ("script", "n", "expected"),
    [
        ("hatahata", 6, "ahata"),
        ("hatahata", 7, "atahata"),
        ("hahatttttta", 3, "hatttttta"),
        ("haha", 0, "ha"),
        ("aattt", 2, "attt"),
        ("aaaa", "2", "aa"),
        ("hctahcta", 7, "ahcta"),
        ("actct", 2, "actct"),
        ("ctct", 2, "ct"),
        ("tt", 5, ""),
        ("", 5, ""),
    ],
)
def test_the_window(memory, script, n, expected):
    memory("s").add_messages(conversation(script))
    assert "".join(texts(recent_messages(conversation(script), n))) == expected
    assert "".join(texts(memory("s").recent(n))) == expected


@pytest.mark.parametrize(
    ("script", "n", "start_on", "expected"),
    [
        ("shctahcta", 8, "human", "shcta"),
        ("shaha", 4, None, "saha"),
        ("shaha", 5, HumanMessage, "shaha"),
        ("shaha", 1, ["ai", " User"], "sha"),
        ("hashaha", 5, "human", "haha"),
        ("s", 1, "human", "s"),
    ],
)
def test_a_window_with_its_system_message(memory, script, n, start_on, expected):
    options = {"include_system": True, "start_on": start_on}
    memory("s").add_messages(conversation(script))
    assert "".join(texts(recent_messages(conversation(script), n, **options))) == expected
    assert "".join(texts(memory("s").recent(n, **options))) == expected
    with pytest.raises(ValueError, match="start_on"):
        memory("s").recent(start_on="humans")


@given(st.text("hact"), st.integers(0, 12))
def test_the_window_is_a_tail_with_the_whole_turn_and_no_orphan(script, n):
    window = "".join(texts(recent_messages(conversation(script), n)))
    assert script.endswith(window)
    assert not window.startswith("t")
    if "h" in script:
        assert not window.startswith("c")
        turn = len(script) - script.rindex("h")
        assert turn <= len(window) <= max(turn, n)
