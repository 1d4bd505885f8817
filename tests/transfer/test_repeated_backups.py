"""A backup that is written to again holds what its source holds."""

import pytest

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer, copy_threads
from tests.support.graphs import echo_graph, said, say, texts, thread

USES = ["chat", "expire", "note", "save"]


class Place:
    def __init__(self, saver=InMemoryCheckpointer, memory=InMemoryChatMemory):
        self.memory = memory()
        self.saver = saver(history=self.memory)

    def chat(self, user):
        say(echo_graph(self.saver), user, thread(user_id=user))

    def expire(self, user):
        self.chat(user)
        self.saver.prune(["t"], strategy="delete")

    def note(self, user):
        self.memory("t").add_user_message(user)

    def save(self, user):
        self.saver.save(user, f"draft of {user}", thread_id="t")

    def contents(self):
        found = self.saver.get_thread("t")
        keys = self.saver.list_keys(thread_id="t")
        return texts(self.memory("t").messages), keys, found.metadata if found else {}

    def copy_to(self, other):
        report = copy_threads(self.saver, other.saver)
        assert report.failed == {}
        return report.copied


@pytest.fixture
def live():
    return Place()


@pytest.fixture
def backup(on_shared):
    return Place(on_shared.saver, on_shared.memory)


@pytest.mark.parametrize("uses", [(first, second) for first in USES for second in USES])
def test_two_uses_of_one_id_are_never_joined(live, on_sqlite, uses):
    backup = Place(on_sqlite.saver, on_sqlite.memory)
    for use, user in zip(uses, ("ana", "bo"), strict=True):
        live.saver.delete_thread("t")
        getattr(live, use)(user)
        assert live.copy_to(backup) == ["t"]
        assert backup.contents() == live.contents()
        assert live.copy_to(backup) == []


def test_what_was_cleared_does_not_come_back(live, backup):
    live.chat("ana")
    live.save("ana")
    live.copy_to(backup)
    backup.save("the backup's own")
    live.memory("t").clear()
    live.saver.clear_all(thread_id="t")
    say(echo_graph(live.saver), "again")
    live.copy_to(backup)
    backup.copy_to(restored := Place())
    assert said(echo_graph(restored.saver)) == ["again", "re: again"]
    assert restored.saver.list_keys(thread_id="t") == ["draft of the backup's own"]


@pytest.mark.parametrize("first", ["chat", "expire"])
@pytest.mark.parametrize("second", ["chat", "expire"])
def test_neither_expiry_nor_a_read_of_the_backup_stops_the_next(live, backup, first, second):
    getattr(live, first)("ana")
    live.copy_to(backup)
    said(echo_graph(backup.saver))
    getattr(live, second)("ana")
    assert live.copy_to(backup) == ["t"]
    assert backup.contents() == (["ana", "re: ana"] * 2, [], {"user_id": "ana"})


def test_a_thread_that_has_only_expired_keeps_its_checkpoints_in_the_backup(live, backup):
    live.chat("ana")
    live.save("ana")
    live.copy_to(backup)
    live.saver.prune(["t"], strategy="delete")
    assert live.copy_to(backup) == []
    assert not backup.saver.get_thread("t").expired


def test_a_thread_that_was_put_back_is_backed_up_from_there(live, backup):
    live.chat("one")
    live.copy_to(monday := Place())
    live.chat("two")
    live.copy_to(backup)
    assert monday.copy_to(backup) == []
    live.saver.delete_thread("t")
    monday.copy_to(live)
    live.chat("three")
    assert live.copy_to(backup) == ["t"]
    assert backup.contents() == live.contents()


def test_an_older_backup_takes_nothing_from_what_a_later_one_restored(live, backup):
    live.chat("ana")
    live.copy_to(monday := Place())
    live.note("ana")
    live.save("ana")
    live.copy_to(backup)
    assert monday.copy_to(backup) == []
    assert backup.contents() == live.contents()


def test_a_session_of_the_targets_own_is_not_joined_to_the_copy(live, backup):
    backup.note("ana")
    live.chat("bo")
    assert live.copy_to(backup) == []
    assert backup.contents() == (["ana"], [], {})
