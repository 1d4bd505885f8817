"""A worker of release 0.2, run as it was, refuses what this release has written."""

import pytest

from langgraph_nappai import SqliteCheckpointer
from tests.support.releases import Worker, process_of

RELEASE_0_2 = "0aeb93c"


@pytest.fixture(scope="module")
def old_process(cassandra, tmp_path_factory):
    with process_of(RELEASE_0_2, tmp_path_factory.mktemp("old"), cassandra.environment()) as call:
        yield call


@pytest.mark.parametrize("kind", ["sqlite", "cassandra"])
def test_it_neither_reads_nor_writes_an_upgraded_thread(old_process, on_cassandra, tmp_path, kind):
    place = str(tmp_path / "a.db") if kind == "sqlite" else on_cassandra.prefix()

    def old(worker, *request):
        return old_process(f"{kind}-{worker}", place, "plain", *request)

    assert old("first", "talk", "agent", 0, 2) == {"result": None}
    with SqliteCheckpointer(place) if kind == "sqlite" else on_cassandra.saver(place) as saver:
        new = Worker(saver)
        new.talk("agent", 2, 3)
        before = new.checkpoints("agent")
        for request in (("state", "agent"), ("checkpoints", "agent"), ("talk", "agent", 3, 4)):
            assert "upgrade langgraph-nappai" in old("second", *request)["error"]
            assert "upgrade langgraph-nappai" in old("first", *request)["error"]
        assert new.checkpoints("agent") == before
