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

MATCH_SECONDS = 0.5  # Of processor time. A worker that is stuck for long loses all its leases.

_ANNOTATIONS = ("$schema", "title", "description")
_KEYWORDS = {normalize(name): name for name in Draft202012Validator.VALIDATORS if len(name) > 3}
_OPEN_ENDED = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf", "if"}
_FAULTS_COMPARED = 20
_MOST_NAMES = 10_000
_DOLLAR = regex.compile(r"(?:\\.|\[(?:\\.|[^\\\]])*\])(*SKIP)(*FAIL)|\$")
_OWN_FORMATS = FormatChecker(formats=())

Faults = Iterator[ValidationError]


class Schema:
    def __init__(self, schema: JsonObject) -> None:
        dialect = _bounded(validator_for(schema, Draft202012Validator))
        # A `$ref` to a root that names its dialect would go on in the library's own class.
        root = {key: value for key, value in schema.items() if key != "$schema"}
        self._validator = dialect(root, registry=Registry(), format_checker=dialect.FORMAT_CHECKER)

    def with_integers(self, value: JsonObject) -> JsonObject:
        """Return a valid value with 50 for 50.0 wherever an integer is meant. Raises ValueError."""
        if not _has_whole_float(value):
            return value
        value = copy.deepcopy(value)
        for fault in _flattened(self._strict_about_integers.iter_errors(value)):
            number: Json = fault.instance
            wanted = fault.validator_value
            if fault.validator == "type" and "integer" in str(wanted) and _is_whole_float(number):
                if abs(number) >= 2**53:
                    place = ".".join(map(str, fault.absolute_path))
                    raise ValueError(f"{place}: {number} may have lost digits; write the integer")
                *path, last = fault.absolute_path
                holder: Json = value
                for key in path:
                    holder = holder[key]
                holder[last] = int(number)
        return value

    @cached_property
    def _strict_about_integers(self) -> Any:
        dialect = type(self._validator)
        types = dialect.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
        strict = extend(dialect, type_checker=types)  # type: ignore[no-untyped-call]
        return strict(self._validator.schema, registry=Registry())

    def fault(self, value: Json) -> str | None:
        """What is wrong with the value, if anything."""
        try:
            errors = list(islice(self._validator.iter_errors(value), _FAULTS_COMPARED))
        except TimeoutError as error:
            return shorten(f"a text takes too long to match against {error}")
        except RecursionError:
            return "it is nested too deeply for its schema"
        except Unresolvable as error:  # An inner `$id` can lead a reference astray.
            return shorten(f"its schema's $ref {error.ref!r} leads nowhere")
        if not errors:
            return None
        fault = best_match(errors)
        # The reason comes after the value, which may be long.
        message = fault.message.replace(shown := repr(fault.instance), shorten(shown, 120), 1)
        path = ".".join(map(str, fault.absolute_path))
        return shorten(f"{path}: {message}" if path else message)


def require_schema(schema: JsonObject) -> JsonObject:
    """Raise ValueError unless this is a JSON Schema whose references all lead inside it."""
    try:
        if not isinstance(schema.get("$schema", ""), str):
            raise SchemaError("$schema must be a URI")
        dialect: Any = validator_for(schema, Draft202012Validator)
        dialect.check_schema(schema, _OWN_FORMATS)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema: {error.json_path}: {error.message}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    keywords = {*Draft202012Validator.VALIDATORS, *_ANNOTATIONS}
    if schema and keywords.isdisjoint(schema):  # It would be valid, and allow anything.
        raise ValueError("not a JSON Schema: fields go under {type: object, properties: {…}}")
    root = DRAFT202012.create_resource(schema)
    for part in _parts(root):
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
    """With no arguments but those listed, unless the schema itself speaks of others."""
    is_settled = parameters.keys() & _OPEN_ENDED
    return parameters if is_settled else parameters | {"additionalProperties": False}


def listed_names(schema: JsonObject) -> set[tuple[str, ...]]:
    """Return the path of each property that a schema lists, at any depth. Lists add no step."""
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    found: set[tuple[str, ...]] = set()
    pending: deque[tuple[Json, tuple[str, ...], tuple[str, ...]]] = deque([(schema, (), ())])
    while pending and len(found) < _MOST_NAMES:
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
        members = (member for key in ("anyOf", "oneOf", "allOf") for member in part.get(key, ()))
        pending += ((inner, path, references) for inner in (part.get("items"), *members))
    return found


def has_path(value: Json, path: tuple[str, ...]) -> bool:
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


def _flattened(faults: Iterable[ValidationError]) -> list[ValidationError]:
    """Return the faults, with those of each branch of an `anyOf` or `oneOf`."""
    return [inner for fault in faults for inner in (fault, *_flattened(fault.context or ()))]


def _parts(resource: SchemaResource) -> Iterator[JsonObject]:
    if isinstance(resource.contents, dict):
        yield resource.contents
        for part in resource.subresources():
            yield from _parts(part)


def _require_known_keywords(part: JsonObject) -> None:
    """JSON Schema ignores an unknown keyword, so `maximun: 100` would allow any amount."""
    for key in part.keys() - Draft202012Validator.VALIDATORS.keys():
        for word, meant in _KEYWORDS.items():
            if is_typo(normalize(key), word) and not key.startswith(("x-", "$def")):
                raise ValueError(f"unknown keyword {key!r}; did you mean {meant!r}?")


@cache
def _bounded(dialect: Any) -> Any:
    """Without the library's keywords that backtrack, take quadratic time or round."""
    own = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
    }
    return extend(dialect, own)  # type: ignore[no-untyped-call]


@lru_cache(1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(_DOLLAR.sub(r"\\Z", pattern))  # Python's `$` lets a last newline pass.


@_OWN_FORMATS.checks("regex", raises=regex.error)
def _is_pattern(value: object) -> bool:
    return not isinstance(value, str) or bool(_compiled(value))


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(_compiled(pattern).search(text, concurrent=False, timeout=MATCH_SECONDS))
    except (TimeoutError, MemoryError):
        raise TimeoutError(repr(pattern)) from None


def _pattern(_: Any, pattern: str, value: Json, __: JsonObject) -> Faults:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: JsonObject, value: Json, _: JsonObject) -> Faults:
    for pattern, part in patterns.items() if isinstance(value, dict) else ():
        for key in (key for key in value if _matches(pattern, key)):
            yield from validator.descend(value[key], part, path=key, schema_path=pattern)


def _additional_properties(validator: Any, part: Json, value: Json, schema: JsonObject) -> Faults:
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        value = {k: v for k, v in value.items() if not any(_matches(p, k) for p in patterns)}
        schema = {"properties": schema.get("properties", {})}
    check: Any = Draft202012Validator.VALIDATORS["additionalProperties"]
    yield from check(validator, part, value, schema)


def _unique_items(_: Any, unique: bool, value: Json, __: JsonObject) -> Faults:
    if unique and isinstance(value, list):
        items = (int(v) if isinstance(v, float) and v.is_integer() else v for v in value)
        if len(set(map(digest, items))) < len(value):
            yield ValidationError(f"{value!r} has non-unique elements")


def _multiple_of(_: Any, step: float, value: Json, __: JsonObject) -> Faults:
    """In decimal: as floats, 19.99 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")
