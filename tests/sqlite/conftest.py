import multiprocessing

import pytest


@pytest.fixture
def path(on_sqlite):
    return on_sqlite.folder / "agent.db"


@pytest.fixture
def start():
    """Runs a function in a forked process, which does not outlive the test."""
    children = []

    def start(work, *arguments):
        children.append(multiprocessing.get_context("fork").Process(target=work, args=arguments))
        children[-1].start()
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.join()


@pytest.fixture
def in_child(start):
    def in_child(work):
        child = start(work)
        child.join(60)
        assert child.exitcode == 0

    return in_child
