"""The commands for whoever runs the service: the page, checks and upkeep."""

from __future__ import annotations

import json
import signal
import sys
import threading
import webbrowser
from contextlib import nullcontext, suppress
from typing import Annotated, Any

import typer

from langgraph_nappai.cli import graphs, serializers
from langgraph_nappai.cli.app import command
from langgraph_nappai.cli.options import (
    AsJson,
    Filters,
    GraphName,
    parse_filters,
)
from langgraph_nappai.cli.output import counted, escape, print_json, print_table
from langgraph_nappai.cli.storage import Storage
from langgraph_nappai.core.errors import NappaiError, StorageError
from langgraph_nappai.ui import demo


@command
def reindex(storage: Storage, as_json: AsJson = False) -> None:
    """Index the threads that were stored before a key was added to indexed_metadata."""
    with storage.open(serializers.for_copying(), read_only=False) as (saver, _):
        count = saver.reindex()
    if as_json:
        return print_json({"indexed": count})
    print(f"Indexed {counted(count, 'thread')}.")


@command
def schema(storage: Storage, as_json: AsJson = False) -> None:
    """Print the statements that create the tables on a server. This does not connect."""
    statements = storage.statements()
    if as_json:
        return print_json(statements.split("\n\n"))
    print(statements)


@command
def check(
    storage: Storage, graph_name: GraphName = None, filters: Filters = None, as_json: AsJson = False
) -> None:
    """Check that the storage answers and, with --graph, that it can continue each thread."""
    result: dict[str, Any] = {"ok": False, "latency": None, "transcripts": None, "error": None}
    stranded: dict[str, str] = {}
    try:
        with graphs.open_with_graph(storage, graph_name, read_only=True) as (saver, graph):
            saver.health()  # this connects, which is no part of the latency
            health = saver.health()
            result["transcripts"] = saver.threads.mirror is not None
            result |= {"ok": health.ok, "latency": health.latency, "error": health.error}
            if graph and health.ok:
                stranded = result["threads"] = saver.check_graph(
                    graph, filter=parse_filters(filters)
                )
    except StorageError as error:
        result |= {"ok": False, "error": str(error)}
    if stranded:
        cause = f"this graph cannot continue {counted(len(stranded), 'thread')}"
        result |= {"ok": False, "error": cause}
    if as_json:
        print_json(result)
    elif stranded:
        print_table(["Thread", "Reason"], stranded.items())
    elif result["ok"] and graph_name:
        print("OK: this graph can continue every unfinished thread")
    elif result["ok"]:
        chat = "with" if result["transcripts"] else "without"
        print(escape(f"OK: {storage}, {chat} chat tables, {result['latency'] * 1000:.1f} ms"))
    if not result["ok"]:
        raise NappaiError(result["error"])


@command
def ui(
    storage: Storage,
    graph_name: GraphName = None,
    port: Annotated[int, typer.Option(min=0, help="Default: any that is free.")] = 0,
    is_demo: Annotated[bool, typer.Option("--demo", help="Show scripted threads.")] = False,
    browser: Annotated[bool, typer.Option(help="Open it, if this is a terminal.")] = True,
    as_json: AsJson = False,
) -> None:
    """Serve a web page of the threads. With --graph it also answers, retries and abandons."""
    opening = (
        nullcontext(demo.filled())
        if is_demo
        else graphs.open_with_graph(storage, graph_name, read_only=graph_name is None)
    )
    with opening as (saver, graph):
        if not (health := saver.health()).ok:
            raise StorageError(health.error)
        with saver.serve(graph, port) as page, suppress(KeyboardInterrupt):
            print(json.dumps({"url": page.url}) if as_json else page.url, flush=True)
            print("Open that address. Ctrl-C stops the page.", file=sys.stderr)
            if browser and sys.stdout.isatty():
                webbrowser.open(page.url)
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that runs can end
            threading.Event().wait()
