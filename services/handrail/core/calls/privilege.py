"""Enforces a tool's `needs_requester`, `pin`, `allow` and `blocked_words`.

No approval can override these restrictions.
"""

import unicodedata
from collections.abc import Iterator
from fnmatch import fnmatchcase
from urllib.parse import unquote

from handrail.core.model.events import TaskAccepted
from handrail.core.model.flow import Tool
from handrail.util.json import Json, JsonObject, as_text
from handrail.util.text import shorten


def pinned_values(tool: Tool, accepted: TaskAccepted) -> JsonObject:
    """Returns the values of the tool's pinned arguments, omitting any that the task lacks."""
    trusted_data = {
        "tenant": accepted.tenant,
        "requester": accepted.requester,
        "task_id": accepted.task_id,
        "context": {fact.source: fact.data for fact in accepted.context},
    }
    values: JsonObject = {}
    for name, path in tool.pin.items():
        value: Json = trusted_data
        for part in path.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            values[name] = value
    return values


def violation(tool: Tool, accepted: TaskAccepted, arguments: JsonObject) -> str | None:
    """Returns why the tool's restrictions forbid the call, or None if they allow it."""
    if tool.needs_requester and not accepted.requester:
        return "it needs a signed-in user, and this task has no requester"
    if tool.pin:
        expected = pinned_values(tool, accepted)
        for name, path in tool.pin.items():
            if name not in expected or arguments.get(name) != expected[name]:
                return f"it needs the task's {path}"
    return value_violation(tool, arguments)


def unlisted_argument(tool: Tool, arguments: JsonObject) -> str | None:
    """Returns an error if the tool takes only listed arguments, and the call has another.

    The schema usually refuses such a call first. It does not if a deploy has added `pin` or `allow`
    since the task's snapshot, or if it is a draft 7 schema, which ignores the siblings of `$ref`.
    """
    is_restricted = bool(tool.pin or tool.allow or tool.also_allow)
    takes_others = tool.parameters.get("additionalProperties", not is_restricted) is not False
    if takes_others or "patternProperties" in tool.parameters:
        return None
    unlisted = (
        name for name in arguments if (name,) not in tool.argument_paths and name not in tool.pin
    )
    return next((f"{shorten(name, 80)!r} is not an argument" for name in unlisted), None)


def value_violation(tool: Tool, arguments: JsonObject) -> str | None:
    """Returns why `allow` or `blocked_words` forbids the arguments, or None if neither does."""
    for name, patterns in (*tool.allow.items(), *tool.also_allow.items()):
        for text in _scalars(arguments.get(name)):
            matches = (fnmatchcase(text, pattern) for pattern in patterns)
            if _has_parent_segment(text) or not any(matches):
                return f"{name} must match one of: {', '.join(patterns)}"
    if tool.blocked_words:
        for text in map(_normalize, _scalars(arguments)):
            if any(_normalize(word) in text for word in tool.blocked_words):
                return "its arguments hold a word that is not allowed"
    return None


def _has_parent_segment(text: str) -> bool:
    """Returns True if the text has a `..` segment. `/docs/*` must not match `/docs/../x`."""
    return ".." in unquote(text).replace("\\", "/").split("/")


def _scalars(value: Json) -> Iterator[str]:
    """Yields every scalar in a JSON value as text, except nulls."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif value is not None:
        yield as_text(value)


def _normalize(text: str) -> str:
    """Normalises case and width, and drops invisible characters, which could disguise a word."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    return "".join(char for char in plain if unicodedata.category(char) != "Cf")
