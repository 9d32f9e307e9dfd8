"""What a tool's own rules forbid, whoever would approve it."""

import unicodedata
from collections.abc import Iterator
from fnmatch import fnmatchcase
from urllib.parse import unquote

from handrail.core.model.events import TaskAccepted
from handrail.core.model.flow import Tool
from handrail.util.json import Json, JsonObject, as_text


def trusted(tool: Tool, accepted: TaskAccepted) -> JsonObject:
    """The tool's pinned arguments, as far as the task has them."""
    known = {
        "tenant": accepted.tenant,
        "requester": accepted.requester,
        "task_id": accepted.task_id,
        "context": {fact.source: fact.data for fact in accepted.context},
    }
    found: JsonObject = {}
    for name, path in tool.pin.items():
        value: Json = known
        for part in path.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            found[name] = value
    return found


def objection(tool: Tool, accepted: TaskAccepted, arguments: JsonObject) -> str | None:
    if tool.needs_requester and not accepted.requester:
        return "it needs a signed-in user, and this task has no requester"
    if tool.pin:
        given = trusted(tool, accepted)
        for name, path in tool.pin.items():
            if name not in given or arguments.get(name) != given[name]:
                return f"it needs the task's {path}"
    return objection_to_values(tool, arguments)


def objection_to_values(tool: Tool, arguments: JsonObject) -> str | None:
    for name, patterns in (*tool.allow.items(), *tool.also_allow.items()):
        for text in _texts(arguments.get(name)):
            if _climbs(text) or not any(fnmatchcase(text, pattern) for pattern in patterns):
                return f"{name} must match one of: {', '.join(patterns)}"
    if tool.blocked_words:
        for text in map(_folded, _texts(arguments)):
            if any(_folded(word) in text for word in tool.blocked_words):
                return "its arguments hold a word that is not allowed"
    return None


def _climbs(text: str) -> bool:
    """A wildcard must not reach out of the folder or URL path that it stands in."""
    return ".." in unquote(text).replace("\\", "/").split("/")


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield as_text(value)


def _folded(text: str) -> str:
    """So that case, full-width letters and invisible characters hide no word."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    return "".join(char for char in plain if unicodedata.category(char) != "Cf")
