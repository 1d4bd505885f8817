"""Installs the last commit as a wheel and from a git URL, with each extra, and uses it elsewhere.

It needs `uv` and `git` on PATH. Each installation gets an empty environment.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

PROJECT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
ALWAYS = """
import importlib.metadata, langgraph_nappai
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_nappai import *

assert "site-packages" in langgraph_nappai.__file__
assert importlib.metadata.version("langgraph-nappai") == langgraph_nappai.__version__
builder = StateGraph(MessagesState).add_edge(START, "reply")
builder.add_node("reply", lambda state: {"messages": [("ai", "Hello")]})
with SqliteChatMemory("a.db") as memory, SqliteCheckpointer("a.db", history=memory) as saver:
    builder.compile(saver).invoke({"messages": ["Hi"]}, {"configurable": {"thread_id": "t1"}})
    assert [message.text for message in memory("t1").messages] == ["Hi", "Hello"]
credential = CassandraCredential("127.0.0.1", keyspace="app")
for made in (CassandraCheckpointer, CassandraChatMemory, CassandraStore):
    assert made(credential).schema_cql().startswith("CREATE TABLE")

import pathlib, subprocess, sys
command = [pathlib.Path(sys.executable).with_name("nappai"), "--sqlite", "a.db", "threads"]
nappai = subprocess.run(command, capture_output=True, text=True)
"""
WITH = {
    "": "assert nappai.returncode and '[cli]' in nappai.stderr, nappai.stderr",
    "agent": "langgraph_nappai.RecentMessagesMiddleware(10)",
    "cli": "assert 't1' in nappai.stdout, nappai.stderr",
    "community": "from langchain_community.chat_message_histories import cassandra",
    "langflow": "from lfx.extension import load_installed_extensions as load\n"
    "assert [len(one.components) for one in load()] == [2]",
    "postgres": "assert 'TABLE' in langgraph_nappai.PostgresCheckpointer('port=1').schema_sql()",
    "ui": "import urllib.request as web; get = web.build_opener(web.ProxyHandler({})).open\n"
    "with SqliteCheckpointer('a.db').serve() as page:\n"
    "    assert b't1' in get(page.url).read()\n"
    "    assert b'--accent' in get(page.url.replace('/?', '/static/style.css?')).read()",
    "search": "CassandraStore(credential, index={'dims': 2, 'embed': list})",
    "test": "import deepagents, langmem, pytest",
}


def main():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:

        def call(*command, cwd=folder):
            subprocess.run(command, cwd=cwd, env=environment | {"DO_NOT_TRACK": "true"}, check=True)

        call("git", "clone", "-q", PROJECT, "clone")
        call("uv", "build", "-q", "clone", "--out-dir", "dist")
        [wheel] = Path(folder, "dist").glob("*.whl")
        for kind, url in {"wheel": wheel.as_uri(), "git": f"git+{PROJECT.as_uri()}"}.items():
            for extra in ("", *EXTRAS):
                home = Path(folder, f"{kind}-{extra}")
                call("uv", "venv", "-q", "--python", sys.executable, home)
                call("uv", "pip", "install", "-q", "-p", home, f"langgraph-nappai[{extra}] @ {url}")
                call(home / "bin/python", "-W", "ignore", "-c", ALWAYS + WITH[extra], cwd=home)
                print(f"{kind}, with {extra or 'no extra'}: works", flush=True)


if __name__ == "__main__":
    main()
