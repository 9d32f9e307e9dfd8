"""Provides the field types and the class decorator of definitions, in Python and in YAML."""

import dataclasses
import re
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, TypeVar, cast, dataclass_transform
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, PlainValidator, model_validator
from pydantic.dataclasses import dataclass
from pydantic_core import ArgsKwargs

from handrail.util.errors import suggest
from handrail.util.time import Millis, to_millis

T = TypeVar("T")

_UNIT_MILLIS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_DURATION_PART = re.compile(r"([0-9]++(?:\.[0-9]++)?) *(ms|s|m|h|d|w) *")
_UNEXPANDED_VARIABLE = re.compile(r"\$\{.*|\$[A-Z_]+|%[A-Z_]+%")
_MAX_DURATION_MILLIS = 3650 * _UNIT_MILLIS["d"]


def millis(duration: object) -> Millis:
    """Converts `1.5s`, `1h30m`, a number of seconds or a timedelta to milliseconds.

    Raises ValueError for anything else, and for less than a millisecond or more than ten years.
    """
    total: float
    if isinstance(duration, timedelta):
        total = to_millis(duration)
    elif re.fullmatch(r"[0-9]+(\.[0-9]+)?", text := str(duration).strip()):
        total = float(text) * 1000
    elif re.fullmatch(f"(?:{_DURATION_PART.pattern})++", text):
        total = sum(
            float(amount) * _UNIT_MILLIS[unit] for amount, unit in _DURATION_PART.findall(text)
        )
    else:
        raise ValueError(f"{duration!r} is not a duration such as 500ms, 1.5s, 5m, 4h or 7d")
    if not 1 <= total <= _MAX_DURATION_MILLIS:
        raise ValueError(f"{duration!r} must be between a millisecond and ten years")
    return round(total)


def _require_duration(value: T) -> T:
    millis(value)
    return value


def require_name(name: str) -> str:
    # Few characters are allowed, because names become parts of AMQP routing keys, and because model
    # servers restrict the names of tools.
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise ValueError(f"the name {name!r} may have only letters, digits, _ and -, at most 64")
    return name


def require_http_url(url: str) -> str:
    with suppress(ValueError):  # The error would quote a part of the URL, perhaps a password.
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("must be a URL such as http://host:8000/path or https://host/path")


def require_filled(secret: str) -> str:
    """Returns a secret, or raises ValueError if it looks like a variable, such as `$API_KEY`.

    Taken literally, such a key would be easy to guess.
    """
    if _UNEXPANDED_VARIABLE.fullmatch(secret):
        raise ValueError("this looks like an environment variable; write it as ${NAME}")
    return secret


def matching(pattern: str, description: str) -> AfterValidator:
    """Returns a validator that strips text and requires it to match a pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text := text.strip()):
            raise ValueError(f"must be {description}")
        return text

    return AfterValidator(check)


Duration = Annotated[str | float | timedelta, PlainValidator(_require_duration)]
Name = Annotated[str, AfterValidator(require_name)]
HttpUrl = Annotated[str, AfterValidator(require_http_url)]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def definition(cls: type[T]) -> type[T]:
    """Makes a class a frozen, validated dataclass. An unknown key's error suggests a valid key."""

    def known_keys(owner: Any, data: Any) -> Any:
        keys = data.kwargs if isinstance(data, ArgsKwargs) else data
        if not isinstance(keys, dict):
            return data
        known = [field.name for field in dataclasses.fields(owner)]
        for key in keys:
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), known)}")
        return data

    cls._known_keys = model_validator(mode="before")(classmethod(known_keys))  # type: ignore[attr-defined, arg-type]
    config = ConfigDict(
        extra="forbid",
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )
    return cast(type[T], dataclass(cls, frozen=True, config=config))
