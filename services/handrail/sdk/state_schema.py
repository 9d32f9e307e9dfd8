"""Checks the input of a workflow's `State`, and restores a `State` from its stored values.

A stored value has been through its validators, and must not be converted again. But pydantic cannot
be told to skip validators, or to forbid extra fields only in models that do not set `extra`. This
module therefore rewrites copies of the class's core schema, the tree of dictionaries from which
pydantic builds a validator. `pydantic_check` verifies that the tree has the expected structure.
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

# The keys of a node whose values are data, even if they look like nodes.
_DATA_KEYS = {"default", "metadata", "config", "function", "expected", "custom_error_context"}
_RECORD_TYPES = ("model", "dataclass", "typed-dict")
_FIELD_LIST_TYPES = ("model-fields", "dataclass-args", "typed-dict")
_VALIDATOR_TYPES = ("function-before", "function-wrap", "function-after", "function-plain")
_CONSTRAINTS = {
    *("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places", "now_op"),
    *("min_length", "max_length", "pattern", "to_lower", "to_upper", "strip_whitespace", "strict"),
}
_PARSING_SETTINGS = ("coerce_numbers_to_str", "val_json_bytes", "val_temporal_unit")
# These modules of pydantic wrap users' own validators and predicates.
_WRAPPER_MODULES = ("._decorators_v1", "._known_annotated_metadata")
_TYPE_HOOK = "__get_pydantic_core_schema__"


class StateSchema(Generic[M]):
    """Checks and restores the values of one `State` class."""

    def __init__(self, model: type[M]) -> None:
        self._model = model

    def storage_problems(self) -> list[str]:
        """Returns a message for each field that would not be stored as it is."""
        return list(dict.fromkeys(_storage_problems(self._schema, self._model.__name__)))

    def unknown_fields(self, given: JsonObject) -> list[str]:
        """Returns a message for each nested input object with fields that validation would drop."""
        try:
            if self._unknown_fields_validator:
                self._unknown_fields_validator.validate_python(copy.deepcopy(given))
        except ValidationError as error:
            return [
                ".".join([*(shorten(str(part), 80) for part in detail["loc"]), detail["msg"]])
                for detail in error.errors(include_url=False, include_input=False)
                if detail["type"] == "unknown_field"
            ]
        return []

    def restore(self, stored: JsonObject) -> M:
        """Returns the state with the stored values in their declared types. No validator runs."""
        state: M = self._types_only_validator.validate_python(copy.deepcopy(stored))
        return state

    def check_changes(self, stored: JsonObject, changed: Collection[str]) -> None:
        """Runs the validators that can see a changed field, and discards what they return.

        Raises ValidationError.
        """
        state = self.restore(stored)
        config = None

        def checked_fields(node: Node) -> Node:
            if node["type"] != "model-fields":
                return node | {"schema": checked_fields(node["schema"])}
            fields = {}
            follows_change = False
            for name, field in node["fields"].items():
                # Also check a field that comes after a changed one, if its validator takes `info`,
                # because `info.data` shows it the earlier fields.
                is_checked = name in changed or (follows_change and _takes_info(field))
                follows_change |= name in changed
                inner = field["schema"] if is_checked else core_schema.any_schema()
                value = getattr(state, name)
                schema = core_schema.with_default_schema(_returning(value, inner), default=value)
                fields[name] = core_schema.model_field(schema)
            return core_schema.model_fields_schema(fields, extra_behavior="ignore")

        def checked(node: Node) -> Node:
            nonlocal config
            if node["type"] != "model" or node["cls"] is not self._model:
                return node
            config = node.get("config")
            return _returning(state, checked_fields(node["schema"]))

        validator = SchemaValidator(_rewritten(self._schema, checked), config)
        validator.validate_python(copy.deepcopy(stored), strict=False, by_name=True)

    def second_conversion(self, field: str, hint: Any) -> Callable[[Json], bool] | None:
        """Returns a test of whether a tool's parameter would convert a stored field again.

        That happens if the state field and the parameter share a validator that, say, turns euros
        into cents. Returns None unless the parameter's type, `hint`, has validators and the field
        has all of them too.
        """
        try:
            parameter = TypeAdapter(hint)
            field_adapter = TypeAdapter(self._model.model_fields[field].rebuild_annotation())
            parameter_validators = _validators(parameter.core_schema)
            field_validators = _validators(field_adapter.core_schema)
        except (PydanticUserError, ValueError):  # The type cannot be built outside its model.
            return None
        is_shared = all(function in field_validators for function in parameter_validators)
        if not parameter_validators or not is_shared:
            return None
        types_only = SchemaValidator(_rewritten(parameter.core_schema, _type_only))

        def alters(stored: Json) -> bool:
            with suppress(Exception):  # If a validator raises, the call fails before the tool runs.
                again = parameter.validate_python(copy.deepcopy(stored), by_name=True)
                once = types_only.validate_python(copy.deepcopy(stored))
                return bool(parameter.dump_python(again) != parameter.dump_python(once))
            return False

        return alters

    @property
    def _schema(self) -> Node:
        self._model.model_rebuild()  # This does nothing unless the model's build was deferred.
        return self._model.__pydantic_core_schema__

    @cached_property
    def _types_only_validator(self) -> SchemaValidator:
        return SchemaValidator(_rewritten(self._schema, _type_only))

    @cached_property
    def _unknown_fields_validator(self) -> SchemaValidator | None:
        """Returns the validator behind `unknown_fields`, or None if the state has no nesting."""
        is_nested = sum(node["type"] in _RECORD_TYPES for node in _nodes(self._schema)) > 1
        return (
            SchemaValidator(_rewritten(self._schema, _unknown_fields_only)) if is_nested else None
        )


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
    if part["type"] == "union":
        # Label each member of the union with its type's name. Without a label, pydantic puts the
        # names of the member's validator functions in an error's path.
        part = part | {"choices": [_labelled(choice) for choice in part["choices"]]}
    node = {k: v if k in _DATA_KEYS else _rewritten(v, change) for k, v in part.items()}
    return change(node) | ({"ref": part["ref"]} if "ref" in part else {})


def _labelled(choice: Node) -> tuple[Node, str]:
    """Returns a union's choice with a label, which is the name of its class or type."""
    if isinstance(choice, tuple):
        return choice
    name = choice.get("ref") or choice.get("schema_ref") or choice["type"]
    return choice, name.partition(":")[0].rpartition(".")[2]


def _nodes(schema: Node) -> list[Node]:
    """Returns every node of a schema, children before their parents."""
    found: list[Node] = []

    def collect(node: Node) -> Node:
        found.append(node)
        return node

    _rewritten(schema, collect)
    return found


def _takes_info(field: Node) -> bool:
    """Returns True if one of the field's validators takes a `ValidationInfo`."""
    functions = (node.get("function") for node in _nodes(field))
    return any(isinstance(each, dict) and each["type"] == "with-info" for each in functions)


def _returning(value: object, schema: Node) -> Node:
    """Returns a schema that validates with `schema`, but always gives `value` as its result."""
    return core_schema.no_info_after_validator_function(lambda _: value, schema)


def _is_part_of_a_type(function: Any) -> bool:
    """Returns True if the function builds a type, such as a URL, rather than validating it."""
    if isinstance(function, partial):
        return _CONSTRAINTS.isdisjoint(function.keywords) and _is_part_of_a_type(function.func)
    module, owner = getattr(function, "__module__", None) or "", getattr(function, "__self__", None)
    if module.startswith(("pydantic.", "pydantic_core.", "pydantic_extra_types.")):
        return not module.endswith(_WRAPPER_MODULES)
    if isinstance(cls := owner or function, type):
        return hasattr(cls, _TYPE_HOOK) and not issubclass(cls, BaseModel)
    return _TYPE_HOOK in getattr(function, "__qualname__", "")


def _is_validator(node: Node) -> bool:
    """Returns True if the node runs a validator, as opposed to a function that builds a type."""
    # A serializer's node can have the same `type`, but its `function` is not wrapped in a dict.
    is_function = node["type"] in _VALIDATOR_TYPES and isinstance(node["function"], dict)
    if not is_function:
        return False
    function = node["function"]["function"]
    is_constructor = isinstance(function, type) and function.__module__ != "builtins"
    return not (is_constructor or _is_part_of_a_type(function))


def _validators(schema: Node) -> list[object]:
    """Returns a schema's validator functions, and its classes that have a post-init hook."""
    nodes = _nodes(schema)
    functions = [node["function"]["function"] for node in nodes if _is_validator(node)]
    return functions + [node["cls"] for node in nodes if node.get("post_init")]


def _type_only(node: Node) -> Node:
    """Drops validators, and constraints too, because a validator's result need not meet them."""
    if _is_validator(node):
        # A `PlainValidator` has no inner schema, so take the declared type from its serializer.
        return node.get("schema") or node.get("serialization", {}).get("schema") or node
    if node["type"] in _RECORD_TYPES:
        return _record_as_dict(node, forbid_unknown=False)
    return {key: value for key, value in node.items() if key not in _CONSTRAINTS}


def _unknown_fields_only(node: Node) -> Node:
    """Rewrites a node so that unknown fields are rejected, and most validators are skipped.

    A validator that gets an object before it is parsed is kept, because it may rename the fields.
    """
    if node["type"] in _RECORD_TYPES:
        return _ignoring_crashes(_record_as_dict(node, forbid_unknown=True))
    if node["type"] == "function-after" or not _is_validator(node):
        return _type_only(node)
    inner = _nodes(node.get("schema"))
    has_object = any(each["type"] in (*_FIELD_LIST_TYPES, "definition-ref") for each in inner)
    return _ignoring_crashes(node) if has_object else core_schema.any_schema()


def _ignoring_crashes(node: Node) -> Node:
    """Wraps a node so that any exception but ValidationError is ignored.

    Such an exception proves nothing about the input, because a user's validator may rely on other
    validators that were skipped.
    """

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


def _lookup_paths(name: str, field: Node) -> list[list[str | int]]:
    """Lists where a field may be found: under its name, and then under its aliases."""
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return [[name], [alias]]
    return [[name], *(alias if isinstance(alias[0], list) else [alias])]


def _is_required(field: Node, owner: Node) -> bool:
    if owner["type"] == "typed-dict":
        return bool(field.get("required", False))
    has_default = field["schema"]["type"] == "default"
    return not has_default and field.get("init", True) and not field.get("init_only")


def _record_as_dict(node: Node, forbid_unknown: bool) -> Node:
    """Turns the core schema of a pydantic model, dataclass or TypedDict into a dictionary's.

    For a class's node, pydantic would reuse the class's own validator and ignore our changes.
    """
    config: Any = node.get("config", {})
    extra = config.get("extra_fields_behavior")
    parsing: Any = {name: config[name] for name in _PARSING_SETTINGS if name in config}

    def as_dictionary(inner: Node) -> Node:
        if inner["type"] not in _FIELD_LIST_TYPES:
            return inner | {"schema": as_dictionary(inner["schema"])}
        paths = {name: _lookup_paths(name, field) for name, field in _fields(inner).items()}
        fields = {
            name: core_schema.typed_dict_field(
                field["schema"],
                required=_is_required(field, inner),
                validation_alias=paths[name],
            )
            for name, field in _fields(inner).items()
        }
        behavior = extra or inner.get("extra_behavior")
        schema = core_schema.typed_dict_schema(fields, extra_behavior=behavior, config=parsing)
        if not forbid_unknown or extra in ("allow", "ignore") or behavior == "allow":
            return schema
        known = {str(path[0]) for choices in paths.values() for path in choices}
        return core_schema.no_info_before_validator_function(
            partial(_reject_unknown, known), schema
        )

    if node["type"] == "typed-dict":
        return as_dictionary(node)
    cls = node["cls"]
    after = core_schema.no_info_after_validator_function
    if node.get("root_model"):
        return after(cls.model_construct, node["schema"])
    return after(partial(_instance, cls), as_dictionary(node["schema"]))


def _reject_unknown(known: Collection[str], given: object) -> object:
    items = given.items() if isinstance(given, dict) else ()
    if unknown := [str(key) for key, value in items if key not in known and value is not None]:
        detail = describe_unknown("field", unknown, known)
        raise PydanticCustomError("unknown_field", "{detail}", {"detail": detail})
    return given


def _instance(cls: Any, values: dict[str, Any]) -> object:
    """Builds a model or a dataclass that holds exactly these values, without validating them."""
    if issubclass(cls, BaseModel):
        model = cls.model_construct(set(values), **values)
        # Put the values back, because `model_construct` ran `model_post_init`, which may have
        # converted a field again.
        vars(model).update({name: values[name] for name in cls.model_fields if name in values})
        return model
    instance = object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance


def _storage_problems(schema: Node, state: str) -> Iterator[str]:
    """Yields each kind of problem once, under the name of its field, class or state."""
    nodes = _nodes(schema)
    seen = set()
    fields = (item for n in nodes if n["type"] in _FIELD_LIST_TYPES for item in _fields(n).items())
    models = ((node["cls"].__name__, node) for node in nodes if node["type"] == "model")
    for name, part in (*fields, *models, (state, schema)):
        for node in _nodes(part):
            if (problem := _storage_problem(node)) and problem not in seen:
                seen.add(problem)
                yield f"{name} {problem}"


def _storage_problem(node: Node) -> str | None:
    """Returns the reason why a node's value would change when it is stored, or None."""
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
