"""A hold is never leaked or wrongly believed, whatever happens to the process that has it."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time

import pytest

from langgraph_nappai import StorageError, ThreadBusyError
from tests.runs import children
from tests.runs.children import CALLERS, HOLD
from tests.runs.support import PATIENCE, start, turns
from tests.support.chat_worker import PROJECT, until
from tests.support.faults import shorten_holds
from tests.support.files import Files
from tests.support.freezing import frozen
from tests.support.graphs import echo_graph, said, say, texts, thread

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


class Storage:
    """A checkpointer and its memory in this process, and children that use the same."""

    def __init__(self, shared, stack):
        name = shared.prefix()
        self.memory = shared.memory(f"{name}_chat")
        self.saver = shared.saver(name, history=self.memory)
        self.graph = echo_graph(self.saver)
        assert self.saver.health().ok  # which makes the tables
        if isinstance(shared, Files):
            self.files = [shared.folder / name, shared.folder / f"{name}_chat"]
            self.place = str(self.files[0]), {}
        else:
            self.files = []
            self.place = name, shared.environment()
        self._stack = stack

    def child(self, work, *arguments):
        """The process and a pipe to it, once it has reported."""
        # Cassandra's driver does not survive a plain fork, and a fork server imports only once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([children.__name__])
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(self.place, theirs, *arguments))
        process.start()
        self._stack.callback(process.join)
        self._stack.callback(process.kill)
        theirs.close()
        receive(ours)
        return process, ours

    def conversations(self, name):
        return said(self.graph, thread(name)), texts(self.memory(name).messages)


def receive(pipe):
    assert pipe.poll(2 * PATIENCE)
    return pipe.recv()


@pytest.fixture(autouse=True)
def short_holds(monkeypatch):
    shorten_holds(monkeypatch, HOLD)


@pytest.fixture
def storage(on_shared):
    with contextlib.ExitStack() as stack:
        yield Storage(on_shared, stack)


def test_a_killed_run_is_its_users_and_can_be_taken_over(storage):
    def abandoned():
        found = storage.saver.list_threads(
            status="pending", locked=False, filter={"user_id": "ana"}
        )
        return {one.thread_id for one in found}

    process, _ = storage.child(children.stand_in_a_node)
    assert abandoned() == set()
    process.kill()
    surely_stored = {name for name, caller in CALLERS.items() if caller.durability == "sync"}
    until(lambda: abandoned() >= surely_stored, PATIENCE)
    for name in surely_stored:
        storage.graph.invoke(None, thread(name))
        assert storage.conversations(name) == (turns("child"), turns("child"))
    for name in CALLERS.keys() - surely_stored:
        say(storage.graph, "next", thread(name))
        state, transcript = storage.conversations(name)
        assert state == transcript
        assert state in (turns("next"), ["child", *turns("next")])


def test_a_thread_is_in_its_users_index_whenever_its_process_is_killed(storage):
    for number in range(3):
        process, _ = storage.child(children.begin_threads, number)
        process.kill()
        process.join()
    written = {one.config["configurable"]["thread_id"] for one in storage.saver.list(None)}
    assert len(written) >= 3
    assert written <= set(storage.saver.delete_threads(filter={"user_id": "ana"}))
    assert list(storage.saver.list(None)) == []
    assert storage.saver.list_threads(include_expired=True) == []


def test_a_holder_that_stood_still_goes_on_if_nobody_took_the_thread(storage):
    process, pipe = storage.child(children.stand_in_a_node)
    with frozen(process.pid, outside=storage.files):
        time.sleep(HOLD + 1)  # a backend may count in whole seconds
        for name in CALLERS:
            storage.saver.get_thread(name)  # to look is not to take
    pipe.send("go on")
    assert receive(pipe) == dict.fromkeys(CALLERS)
    for name in CALLERS:
        assert storage.conversations(name) == (turns("child"), turns("child"))
        assert storage.saver.get_thread(name).status == "finished"


def test_a_holder_that_slept_is_told_if_somebody_took_the_thread(storage):
    process, pipe = storage.child(children.stand_in_a_node, True)
    with frozen(process.pid, outside=storage.files):
        for run in [start(say, storage.graph, "next", thread(name)) for name in CALLERS]:
            run.result(2 * PATIENCE)
        before = {name: storage.conversations(name) for name in CALLERS}
    pipe.send("go on")
    for name, raised in receive(pipe).items():
        assert isinstance(raised, StorageError), name
        state, transcript = storage.conversations(name)
        assert (state, transcript) == before[name]
        assert state == transcript
        assert state[-2:] == turns("next")
        assert storage.saver.get_thread(name).status == "finished"


def test_a_run_keeps_its_thread_for_longer_than_one_hold_lasts(make_worker, gate):
    one, other = make_worker(), make_worker(busy_timeout=HOLD + 1)
    with gate.holding(say, echo_graph(one, during=gate), "a") as run:
        assert isinstance(start(say, echo_graph(other), "b").exception(PATIENCE), ThreadBusyError)
    run.result()
    assert said(echo_graph(other)) == turns("a")


@pytest.mark.parametrize("under", ["a lock", "a run"])
def test_a_forked_child_does_not_inherit_a_hold(on_sqlite, gate, under):
    def in_child():
        with pytest.raises(ThreadBusyError):
            say(graph, "too early")
        theirs.send("refused")
        theirs.recv()
        say(graph, "child")

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    saver = on_sqlite.saver(busy_timeout=0)
    graph, process = echo_graph(saver), context.Process(target=in_child, daemon=True)
    run = gate.holding(say, echo_graph(saver, during=gate), "parent", durability="sync")
    try:
        with saver.lock("t") if under == "a lock" else run:
            process.start()
            theirs.close()
            assert receive(ours) == "refused"
            if under == "a lock":
                say(graph, "parent")
        ours.send("go on")
        process.join(PATIENCE)
    finally:
        process.kill()
    assert process.exitcode == 0
    assert said(graph) == turns("parent", "child")


def test_greenlets_take_turns_and_keep_their_holds(tmp_path):
    command = [sys.executable, "-m", "tests.runs.under_gevent", tmp_path / "agent.db"]
    ended = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "done\n"), ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_script_that_ends_in_mid_stream_exits_and_gives_the_thread_up(storage):
    code = f"""if True:
        from tests.runs import children
        from tests.support.graphs import echo_graph, thread
        kept = children.connected(*{storage.place!r})
        stream = echo_graph(kept.__enter__()).stream({{"messages": ["hi"]}}, thread())
        next(stream)
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=2 * PATIENCE)
    assert not storage.saver.get_thread("t").locked
    assert said(storage.graph) == ["hi", "re: hi"]
