"""Finds the options in which one version of a tool is less safe than another."""

from collections.abc import Iterator
from dataclasses import fields

from handrail.core.model.flow import TOOL_RULES
from handrail.core.model.option_rules import UNORDERED
from handrail.sdk.tools import DECLARED_RULES, Tool


def loosened(before: Tool, after: Tool) -> Iterator[str]:
    """Yields the name of each option whose change may make the tool less safe."""
    for option in (field.name for field in fields(before)):
        is_changed = getattr(before, option) != getattr(after, option)
        if is_changed and affects_safety(before, option) and not _is_safe(option, before, after):
            yield option


def affects_safety(tool: Tool, option: str) -> bool:
    """Returns False if every value of the option is safe for this tool.

    An unknown option, as in a change that another release stored, is taken to affect safety.
    """
    rule = DECLARED_RULES.get(option) or TOOL_RULES.get(option, UNORDERED)
    if rule.affects_safety == "in_writes":
        return tool.level != "read"
    return rule.affects_safety == "always"


def _is_safe(option: str, before: Tool, after: Tool) -> bool:
    if rule := DECLARED_RULES.get(option):
        return rule.is_safe_change(getattr(before, option), getattr(after, option))
    if rule := TOOL_RULES.get(option):
        return rule.is_safe_change(before.stored_value(option), after.stored_value(option))
    return False
