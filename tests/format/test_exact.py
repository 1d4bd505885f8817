"""The default serializer: what goes in comes back, and stored bytes call nothing."""

import array
import collections
import dataclasses
import datetime as dt
import enum
import functools
import importlib
import ipaddress
import os
import pathlib
import re
import subprocess
import sys
import threading
import types
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

import numpy as np
import ormsgpack
import pydantic
import pytest
import pytz
from dateutil import tz
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langgraph_nappai import ExactSerializer, InMemoryCheckpointer, StorageError
from tests.support.chat_worker import PROJECT
from tests.support.graphs import needs_any_class, put, thread

T = TypeVar("T")


class Colour(enum.Enum):
    RED = (1, 2)


class Point(NamedTuple):
    x: Any
    y: Any = 0


class Animal(pydantic.BaseModel):
    class Size(enum.IntEnum):
        SMALL = 1

    name: str = ""


class Dog(Animal):
    born: dt.datetime = dt.datetime(2020, 1, 1)


class Box(pydantic.BaseModel, Generic[T]):
    content: T


@dataclasses.dataclass(frozen=True, slots=True)
class Order:
    lines: Any
    total: int = dataclasses.field(init=False, default=7)


class Money:
    def __init__(self, cents):
        self.cents = cents


class Text(str):
    pass


class Odd(enum.Enum):
    UNEQUAL = float("nan")
    NO_DATA = object()


@dataclasses.dataclass
class Tagged(Generic[T]):
    content: T


@dataclasses.dataclass
class Queue(collections.deque):
    name: str = ""


VALUES = [
    (1, (2, [3, {4}])),
    {(1, 2): frozenset({(3,)}), 5: None},
    collections.Counter("aab"),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.ChainMap({"a": 1}, {"a": 2}),
    collections.deque([1], maxlen=2),
    [collections.UserList([1]), collections.UserDict(a=1), collections.UserString("a")],
    [types.SimpleNamespace(a=(1,)), types.MappingProxyType({"a": 1}), array.array("h", [1])],
    [2**70, -(2**70), Fraction(1, 3), Decimal("1.10"), 1j, -0.0, True, range(1, 9, 2)],
    {"raw": [bytearray(b"a"), b"b"], "text": "\ud800\0é\n"},
    dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Madrid")),
    [dt.time(1, tzinfo=dt.timezone(dt.timedelta(hours=1), "CET")), dt.date(2026, 1, 2)],
    [uuid.UUID(int=1), pathlib.PurePosixPath("a/b"), re.compile("a", re.I)],
    ipaddress.ip_network("10.0.0.0/8"),
    [np.arange(6).reshape(2, 3).T, np.float64(1.5), np.str_("")],
    Document("text", metadata={"at": (1, 2)}),
    [Send("node", {"pair": (1, 2)})],
    [HumanMessage("hi", id="1", additional_kwargs={"pair": (1, 2)})],
    [ToolMessage("ok", id="1", tool_call_id="1", artifact={"raw": bytearray(b"a")})],
]
OWN_CLASSES = [
    [*Odd, Tagged[int](1), Dog, ChatPromptTemplate([("user", "{question}")])],
    [Colour.RED, Animal.Size.SMALL, Point((1,)), Order({1: (2,)})],
    Box[Animal](content=Dog(born="2026-01-01T00:00:00+02:00")),
    Box.model_construct(),
]


def keeper(saver):
    builder = StateGraph(TypedDict("State", {"value": Any})).add_node("keep", lambda _: {})
    return builder.add_edge(START, "keep").compile(saver)


def stored(saver, value, reader=None):
    keeper(saver).invoke({"value": value}, thread())
    return (reader or saver).get_tuple(thread()).checkpoint["channel_values"]["value"]


def with_serde(saver, serde):
    """Another view of the same threads."""
    other = InMemoryCheckpointer(serde)
    other.threads = saver.threads
    return other


@needs_any_class
def test_every_kind_of_value_comes_back_from_a_graph_and_a_named_state(make_worker):
    values = VALUES + OWN_CLASSES
    assert repr(stored(make_worker(), values, make_worker())) == repr(values)
    make_worker().save(values, "key").raise_for_status()
    assert repr(make_worker().load("key").state) == repr(values)


def test_in_strict_mode_a_key_leaves_values_exact_and_allow_names_classes(tmp_path):
    script = f"""
from tests.format.test_exact import *
from langgraph_nappai import SqliteCheckpointer
keyed = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
print(stored(InMemoryCheckpointer(keyed), [(1, 2), Point(1)]))
saver = SqliteCheckpointer({str(tmp_path / "a.db")!r}, serde=ExactSerializer(allow=[Point]))
saver.save(Point(1), "key")
print(saver.load("key").state)
"""
    environment = os.environ | {"LANGGRAPH_STRICT_MSGPACK": "true"}
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=PROJECT)
    assert shown.decode().splitlines() == ["[(1, 2), {'x': 1, 'y': 0}]", "Point(x=1, y=0)"]


@pytest.mark.parametrize(
    "value",
    [*VALUES, *(pytest.param(one, marks=needs_any_class) for one in OWN_CLASSES)],
    ids=lambda value: ascii(value)[:30],
)
def test_each_comes_back_under_a_key_too(value):
    for serde in (None, EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)):
        assert repr(stored(InMemoryCheckpointer(serde), value)) == repr(value)


leaves = st.none() | st.integers() | st.text() | st.decimals(allow_nan=False) | st.datetimes()
trees = st.recursive(
    leaves | st.builds(bytearray, st.binary()),
    lambda parts: (
        st.lists(parts)
        | st.tuples(parts, parts)
        | st.dictionaries(leaves, parts)
        | parts.map(Point)
        | st.builds(collections.deque, st.lists(parts), st.just(99))
    ),
)


@given(trees)
@needs_any_class
def test_any_nesting_comes_back(value):
    serde = ExactSerializer()
    assert repr(serde.loads_typed(serde.dumps_typed(value))) == repr(value)


@pytest.mark.parametrize(
    "part", [Money(1), Text("a"), ValueError("a"), collections.defaultdict(lambda: 1), len, Queue()]
)
def test_what_would_change_is_refused_by_its_path(part):
    path = re.escape(f'state["value"]["rows"][1].lines, of type {type(part).__name__}')
    with pytest.raises(TypeError, match=path):
        stored(InMemoryCheckpointer(), {"rows": [0, Order(part)]})


@needs_any_class
def test_attributes_beside_the_fields_come_back():
    @dataclasses.dataclass(slots=True)
    class Line:
        count: int

    class Noted(Line):
        __slots__ = ("note",)

    class Labelled(Point):
        pass

    given = [Noted(1), Labelled(1)]
    for one in given:
        one.note = (1, 2)
    found = stored(InMemoryCheckpointer(), given)
    assert (found, [one.note for one in found]) == (given, [(1, 2)] * 2)


@needs_any_class
def test_a_cached_property_is_kept_if_it_can_be_and_else_is_made_again():
    class Job(pydantic.BaseModel):
        id = functools.cached_property(lambda _: uuid.uuid4())
        lock = functools.cached_property(lambda _: threading.Lock())

    job = Job()
    id, lock = job.id, job.lock
    found = stored(InMemoryCheckpointer(), job)
    assert (found.id, type(found.lock)) == (id, type(lock))


def test_allow_is_not_proposed_where_it_would_not_help():
    with pytest.raises(TypeError, match=r"cannot be serialized$"):
        stored(InMemoryCheckpointer(), threading.Lock())


@needs_any_class
def test_another_class_is_allowed_as_the_error_says():
    with pytest.raises(TypeError, match=r"ExactSerializer\(allow=\[Money\]\)"):
        stored(InMemoryCheckpointer(), Money(5))
    saver = InMemoryCheckpointer(ExactSerializer(allow=[Money, Text]))
    money, text = stored(saver, (Money(5), Text("a")))
    assert (money.cents, type(text), text) == (5, Text, "a")
    with pytest.raises(StorageError, match=r"allow=\[Money\]"):
        with_serde(saver, None).get_tuple(thread())


@needs_any_class
def test_a_callers_own_serializer_is_used_as_it_is_and_reads_what_the_default_stored():
    assert stored(InMemoryCheckpointer(JsonPlusSerializer()), (1, 2)) == [1, 2]
    saver = InMemoryCheckpointer()
    assert stored(saver, Point((1,)), with_serde(saver, JsonPlusSerializer())) == Point((1,))
    strict = with_serde(saver, JsonPlusSerializer(allowed_msgpack_modules=None))
    assert stored(saver, Point(1), strict) == {"x": 1, "y": 0}


@needs_any_class
def test_a_class_that_a_function_defines_comes_back():
    @dataclasses.dataclass
    class Local:
        value: int

    assert stored(InMemoryCheckpointer(), Local(1)) == Local(1)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the module `shop`, which has not been imported."""

    def write(source):
        (tmp_path / "shop.py").write_text(source)
        sys.modules.pop("shop", None)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("")
    yield write
    sys.modules.pop("shop", None)


def as_ours(module, name, fields):
    return "nappai:exact", ormsgpack.packb(["instance", module, name, fields])


def as_langgraphs(module, name, fields):
    call = ormsgpack.Ext(2, ormsgpack.packb([module, name, fields]))
    return "msgpack", ormsgpack.packb({"deep": [call]})


@pytest.mark.parametrize("form", [as_ours, as_langgraphs])
@pytest.mark.parametrize("name", [("os", "makedirs"), ("logging", "FileHandler")])
@needs_any_class
def test_stored_bytes_call_no_function_and_build_no_other_class(tmp_path, form, name):
    argument = "name" if name[0] == "os" else "filename"
    with pytest.raises(StorageError, match="not data"):
        ExactSerializer().loads_typed(form(*name, {argument: str(tmp_path / "made")}))
    assert not (tmp_path / "made").exists()


@needs_any_class
def test_a_module_is_imported_only_for_a_class_that_it_defines(module):
    module("raise SystemExit('it ran')")
    with pytest.raises(StorageError, match=r"shop\.Item, which is not there"):
        ExactSerializer().loads_typed(as_ours("shop", "Item", {}))
    module("import dataclasses\n@dataclasses.dataclass\nclass Item:\n    a: int\n    b: int = 2")
    assert (
        repr(ExactSerializer().loads_typed(as_ours("shop", "Item", {"a": 1}))) == "Item(a=1, b=2)"
    )
    found = ExactSerializer().loads_typed(as_langgraphs("shop", "Item", {"a": 1}))
    assert repr(found["deep"]) == "[Item(a=1, b=2)]"
    with pytest.raises(StorageError, match="does not fit"):
        ExactSerializer().loads_typed(as_ours("shop", "Item", {"b": 1}))


MODEL = """
import pydantic
class Item(pydantic.BaseModel):
    cents: int = pydantic.Field(0, alias="euros")
    code: int = 0
    _seen: int = 0
    @pydantic.field_validator("cents")
    def convert(cls, euros): return euros * 100
    @pydantic.field_validator("code")
    def parse(cls, code):
        assert code != 7
        return code + 1
"""
DATACLASS = """
import dataclasses
@dataclasses.dataclass
class Item:
    cents: int
    code: int
    _seen: int = dataclasses.field(init=False, default=0)
    def __post_init__(self):
        assert self.code != 7
        self.cents, self.code = self.cents * 100, self.code + 1
"""


@needs_any_class
@pytest.mark.parametrize("code", [1, 6])
@pytest.mark.parametrize("new", ["added", "_added"])
@pytest.mark.parametrize("source", [MODEL, DATACLASS], ids=["model", "dataclass"])
def test_a_class_that_has_gained_a_field_keeps_the_others(module, source, new, code):
    module(source)
    kind = importlib.import_module("shop").Item
    item = kind(euros=2, code=code) if source is MODEL else kind(2, code)
    item._seen = 3
    data = ExactSerializer().dumps_typed(item)
    module(f"{source}    {new}: int = 4")
    found = ExactSerializer().loads_typed(data)
    assert type(found) is not kind
    assert (found.cents, found.code, found._seen, getattr(found, new)) == (200, code + 1, 3, 4)


def test_pydantics_urls_and_the_zones_of_other_packages_come_back(saver):
    class Link(pydantic.BaseModel):
        url: pydantic.HttpUrl
        database: pydantic.PostgresDsn
        size: pydantic.ByteSize

    noon, paris = dt.datetime(2030, 7, 1, 12), "Europe/Paris"
    zones = [
        tz.UTC,
        tz.tzlocal(),
        tz.tzoffset("X", 60),
        tz.gettz(paris),
        pytz.utc,
        pytz.FixedOffset(5),
    ]
    times = [noon.replace(tzinfo=zone) for zone in zones] + [pytz.timezone(paris).localize(noon)]
    link = Link(url="https://example.com/a?b", database="postgresql://db/x", size="1KB")
    values = [*times, *dict(link).values()]
    found = saver.get_tuple(put(saver, thread(), {"v": values})).checkpoint["channel_values"]["v"]
    assert [(one, type(one), repr(one)) for one in found] == [(v, type(v), repr(v)) for v in values]
