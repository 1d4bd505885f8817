"""Prints the tables of docs/benchmarks.md, and draws its plots."""

import argparse
import contextlib
import functools
from pathlib import Path

from benchmarks import (
    cassandra,
    chat,
    concurrency,
    costs,
    postgres,
    production,
    ram,
    report,
    shapes,
    sqlite,
    store,
)
from tests.support.postgres import Postgres
from tests.support.server import any_server
from tests.support.tables import Keyspace, scratch_keyspace

PARTS = (
    "ram",
    "sqlite",
    "postgres",
    "cassandra",
    "production",
    "chat",
    "concurrency",
    "shapes",
    "costs",
    "store",
)

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", type=str.lower, choices=PARTS, default=PARTS)
parser.add_argument("--plots", type=Path, default=Path("docs"), help="the folder for the plots")
parser.add_argument("--quick", action="store_true", help="run a third of the rounds")
arguments = parser.parse_args()
report.divisor = 3 if arguments.quick else 1
arguments.plots.mkdir(parents=True, exist_ok=True)

with contextlib.ExitStack() as stack:

    @functools.cache
    def keyspace() -> Keyspace:
        return stack.enter_context(scratch_keyspace(stack.enter_context(any_server())))

    @functools.cache
    def postgres_server() -> str:
        # Like the Cassandra node, it acknowledges a write before syncing it to disk.
        return stack.enter_context(Postgres("synchronous_commit=off")).url

    if "ram" in arguments.only:
        ram.main(arguments.plots)
    if "sqlite" in arguments.only:
        sqlite.main()
    if "postgres" in arguments.only:
        postgres.main(postgres_server())
    if "cassandra" in arguments.only:
        cassandra.main(keyspace(), postgres_server(), arguments.plots)
    if "production" in arguments.only:
        production.main(keyspace())
    if "chat" in arguments.only:
        chat.main(keyspace())
    if "concurrency" in arguments.only:
        concurrency.main(keyspace(), postgres_server())
    if "shapes" in arguments.only:
        shapes.main(keyspace(), arguments.plots)
    if "costs" in arguments.only:
        costs.main(keyspace())
    if "store" in arguments.only:
        store.main(keyspace(), postgres_server())
