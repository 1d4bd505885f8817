import pytest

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
