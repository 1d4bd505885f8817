import functools
import os

import pytest
from hypothesis import HealthCheck, settings

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer
from tests.support.files import Files
from tests.support.postgres import Postgres, Schemas, program
from tests.support.server import HOW_TO_GET_ONE, Servers, any_server, can_launch
from tests.support.tables import Tables, clock_off_by, scratch_keyspace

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


@pytest.fixture(autouse=True)
def ids_from_the_real_clock():
    """A test that reads ids from a fast clock must not leave the next one ahead."""
    with clock_off_by(0):
        pass


@pytest.fixture(scope="session")
def launcher():
    """`Servers`, where nodes can be started."""
    if not can_launch():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(HOW_TO_GET_ONE)
    return Servers


@pytest.fixture(scope="session")
def cassandra(request):
    """A real server, and a keyspace of the tests' own."""
    if not os.environ.get("CASSANDRA_CONTACT_POINTS", "").strip():
        request.getfixturevalue("launcher")
    with any_server() as credential, scratch_keyspace(credential) as keyspace:
        yield keyspace


@pytest.fixture
def on_cassandra(cassandra):
    """Makes savers and memories on empty tables, and closes them afterwards."""
    with Tables(cassandra) as tables:
        yield tables


@pytest.fixture
def prefix(on_cassandra):
    return on_cassandra.prefix()


@pytest.fixture
def on_sqlite(tmp_path_factory):
    """Makes savers and memories on new files, and closes them afterwards."""
    with Files(tmp_path_factory.mktemp("sqlite")) as files:
        yield files


@pytest.fixture(scope="session")
def postgres():
    """A real server of the tests' own."""
    if not (program("initdb") and program("pgbouncer")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install PostgreSQL and PgBouncer")
    with Postgres("fsync=off", "max_connections=300") as server:
        yield server


@pytest.fixture
def on_postgres(postgres):
    """Makes savers and memories on new tables, and closes them afterwards."""
    with Schemas(postgres) as schemas:
        yield schemas


@pytest.fixture(params=["sqlite", "postgres", "cassandra"])
def on_shared(request):
    """Each kind of storage that several processes can share."""
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture
def make_worker(on_shared):
    """Makes checkpointers that share their storage and nothing else, as separate processes do."""
    return functools.partial(on_shared.saver, on_shared.prefix())


@pytest.fixture
def make_worker_memory(on_shared):
    """Makes chat memories that share their storage, which is of the same kind as the workers'."""
    return functools.partial(on_shared.memory, f"{on_shared.prefix()}_chat")


@pytest.fixture(params=["ram", "sqlite", "postgres", "cassandra"])
def make_saver(request):
    """Makes empty checkpointers. A test that takes this runs on each kind of storage."""
    if request.param == "ram":
        return InMemoryCheckpointer
    return request.getfixturevalue(f"on_{request.param}").saver


@pytest.fixture
def saver(make_saver):
    return make_saver()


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


@pytest.fixture(params=["ram_chat", "sqlite_chat", "postgres_chat", "cassandra_chat"])
def make_memory(request):
    if request.param == "ram_chat":
        return InMemoryChatMemory
    return request.getfixturevalue(f"on_{request.param.removesuffix('_chat')}").memory


@pytest.fixture
def memory(make_memory):
    return make_memory()
