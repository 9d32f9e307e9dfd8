"""Reads names, ids and times as other languages' JSON libraries write them, and never guesses."""

import re
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, Field, TypeAdapter
from pydantic.alias_generators import to_snake

from handrail.util.errors import suggest
from handrail.util.json import Json, JsonObject
from handrail.util.text import normalize, shorten
from handrail.util.time import to_datetime

# DRY_RUN must match `enabledryrun` but not `laundry_run`. A word boundary would miss the first, so
# ordinary words that end in "dry" are excluded instead. This lists them without the "dry".
_BEFORE_DRY = ("foun", "laun", "sun", "husban", "heral", "ribal", "taw", "wizar", "balla")
DRY_RUN = re.compile("".join(f"(?<!{s})" for s in _BEFORE_DRY) + r"dry[\W_]?run", re.IGNORECASE)

_MAX_NAMES_IN_ERROR = 3
# What serializers write for an id that is not set.
_UNSET_IDS = ("", 0, "00000000-0000-0000-0000-000000000000")
_YEAR_ONE_SECONDS = -62_135_596_800  # Go's zero time and .NET's DateTime.MinValue.
_EPOCH_TEXT = re.compile(r"(-?[0-9]{1,30}(?:\.[0-9]+)?)|/Date\((-?[0-9]{1,30})(?:[+-][0-9]{4})?\)/")
_LEAP_SECOND = re.compile(r"(?<=[Tt ][0-9]{2}:59):60")
_ZONE_NAME = re.compile(r"(?:\[[^\[\]]*\])+$")  # RFC 9557, and Java's ZonedDateTime.


def normalize_keys(
    data: JsonObject, fields: Mapping[str, str], required: Collection[str]
) -> JsonObject:
    """Returns `data` with each key renamed to its field's name, and without optional nulls.

    `fields` maps exact and normalized spellings to field names. Raises ValueError if two keys
    name the same field and have different values. An unset id does not count as different.
    """
    found: JsonObject = {}
    original_keys: dict[str, str] = {}
    for key, value in data.items():
        name = fields.get(key) or fields.get(normalize(key), key)
        is_id_field = name.endswith("_id")
        if value is None:
            if name in required:
                found.setdefault(name, None)
        elif name not in original_keys or (is_id_field and found[name] in _UNSET_IDS):
            found[name] = value
            original_keys[name] = key
        elif str(found[name]) != str(value) and not (is_id_field and value in _UNSET_IDS):
            first = original_keys[name]
            raise ValueError(
                f"{name}: {first!r} and {key!r} both name this field, and their values differ"
            )
    return found


def has_value(value: Json) -> bool:
    """Returns False for what serializers write for an unset field, such as null or empty text.

    `false` and 0 are values, because `"approved": false` and `"cents": 0` say something.
    """
    if isinstance(value, dict):  # Go writes an unset struct with all of its fields.
        return any(map(has_value, value.values()))
    if isinstance(value, int | float) and not value:
        return True
    return not (value in (None, [], *_UNSET_IDS) or _is_unset_time(value))


def describe_unknown(kind: str, names: Sequence[str], known: Collection[str]) -> str:
    """Returns an error message that lists unknown names, each with the nearest valid name."""
    problems = []
    for name in map(shorten, names[:_MAX_NAMES_IN_ERROR]):
        printable = shorten(repr(name)[1:-1], 60)
        problems.append(f"{printable}: unknown {kind}; {suggest(to_snake(name), known)}")
    if len(names) > _MAX_NAMES_IN_ERROR:
        problems.append(f"and {len(names) - _MAX_NAMES_IN_ERROR} more")
    return "; ".join(problems)


def dry_run_key(data: JsonObject) -> str | None:
    """Finds the key, if any, with which a caller's own data asks for a dry run."""
    for key, value in data.items():
        is_dry_run_key = normalize(key) in ("dryrun", "isdryrun", "xdryrun")
        if not (is_dry_run_key and value):
            continue
        if str(value).strip().lower() not in ("false", "no", "off", "0"):
            return key
    return None


def _id_as_text(value: object) -> object:
    """Converts an id that was sent as a number to text."""
    if isinstance(value, float):
        if not (value.is_integer() and abs(value) < 2**53):
            raise ValueError("as a float it may have lost digits; send an integer or text")
        return str(int(value))
    return str(value) if type(value) is int else value


def _require_usable_in_url(text: str) -> str:
    if not text.isprintable() or text in (".", ".."):
        raise ValueError("must be printable text other than '.' and '..'")
    return text


def _unset_id_as_none(value: object) -> object:
    return None if value in _UNSET_IDS and value is not False else value


def empty_as_none(value: object) -> object:
    """Converts empty text to None, because Go has no null for a string."""
    return None if value == "" else value


def refuse_zero_id(value: object) -> object:
    """Refuses a task id of zero, which may be a real id or an unset one.

    Reading an unset zero as an id would merge different tasks. Reading a real zero as unset would
    run a resent task twice.
    """
    if value != "" and _unset_id_as_none(value) is None and value is not None:
        raise ValueError(
            '0 is ambiguous, as it may stand for unset; send null, or text such as "0"'
        )
    return value


def lower_case(value: object) -> object:
    """Lowercases text, because Java and .NET capitalize enum names. Empty text becomes None."""
    return value.lower() or None if isinstance(value, str) else value


def _is_unset_time(value: object) -> bool:
    zeros = ("", 0, _YEAR_ONE_SECONDS, _YEAR_ONE_SECONDS * 1000)
    return value in zeros or (isinstance(value, str) and value.startswith("0001-01-01"))


def _normalize_time(value: object) -> object:
    """Converts other languages' formats of a time to one that pydantic reads, or to None."""
    if isinstance(value, str) and (epoch := _EPOCH_TEXT.fullmatch(value)):
        value = float(epoch[1] or epoch[2])
    if value is None or (_is_unset_time(value) and value is not False):
        return None
    if isinstance(value, int | float):
        # Accept seconds or milliseconds since 1970, for the years 2001 to 2286. A number outside
        # these ranges is more likely a duration, a date in digits, or microseconds.
        if 1e9 <= value < 1e10 or 1e12 <= value < 1e13:
            return to_datetime(round(value * 1000 if value < 1e10 else value))
        raise ValueError("a number must be seconds or milliseconds since 1970, after 2001")
    if isinstance(value, str):
        return _LEAP_SECOND.sub(":59", _ZONE_NAME.sub("", value[:200]))
    return value


def _require_after_year_one(moment: datetime | None) -> datetime | None:
    if moment and moment < datetime.min.replace(tzinfo=UTC) + timedelta(days=2):
        raise ValueError("it is out of range")
    return moment


Id = Annotated[
    str,
    Field(min_length=1, max_length=200),
    BeforeValidator(_id_as_text, json_schema_input_type=str | int),
    AfterValidator(_require_usable_in_url),
]
_id_adapter = TypeAdapter(Id)


def is_id(text: str) -> bool:
    try:
        return bool(_id_adapter.validate_python(text))
    except ValueError:
        return False


OptionalId = Annotated[
    Id | None,
    BeforeValidator(
        _unset_id_as_none, json_schema_input_type=Annotated[str, Field(max_length=200)] | int | None
    ),
]
Timestamp = Annotated[
    AwareDatetime | None,
    BeforeValidator(_normalize_time, json_schema_input_type=AwareDatetime | float | None),
    AfterValidator(_require_after_year_one),
]
