"""Writes docs/api.md from the public docstrings. Run `python -m tools.api_reference`.

The page is committed, and not made while the site is built, so that it also reads as a plain file.
"""

import inspect
import re
import textwrap
from pathlib import Path

import langgraph_nappai as package
from langgraph_nappai.checkpointer import Checkpointer, Health
from langgraph_nappai.history.memory import ChatMemory

PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """# API reference

<!-- Made from the docstrings by tools/api_reference.py. -->

Import every name from `langgraph_nappai`. A *thread* is one conversation, its *transcript* is
[its messages in a chat memory](transcripts.md), and a *named state* is
[a value saved under a key](named-states.md).
Numbers may be given as text, and ids as numbers or UUIDs.

Where a heading has two names, the second is the async form, with the same arguments. Await it,
except for three: use `async with` on `alock`, and `async for` on `alist` and `asessions`.
"""
# Their subclasses have the same methods, which are described once.
BASES = {"Checkpointer": Checkpointer, "ChatMemory": ChatMemory}
TITLES = {Checkpointer: "Methods of every checkpointer", ChatMemory: "Methods of every chat memory"}
CALLED_BY_LANGGRAPH = {"get_next_version", "get_delta_channel_history", "get_transcript"}


def prose(documented):
    """A docstring, with its `Args` and `Attributes` as lists."""
    text = inspect.cleandoc(documented.__doc__ or "")
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def call(name, function):
    """How to call it. Annotations of arguments are left out, as most name private aliases."""
    signature = inspect.signature(function)
    shown = [
        one.replace(annotation=one.empty)
        for one in signature.parameters.values()
        if one.name != "self" and not one.name.startswith("_")
    ]
    returned = str(signature.return_annotation)
    arrow = "" if returned == "None" or inspect.isclass(function) else f" -> {returned}"
    text = textwrap.fill(f"{name}{inspect.Signature(shown)}{arrow}", 90, subsequent_indent="    ")
    return f"```text\n{text}\n```"


def members(cls, described):
    names = [name for name in dir(cls) if not name.startswith("_") or name == "__call__"]
    for name in names:
        member = inspect.getattr_static(cls, name)
        function = member.fget if isinstance(member, property) else getattr(cls, name, None)
        is_ours = inspect.isroutine(function) and "nappai" in str(
            getattr(function, "__module__", "")
        )
        is_async_form = name.startswith("a") and name[1:] in names
        if not is_ours or is_async_form or hasattr(described, name) or not function.__doc__:
            continue
        if name in CALLED_BY_LANGGRAPH:
            continue
        label = "memory(session_id)" if name == "__call__" else name
        yield f"### `{label}`" + (f", `a{name}`" if f"a{name}" in names else "")
        if not isinstance(member, property):
            yield call(label.partition("(")[0], function)
        yield prose(function)


def section(name, value):
    yield f"## `{name}`"
    is_made_by_users = name.endswith((*BASES, "Credential", "Store", "Middleware"))
    if inspect.isfunction(value) or is_made_by_users:
        yield call(name, value)
    yield prose(value)
    if inspect.isclass(value) and not name.endswith("Middleware"):
        base = next((one for one in BASES.values() if issubclass(value, one)), None)
        yield from members(value, base)


def render():
    public = {name: getattr(package, name) for name in package.__all__}
    public["RecentMessagesMiddleware"] = package.RecentMessagesMiddleware
    del public["acopy_threads"]
    errors = {name: public.pop(name) for name in list(public) if name.endswith("Error")}
    parts = [INTRODUCTION.strip()]
    for suffix, base in BASES.items():
        for name in [name for name in public if name.endswith(suffix)]:
            parts += section(name, public.pop(name))
        parts += [f"## {TITLES[base]}", *members(base, None)]
    for name, value in sorted((public | {"Health": Health}).items()):
        parts += section(name, value)
    parts += ["## Errors", "\n".join(f"- `{name}`: {prose(one)}" for name, one in errors.items())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
