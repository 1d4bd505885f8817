import pytest

from langgraph_nappai.backends.cassandra.connection.database import Database
from tests.support.embeddings import index


@pytest.fixture
def worker(on_cassandra, prefix):
    """Makes stores that share a table and nothing else, as separate processes do."""

    def connected(**options):
        store = on_cassandra.store(prefix, **{"index": index()} | options)
        store.get(("connect",), "now")
        return store

    return connected


@pytest.fixture
def store(worker):
    return worker()


@pytest.fixture
def rows(cassandra, prefix):
    """The table's rows, without the marks that a delete leaves for a day."""
    return lambda: [row for row in cassandra.rows(f"{prefix}_store") if row.slot != b"floor"]


@pytest.fixture
def later(monkeypatch):
    """Moves the time that stores take for the server's forward, by minutes."""
    real, ahead = Database.server_time, []

    def server_time(database):
        return (yield from real(database)) + int(sum(ahead) * 60e6)

    monkeypatch.setattr(Database, "server_time", server_time)
    return ahead.append
