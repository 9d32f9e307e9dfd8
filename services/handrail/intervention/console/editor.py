"""Builds the form for editing a call's arguments from the tool's schema, and reads it back.

Only the values that a person changed are taken from the form, and the rest come from the journal.
So a sensitive value never has to reach the browser, and is kept when other values are edited.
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
_MAX_GROUP_SIZE = 50  # A larger list or object is edited as JSON.
# Groups that have no value yet are nested at most this deep, because a schema may refer to itself.
_MAX_BLANK_DEPTH = 2
_MAX_SCHEMA_DEPTH = 8
_SCHEMA_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_SCHEMA_TYPES |= {dict: "object", list: "array"}


@dataclass(frozen=True)
class Field:
    """Describes one control of the form, or a group of controls for a list or an object."""

    path: Path
    widget: Widget
    description: str
    is_new: bool  # The arguments have no value here yet.
    text: str = ""
    masked: str | None = None  # The placeholder for a sensitive value, whose control is blank.
    choices: list[str] = field(default_factory=list)
    parts: list["Field"] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Returns the control's name in the form, which is its path as JSON."""
        return as_json(self.path).replace("\n", "")

    @property
    def is_removable(self) -> bool:
        return isinstance(self.path[-1], int) and not self.is_new


class Editor:
    """Edits the arguments of the task's open request. `fields` is empty if none can be changed."""

    def __init__(self, flow: Flow, task: TaskState) -> None:
        self.fields: list[Field] = []
        request = task.request
        if not (request and request.call and request.kind in ("approval", "failure")):
            return
        call = task.calls[request.call]
        step = flow.steps[task.visit.step]
        if call.role != "tool" or call.tool not in flow.tools:
            return
        tool = flow.tools[call.tool]
        # `_params` maps each editable argument to its name in a modify's `new_params`.
        if isinstance(step, AgentStep):
            declared = (*tool.parameters.get("properties", ()), *call.arguments)
            allowed = set(declared if tool.modifiable is None else tool.modifiable)
            allowed -= set(pinned(flow, step.agent, call.tool))
            self.target = call.id
            self._params = {name: name for name in declared if name in allowed}
        else:  # A workflow's arguments are changed through the state fields that they come from.
            args = next((use.args for use in graph.uses(step) if use.tool == call.tool), {})
            self.target = task.visit.step
            self._params = {name: args[name] for name in args if args[name] in flow.modifiable}
        self._arguments = call.arguments
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(tool.parameters))
        masked = Mask.of(task).hide_as("arguments", call.arguments)
        schemas = self._resolve(tool.parameters).get("properties", {})
        self.fields = [
            self._field((name,), schemas.get(name), call.arguments.get(name, _ABSENT), masked, 0)
            for name in self._params
        ]

    def changes(self, form: Mapping[str, str], _: Translator) -> JsonObject:
        """Returns what the form changed, as the `new_params` of a modify. Raises Refusal."""
        if not self.fields:
            return {}
        edited = deepcopy(self._arguments)
        # Go backwards, so that removing a list item does not shift those that are still to edit.
        for control in reversed(list(_flatten(self.fields))):
            typed = form.get(control.name, control.text)
            if f"remove{control.name}" in form and control.is_removable:
                del _container(edited, control.path)[control.path[-1]]
            elif control.widget != "group" and typed != control.text:
                container = _container(edited, control.path)
                _put(container, control.path[-1], _parse_field(control, typed, _))
        return {
            param: edited[name]
            for name, param in self._params.items()
            if name in edited
            and (
                name not in self._arguments or encode(edited[name]) != encode(self._arguments[name])
            )
        }

    def _field(
        self, path: Path, raw_schema: Json, value: Json, masked_parent: Json, blank_depth: int
    ) -> Field:
        """Builds the field for one value.

        `masked_parent` is the masked list or object that holds the value. `blank_depth` counts the
        enclosing groups that have no value yet.
        """
        schema = self._resolve(raw_schema)
        is_new = value is _ABSENT
        masked = value if is_new else masked_parent[path[-1]]
        description = str(schema.get("description", ""))
        kind = _schema_type(schema, value)
        blank_depth += is_new
        parts = _parts(schema, kind, value)
        # A list or object that is masked as a whole has become a string, and cannot be a group.
        can_be_group = is_new or (type(masked) is type(value) and len(parts) <= _MAX_GROUP_SIZE)
        if parts and can_be_group and blank_depth <= _MAX_BLANK_DEPTH:
            fields = [self._field((*path, key), s, v, masked, blank_depth) for key, s, v in parts]
            return Field(path, "group", description, is_new, parts=fields)
        choices = schema.get("enum") or ([True, False] if kind == "boolean" else [])
        widget = "choice" if choices else _widget(kind, value)
        options = [as_json(choice) for choice in choices]
        if is_new or (value is None and widget == "text"):
            return Field(path, widget, description, is_new, choices=options)
        text = masked if widget == "text" else as_json(masked)
        if masked != value:
            return Field(path, widget, description, False, masked=text, choices=options)
        return Field(path, widget, description, False, text, choices=options)

    def _resolve(self, schema: Json, depth: int = 0) -> JsonObject:
        """Returns the schema with references followed, and with "X or null" reduced to X."""
        if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
            return {}
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
        options = [option for option in options if option != {"type": "null"}]
        if "$ref" in schema:
            options = [self._resolver.lookup(schema["$ref"]).contents]
        return self._resolve(options[0], depth + 1) | schema if len(options) == 1 else schema


def _widget(kind: str | None, value: Json) -> Widget:
    if kind in ("integer", "number"):
        return "number"
    # Text with invisible characters is edited as JSON, where they show as escapes.
    has_invisible = isinstance(value, str) and legible(value) != value
    return "text" if kind == "string" and not has_invisible else "json"


def _schema_type(schema: JsonObject, value: Json) -> str | None:
    """Returns the JSON Schema type to edit the value as, or None to edit it as raw JSON."""
    declared = schema.get("type", [])
    kinds = [declared] if isinstance(declared, str) else [k for k in declared if k != "null"]
    actual = _SCHEMA_TYPES.get(type(value))
    if len(kinds) != 1:
        return actual
    # A model may have given a value of the wrong type, which only JSON can show.
    return kinds[0] if actual in (None, kinds[0]) or kinds[0] in ("integer", "number") else None


def _parts(schema: JsonObject, kind: str | None, value: Json) -> list[tuple[str | int, Json, Json]]:
    """Returns the key, schema and value of each member. A list gets a blank item at its end."""
    if kind == "object" and value is not None:
        known = schema.get("properties", {})
        given = {} if value is _ABSENT else value
        return [(key, known.get(key), given.get(key, _ABSENT)) for key in known | given]
    if kind == "array" and value is not None:
        items = [_ABSENT] if value is _ABSENT else [*value, _ABSENT]
        return [(index, schema.get("items"), item) for index, item in enumerate(items)]
    return []


def _flatten(fields: list[Field]) -> Iterator[Field]:
    for control in fields:
        yield control
        yield from _flatten(control.parts)


def _container(root: Json, path: Path) -> Json:
    """Returns the list or object that holds the path's last key, and creates it if necessary."""
    for key, next_key in pairwise(path):
        if key not in (range(len(root)) if isinstance(root, list) else root):
            _put(root, key, [] if isinstance(next_key, int) else {})
        root = root[key]
    return root


def _put(container: Json, key: str | int, value: Json) -> None:
    if isinstance(container, list) and key == len(container):
        container.append(value)
    else:
        container[key] = value


def _parse_field(control: Field, typed: str, _: Translator) -> Json:
    """Parses the text that was typed into a field. Raises Refusal."""
    label = ".".join(map(str, control.path))
    if control.masked is not None and "****" in typed:
        raise Refusal("invalid", _("{field} has a masked part. Type the whole value.", field=label))
    try:
        return typed if control.widget == "text" else parse(typed.strip() or "null")
    except ValueError:
        if control.widget == "number":
            raise Refusal("invalid", _("{field} must be a number.", field=label)) from None
        detail = _("{field} is not JSON. Text needs its double quotes.", field=label)
        raise Refusal("invalid", detail) from None
