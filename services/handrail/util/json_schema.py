"""Checks values against JSON Schema in bounded time, and never fetches a reference."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from itertools import islice
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, SchemaResource

from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject
from handrail.util.text import is_typo, normalize, shorten

# The processor time that one regex match may take. It is limited because a worker that blocks for
# long loses its leases.
MATCH_TIMEOUT_SECONDS = 0.5

_ANNOTATIONS = ("$schema", "title", "description")
_KEYWORDS = {normalize(name): name for name in Draft202012Validator.VALIDATORS if len(name) > 3}
_MAX_ERRORS_COMPARED = 20
_MAX_LISTED_NAMES = 10_000
# Matches a `$` that is neither escaped nor inside a character class.
_END_ANCHOR = regex.compile(r"(?:\\.|\[(?:\\.|[^\\\]])*\])(*SKIP)(*FAIL)|\$")
_SCHEMA_FORMATS = FormatChecker(formats=())

_Errors = Iterator[ValidationError]


class Schema:
    """Validates values against one JSON Schema."""

    def __init__(self, schema: JsonObject) -> None:
        dialect = _with_safe_keywords(validator_for(schema, Draft202012Validator))
        # If the root kept `$schema`, jsonschema would follow a `$ref` to the root with its standard
        # validator, which lacks the replacements from `_with_safe_keywords`.
        root = {key: value for key, value in schema.items() if key != "$schema"}
        self._validator = dialect(root, registry=Registry(), format_checker=dialect.FORMAT_CHECKER)

    def with_integers(self, value: JsonObject) -> JsonObject:
        """Returns a valid value with 50.0 turned into 50 wherever the schema asks for an integer.

        Raises ValueError if such a float is so large that it may have lost digits.
        """
        if not _has_whole_float(value):
            return value
        value = copy.deepcopy(value)
        for error in _with_branch_errors(self._strict_integer_validator.iter_errors(value)):
            number: Json = error.instance
            wants_integer = error.validator == "type" and "integer" in str(error.validator_value)
            if wants_integer and _is_whole_float(number):
                if abs(number) >= 2**53:
                    field = ".".join(map(str, error.absolute_path))
                    raise ValueError(f"{field}: {number} may have lost digits; write the integer")
                *path, last = error.absolute_path
                parent: Json = value
                for key in path:
                    parent = parent[key]
                parent[last] = int(number)
        return value

    @cached_property
    def _strict_integer_validator(self) -> Any:
        """Returns a validator for which 50.0 is not an integer."""
        dialect = type(self._validator)
        types = dialect.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
        strict = extend(dialect, type_checker=types)  # type: ignore[no-untyped-call]
        return strict(self._validator.schema, registry=Registry())

    def problem(self, value: Json) -> str | None:
        """Returns a message that says how the value breaks the schema, or None if it is valid."""
        try:
            errors = list(islice(self._validator.iter_errors(value), _MAX_ERRORS_COMPARED))
        except TimeoutError as error:
            return shorten(f"a text takes too long to match against {error}")
        except RecursionError:
            return "it is nested too deeply for its schema"
        # `require_schema` can miss this, because a nested `$id` changes what a `$ref` points to.
        except Unresolvable as error:
            return shorten(f"its schema's $ref {error.ref!r} leads nowhere")
        if not errors:
            return None
        best = best_match(errors)
        # The message starts with the value. Shortening the value keeps the reason from being cut.
        quoted = repr(best.instance)
        message = best.message.replace(quoted, shorten(quoted, 120), 1)
        path = ".".join(map(str, best.absolute_path))
        return shorten(f"{path}: {message}" if path else message)


def require_schema(schema: JsonObject) -> JsonObject:
    """Returns `schema`. Raises ValueError if it is invalid, or a `$ref` points outside it."""
    try:
        if not isinstance(schema.get("$schema", ""), str):
            raise SchemaError("$schema must be a URI")
        dialect: Any = validator_for(schema, Draft202012Validator)
        dialect.check_schema(schema, _SCHEMA_FORMATS)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema: {error.json_path}: {error.message}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    keywords = {*Draft202012Validator.VALIDATORS, *_ANNOTATIONS}
    # A schema with no known keyword is valid, but is refused because it would allow any value.
    if schema and keywords.isdisjoint(schema):
        raise ValueError("not a JSON Schema: fields go under {type: object, properties: {…}}")
    root = DRAFT202012.create_resource(schema)
    for part in _subschemas(root):
        _require_known_keywords(part)
        for reference in filter(None, map(part.get, ("$ref", "$dynamicRef"))):
            try:
                target = Registry().resolver_with_root(root).lookup(reference).contents
            except (Unresolvable, ValueError, TypeError):
                target = None
            if not isinstance(target, dict | bool):
                raise ValueError(f"$ref {reference!r} must lead to a part of this schema")
    return schema


def closed(parameters: JsonObject) -> JsonObject:
    """Returns the schema with unlisted properties forbidden, unless it has a rule for them."""
    if parameters.keys() & {"additionalProperties", "patternProperties"}:
        return parameters
    # Names that are listed only in a branch such as `anyOf`, or behind a `$ref`, are added to
    # `properties`. Otherwise `additionalProperties` would forbid them.
    properties = parameters.get("properties", {})
    if elsewhere := {path[0] for path in listed_names(parameters)} - properties.keys():
        parameters = parameters | {"properties": properties | {n: {} for n in sorted(elsewhere)}}
    return parameters | {"additionalProperties": False}


def listed_names(schema: JsonObject) -> set[tuple[str, ...]]:
    """Returns the path of each property that a schema lists, at any depth.

    Paths have no list indexes: the `sku` of each item in `lines` is `("lines", "sku")`.
    """
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    found: set[tuple[str, ...]] = set()
    # Each entry is a subschema, its path, and the references that were followed to reach it.
    pending: deque[tuple[Json, tuple[str, ...], tuple[str, ...]]] = deque([(schema, (), ())])
    while pending and len(found) < _MAX_LISTED_NAMES:
        part, path, references = pending.popleft()
        if not isinstance(part, dict):
            continue
        if (reference := part.get("$ref")) and reference not in references:
            with suppress(Unresolvable):
                pending.append(
                    (resolver.lookup(reference).contents, path, (*references, reference))
                )
        for name, inner in part.get("properties", {}).items():
            found.add((*path, name))
            pending.append((inner, (*path, name), references))
        if isinstance(required := part.get("required"), list):  # In draft 3 it is a boolean.
            found.update((*path, name) for name in required)
        inner_parts = (
            part.get("items") if path else None,  # The root is an object, which has no items.
            *(part.get(key) for key in ("if", "then", "else")),
            *(member for key in ("anyOf", "oneOf", "allOf") for member in part.get(key, ())),
            *part.get("dependentSchemas", {}).values(),
        )
        pending += ((inner, path, references) for inner in inner_parts)
    return found


def has_path(value: Json, path: tuple[str, ...]) -> bool:
    """Returns True if the value has a path from `listed_names`. In a list, any item may have it."""
    if isinstance(value, list) and path:
        return any(has_path(item, path) for item in value)
    return not path or (
        isinstance(value, dict) and path[0] in value and has_path(value[path[0]], path[1:])
    )


def _is_whole_float(value: Json) -> bool:
    return isinstance(value, float) and value.is_integer()


def _has_whole_float(value: Json) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_whole_float, value.values() if isinstance(value, dict) else value))
    return _is_whole_float(value)


def _with_branch_errors(errors: Iterable[ValidationError]) -> list[ValidationError]:
    """Returns the errors, each followed by the errors of its `anyOf` or `oneOf` branches."""
    flat = []
    for error in errors:
        flat += [error, *_with_branch_errors(error.context or ())]
    return flat


def _subschemas(resource: SchemaResource) -> Iterator[JsonObject]:
    if isinstance(resource.contents, dict):
        yield resource.contents
        for part in resource.subresources():
            yield from _subschemas(part)


def _require_known_keywords(part: JsonObject) -> None:
    """Raises ValueError for a key that looks like a misspelt keyword.

    JSON Schema ignores unknown keywords, so `maximun: 100` would allow any amount.
    """
    for key in part.keys() - Draft202012Validator.VALIDATORS.keys():
        for word, meant in _KEYWORDS.items():
            if is_typo(normalize(key), word) and not key.startswith(("x-", "$def")):
                raise ValueError(f"unknown keyword {key!r}; did you mean {meant!r}?")


@cache
def _with_safe_keywords(dialect: Any) -> Any:
    """Returns the validator class with our own versions of some keywords.

    jsonschema's versions match regexes with no timeout, take quadratic time, or round floats.
    """
    replacements = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
    }
    return extend(dialect, replacements)  # type: ignore[no-untyped-call]


@lru_cache(1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    # Python's `$` also matches before a final newline, so it is replaced with `\Z`.
    return regex.compile(_END_ANCHOR.sub(r"\\Z", pattern))


@_SCHEMA_FORMATS.checks("regex", raises=regex.error)
def _is_pattern(value: object) -> bool:
    return not isinstance(value, str) or bool(_compiled(value))


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(
            _compiled(pattern).search(text, concurrent=False, timeout=MATCH_TIMEOUT_SECONDS)
        )
    except (TimeoutError, MemoryError):
        raise TimeoutError(repr(pattern)) from None


def _pattern(_: Any, pattern: str, value: Json, __: JsonObject) -> _Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, patterns: JsonObject, value: Json, _: JsonObject
) -> _Errors:
    for pattern, part in patterns.items() if isinstance(value, dict) else ():
        for key in (key for key in value if _matches(pattern, key)):
            yield from validator.descend(value[key], part, path=key, schema_path=pattern)


def _additional_properties(validator: Any, part: Json, value: Json, schema: JsonObject) -> _Errors:
    """Matches `patternProperties` with a timeout, and leaves the other keys to jsonschema."""
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        value = {k: v for k, v in value.items() if not any(_matches(p, k) for p in patterns)}
        schema = {"properties": schema.get("properties", {})}
    check: Any = Draft202012Validator.VALIDATORS["additionalProperties"]
    yield from check(validator, part, value, schema)


def _unique_items(_: Any, unique: bool, value: Json, __: JsonObject) -> _Errors:
    if unique and isinstance(value, list):
        items = (int(v) if isinstance(v, float) and v.is_integer() else v for v in value)
        if len(set(map(digest, items))) < len(value):
            yield ValidationError(f"{value!r} has non-unique elements")


def _multiple_of(_: Any, step: float, value: Json, __: JsonObject) -> _Errors:
    """Checks `multipleOf` in decimal, because as floats 19.99 is not a multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")
