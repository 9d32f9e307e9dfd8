"""Reads a state's input and its stored values through variants of its pydantic core schema.

Pydantic cannot be told to skip validators, or to forbid extra fields only where a model is silent.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError, SchemaValidator, core_schema

from handrail.api.lenient_input import describe_unknown
from handrail.util.json import Json, JsonObject
from handrail.util.text import shorten

M = TypeVar("M", bound=BaseModel)
Node = Any  # One dictionary of a core schema.

_NOT_SCHEMAS = {"default", "metadata", "config", "function", "expected", "custom_error_context"}
_RECORD_TYPES = ("model", "dataclass", "typed-dict")
_FIELD_LIST_TYPES = ("model-fields", "dataclass-args", "typed-dict")
_VALIDATOR_TYPES = ("function-before", "function-wrap", "function-after", "function-plain")
_CONSTRAINTS = {
    *("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places", "now_op"),
    *("min_length", "max_length", "pattern", "to_lower", "to_upper", "strip_whitespace", "strict"),
}
_PARSING_SETTINGS = ("coerce_numbers_to_str", "val_json_bytes", "val_temporal_unit")
# These modules of pydantic wrap users' own validators and predicates.
_WRAPPERS = ("._decorators_v1", "._known_annotated_metadata")
_TYPE_HOOK = "__get_pydantic_core_schema__"


class StateSchema(Generic[M]):
    def __init__(self, model: type[M]) -> None:
        self._model = model

    def storage_problems(self) -> list[str]:
        """Names the fields that would not be stored as they are."""
        return list(dict.fromkeys(_storage_problems(self._schema, self._model.__name__)))

    def unknown_fields(self, given: JsonObject) -> list[str]:
        """Names the nested fields of an input that validation would drop."""
        try:
            if self._closed:
                self._closed.validate_python(copy.deepcopy(given))
        except ValidationError as error:
            return [
                ".".join([*(shorten(str(part), 80) for part in fault["loc"]), fault["msg"]])
                for fault in error.errors(include_url=False, include_input=False)
                if fault["type"] == "unknown_field"
            ]
        return []

    def restore(self, stored: JsonObject) -> M:
        """Gives stored values their declared types, and runs no validator."""
        state: M = self._types_only.validate_python(copy.deepcopy(stored))
        return state

    def check_changes(self, stored: JsonObject, changed: Collection[str]) -> None:
        """Runs the validators that can see a changed field, and discards what they return."""
        state, config = self.restore(stored), None

        def checked_fields(node: Node) -> Node:
            if node["type"] != "model-fields":
                return node | {"schema": checked_fields(node["schema"])}
            fields, follows_change = {}, False
            for name, field in node["fields"].items():
                # Through `info.data`, a validator sees the fields before its own.
                is_checked = name in changed or (follows_change and _takes_info(field))
                follows_change |= name in changed
                inner = field["schema"] if is_checked else core_schema.any_schema()
                value = getattr(state, name)
                schema = core_schema.with_default_schema(_giving(value, inner), default=value)
                fields[name] = core_schema.model_field(schema)
            return core_schema.model_fields_schema(fields, extra_behavior="ignore")

        def checked(node: Node) -> Node:
            nonlocal config
            if node["type"] != "model" or node["cls"] is not self._model:
                return node
            config = node.get("config")
            return _giving(state, checked_fields(node["schema"]))

        validator = SchemaValidator(_rewritten(self._schema, checked), config)
        validator.validate_python(copy.deepcopy(stored), strict=False, by_name=True)

    def second_conversion(self, field: str, hint: Any) -> Callable[[Json], bool] | None:
        """If a parameter's validators are all the field's too, tests whether they alter a value."""
        try:
            parameter = TypeAdapter(hint)
            own = TypeAdapter(self._model.model_fields[field].rebuild_annotation())
            shared, known = _validators(parameter.core_schema), _validators(own.core_schema)
        except (PydanticUserError, ValueError):  # The type means something only in its model.
            return None
        if not shared or any(function not in known for function in shared):
            return None
        types_only = SchemaValidator(_rewritten(parameter.core_schema, _type_only))

        def alters(stored: Json) -> bool:
            with suppress(Exception):  # The tool's call fails with that error, and so does nothing.
                again = parameter.validate_python(copy.deepcopy(stored), by_name=True)
                once = types_only.validate_python(copy.deepcopy(stored))
                return bool(parameter.dump_python(again) != parameter.dump_python(once))
            return False

        return alters

    @property
    def _schema(self) -> Node:
        self._model.model_rebuild()  # It does nothing unless the model's build was deferred.
        return self._model.__pydantic_core_schema__

    @cached_property
    def _types_only(self) -> SchemaValidator:
        return SchemaValidator(_rewritten(self._schema, _type_only))

    @cached_property
    def _closed(self) -> SchemaValidator | None:
        is_nested = sum(node["type"] in _RECORD_TYPES for node in _nodes(self._schema)) > 1
        return SchemaValidator(_rewritten(self._schema, _closed)) if is_nested else None


def _is_node(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def _rewritten(part: Any, change: Callable[[Node], Node]) -> Any:
    """Copies a schema, with `change` applied to each node from the leaves up."""
    if isinstance(part, list | tuple):
        return type(part)(_rewritten(item, change) for item in part)
    if not isinstance(part, dict):
        return part
    if not _is_node(part):
        return {key: _rewritten(item, change) for key, item in part.items()}
    if part["type"] == "union":  # An error's path would otherwise name a choice by its functions.
        part = part | {"choices": [_labelled(choice) for choice in part["choices"]]}
    node = {k: v if k in _NOT_SCHEMAS else _rewritten(v, change) for k, v in part.items()}
    return change(node) | ({"ref": part["ref"]} if "ref" in part else {})


def _labelled(choice: Node) -> tuple[Node, str]:
    if isinstance(choice, tuple):
        return choice
    name = choice.get("ref") or choice.get("schema_ref") or choice["type"]
    return choice, name.partition(":")[0].rpartition(".")[2]


def _nodes(schema: Node) -> list[Node]:
    found: list[Node] = []

    def note(node: Node) -> Node:
        found.append(node)
        return node

    _rewritten(schema, note)
    return found


def _takes_info(field: Node) -> bool:
    functions = (node.get("function") for node in _nodes(field))
    return any(isinstance(each, dict) and each["type"] == "with-info" for each in functions)


def _giving(value: object, schema: Node) -> Node:
    return core_schema.no_info_after_validator_function(lambda _: value, schema)


def _is_part_of_a_type(function: Any) -> bool:
    """Tells the functions that make a URL, a path or a custom type from validators on one."""
    if isinstance(function, partial):
        return _CONSTRAINTS.isdisjoint(function.keywords) and _is_part_of_a_type(function.func)
    module, owner = getattr(function, "__module__", None) or "", getattr(function, "__self__", None)
    if module.startswith(("pydantic.", "pydantic_core.", "pydantic_extra_types.")):
        return not module.endswith(_WRAPPERS)
    if isinstance(cls := owner or function, type):
        return hasattr(cls, _TYPE_HOOK) and not issubclass(cls, BaseModel)
    return _TYPE_HOOK in getattr(function, "__qualname__", "")


def _is_validator(node: Node) -> bool:
    # A serializer has the same `type`, but holds its function directly.
    is_function = node["type"] in _VALIDATOR_TYPES and isinstance(node["function"], dict)
    if not is_function:
        return False
    function = node["function"]["function"]
    is_constructor = isinstance(function, type) and function.__module__ != "builtins"
    return not (is_constructor or _is_part_of_a_type(function))


def _validators(schema: Node) -> list[object]:
    nodes = _nodes(schema)
    functions = [node["function"]["function"] for node in nodes if _is_validator(node)]
    return functions + [node["cls"] for node in nodes if node.get("post_init")]


def _type_only(node: Node) -> Node:
    """Drops validators, and constraints too, because a validator's result need not meet them."""
    if _is_validator(node):
        # A plain validator keeps the declared type only for its serializer.
        return node.get("schema") or node.get("serialization", {}).get("schema") or node
    if node["type"] in _RECORD_TYPES:
        return _record(node, closed=False)
    return {key: value for key, value in node.items() if key not in _CONSTRAINTS}


def _closed(node: Node) -> Node:
    """Keeps only the validators that see a raw object, because they may rename its fields."""
    if node["type"] in _RECORD_TYPES:
        return _guarded(_record(node, closed=True))
    if node["type"] == "function-after" or not _is_validator(node):
        return _type_only(node)
    inner = _nodes(node.get("schema"))
    has_object = any(each["type"] in (*_FIELD_LIST_TYPES, "definition-ref") for each in inner)
    return _guarded(node) if has_object else core_schema.any_schema()


def _guarded(node: Node) -> Node:
    """Users' code may raise here because other validators were skipped, which is no fault."""

    def validate(given: object, inner: Callable[[object], object]) -> object:
        try:
            return inner(given)
        except ValidationError:
            raise
        except Exception:
            return given

    return core_schema.no_info_wrap_validator_function(validate, node)


def _fields(node: Node) -> dict[str, Node]:
    fields = node["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _paths(name: str, field: Node) -> list[list[str | int]]:
    """Lists where a field may be found: under its name, and then under its aliases."""
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return [[name], [alias]]
    return [[name], *(alias if isinstance(alias[0], list) else [alias])]


def _record(node: Node, closed: bool) -> Node:
    """Reads a class as a dictionary, since pydantic would reuse the class's own validator."""
    config: Any = node.get("config", {})
    extra = config.get("extra_fields_behavior")
    parsing: Any = {name: config[name] for name in _PARSING_SETTINGS if name in config}

    def as_dictionary(inner: Node) -> Node:
        if inner["type"] not in _FIELD_LIST_TYPES:
            return inner | {"schema": as_dictionary(inner["schema"])}
        paths = {name: _paths(name, field) for name, field in _fields(inner).items()}
        fields = {
            name: core_schema.typed_dict_field(
                field["schema"],
                required=field.get("required", False)
                if inner["type"] == "typed-dict"
                else field["schema"]["type"] != "default"
                and field.get("init", True)
                and not field.get("init_only"),
                validation_alias=paths[name],
            )
            for name, field in _fields(inner).items()
        }
        behavior = extra or inner.get("extra_behavior")
        schema = core_schema.typed_dict_schema(fields, extra_behavior=behavior, config=parsing)
        if not closed or extra in ("allow", "ignore") or behavior == "allow":
            return schema
        known = {str(path[0]) for choices in paths.values() for path in choices}
        return core_schema.no_info_before_validator_function(partial(_only, known), schema)

    if node["type"] == "typed-dict":
        return as_dictionary(node)
    cls, after = node["cls"], core_schema.no_info_after_validator_function
    if node.get("root_model"):
        return after(cls.model_construct, node["schema"])
    return after(partial(_instance, cls), as_dictionary(node["schema"]))


def _only(known: Collection[str], given: object) -> object:
    items = given.items() if isinstance(given, dict) else ()
    if unknown := [str(key) for key, value in items if key not in known and value is not None]:
        detail = describe_unknown("field", unknown, known)
        raise PydanticCustomError("unknown_field", "{detail}", {"detail": detail})
    return given


def _instance(cls: Any, values: dict[str, Any]) -> object:
    if issubclass(cls, BaseModel):
        model = cls.model_construct(set(values), **values)
        # `model_post_init` has run, and may have converted a field again.
        vars(model).update({name: values[name] for name in cls.model_fields if name in values})
        return model
    instance = object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance


def _storage_problems(schema: Node, state: str) -> Iterator[str]:
    """Names a field where it can, and otherwise the class or the state that has the fault."""
    nodes, seen = _nodes(schema), set()
    fields = (item for n in nodes if n["type"] in _FIELD_LIST_TYPES for item in _fields(n).items())
    models = ((node["cls"].__name__, node) for node in nodes if node["type"] == "model")
    for name, part in (*fields, *models, (state, schema)):
        for node in _nodes(part):
            if (loss := _loss(node)) and loss not in seen:
                seen.add(loss)
                yield f"{name} {loss}"


def _loss(node: Node) -> str | None:
    if node.get("serialization_exclude") or node.get("serialization_exclude_if"):
        return "is excluded, so it would not be stored; remove the exclusion"
    function = node.get("serialization", {}).get("function")
    if "serialize_secret" in getattr(function, "__name__", ""):
        return "would be stored as asterisks; use str, and list it in the tool's `sensitive`"
    is_custom_type = (
        function is str and node["type"] in _VALIDATOR_TYPES and not _is_validator(node)
    )
    if function and not (is_custom_type or _is_part_of_a_type(function)):
        return "has a serializer, so tools would not get its value as it is; format it in the tool"
    return None
