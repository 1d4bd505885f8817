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
    session.install("-e", ".[agent]", *group("types"))
    session.run("mypy")


@nox.session
def tests(session):
    """Run the tests."""
    pytest(session)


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
    pytest(session, "-s", "-m", "trial", "tests/trials/test_faults.py", NAPPAI_ROUNDS=rounds)


@nox.session
def load(session):
    """Run 200 conversations at once, cancel runs, and soak in 100,000 short threads."""
    pytest(session, "-s", "-m", "", "tests/checkpoint/test_load.py", "tests/trials/test_soak.py")


@nox.session(python="3.12")  # the oldest that langgraph-checkpoint-cassandra runs on
def benchmark(session):
    """Print the tables of docs/benchmarks.md and draw its plots."""
    session.install("-e", ".[test]", *group("benchmark"))
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def server(session):
    """Keep a Cassandra node up, for trying the examples."""
    session.install("-e", ".[test]")
    session.run("python", "-m", "tests.support.server")
