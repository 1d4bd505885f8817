"""A pytest plugin that runs a sample of each test's variants, or all with `--all-variants`.

The rules are the same on every backend. So RAM runs every combination of a test's parameters, and
each other backend runs enough of them to see every value once. Each test runs one variant on
PostgreSQL, which shares its code with SQLite, and one whose checkpointer and chat memory differ.
"""

import zlib
from collections import defaultdict

import pytest
from hypothesis import settings

BACKEND_FIXTURES = ("make_saver", "make_memory")


def pytest_addoption(parser):
    parser.addoption(
        "--all-variants",
        action="store_true",
        help="run every combination of parameters, and every Hypothesis example, on every backend",
    )


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def backends(item):
    given = parameters(item)
    return frozenset(given[f].removesuffix("_chat") for f in BACKEND_FIXTURES if f in given)


def covering(items):
    """A few of these variants, among which each value of each parameter occurs."""
    unseen = {item: {(k, id(v)) for k, v in parameters(item).items()} for item in items}
    while any(unseen.values()):
        best = max(unseen, key=lambda item: len(unseen[item]))
        unseen = {item: values - unseen[best] for item, values in unseen.items()}
        yield best


def sample(name, variants):
    groups = defaultdict(list)
    for item in variants:
        groups["mixed" if len(backends(item)) > 1 else min(backends(item), default="ram")] += [item]
    for backend, items in groups.items():
        # Tests start at different variants, so that a file as a whole sees most combinations.
        start = zlib.crc32(f"{name} {backend}".encode()) % len(items)
        if backend == "ram":
            yield from items
        elif backend in ("mixed", "postgres"):
            yield items[start]
        else:
            yield from covering(items[start:] + items[:start])


@pytest.hookimpl(trylast=True)  # after -k and -m, so that a variant can be asked for by name
def pytest_collection_modifyitems(config, items):
    if config.getoption("--all-variants"):
        return
    tests = defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    kept = {item for name, variants in tests.items() for item in sample(name, variants)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def fewer_examples_outside_ram(request):
    profile = settings.get_current_profile_name()
    if backends(request.node) - {"ram"} and not request.config.getoption("--all-variants"):
        settings.register_profile("fewer", settings(), max_examples=settings().max_examples // 2)
        settings.load_profile("fewer")
    yield
    settings.load_profile(profile)
