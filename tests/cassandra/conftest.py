import pytest

from langgraph_nappai.backends.cassandra.backend import CassandraBackend
from langgraph_nappai.core.steps import ready
from tests.support.tables import Tables


@pytest.fixture
def on_cassandra(cassandra):
    """Here each saver and memory opens a connection of its own, as separate workers do."""
    with Tables(cassandra, cassandra.credential) as tables:
        yield tables


@pytest.fixture
def worker(on_cassandra, prefix):
    """Makes checkpointers that share tables, and nothing else: as separate processes do."""

    def connected(**options):
        saver = on_cassandra.saver(prefix, **options)
        saver.list_keys()
        return saver

    return connected


@pytest.fixture
def not_reindexed(monkeypatch):
    """As in a database that had threads before it had this release's index."""
    monkeypatch.setattr(CassandraBackend, "_has_threads", lambda backend: ready(True))
