"""Development tasks. `nox -l` lists them; arguments after `--` go to pytest or the benchmark."""

import os

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
PYTHONS = nox.project.python_versions(PROJECT)
OLDEST = [
    "langgraph==1.2.0",
    "langgraph-checkpoint==4.1.0",
    "langchain==1.3.1",
    "langchain-core==1.4.0",
]

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = False


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


def pytest(session, *arguments, pins=(), **environment):
    session.install("-e", ".[test]", *pins)
    session.run("pytest", *arguments, *session.posargs, env=environment)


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
    session.install("-e", ".[agent,cli,search]", *group("types"))
    session.run("mypy")


@nox.session
def tests(session):
    """Run the tests, with a sample of their variants outside RAM."""
    pytest(session)


@nox.session
def full(session):
    """Run every variant of every test on every backend, the slow tests included."""
    pytest(session, "--all-variants", "-m", "not trial and not postgres and not embeddings")


@nox.session
def postgres(session):
    """Copy threads from LangGraph's savers on a real PostgreSQL server, which this starts."""
    pytest(session, "-m", "postgres", "tests/transfer", "tests/cli", pins=group("postgres"))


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
    """Break three nodes and their workers, then check that nothing was lost."""
    rounds = os.environ.get("NAPPAI_ROUNDS", "3")
    trials = ["tests/trials/test_faults.py", "tests/trials/test_repair.py"]
    pytest(session, "-s", "-m", "trial", *trials, NAPPAI_ROUNDS=rounds)


@nox.session
def load(session):
    """Run 200 conversations at once, 100,000 short threads, and other tests' largest cases."""
    chosen = "test_load.py or (trial and not test_faults.py and not test_repair.py)"
    pytest(session, "-s", "--all-variants", "-m", "", "-k", chosen)


@nox.session(python="3.12")  # the oldest that langgraph-checkpoint-cassandra runs on
def benchmark(session):
    """Print the tables of docs/benchmarks.md and draw its plots."""
    session.install("-e", ".[test]", *group("benchmark"))
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def embeddings(session):
    """Run the long-term memory example with a real embedding model, which this downloads."""
    pytest(session, "-m", "embeddings", "tests/test_examples.py", pins=group("embeddings"))


@nox.session
def server(session):
    """Keep a Cassandra node up, for trying the examples."""
    session.install("-e", ".[test]")
    session.run("python", "-m", "tests.support.server")
