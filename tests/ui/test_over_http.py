"""What the page refuses, hides and cuts short, and what it costs."""

import asyncio
import html
import logging
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_model_call, wrap_tool_call
from langchain_core.messages import AIMessage
from langgraph.graph import END
from langgraph.types import interrupt
from pydantic import BaseModel

from langgraph_nappai import NappaiError
from langgraph_nappai.ui import demo
from tests.runs.support import in_a_row, message
from tests.support.graphs import echo_graph, said, say, thread
from tests.support.model import HAS_MODES, Shop, calling, needs_schemas
from tests.support.tables import clock_off_by, watching


def target(page, path):
    return html.unescape(re.findall(rf'(?:href|action)="({path}\?[^"]*)"', page.text)[-1])


def follow(client, page, path):
    return client.get(path, params=httpx.URL(target(page, path)).params)


def post(client, page, form, path="/answer"):
    query = httpx.URL(target(page, path)).params
    form = {f"{query['asked']}.{name}": text for name, text in form.items()}
    sent = client.post(path, params=query, data=form)
    while "refresh" in sent.headers:
        sent = client.get("/job", params=sent.url.params)
    return sent


def test_it_needs_its_token_its_host_and_its_own_site(ram, client, caplog):
    caplog.set_level(logging.INFO, "uvicorn")
    graph = echo_graph(ram)
    say(graph, "ask")
    own = client(ram, graph)
    url = own.base_url.join(target(own.get("/inbox"), "/answer"))
    for wrong, headers in [
        (url.copy_remove_param("token"), {}),
        (url.copy_set_param("token", "é"), {}),
        (url, {"host": "example.invalid"}),
        (url, {"host": "localhost.example.invalid"}),
        (url, {"origin": "http://localhost:9"}),
        (url, {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}),
    ]:
        assert httpx.post(wrong, data={"answer": "yes"}, headers=headers).status_code == 403
    assert own.get("/", headers={"sec-fetch-site": "same-site"}).status_code == 403
    assert own.post(url, data={"answer": "x" * 3_000_000}).status_code == 413
    assert client(ram).post("/answer", data={"answer": "yes"}).status_code == 403
    assert ram.get_thread("t").status == "interrupted"
    assert "default-src 'none'" in own.get("/").headers["content-security-policy"]
    assert "GET /inbox" in caplog.text
    assert url.params["token"] not in "".join(
        one.getMessage() for one in caplog.records if one.name.startswith("uvicorn")
    )


def test_it_listens_on_loopback_until_it_is_closed(ram):
    with ram.serve() as page:
        url = httpx.URL(page.url)
        assert (url.host, httpx.get(url).status_code) == ("127.0.0.1", 200)
        assert url.params["token"] not in repr(page)
        with pytest.raises(NappaiError, match=f"port {url.port}"):
            ram.serve(port=str(url.port))
    page.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((url.host, url.port))


@pytest.mark.parametrize(
    ("path", "query", "code", "cause"),
    [
        ("/", {}, 200, "no threads yet"),
        ("/", {"status": " Error ", "path": "x"}, 200, "No thread matches"),
        ("/", {"status": "odd"}, 400, "status must be"),
        ("/", {"older_than": "soon"}, 400, "must be a number"),
        ("/inbox", {"before": "x"}, 400, "cursor"),
        ("/thread", {"id": "x"}, 404, "no thread"),
        ("/step", {"id": "x", "step": "y"}, 404, "pruned"),
        ("/states", {"key": "x"}, 404, "Nothing is saved"),
        ("/other", {}, 404, "no such page"),
    ],
)
def test_empty_and_wrong_pages_say_why(ram, client, path, query, code, cause):
    page = client(ram).get(path, params=query)
    assert (page.status_code, cause in page.text) == (code, True)


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        (" yes ", "yes"),
        ("[urgent] pay", "[urgent] pay"),
        ("NaN", "NaN"),
        ("False", False),
        ("15", 15),
        ('"15"', "15"),
        ('{"a": [1]}', {"a": [1]}),
    ],
)
def test_the_box_takes_words_and_json(ram, client, typed, answer):
    graph = in_a_row(ask=lambda _: {"note": interrupt("?")}).compile(checkpointer=ram)
    graph.invoke(message("hi"), thread())
    own = client(ram, graph)
    for wrong, cause in [("{'a': 1}", "not valid JSON"), (" ", "must be filled in")]:
        assert cause in post(own, own.get("/inbox"), {"answer": wrong}).text
    post(own, own.get("/inbox"), {"answer": typed})
    assert graph.get_state(thread()).values["note"] == answer


def test_clicks_at_once_on_several_workers_pay_once(make_worker, client):
    shop, savers = Shop(), [make_worker(), make_worker()]
    say(shop.agent(savers[0]), "refund")
    clients = [client(one, shop.agent(one)) for one in savers] * 2
    pages = [one.get("/inbox") for one in clients]
    with ThreadPoolExecutor(4) as pool:
        told = [one.text for one in pool.map(post, clients, pages, [{"call0": "approve"}] * 4)]
    assert shop.refunds == sum("Your answer was sent" in one for one in told) == 1
    assert sum("answered already" in one or "Someone else" in one for one in told) == 3


def test_a_graph_with_only_blocking_middleware_is_answered(ram, client):
    shop = Shop()
    agent = shop.agent(ram, [wrap_model_call(lambda request, handler: handler(request))])
    say(agent, "refund")
    own = client(ram, agent)
    assert "Your answer was sent" in post(own, own.get("/inbox"), {"call0": "approve"}).text
    assert (shop.refunds, said(agent)[-1]) == (1, "re: refunded")


@pytest.mark.skipif(not HAS_MODES, reason="an older LangChain")
@pytest.mark.parametrize(
    ("mode", "decision", "is_asked", "told", "refunds"),
    [
        ("per_call", "approve", True, "Your answer was sent", 1),
        ("batched", "reject", False, "still waits", 0),
    ],
)
def test_an_answer_holds_when_its_run_must_go_on_as_a_blocking_one(
    ram, client, mode, decision, is_asked, told, refunds
):
    def agent(is_asked):
        rule = {"allowed_decisions": [decision], "when": lambda _: is_asked}
        gate = HumanInTheLoopMiddleware({"refund": rule}, interrupt_mode=mode)
        blocking = wrap_tool_call(lambda request, handler: handler(request))
        return create_agent(
            shop.model(), shop.tools(), middleware=[blocking, gate], checkpointer=ram
        )

    shop = Shop()
    say(agent(True), "refund")
    own = client(ram, agent(is_asked))
    assert told in post(own, own.get("/inbox"), {"call0": decision}).text
    assert shop.refunds == refunds


def test_a_double_click_is_told_how_its_first_half_went(ram, client):
    shop = Shop()
    say(shop.agent(ram), "refund")
    own = client(ram, shop.agent(ram))
    mine, theirs = own.get("/inbox"), own.get("/inbox")
    for _ in range(2):
        assert "Your answer was sent" in post(own, mine, {"call0": "approve"}).text
    assert "answered already" in post(own, mine, {"call0": "reject"}).text
    assert "answered already" in post(own, theirs, {"call0": "approve"}).text
    assert shop.refunds == 1


@pytest.mark.parametrize("configs", [None, ["x"], [{"action_name": [], "allowed_decisions": 1}]])
def test_one_odd_thread_breaks_no_page(ram, client, configs):
    asked = {"action_requests": [{"name": "pay", "args": {}}], "review_configs": configs}
    graph = in_a_row(ask=lambda _: interrupt(asked)).compile(checkpointer=ram)
    graph.invoke({"messages": [AIMessage([{"type": "tool_call"}])]}, thread())
    own = client(ram, graph)
    for path in ("/", "/inbox", "/thread"):
        assert "pay" in own.get(path, params={"id": "t"}).raise_for_status().text


class Tree(BaseModel):
    name: str
    below: list["Tree"] = []


@needs_schemas
@pytest.mark.parametrize(
    "schema", [Tree, {"properties": {"name": {"type": ["string", "null"]}, "x": {"anyOf": [True]}}}]
)
def test_a_schema_gives_its_fields_however_it_is_written(ram, client, schema):
    graph = in_a_row(ask=lambda _: {"note": dict(interrupt("?", response_schema=schema))["name"]})
    graph.compile(checkpointer=ram).invoke(message("hi"), thread())
    own = client(ram, graph.compile())
    post(own, own.get("/inbox"), {"answer.0": "12"})
    assert ram.get_values("t")["note"] == "12"


def test_the_pages_have_counts_ages_tokens_durations_and_named_states(client):
    own = client(demo.filled()[0])
    assert 'Waiting <span class="count">3<' in own.get("/").text
    for path in ("/", "/inbox"):
        for age, is_listed in [("0", True), ("86400", False)]:
            assert ("ticket-102" in own.get(path, params={"older_than": age}).text) == is_listed
    page = own.get("/thread", params={"id": "ticket-102"})
    assert ("249 tokens" in page.text, '<progress aria-label="Duration"' in page.text) == (
        True,
        True,
    )
    assert "cracked lid" in follow(own, page, "/states").text


async def test_under_async_with_runs_use_the_callers_loop(ram):
    loops = []

    async def ask(state):
        interrupt("?")
        loops.append(asyncio.get_running_loop())

    graph = in_a_row(ask=ask).compile(checkpointer=ram)
    await graph.ainvoke(message("hi"), thread())

    def answer(url):
        with httpx.Client(base_url=url.partition("?")[0], follow_redirects=True) as own:
            post(own, follow(own, own.get(url), "/inbox"), {"answer": "yes"})

    async with ram.serve(graph) as page:
        await asyncio.to_thread(answer, page.url)
    assert loops == [asyncio.get_running_loop()]


def test_secrets_stay_masked_everywhere(ram, client):
    secrets = {"apiKey": "hunter2", "db": "postgresql://u:hunter2@db/x", "auth": {"a": "hunter2"}}

    def work(state):
        changed = secrets | {"auth": {"a": "hunter22"}}
        return {"messages": [AIMessage(repr({"token": "hunter2"}))], "note": changed}

    def fail(state):
        raise RuntimeError("GET /?api_key=hunter2 failed")

    graph = in_a_row(work=work, fail=fail).compile(checkpointer=ram)
    with pytest.raises(RuntimeError):
        graph.invoke({**message("hi"), "note": secrets}, thread())
    ram.update_thread("t", secrets)
    ram.save(secrets, "saved", thread_id="t")
    own, steps = client(ram), [("/step", {"step": one.id}) for one in ram.list_steps("t")]
    for path, query in [("/", {}), ("/thread", {}), ("/states", {"key": "saved"}), *steps]:
        for download in ("", "1"):
            text = own.get(path, params={"id": "t", "download": download, **query}).text
            assert ("***" in text, "hunter2" in text) == (True, False)


def test_a_huge_value_is_cut_short_with_a_way_to_the_rest(ram, client):
    huge = "word " * 10_000_000 + "END"
    graph = in_a_row(work=lambda _: {"note": {"text": huge, "rows": list(range(100_000))}})
    graph.compile(checkpointer=ram).invoke(message(huge[:100_000]), thread())
    own = client(ram)
    page = own.get("/thread", params={"id": "t"})
    step = follow(own, page, "/step")
    assert max(len(page.text), len(step.text)) < 60_000
    assert follow(own, step, "/step").json()["after"]["note"]["text"] == huge


def test_subgraphs_are_nested_and_forks_marked(saver, client):
    graph = Shop().hand_built(saver)
    first = say(graph, "hi")["messages"][0]
    say(graph, "lookup", saver.config_before("t", first.id))
    page = client(saver).get("/thread", params={"id": "t"}).text
    assert page.count('class="step fork"') == 1
    assert "tool: shipped" in page.partition('class="subgraph"')[2].partition("</ol>")[0]


def test_pages_of_threads_and_messages_join_up(ram, client):
    graph, own = echo_graph(ram), client(ram)
    for number in range(30):
        say(graph, "ask", thread(f"ticket{number}"))
        say(graph, f"text{number}")

    def walk(path, pattern, parameter, **query):
        page = own.get(path, params=query)
        yield re.findall(pattern, page.text)
        while more := re.search(rf'href="([^"]*)">{parameter}<', page.text):
            page = own.get(path, params=httpx.URL(html.unescape(more[1])).params)
            yield re.findall(pattern, page.text)

    numbers = [str(number) for number in range(30)]
    assert list(walk("/inbox", r">ticket(\d+)<", "Next page")) == [numbers[:25], numbers[25:]]
    older = list(walk("/thread", r'"text">text(\d+)<', "Earlier messages", id="t"))
    assert [number for page in reversed(older) for number in page] == numbers


def test_a_page_reads_the_same_among_ten_times_the_threads_and_steps(on_cassandra, client):
    def cost(size):
        prefix = on_cassandra.prefix()
        saver = on_cassandra.saver(prefix)
        # The index is read by whole seconds and split by the hour. So that the machine's speed
        # does not count, each thread gets a second of its own, and all get the same hour.
        next_hour = 3600 - time.time() % 3600
        for number in range(1, size // 5 + 1):
            with clock_off_by(next_hour + number):
                say(echo_graph(saver), "ask", thread(f"{number:05}"), durability="exit")
        loop = in_a_row(count=lambda state: {"note": state["note"] + 1})
        loop.add_conditional_edges("count", lambda state: END if state["note"] > size else "count")
        config = thread() | {"recursion_limit": 9999}
        with clock_off_by(next_hour + size // 5 + 1):
            loop.compile(checkpointer=saver).invoke({"note": 0}, config)
        for path in ("/inbox", "/", "/thread"):
            reader = on_cassandra.saver(prefix)
            reader.health()
            with watching() as requests:
                client(reader).get(path, params={"id": "t"}).raise_for_status()
            yield sum(len(one.rows) for one in requests if one.is_read)

    for few, many in zip(cost(150), cost(1500), strict=True):
        assert many <= 1.25 * few


def test_an_edit_that_the_tool_would_refuse_is_not_sent(ram, client):
    sent = []

    def mail(to: list[str], order: int, key: str, token: str):
        """Send a mail."""
        sent.append((to, order, key, token))

    model = calling(("mail", {"to": ["a@x"], "order": 1, "key": "a/b.pdf", "token": "hunter2"}))
    approval = HumanInTheLoopMiddleware({"mail": True})
    agent = create_agent(model, [mail], middleware=[approval], checkpointer=ram)
    say(agent, "go")
    own = client(ram, agent)
    page = own.get("/inbox")
    assert ("a/b.pdf" in page.text, "It is part of the call" in page.text) == (True, True)
    for typed, cause in [("42.5", "Order: 42.5 is not of type"), ("", "Order must be filled in")]:
        assert cause in post(own, page, {"call0": "edit", "call0.1": typed}).text
    post(own, page, {"call0": "edit", "call0.0": " b@x\r\n\r\nc@x"})
    assert sent == [(["b@x", "c@x"], 1, "a/b.pdf", "hunter2")]
