"""JSON, time and identity, spelled one way everywhere."""

import codecs
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from typing import Any, TypeAlias

import msgspec
from pydantic import ValidationError

Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]
Instant: TypeAlias = int  # Milliseconds since the epoch, on Redis's clock.
Millis: TypeAlias = int

MAX_PAYLOAD_BYTES = 1 << 20
CLOCK_ERROR: Millis = 250  # How far two replicas' readings of that clock can differ.

DEEPEST = 100
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_canonical = msgspec.json.Encoder(order="sorted")

encode = msgspec.json.Encoder().encode


class RepeatedKey(ValueError):
    pass


def parse(data: bytes | str) -> Json:
    """Read JSON from outside. Raises ValueError, also past 100 levels of nesting."""
    text = data.encode() if isinstance(data, str) else data.removeprefix(codecs.BOM_UTF8)
    try:
        value = msgspec.json.decode(text)
        # Pydantic reads 200 levels, and the value must still be readable inside events and views.
        brackets = text.count(b"[") + text.count(b"{")
        too_deep = brackets > DEEPEST and isinstance(value, dict | list) and _depth(value) > DEEPEST
    except RecursionError:
        too_deep = True
    if too_deep:
        raise ValueError(f"more than {DEEPEST} levels of nesting")
    return value


def parse_unambiguous(data: bytes | str) -> Json:
    """`parse`, for what is acted on: readers disagree about which of a repeated key counts."""
    value = parse(data)
    _repeats.decode(data if isinstance(data, str) else data.removeprefix(codecs.BOM_UTF8).decode())
    return value


def _agreed(pairs: list[tuple[str, Json]]) -> JsonObject:
    if len(members := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if value != members[key]:
                raise RepeatedKey(f"{shorten(key, 40)}: it is given twice, with different values")
    return members


_repeats = json.JSONDecoder(object_pairs_hook=_agreed)


def _depth(value: Json) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(item) for item in items if isinstance(item, dict | list)), default=0)


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def digest(*parts: object) -> str:
    """A 128-bit name for JSON values that ignores the order of keys."""
    return hashlib.sha256(_canonical.encode(parts)).hexdigest()[:32]


def to_millis(span: timedelta) -> Millis:
    return span // timedelta(milliseconds=1)


def to_instant(moment: datetime) -> Instant:
    return to_millis(moment - _EPOCH)


def to_datetime(instant: Instant) -> datetime:
    return _EPOCH + timedelta(milliseconds=instant)


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def squashed(name: str) -> str:
    """Equal for `dry_run`, `dryRun`, `DRY-RUN` and `dry run`."""
    return "".join(filter(str.isalnum, name[:100])).lower()


def is_slip(word: str, meant: str) -> bool:
    """They differ by no more than one letter added, lost or changed, or two swapped."""
    if abs(len(word) - len(meant)) > 1:
        return False
    same = next((n for n, (a, b) in enumerate(zip(word, meant, strict=False)) if a != b), len(word))
    one, other = word[same:], meant[same:]
    swapped = one[1::-1] + one[2:]
    return other in (one[1:], swapped) or other[1:] in (one, one[1:])


def misspelt(words: Iterable[str], known: Collection[str]) -> str | None:
    """For names that may rightly be unknown: a complaint about one that is nearly a known one."""
    for word in words:
        if word not in known and (near := get_close_matches(word, known, n=1, cutoff=0.75)):
            return f"{word!r} is unknown; did you mean {near[0]!r}?"
    return None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message about an unknown name."""
    known = sorted(choices)
    if near := get_close_matches(word[:200], known, n=1):
        return f"did you mean {near[0]!r}?"
    return shorten("the choices are " + ", ".join(known)) if known else "there are none"


def explain(error: ValidationError) -> list[str]:
    """One line per fault, naming its field and never its value, which may be a secret."""
    lines = []
    for fault in error.errors(include_url=False, include_input=False):
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "sequence_str":
            message = "must be a list, such as [one, two]"
        path = ".".join(shorten(str(part), 80) for part in fault["loc"])
        lines.append(f"{path}: {message}" if path else message)
    return lines


def leaves(value: Json, name: str = "") -> Iterator[tuple[str, Json]]:
    """Yield each plain value, with the name of the nearest key above it."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for key, item in items:
            yield from leaves(item, key)
    else:
        yield name, value
