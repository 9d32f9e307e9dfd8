"""Reads what a person types by the schema of the field that it goes into."""

import re
from collections.abc import Iterator
from contextlib import suppress

from handrail.core.model.events import Request
from handrail.core.model.flow import AgentStep, Flow, ToolStep
from handrail.core.model.state import TaskState
from handrail.util.json import Json, JsonObject, as_text, parse
from handrail.util.json_schema import Schema

_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3002: ".", 0x2212: "-"}
_NUMBER = re.compile(r"\+?(-?)0{0,40}([0-9]{1,40})(?:\.0+|(\.[0-9]{1,40}))?")
_BOOLEANS = dict.fromkeys(("yes", "y", "true", "是", "是的", "对"), True)
_BOOLEANS |= dict.fromkeys(("no", "n", "false", "否", "不是", "不"), False)
_TYPES = {str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}}
_TYPES |= {float: {"integer", "number"}, dict: {"object"}, list: {"array"}}
_DEEPEST = 8  # A schema may refer to itself.


def result_schema(flow: Flow, task: TaskState, request: Request) -> JsonObject | None:
    """Return the schema of the request's answer or result, or None if no field takes that."""
    if (into := _into(flow, task, request)) is None:
        return {"type": "string"} if request.kind == "question" else None
    schema: JsonObject = flow.fields.get(into, {})
    return schema | {"$defs": flow.state.get("$defs", {})} if "$ref" in as_text(schema) else schema


def _into(flow: Flow, task: TaskState, request: Request) -> str | None:
    call = task.calls[request.call] if request.call else None
    if call and call.role == "undo":  # It takes the result of a write in an earlier step.
        made_in = (visit for visit in task.visits if call.id.startswith(f"{visit.path}/"))
        step = next((flow.steps[visit.step] for visit in made_in), None)
        return step.into if isinstance(step, ToolStep) else None
    step = flow.steps[task.visit.step]
    if isinstance(step, AgentStep):  # The model gets a call's result, and the field its answer.
        return step.into if call is None or call.settled else None
    return step.into


def readings(typed: str) -> Iterator[Json]:
    """Yield each value that the text can mean. Text comes before a number, which loses digits."""
    typed = typed.strip()
    with suppress(ValueError):
        if typed.startswith(("{", "[")):
            yield parse(typed)
    yield typed
    narrow = typed.translate(_NARROW).lower()
    if number := _NUMBER.fullmatch(narrow):
        yield parse("".join(number.groups("")))
    if narrow in _BOOLEANS:
        yield _BOOLEANS[narrow]


class Expected:
    """What a field takes. With no schema it takes text, or a JSON object or list."""

    def __init__(self, schema: JsonObject | None) -> None:
        self._root = schema or {}
        options = list(self._options(self._root))
        listed = [[o["const"]] if "const" in o else o.get("enum", []) for o in options]
        self.choices = [
            as_text(c) for some in listed for c in some if c is not None and all(listed)
        ]
        self.types = {name for option in options for name in _types(option)} - {"null"}

    @property
    def kind(self) -> str:
        if self.choices:
            return "choice"
        if self.types and self.types <= {"integer", "number"}:
            return "number"
        if self.types == {"boolean"}:
            return "boolean"
        if self.types and self.types <= {"object", "array"}:
            return "json"
        return "text" if self.types else "any"

    def read(self, typed: str) -> Json:
        """Return the first reading that fits the schema. Raises ValueError if none does."""
        schema, fault = Schema(self._root), None
        for value in readings(typed):
            if (why := schema.fault(value)) is None:
                return value
            if fault is None or not self.types.isdisjoint(_TYPES[type(value)]):
                fault = why
        raise ValueError(fault)

    def _options(self, schema: JsonObject, depth: int = 0) -> Iterator[JsonObject]:
        """Yield the alternatives of a schema other than null, with references followed."""
        parts = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
        if "$ref" in schema:
            parts = [self._root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})]
        if parts and depth < _DEEPEST:
            for part in parts:
                yield from self._options(part, depth + 1)
        elif schema.get("type") != "null":
            yield schema


def _types(schema: JsonObject) -> list[str]:
    declared = schema.get("type", [])
    return [declared] if isinstance(declared, str) else declared
