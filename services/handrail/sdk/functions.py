"""Reads a Python function's signature: its schema, its description, and how to call it."""

import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from handrail.core.values import JsonObject
from handrail.sdk.context import Context


class WithoutTitles(GenerateJsonSchema):
    """Titles repeat the names, and would only cost a model tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Function:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call
        hints = get_type_hints(call, include_extras=True)
        doc = docstring_parser.parse(inspect.getdoc(call) or "")
        self.description = (doc.description or "").strip()
        notes = {param.arg_name: param.description for param in doc.params}
        self.names: list[str] = []
        self.required: list[str] = []
        self._wants_context: list[str] = []
        fields: dict[str, Any] = {}
        for name, param in inspect.signature(call).parameters.items():
            if param.kind not in (param.POSITIONAL_OR_KEYWORD, param.KEYWORD_ONLY):
                raise ValueError(f"{call.__name__}: {name} must be an ordinary, named parameter")
            if hints.get(name) is Context:
                self._wants_context.append(name)
                continue
            default = ... if param.default is param.empty else param.default
            described: dict[str, Any] = {"description": notes[name]} if notes.get(name) else {}
            # Aliased, so that a parameter may be called `json`, `copy` or `model_config`.
            field = Field(default, alias=name, **described)
            fields[f"field{len(fields)}"] = (hints.get(name, Any), field)
            self.names.append(name)
            if default is ...:
                self.required.append(name)
        self._model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)

    def schema(self) -> JsonObject:
        schema: JsonObject = self._model.model_json_schema(schema_generator=WithoutTitles)
        del schema["title"]
        return schema

    def bind(self, offered: JsonObject, ctx: Context) -> dict[str, Any]:
        """Typed keyword arguments, picked by name. Raises ValidationError."""
        typed = self._model.model_validate({k: offered[k] for k in self.names if k in offered})
        keywords = dict(zip(self.names, vars(typed).values(), strict=True))
        return keywords | dict.fromkeys(self._wants_context, ctx)
