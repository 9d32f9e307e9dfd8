"""A form made from a tool's schema.

Only what a person changed is taken from the form. The rest comes from the journal, so a masked
value survives the editing of its neighbours without ever having reached the browser.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, TypeAlias

from referencing import Registry
from referencing.jsonschema import DRAFT202012

from handrail.api.messages import Refusal
from handrail.core.drivers.agent import pinned
from handrail.core.masking import Mask
from handrail.core.model import graph
from handrail.core.model.flow import AgentStep, Flow
from handrail.core.model.state import TaskState
from handrail.intervention.console.i18n import Translator, as_json, legible
from handrail.util.json import Json, JsonObject, encode, parse

Path: TypeAlias = tuple[str | int, ...]
Widget: TypeAlias = Literal["group", "text", "number", "choice", "json"]

_ABSENT = object()
_MOST_PARTS = 50  # A larger list or object is edited as JSON.
_DEEPEST_BLANK = 2  # A schema may refer to itself.
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {dict: "object", list: "array"}


@dataclass(frozen=True)
class Field:
    path: Path
    widget: Widget
    about: str
    is_new: bool
    text: str = ""
    masked: str | None = None  # What stands for a value that the form leaves blank.
    choices: list[str] = field(default_factory=list)
    parts: list["Field"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return as_json(self.path).replace("\n", "")

    @property
    def is_removable(self) -> bool:
        return isinstance(self.path[-1], int) and not self.is_new


class Editor:
    """For the arguments of the task's open request. Without fields if none can be changed."""

    def __init__(self, flow: Flow, task: TaskState) -> None:
        self.fields: list[Field] = []
        request = task.request
        if not (request and request.call and request.kind in ("approval", "failure")):
            return
        call, step = task.calls[request.call], flow.steps[task.visit.step]
        if call.role != "tool" or call.tool not in flow.tools:
            return
        tool = flow.tools[call.tool]
        if isinstance(step, AgentStep):
            declared = (*tool.parameters.get("properties", ()), *call.arguments)
            allowed = set(declared if tool.modifiable is None else tool.modifiable)
            allowed -= set(pinned(flow, step.agent, call.tool))
            self.target, self._params = call.id, {n: n for n in declared if n in allowed}
        else:  # A workflow's arguments are changed through the state fields that they come from.
            args = next((use.args for use in graph.uses(step) if use.tool == call.tool), {})
            self.target = task.visit.step
            self._params = {name: args[name] for name in args if args[name] in flow.modifiable}
        self._arguments = call.arguments
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(tool.parameters))
        shown = Mask.of(task).hide_as("arguments", call.arguments)
        schemas = self._plain(tool.parameters).get("properties", {})
        self.fields = [
            self._field((name,), schemas.get(name), call.arguments.get(name, _ABSENT), shown, 0)
            for name in self._params
        ]

    def changes(self, form: Mapping[str, str], _: Translator) -> JsonObject:
        """The `new_params` of a modify. Raises Refusal."""
        if not self.fields:
            return {}
        edited = deepcopy(self._arguments)
        # From the end, so that a removal shifts no item that is still to come.
        for one in reversed(list(_all(self.fields))):
            typed = form.get(one.name, one.text)
            if f"remove{one.name}" in form and one.is_removable:
                del _holder(edited, one.path)[one.path[-1]]
            elif one.widget != "group" and typed != one.text:
                _put(_holder(edited, one.path), one.path[-1], _read(one, typed, _))
        return {
            param: edited[name]
            for name, param in self._params.items()
            if name in edited
            and (
                name not in self._arguments or encode(edited[name]) != encode(self._arguments[name])
            )
        }

    def _field(self, path: Path, given: Json, value: Json, around: Json, blanks: int) -> Field:
        """`around` is the masked form of the list or object that holds the value."""
        schema, is_new = self._plain(given), value is _ABSENT
        shown = value if is_new else around[path[-1]]
        about, kind = str(schema.get("description", "")), _kind(schema, value)
        blanks += is_new
        parts = _parts(schema, kind, value)
        is_whole = is_new or (type(shown) is type(value) and len(parts) <= _MOST_PARTS)
        if parts and is_whole and blanks <= _DEEPEST_BLANK:
            fields = [self._field((*path, key), s, v, shown, blanks) for key, s, v in parts]
            return Field(path, "group", about, is_new, parts=fields)
        choices = schema.get("enum") or ([True, False] if kind == "boolean" else [])
        is_text = kind == "string" and not (isinstance(value, str) and legible(value) != value)
        widget: Widget = "number" if kind in ("integer", "number") else "json"
        widget = "choice" if choices else "text" if is_text else widget
        options = [as_json(choice) for choice in choices]
        if is_new or (value is None and widget == "text"):
            return Field(path, widget, about, is_new, choices=options)
        text = shown if widget == "text" else as_json(shown)
        if shown != value:
            return Field(path, widget, about, False, masked=text, choices=options)
        return Field(path, widget, about, False, text, choices=options)

    def _plain(self, schema: Json, depth: int = 0) -> JsonObject:
        """Follows references, and sees through "this or null"."""
        if not isinstance(schema, dict) or depth > 8:
            return {}
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
        options = [option for option in options if option != {"type": "null"}]
        if "$ref" in schema:
            options = [self._resolver.lookup(schema["$ref"]).contents]
        return self._plain(options[0], depth + 1) | schema if len(options) == 1 else schema


def _kind(schema: JsonObject, value: Json) -> str | None:
    declared = schema.get("type", [])
    kinds = [declared] if isinstance(declared, str) else [k for k in declared if k != "null"]
    present = _TYPES.get(type(value))
    if len(kinds) != 1:
        return present
    # A model may have given a value of the wrong type, which only JSON can show.
    return kinds[0] if present in (None, kinds[0]) or kinds[0] in ("integer", "number") else None


def _parts(schema: JsonObject, kind: str | None, value: Json) -> list[tuple[str | int, Json, Json]]:
    """The key, schema and value of each. A list ends with a blank item, for adding one."""
    if kind == "object" and value is not None:
        known, given = schema.get("properties", {}), {} if value is _ABSENT else value
        return [(key, known.get(key), given.get(key, _ABSENT)) for key in known | given]
    if kind == "array" and value is not None:
        items = [_ABSENT] if value is _ABSENT else [*value, _ABSENT]
        return [(index, schema.get("items"), item) for index, item in enumerate(items)]
    return []


def _all(fields: list[Field]) -> Iterator[Field]:
    for one in fields:
        yield one
        yield from _all(one.parts)


def _holder(root: Json, path: Path) -> Json:
    """The list or object that holds the end of the path, made if it is not there yet."""
    for key, following in pairwise(path):
        if key not in (range(len(root)) if isinstance(root, list) else root):
            _put(root, key, [] if isinstance(following, int) else {})
        root = root[key]
    return root


def _put(holder: Json, key: str | int, value: Json) -> None:
    if isinstance(holder, list) and key == len(holder):
        holder.append(value)
    else:
        holder[key] = value


def _read(one: Field, typed: str, _: Translator) -> Json:
    label = ".".join(map(str, one.path))
    if one.masked is not None and "****" in typed:
        raise Refusal("invalid", _("{field} has a masked part. Type the whole value.", field=label))
    try:
        return typed if one.widget == "text" else parse(typed.strip() or "null")
    except ValueError:
        if one.widget == "number":
            raise Refusal("invalid", _("{field} must be a number.", field=label)) from None
        detail = _("{field} is not JSON. Text needs its double quotes.", field=label)
        raise Refusal("invalid", detail) from None
