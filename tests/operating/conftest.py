import pytest

from tests.runs.conftest import gate, is_async  # noqa: F401
from tests.runs.support import Caller
from tests.support.model import Shop


@pytest.fixture
def call(is_async):  # noqa: F811
    return Caller(is_async).call


@pytest.fixture
def shop():
    return Shop()
