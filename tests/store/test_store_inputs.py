"""What is refused, by name and before anything is stored, and what is taken as people type it."""

import datetime
import math
import sys
import types
import uuid

import pytest
from langgraph.store.base import GetOp, InvalidNamespaceError, PutOp, SearchOp

from langgraph_nappai import CassandraCredential, CassandraStore, StorageError
from tests.support.embeddings import index, keys

NS = ("memories", "ana")
LIMIT = 32 * 1024 * 1024
UNUSED = CassandraCredential("127.0.0.1:1", password="hunter2", username="app", keyspace="app")


def circular():
    value = {}
    value["me"] = value
    return value


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (
            PutOp(NS, "k", {"at": [{"day": datetime.date.max}]}),
            r"'k'.*\['at'\]\[0\]\['day'\].*date",
        ),
        (PutOp(NS, "k", {"b": b"bytes"}), "of type bytes"),
        (PutOp(NS, "k", {"n": math.nan}), "is nan"),
        (PutOp(NS, "k", {"by": {1: "one"}}), "key of type int"),
        (PutOp(NS, "k", circular()), "holds itself"),
        (PutOp(NS, "k", "text"), "must be a dict, not str"),
        (PutOp(NS, "k" * 1025, {}), "key has 1,025 bytes"),
        (PutOp(("n" * 1025,), "k", {}), "namespace has 1,025 bytes"),
        (PutOp((), "k", {}), "at least one label"),
        (PutOp("memories", "k", {}), r"write \('memories',\)"),
        (PutOp(NS, "k", {}, ttl=0), "positive number of minutes"),
        (PutOp(NS, "k", {}, ttl="soon"), "ttl must be a number"),
        (PutOp(NS, "k", {}, ttl=10**8), "in minutes, and must be 5 years at most"),
        (PutOp(NS, "k", {}, index=[1]), "list of paths"),
        (SearchOp(NS, {"n": {"$in": [1]}}), r"no operator \$in"),
        (SearchOp(NS, {"$or": [{"n": 1}]}), r"no operator \$or"),
        (SearchOp(NS, {"$gt": 1}), r"no operator \$gt at its top"),
        (SearchOp(NS, {"n": {"$gt": None}}), "needs a number or a string"),
        (SearchOp(NS, {"day": datetime.date.max}), "holds a date"),
        (SearchOp(NS, limit=-1), "limit must be"),
        (SearchOp(NS, query=[0.1]), "query must be a string"),
        ("get", "not an operation"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_batch_with_a_bad_operation_changes_nothing(store, op, message):
    store.put(NS, "k", {"old": True})
    with pytest.raises((TypeError, ValueError), match=message):
        store.batch([PutOp(NS, "other", {}), PutOp(NS, "other", {}), op])
    assert [item.value for item in store.search(())] == [{"old": True}]


@pytest.mark.parametrize("label", ["a.b", "", "a\0", 7, None])
def test_batch_checks_labels_too(store, label):
    for op in (GetOp((label,), "k"), PutOp((label,), "k", {}), SearchOp((label,))):
        with pytest.raises(InvalidNamespaceError):
            store.batch([op])


def test_a_value_of_32_mib_is_stored_and_one_byte_more_is_not(store, rows):
    value = {"x": ("0123456789" * LIMIT)[: LIMIT - len('{"x":""}')]}
    store.put(NS, "k", value)
    with pytest.raises(ValueError, match=r"'k' has 33,554,433 bytes.*32 MiB"):
        store.put(NS, "k", {"x": value["x"] + "!"})
    assert store.get(NS, "k").value == value
    store.put(NS, "k", {"small": True})
    assert sum(len(row.body) for row in rows()) < 1000


def test_vectors_may_take_many_rows(worker, rows):
    dims = 100_000
    store = worker(
        index=index(lambda texts: [[len(t)] + [1] * (dims - 1) for t in texts], dims=dims)
    )
    store.put(NS, "k", {"text": ["a", "b" * 5000, "cc"]}, index="text[*]")
    assert store.search(NS, query="b" * 5000)[0].score == pytest.approx(1, abs=1e-3)
    store.delete(NS, "k")
    assert {row.section for row in rows()} == {"below", "header"}


def failing(texts):
    raise ConnectionError("the model is down")


@pytest.mark.parametrize(
    ("embed", "message"),
    [
        (failing, "the model is down"),
        (lambda texts: [[1, 2, 3]], r"size 3, and index\['dims'\] is 4"),
        (lambda texts: [[1, 2, 3, math.nan]], "NaN"),
        (lambda texts: [], "0 vectors for 1 texts"),
    ],
)
def test_a_failed_embedding_stores_nothing(worker, rows, embed, message):
    worker().put(NS, "k", {"text": "a"})
    store, before = worker(index=index(embed)), rows()
    with pytest.raises((ConnectionError, ValueError), match=message):
        store.batch([PutOp(NS, "plain", {}), PutOp(NS, "k", {"text": "b"})])
    assert rows() == before


def test_vectors_of_another_model_are_refused_until_put_again(worker):
    worker().put(NS, "k", {"text": "a"})
    store = worker(index=index(lambda texts: [[1, 2]] * len(texts), dims=2))
    with pytest.raises(ValueError, match=r"'k' was stored with vectors of size 4"):
        store.search(NS, query="a")
    store.batch([PutOp(item.namespace, item.key, item.value) for item in store.search(NS)])
    assert keys(store.search(NS, query="a")) == ["k"]


def test_input_as_people_give_it(store):
    owner, name = uuid.uuid4(), ("it's; DROP", " Ana ")
    value = {"owner": str(owner), "pair": (1, 2**70), "odd": "\0\ud800", "text": "a"}
    store.batch([PutOp(list(name), owner, types.MappingProxyType(value), ttl=" 5 ")])
    store.put(name, 7, {}, ttl=datetime.timedelta(hours=1))
    [found] = store.search(name, filter={"owner": owner}, limit=" 1 ", offset="0", query=" ")
    assert (found.namespace, found.key, found.score) == (name, str(owner), None)
    assert found.value == value | {"pair": [1, 2**70]}
    assert store.get(name, "7").value == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ttl": 60}, "ttl must be a dict"),
        ({"ttl": {"default": 60}}, "no setting 'default'"),
        ({"index": index(field=["text"])}, "no setting 'field'"),
        ({"index": {"dims": 4}}, r"index\['embed'\] must be"),
        ({"index": {"embed": failing}}, r"index\['dims'\] must be"),
        ({"table_prefix": "a; DROP"}, "table_prefix must be"),
        ({"cache_bytes": "lots"}, "cache_bytes must be"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CassandraStore(UNUSED, **options)


def test_only_an_index_asks_for_numpy(worker, monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    for name in ("embedding", "ranking"):
        monkeypatch.delitem(sys.modules, f"langgraph_nappai.store.{name}", raising=False)
    with pytest.raises(ImportError, match=r"langgraph-nappai\[search\]"):
        worker()
    store = worker(index=None)
    store.put(NS, "k", {})
    assert keys(store.search(NS, query="a")) == ["k"]


def test_the_schema_needs_no_server_and_no_secret_shows():
    store = CassandraStore(UNUSED, table_prefix=" Shop ")
    assert store.schema_cql().startswith('CREATE TABLE IF NOT EXISTS "app"."shop_store"')
    assert "hunter2" not in f"{store!r} {vars(store)}"


def test_a_closed_store_says_so(store):
    store.search(NS)
    store.close()
    with pytest.raises(StorageError, match="closed"):
        store.search(NS)
