"""Converts text that a person types to the type of the field that it goes into."""

import re
from collections.abc import Iterator
from contextlib import suppress

from handrail.core.model.events import Request
from handrail.core.model.flow import AgentStep, Flow, ToolStep
from handrail.core.model.state import TaskState
from handrail.util.json import Json, JsonObject, as_text, parse
from handrail.util.json_schema import Schema

# Maps the full-width characters that Chinese input methods produce to ASCII.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3002: ".", 0x2212: "-"}
_NUMBER = re.compile(r"\+?(-?)0{0,40}([0-9]{1,40})(?:\.0+|(\.[0-9]{1,40}))?")
_BOOLEANS = dict.fromkeys(("yes", "y", "true", "是", "是的", "对"), True)
_BOOLEANS |= dict.fromkeys(("no", "n", "false", "否", "不是", "不"), False)
_SCHEMA_TYPES = {str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}}
_SCHEMA_TYPES |= {float: {"integer", "number"}, dict: {"object"}, list: {"array"}}
_MAX_SCHEMA_DEPTH = 8  # A limit is needed because a schema may refer to itself.


def result_schema(flow: Flow, task: TaskState, request: Request) -> JsonObject | None:
    """Returns the schema of the request's answer or result, or None if any value will do."""
    if (into := _target_field(flow, task, request)) is None:
        return {"type": "string"} if request.kind == "question" else None
    schema: JsonObject = flow.fields.get(into, {})
    return schema | {"$defs": flow.state.get("$defs", {})} if "$ref" in as_text(schema) else schema


def _target_field(flow: Flow, task: TaskState, request: Request) -> str | None:
    """Returns the name of the state field that takes the request's answer or result, if any."""
    call = task.calls[request.call] if request.call else None
    if call and call.role == "undo":
        # The person supplies the result of the write being undone, which an earlier step made.
        made_in = (visit for visit in task.visits if call.id.startswith(f"{visit.path}/"))
        step = next((flow.steps[visit.step] for visit in made_in), None)
        return step.into if isinstance(step, ToolStep) else None
    step = flow.steps[task.visit.step]
    if isinstance(step, AgentStep):
        # The result of an agent's call goes to the model. Only its final answer goes to the field.
        return step.into if call is None or call.settled else None
    return step.into


def readings(typed: str) -> Iterator[Json]:
    """Yields each value that the text can mean.

    The string comes before the number, so that `007` keeps its zeros in a field that accepts both.
    """
    typed = typed.strip()
    with suppress(ValueError):
        if typed.startswith(("{", "[")):
            yield parse(typed)
    yield typed
    ascii_text = typed.translate(_TO_ASCII).lower()
    if number := _NUMBER.fullmatch(ascii_text):
        yield parse("".join(number.groups("")))
    if ascii_text in _BOOLEANS:
        yield _BOOLEANS[ascii_text]


class Expected:
    """Describes the values that a field accepts.

    A field without a schema accepts text, a JSON object or a JSON list.
    """

    def __init__(self, schema: JsonObject | None) -> None:
        self._root = schema or {}
        options = list(self._alternatives(self._root))
        listed = [[o["const"]] if "const" in o else o.get("enum", []) for o in options]
        self.choices: list[str] = []
        if all(listed):  # There is a fixed choice only if every alternative lists its values.
            self.choices = [as_text(c) for values in listed for c in values if c is not None]
        self.types = {name for option in options for name in _types(option)} - {"null"}

    @property
    def kind(self) -> str:
        """Returns the kind of input to ask for, which picks a form's control and its hint."""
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
        """Returns the first of `readings(typed)` that fits the schema, or raises ValueError."""
        schema = Schema(self._root)
        best_error = None
        for value in readings(typed):
            if (error := schema.problem(value)) is None:
                return value
            # The error for a reading of the right type is the most helpful.
            if best_error is None or not self.types.isdisjoint(_SCHEMA_TYPES[type(value)]):
                best_error = error
        raise ValueError(best_error)

    def _alternatives(self, schema: JsonObject, depth: int = 0) -> Iterator[JsonObject]:
        """Yields the alternatives of a schema other than null, with references followed."""
        parts = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
        if "$ref" in schema:
            parts = [self._root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})]
        if parts and depth < _MAX_SCHEMA_DEPTH:
            for part in parts:
                yield from self._alternatives(part, depth + 1)
        elif schema.get("type") != "null":
            yield schema


def _types(schema: JsonObject) -> list[str]:
    declared = schema.get("type", [])
    return [declared] if isinstance(declared, str) else declared
