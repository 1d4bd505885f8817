import pytest


@pytest.fixture
def prefix(on_cassandra):
    return on_cassandra.prefix()


@pytest.fixture
def worker(on_cassandra, prefix):
    """Makes checkpointers that share tables, and nothing else: as separate processes do."""

    def connected(**options):
        saver = on_cassandra.saver(prefix, **options)
        saver.list_keys()
        return saver

    return connected
