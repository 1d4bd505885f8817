"""Checking an answer before a graph gets it, by the question's schema or LangChain's shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from langgraph_nappai.core.paths import subscript

DECISIONS = ("approve", "edit", "reject", "respond")
_TEXT = {"type": "string"}
# LangGraph checks these with pydantic, but only once the node runs.
_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID}


class UnfitError(ValueError):
    def __init__(self, name: str, keys: Sequence[Any], cause: str) -> None:
        super().__init__(
            f"{name}{''.join(map(subscript, keys))} does not fit the question: {cause}"
        )
        self.keys, self.cause = keys, cause


class ToolCallToApprove(NamedTuple):
    name: str
    args: Mapping[str, Any]
    description: str
    decisions: list[str]  # those that are allowed
    args_schema: Any = None


def is_batched(question: Any) -> bool:
    """Whether one answer has a list of decisions, and not a single one."""
    value = question.value
    fields = value if isinstance(value, Mapping) else {}
    requests, configs = fields.get("action_requests"), fields.get("review_configs")
    if not (isinstance(requests, list) and isinstance(configs, list) and requests):
        return False
    return all(map(_is_call, requests)) and all(isinstance(one, Mapping) for one in configs)


def calls_in(question: Any) -> list[ToolCallToApprove]:
    """The calls of either of LangChain's shapes of approval. Any other question has none."""
    value = question.value
    if is_batched(question):
        configs = {str(one.get("action_name")): one for one in value["review_configs"]}
        return [
            _call(one, config.get("allowed_decisions"), config.get("args_schema"))
            for one in value["action_requests"]
            for config in [configs.get(str(one["name"]), {})]
        ]
    if _is_call(value) and value.get("type") == "tool_approval":
        schema = schema_of(question) or {}
        kinds = (
            one.get("properties", {}).get("type", {})
            for one in (schema, *schema.get("$defs", {}).values())
        )
        return [_call(value, [kind["const"] for kind in kinds if kind.get("const") in DECISIONS])]
    return []


def schema_of(question: Any) -> dict[str, Any] | None:
    schema = getattr(question, "response_schema", None)
    return schema if isinstance(schema, dict) else None


def decided(question: Any, answer: Any) -> list[tuple[ToolCallToApprove, Any]]:
    """Each call with its decision, for an answer that fits."""
    decisions = answer["decisions"] if is_batched(question) else [answer]
    return list(zip(calls_in(question), decisions, strict=False))


def about_one(question: Any, index: int) -> Any:
    """The question's value, with only one of its calls."""
    value = question.value
    is_several = is_batched(question)
    return {**value, "action_requests": [value["action_requests"][index]]} if is_several else value


def check(question: Any, answer: Any, tool_schemas: Mapping[str, Any]) -> None:
    """Raise `ValueError` if the answer does not fit."""
    name = "answer"
    calls = [
        call._replace(args_schema=call.args_schema or tool_schemas.get(call.name))
        for call in calls_in(question)
    ]
    if is_batched(question):
        decisions = answer.get("decisions") if isinstance(answer, Mapping) else None
        if not isinstance(decisions, list | tuple) or len(decisions) != len(calls):
            raise ValueError(
                f'the answer must be {{"decisions": [...]}} with {len(calls)}, one for each call'
            )
        for index, (call, decision) in enumerate(zip(calls, decisions, strict=True)):
            _check_decision(call, decision, f'answer["decisions"][{index}]')
    elif calls:
        _check_decision(calls[0], answer, name)
    if schema := schema_of(question):
        _validate(answer, schema, name)


def _is_call(value: Any) -> bool:
    return isinstance(value, Mapping) and "name" in value and isinstance(value.get("args"), Mapping)


def _call(request: Any, allowed: Any, args_schema: Any = None) -> ToolCallToApprove:
    is_limited = isinstance(allowed, list | tuple) and allowed
    decisions = [one for one in DECISIONS if not is_limited or one in allowed]
    description = str(request.get("description") or "")
    return ToolCallToApprove(
        str(request["name"]), request["args"], description, decisions, args_schema
    )


def _check_decision(call: ToolCallToApprove, decision: Any, name: str) -> None:
    action = {
        "required": ["name", "args"],
        "properties": {"name": _TEXT, "args": {"type": "object"}},
    }
    needs = {"edit": ["edited_action"], "respond": ["message"]}
    kind = decision.get("type") if isinstance(decision, Mapping) else None
    schema = {
        "type": "object",
        "required": ["type", *needs.get(str(kind), ())],
        "properties": {
            "type": {"enum": call.decisions},
            "message": {"type": ["string", "null"]} if kind == "reject" else _TEXT,
            "edited_action": {"type": "object", **action},
        },
    }
    _validate(decision, schema, name)
    if kind == "edit" and call.args_schema and decision["edited_action"]["name"] == call.name:
        _validate(
            decision["edited_action"]["args"], call.args_schema, f'{name}["edited_action"]["args"]'
        )


def _validate(value: Any, schema: Any, name: str) -> None:
    # These take a tenth of a second to import, and most programs never answer.
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from referencing import Registry

    formats = FormatChecker(())
    for format, kind in _FORMATS.items():
        formats.checks(format, ValueError)(partial(_parses, kind))
    # With a registry, it fetches no `$ref`.
    validator = Draft202012Validator(schema, format_checker=formats, registry=Registry())
    if error := best_match(validator.iter_errors(to_jsonable_python(value, fallback=repr))):
        # Of the alternatives of a union, the one that fits furthest says the most.
        error = max(error.context or [error], key=lambda one: len(one.absolute_path))
        raise UnfitError(name, error.absolute_path, error.message[:300])


def _parses(kind: type, value: object) -> bool:
    return not isinstance(value, str) or TypeAdapter(kind).validate_python(value) is not None
