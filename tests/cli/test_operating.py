"""`check --graph`, `ui`, `export`, and what `show` says of steps."""

import contextlib
import gzip
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from langgraph_nappai import SqliteChatMemory, SqliteCheckpointer
from tests.cli.support import config, fill_file, opened, say, support_graph
from tests.released import service
from tests.support.model import Shop, calling

RELEASED = Path(__file__).parents[1] / "released/0.2"
APP = """
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_nappai import SqliteCheckpointer

def build(name="answer"):
    return StateGraph(MessagesState).add_node(name, lambda state: {}).add_edge(START, name)

same, renamed = build().compile(), build("reply")
own = renamed.compile(checkpointer=SqliteCheckpointer("agent.db"))
"""


@pytest.fixture
def app(file, monkeypatch):
    fill_file(file)
    (file.parent / "shop_app.py").write_text(APP)
    monkeypatch.chdir(file.parent)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("shop_app", None)


@pytest.mark.usefixtures("app")
def test_check_with_a_graph_fails_for_threads_that_it_would_strand(nappai, file):
    for name in ("shop_app:same", " ./shop_app.py : build "):
        assert nappai("check", "--sqlite", file, "--graph", name).status == 0
    for options in (["--graph", "shop_app:renamed", "--sqlite", file], ["--graph", "shop_app:own"]):
        result = nappai("check", "--json", *options)
        assert "cannot continue 2 threads" in result.error
        assert result.json["threads"].keys() == {"waits", "broke"}
    SqliteCheckpointer("empty.db").health()
    assert nappai("check", "--graph", "shop_app:own", "--sqlite", "empty.db").status == 0
    for name, cause in [("shop_app", "module:name"), ("nope:g", "nope"), ("shop_app:START", "str")]:
        assert cause in nappai("check", "--sqlite", file, "--graph", name).error


@contextlib.contextmanager
def serving(*arguments):
    code = (
        "import sys; from langgraph_nappai.cli import main; status = main(); "
        "sys.exit(status or 'tests.cli.support' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "ui", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = httpx.URL(process.stdout.readline().strip())
            yield lambda path, **query: httpx.get(url.copy_with(path=path).copy_merge_params(query))
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait() == 0


def test_without_a_graph_the_page_reads_and_imports_no_class(file):
    fill_file(file)
    with serving("--sqlite", file) as get:
        inbox = get("/inbox").text
        assert ("EUR" in inbox, "only reads" in inbox, "Send answer" in inbox) == (
            True,
            True,
            False,
        )
        assert "fail now" in get("/thread", id="broke").text


@pytest.mark.usefixtures("app")
def test_with_a_graph_the_page_offers_to_answer(file):
    with SqliteCheckpointer(file) as saver:
        Shop().agent(saver).invoke({"messages": [("user", "refund")]}, config("t"))
    with serving("--graph", "shop_app:own") as get:
        assert "Send answer" in get("/thread", id="t").text


def test_the_demo_has_a_question_to_answer():
    with serving("--demo") as get:
        assert "Send answer" in get("/inbox").text


def test_show_names_the_failed_tool_and_what_each_step_did(nappai, file):
    shop = Shop()
    with opened(file) as (saver, _):
        agent, shop.broken = shop.agent(saver), {"lookup"}
        agent.invoke({"messages": [("user", "refund")]}, config("t"))
        answers = {saver.get_thread("t").interrupts[0].id: {"decisions": [{"type": "approve"}]}}
        saver.answer(agent, "t", answers, by="staff7")
        with pytest.raises(ConnectionError):
            agent.invoke({"messages": [("user", "lookup")]}, config("t"))
        shop.hand_built(saver).invoke({"messages": [("user", "lookup")]}, config("nested"))
    shown = nappai("show", "t", "--sqlite", file, "--state").out
    for fact in ("tools (lookup)", "is down", "answered by staff7", "tool: refunded", " ms "):
        assert fact in shown
    assert '"content": "calling lookup"' in shown
    steps = nappai("show", "nested", "--sqlite", file, "--json").json["steps"]
    [inner] = [task["steps"] for step in steps for task in step["tasks"] if task["steps"]]
    assert [task["node"] for step in inner for task in step["tasks"]][-2:] == ["approve", "tools"]


def test_an_export_has_all_of_one_user_and_nothing_of_another(nappai, file):
    fill_file(file)
    with opened(file) as (saver, memory):
        saver.save({"step": (1, 2)}, "draft", thread_id="done")
        first = memory("done").messages[0].id
        edit = saver.config_before("done", first)
        support_graph(saver).invoke({"messages": [("user", "hello")]}, edit)
    threads = nappai("export", "--sqlite", file, "--filter", "user_id=ana").json["threads"]
    done, waits = threads
    assert (done["thread_id"], waits["thread_id"], waits["status"]) == (
        "done",
        "waits",
        "interrupted",
    )
    assert [(one["content"], bool(one["at"])) for one in done["messages"]] == [
        ("hello", True),
        ("Hello.", True),
    ]
    assert [one["content"] for one in done["replaced_messages"]] == ["hi", "Hello."]
    assert done["named_states"]["draft"]["state"] == {"step": [1, 2]}
    assert waits["state"] == {"refund": {"amount": 40, "currency": "EUR"}}
    assert "no thread 'typo'" in nappai("export", "--sqlite", file, "typo").error


def test_an_export_that_would_lack_the_messages_is_refused(nappai, file):
    chats = file.with_name("chats.db")
    with SqliteChatMemory(chats) as memory, SqliteCheckpointer(file, history=memory) as saver:
        say(support_graph(saver), "t", "hi")
    assert "--chat-sqlite" in nappai("export", "t", "--sqlite", file).error
    [found] = nappai("export", "t", "--sqlite", file, "--chat-sqlite", chats).json["threads"]
    assert len(found["messages"]) == 2


def test_no_command_prints_a_secret(nappai, file):
    with opened(file) as (saver, memory):
        graph = support_graph(saver, {"api_key": "hunter2"})
        say(graph, "t", "refund")
        say(graph, "u", "fail at postgresql://app:hunter2@db/x")
        memory("t").add_messages([calling(("pay", {"api_key": "hunter2"})).invoke("go")])
    commands = [[name, id] for name in ("show", "transcript", "export") for id in "tu"]
    for command in (["threads"], *commands):
        shown = "".join(nappai(*command, "--sqlite", file, *more).out for more in ([], ["--json"]))
        assert ("***" in shown, "hunter2" in shown) == (True, False)


@pytest.mark.usefixtures("app")
def test_check_leaves_the_file_of_an_older_release_as_it_is(nappai, file, monkeypatch):
    for log in file.parent.glob("agent.db-*"):
        log.unlink()
    file.write_bytes(old := gzip.decompress((RELEASED / "sqlite.db.gz").read_bytes()))
    monkeypatch.setenv("LANGGRAPH_AES_KEY", service.KEY)
    assert "cannot continue" in nappai("check", "--graph", "shop_app:own", "--sqlite", file).error
    assert file.read_bytes() == old
