"""The building blocks of definitions, which users write in Python or in YAML alike."""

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

_UNITS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_PART = re.compile(r"([0-9]++(?:\.[0-9]++)?) *(ms|s|m|h|d|w) *")
_UNFILLED = re.compile(r"\$\{.*|\$[A-Z_]+|%[A-Z_]+%")
_LONGEST = 3650 * _UNITS["d"]


def millis(duration: object) -> Millis:
    """Reads `1.5s`, `1h30m`, a number of seconds or a timedelta."""
    total: float
    if isinstance(duration, timedelta):
        total = to_millis(duration)
    elif re.fullmatch(r"[0-9]+(\.[0-9]+)?", text := str(duration).strip()):
        total = float(text) * 1000
    elif re.fullmatch(f"(?:{_PART.pattern})++", text):
        total = sum(float(amount) * _UNITS[unit] for amount, unit in _PART.findall(text))
    else:
        raise ValueError(f"{duration!r} is not a duration such as 500ms, 1.5s, 5m, 4h or 7d")
    if not 1 <= total <= _LONGEST:
        raise ValueError(f"{duration!r} must be between a millisecond and ten years")
    return round(total)


def _duration(value: T) -> T:
    millis(value)
    return value


def require_name(name: str) -> str:
    # Names become parts of routing keys, and model servers restrict those of tools.
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise ValueError(f"the name {name!r} may have only letters, digits, _ and -, at most 64")
    return name


def require_http_url(url: str) -> str:
    with suppress(ValueError):  # Its message quotes a part of the URL, perhaps a password.
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("must be a URL such as http://host:8000/path or https://host/path")


def require_filled(secret: str) -> str:
    if _UNFILLED.fullmatch(secret):  # As a key, it would be easy to guess.
        raise ValueError("this looks like an environment variable; write it as ${NAME}")
    return secret


def shaped(pattern: str, shape: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text := text.strip()):
            raise ValueError(f"must be {shape}")
        return text

    return AfterValidator(check)


Duration = Annotated[str | float | timedelta, PlainValidator(_duration)]
Name = Annotated[str, AfterValidator(require_name)]
HttpUrl = Annotated[str, AfterValidator(require_http_url)]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def definition(cls: type[T]) -> type[T]:
    """A frozen, validated dataclass that answers an unknown key with the nearest valid one."""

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
