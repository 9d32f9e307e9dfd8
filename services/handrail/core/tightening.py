"""Applies the current approvers and safety settings to a task's flow snapshot."""

from collections.abc import Mapping

from msgspec.structs import replace

from handrail.core.model.flow import (
    TOOL_RULES,
    AnyStep,
    AskStep,
    Flow,
    Tool,
    ToolStep,
    merge_approvals,
)


def tighten(snapshot: Flow, current: Flow | None, current_tools: Mapping[str, Tool]) -> Flow:
    """Returns the snapshot with the current approvers and the stricter of each safety setting.

    The `OptionRule` on each field of `Tool` says how the snapshot's value and the current value are
    merged. A tool or a step that the current configuration lacks stays as it is. `current` is None
    if the configuration no longer has the flow at all.
    """
    current_steps = current.steps if current else {}
    tools = {
        name: _tighten_tool(tool, current_tools.get(name, tool))
        for name, tool in snapshot.tools.items()
    }
    steps = {
        name: _tighten_step(step, current_steps.get(name)) for name, step in snapshot.steps.items()
    }
    return replace(snapshot, tools=tools, steps=steps)


def _tighten_tool(snapshot: Tool, current: Tool) -> Tool:
    if snapshot.builtin:
        return snapshot
    merged = {
        name: rule.merge(getattr(snapshot, name), getattr(current, name))
        for name, rule in TOOL_RULES.items()
    }
    # Two lists of wildcard patterns cannot be merged into one, so an argument must match both.
    merged["also_allow"] = {
        argument: patterns
        for argument, patterns in current.allow.items()
        if patterns != snapshot.allow.get(argument)
    }
    return Tool(**merged)


def _tighten_step(snapshot: AnyStep, current: AnyStep | None) -> AnyStep:
    if isinstance(snapshot, ToolStep) and isinstance(current, ToolStep):
        return replace(snapshot, approval=merge_approvals(snapshot.approval, current.approval))
    if isinstance(snapshot, AskStep) and isinstance(current, AskStep):
        return replace(snapshot, answerers=current.answerers or snapshot.answerers)
    return snapshot
