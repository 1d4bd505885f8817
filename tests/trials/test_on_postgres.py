"""The workers and the checker of the fault trial, on a PostgreSQL server that fails under them."""

from langgraph_nappai import PostgresCheckpointer
from tests.support.postgres import Postgres
from tests.trials.crew import Crew
from tests.trials.phases import WORKERS, finish, freeze_a_holder, phase

EVERYONE = (*WORKERS, "janitor")
DROP = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE backend_type = 'client backend' AND pid != pg_backend_pid()"
)


def test_nothing_acknowledged_is_lost_when_the_server_restarts(postgres, tmp_path):
    with (
        Postgres() as server,
        PostgresCheckpointer(server.url) as saver,
        Crew({"NAPPAI_TRIAL_URL": server.url, "NAPPAI_TRIAL_HOLD": "2"}, tmp_path) as crew,
    ):
        with phase(crew, "all start at once on an empty database"):
            crew.start(*EVERYONE)
        with phase(crew, "connections dropped"):
            for _ in range(3):
                server.execute(DROP)
                crew.work(1)
        for mode in ("fast", "immediate"):
            with phase(crew, f"a restart in {mode} mode", may_fail=EVERYONE):
                server.restart(mode)
        with phase(crew, "a worker frozen past its hold", may_fail=["sync"]):
            freeze_a_holder(crew, saver, "sync")
        finish(crew)
