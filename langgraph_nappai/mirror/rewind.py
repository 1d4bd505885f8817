"""`config_before`: the state of a thread just before one of its messages.

Often a stored checkpoint is that state. If none is, as in a pruned thread, or if it has writes
that a `DeltaChannel` would replay, the config names a *rewind* instead: a checkpoint that is
worked out when it is read, and stored only when something is written on top of it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory

from langgraph_nappai.checkpoint.backend import Thread
from langgraph_nappai.checkpoint.reading import as_tuple, config_of, delta_history
from langgraph_nappai.checkpoint.writing import PutRequest, missing
from langgraph_nappai.core import private
from langgraph_nappai.core.clock import new_id
from langgraph_nappai.core.steps import Steps
from langgraph_nappai.format.codec import Codec
from langgraph_nappai.format.records import ROOT, Entry, Record
from langgraph_nappai.mirror import channel
from langgraph_nappai.mirror.items import NO_ID, as_items, id_of

# In a rewind's metadata, the id of the first message that it lacks. The underscores keep it out of
# the thread's metadata.
REPLACES = "__replaces_message"
PREFIX = "before:"


class Rewind(NamedTuple):
    """It is written as a checkpoint id, so that it lasts wherever only that is passed on."""

    source_id: str  # the first checkpoint that has the message
    own_id: str  # under which it will be stored; each read gives it a new one
    message_id: str

    def __str__(self) -> str:
        return PREFIX + ":".join(self)

    @staticmethod
    def parse(id: str) -> Rewind | None:
        parts = id.removeprefix(PREFIX).split(":", 2)
        return Rewind(*parts) if len(parts) == len(Rewind._fields) else None


class Rewinder(NamedTuple):
    codec: Codec
    thread: Thread
    key: str

    def config_before(self, head: Entry, message_id: str) -> Steps[RunnableConfig | None]:
        entries = yield from self.thread.scan(ROOT, top=head.id)
        branch = _lineage(entries, head.id)
        first = yield from self._first_with(branch, message_id)
        if first is None:
            return None
        id = str(Rewind(branch[first].id, "", message_id))
        if first + 1 < len(branch):
            source, parent = branch[first], branch[first + 1]
            old, added = yield from self._split(source.record, parent.record, message_id)
            # A turn begins with a checkpoint that only holds its input.
            holds_input = parent.record and parent.record.value(private.INPUT_CHANNEL)
            start = branch[first + 2] if holds_input and first + 2 < len(branch) else parent
            if not (old is None or added or start.writes):
                id = start.id
        return config_of(self.thread.id, ROOT, id)

    def base_of(self, rewind: Rewind) -> Steps[tuple[Entry, Entry | None]]:
        """A rewind's source, and the checkpoint that gives it all but its messages."""
        source = yield from self.thread.entry(ROOT, rewind.source_id)
        if not (source and source.record):
            raise missing(self.thread.id, rewind.source_id)
        if not source.record.parent_id:
            return source, None
        parent = yield from self.thread.entry(ROOT, source.record.parent_id)
        if not (parent and parent.visible):  # so the other keys keep their later values
            return source, source
        is_empty = not parent.visible.parent_id and parent.visible.value(private.INPUT_CHANNEL)
        return source, None if is_empty else parent

    def delta_history(
        self, rewind: Rewind, channels: Sequence[str]
    ) -> Steps[Mapping[str, DeltaChannelHistory]]:
        """What the other delta channels will replay once the rewind is stored."""
        _, base = yield from self.base_of(rewind)
        parent_id = yield from self._parent_id(base)
        child = base.record._replace(parent_id=parent_id) if base and base.record else None
        return (yield from delta_history(self.codec, self.thread, ROOT, child, channels))

    def request(self, rewind: Rewind) -> Steps[PutRequest]:
        """The put that stores a rewind."""
        codec, thread, key = self
        source, base = yield from self.base_of(rewind)
        parent = base.record if base and base is not source else None
        old, added = yield from self._split(source.record, parent, rewind.message_id)
        head = (yield from as_tuple(codec, thread, ROOT, base)) if base else None
        before = yield from channel.stored(codec, thread, base and base.record, key)
        is_finished = old is None or bool(added) or base is source
        put = channel.with_messages(thread, key, before, (old or []) + added, head, is_finished)
        put.checkpoint["id"] = rewind.own_id
        put.metadata[REPLACES] = rewind.message_id
        return put._replace(parent_id=(yield from self._parent_id(base)))

    def read(self, rewind: Rewind) -> Steps[CheckpointTuple | None]:
        source = yield from self.thread.find(ROOT, rewind.source_id)
        if source is None:
            return None
        rewind, thread_id = rewind._replace(own_id=new_id(self.thread.id)), self.thread.id
        put = yield from self.request(rewind)
        parent = config_of(thread_id, ROOT, put.parent_id) if put.parent_id else None
        config = config_of(thread_id, ROOT, str(rewind))
        return CheckpointTuple(config, put.checkpoint, cast(Any, put.metadata), parent, [])

    def _parent_id(self, base: Entry | None) -> Steps[str | None]:
        """A child of `base` would replay its writes, so a rewind is its sibling where it can be."""
        id = base.record.parent_id if base and base.record else None
        parent = (yield from self.thread.entry(ROOT, id)) if id else None
        return base.id if base and id and not (parent and parent.visible) else id

    def _split(
        self, source: Record | None, parent: Record | None, message_id: str
    ) -> Steps[tuple[list[Any] | None, list[Any]]]:
        """The parent's messages if they serve, and those that `source` adds ahead of this one."""
        old = yield from channel.stored(self.codec, self.thread, parent, self.key)
        new = yield from channel.stored(self.codec, self.thread, source, self.key)
        known, keys = {*self._keys(old)}, self._keys(new)
        if message_id not in keys:
            raise ValueError(f"thread {self.thread.id!r} has no message {message_id!r} there")
        if any(key.startswith(NO_ID) for key in known.difference(keys)):
            return None, new[: keys.index(message_id)]  # a snapshot has given them other ids
        return old, [new[n] for n in range(keys.index(message_id)) if keys[n] not in known]

    def _first_with(self, branch: list[Entry], message_id: str) -> Steps[int | None]:
        """The index of the oldest entry that has the message. It may have been trimmed since."""
        may_have = self._may_have(message_id)
        for low in range(len(branch)):
            if (yield from may_have(branch[low : low + 2])) and (
                yield from self._has(branch[low], message_id)
            ):
                break
        else:
            return None
        high = len(branch)
        while high - low > 1:
            middle = (low + high) // 2
            found = yield from self._has(branch[middle], message_id)
            low, high = (middle, high) if found else (low, middle)
        return low

    def _has(self, entry: Entry, message_id: str) -> Steps[bool]:
        messages = yield from channel.stored(self.codec, self.thread, entry.record, self.key)
        if message_id.startswith(NO_ID):
            return message_id in self._keys(messages)
        return message_id in map(id_of, messages)

    def _keys(self, messages: list[Any]) -> list[str]:
        return [item.key for item in as_items(messages, self.codec.objects)]

    def _may_have(self, message_id: str) -> Callable[[list[Entry]], Steps[bool]]:
        """Looks at bytes only, as decoding every checkpoint of a long thread would take minutes."""
        is_in, later_size = self.codec.finder(message_id), 0

        def may_have(entries: list[Entry]) -> Steps[bool]:
            nonlocal later_size
            entry, *parents = entries
            value = entry.record and entry.record.value(self.key)
            if message_id.startswith(NO_ID):  # such messages can only be added to, or all replaced
                size, is_first = value.size if value else 0, not later_size
                is_longer, later_size = size > later_size, size or 1
                return is_first or is_longer
            if not (value or parents):
                return True
            values = [value] if value else [batch.payload for batch in parents[0].writes]
            yield from self.thread.load(values, self.codec.cipher)
            return any(map(is_in, values))

        return may_have


def _lineage(entries: list[Entry], id: str | None) -> list[Entry]:
    """A checkpoint and its visible ancestors. Both lists have the newest first."""
    branch = []
    for entry in entries:
        if entry.id == id and entry.visible:
            branch.append(entry)
            id = entry.visible.parent_id
    return branch
