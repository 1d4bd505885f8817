"""What the calls that are not runs get while a run has the thread."""

import contextlib
import threading
import time
import uuid
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from langgraph_nappai import (
    InMemoryChatMemory,
    InMemoryCheckpointer,
    ThreadBusyError,
    ThreadDeletedError,
    copy_threads,
)
from tests.runs.support import (
    PATIENCE,
    Caller,
    in_a_row,
    message,
    refuse_rows,
    start,
    still_waits,
    stored,
    turns,
)
from tests.support import faults
from tests.support.chat_worker import until
from tests.support.graphs import echo_graph, said, say, texts, thread


def test_update_state_and_a_bare_put_are_refused_at_once(make_peers, caller, gate):
    one, other = make_peers(busy_timeout=None)
    graph = echo_graph(other)
    caller.say(graph, "a")
    with gate.holding(caller.say, echo_graph(one, during=gate), "b") as run:
        latest, checkpoint = other.get_tuple(thread()).config, empty_checkpoint()
        for call in [
            (graph, "update_state", thread(), {"note": "late"}, "answer"),
            (other, "put", latest, checkpoint, {"source": "update", "step": 9}, {}),
        ]:
            assert isinstance(start(caller.call, *call).exception(PATIENCE), ThreadBusyError)
    run.result()
    assert said(graph) == turns("a", "b")
    for found in other.list(thread()):
        assert found.metadata["source"] != "update"
    caller.call(graph, "update_state", thread(), {"note": "in time"})
    assert graph.get_state(thread()).values["note"] == "in time"


def test_update_state_is_refused_if_a_whole_run_passed_since_it_read(make_peers, caller, gate):
    def extend(old, new):
        if new == ["stale"]:
            gate()
        return old + new

    class State(TypedDict):
        items: Annotated[list, extend]

    builder = in_a_row(State, add=lambda state: {"items": ["added"]})
    one, other = (builder.compile(peer) for peer in make_peers())
    caller.invoke(one, {"items": ["a"]})
    with gate.holding(caller.call, other, "update_state", thread(), {"items": ["stale"]}) as update:
        caller.invoke(one, {"items": ["b"]})
    assert isinstance(update.exception(), ThreadBusyError)
    assert other.get_state(thread()).values == {"items": ["a", "added", "b", "added"]}


def test_under_a_lock_only_its_checkpointer_may_update_the_state(make_worker):
    holder, other = echo_graph(make_worker()), echo_graph(make_worker())
    say(holder, "a")
    with holder.checkpointer.lock("t"):
        holder.update_state(thread(), {"note": "mine"})
        refusal = start(other.update_state, thread(), {"note": "theirs"}).exception(PATIENCE)
    assert isinstance(refusal, ThreadBusyError)
    assert other.get_state(thread()).values["note"] == "mine"


def test_prune_waits_for_its_turn(make_peers, caller, gate):
    one, other = make_peers()
    caller.say(echo_graph(one), "a")
    with gate.holding(caller.say, echo_graph(one, during=gate), "b") as run:
        pruning = start(caller.call, other, "prune", ["t"])
        assert still_waits(pruning)
    run.result()
    pruning.result(PATIENCE)
    assert len(list(one.list(thread()))) == 1
    assert said(echo_graph(one)) == turns("a", "b")


def test_prune_gives_up_after_the_busy_timeout(make_peers, is_async, gate):
    one, other = make_peers(busy_timeout=0)
    with gate.holding(say, echo_graph(one, during=gate), "a", durability="sync"):
        pruning = start(Caller(is_async).call, other, "prune", ["t"], strategy="delete")
        assert isinstance(pruning.exception(PATIENCE), ThreadBusyError)
    assert len(list(one.list(thread()))) == 3


def test_delete_for_runs_waits_for_its_turn(make_peers, is_async, gate):
    (one, other), run_id = make_peers(), str(uuid.uuid4())
    say(echo_graph(one), "a", {**thread(), "metadata": {"run_id": run_id}})
    with gate.holding(say, echo_graph(one, during=gate), "b") as run:
        deleting = start(Caller(is_async).call, other, "delete_for_runs", [run_id])
        assert still_waits(deleting, 0.2)
    run.result()
    deleting.result(PATIENCE)
    assert run_id not in {found.metadata.get("run_id") for found in one.list(thread())}
    assert said(echo_graph(one)) == turns("a", "b")


def test_a_copy_into_the_thread_waits_and_then_finds_it_in_use(make_peers, is_async, gate):
    (one, other), source = make_peers(), InMemoryCheckpointer()
    say(echo_graph(source), "copied")
    say(echo_graph(one), "copied", thread("source"))
    # Under "exit" the thread has no checkpoint yet, so it looks free to a copy that does not wait.
    with gate.holding(say, echo_graph(one, during=gate), "a", durability="exit") as run:
        within = start(Caller(is_async).call, other, "copy_thread", "source", "t")
        across = start(copy_threads, source, other)
        assert still_waits(within, 0.2)
        assert not across.done()
    run.result()
    assert isinstance(within.exception(PATIENCE), ValueError)
    assert across.result(PATIENCE).copied == []
    assert said(echo_graph(one)) == turns("a")


@pytest.mark.parametrize("earlier", ["", "a"], ids=["first run", "later run"])
def test_delete_does_not_wait_and_the_run_is_told(make_peers, caller, gate, earlier):
    memory = InMemoryChatMemory()
    one, other = make_peers(busy_timeout=None, history=memory)
    for text in earlier:
        caller.say(echo_graph(one), text)
    with gate.holding(caller.say, echo_graph(one, during=gate), "b", thread(user_id="ana")) as run:
        start(caller.call, other, "delete_thread", "t").result(PATIENCE)
    assert isinstance(run.exception(), ThreadDeletedError)
    assert stored(one) == stored(other) == (None, {})
    assert memory("t").messages == []
    assert other.list_threads(filter={"user_id": "ana"}, include_expired=True) == []
    caller.say(echo_graph(other), "c")
    assert said(echo_graph(one)) == texts(memory("t").messages) == turns("c")


def test_reads_metadata_and_named_states_do_not_wait(make_peers, caller, gate):
    one, other = make_peers(busy_timeout=0, history=InMemoryChatMemory())
    graph = echo_graph(other)
    caller.say(graph, "a", thread(user_id="ana"))
    with gate.holding(caller.say, echo_graph(one, during=gate), "b") as run:
        state = caller.call(graph, "get_state", thread())
        assert texts(state.values["messages"]) in (turns("a"), [*turns("a"), "b"])
        assert list(graph.get_state_history(thread()))
        [listed] = caller.call(other, "list_threads", filter={"user_id": "ana"})
        assert listed.locked
        caller.call(other, "update_thread", "t", {"title": "Hello"})
        caller.call(other, "save", {"n": 1}, "draft", thread_id="t")
        assert caller.call(other, "load", "draft", thread_id="t").state == {"n": 1}
    run.result()
    assert one.get_thread("t").metadata == {"user_id": "ana", "title": "Hello"}
    assert one.load("draft", thread_id="t").state == {"n": 1}
    assert said(graph) == turns("a", "b")


def test_a_read_takes_in_the_transcript_only_while_the_thread_is_free(make_peers, caller, gate):
    def read():
        return texts(caller.call(graph, "get_state", thread()).values["messages"])

    memory = InMemoryChatMemory()
    one, other = make_peers(busy_timeout=None, history=memory)
    graph = echo_graph(other)
    caller.say(graph, "a")
    with gate.holding(caller.say, echo_graph(one, during=gate), "b") as run:
        memory("t").add_ai_message("from the help desk")
        assert "from the help desk" not in start(read).result(PATIENCE)
    run.result()
    assert sorted(read()) == sorted([*turns("a", "b"), "from the help desk"])
    assert not other.get_thread("t").locked


def test_a_copy_that_replaces_a_thread_never_shows_a_gap(make_peers):
    def watch():
        seen = set()
        while not done.is_set():
            found = reader.get_thread("t")
            seen.add((found and found.status, len(said(graph))))
        return seen

    (target, reader), source, done = make_peers(), InMemoryCheckpointer(), threading.Event()
    graph = echo_graph(reader)
    say(echo_graph(source), "a")
    copy_threads(source, target)
    watching = start(watch)
    try:
        for text in "bcdef":
            say(echo_graph(source), text)
            assert copy_threads(source, target).copied == ["t"]
    finally:
        done.set()
    assert watching.result(PATIENCE) <= {("finished", 2 * n) for n in range(1, 7)}
    assert said(graph) == turns(*"abcdef")


def test_a_copy_that_dies_leaves_the_thread_that_it_was_to_replace(make_peers):
    class Dying:
        plain = InMemoryCheckpointer().serde
        loads_typed = plain.loads_typed
        is_fatal = False

        def dumps_typed(self, value):
            kind, data = self.plain.dumps_typed(value)
            if self.is_fatal and b"re: b" in data:
                raise SystemExit
            return kind, data

    source, serde = InMemoryCheckpointer(), Dying()
    target, reader = make_peers(serde=serde)
    say(echo_graph(source), "a")
    copy_threads(source, target)
    say(echo_graph(source), "b")
    serde.is_fatal = True
    with pytest.raises(SystemExit):
        copy_threads(source, target)
    serde.is_fatal = False
    assert said(echo_graph(reader)) == turns("a")
    assert copy_threads(source, target).copied == ["t"]
    assert said(echo_graph(reader)) == turns("a", "b")


def test_a_copy_that_storage_refuses_leaves_the_thread_that_it_was_to_replace(on_sqlite):
    source, target = InMemoryCheckpointer(), on_sqlite.saver("agent.db")
    say(echo_graph(source), "a")
    copy_threads(source, target)
    say(echo_graph(source), "b")
    refuse_rows(on_sqlite.folder / "agent.db", "re: b")
    assert "no room" in copy_threads(source, target).failed["t"]
    assert said(echo_graph(on_sqlite.saver("agent.db"))) == turns("a")


def test_erasing_many_threads_does_not_sleep_for_each(saver, monkeypatch):
    graph, sleeps = echo_graph(saver), []
    for number in range(200):
        say(graph, "hi", thread(number, user_id="ana"), durability="exit")
    real = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleeps.append(seconds) or real(seconds))
    assert len(saver.delete_threads(filter={"user_id": "ana"})) == 200
    assert len(sleeps) < 20
    assert saver.list_threads() == []


def test_a_prune_that_waits_for_one_thread_holds_no_other(make_peers, gate, is_async):
    saver, other = make_peers()
    for name in ("t", "free"):
        Caller(False).say(echo_graph(saver), "hi", thread(name))
    with gate.holding(Caller(False).say, echo_graph(saver, during=gate), "slow"):
        pruning = start(Caller(is_async).call, saver, "prune", ["t", "free"])
        until(lambda: len(list(other.list(thread("free")))) == 1)
        with other.lock("free", timeout=PATIENCE):
            assert not pruning.done()
    pruning.result(PATIENCE)
    assert len(list(other.list(thread()))) == 1


def test_a_delete_passes_a_prune_that_waits_for_another_workers_run(make_worker, gate):
    saver, other = make_worker(), make_worker()
    with gate.holding(say, echo_graph(other, during=gate), "slow") as running:
        pruning = start(saver.prune, ["t"])
        assert still_waits(pruning)
        start(saver.delete_thread, "t").result(PATIENCE / 2)
    assert isinstance(running.exception(), ThreadDeletedError)
    assert saver.get_thread("t") is None


def test_a_run_that_a_delete_has_passed_still_lets_its_nodes_in(make_worker, gate):
    saver, other = make_worker(busy_timeout=PATIENCE), make_worker()
    graph = echo_graph(saver, during=lambda: saver.prune(["t"]))
    with gate.holding(say, echo_graph(other, during=gate), "slow"):
        waiting = Caller(False).queue(graph, message("next"))
        saver.delete_thread("t")
        assert texts(waiting.result(PATIENCE / 2)["messages"]) == turns("next")


def test_a_delete_does_not_wait_for_a_run_that_outlasts_its_lock(saver, gate):
    with contextlib.ExitStack() as lock:
        lock.enter_context(saver.lock("t"))
        with gate.holding(say, echo_graph(saver, during=gate), "slow") as running:
            lock.close()
            start(saver.delete_thread, "t").result(PATIENCE / 2)
    assert isinstance(running.exception(), ThreadDeletedError)
    assert texts(say(echo_graph(saver), "hi")["messages"]) == turns("hi")


def test_a_lock_that_deletes_its_thread_is_given_up_after_the_run_that_it_ended(saver, gate):
    with saver.lock("t"), gate.holding(say, echo_graph(saver, during=gate), "slow") as running:
        saver.delete_thread("t")
        saver.delete_thread("t")
    assert isinstance(running.exception(), ThreadDeletedError)
    with saver.lock("t", timeout=PATIENCE / 2) as now:
        assert now is None


def test_a_lock_that_another_worker_has_deleted_does_not_hide_its_blocks_error(make_worker):
    def block():
        with make_worker().lock("t"):
            make_worker().delete_thread("t")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        block()


def test_a_flush_waits_for_the_run_that_has_the_thread(make_saver, gate, monkeypatch):
    faults.postpone_retries(monkeypatch)
    saver = make_saver(history=(memory := InMemoryChatMemory()))
    say(echo_graph(saver), "one")
    with contextlib.ExitStack() as outage:
        outage.enter_context(faults.outage(memory))
        say(echo_graph(saver), "two")
        with gate.holding(say, echo_graph(saver, during=gate), "three"):
            outage.close()
            flushing = start(saver.flush)
            assert still_waits(flushing)
    flushing.result(PATIENCE)
    assert texts(memory("t").messages) == turns("one", "two", "three")
