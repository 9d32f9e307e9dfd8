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

# A word boundary would miss `enabledryrun`, so the words that end in "dry" are listed instead.
_BEFORE_DRY = ("foun", "laun", "sun", "husban", "heral", "ribal", "taw", "wizar", "balla")
DRY_RUN = re.compile("".join(f"(?<!{s})" for s in _BEFORE_DRY) + r"dry[\W_]?run", re.IGNORECASE)

_MOST_NAMED = 3  # Unknown names in one error.
_NO_ID = ("", 0, "00000000-0000-0000-0000-000000000000")
_YEAR_ONE = -62_135_596_800  # Go's zero time and .NET's DateTime.MinValue.
_EPOCH_TEXT = re.compile(r"(-?[0-9]{1,30}(?:\.[0-9]+)?)|/Date\((-?[0-9]{1,30})(?:[+-][0-9]{4})?\)/")
_LEAP_SECOND = re.compile(r"(?<=[Tt ][0-9]{2}:59):60")
_ZONE_NAME = re.compile(r"(?:\[[^\[\]]*\])+$")  # RFC 9557, and Java's ZonedDateTime.


def normalize_keys(
    data: JsonObject, fields: Mapping[str, str], required: Collection[str]
) -> JsonObject:
    """Without nulls, and under the names that `fields` gives to each squashed spelling."""
    found: JsonObject = {}
    keys: dict[str, str] = {}
    for key, value in data.items():
        name = fields.get(key) or fields.get(normalize(key), key)
        if value is None:
            if name in required:
                found.setdefault(name, None)
        elif name not in keys or (found[name] in _NO_ID and name.endswith("_id")):
            found[name], keys[name] = value, key
        elif str(found[name]) != str(value) and not (value in _NO_ID and name.endswith("_id")):
            raise ValueError(f"{name}: {keys[name]!r} and {key!r} both mean it, and they differ")
    return found


def has_value(value: Json) -> bool:
    """Tells a value from what serializers write for an unset field.

    `false` and 0 are values, because `"approved": false` and `"cents": 0` say something.
    """
    if isinstance(value, dict):  # Go writes an unset struct with all of its fields.
        return any(map(has_value, value.values()))
    if isinstance(value, int | float) and not value:
        return True
    return not (value in (None, [], *_NO_ID) or _is_no_time(value))


def describe_unknown(kind: str, names: Sequence[str], known: Collection[str]) -> str:
    """Names each unknown field or parameter, with the nearest valid one."""
    faults = []
    for name in map(shorten, names[:_MOST_NAMED]):
        printable = shorten(repr(name)[1:-1], 60)
        faults.append(f"{printable}: unknown {kind}; {suggest(to_snake(name), known)}")
    more = [f"and {len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return "; ".join(faults + more)


def dry_run_key(data: JsonObject) -> str | None:
    """Finds the key, if any, with which a caller's own data asks for a dry run."""
    for key, value in data.items():
        is_named = normalize(key) in ("dryrun", "isdryrun", "xdryrun")
        if is_named and value and str(value).strip().lower() not in ("false", "no", "off", "0"):
            return key
    return None


def _id_text(value: object) -> object:
    if isinstance(value, float):
        if not (value.is_integer() and abs(value) < 2**53):
            raise ValueError("as a float it may have lost digits; send an integer or text")
        return str(int(value))
    return str(value) if type(value) is int else value


def _usable_in_a_url(text: str) -> str:
    if not text.isprintable() or text in (".", ".."):
        raise ValueError("must be printable text other than '.' and '..'")
    return text


def _no_id(value: object) -> object:
    return None if value in _NO_ID and value is not False else value


def no_text(value: object) -> object:
    """Go has no null for a string."""
    return None if value == "" else value


def clear_key(value: object) -> object:
    """Taken for an id, a zero would make all tasks one. Taken for none, it would repeat one."""
    if value != "" and _no_id(value) is None and value is not None:
        raise ValueError('zero may mean that it is unset; send null, or text such as "0"')
    return value


def lower_case(value: object) -> object:
    """Java and .NET write an enum's name as it is declared."""
    return value.lower() or None if isinstance(value, str) else value


def _is_no_time(value: object) -> bool:
    zeros = ("", 0, _YEAR_ONE, _YEAR_ONE * 1000)
    return value in zeros or (isinstance(value, str) and value.startswith("0001-01-01"))


def _moment(value: object) -> object:
    if isinstance(value, str) and (epoch := _EPOCH_TEXT.fullmatch(value)):
        value = float(epoch[1] or epoch[2])
    if value is None or (_is_no_time(value) and value is not False):
        return None
    if isinstance(value, int | float):
        # Anything else is likelier a duration, a date in digits, or microseconds.
        if 1e9 <= value < 1e10 or 1e12 <= value < 1e13:
            return to_datetime(round(value * 1000 if value < 1e10 else value))
        raise ValueError("a number must be seconds or milliseconds since 1970, after 2001")
    if isinstance(value, str):
        return _LEAP_SECOND.sub(":59", _ZONE_NAME.sub("", value[:200]))
    return value


def _after_year_one(moment: datetime | None) -> datetime | None:
    if moment and moment < datetime.min.replace(tzinfo=UTC) + timedelta(days=2):
        raise ValueError("it is out of range")
    return moment


Id = Annotated[
    str,
    Field(min_length=1, max_length=200),
    BeforeValidator(_id_text, json_schema_input_type=str | int),
    AfterValidator(_usable_in_a_url),
]
_ids = TypeAdapter(Id)


def is_id(text: str) -> bool:
    try:
        return bool(_ids.validate_python(text))
    except ValueError:
        return False


OptionalId = Annotated[
    Id | None,
    BeforeValidator(
        _no_id, json_schema_input_type=Annotated[str, Field(max_length=200)] | int | None
    ),
]
Timestamp = Annotated[
    AwareDatetime | None,
    BeforeValidator(_moment, json_schema_input_type=AwareDatetime | float | None),
    AfterValidator(_after_year_one),
]
