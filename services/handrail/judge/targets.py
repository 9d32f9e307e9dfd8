"""Finds the step or call that a `modify` or `override` targets, and makes the checks they share."""

from collections.abc import Collection

from handrail.api.messages import Refusal
from handrail.core.model.flow import AgentStep
from handrail.core.model.state import Call, TaskState
from handrail.judge.context import InterventionContext
from handrail.util.errors import suggest
from handrail.util.json import JsonObject


def find_target(context: InterventionContext) -> Call | str:
    """Returns the targeted call of the current agent, or the name of the targeted step.

    Without `target_step`, the target is the agent's first unsettled call, or else the current step.
    If `target_step` names a tool, the target is that tool's first unsettled call, or else its
    latest call. Raises Refusal.
    """
    task, name = context.task, context.msg.target_step
    if context.msg.request_id or (task.request and name is None):
        context.require_open_request()
    calls = agent_calls(context)
    unsettled = [call for call in calls if not call.settled]
    if name is None:
        return unsettled[0] if unsettled else task.visit.step
    for call in (*unsettled, *reversed(calls)):
        if name in (call.tool, call.id):
            return call
    if name in context.flow.steps:
        return name
    known = {*context.flow.steps, *(call.tool for call in calls)}
    raise Refusal("unknown_step", f"this task has no step or call {name!r}; {suggest(name, known)}")


def agent_calls(context: InterventionContext) -> list[Call]:
    """Returns the current agent's calls, oldest first, leaving out calls of tools that it lacks."""
    task = context.task
    step = context.flow.steps[task.visit.step]
    tools = step.agent.tools if isinstance(step, AgentStep) else ()
    calls = (task.calls[name] for turn in task.loop.turns for name in turn.calls)
    return [call for call in calls if call.tool in tools]


def require_changeable(task: TaskState) -> None:
    """Raises Refusal while the task has an unsettled write, is stopping or is rewinding."""
    if write := task.unsettled_write:
        raise Refusal("write_unsettled", f"it is not yet known whether {write.name} happened")
    if task.stop:
        raise Refusal("stopping", "the task is stopping")
    if task.rewind:
        raise Refusal("undoing", "the task is still undoing for an earlier modify")


def require_modifiable(params: JsonObject, allowed: Collection[str]) -> None:
    for name in params:
        if name not in allowed:
            raise Refusal("not_modifiable", f"{name!r} is not modifiable; {suggest(name, allowed)}")
