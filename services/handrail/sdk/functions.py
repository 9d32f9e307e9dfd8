"""Reads a Python function's signature: its schema, its description, and how to call it."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from handrail.sdk.context import Context
from handrail.sdk.routing import as_json
from handrail.util.json import Json, JsonObject, encode


class WithoutTitles(GenerateJsonSchema):
    """Generates JSON Schemas without field titles, which repeat the names and cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Function:
    """Wraps a user's function with a pydantic model of its parameters."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call
        self.hints = get_type_hints(call, include_extras=True)
        doc = docstring_parser.parse(inspect.getdoc(call) or "")
        self.description = (doc.description or "").strip()
        descriptions = {param.arg_name: param.description for param in doc.params}
        self.names: list[str] = []
        self._context_parameters: list[str] = []
        fields: dict[str, Any] = {}
        for name, param in inspect.signature(call).parameters.items():
            if param.kind not in (param.POSITIONAL_OR_KEYWORD, param.KEYWORD_ONLY):
                raise ValueError(f"{call.__name__}: {name} must be an ordinary, named parameter")
            if self.hints.get(name) is Context:
                self._context_parameters.append(name)
                continue
            fields[f"field{len(fields)}"] = _field(
                param, self.hints.get(name, Any), descriptions.get(name)
            )
            self.names.append(name)
        self._model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
        specs = zip(self.names, self._model.model_fields.values(), strict=True)
        self.required = [name for name, spec in specs if spec.is_required()]

    def schema(self) -> JsonObject:
        schema: JsonObject = self._model.model_json_schema(schema_generator=WithoutTitles)
        del schema["title"]
        return schema

    def bind(self, arguments: JsonObject, ctx: Context) -> dict[str, Any]:
        """Returns the keyword arguments to call the function with. Raises ValidationError.

        Arguments that the function does not take are ignored.
        """
        return self._validated(arguments) | dict.fromkeys(self._context_parameters, ctx)

    def resolve(self, arguments: JsonObject) -> JsonObject:
        """Returns the arguments as JSON, after defaults and validators. Raises ValidationError."""
        resolved: JsonObject = {}
        for name, value in self._validated(arguments).items():
            try:
                resolved[name] = as_json(_raw_data(value))
            except ValueError:  # A validator returned an object, such as a database row.
                if name in arguments:
                    resolved[name] = arguments[name]
        return resolved

    def input_for(self, arguments: JsonObject, expected: JsonObject) -> JsonObject | None:
        """Returns an input that `resolve` turns into exactly `expected`, or None if none is found.

        `expected` is an earlier result of `resolve`, which an approver may have seen. A default may
        be random, or a deploy may have changed it, so missing values are taken from `expected`.
        """
        for candidate in (_with_missing_from(arguments, expected), arguments, expected):
            with suppress(ValidationError):
                if self.resolve(candidate) == expected:
                    return candidate
        return None

    def _validated(self, arguments: JsonObject) -> dict[str, Any]:
        # Validators get a copy, because the idempotency key is computed from the originals.
        known = copy.deepcopy({name: arguments[name] for name in self.names if name in arguments})
        # Accept names as well as aliases, because a workflow's state and `resolve` both give a
        # nested model's fields by name.
        typed = self._model.model_validate(known, by_alias=True, by_name=True)
        return dict(zip(self.names, vars(typed).values(), strict=True))


def is_generator(call: Callable[..., Any]) -> bool:
    """Returns True if calling the function only makes a generator, and runs none of its code."""
    return inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call)


def _field(param: inspect.Parameter, hint: Any, description: str | None) -> Any:
    """Returns the parameter's annotation as a model's field. Later `Field`s refine earlier ones."""
    # The field has an alias, so that a parameter may be called `json`, `copy` or `model_config`.
    name, default = param.name, param.default
    parts = [Field(description=description)] if description else []
    if default is not param.empty:
        parts.append(default if isinstance(default, FieldInfo) else Field(default))
    parts.append(Field(alias=name, validation_alias=name, serialization_alias=name))
    return Annotated[hint, *parts]


def _raw_data(value: Any) -> Any:
    """Returns a value as plain containers, bypassing serialisers that could hide or alter data."""
    if isinstance(value, RootModel):
        return _raw_data(value.root)
    if isinstance(value, BaseModel):
        value = dict(iter(value))
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _raw_data(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # Sort it, because a set's order varies by process.
        return sorted(as_json(list(map(_raw_data, value))), key=encode)
    return list(map(_raw_data, value)) if isinstance(value, list | tuple) else value


def _with_missing_from(arguments: Json, expected: Json) -> Json:
    """Returns `arguments`, with whatever they leave out at any depth taken from `expected`."""
    if isinstance(arguments, dict) and isinstance(expected, dict):
        return expected | {
            key: _with_missing_from(item, expected.get(key)) for key, item in arguments.items()
        }
    if (
        isinstance(arguments, list)
        and isinstance(expected, list)
        and len(arguments) == len(expected)
    ):
        return list(map(_with_missing_from, arguments, expected))
    return arguments
