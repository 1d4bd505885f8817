"""What a config, a named state or an error could give away."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory

from langgraph_nappai import InMemoryCheckpointer, StorageError
from tests.support.graphs import echo_graph, say, thread

NAMES = "aws_secret_access_key privateKey Cookie credentials openai_key API_KEY_2 db-passwd x_auth"
FORMS = [
    "postgresql://app:hunter2@db/shop",
    "redis://:hunter2@cache",
    "host=db password=hunter2",
    "https://example.com/?api_key=hunter2",
    "Bearer hunter2hunter2hunter2",
]
HARMLESS = {"max_tokens": 5, "cache_key": "a", "monkey": 1, "url": "https://example.com:8/a@b"}


def test_secrets_are_told_by_their_names_and_forms(on_sqlite):
    saver = on_sqlite.saver(indexed_metadata=["shop_key"])
    secrets = dict.fromkeys(NAMES.split(), "hunter2") | {
        f"a{n}": one for n, one in enumerate(FORMS)
    }
    say(echo_graph(saver), "hi", thread(**secrets, **HARMLESS, shop_key="7"))
    assert b"hunter2" not in on_sqlite.contents()
    assert saver.get_thread("t").metadata == HARMLESS | {"shop_key": "7"}


def test_a_key_is_not_shared_by_accident_from_another_os_thread():
    saver = InMemoryCheckpointer()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(saver.save, 1, "before any graph").result().status == "saved"

        def during():
            with pytest.raises(ValueError, match="thread_id= or shared=True"):
                pool.submit(saver.save, "private", "draft").result()
            pool.submit(saver.save, "private", "draft", thread_id="t").result()

        say(echo_graph(saver, during=during), "hi")
    assert (saver.list_keys(), saver.list_keys(thread_id="t")) == (["before any graph"], ["draft"])


def test_another_librarys_error_keeps_its_reason_and_loses_its_password():
    class Down(InMemoryChatMessageHistory):
        def clear(self):
            raise ConnectionError("redis://app:hunter2@cache refused")

    with pytest.raises(StorageError, match=r"ConnectionError: redis://app:\*\*\*@cache refused"):
        InMemoryCheckpointer(history=lambda _: Down()).delete_thread("t")
