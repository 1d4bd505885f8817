"""`export`, `delete` and `copy` with a long-term store."""

import contextlib

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore

from langgraph_nappai import PostgresCheckpointer, SqliteCheckpointer
from tests.cli.support import fill
from tests.support.embeddings import index

KEY = "sixteen byte key"
NAMESPACES = [("notes", "ana"), ("notes", "ana", "work"), ("notes", "anabel"), ("notes", "ANA")]


@pytest.fixture
def cluster(cassandra, nappai, monkeypatch):
    for name, value in cassandra.environment().items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["sqlite", "postgres", "cassandra"])
def service(request, file):
    """A checkpointer, the store that goes with it, and the options that name both."""
    with contextlib.ExitStack() as stack:
        if request.param == "cassandra":
            request.getfixturevalue("cluster")
            tables = request.getfixturevalue("on_cassandra")
            prefix = tables.prefix()
            yield tables.saver(prefix), tables.store(prefix), ["--table-prefix", prefix]
            return
        if request.param == "sqlite":
            place, kinds = str(file), (SqliteCheckpointer, SqliteStore)
        else:
            place = request.getfixturevalue("postgres").new_database()
            kinds = PostgresCheckpointer, PostgresStore
        store = stack.enter_context(kinds[1].from_conn_string(place))
        store.setup()
        yield stack.enter_context(kinds[0](place)), store, [f"--{request.param}", place]


def test_a_namespace_is_exported_and_erased_without_its_neighbours(nappai, service):
    saver, store, place = service
    fill(saver)
    for namespace in NAMESPACES:
        store.put(namespace, "k", {"of": namespace[-1]})
    chosen = [*place, "--filter", "user_id=ana", "--namespace", " notes . ana "]
    exported = nappai("export", *chosen, "--namespace", "notes.ana.work").json
    assert sorted(one["value"]["of"] for one in exported["store"]) == ["ana", "work"]
    assert len(exported["threads"]) == 2
    assert "with dots" in nappai("delete", *chosen, "--namespace", "notes/ana", "-y").error
    assert "2 threads and 2 items" in nappai("delete", *chosen, typed="n\n").err
    assert (len(saver.list_threads()), len(store.search(("notes",)))) == (3, 4)
    assert nappai("delete", *chosen, "-y").out == "Erased 2 threads and 2 items of the store.\n"
    assert sorted(one.value["of"] for one in store.search(("notes",))) == ["ANA", "anabel"]
    assert [one.thread_id for one in saver.list_threads()] == ["broke"]


def test_without_a_store_nothing_is_erased(nappai, file):
    with SqliteCheckpointer(file) as saver:
        fill(saver)
        result = nappai("delete", "done", "--sqlite", file, "--namespace", "notes", "-y")
        assert "no tables of a store" in result.error
        assert saver.get_thread("done")


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("key", [None, KEY])
def test_a_backup_of_the_store_is_restored_whole(nappai, on_cassandra, file, monkeypatch, key):
    serde = key and EncryptedSerializer.from_pycryptodome_aes(key=key.encode())
    if key:
        monkeypatch.setenv("LANGGRAPH_AES_KEY", key)
    old, new = on_cassandra.prefix(), on_cassandra.prefix()
    live, restored = (on_cassandra.store(one, index=index(), serde=serde) for one in (old, new))
    live.put(("n", "ana"), "two", {"text": "b", "title": "a", "x": "private"}, ["text", "title"])
    live.put(("n", "ana"), "brief", {"text": "ab"}, ttl=60)
    live.put(("n",), "plain", {"big": 2**70}, index=False)

    def copy(*options):
        return nappai("copy", "--json", *options).json["items"]

    def found(store):
        return [one.dict() for one in store.search((), query="a")]

    assert [copy("--table-prefix", old, "--to", file) for _ in range(2)] == [3, 0]
    assert (b"private" in file.read_bytes()) == (key is None)
    if key is None:
        with SqliteStore.from_conn_string(str(file)) as backup:
            assert backup.get(("n", "ana"), "brief").value == {"text": "ab"}
    assert copy("--from", file, "--table-prefix", new) == 3
    assert found(restored) == found(live)
    assert [one.ttl for one in restored.stored_items.read(()) if one.key == "brief"] == [3600e6]
    restored.put(("n",), "plain", {"since": True})
    assert copy("--from", file, "--table-prefix", new) == 0
    assert restored.get(("n",), "plain").value == {"since": True}


def test_a_key_does_not_lock_langgraphs_store_out_of_its_own_items(nappai, file, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    with SqliteStore.from_conn_string(str(file)) as store:
        store.put(("n",), "k", {"a": 1})
    assert nappai("copy", "--from", file, "--to", f"{file}2").status == 0
    with SqliteStore.from_conn_string(f"{file}2") as store:
        assert store.get(("n",), "k").value == {"a": 1}
