"""examples/chat_service.py, driven over HTTP through two worker processes."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import httpx
import pytest
from fastapi.testclient import TestClient
from psycopg.conninfo import conninfo_to_dict

from examples import chat_service
from langgraph_nappai import SqliteCheckpointer
from tests.support.chat_worker import Calls, serving, until

STAFF = {"X-Role": "staff", "X-User": "staff7"}


@pytest.fixture(
    scope="module", params=["SQLite", pytest.param("PostgreSQL", marks=pytest.mark.slow)]
)
def service(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    with ExitStack() as stack:
        environment = {"CHAT_DB": str(folder / "chat.db")}
        if request.param == "PostgreSQL":
            place = conninfo_to_dict(request.getfixturevalue("postgres").new_database())
            environment["CHAT_DB"] = "postgresql://{user}@{host}:{port}/{dbname}".format(**place)

        def start():
            arguments = ["-m", "tests.support.chat_worker", folder]
            return stack.enter_context(serving(arguments, **environment))

        yield start, [start(), start()], Calls(folder)
        assert (folder / "chat.db").exists() == (request.param == "SQLite")


@pytest.fixture
def workers(service):
    start, running, _ = service
    running[:] = [worker if worker.process.poll() is None else start() for worker in running]
    for worker in running:
        assert worker.get("/health").json() == {"ok": True, "backlog": 0}
    return running


@pytest.fixture
def calls(service):
    return service[2]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


class User:
    def __init__(self):
        self.name = uuid.uuid4().hex
        self.headers = {"X-User": self.name}

    def send(self, worker, text, id=None, chat="c", replaces=None):
        method, path = ("PUT", f"/{replaces}") if replaces else ("POST", "")
        body = {"id": id or uuid.uuid4().hex, "text": text}
        url = f"/chats/{chat}/messages{path}"
        return worker.request(method, url, json=body, headers=self.headers)

    def get(self, worker, path, **params):
        return worker.get(path, params=params, headers=self.headers).raise_for_status().json()

    def texts(self, worker, chat="c", **params):
        return [
            message["text"] for message in self.get(worker, f"/chats/{chat}/messages", **params)
        ]

    def statuses(self, worker):
        return [chat["status"] for chat in self.get(worker, "/chats")]

    def waiting(self, worker):
        inbox = worker.get("/approvals", headers=STAFF).json()
        return [item for item in inbox if item["user"] == self.name]


@pytest.fixture
def ana():
    return User()


def events(response):
    return [json.loads(line) for line in response.raise_for_status().text.splitlines()]


def reply(response):
    return "".join(event.get("token", "") for event in events(response))


def decide(worker, item, type="approve"):
    body = {id: {"decisions": [{"type": type}]} for id in item["questions"]}
    return worker.post(f"/approvals/{item['user']}/{item['chat']}", json=body, headers=STAFF)


def take_over(worker):
    return worker.post("/take-over", headers=STAFF).raise_for_status().json()


def race(pool, calls, prefix, request, workers):
    """Sends a request twice to each worker, while the first call that it causes is held up."""
    with calls.made_to("hold"):
        sent = [pool.submit(request, worker) for worker in workers * 2]
        until(lambda: calls.starting(prefix))
        wait(sent, timeout=0.5)  # If the others got the thread, they would reach the call.
    return sorted(future.result().status_code for future in sent)


def test_a_conversation_goes_on_at_either_worker(workers, ana):
    one, two = workers
    assert events(ana.send(one, "Hi", id="m1")) == [
        {"accepted": "m1"},
        {"token": "You "},
        {"token": "said: "},
        {"token": "Hi"},
        {"status": "finished"},
    ]
    assert reply(ana.send(two, "Bye", id="m2")) == "You said: Hi / Bye"
    assert ana.texts(one, limit=2) == ["Bye", "You said: Hi / Bye"]
    assert ana.texts(one, limit=2, before="m2") == ["Hi", "You said: Hi"]


def test_a_double_click_runs_the_graph_once(workers, ana, calls, pool):
    call = f"model {ana.name}"
    codes = race(pool, calls, call, lambda worker: ana.send(worker, ana.name, id="m1"), workers)
    assert codes == [200, 409, 409, 409]
    assert calls.starting(call) == [call]
    assert ana.texts(workers[1]) == [ana.name, f"You said: {ana.name}"]


def test_two_approvers_pay_once(workers, ana, calls, pool):
    one, two = workers
    assert events(ana.send(one, "Refund order 41"))[-1] == {"status": "interrupted"}
    assert ana.send(two, "Hello?").json() == {"detail": "the last turn waits for an approval"}
    [item] = ana.waiting(two)
    [[action]] = item["questions"].values()
    assert (action["args"], decide(two, item, "yes").status_code) == ({"order": 41}, 400)
    codes = race(pool, calls, "pay 41 ", lambda worker: decide(worker, item), workers)
    assert codes == [200, 409, 409, 409]
    assert len(calls.starting("pay 41 ")) == 1
    assert ana.texts(two)[-1] == "Order 41 is refunded."
    assert ana.waiting(one) == []


def test_a_run_that_begins_after_the_checks_refuses_the_request(tmp_path, monkeypatch, ana):
    monkeypatch.delenv("NAPPAI_MODEL", raising=False)
    monkeypatch.setenv("CHAT_DB", str(tmp_path / "chat.db"))
    with TestClient(chat_service.app) as client, SqliteCheckpointer(tmp_path / "chat.db") as other:
        ana.send(client, "Hi", chat="a")
        ana.send(client, "Refund order 42", chat="b")
        [item] = ana.waiting(client)
        with other.lock(f"{ana.name}:a"), other.lock(f"{ana.name}:b"):  # They pass every check.
            assert ana.send(client, "Bye", chat="a").status_code == 409
            assert decide(client, item).status_code == 409
        assert ana.texts(client, "a") == ["Hi", "You said: Hi"]
        assert decide(client, item).json() == {"reply": "Order 42 is refunded."}


def test_a_decision_counts_only_for_the_request_that_was_seen(workers, ana, calls):
    one, two = workers
    ana.send(one, "Refund order 1", id="m1")
    [seen] = ana.waiting(two)
    ana.send(one, "Refund order 1000", replaces="m1")
    assert decide(two, seen).status_code == 409
    assert decide(two, *ana.waiting(two), "reject").status_code == 200
    assert ana.statuses(one) == ["finished"]
    assert calls.starting(("pay 1 ", "pay 1000 ")) == []


def test_a_user_never_sees_anothers_thread(workers, ana):
    one, two = workers
    luis = User()
    ana.send(one, "My secret", id="m1")
    assert luis.get(two, "/chats") == luis.texts(two) == []
    assert luis.send(two, "Mine", replaces="m1").status_code == 404
    assert luis.send(two, "Mine", chat=f"{ana.name}:c").status_code == 422
    assert reply(luis.send(two, "Hi")) == "You said: Hi"
    [own], [hers] = luis.get(two, "/chats"), ana.get(two, "/chats")
    assert (own["user"], hers["user"]) == (luis.name, ana.name)
    assert ana.texts(two) == ["My secret", "You said: My secret"]
    assert two.get("/chats").status_code == 422
    for_staff = [
        ("GET", "/approvals"),
        ("POST", f"/approvals/{ana.name}/c"),
        ("POST", "/take-over"),
        ("DELETE", f"/users/{ana.name}"),
    ]
    for method, path in for_staff:
        assert two.request(method, path, headers=luis.headers).status_code == 403


def test_an_edit_replaces_the_rest_of_the_conversation(workers, ana):
    one, two = workers
    for id in "abc":
        ana.send(one, id, id=id)
    assert reply(ana.send(two, "B", id="B", replaces="b")) == "You said: a / B"
    assert ana.send(one, "B", id="B", replaces="b").status_code == 409
    assert ana.texts(one) == ["a", "You said: a", "B", "You said: a / B"]
    answer = ana.get(one, "/chats/c/messages")[-1]["id"]
    for id in ("c", "unknown", answer):
        assert ana.send(one, "x", replaces=id).status_code == 404
    assert reply(ana.send(one, "A", replaces="a")) == "You said: A"
    assert ana.texts(two) == ["A", "You said: A"]


def test_chats_come_in_pages_with_their_titles(workers, ana):
    one, two = workers
    for chat in "abc":
        ana.send(one, "Hi", chat=chat)
    one.patch("/chats/b", json={"title": "Shoes"}, headers=ana.headers).raise_for_status()
    page = ana.get(two, "/chats", limit=2)
    assert [(chat["chat"], chat["title"]) for chat in page] == [("c", None), ("b", "Shoes")]
    assert [chat["chat"] for chat in ana.get(one, "/chats", before=page[-1]["cursor"])] == ["a"]


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/chats?before=nonsense", 400, "cursor"),
        ("/chats?limit=many", 422, "limit"),
        ("/chats/c/messages?before=nonsense", 400, "nonsense"),
    ],
)
def test_a_bad_argument_is_named(workers, ana, path, status, cause):
    response = workers[0].get(path, headers=ana.headers)
    assert response.status_code == status
    assert cause in response.text


def test_a_run_outlives_a_client_who_leaves(workers, ana, calls):
    one, two = workers
    request = {"json": {"id": "m1", "text": ana.name}, "headers": ana.headers}
    with calls.made_to("hold"):
        with one.stream("POST", "/chats/c/messages", **request) as response:
            lines = response.iter_lines()
            assert json.loads(next(lines)) == {"accepted": "m1"}
            until(lambda: calls.starting(f"model {ana.name}"))
        assert ana.statuses(one) == ["pending"]
    until(lambda: ana.statuses(two) == ["finished"])
    assert until(lambda: ana.texts(two)) == [ana.name, f"You said: {ana.name}"]


def test_the_chat_goes_on_after_a_failure_and_an_abandoned_approval(workers, ana, calls):
    one, two = workers
    with calls.made_to("fail"):
        assert events(ana.send(one, "Hi"))[-1] == {"status": "error"}
    assert events(ana.send(two, "Refund order 45"))[-1] == {"status": "interrupted"}
    assert one.delete("/chats/c/turn", headers=ana.headers).json() == {"abandoned": True}
    assert reply(ana.send(two, "Bye")) == "You said: Hi / Refund order 45 / Bye"
    assert calls.starting("pay 45 ") == []


def test_erasing_a_user_takes_even_a_run_in_flight(workers, ana, calls, pool):
    one, two = workers
    luis = User()
    luis.send(one, "Hi")
    ana.send(one, "Refund order 43", chat="a")
    with calls.made_to("hold"):
        running = pool.submit(ana.send, one, ana.name, chat="b")
        until(lambda: calls.starting(f"model {ana.name}"))
        erased = two.delete(f"/users/{ana.name}", headers=STAFF).json()["erased"]
    assert sorted(erased) == [f"{ana.name}:a", f"{ana.name}:b"]
    assert events(running.result())[-1] == {"status": "error"}
    for worker in workers:
        assert ana.get(worker, "/chats") == ana.waiting(worker) == []
        assert ana.texts(worker, "a") == ana.texts(worker, "b") == []
        assert luis.texts(worker) == ["Hi", "You said: Hi"]


def test_a_killed_workers_runs_are_finished(workers, ana, calls, pool):
    one, two = workers
    ana.send(one, "Refund order 44", chat="a")
    [item] = ana.waiting(two)
    with calls.made_to("hold"):
        cut = [pool.submit(decide, one, item), pool.submit(ana.send, one, ana.name, chat="b")]
        until(lambda: calls.starting("pay 44 ") and calls.starting(f"model {ana.name}"))
        assert ana.statuses(two) == ["pending", "pending"]
        assert take_over(two) == {"resumed": [], "failed": {}}  # Their worker is alive.
        one.process.kill()
        one.process.wait()
    assert all(isinstance(future.exception(), httpx.TransportError) for future in cut)

    resumed = []
    until(lambda: resumed.extend(take_over(two)["resumed"]) or len(resumed) >= 2)
    assert sorted(resumed) == [f"{ana.name}:a", f"{ana.name}:b"]
    assert ana.statuses(two) == ["finished", "finished"]
    assert ana.texts(two, "a") == ["Refund order 44", "", *["Order 44 is refunded."] * 2]
    assert ana.texts(two, "b") == [ana.name, f"You said: {ana.name}"]
    assert decide(two, item).status_code == 409
    first, again = calls.starting("pay 44 ")
    assert first == again  # The bank gets the same idempotency key.


def test_an_outage_is_logged_and_not_described_to_clients(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("NAPPAI_MODEL", raising=False)
    monkeypatch.setenv("CHAT_DB", str(tmp_path / "unmounted" / "chat.db"))
    with TestClient(chat_service.app) as client:
        for response in (client.get("/health"), User().send(client, "Hi")):
            assert response.status_code == 503
            assert "unmounted" not in response.text
        assert "unmounted" in caplog.text
        (tmp_path / "unmounted").mkdir()
        assert client.get("/health").status_code == 200
