"""Wrote the files in `0.2/`. It runs only on commit 0aeb93c, release 0.2, whose internals it uses.

The files are never written again: every later release must open them. To see how they came
about, copy this folder without them into a checkout of that commit, and run
`python -m tests.released.write_fixtures` there, with LangGraph 1.3.

- `sqlite.db`, `cassandra.json`: the same threads on each storage. A cell of the dump is
  `[value, WRITETIME, TTL]`. CQL cannot read tombstones, so the dump has none.
- `origin.db`: where `copy_threads` took the threads "copied", "retitled" and "reserved" from.
- `*.expected.json`: what the release itself read from each storage, right after it was frozen.
"""

import contextlib
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.types import Command

import langgraph_nappai
from langgraph_nappai import InMemoryChatMemory, StorageError, copy_threads
from tests.released import service
from tests.released.service import LARGE_STATE, LONG, STATE, TTL, graph_of, listed, message
from tests.released.storage import FIXTURES, InCassandra, InSqlite
from tests.support.graphs import thread
from tests.support.server import any_server
from tests.support.tables import cell_to_json, clock_off_by, scratch_keyspace

RELEASE = "0aeb93c"
HUGE = "".join(f"{number:03} " * 2**14 for number in range(65))  # more than a row's 4 MiB
LAPSE = 20  # seconds


def talk(saver, name, *texts, user_id="ana", **configurable):
    for text in texts:
        graph_of(saver, name).invoke(message(text), thread(name, user_id=user_id, **configurable))


def cut_short(*_):
    raise StorageError("cut short")


def before_reindex(storage):
    """A database that had threads before it had the index also fills format 1's lists."""
    from langgraph_nappai.core.steps import ready

    saver = storage.saver(history=storage.memory())
    with patch.object(saver._threads.backend, "has_threads", lambda: ready(True)):
        talk(saver, "reindexed", "ask")
        with contextlib.suppress(RuntimeError):
            talk(saver, "reindexed-failed", "fail")
    saver.reindex()


def conversations(storage, saver, memory):
    talk(saver, "chat", LONG, "two", "three", plan="gold", seats=3)
    inside = {"draft": [AIMessage(LONG, id="inside")], "pages": 2}
    graph_of(saver, "chat").update_state(thread("chat"), {"note": inside})
    talk(saver, "long-delta", LONG, "two", "three", "four")  # past a snapshot
    talk(saver, "long-transcript", LONG, "two")
    talk(saver, "huge", HUGE[:20])
    graph_of(saver, "huge").update_state(thread("huge"), {"messages": [AIMessage(HUGE, id="h")]})
    for name in ("runs", "runs-delta", "runs-subgraph"):
        for text in ("one", "two"):
            talk(saver, name, text, run_id=f"{name} {text}")
    talk(saver, "titled", "one", topic="passed", user_id="bo")
    saver.update_thread("titled", {"title": "A title", "tags": ["a"], "gone": 1, "user_id": "cy"})
    saver.update_thread("titled", {"gone": None, "topic": None})

    secret = storage.saver(history=memory, serde=service.encrypting())
    talk(secret, "encrypted", LONG, "ask", user_id="dee")
    secret.update_thread("encrypted", {"title": "A secret"})
    secret.save(STATE, "k", thread_id="encrypted")

    talk(saver, "deleted", "one")
    talk(saver, "reborn", "first life")
    for name in ("deleted", "reborn"):
        saver.save(1, "k", thread_id=name)
        saver.delete_thread(name)
    talk(saver, "reborn", "second life")


def stopped_runs(saver):
    for name in ("asks", "asks-delta", "asks-subgraph", "asks-stateful"):
        talk(saver, name, "one", "ask", user_id="bo")
    talk(saver, "answered", "ask")
    graph_of(saver, "answered").invoke(Command(resume="yes"), thread("answered"))
    stopped = graph_of(saver, "stopped")
    stopped.invoke(message("one"), thread("stopped", user_id="bo"), interrupt_before=["answer"])
    with contextlib.suppress(StorageError):
        failing = graph_of(saver, "failed", during=cut_short)
        failing.invoke(message("one"), thread("failed", user_id="bo"))


def transcripts(storage, saver, memory):
    for name in ("forked", "forked-delta", "forked-transcript"):
        talk(saver, name, "one", "two", "three")
        graph_of(saver, name).invoke(message("instead"), saver.config_before(name, "two"))

    talk(saver, "summarized", "one", "two")
    summary = HumanMessage("summary", id="s", additional_kwargs={"lc_source": "summarization"})
    changes = [RemoveMessage("one"), RemoveMessage("re-one"), summary]
    changes.append(HumanMessage("edited", id="two"))
    graph_of(saver, "summarized").update_state(thread("summarized"), {"messages": changes})

    raw = ["text", ["user", "pair"], {"role": "user", "content": "dict"}]
    graph_of(saver, "given-raw").invoke({"messages": raw}, thread("given-raw", user_id="ana"))

    memory("no thread").add_messages(
        [HumanMessage("bytes", id="b", additional_kwargs={"file": b"\0\xff"}), AIMessage("no id")]
    )
    memory("cleared").add_user_message("before")
    memory("cleared").clear()
    memory("cleared").add_user_message("after")

    foreign = InMemoryChatMessageHistory()
    talk(storage.saver(history=lambda _: foreign), "mirrored elsewhere", "one")
    talk(storage.saver(history=InMemoryChatMemory()), "mirrored in ram", "one")
    talk(storage.saver(), "never mirrored", "one")


def ahead(storage):
    """A worker announces the message of a failed step, and dies before it has written it."""
    from langgraph_nappai.mirror.sync_state import SyncState

    def send(state, real=SyncState.send):
        return cut_short() if state._ahead else real(state)

    def fail_last():
        time.sleep(0.3)
        raise RuntimeError("the slow node failed")

    saver, name = storage.saver(history=storage.memory()), "ahead-parallel"
    with patch.object(SyncState, "send", send):
        with contextlib.suppress(RuntimeError):
            graph = graph_of(saver, name, during=fail_last)
            graph.invoke(message("one"), thread(name, user_id="bo"))
        with contextlib.suppress(StorageError):
            saver.close()


def fenced(storage, saver, name):
    """A holder's last writes land after the next holder's turn, and have the greatest id."""
    from langgraph_nappai.core.steps import ready, run

    old, late = storage.saver(), []
    backend = old._threads.backend
    talk(saver, name, "one")
    with old.lock(name), contextlib.ExitStack() as stalled:

        def stall():
            held_up = patch.object(backend, "write", lambda *write: ready(late.append(write)))
            stalled.enter_context(held_up)
            stalled.enter_context(clock_off_by(2))

        graph_of(old, name, during=stall).invoke(message("slow"), thread(name), durability="sync")
    with saver.lock(name):
        talk(saver, name, "two")
    for write in late:
        run(backend.write(*write))
    time.sleep(2)


def removals(storage, saver, memory):
    for name in ("pruned", "pruned-delta", "pruned-transcript"):
        talk(saver, name, LONG, "two")
        saver.prune([name])
    for name in ("last", "last-delta"):
        talk(storage.saver(history=memory, keep_last=2), name, LONG, "two")
    talk(saver, "emptied", "one", user_id="cy")
    saver.update_thread("emptied", {"title": "Kept"})
    saver.save(STATE, "k", thread_id="emptied")
    saver.prune(["emptied"], strategy="delete")
    mortal = storage.saver(history=storage.memory(ttl=TTL), ttl=TTL)
    talk(mortal, "mortal", LONG, "ask", user_id="cy")
    mortal.update_thread("mortal", {"title": "For a month"})
    mortal.save(STATE, "k", thread_id="mortal")
    mortal.save(1, "mortal")


def named_states(saver):
    for scope in ({}, {"thread_id": "chat"}):
        saver.save("first", "k", **scope)
        saver.save(STATE, "k", {"cycle": 3}, **scope)
        saver.save(LARGE_STATE, "large", **scope)
        saver.save(LARGE_STATE, "cleared", **scope)
        saver.clear("cleared", **scope)
    saver.save(STATE, "k", thread_id="only a state")


def fill_origin(origin):
    saver = origin.saver(history=origin.memory())
    for name in ("copied", "retitled", "reserved"):
        talk(saver, name, LONG, "two", user_id="eve")
        saver.update_thread(name, {"title": "From afar"})
        saver.save(STATE, "k", thread_id=name)


def copies(saver, origin):
    from langgraph_nappai.checkpoint.log import index
    from langgraph_nappai.transfer.thread import ThreadCopy

    saver.copy_thread("asks-subgraph", "twin-subgraph")
    saver.copy_thread("fenced-delta", "twin-delta")
    with patch.object(index, "entries_in_use", cut_short), contextlib.suppress(StorageError):
        saver.copy_thread("answered", "half a twin")
    source = origin.saver(history=origin.memory())
    assert not copy_threads(source, saver, ["copied", "retitled"]).failed
    saver.update_thread("retitled", {"title": "Changed here"})
    with patch.object(ThreadCopy, "_copy_the_rest", cut_short):
        assert copy_threads(source, saver, ["reserved"]).failed


def fill(storage, origin):
    before_reindex(storage)
    memory = storage.memory()
    saver = storage.saver(history=memory)
    # Of "expired" only what outlasts a ttl is left. "lapsed" still has all rows but `alive`.
    for name, ttl in (("expired", 2), ("lapsed", LAPSE)):
        brief = storage.saver(history=memory, ttl=ttl)
        talk(brief, name, "one", user_id="cy")
        brief.update_thread(name, {"title": "Kept"})
    lapses_at = time.monotonic() + LAPSE + 1
    conversations(storage, saver, memory)
    stopped_runs(saver)
    transcripts(storage, saver, memory)
    for name in ("fenced", "fenced-delta"):
        fenced(storage, saver, name)
    removals(storage, saver, memory)
    named_states(saver)
    copies(saver, origin)
    saver.flush()
    time.sleep(max(0, lapses_at - time.monotonic()))
    ahead(storage)


def expected(storage):
    """A saver without `history=` changes nothing by reading."""
    saver, memory = storage.saver(serde=service.encrypting()), storage.memory()
    infos = service.infos(saver, include_expired=True)
    names = [info.thread_id for info in infos]
    return {
        "threads": {info.thread_id: service.seen_info(info) for info in infos},
        "statuses": {info.thread_id: info.status for info in infos},
        "listings": [
            [options, listed(saver, **options)]
            for status in (None, "finished", "interrupted", "error")
            for filter in (None, {"user_id": "bo"}, {"user_id": "cy"}, {"title": "Kept"})
            for expired in (False, True)
            for options in [{"status": status, "filter": filter, "include_expired": expired}]
        ],
        "checkpoints": {name: service.seen_checkpoints(saver, name) for name in names},
        "transcripts": {name: service.seen_transcript(memory(name)) for name in memory.sessions()},
        "named states": [
            [name, service.seen_named_states(saver, name)]
            for name in (None, "only a state", "deleted", *names)
        ],
    }


def dump(storage):
    session, keyspace = storage.keyspace.session, storage.keyspace.name
    schema = f"{storage.saver().schema_cql()}\n{storage.memory().schema_cql()}"
    schema = schema.replace(keyspace, "KEYSPACE").replace(storage.prefix, "PREFIX")
    query = "SELECT * FROM system_schema.columns WHERE keyspace_name = %s AND table_name = %s"
    tables = {}
    for table in storage.keyspace.tables(storage.prefix):
        columns = list(session.execute(query, [keyspace, table]))
        keys = [one.column_name for one in columns if one.kind != "regular"]
        cells = [one.column_name for one in columns if one.kind == "regular"]
        wanted = ", ".join([*keys, *(f"{one}, WRITETIME({one}), TTL({one})" for one in cells)])
        rows = tables[table.removeprefix(storage.prefix)] = []
        for row in session.execute(f"SELECT {wanted} FROM {keyspace}.{table}"):
            values = [cell_to_json(value) for value in row]
            found = {one: values[len(keys) + 3 * n :][:3] for n, one in enumerate(cells)}
            rows.append(
                {
                    "key": dict(zip(keys, values, strict=False)),
                    "cells": {one: cell for one, cell in found.items() if cell[0] is not None},
                }
            )
    assert not tables["_locks"]
    statements = [one.strip() for one in schema.split(";") if one.strip()]
    return {"schema": statements, "memory": storage.memory_identity(), "tables": tables}


def keep(name, content):
    data = content if isinstance(content, bytes) else json.dumps(content, indent=1).encode()
    (FIXTURES / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def main():
    package = Path(langgraph_nappai.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "."], cwd=package).returncode:
        sys.exit(f"this runs only on commit {RELEASE}")
    if any(FIXTURES.glob("*.gz")):
        sys.exit(f"{FIXTURES} is written only once")
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        with InSqlite(Path(folder, "origin.db")) as origin:
            fill_origin(origin)
        keep("origin.db", origin.path.read_bytes())

        with origin, InSqlite(Path(folder, "sqlite.db")) as storage:
            fill(storage, origin)
        frozen_at = time.time()
        assert not Path(f"{storage.path}-wal").exists()
        keep("sqlite.db", storage.path.read_bytes())
        with storage:
            keep("sqlite.expected.json", {"frozen_at": frozen_at, **expected(storage)})

        with (
            any_server() as credential,
            scratch_keyspace(credential) as keyspace,
            origin,
            InCassandra(keyspace) as storage,
        ):
            fill(storage, origin)
            keep("cassandra.json", dump(storage))
            keep("cassandra.expected.json", expected(storage))


if __name__ == "__main__":
    main()
