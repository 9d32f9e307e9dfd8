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
    pass


def parse(data: bytes | str) -> Json:
    """Read JSON from outside. Raises ValueError, also past 100 levels of nesting."""
    text = data.encode() if isinstance(data, str) else data.removeprefix(codecs.BOM_UTF8)
    try:
        value = msgspec.json.decode(text)
        # Pydantic reads 200 levels, and the value must still be readable inside events and views.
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


def leaves(value: Json, name: str = "") -> Iterator[tuple[str, Json]]:
    """Yield each plain value, with the name of the nearest key above it."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for key, item in items:
            yield from leaves(item, key)
    else:
        yield name, value
