"""Counting the bytes that an object keeps alive."""

import gc
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType


def held_by(root):
    seen, due, size = set(), [root], 0
    gc.collect()
    while due:
        item = due.pop()
        if id(item) in seen or isinstance(
            item, type | ModuleType | FunctionType | BuiltinFunctionType
        ):
            continue
        seen.add(id(item))
        size += sys.getsizeof(item)
        due += gc.get_referents(item)
        if isinstance(item, dict):
            due += item  # a dict does not report keys that are all strings
    return size
