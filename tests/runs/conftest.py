import functools

import pytest

from langgraph_nappai import InMemoryCheckpointer
from tests.runs.support import DURABILITIES, Caller, Gate


@pytest.fixture(params=[False, True], ids=["blocking", "awaited"])
def is_async(request):
    return request.param


@pytest.fixture(params=DURABILITIES)
def durability(request):
    return request.param


@pytest.fixture
def caller(is_async, durability):
    return Caller(is_async, durability)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.opened.set()


@pytest.fixture
def make_peers(make_saver):
    """Makes checkpointers on one storage, as separate processes would. RAM has only one."""

    def make_peers(count=2, **options):
        if make_saver is InMemoryCheckpointer:
            return [make_saver(**options)] * count
        make = functools.partial(make_saver, make_saver.__self__.prefix(), **options)
        peers = [make() for _ in range(count)]
        for peer in peers:
            with peer.lock("another"):  # so that connecting does not delay an arrival
                pass
        return peers

    return make_peers
