"""Fills `{field}` and `{why[step]}` in one pass, so that inserted text stays text."""

import re

from handrail.core.model.state import TaskState
from handrail.util.json import JsonObject, as_text

PLACEHOLDER = re.compile(r"\{(?:why\[(?P<step>[\w-]+)\]|(?P<field>\w+))\}")


def fields_in(template: str | None) -> set[str]:
    return {match["field"] for match in PLACEHOLDER.finditer(template or "") if match["field"]}


def steps_in(template: str | None) -> set[str]:
    return {match["step"] for match in PLACEHOLDER.finditer(template or "") if match["step"]}


def fill(template: str, task: TaskState, arguments: JsonObject | None = None) -> str:
    fields = task.values.data | (arguments or {})

    def value(match: re.Match[str]) -> str:
        if step := match["step"]:
            return next((seen.why or "" for seen in task.past[::-1] if seen.step == step), "")
        found = fields.get(match["field"])
        return "" if found is None else as_text(found)

    return PLACEHOLDER.sub(value, template)
