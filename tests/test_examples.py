"""The examples, and the code in the README and the docs, run as a user runs them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from langchain_core.language_models import GenericFakeChatModel

import langgraph_nappai
from tests.support.chat_worker import serving
from tests.support.tables import scratch_keyspace

PROJECT = Path(__file__).parents[1]
PAGES = [*sorted(PROJECT.glob("*.md")), *sorted(PROJECT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def output(*arguments, folder=PROJECT, **environment):
    foreign = ("CASSANDRA_CONTACT_POINTS", "ASTRA_", "NAPPAI_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=kept | environment,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def on_a_server(cassandra):
    with scratch_keyspace(cassandra.credential) as keyspace:
        yield keyspace.environment()


@pytest.fixture(params=["no_server", "Cassandra"])
def either_way(request):
    return request.getfixturevalue("on_a_server") if request.param == "Cassandra" else {}


def test_support_agent(either_way):
    memory = "CassandraChatMemory" if either_way else "SqliteChatMemory"
    assert output("examples/support_agent.py", **either_way) == [
        "the process ends while its thread is interrupted",
        "another process finds it waiting for approval: refund {'order': 42}",
        "approved, but the run failed",
        "retrying after: ConnectionError('the bank did not answer')",
        "Done: order 42 is refunded.",
        "You asked: Please refund order 42.",
        f"{memory} holds human ai tool ai human ai",
    ]


def test_support_agent_asks_the_model_that_is_named(monkeypatch):
    class Named(GenericFakeChatModel):
        def bind_tools(self, tools, **kwargs):
            return self

    names = []
    monkeypatch.setenv("NAPPAI_MODEL", " vendor:model ")
    monkeypatch.setattr(
        "langchain.chat_models.init_chat_model",
        lambda name: names.append(name) or Named(messages=iter(["from the named model"])),
    )
    agent = runpy.run_path(PROJECT / "examples/support_agent.py")["build_agent"](None)
    assert agent.invoke({"messages": ["hi"]})["messages"][-1].text == "from the named model"
    assert names == ["vendor:model"]


def test_retry_from_saved_state():
    assert output("examples/retry_from_saved_state.py") == [
        "ana: the network timed out; retried from the saved step, total 30",
        "luis: the network timed out; retried from the saved step, total 70",
    ]


def test_archive_sessions(either_way):
    assert output("examples/archive_sessions.py", **either_way) == [
        "after archiving: ['new']",
        "after restoring: ['new', 'old']",
        "old: ['Where is my order?', 'It ships today.']",
    ]


def test_resume_anywhere_runs_no_finished_step_again(on_a_server):
    assert output("examples/resume_anywhere.py", **on_a_server) == [
        "book: reserved",
        "its worker ended with SIGKILL",
        "piano: reserved",
        "piano: charged",
        "its worker ended with SIGKILL",
        "found a thread that is pending",
        "book: charged",
        "book: shipped",
        "found a thread that is interrupted",
        "piano: shipped",
    ]


@pytest.mark.parametrize(
    ("model", "question"),
    [
        ("", "Which food am I allergic to?"),
        pytest.param(  # it shares no word with the fact that it must find
            "Xenova/all-MiniLM-L6-v2", "Which snacks could harm me?", marks=pytest.mark.embeddings
        ),
    ],
    ids=["words", "meaning"],
)
def test_long_term_memory(on_a_server, model, question):
    assert output(
        "examples/long_term_memory.py", question, NAPPAI_EMBEDDINGS=model, **on_a_server
    ) == [
        "thread monday: told 3 facts",
        f"thread friday: {question} You told me: I am allergic to peanuts.",
        f"after erasure: {question} I know nothing about you.",
    ]


def test_chat_service_starts_under_uvicorn(tmp_path):
    command = ["-m", "uvicorn", "examples.chat_service:app"]
    with serving(command, CHAT_DB=str(tmp_path / "chat.db")) as client:
        client.headers.update({"X-User": "ana", "X-Role": "staff"})
        client.post("/chats/first/messages", json={"id": "m1", "text": "Refund order 42"})
        [item] = client.get("/approvals").json()
        decision = {id: {"decisions": [{"type": "approve"}]} for id in item["questions"]}
        answer = client.post("/approvals/ana/first", json=decision)
    assert answer.json() == {"reply": "Order 42 is refunded."}


def test_the_reference_has_every_public_name():
    page = (PROJECT / "docs/api.md").read_text("utf-8")
    named = {line.rpartition(".")[2] for line in page.splitlines() if line.startswith(":::")}
    assert {*langgraph_nappai.__all__, *langgraph_nappai._LAZY} - {"acopy_threads"} <= named


def test_the_excerpts_of_the_chat_service_are_its_code():
    """They are marked `py`, as they cannot run alone."""
    page = (PROJECT / "docs/web-service.md").read_text("utf-8")
    code = (PROJECT / "examples/chat_service.py").read_text("utf-8")
    excerpts = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    assert excerpts
    for excerpt in excerpts:
        assert " ".join(excerpt.split()) in " ".join(code.split())


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_prints_what_its_comments_say(page, request, tmp_path):
    code = code_of(page)
    environment = request.getfixturevalue("on_a_server") if "Cassandra" in code else {}
    if "POSTGRES_URL" in code:
        url = request.getfixturevalue("postgres").new_database()
        environment = {**environment, "POSTGRES_URL": url}
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert output("-c", code, folder=tmp_path, **environment) == promised


def test_the_manuals_keyspace_can_be_created(cassandra):
    [cql] = re.findall(
        r"```sql\n(CREATE KEYSPACE.*?)```", (PROJECT / "docs/connecting.md").read_text(), re.DOTALL
    )
    name = f"{cassandra.name}_tutorial"
    cassandra.session.execute(cql.replace("support", name))
    assert name in cassandra.session.cluster.metadata.keyspaces
    cassandra.session.execute(f"DROP KEYSPACE {name}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[^):]*\)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
