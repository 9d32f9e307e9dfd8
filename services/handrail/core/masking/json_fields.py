"""Finds sensitive values in JSON where the field's name is not the value's key.

There are three such shapes:

- a list of pairs: `[["ssn", "078-05-1120"]]`
- a named value: `{"name": "ssn", "value": "078-05-1120"}`
- a table: `{"columns": ["ssn"], "rows": [["078-05-1120"]]}`
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from handrail.util.json import Json, JsonObject
from handrail.util.text import normalize

_NAME_KEYS = ("name", "key", "field", "Name", "Key", "Field")
_VALUE_KEYS = {"value", "values", "rejectedvalue"}
_HEADER_KEYS = ("columns", "headers", "fields")


@dataclass(frozen=True)
class Sensitive:
    """Wraps a value that must be hidden although its own key is not sensitive."""

    value: Json


def mark_sensitive(value: Json, is_sensitive_name: Callable[[str], bool]) -> Json:
    """Wraps in `Sensitive` each sensitive value in a list of pairs, a named value or a table.

    It looks only at the top level, so the caller must recurse.
    """

    def has_sensitive_name(label: Json) -> bool:
        names = map(label.get, _NAME_KEYS) if isinstance(label, dict) else [label]
        return any(isinstance(name, str) and is_sensitive_name(name) for name in names)

    if isinstance(value, list | tuple):
        return [
            _mark_row(item, [1]) if _is_pair(item) and has_sensitive_name(item[0]) else item
            for item in value
        ]
    if has_sensitive_name(value):
        value = {k: Sensitive(v) if normalize(k) in _VALUE_KEYS else v for k, v in value.items()}
    for key in _HEADER_KEYS:
        header = value[key] if isinstance(value.get(key), list | tuple) else ()
        if columns := {n for n, label in enumerate(header) if has_sensitive_name(label)}:
            value = _mark_table(value, columns)
    return value


def _is_pair(item: Json) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)


def _mark_table(table: JsonObject, columns: Collection[int]) -> JsonObject:
    """Marks these columns in every list of rows that the table has, whatever its key."""
    return {
        key: [_mark_row(row, columns) for row in rows] if isinstance(rows, list | tuple) else rows
        for key, rows in table.items()
    }


def _mark_row(row: Json, columns: Collection[int]) -> Json:
    if not isinstance(row, list | tuple):
        return row
    return [
        Sensitive(cell) if n in columns and not isinstance(cell, Sensitive) else cell
        for n, cell in enumerate(row)
    ]
