"""A question as a form, and the form as an answer."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langgraph_nappai.core import inputs
from langgraph_nappai.core.secrets import MASK
from langgraph_nappai.operating import agents, answers
from langgraph_nappai.operating.agents import Graph
from langgraph_nappai.operating.showing import ABSENT, Shower

Typed = Mapping[str, str]  # a form as it was sent
_KINDS = {bool: "boolean", int: "number", float: "number", str: "string"}
_MOST_FIELDS = 50
_MEANT_AS_JSON = re.compile(r"""\{|\[\s*["'\d\[{]""")
_EXAMPLES = {"date-time": "2030-12-31 17:00", "time": "17:00", "duration": "P3D"}


@dataclass(frozen=True)
class Field:
    name: str  # in the form
    key: str  # in the answer
    label: str
    kind: str  # "string", "number", "boolean", "date", "choice", "lines", or else "json"
    text: str = ""  # what it holds at first
    original: Any = ABSENT  # what it stands for while that text is unchanged
    choices: tuple[Any, ...] = ()
    help: str = ""
    is_required: bool = False
    is_cut: bool = False

    @property
    def options(self) -> list[str]:
        return ["yes", "no"] if self.kind == "boolean" else [str(one) for one in self.choices]

    def value(self, typed: Typed) -> Any:
        text = _lines(typed.get(self.name, self.text))
        is_unchanged = text == _lines(self.text) or self.is_cut
        if self.original is not ABSENT and is_unchanged:
            return self.original
        if MASK in text and MASK in self.text:
            raise ValueError(f"{self.label} holds a hidden secret: write it out, or change nothing")
        was_given = self.original is not ABSENT and self.kind in ("number", "json")
        if not text.strip() and (self.is_required or was_given):
            raise ValueError(f"{self.label} must be filled in")
        if self.kind == "string" and (text.strip() or self.original is not ABSENT):
            return text
        if self.kind == "lines" and (text.strip() or self.original is not ABSENT):
            return [line.strip() for line in text.splitlines() if line.strip()]
        value = self._parsed(text.strip()) if text.strip() else ABSENT
        if isinstance(self.original, list | dict) and not isinstance(value, list | dict):
            raise ValueError(f"{self.label} must stay JSON, in brackets or braces")
        return value

    def _parsed(self, text: str) -> Any:
        if self.kind == "boolean":
            return inputs.flag(text, self.label)
        if self.kind == "number":
            number = inputs.number(text, self.label)
            return int(text) if text.lstrip("+-").isdecimal() else number
        if self.kind == "choice":
            return dict(zip(self.options, self.choices, strict=True)).get(text, text)
        if self.kind == "date" or text in ("NaN", "Infinity", "-Infinity"):
            return text
        try:
            return json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except (ValueError, RecursionError) as error:
            if _MEANT_AS_JSON.match(text):
                raise ValueError(f"{self.label} is not valid JSON: {error}") from None
            return text


@dataclass(frozen=True)
class CallForm:
    name: str  # the prefix of its fields
    call: answers.ToolCallToApprove
    fields: list[Field]

    def decision(self, typed: Typed) -> dict[str, Any]:
        kind = typed.get(self.name, "")
        message = _lines(typed.get(f"{self.name}.{kind}", "")).strip()
        if kind not in self.call.decisions:
            raise ValueError(f"choose what to do with {self.call.name}")
        if kind == "respond" and not message:
            raise ValueError(f"write the response that {self.call.name} should give")
        if kind == "edit":
            args = {**self.call.args, **{one.key: one.value(typed) for one in self.fields}}
            action = {"name": self.call.name, "args": _present(args)}
            return {"type": kind, "edited_action": action}
        return {"type": kind, "message": message} if message else {"type": kind}


class Form:
    def __init__(self, question: Any, shower: Shower, graph: Graph | None) -> None:
        self.question = question
        self.name = str(question.id)  # the prefix of its fields
        self._graph = graph
        self._shower = shower
        self.calls = [
            CallForm(name, call, self._arguments(name, call))
            for number, call in enumerate(answers.calls_in(question))
            for name in [f"{self.name}.call{number}"]
        ]
        self.fields = [] if self.calls else self._asked(answers.schema_of(question) or {})

    def is_filled(self, typed: Typed) -> bool:
        """Of several questions, a person may answer some."""
        return any(typed.get(one.name, "").strip() for one in (self.calls or self.fields))

    def answer(self, typed: Typed) -> Any:
        """Raise `ValueError` if it does not fit the question."""
        decisions = [one.decision(typed) for one in self.calls]
        values = _present({one.key: one.value(typed) for one in self.fields})
        if decisions:
            answer = {"decisions": decisions} if answers.is_batched(self.question) else decisions[0]
        else:
            answer = values.get("", values)
        schemas = agents.tool_schemas(self._graph, self.question) if self._graph else {}
        try:
            answers.check(self.question, answer, schemas)
        except answers.UnfitError as error:
            names = [key for key in error.keys if isinstance(key, str)]
            raise ValueError(
                f"{in_words(names[-1] if names else 'the answer')}: {error.cause}"
            ) from None
        return answer

    def _arguments(self, prefix: str, call: answers.ToolCallToApprove) -> list[Field]:
        fields = []
        for number, (key, value) in enumerate([*call.args.items()][:_MOST_FIELDS]):
            kind = _KINDS.get(type(value), "json")
            text, is_cut = self._shower.preview(value, 20_000, key)
            text = ("yes" if value else "no") if kind == "boolean" else text
            if _is_lines(value) and not is_cut:
                kind, text = "lines", self._shower.preview("\n".join(value), 20_000, key).text
            name = f"{prefix}.{number}"
            fields.append(Field(name, key, in_words(key), kind, text, value, is_cut=is_cut))
        return fields

    def _asked(self, schema: dict[str, Any]) -> list[Field]:
        whole = _resolved(schema, schema)  # a model that refers to itself is a reference
        properties = whole.get("properties", {})
        if not 0 < len(properties) <= _MOST_FIELDS:
            return [
                _field(f"{self.name}.answer", "", {**schema, "title": "Your answer"}, schema, True)
            ]
        return [
            _field(
                f"{self.name}.answer.{number}", key, one, schema, key in whole.get("required", ())
            )
            for number, (key, one) in enumerate(properties.items())
        ]


def in_words(name: object) -> str:
    words = re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])", " ", str(name)[:80]).strip()
    return words[:1].upper() + words[1:]


def _field(name: str, key: str, given: Any, root: dict[str, Any], is_required: bool) -> Field:
    given = given if isinstance(given, dict) else {}
    schema = _resolved(given, root)
    kind = {"integer": "number"}.get(str(schema.get("type")), str(schema.get("type")))
    if "enum" in schema:
        kind = "choice"
    elif schema.get("format") == "date":
        kind = "date"
    elif kind == "array" and schema.get("items") == {"type": "string"}:
        kind = "lines"
    elif kind not in _KINDS.values():
        kind = "json"
    default = given.get("default")
    example = _EXAMPLES.get(schema.get("format", ""))
    hints = [given.get("description"), example and f"Such as {example}."]
    hints += [None if default is None else f"If left empty: {default}."]
    return Field(
        name,
        key,
        str(given.get("title") or in_words(key)),
        kind,
        choices=tuple(schema.get("enum", ())),
        help=" ".join(map(str, filter(None, hints))),
        is_required=is_required,
    )


def _resolved(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Pydantic writes an optional value as a union with null, and an enum as a reference."""
    types = schema.get("type")
    union = [{**schema, "type": one} for one in types] if isinstance(types, list) else []
    parts = (one if isinstance(one, dict) else {} for one in schema.get("anyOf", union))
    others = [one for one in parts if one.get("type") != "null"]
    is_decimal = [one.get("type") for one in others] == ["number", "string"]
    schema = others[0] if len(others) == 1 or is_decimal else schema
    named: dict[str, Any] = root.get("$defs", {})
    found = named.get(schema.get("$ref", "").removeprefix("#/$defs/"), schema)
    return found if isinstance(found, dict) else {}  # `true` is a schema too


def _is_lines(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(type(one) is str and [one.strip()] == one.splitlines() for one in value)


def _lines(text: str) -> str:
    """A browser sends each kind of line end as CR LF."""
    return re.sub(r"\r\n?", "\n", text)


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not ABSENT}
