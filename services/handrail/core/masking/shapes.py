"""Finds fields in JSON whose name is not their key, but stands beside them or above them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from handrail.util.json import Json, JsonObject
from handrail.util.text import normalize

_NAME_KEYS = ("name", "key", "field", "Name", "Key", "Field")
_VALUE_KEYS = {"value", "values", "rejectedvalue"}
_HEADER_KEYS = ("columns", "headers", "fields")


@dataclass(frozen=True)
class Secret:
    value: Json


def marked(value: Json, is_field: Callable[[str], bool]) -> Json:
    """Wrap the sensitive values of a list of pairs, a named value or a table in `Secret`."""

    def is_name(name: Json) -> bool:
        names = map(name.get, _NAME_KEYS) if isinstance(name, dict) else [name]
        return any(isinstance(one, str) and is_field(one) for one in names)

    if isinstance(value, list | tuple):
        return [_row(item, [1]) if _is_pair(item) and is_name(item[0]) else item for item in value]
    if is_name(value):
        value = {k: Secret(v) if normalize(k) in _VALUE_KEYS else v for k, v in value.items()}
    for key in _HEADER_KEYS:
        header = value[key] if isinstance(value.get(key), list | tuple) else ()
        if columns := {n for n, name in enumerate(header) if is_name(name)}:
            value = _table(value, columns)
    return value


def _is_pair(item: Json) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)


def _table(table: JsonObject, columns: Collection[int]) -> JsonObject:
    return {
        key: [_row(row, columns) for row in rows] if isinstance(rows, list | tuple) else rows
        for key, rows in table.items()
    }


def _row(row: Json, columns: Collection[int]) -> Json:
    if not isinstance(row, list | tuple):
        return row
    return [
        Secret(cell) if n in columns and not isinstance(cell, Secret) else cell
        for n, cell in enumerate(row)
    ]
