"""`format_N.json` is written once, by these tests when it is missing. Later releases open it."""

import json
from pathlib import Path

import ormsgpack
import pytest

from langgraph_nappai import StorageError
from langgraph_nappai.store import records
from tests.support.tables import cell_from_json, cell_to_json

DUMPS = Path(__file__).parent / "dumps"
NS = ("memories", "aña")


@pytest.fixture
def load(cassandra, prefix, store):
    cql = f"INSERT INTO {cassandra.name}.{prefix}_store (namespace, section, slot, body) VALUES "
    return lambda row: cassandra.session.execute(cql + "(%s, %s, %s, %s)", row)


def without_chance(rows):
    """The rows by their key, less the random bytes and the times that differ at each put."""
    found = {}
    for namespace, section, slot, body in rows:
        if section == "item":
            fields = ormsgpack.unpackb(body[16:])
            body = [*fields[:2], *map(type, fields[2:5]), *fields[5:-1]]  # the last sums the times
        elif section in ("value", "vectors"):
            body = body[16:]
        elif slot == b"token":
            body = len(body)
        found[namespace, section, slot] = body
    return found


def test_the_current_format_has_a_dump(store, rows):
    path = DUMPS / f"format_{records.FORMAT}.json"
    store.put(NS, "two vectors", {"text": "b", "title": "a"}, index=["text", "title"])
    store.put((*NS, "below"), "plain", {"n": [1, None]}, index=False)
    store.put(NS, "one vector", {"text": "ab"})
    if not path.exists():
        dump = [[cell_to_json(cell) for cell in row] for row in rows()]
        path.write_text(json.dumps(dump, indent=1) + "\n")
        pytest.fail(f"{path} is new: commit it")
    kept = [[cell_from_json(cell) for cell in row] for row in json.loads(path.read_text())]
    assert without_chance(rows()) == without_chance(kept), "what is written changed, but not FORMAT"


@pytest.mark.parametrize("path", sorted(DUMPS.glob("*.json")), ids=lambda path: path.stem)
def test_a_dump_opens(store, load, path):
    for row in json.loads(path.read_text()):
        load([cell_from_json(cell) for cell in row])
    assert store.list_namespaces() == [NS, (*NS, "below")]
    assert [(item.key, item.value, item.score) for item in store.search((), query="a")] == [
        ("two vectors", {"text": "b", "title": "a"}, 1),
        ("one vector", {"text": "ab"}, pytest.approx(0.5**0.5)),
        ("plain", {"n": [1, None]}, None),
    ]


def test_a_newer_format_is_named_and_not_overwritten(store, load):
    body = bytes(16) + ormsgpack.packb([records.FORMAT + 1])
    load([records.partition_of(NS), "item", records.slot_of("k"), body])
    for call in (lambda: store.get(NS, "k"), lambda: store.put(NS, "k", {})):
        with pytest.raises(StorageError, match="upgrade langgraph-nappai"):
            call()
