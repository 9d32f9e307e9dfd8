"""Judges a `modify`, which changes a workflow's state or the arguments of an agent's call.

If the task has already reached that step or call, the task runs again from there.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from handrail.api.messages import Refusal
from handrail.core.calls import undo
from handrail.core.drivers.agent import pinned
from handrail.core.drivers.workflow import arguments
from handrail.core.model import events as ev
from handrail.core.model import graph
from handrail.core.model.flow import AgentStep, Flow, Tool
from handrail.core.model.state import Call, Visit
from handrail.judge.context import InterventionContext
from handrail.judge.masked_values import restore_masked
from handrail.judge.targets import agent_calls, find_target, require_changeable, require_modifiable
from handrail.util.json import JsonObject


def modify(context: InterventionContext) -> list[ev.AnyEvent]:
    """Returns the events that apply the change. Raises Refusal."""
    context.require_no_result("modify")
    require_changeable(context.task)
    target = find_target(context)
    edit = _edit_call(context, target) if isinstance(target, Call) else _edit_step(context, target)
    edit = context.with_sender_rights(edit)
    # A step that is still ahead needs no rewind. If there are effects to undo, a worker undoes them
    # and then records the rewind.
    if edit.visit is None or edit.undo:
        return [edit]
    return [edit, ev.Rewound()]


def _edit_call(context: InterventionContext, call: Call) -> ev.Modified:
    """Returns the event that changes the arguments of an agent's call."""
    flow, task = context.flow, context.task
    tool, step = flow.tools[call.tool], flow.steps[task.visit.step]
    assert isinstance(step, AgentStep)
    params = restore_masked(task, context.msg.new_params, call.effective)
    all_arguments = {*tool.parameters.get("properties", ()), *call.arguments}
    modifiable = all_arguments if tool.modifiable is None else set(tool.modifiable)
    require_modifiable(params, modifiable - set(pinned(flow, step.agent, call.tool)))
    params = _without_validator_output(params, call)
    new_arguments = call.arguments | params
    _require_valid_arguments(tool, new_arguments)
    calls = agent_calls(context)
    this_and_later = {other.id for other in calls[calls.index(call) :]}
    edit = ev.Modified(
        by=context.sender.name,
        step=task.visit.step,
        params=params,
        call=call.id,
        visit=len(task.past),
        undo=_effects_to_undo(context, this_and_later),
    )
    return _with_approval(context, edit, call.id, new_arguments)


def _without_validator_output(params: JsonObject, call: Call) -> JsonObject:
    """Drops each parameter whose value is just what a validator turned the argument into.

    A form sends back every value that it showed, even the unchanged ones. If they were kept, a
    validator would run again on its own output.
    """
    validated = {k: v for k, v in call.effective.items() if call.arguments.get(k, v) != v}
    return {k: v for k, v in params.items() if k not in validated or validated[k] != v}


def _edit_step(context: InterventionContext, name: str) -> ev.Modified:
    """Returns the event that changes the state at a step: past, current or still ahead."""
    flow, task = context.flow, context.task
    params = restore_masked(task, context.msg.new_params, task.values.data)
    require_modifiable(params, flow.modifiable)
    context.require_valid_state(params)
    visits = task.visits
    visit_index = next((n for n in reversed(range(len(visits))) if visits[n].step == name), None)
    if visit_index is None and name not in graph.reachable(flow, task.visit.step):
        raise Refusal("unknown_step", f"this task has not been to {name}, and will not get there")

    # If the open request is about a call of this step, check the arguments that the call would get.
    waiting_call_id = None
    new_arguments: JsonObject = {}
    if visit_index == len(task.past) and (request := task.request):
        uses = graph.uses(flow.steps[name])
        if use := next((use for use in uses if use.tool == request.tool), None):
            waiting_call_id = request.call
            new_arguments = arguments(flow, task, use, params)
            _require_valid_arguments(flow.tools[use.tool], new_arguments)

    effects: tuple[str, ...] = ()
    still_skipped: tuple[str, ...] = ()
    if visit_index is not None:
        effects = _effects_to_undo(context, task.effects[visits[visit_index].effects_before :])
        still_skipped = _skipped_writes(flow, visits[visit_index:], except_step=name)
    edit = ev.Modified(
        by=context.sender.name,
        step=name,
        params=params,
        call=None,
        visit=visit_index,
        undo=effects,
        still_skipped=still_skipped,
    )
    return _with_approval(context, edit, waiting_call_id, new_arguments)


def _skipped_writes(flow: Flow, visits: Sequence[Visit], except_step: str) -> tuple[str, ...]:
    """Returns the skipped steps that can write. Someone may have made those writes by hand."""
    skipped = dict.fromkeys(v.step for v in visits if v.skip and v.step != except_step)
    return tuple(
        step
        for step in skipped
        if any(flow.tools[tool].level != "read" for tool in graph.tools(flow.steps[step]))
    )


def _with_approval(
    context: InterventionContext, edit: ev.Modified, call_id: str | None, new_arguments: JsonObject
) -> ev.Modified:
    """Adds the sender's approval to the edit, if the message has `"decision": "approve"`.

    The approval covers the arguments that the request showed, with the sender's changes.
    """
    if context.msg.decision is None:
        return edit
    request = context.require_open_request()
    if request.kind != "approval" or request.call != call_id or request.tool is None:
        raise Refusal("wrong_decision", "only the call that awaits approval can be approved")
    context.require_entitled(request, "approve")
    context.require_unambiguous(request, "approve")
    assert call_id
    call = context.task.calls[call_id]
    edited = {
        name: value
        for name, value in new_arguments.items()
        if name in edit.params or call.arguments.get(name) != value
    }
    return replace(
        edit,
        approves=ev.ModelCall(request.tool, new_arguments),
        shown=call.effective | edited,
        approval_step=request.approval_step,
    )


def _effects_to_undo(context: InterventionContext, call_ids: Collection[str]) -> tuple[str, ...]:
    """Returns those of these calls that are in effect. Raises Refusal if one cannot be undone."""
    effects = [effect for effect in context.task.writes_in_effect if effect.id in call_ids]
    for effect in reversed(effects):
        if context.flow.tools[effect.tool].final:
            raise Refusal("point_of_no_return", f"{effect.tool} cannot be taken back")
        if not undo.can_undo(context.flow, effect):
            raise Refusal("cannot_undo", f"{effect.tool} has run and cannot be undone")
    return tuple(effect.id for effect in effects)


def _require_valid_arguments(tool: Tool, new_arguments: JsonObject) -> None:
    if problem := tool.schema.problem(new_arguments):
        raise Refusal("invalid", problem)
