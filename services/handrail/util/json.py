"""Reads and writes JSON, within limits that keep a message safe to process."""

import codecs
import json
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from handrail.util.text import shorten

Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]
MAX_PAYLOAD_BYTES = 1 << 20
MAX_DEPTH = 100
encode = msgspec.json.Encoder().encode


class RepeatedKey(ValueError):
    """A JSON object has the same key twice, with different values."""


def parse(data: bytes | str) -> Json:
    """Parses untrusted JSON. Raises ValueError if it is invalid or deeper than MAX_DEPTH."""
    text = data.encode() if isinstance(data, str) else data.removeprefix(codecs.BOM_UTF8)
    try:
        value = msgspec.json.decode(text)
        # MAX_DEPTH is well below pydantic's limit of 200 levels, because events and views add
        # levels around the value. Counting brackets first avoids walking most values.
        brackets = text.count(b"[") + text.count(b"{")
        too_deep = (
            brackets > MAX_DEPTH and isinstance(value, dict | list) and _depth(value) > MAX_DEPTH
        )
    except RecursionError:
        too_deep = True
    if too_deep:
        raise ValueError(f"more than {MAX_DEPTH} levels of nesting")
    return value


def parse_unambiguous(data: bytes | str) -> Json:
    """Parses like `parse`, but also raises RepeatedKey if a key has two different values.

    Use it for input that Handrail acts on, because parsers disagree about which value counts.
    """
    value = parse(data)
    text = data if isinstance(data, str) else data.removeprefix(codecs.BOM_UTF8).decode()
    _conflict_detector.decode(text)
    return value


def _refuse_conflicting_keys(pairs: list[tuple[str, Json]]) -> JsonObject:
    if len(members := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if value != members[key]:
                raise RepeatedKey(f"{shorten(key, 40)}: it is given twice, with different values")
    return members


_conflict_detector = json.JSONDecoder(object_pairs_hook=_refuse_conflicting_keys)


def _depth(value: Json) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(item) for item in items if isinstance(item, dict | list)), default=0)


def as_text(value: Json) -> str:
    """Returns a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def leaves(value: Json, name: str = "") -> Iterator[tuple[str, Json]]:
    """Yields `(key, value)` for each scalar in a JSON value, with the nearest key above it."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for key, item in items:
            yield from leaves(item, key)
    else:
        yield name, value
