"""The time zones of dateutil and pytz, which many clients put into the times that they return."""

from __future__ import annotations

import importlib
import re
from typing import Any

_KEY = re.compile(r"[\w+-]+(/[\w+-]+)*")


def is_zone(kind: type) -> bool:
    if kind.__module__.partition(".")[0] == "pytz":
        return hasattr(kind, "utcoffset")
    names = ("tzutc", "tzlocal", "tzoffset", "tzfile")
    return kind.__module__.startswith("dateutil.") and kind.__name__ in names


def parts(zone: Any) -> list[Any]:
    name = type(zone).__name__
    if type(zone).__module__.startswith("pytz"):
        return ["FixedOffset" if name == "_FixedOffset" else "pytz", *zone.__reduce__()[1]]
    if name == "tzoffset":
        return [name, zone.tzname(None), zone.utcoffset(None)]
    if name != "tzfile":
        return [name]
    key = repr(zone).split("'")[1].rpartition("zoneinfo/")[2]
    if not _KEY.fullmatch(key):
        raise ValueError("has no key")
    return [name, key]


def build(given: list[Any]) -> Any:
    name, *arguments = given
    if name in ("pytz", "FixedOffset"):
        pytz = importlib.import_module("pytz")
        make = pytz.FixedOffset if name == "FixedOffset" else pytz.tzinfo.unpickler
        return make(*arguments) if arguments else pytz.utc
    tz = importlib.import_module("dateutil.tz")
    if name == "tzfile":
        zone = tz.gettz(*arguments) if _KEY.fullmatch(*arguments) else None
        if zone is None:
            raise ValueError("this machine lacks the time zone")
        return zone
    return {"tzutc": tz.tzutc, "tzlocal": tz.tzlocal, "tzoffset": tz.tzoffset}[name](*arguments)
