"""What release 0.2 stored opens whole and goes on, with no step for the user.

Only the public API is used here, so that these tests outlast any change inside.
`write_fixtures.py` shows how each thread came about.
"""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from langgraph.types import Command

from langgraph_nappai import InMemoryCheckpointer, StorageError, copy_threads
from tests.released import service
from tests.released.service import LARGE_STATE, LONG, STATE, TTL, graph_of, listed, message, seen
from tests.released.storage import InCassandra, InSqlite, unpacked
from tests.support.graphs import TranscriptChannel, needs_transcripts, said, texts, thread

EXPIRED = ["emptied", "lapsed", "expired"]
UNMIRRORED = ["never mirrored", "mirrored in ram", "mirrored elsewhere"]
ONE = ["one", "re: one"]
TWO = ["two", "re: two"]
NEXT = ["next", "re: next"]


@pytest.fixture(scope="module", params=["sqlite", "cassandra"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def expected(kind):
    return json.loads(unpacked(f"{kind}.expected.json"))


@contextlib.contextmanager
def laid_out(request, kind):
    if kind == "sqlite":
        storage = InSqlite(request.getfixturevalue("tmp_path_factory").mktemp("released") / "a.db")
    else:
        storage = InCassandra(request.getfixturevalue("cassandra"))
    with storage:
        yield storage.lay_out()


@pytest.fixture(scope="module")
def untouched(request, kind):
    """For tests that only read."""
    with laid_out(request, kind) as storage:
        yield storage


@pytest.fixture(scope="module")
def shared(request, kind):
    """For tests that write, each to threads that no other uses."""
    with laid_out(request, kind) as storage:
        yield storage


@pytest.fixture
def own(request, kind):
    with laid_out(request, kind) as storage:
        yield storage


@pytest.fixture
def origin(tmp_path):
    with InSqlite(tmp_path / "origin.db") as storage:
        yield worker(storage.lay_out("origin"))


def reader(storage):
    """It can read every thread, and without `history=` it has no reason to write."""
    return storage.saver(serde=service.encrypting())


def worker(storage, name=""):
    """A new checkpointer, set up like the one that wrote this thread."""
    options = {
        "encrypted": {"serde": service.encrypting()},
        "last": {"keep_last": 2},
        "last-delta": {"keep_last": 2},
        "mortal": {"ttl": TTL},
    }.get(name, {})
    return storage.saver(history=storage.memory(ttl=options.get("ttl")), **options)


def readable(names):
    return [name for name in names if TranscriptChannel or not name.endswith("-transcript")]


def in_order(names):
    """0.2 gave this copy of a fenced thread two times, and so two places in a list."""
    return sorted(names, key=lambda name: name == "twin-delta")


def state(saver, name):
    return said(graph_of(saver, name), thread(name))


def say(saver, name, text="next"):
    return graph_of(saver, name).invoke(message(text), thread(name))


def assert_finished(storage, saver, name, words):
    """For the worker that ran it, for new ones, and in the transcript."""
    for each in (saver, reader(storage), worker(storage, name)):
        assert state(each, name) == words
        assert each.get_thread(name).status == "finished"
    assert texts(storage.memory(serde=service.encrypting())(name).page()) == words


def assert_checkpoints(saver, expected):
    for name in readable(expected["checkpoints"]):
        assert service.seen_checkpoints(saver, name) == expected["checkpoints"][name], name


def assert_transcripts(memory, expected):
    assert sorted(memory.sessions()) == sorted(expected["transcripts"])
    for name, transcript in expected["transcripts"].items():
        assert service.seen_transcript(memory(name)) == transcript, name


def assert_threads(saver, expected):
    infos = service.infos(saver, include_expired=True)
    assert in_order(info.thread_id for info in infos) == in_order(expected["threads"])
    assert {info.thread_id: service.seen_info(info) for info in infos} == expected["threads"]
    for name, info in expected["threads"].items():
        found = saver.get_thread(name, include_expired=True)
        assert service.seen_info(found) == info
        assert saver.get_thread(name).expired == (name in EXPIRED)
        if name != "stopped":  # it has a test of its own
            assert found.status == expected["statuses"][name], name


def test_states_and_whole_histories(untouched, expected):
    assert_checkpoints(reader(untouched), expected)


def test_statuses_questions_errors_metadata_and_times(untouched, expected):
    assert_threads(reader(untouched), expected)


def test_a_thread_with_a_node_due_is_paused(untouched):
    saver = reader(untouched)
    assert saver.get_thread("stopped").status == "paused"
    assert listed(saver, status="paused") == ["stopped"]
    assert listed(saver, status="paused", filter={"user_id": "bo"}) == ["stopped"]


def test_listings(untouched, expected):
    saver = reader(untouched)
    for options, names in expected["listings"]:
        assert in_order(listed(saver, **options)) == in_order(names), options
    for filter in (None, {"user_id": "bo"}):
        names, cursor = [], None
        while page := saver.list_threads(filter=filter, limit=7, before=cursor):
            names += [info.thread_id for info in page]
            cursor = page[-1].cursor
        assert in_order(names) == in_order(listed(saver, filter=filter))
    assert listed(saver, locked=True) == []


def test_transcripts_and_their_pages(untouched, expected):
    assert_transcripts(untouched.memory(), expected)


@pytest.mark.parametrize("name", ["summarized", "forked", "huge"])
def test_a_transcript_alone_gives_the_state_back(untouched, expected, name):
    graph = graph_of(InMemoryCheckpointer(history=untouched.memory()), name)
    values = seen(graph.get_state(thread(name)).values)
    assert values == expected["checkpoints"][name]["state"]["values"]


def test_a_transcript_alone_gives_raw_messages_back(untouched):
    graph = graph_of(InMemoryCheckpointer(history=untouched.memory()), "given-raw")
    *raw, answer = graph.get_state(thread("given-raw")).values["messages"]
    assert raw == ["text", ["user", "pair"], {"role": "user", "content": "dict"}]
    assert answer.content == "re: dict"


def test_named_states(untouched, expected):
    saver = reader(untouched)
    for name, states in expected["named states"]:
        assert service.seen_named_states(saver, name) == states, name
    for scope in (None, "chat"):
        assert saver.load("k", thread_id=scope).state == STATE
        assert saver.load("large", thread_id=scope).state == LARGE_STATE
        assert saver.load("cleared", thread_id=scope).status == "error"


def test_an_encrypted_thread_needs_its_key(untouched):
    saver = untouched.saver()
    assert listed(saver) == [name for name in listed(reader(untouched)) if name != "encrypted"]
    assert saver.load("k", thread_id="encrypted").status == "error"


def test_a_backup_has_everything(untouched, expected, tmp_path):
    source = untouched.saver(serde=service.encrypting(), history=untouched.memory())
    with InSqlite(tmp_path / "backup.db") as backup:
        names = [*readable(expected["threads"]), "no thread", "cleared"]
        report = copy_threads(source, worker(backup, "encrypted"), names)
        assert (report.copied, report.failed) == (names, {})
        saver, memory = reader(backup), backup.memory(serde=service.encrypting())
        assert_checkpoints(saver, expected)
        for name in readable(expected["threads"]):
            info = saver.get_thread(name, include_expired=True)
            assert service.seen_info(info) == expected["threads"][name]
        for name in readable(expected["transcripts"]):
            assert service.seen_transcript(memory(name)) == expected["transcripts"][name], name
        assert saver.load("large", thread_id="chat").state == LARGE_STATE


def test_every_finished_thread_goes_on_and_every_user_can_be_erased(own, expected):
    saver, memory = worker(own), own.memory()
    finished = [name for name, status in expected["statuses"].items() if status == "finished"]
    after = {}
    for name in readable(name for name in finished if name not in EXPIRED):
        before = expected["checkpoints"][name]
        graph = graph_of(saver, name)
        # A transcript that is in step must not be taken for changed, which adds a checkpoint.
        assert service.seen_state(graph.get_state(thread(name))) == before["state"], name
        *old, asked, answered = say(saver, name)["messages"]
        assert texts([asked, answered]) == NEXT
        assert seen(old) == before["state"]["values"]["messages"], name
        after[name] = seen([*old, asked, answered])
        kept = seen(old) if name in UNMIRRORED else expected["transcripts"][name]["messages"]
        assert seen(memory(name).messages) == [*kept, *seen([asked, answered])], name

    fresh = reader(own)
    assert sorted(name for name in listed(fresh, limit=99) if name in after) == sorted(after)
    for name, messages in after.items():
        found = service.seen_checkpoints(fresh, name)
        assert found["state"]["values"]["messages"] == messages, name
        # A turn is three checkpoints.
        assert found["history"][3:] == expected["checkpoints"][name]["history"], name
        info, was = fresh.get_thread(name), expected["threads"][name]
        assert info.metadata == was["metadata"]
        assert info.updated_at > datetime.fromisoformat(was["updated_at"])

    eraser, erased = worker(own, "encrypted"), []
    for user in ("ana", "bo", "cy", "dee", "eve"):
        erased += eraser.delete_threads(filter={"user_id": user})
    assert sorted(erased) == sorted([*expected["threads"], "reserved"])
    # On a clock that is set before the fixtures' date, a delete ranks below their named states.
    is_early = datetime.now(UTC) < datetime.fromisoformat(expected["threads"]["chat"]["updated_at"])
    for each in (eraser, reader(own)):
        assert each.list_threads(include_expired=True) == []
        for name in erased:
            assert each.get_tuple(thread(name)) is None
            assert each.list_keys(thread_id=name) == [] or is_early
        assert each.list_keys() == ["k", "large", "mortal"]
    assert sorted(own.memory().sessions()) == ["cleared", "no thread"]


@pytest.mark.parametrize(
    ("name", "before"),
    [
        *((name, ONE) for name in ("asks", "asks-delta", "asks-subgraph", "asks-stateful")),
        ("twin-subgraph", ONE),
        ("reindexed", []),
        *((name, [LONG, f"re: {LONG}"]) for name in ("encrypted", "mortal")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_question_is_answered(shared, name, before):
    saver, waiting = worker(shared, name), reader(shared).get_thread(name)
    with saver.lock(name, timeout=0) as now:
        assert now == waiting
        answer = Command(resume={waiting.interrupts[0].id: "yes"})
        graph_of(saver, name).invoke(answer, waiting.config)
    assert_finished(shared, saver, name, [*before, "ask", "re: yes"])
    assert name not in listed(reader(shared), status="interrupted")
    assert name in listed(reader(shared), status="finished", filter=waiting.metadata)


@pytest.mark.parametrize(
    ("name", "words"),
    [("stopped", ONE), ("failed", ONE), ("ahead-parallel", ["one", "quick", "slow"])],
)
def test_an_unfinished_run_is_continued(shared, expected, name, words):
    saver = worker(shared)
    found = graph_of(saver, name).get_state(thread(name))
    assert service.seen_state(found) == expected["checkpoints"][name]["state"]
    graph_of(saver, name).invoke(None, thread(name))
    assert_finished(shared, saver, name, words)
    assert texts(shared.memory()(name).messages) == words
    assert name in listed(reader(shared), status="finished", filter={"user_id": "bo"})


@pytest.mark.parametrize("name", EXPIRED)
def test_an_expired_thread_comes_back(shared, name):
    saver = worker(shared)
    say(saver, name)
    assert_finished(shared, saver, name, [*ONE, *NEXT])
    assert reader(shared).get_thread(name).metadata == {"user_id": "cy", "title": "Kept"}
    assert name in listed(reader(shared), filter={"user_id": "cy"})


@pytest.mark.parametrize("name", ["deleted", "half a twin"])
def test_the_id_of_a_deleted_or_half_copied_thread_is_free(shared, name):
    saver = worker(shared)
    assert saver.get_thread(name, include_expired=True) is None
    say(saver, name)
    assert_finished(shared, saver, name, NEXT)
    assert len(list(reader(shared).list(thread(name)))) == 3


@pytest.mark.parametrize("name", ["fenced", "fenced-delta"])
def test_late_writes_stay_void_under_the_next_lock(shared, name):
    saver = worker(shared)
    assert state(reader(shared), name) == [*ONE, "slow", *TWO]
    with saver.lock(name, timeout=0):
        say(saver, name)
    assert_finished(shared, saver, name, [*ONE, "slow", *TWO, *NEXT])


@pytest.mark.parametrize(
    "name",
    [
        *("chat", "long-delta", "pruned-delta", "twin-delta"),
        pytest.param("long-transcript", marks=needs_transcripts),
    ],
)
def test_prune(shared, name):
    saver, words = worker(shared), state(reader(shared), name)
    saver.prune([name])
    assert_finished(shared, saver, name, words)
    assert len(list(reader(shared).list(thread(name)))) == 1
    say(saver, name)
    assert_finished(shared, saver, name, [*words, *NEXT])


def test_prune_everything(shared):
    worker(shared).prune(["answered"], strategy="delete")
    assert reader(shared).get_thread("answered", include_expired=True).expired
    assert state(worker(shared), "answered") == ["ask", "re: yes"]


@pytest.mark.parametrize("name", ["last", "last-delta"])
def test_keep_last(shared, name):
    saver = worker(shared, name)
    say(saver, name)
    assert_finished(shared, saver, name, [LONG, f"re: {LONG}", *TWO, *NEXT])
    assert len(list(reader(shared).list(thread(name)))) == 2


@pytest.mark.parametrize("name", ["runs", "runs-delta", "runs-subgraph"])
def test_delete_for_runs(shared, name):
    saver, before = worker(shared), list(reader(shared).list(thread(name)))
    saver.delete_for_runs([f"{name} one"])
    kept = [one.config for one in before if one.metadata["run_id"] == f"{name} two"]
    assert [one.config for one in reader(shared).list(thread(name))] == kept
    assert_finished(shared, saver, name, [*ONE, *TWO])


@pytest.mark.parametrize(
    "name", ["forked", "forked-delta", pytest.param("forked-transcript", marks=needs_transcripts)]
)
def test_a_fork_is_forked_again(shared, name):
    saver = worker(shared)
    assert saver.config_before(name, "three") is None
    graph_of(saver, name).invoke(message("next"), saver.config_before(name, "instead"))
    assert_finished(shared, saver, name, [*ONE, *NEXT])
    asked = texts(shared.memory()(name).messages)[::2]
    assert asked == ["one", "two", "three", "instead", "next"]


def test_update_thread(shared, expected):
    saver = worker(shared)
    saver.update_thread("titled", {"title": None, "gone": "back", "user_id": "flo"})
    for each in (saver, reader(shared)):
        [info] = each.list_threads(filter={"user_id": "flo"})
        assert info.metadata == {"user_id": "flo", "tags": ["a"], "gone": "back"}
        assert info.updated_at.isoformat() == expected["threads"]["titled"]["updated_at"]
        assert "titled" not in listed(each, filter={"user_id": "cy"})


def test_copy_thread(shared):
    saver = worker(shared)
    saver.copy_thread("pruned", "new twin")
    say(saver, "new twin")
    assert_finished(shared, saver, "new twin", [LONG, f"re: {LONG}", *TWO, *NEXT])


def test_named_states_are_saved_again_and_cleared(shared):
    saver = worker(shared)
    assert saver.save("third", "k").metadata["version"] == "3.0"
    saver.save("back", "cleared").raise_for_status()
    saver.clear("large").raise_for_status()
    assert saver.clear_all(thread_id="only a state") == ["k"]
    for each in (saver, reader(shared)):
        assert each.list_keys() == ["cleared", "k", "mortal"]
        assert [each.load(key).state for key in ("k", "cleared")] == ["third", "back"]
        assert each.list_keys(thread_id="only a state") == []


def test_a_session_is_added_to_and_cleared(shared):
    shared.memory()("cleared").add_user_message("next")
    assert texts(shared.memory()("cleared").messages) == ["after", "next"]
    shared.memory()("no thread").clear()
    assert shared.memory()("no thread").messages == []


def test_copy_threads_takes_up_where_it_was(shared, origin):
    saver, words = worker(shared), [LONG, f"re: {LONG}", *TWO]
    assert saver.get_thread("reserved") is None
    with pytest.raises(StorageError, match="partly copied"):
        say(saver, "reserved")
    report = copy_threads(origin, saver)
    assert (report.copied, report.failed) == (["reserved"], {})
    assert_finished(shared, saver, "reserved", words)
    assert reader(shared).load("k", thread_id="reserved").state == STATE

    # After the prune, only the `copied` note shows that the target has nothing of its own.
    for name in ("copied", "retitled"):
        say(origin, name)
        origin.prune([name])
    report = copy_threads(origin, saver)
    assert (report.copied, report.failed) == (["copied"], {})
    assert_finished(shared, saver, "copied", [*words, *NEXT])
    assert_finished(shared, saver, "retitled", words)
    assert reader(shared).get_thread("retitled").metadata["title"] == "Changed here"


@pytest.fixture
def read_only():
    """A file that nobody may write, and that afterwards is as it was, with nothing beside it."""
    with tempfile.TemporaryDirectory() as folder:  # another user cannot enter `tmp_path`
        storage = InSqlite(Path(folder, "agent.db")).lay_out()
        before = storage.path.read_bytes()
        storage.path.chmod(0o444)
        storage.path.parent.chmod(0o555)
        yield storage
        assert os.listdir(folder) == ["agent.db"]
        assert storage.path.read_bytes() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_read_only_file_is_read(read_only, tmp_path):
    expected = json.loads(unpacked("sqlite.expected.json"))

    def read(storage):
        assert_threads(reader(storage), expected)
        assert_checkpoints(reader(storage), expected)
        assert_transcripts(storage.memory(), expected)
        assert reader(storage).load("large").state == LARGE_STATE

    def as_a_user():
        if os.getuid() == 0:  # root may write to any file
            os.setuid(65534)
        with read_only:
            read(read_only)

    with InSqlite(tmp_path / "agent.db") as writable:
        read(writable.lay_out())  # imports what the other user may not be allowed to
    child = multiprocessing.get_context("fork").Process(target=as_a_user, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_the_command_lists_a_read_only_file(read_only):
    command = [sys.executable, "-m", "langgraph_nappai.cli", "--sqlite", read_only.path]
    done = subprocess.run(
        [*command, "threads", "--json", "--limit", "0"],
        env=os.environ | {"LANGGRAPH_AES_KEY": service.KEY},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    names = json.loads(unpacked("sqlite.expected.json"))["threads"]
    found = [one["thread_id"] for one in json.loads(done.stdout)]
    assert in_order(found) == in_order(name for name in names if name not in EXPIRED)
