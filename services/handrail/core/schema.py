"""Checks values against JSON Schema, and never fetches a reference."""

from collections.abc import Iterator

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, SchemaResource

from handrail.core.values import Json, JsonObject, shorten

_ANNOTATIONS = ("$schema", "title", "description")


class Schema:
    def __init__(self, schema: JsonObject) -> None:
        dialect = validator_for(schema, Draft202012Validator)
        self._validator = dialect(
            schema, registry=Registry(), format_checker=dialect.FORMAT_CHECKER
        )

    def fault(self, value: Json) -> str | None:
        """What is wrong with the value, if anything."""
        errors = list(self._validator.iter_errors(value))
        if not errors:
            return None
        error = best_match(errors)
        path = ".".join(map(str, error.absolute_path))
        return shorten(f"{path}: {error.message}" if path else error.message)


def require_schema(schema: JsonObject) -> JsonObject:
    """Raise ValueError unless this is a JSON Schema whose references all lead inside it."""
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema: {error.json_path}: {error.message}") from None
    keywords = {*Draft202012Validator.VALIDATORS, *_ANNOTATIONS}
    if schema and keywords.isdisjoint(schema):  # It would be valid, and allow anything.
        raise ValueError("not a JSON Schema: fields go under {type: object, properties: {…}}")
    root = DRAFT202012.create_resource(schema)
    for reference in _references(root):
        try:
            Registry().resolver_with_root(root).lookup(reference)
        except Unresolvable:
            raise ValueError(f"$ref {reference!r} must lead to a part of this schema") from None
    return schema


def _references(resource: SchemaResource) -> Iterator[str]:
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        yield resource.contents["$ref"]
    for part in resource.subresources():
        yield from _references(part)
