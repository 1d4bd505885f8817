"""Development tasks. `nox -l` lists them; arguments after `--` go to pytest or the benchmark."""

import os
import shutil
import sys
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
PYTHONS = nox.project.python_versions(PROJECT)
OLDEST = [
    "langgraph==1.2.0",
    "langgraph-checkpoint==4.1.0",
    "langchain==1.3.1",
    "langchain-core==1.4.0",
]
PYTEST = ["pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = False


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


def pytest(session, *arguments, pins=(), **environment):
    session.install("-e", ".[test]", *pins)
    session.run("pytest", *arguments, *session.posargs, env=environment)


def programs(session, *packages):
    """A PATH that begins with these programs from conda-forge, or else is the user's own."""
    if not shutil.which("micromamba"):
        session.warn(f"no micromamba, so these must be on PATH: {', '.join(packages)}")
        return os.environ["PATH"]
    prefix = Path(session.create_tmp(), "programs").resolve()
    command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", *packages]
    session.run_install(*command, external=True)
    return os.pathsep.join([session.bin, str(prefix / "bin"), os.environ["PATH"]])


@nox.session
def lint(session):
    """Check the style of all code."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "."})


@nox.session
def types(session):
    """Run strict mypy on the package."""
    session.install("-e", ".[agent,cli,postgres,search,ui]", *group("types"))
    session.run("mypy")


@nox.session
def docs(session):
    """Build the manual into site/. A warning is an error."""
    session.install("-e", ".[agent,postgres,search,ui]", *group("docs"))
    session.run("mkdocs", "build", "--strict", *session.posargs)


@nox.session
def tests(session):
    """Run the tests, with a sample of their variants outside RAM."""
    pytest(session)


@nox.session
def full(session):
    """Run every variant of every test on every backend, the slow tests included."""
    pytest(session, "--all-variants", "-m", "not trial and not embeddings")


@nox.session(tags=["neighbours"])
def agents(session):
    """Run deepagents, langgraph-supervisor and langgraph-swarm on every backend."""
    files = ["tests/mirror/test_teams.py", "tests/mirror/test_deep_agents.py"]
    pytest(session, "--all-variants", *files, "tests/store/test_store_agents.py")


@nox.session(tags=["neighbours"])
def langflow(session):
    """Run the Langflow components in real flows, installed as a user installs them."""
    session.install(".[langflow]", "cryptography", "filelock", "hypothesis", *PYTEST)
    test = "tests/neighbours/test_langflow.py"
    session.run("pytest", test, *session.posargs, env={"DO_NOT_TRACK": "true"})


@nox.session(name="langgraph-dev", tags=["neighbours"])
def langgraph_dev(session):
    """Drive examples/langgraph_dev through LangGraph's own server and SDK."""
    pytest(session, "tests/neighbours/test_langgraph_dev.py", pins=group("langgraph-dev"))


@nox.session(tags=["neighbours"])
def histories(session):
    """Run history= on LangChain's Redis and Postgres histories, with real servers."""
    path = programs(session, "redis-server", "postgresql")
    pytest(session, "tests/neighbours/test_other_histories.py", pins=group("histories"), PATH=path)


@nox.session(tags=["neighbours"])
def cassandra41(session):
    """Run the tests that use a server on Cassandra 4.1, which needs Java 11."""
    session.install("-e", ".[test]")
    server = {"NAPPAI_CASSANDRA": "4.1.10", "CASSANDRA_CONTACT_POINTS": None}
    # Not on PATH: Maven must keep the machine's own Java, which has its certificates.
    server["NAPPAI_JAVA"] = shutil.which("java", path=programs(session, "openjdk=11"))
    session.run("pytest", "-k", "cassandra or store", *session.posargs, env=server)


@nox.session(venv_backend="none")
def installs(session):
    """Install a wheel and a git URL outside the checkout, with each extra, and use them."""
    session.run(sys.executable, "tests/neighbours/installs.py")


@nox.session(python=PYTHONS[0], tags=["matrix"])
def oldest(session):
    """Run the tests on the oldest supported releases."""
    pytest(session, pins=OLDEST)


@nox.session(python=PYTHONS, tags=["matrix"])
def newest(session):
    """Run the tests on the newest releases, on each Python that is found."""
    pytest(session)


@nox.session(tags=["matrix"])
def strict(session):
    """Run the tests in LangGraph's strict mode."""
    pytest(session, LANGGRAPH_STRICT_MSGPACK="true")


@nox.session
def faults(session):
    """Break three nodes and their workers, mix calls at random, and check that nothing is lost."""
    rounds = os.environ.get("NAPPAI_ROUNDS", "3")
    trials = [f"tests/trials/test_{name}.py" for name in ("faults", "repair", "mixed_calls")]
    pytest(session, "-s", "-m", "trial", *trials, NAPPAI_ROUNDS=rounds)


@nox.session
def load(session):
    """Run 200 conversations at once, 100,000 short threads, and other tests' largest cases."""
    chosen = "test_load.py or (trial and not (test_faults or test_repair or test_mixed_calls))"
    pytest(session, "-s", "--all-variants", "-m", "", "-k", chosen)


@nox.session(python="3.12")  # the oldest that langgraph-checkpoint-cassandra runs on
def benchmark(session):
    """Print the tables of docs/benchmarks.md and draw its plots."""
    session.install("-e", ".[test]", *group("benchmark"))
    path = programs(session, "postgresql", "pgvector")
    session.run("python", "-m", "benchmarks", *session.posargs, env={"PATH": path})


@nox.session
def embeddings(session):
    """Run the long-term memory example with a real embedding model, which this downloads."""
    pytest(session, "-m", "embeddings", "tests/test_examples.py", pins=group("embeddings"))


@nox.session
def server(session):
    """Keep a Cassandra node up, for trying the examples."""
    session.install("-e", ".[test]")
    session.run("python", "-m", "tests.support.server")
