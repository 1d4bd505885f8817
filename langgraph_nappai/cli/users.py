"""The commands that hand a user's data out, and erase it."""

from __future__ import annotations

import json
import sys
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.cli import inspection, serializers, stores
from langgraph_nappai.cli.app import command
from langgraph_nappai.cli.inspection import described
from langgraph_nappai.cli.options import (
    AsJson,
    Filters,
    Namespaces,
    ThreadIds,
    parse_filters,
)
from langgraph_nappai.cli.output import SHOW, counted, escape, print_json
from langgraph_nappai.cli.storage import Storage
from langgraph_nappai.core.clock import date_of, ticks_at
from langgraph_nappai.core.errors import NappaiError
from langgraph_nappai.core.steps import run
from langgraph_nappai.history.memory import ChatMemory
from langgraph_nappai.store.items import StoredItem

_NAMED = 5  # how many threads a question or an error names
TranscriptIsGone = Annotated[
    bool, typer.Option("--transcript-is-gone", help="Their chat memory no longer exists.")
]


@command
def export(
    storage: Storage,
    thread_ids: ThreadIds = None,
    filters: Filters = None,
    namespaces: Namespaces = None,
    is_gone: TranscriptIsGone = False,
    as_json: AsJson = False,
) -> None:
    """Print threads as JSON, with their state, messages and named states."""
    choice, serde = _Choice(thread_ids, filters, namespaces), serializers.for_showing()
    exported: dict[str, list[Any]] = {"threads": []}
    if choice.has_threads:
        with storage.open(serde, transcripts=True) as (saver, memory):
            names = choice.thread_ids(saver, memory)
            choice.check_all_are_among(names)
            exported["threads"] = [
                SHOW.whole(_exported(saver, memory, name, is_gone)) for name in names
            ]
    if choice.namespaces:
        with stores.existing_store(storage, serde, read_only=True) as items:
            stores.count_items(items, choice.namespaces)
            exported["store"] = [_item(one) for ns in choice.namespaces for one in items.read(ns)]
    print_json(exported)


@command
def delete(
    storage: Storage,
    thread_ids: ThreadIds = None,
    filters: Filters = None,
    namespaces: Namespaces = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    is_gone: TranscriptIsGone = False,
    as_json: AsJson = False,
) -> None:
    """Erase threads, with their named states and transcripts."""
    choice, serde = _Choice(thread_ids, filters, namespaces), serializers.for_copying()
    deleted, memory, count, what = list[str](), None, 0, []
    with ExitStack() as stack:
        if choice.has_threads:
            saver, memory = stack.enter_context(
                storage.open(serde, read_only=False, transcripts=True)
            )
            deleted = choice.thread_ids(saver, memory)
            what.append(counted(len(deleted), "thread"))
        if choice.namespaces:
            items = stack.enter_context(stores.existing_store(storage, serde, read_only=False))
            count = stores.count_items(items, choice.namespaces)
            what.append(f"{counted(count, 'item')} of the store")
        if (deleted or count) and not yes:
            named = f" ({_some(deleted)})" if deleted else ""
            question = f"Erase {' and '.join(what)}{named} in {storage}?"
            typer.confirm(escape(question), abort=True, err=True)
        if choice.has_threads:  # only those that were confirmed, even if more match by now
            saver.delete_threads(deleted, transcript_is_gone=is_gone)
        for namespace in choice.namespaces:
            items.erase(namespace)
    if as_json:
        of_store = {"items": count} if choice.namespaces else {}
        print_json({"deleted": deleted, "transcripts": memory is not None, **of_store})
    else:
        print(f"Erased {' and '.join(what)}.")
    choice.check_all_are_among(deleted)


class _Choice:
    def __init__(self, thread_ids: ThreadIds, filters: Filters, namespaces: Namespaces) -> None:
        self._wanted = parse_filters(filters)
        self._given = list(dict.fromkeys(thread_ids or ()))
        self.has_threads = bool(self._wanted or self._given)
        self.namespaces = stores.parse_namespaces(namespaces)
        if (self._wanted and self._given) or not (self.has_threads or self.namespaces):
            raise ValueError("give either thread ids or --filter, or only --namespace")

    def thread_ids(self, saver: Checkpointer, memory: ChatMemory | None) -> list[str]:
        if self._wanted:
            return run(inspection.matching(saver, self._wanted))
        return [
            name
            for name in self._given
            if run(inspection.has_rows(saver, name)) or (memory and memory(name).last_added())
        ]

    def check_all_are_among(self, found: list[str]) -> None:
        if unknown := sorted({*self._given} - {*found}):
            raise NappaiError(f"there is no thread {_some(unknown)}")


def _exported(
    saver: Checkpointer, memory: ChatMemory | None, name: str, transcript_is_gone: bool
) -> dict[str, Any]:
    if not transcript_is_gone and (other := run(saver.threads.other_memory(name))):
        raise NappaiError(
            f"the messages of thread {name!r} are in {other}. "
            "Give --chat-table or --chat-sqlite or, if it no longer exists, --transcript-is-gone"
        )
    thread, timed = saver.get_thread(name), saver.list_messages(name, limit=sys.maxsize)
    state, shown = saver.get_values(name) or {}, {one.message.id for one in timed}
    if timed:
        state.pop(saver.threads.messages_key, None)
    added = memory(name).messages if memory else []
    saved = (saver.load(key, thread_id=name) for key in saver.list_keys(thread_id=name))
    return (described(thread) if thread else {"thread_id": name}) | {
        "state": state,
        "messages": [one.message.model_dump() | {"at": one.at} for one in timed],
        "replaced_messages": [one.model_dump() for one in added if one.id and one.id not in shown],
        "named_states": {one.key: {"state": one.state, "metadata": one.metadata} for one in saved},
    }


def _item(item: StoredItem) -> dict[str, Any]:
    return {
        "namespace": item.namespace,
        "key": item.key,
        "value": SHOW.whole(json.loads(item.value)),
        "created_at": date_of(ticks_at(item.created)),
        "updated_at": date_of(ticks_at(item.updated)),
    }


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_NAMED])) + ", ..." * (len(names) > _NAMED)
