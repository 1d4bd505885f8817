"""`history.page`, on messages that no graph wrote."""

import uuid

import pytest
from langchain_core.messages import HumanMessage

from tests.support.graphs import texts


def numbered(count):
    return [HumanMessage(str(number), id=str(number)) for number in range(count)]


async def test_pages_come_oldest_first(memory):
    history, messages = memory("s"), numbered(120)
    assert history.page() == []
    history.add_messages(messages)
    assert history.page() == history.page(" 50 ", before="") == messages[70:]
    assert await history.apage(before="70") == messages[20:70]
    assert history.page(before=20) == messages[:20]
    assert history.page(before="0") == history.page(0) == []


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("ids", [[None] * 6, ["a", "a", "b", "a", "b", "c"]])
def test_paging_needs_no_unique_ids(memory, ids, limit):
    for number, id in enumerate(ids):
        memory("s").add_message(HumanMessage(str(number)).model_copy(update={"id": id}))
    seen, before = [], None
    for _ in range(6 // limit):
        page = memory("s").page(limit, before)
        seen[:0], before = texts(page), page[0].id
    assert (seen, memory("s").page(limit, before)) == (list("012345"), [])


def test_bad_arguments_are_named(memory):
    history = memory("s")
    history.add_messages(numbered(3))
    for limit in ("ten", -1, 1.5, None):
        with pytest.raises(ValueError, match="limit must be"):
            history.page(limit)
    for id in ("nobody", f"row-{uuid.uuid1()}", f"row-{uuid.uuid4()}", "row-1"):
        with pytest.raises(ValueError, match=f"session 's' has no message with the id '{id}'"):
            history.page(before=id)
    with pytest.raises(TypeError, match=r"pass its \.id"):
        history.page(before=history.page()[0])
    history.clear()
    with pytest.raises(ValueError, match="no message"):
        history.page(before="1")


def test_an_old_page_reads_no_more_than_a_new_one(memory, monkeypatch):
    memory("s").add_messages(messages := numbered(1000))
    rows, limits = memory.backend.rows, []
    monkeypatch.setattr(memory.backend, "rows", lambda *a: limits.append(a[1]) or rows(*a))
    assert memory("s").page(before="60") == messages[10:60]
    assert sum(limits) == 51
