"""The entries of a namespace, read again only when its header says that they have changed."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from langgraph_nappai.backends.cassandra.connection.database import Database, Rows, about_tombstones
from langgraph_nappai.core.errors import StorageError
from langgraph_nappai.core.steps import Steps, together
from langgraph_nappai.store import cleaning, directory, header
from langgraph_nappai.store.cache import Cache
from langgraph_nappai.store.records import ITEM, Entry, Namespace
from langgraph_nappai.store.table import Partition

logger = logging.getLogger(__name__)

# A writer that dies after its write may leave the token as it was. This bounds the harm.
_LONGEST_CACHED = 300_000_000  # microseconds
_IDLE = 60_000_000  # an empty namespace leaves the directory when it has not been written so long
_ENTRY_BYTES = 500  # in RAM, without its key
_WIDTH = 32


@dataclass(slots=True)
class Listing:
    namespace: Namespace
    entries: list[Entry]  # last updated first
    token: bytes | None = None
    valid_until: int = 0
    vectors: int = 0
    stored: int = 0  # entries, with those that have expired and are not yet dropped
    identity: object = field(default_factory=object)  # tells what was derived from this listing

    @property
    def nbytes(self) -> int:
        return sum(_ENTRY_BYTES + len(entry.key) for entry in self.entries)


def recency(entry: Entry) -> tuple[int, Namespace, str]:
    """Sorts the last updated first, with ties in a fixed order."""
    return -entry.updated, entry.namespace, entry.key


class Listings:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache

    def under(self, prefix: Namespace, most_vectors: int | None) -> Steps[list[Listing]]:
        """The listings that are not empty, sorted by namespace."""
        count = _counter(most_vectors)

        def counted(namespace: Namespace) -> Steps[Listing]:
            listing = yield from self._listing(namespace, namespace != prefix, most_vectors)
            count(listing.vectors)
            return listing

        own, names = yield from together([counted(prefix), directory.below(self._database, prefix)])
        others = yield from together(map(counted, names), _WIDTH)
        return [listing for listing in (own, *others) if listing.entries]

    def has_items(self, namespace: Namespace, in_directory: bool) -> Steps[bool]:
        try:
            rows = yield from Partition(self._database, namespace).first(ITEM)
        except StorageError as error:
            if not about_tombstones(error):
                raise
            rows = []
        now = yield from self._database.server_time()
        if any(Entry.decode(namespace, *row).is_live(now) for row in rows):
            return True
        return bool((yield from self._listing(namespace, in_directory, None)).entries)

    def _listing(
        self, namespace: Namespace, in_directory: bool, most_vectors: int | None
    ) -> Steps[Listing]:
        partition = Partition(self._database, namespace)
        found = yield from header.read(partition)
        now = yield from self._database.server_time()
        listing: Listing | None = self._cache.get(("listing", namespace))
        if found.token is None:
            listing = Listing(namespace, [])
        elif listing is None or listing.token != found.token or listing.valid_until <= now:
            listing = yield from self._cache.load_once(
                (namespace, found.token, most_vectors), self._load(partition, found, most_vectors)
            )
        if not listing.stored and (in_directory or found.token) and found.written < now - _IDLE:
            yield from _try(cleaning.compact(partition, found))
        return listing

    def _load(
        self, partition: Partition, found: header.Header, most_vectors: int | None
    ) -> Steps[Listing]:
        namespace, count = partition.namespace, _counter(most_vectors)
        now = yield from self._database.server_time()
        entries: list[Entry] = []
        stored = 0

        def visit(rows: Rows) -> None:
            nonlocal stored
            stored += len(rows)
            page = [one for row in rows if (one := Entry.decode(namespace, *row)).is_live(now)]
            count(sum(entry.vectors for entry in page))
            entries.extend(page)

        dead = yield from partition.scan(ITEM, visit)
        if dead > 4 * (stored + 1):  # compacting leaves two for each entry
            yield from _try(cleaning.compact(partition, found))
        entries.sort(key=recency)
        valid_until = min([now + _LONGEST_CACHED, *(one.expires for one in entries if one.ttl)])
        vectors = sum(entry.vectors for entry in entries)
        listing = Listing(namespace, entries, found.token, valid_until, vectors, stored)
        self._cache.put(("listing", namespace), listing, listing.nbytes)
        return listing


def _counter(most_vectors: int | None) -> Callable[[int], None]:
    total = 0

    def count(vectors: int) -> None:
        nonlocal total
        total += vectors
        if most_vectors is not None and total > most_vectors:
            raise ValueError(
                f"this search would score more than {most_vectors:,} vectors: "
                "search a narrower namespace, or raise max_vectors"
            )

    return count


def _try(upkeep: Steps[None]) -> Steps[None]:
    """A read must not fail for its upkeep, as under a role that may only SELECT."""
    try:
        yield from upkeep
    except StorageError as error:
        logger.debug("a namespace of the store was not compacted: %s", error)
