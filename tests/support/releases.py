"""A worker that runs on this release or, in a process of its own, on an earlier commit."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

import langgraph_nappai
from tests.support.graphs import echo_graph, thread
from tests.support.model import Shop
from tests.support.more_shapes import MORE_SHAPES, in_a_task
from tests.support.shapes import SHAPES, question

REPOSITORY = Path(__file__).parents[2]
GRAPHS = {
    **SHAPES,
    **MORE_SHAPES,
    "shop": lambda saver: (Shop().hand_built(saver), question),
    "delegated": lambda saver: (in_a_task(Shop().hand_built(None), saver), question),
    "delta": lambda saver: (echo_graph(saver, "delta"), question),
}


class Worker:
    """Arguments and results are JSON. A thread is named after its graph, then a slash."""

    def __init__(self, saver):
        self.saver = saver

    def talk(self, name, start, stop):
        graph, input_of = self._graph(name)
        for turn in range(start, stop):
            graph.invoke(input_of(turn), thread(name), durability="sync")

    def ask_for_refund(self, name):
        self._graph(name)[0].invoke({"messages": [("user", "refund")]}, thread(name))

    def approve(self, name):
        return _plain(self._graph(name)[0].invoke(Command(resume=True), thread(name)))

    def state(self, name):
        return _plain(self._graph(name)[0].get_state(thread(name)).values)

    def checkpoints(self, name):
        """Those of every namespace, with their writes."""
        return {
            one.checkpoint["id"]: _plain([one.checkpoint["channel_values"], one.pending_writes])
            for one in self.saver.list(thread(name))
        }

    def _graph(self, name):
        return GRAPHS[name.partition("/")[0]](self.saver)

    def save(self, value, key, thread_id):
        return self.saver.save(value, key, thread_id=thread_id).state

    def load(self, key, thread_id):
        return self.saver.load(key, thread_id=thread_id).state


def _plain(value):
    def parts(item):
        if isinstance(item, BaseMessage):
            return [item.type, item.content, getattr(item, "tool_calls", None)]
        return [getattr(item, name, None) for name in ("node", "arg", "value")] + [
            getattr(item, "__dict__", None)
        ]

    return json.loads(json.dumps(value, default=parts))


def cipher():
    return EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)


@contextlib.contextmanager
def process_of(commit, folder, environment):
    """Yields a function that calls a method of a `Worker` there, and gives its result or error."""
    git = ["git", "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
        pytest.skip(f"this clone lacks commit {commit}")
    archive = subprocess.check_output([*git, "archive", commit, "langgraph_nappai"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=folder,
        env=os.environ | environment | {"PYTHONPATH": str(REPOSITORY)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def call(*request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def serve():
    assert Path(langgraph_nappai.__file__).is_relative_to(Path.cwd())
    credential = langgraph_nappai.CassandraCredential.from_env()
    workers = {}
    with contextlib.ExitStack() as stack:
        for line in sys.stdin:
            name, prefix, setting, method, *arguments = json.loads(line)
            if name not in workers:
                options = {"serde": cipher()} if setting == "encrypted" else {}
                if setting == "history":
                    memory = langgraph_nappai.CassandraChatMemory(
                        credential, None, f"{prefix}_chat"
                    )
                    options = {"history": stack.enter_context(memory), "ttl": 86400}
                if prefix.endswith(".db"):
                    saver = langgraph_nappai.SqliteCheckpointer(prefix)
                else:
                    saver = langgraph_nappai.CassandraCheckpointer(
                        credential, None, prefix, **options
                    )
                workers[name] = Worker(stack.enter_context(saver))
            try:
                answer = {"result": getattr(workers[name], method)(*arguments)}
            except Exception as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
