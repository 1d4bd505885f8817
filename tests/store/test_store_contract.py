"""What a `BaseStore` owes, and each point on which LangGraph's own stores differ."""

import asyncio

import pytest
from langgraph.store.base import (
    GetOp,
    InvalidNamespaceError,
    ListNamespacesOp,
    PutOp,
    SearchOp,
)

from tests.support.embeddings import Letters, index, keys

NS = ("memories", "ana")


def test_without_a_query_the_last_updated_is_first_and_ties_are_by_name(store):
    store.batch([PutOp(NS, key, {}) for key in "cab"])
    store.put(("memories", "bo"), "z", {})
    store.put(NS, "b", {"again": True})
    assert keys(store.search(("memories",))) == ["b", "z", "a", "c"]


def test_an_overwrite_keeps_created_at_and_a_delete_does_not(store):
    store.put(NS, "k", {"n": 1})
    first = store.get(NS, "k")
    store.put(NS, "k", {"n": 2})
    second = store.get(NS, "k")
    assert first.created_at == first.updated_at == second.created_at < second.updated_at
    store.delete(NS, "k")
    store.put(NS, "k", {"n": 3})
    assert store.get(NS, "k").created_at > second.updated_at


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ({"who": {"city": "Lima"}}, "a"),
        ({"who": {"age": {"$gte": 30}}}, "b"),
        ({"n": {"$gt": 9}}, "b"),
        ({"n": {"$gt": "9", "$lt": "11"}}, "b"),
        ({"day": {"$gte": "2026"}}, "ab"),
        ({"n": {"$lt": 100}}, "ab"),
        ({"n": {"$gte": 9, "$lte": 9.5}}, "a"),
        ({"n": {"$ne": 9}}, "bcd"),
        ({"n": None}, "c"),
        ({"day": {"$gt": "2026-01-31"}}, "b"),
        ({"tags": ("x", "y")}, "a"),
        ({"tags": {"$eq": ("x", "y")}}, "a"),
        ('{"n": 10}', "b"),
    ],
)
def test_filters(store, wanted, found):
    values = {
        "a": {"n": 9, "who": {"city": "Lima", "age": 4}, "day": "2026-01-05", "tags": ["x", "y"]},
        "b": {"n": 10, "who": {"city": "Quito", "age": 30}, "day": "2026-02-01", "tags": ["x"]},
        "c": {"who": "nobody"},
        "d": {"n": "many"},
    }
    store.batch([PutOp(NS, key, value) for key, value in values.items()])
    assert keys(store.search(NS, filter=wanted)) == list(found)


def test_items_without_a_vector_come_last_with_no_score(store):
    store.put(NS, "far", {"text": "b"})
    store.put(NS, "near", {"text": "a"})
    store.put(NS, "plain", {"text": "a"}, index=False)
    store.put(NS, "no text", {})
    found = [(item.key, item.score) for item in store.search(NS, query="a")]
    assert found == [("near", 1), ("far", 0), ("no text", None), ("plain", None)]


def test_a_query_is_embedded_as_a_query(worker):
    store = worker(index=index(model := Letters()))
    store.put(NS, "k", {"text": "ab"})
    store.search(NS, query="a")
    assert (model.documents, model.queries) == ([["ab"]], ["a"])


def test_old_vectors_go_when_an_item_is_put_unindexed(store, rows):
    store.put(NS, "k", {"text": "a"})
    assert store.search(NS, query="a")[0].score == 1
    store.put(NS, "k", {"text": "a"}, index=False)
    assert store.search(NS, query="a")[0].score is None
    assert [len(row.body) for row in rows() if row.section == "vectors"] == [16]  # a version only


def test_an_emptied_namespace_is_gone(store):
    store.put(NS, "k", {})
    store.put(("other",), "k", {})
    store.delete(NS, "k")
    assert store.list_namespaces() == store.list_namespaces(max_depth=1) == [("other",)]


def test_a_prefix_matches_by_label(store):
    for label in ("user_1", "user_10", "userx1", "user%", "*"):
        store.put((label, "notes"), label, {})
    for label in ("user_1", "user%", "*"):
        assert keys(store.search((label,))) == [label]
    assert store.list_namespaces(prefix=("user_1",), limit=2**63) == [("user_1", "notes")]
    store.delete_namespace(("*",))
    assert len(store.search(())) == 4


@pytest.mark.parametrize("wanted", [None, {"odd": True}])
def test_later_pages_of_a_ranked_search_are_whole(store, wanted):
    values = {f"{n:02}": {"parts": ["a" + "b" * n, "c", "d"], "odd": n % 2 == 1} for n in range(40)}
    store.batch([PutOp(NS, key, value, ["parts[*]"]) for key, value in values.items()])
    pages = [store.search(NS, query="a", filter=wanted, limit=5, offset=n) for n in (15, 10, 0, 5)]
    ranked = [key for key, value in values.items() if not wanted or value["odd"]]
    assert [keys(page) for page in pages] == [ranked[n : n + 5] for n in (15, 10, 0, 5)]


def test_a_long_ranking_is_in_order_across_namespaces(store):
    store.batch(
        [PutOp((*NS, str(n % 3)), f"{n:03}", {"text": "a" * 40 + "b" * n}) for n in range(150)]
    )
    assert keys(store.search(NS, query="a", offset=90, limit=99)) == [
        f"{n:03}" for n in range(90, 150)
    ]


def test_an_item_scores_by_its_best_vector_and_appears_once(store):
    store.put(NS, "many", {"text": "b", "title": "aaaa", "more": "c"}, ["text", "title", "more"])
    store.put(NS, "one", {"text": "ab"})
    found = [(item.key, round(item.score, 3)) for item in store.search(NS, query="a")]
    assert found == [("many", 1), ("one", 0.707)]


def test_the_whole_value_is_embedded_by_default(worker):
    worker(index={"dims": "4", "embed": (model := Letters())}).put(NS, "k", {"z": "é", "y": 1})
    assert model.documents == [['{"y": 1, "z": "é"}']]


def test_a_zero_vector_scores_zero(store):
    store.put(NS, "zero", {"text": "xyz"})
    store.put(NS, "a", {"text": "a"})
    assert [item.score for item in store.search(NS, query="a")] == [1, 0]
    assert [item.score for item in store.search(NS, query="xyz")] == [0, 0]


def test_a_store_without_an_index_ignores_a_query(worker):
    store = worker(index=None)
    store.put(NS, "k", {"text": "a"}, index=["text"])
    assert [(item.key, item.score) for item in store.search(NS, query="a")] == [("k", None)]


def test_in_a_batch_reads_come_first_and_the_last_put_wins(store):
    store.put(NS, "k", {"n": 0})
    puts = [PutOp(NS, "k", {"n": 1}), PutOp(NS, "k", None), PutOp(NS, "k", {"n": 2})]
    reads = [GetOp(NS, "k"), SearchOp(NS), GetOp(NS, "absent"), ListNamespacesOp()]
    *written, got, [found], absent, names = store.batch(iter([*puts, *reads]))
    assert (written, absent, names) == ([None] * 3, None, [NS])
    assert got.value == found.value == {"n": 0}
    assert store.get(NS, "k").value == {"n": 2}
    assert store.batch([]) == []


def test_what_is_returned_is_the_callers_own(store):
    store.put(NS, "k", {"list": [1]})
    store.search(NS)[0].value["list"].append(2)
    assert store.search(NS)[0].value == {"list": [1]}


async def test_many_async_calls_at_once_with_an_async_embedder(worker):
    async def embed(texts):
        return Letters().embed_documents(texts)

    store = worker(index=index(embed))
    await asyncio.gather(*(store.aput(NS, str(n), {"text": "a" + "b" * n}) for n in range(50)))
    found = await asyncio.gather(*(store.asearch(NS, query="a", limit=3) for _ in range(50)))
    assert [keys(page) for page in found] == [["0", "1", "2"]] * 50
    await store.adelete(NS, "0")
    assert await store.aget(NS, "0") is None
    assert await store.alist_namespaces() == [NS]
    await store.adelete_namespace(NS)
    assert await store.asearch(()) == []


def test_delete_namespace_erases_all_below_it_and_nothing_else(worker, rows):
    store, other = worker(), worker()
    store.put(("memories", "ana2"), "kept", {"text": "a"})
    store.put(("memories",), "above", {"text": "a"})
    before = rows()
    for name in (NS, (*NS, "work"), (*NS, "home", "garden")):
        store.put(name, "secret", {"text": "a", "large": "x" * 1_000_000})
    assert len(other.search(NS, query="a")) == 3
    store.delete_namespace(list(NS))
    assert other.search(NS, query="a") == []
    assert other.list_namespaces() == [("memories",), ("memories", "ana2")]
    assert rows() == before
    store.put(NS, "new", {})
    assert keys(other.search(("memories",))) == ["new", "above", "kept"]


@pytest.mark.parametrize("prefix_", [(), [], "", "memories", None, ("",), ("memories", "*")])
def test_delete_namespace_refuses_what_is_no_prefix(store, prefix_):
    store.put(NS, "k", {})
    with pytest.raises(InvalidNamespaceError):
        store.delete_namespace(prefix_)
    assert store.get(NS, "k")
