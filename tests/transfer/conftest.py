"""The savers that threads are copied from."""

from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from langgraph_nappai import InMemoryCheckpointer

ON_CASSANDRA = "test_a_backup_restores_all_of_a_deleted_thread[cassandra-cassandra_chat]"


@pytest.fixture
def postgres_database(postgres):
    return postgres.new_database()


def open_saver(kind, request, tmp_path):
    if kind == "PostgresSaver":
        from langgraph.checkpoint.postgres import PostgresSaver

        with PostgresSaver.from_conn_string(request.getfixturevalue("postgres_database")) as saver:
            saver.setup()
            yield saver
    elif kind == "SqliteSaver":
        with SqliteSaver.from_conn_string(str(tmp_path / "theirs.db")) as saver:
            yield saver
    else:
        yield InMemorySaver() if kind == "InMemorySaver" else InMemoryCheckpointer()


@pytest.fixture(params=["InMemorySaver", "SqliteSaver", "PostgresSaver"])
def theirs(request, tmp_path):
    """Each of LangGraph's own savers."""
    yield from open_saver(request.param, request, tmp_path)


@pytest.fixture(params=["ours", "InMemorySaver", "SqliteSaver", "PostgresSaver"])
def source(request, tmp_path):
    """LangGraph's savers, and one of ours."""
    yield from open_saver(request.param, request, tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each case on Cassandra makes two sets of tables, so only one runs by default."""
    for item in items:
        is_here = item.path.parent == Path(__file__).parent
        if is_here and "cassandra" in item.name and item.name != ON_CASSANDRA:
            item.add_marker(pytest.mark.slow)
