"""The header of formats 1 and 2, which had a row for each fact. The first write replaces it."""

from __future__ import annotations

import json
from collections.abc import Mapping

from langgraph_nappai.backends.stored.rows import BORN, CHILD, Ledger, Listing, Row
from langgraph_nappai.format.records import Header

KEPT = "kept"  # in place of a status: an index entry that stays when the checkpoints go
COPYING = "copying"  # hides the thread's checkpoints; with a note, it refuses runs too
_CUT, _MIRRORED, _FENCE, _LISTED, _COPIED = "cut", "mirrored", "fence", "listed", "copied"


def is_replaced(part: str) -> bool:
    return part in (COPYING, _CUT, _MIRRORED, _FENCE, _LISTED, _COPIED) or part.startswith(CHILD)


def read_header(rows: Mapping[str, Row]) -> tuple[Header, Ledger]:
    notes = {part: row.note or "" for part, row in rows.items()}
    header = Header(
        namespaces=tuple(part[1:] for part in notes if part.startswith(CHILD)),
        mirrored=notes.get(_MIRRORED, ""),
        copied=notes.get(_COPIED, ""),
        is_copying=bool(notes.get(COPYING)),
        is_legacy=True,
    )
    born = rows.get(BORN)
    ledger = Ledger(revision=notes.get(_CUT, ""), ttl=(born.life or 0) / 2 if born else 0)
    if _FENCE in notes:
        grant, _, head_id = notes[_FENCE].split(" ", 2)
        ledger = ledger._replace(fence=(int(grant), head_id))
    if _LISTED in notes:
        stamp, scopes, statuses, kept_for, metadata = json.loads(notes[_LISTED])
        kinds = statuses if kept_for is None else [*statuses, KEPT]
        ledger = ledger._replace(listing=Listing(stamp, scopes, kinds))
        header = header._replace(stamp=stamp, kept_for=kept_for, legacy_metadata=metadata)
    return header, ledger
