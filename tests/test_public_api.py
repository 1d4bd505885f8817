"""What `help()` and an installer see."""

import inspect
import pydoc
import typing

import pytest

import langgraph_nappai

CLASSES = [
    name for name in langgraph_nappai.__all__ if name.endswith(("er", "Memory", "History", "Store"))
]


@pytest.mark.parametrize("class_name", CLASSES)
def test_methods_show_their_public_names_and_results(class_name):
    for name, method in inspect.getmembers(
        getattr(langgraph_nappai, class_name), inspect.isfunction
    ):
        if not name.startswith("_") and method.__module__.startswith("langgraph_nappai"):
            assert method.__name__ == method.__qualname__.rpartition(".")[2] == name
            assert "Steps" not in f"{inspect.signature(method)} {method.__annotations__}"


def test_a_listing_shows_its_kind_of_iterator():
    memory = langgraph_nappai.InMemoryChatMemory()
    assert inspect.signature(memory.sessions).return_annotation == "Iterator[str]"
    assert inspect.signature(memory.asessions).return_annotation == "AsyncIterator[str]"
    assert typing.get_args(typing.get_type_hints(memory.asessions)["return"]) == (str,)


def test_the_packages_help_has_its_version_and_the_classes_that_load_lazily():
    text = pydoc.plain(pydoc.render_doc(langgraph_nappai))
    assert "class CassandraCheckpointer(" in text
    assert "class SqliteCheckpointer(" in text
    assert langgraph_nappai.__version__ in text
