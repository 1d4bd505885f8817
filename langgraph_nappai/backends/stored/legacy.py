"""The header of formats 1 and 2, which had a row for each fact. The first write replaces it."""

from __future__ import annotations

import json
from collections.abc import Mapping

from langgraph_nappai.backends.stored.rows import BORN, CHILD, Ledger, Listing, Row
from langgraph_nappai.format.records import Header

KEPT = "kept"  # in place of a status: an index entry that stays when the checkpoints go
COPYING = "copying"  # hides the thread's checkpoints; with a note, it refuses runs too


def read_header(rows: Mapping[str, Row]) -> tuple[Header, Ledger]:
    notes = {part: row.note or "" for part, row in rows.items()}
    header = Header(
        namespaces=tuple(part[1:] for part in notes if part.startswith(CHILD)),
        mirrored=notes.get("mirrored", ""),
        copied=notes.get("copied", ""),
        is_copying=bool(notes.get(COPYING)),
        is_legacy=True,
    )
    born = rows.get(BORN)
    ledger = Ledger(revision=notes.get("cut", ""), ttl=(born.life or 0) / 2 if born else 0)
    if "fence" in notes:
        grant, _, head_id = notes["fence"].split(" ", 2)
        ledger = ledger._replace(fence=(int(grant), head_id))
    if "listed" in notes:
        stamp, scopes, statuses, kept_for, metadata = json.loads(notes["listed"])
        kinds = statuses if kept_for is None else [*statuses, KEPT]
        ledger = ledger._replace(listing=Listing(stamp, scopes, kinds))
        header = header._replace(stamp=stamp, kept_for=kept_for, legacy_metadata=metadata)
    return header, ledger
