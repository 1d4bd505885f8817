import pytest
from hypothesis import HealthCheck, settings

from langgraph_nappai import InMemoryCheckpointer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=1000)
settings.load_profile("seeded")


@pytest.fixture(params=["ram"])
def make_saver(request):
    """Makes empty checkpointers. A test that takes this runs on each kind of storage."""
    return InMemoryCheckpointer


@pytest.fixture
def saver(make_saver):
    return make_saver()
