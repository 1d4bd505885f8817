"""What a config, a named state or an error could give away."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.runnables import RunnableLambda

from langgraph_nappai import InMemoryCheckpointer, StorageError
from tests.runs.support import in_a_row, says
from tests.support.graphs import echo_graph, say, thread

NAMES = "aws_secret_access_key privateKey Cookie credentials openai_key API_KEY_2 db-passwd x_auth"
NAMES += " PGPASSWORD accesstoken OPENAIAPIKEY secretkey SECRET_KEY_BASE api_key_openai password_db"
NAMES += " auth_header credentials_json private_key_b64 token_v2 bearer"
FORMS = [
    "postgresql://app:hunter2@db/shop",
    "redis://:hunter2@cache",
    "host=db password=hunter2",
    "https://example.com/?api_key=hunter2",
    "Bearer hunter2hunter2hunter2",
    "Basic aHVudGVyMjpodW50ZXIy",
    "postgresql://app:hunter2/x@db/shop",
    "postgresql://app@corp:hunter2@db/shop",
    "https://hunter2hunter2hunter2@example.com/repo",
    "app:hunter2@tcp(db)/shop",
    "https://example.com/?client_secret=hunter2",
    "https://example.com/file?sv=1&sig=hunter2",
    "Endpoint=sb://bus;SharedAccessKey=hunter2",
    '{"user": "app", "password": "hunter2"}',
    "sk-proj-hunter2hunter2hunter2",
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.hunter2",
]
HARMLESS = {"max_tokens": 5, "cache_key": "a", "monkey": 1, "url": "https://example.com:8/a@b"}
HARMLESS |= dict.fromkeys(
    ["token_limit", "tokenizer", "secretary", "secret_name", "author", "bypass", "auth_type"], "a"
)
HARMLESS |= {
    "plan": "Basic subscription",
    "profile": "http://[::1]:80/@ana",
    "repository": "ssh://git@example.com/a",
    "job": "task-0123456789012345678901234",
    "query": "max_tokens=5&sort_key=a",
}


def test_secrets_are_told_by_their_names_and_forms(on_sqlite):
    saver = on_sqlite.saver(indexed_metadata=["shop_key"])
    secrets = dict.fromkeys(NAMES.split(), "hunter2") | {
        f"a{n}": one for n, one in enumerate(FORMS)
    }
    say(echo_graph(saver), "hi", thread(**secrets, **HARMLESS, shop_key="7"))
    assert b"hunter2" not in on_sqlite.contents()
    assert saver.get_thread("t").metadata == HARMLESS | {"shop_key": "7"}


def test_an_indexed_entry_is_stored_whatever_it_looks_like():
    saver, user = InMemoryCheckpointer(), "sk-0123456789012345678901234"
    say(echo_graph(saver), "hi", thread(user_id=user))
    assert saver.delete_threads(filter={"user_id": user}) == ["t"]


def test_an_operator_is_refused_at_any_depth_of_a_filter():
    with pytest.raises(ValueError, match=r"no operator \$ne"):
        InMemoryCheckpointer().delete_threads(filter={"plan": {"tier": {"$ne": "free"}}})


def test_a_key_is_not_shared_by_accident_from_another_os_thread():
    saver = InMemoryCheckpointer()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(saver.save, 1, "before any graph").result().status == "saved"

        def during():
            with pytest.raises(ValueError, match="thread_id= or shared=True"):
                pool.submit(saver.save, "private", "draft").result()
            tool = RunnableLambda(lambda text: saver.save(text, "draft"))
            with pytest.raises(ValueError, match="thread_id= or shared=True"):
                pool.submit(tool.invoke, "private").result()
            pool.submit(saver.save, "private", "draft", thread_id="t").result()

        say(echo_graph(saver, during=during), "hi")
    assert (saver.list_keys(), saver.list_keys(thread_id="t")) == (["before any graph"], ["draft"])


def test_another_librarys_error_keeps_its_reason_and_loses_its_password():
    class Down(InMemoryChatMessageHistory):
        def clear(self):
            raise ConnectionError("redis://app:hunter2@cache refused")

    with pytest.raises(StorageError, match=r"ConnectionError: redis://app:\*\*\*@cache refused"):
        InMemoryCheckpointer(history=lambda _: Down()).delete_thread("t")


@pytest.mark.parametrize("where", ["node", "router"])
def test_a_password_in_an_error_is_not_stored(saver, where):
    def connect(state):
        raise ConnectionError("postgresql://app:hunter2@db/orders")

    builder = in_a_row(work=connect if where == "node" else says("hi"))
    graph = builder.add_conditional_edges("work", connect).compile(saver)
    with pytest.raises(ConnectionError, match="hunter2"):
        say(graph, "hi")
    assert saver.get_thread("t").errors == ["ConnectionError('postgresql://app:***@db/orders')"]
    assert "hunter2" not in repr(list(saver.list(thread())))
