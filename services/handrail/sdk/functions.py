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
    """Titles repeat the names, and would only cost a model tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Function:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call
        self.hints = get_type_hints(call, include_extras=True)
        doc = docstring_parser.parse(inspect.getdoc(call) or "")
        self.description = (doc.description or "").strip()
        notes = {param.arg_name: param.description for param in doc.params}
        self.names: list[str] = []
        self._wants_context: list[str] = []
        fields: dict[str, Any] = {}
        for name, param in inspect.signature(call).parameters.items():
            if param.kind not in (param.POSITIONAL_OR_KEYWORD, param.KEYWORD_ONLY):
                raise ValueError(f"{call.__name__}: {name} must be an ordinary, named parameter")
            if self.hints.get(name) is Context:
                self._wants_context.append(name)
                continue
            fields[f"field{len(fields)}"] = _field(
                param, self.hints.get(name, Any), notes.get(name)
            )
            self.names.append(name)
        self._model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
        specs = zip(self.names, self._model.model_fields.values(), strict=True)
        self.required = [name for name, spec in specs if spec.is_required()]

    def schema(self) -> JsonObject:
        schema: JsonObject = self._model.model_json_schema(schema_generator=WithoutTitles)
        del schema["title"]
        return schema

    def bind(self, offered: JsonObject, ctx: Context) -> dict[str, Any]:
        """Return typed keyword arguments, picked by name. Raises ValidationError."""
        return self._validated(offered) | dict.fromkeys(self._wants_context, ctx)

    def resolve(self, offered: JsonObject) -> JsonObject:
        """Return the arguments as JSON, after defaults and validators. Raises ValidationError."""
        resolved: JsonObject = {}
        for name, value in self._validated(offered).items():
            try:
                resolved[name] = as_json(_as_it_is(value))
            except ValueError:  # A validator has made an object of it, such as a database row.
                resolved |= {name: offered[name]} if name in offered else {}
        return resolved

    def input_for(self, offered: JsonObject, shown: JsonObject) -> JsonObject | None:
        """Return an input that resolves to exactly what was shown, if there is one.

        A default may be random, or a deploy may have changed it, so it is best taken from `shown`.
        """
        for candidate in (_filled_in(offered, shown), offered, shown):
            with suppress(ValidationError):
                if self.resolve(candidate) == shown:
                    return candidate
        return None

    def _validated(self, offered: JsonObject) -> dict[str, Any]:
        # A copy, because the originals are what the idempotency key is made of.
        picked = copy.deepcopy({name: offered[name] for name in self.names if name in offered})
        # A workflow's state, and `resolve`, give a nested model's fields by name and not by alias.
        typed = self._model.model_validate(picked, by_alias=True, by_name=True)
        return dict(zip(self.names, vars(typed).values(), strict=True))


def is_generator(call: Callable[..., Any]) -> bool:
    """Say whether calling it only makes a generator, and so runs none of its code."""
    return inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call)


def _field(param: inspect.Parameter, hint: Any, note: str | None) -> Any:
    """Return the parameter's annotation as a model's field. Later `Field`s refine earlier ones."""
    # Aliased, so that a parameter may be called `json`, `copy` or `model_config`.
    name, default = param.name, param.default
    parts = [Field(description=note)] if note else []
    if default is not param.empty:
        parts.append(default if isinstance(default, FieldInfo) else Field(default))
    parts.append(Field(alias=name, validation_alias=name, serialization_alias=name))
    return Annotated[hint, *parts]


def _as_it_is(value: Any) -> Any:
    """Return what a value holds, past any serialiser that would hide or reword a part of it."""
    if isinstance(value, RootModel):
        return _as_it_is(value.root)
    if isinstance(value, BaseModel):
        value = dict(iter(value))
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _as_it_is(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # Each process has its own order for a set.
        return sorted(as_json(list(map(_as_it_is, value))), key=encode)
    return list(map(_as_it_is, value)) if isinstance(value, list | tuple) else value


def _filled_in(offered: Json, shown: Json) -> Json:
    """Return what was offered, with whatever it leaves out taken from what was shown."""
    if isinstance(offered, dict) and isinstance(shown, dict):
        return shown | {key: _filled_in(item, shown.get(key)) for key, item in offered.items()}
    if isinstance(offered, list) and isinstance(shown, list) and len(offered) == len(shown):
        return list(map(_filled_in, offered, shown))
    return offered
