"""Fills the placeholders `{field}` and `{why[step]}` in a template.

It makes a single pass, so a placeholder inside an inserted value is never expanded.
"""

import re

from handrail.core.model.state import TaskState
from handrail.util.json import JsonObject, as_text

PLACEHOLDER = re.compile(r"\{(?:why\[(?P<step>[\w-]+)\]|(?P<field>\w+))\}")


def fields_in(template: str | None) -> set[str]:
    """Returns the names in the template's `{field}` placeholders."""
    return {match["field"] for match in PLACEHOLDER.finditer(template or "") if match["field"]}


def steps_in(template: str | None) -> set[str]:
    """Returns the step names in the template's `{why[step]}` placeholders."""
    return {match["step"] for match in PLACEHOLDER.finditer(template or "") if match["step"]}


def fill(template: str, task: TaskState, arguments: JsonObject | None = None) -> str:
    """Returns the template with its placeholders replaced. A missing value becomes empty text.

    `{field}` comes from `arguments` or else from the state. `{why[step]}` is the reason that the
    step gave when it last finished.
    """
    fields = task.values.data | (arguments or {})

    def value(match: re.Match[str]) -> str:
        if step := match["step"]:
            return next((visit.why or "" for visit in task.past[::-1] if visit.step == step), "")
        found = fields.get(match["field"])
        return "" if found is None else as_text(found)

    return PLACEHOLDER.sub(value, template)
