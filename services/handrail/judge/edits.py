"""Rules on `modify` and `override`, which aim at a workflow's step or an agent's call."""

from collections.abc import Collection

from msgspec.structs import replace

from handrail.api.messages import Refusal
from handrail.core.approvals import approval_steps
from handrail.core.calls import undo
from handrail.core.drivers.agent import pinned
from handrail.core.drivers.workflow import arguments
from handrail.core.model import events as ev
from handrail.core.model import graph
from handrail.core.model.flow import AgentStep, EndStep, Flow, Next
from handrail.core.model.state import Call
from handrail.judge.context import InterventionContext
from handrail.judge.masked import require_unmasked, restored
from handrail.judge.skipping import vote_to_skip
from handrail.util.errors import misspelt, suggest
from handrail.util.json import JsonObject


def modify(case: InterventionContext) -> list[ev.AnyEvent]:
    case.require_no_result("modify")
    _require_steerable(case)
    target = _target(case)
    edit = _edit_call(case, target) if isinstance(target, Call) else _edit_step(case, target)
    edit = case.signed(edit)
    return [edit] if edit.undo or edit.visit is None else [edit, ev.Rewound()]


def override(case: InterventionContext) -> list[ev.AnyEvent]:
    task, msg, by = case.task, case.msg, case.sender.name
    failed = task.calls[task.request.call] if task.request and task.request.call else None
    if failed and failed.role == "undo":
        if msg.target_step not in (None, failed.tool, failed.id):
            raise Refusal("undoing", f"only the undo of {failed.tool} can be skipped now")
        case.require_unmistakable(case.request(), "retry")
        case.require_no_result("skipping an undo")
        _require_no_next_step(case)
        return [case.signed(ev.CallOverridden(by, failed.id))]
    _require_steerable(case)
    target = _target(case)
    if isinstance(target, Call):
        if target.settled:
            raise Refusal("already_done", f"{target.tool} has had its turn; modify runs it again")
        _require_no_next_step(case)
        require_unmasked(task, "result", msg.result)
        own = task.visit.step, target.tool
        decided = {own: approval} if (approval := approval_steps.declared(case.flow, own)) else {}
        vote = ev.SkipProposed(by, target.id, None, msg.result)
        is_carried, _ = vote_to_skip(case, vote, decided)
        return [case.signed(ev.CallOverridden(by, target.id, msg.result) if is_carried else vote)]
    step = case.flow.steps[target]
    if isinstance(step, EndStep):
        raise Refusal("invalid", f"{target} ends the workflow, so it cannot be skipped")
    if target not in graph.reachable(case.flow, task.visit.step):
        raise Refusal("already_done", f"{target} is no longer ahead of this task")
    if msg.next_step and msg.next_step not in step.to:
        raise Refusal("invalid", f"next_step {msg.next_step!r}: {suggest(msg.next_step, step.to)}")
    require_unmasked(task, step.into or "result", msg.result)
    updates: JsonObject = {}
    if step.into and msg.result is not None:
        updates = {step.into: msg.result}
    elif isinstance(msg.result, dict):
        _require_valid(misspelt(msg.result, case.flow.modifiable))
        updates = {key: value for key, value in msg.result.items() if key in case.flow.fields}
        _require_modifiable(updates, case.flow.modifiable)
    case.require_valid_state(updates)
    way_on = Next(msg.next_step or next(iter(step.to), None), updates, f"skipped by {by}")
    vote = ev.SkipProposed(by, target, way_on.step, msg.result)
    is_carried, others = vote_to_skip(
        case, vote, approval_steps.skipped(case.flow, target, way_on.step)
    )
    skip = ev.StepOverridden(by, target, way_on, msg.result, others)
    return [case.signed(skip if is_carried else vote)]


def _require_no_next_step(case: InterventionContext) -> None:
    if case.msg.next_step:
        raise Refusal("invalid", "next_step: it is only for a workflow's step, and this is a call")


def _require_steerable(case: InterventionContext) -> None:
    if write := case.task.unsettled_write:
        raise Refusal("write_unsettled", f"it is not yet known whether {write.name} happened")
    if case.task.stop:
        raise Refusal("stopping", "the task is stopping")
    if case.task.rewind:
        raise Refusal("undoing", "the task is still undoing for an earlier modify")


def _target(case: InterventionContext) -> Call | str:
    """A call of the present agent, or the name of a step."""
    task, name = case.task, case.msg.target_step
    if case.msg.request_id or (task.request and name is None):
        case.request()
    calls = _agent_calls(case)
    open_calls = [call for call in calls if not call.settled]
    if name is None:
        return open_calls[0] if open_calls else task.visit.step
    for call in (*open_calls, *reversed(calls)):
        if name in (call.tool, call.id):
            return call
    if name in case.flow.steps:
        return name
    known = {*case.flow.steps, *(call.tool for call in calls)}
    raise Refusal("unknown_step", f"this task has no step or call {name!r}; {suggest(name, known)}")


def _agent_calls(case: InterventionContext) -> list[Call]:
    step = case.flow.steps[case.task.visit.step]
    allowed = step.agent.tools if isinstance(step, AgentStep) else ()
    calls = (case.task.calls[name] for turn in case.task.loop.turns for name in turn.calls)
    return [call for call in calls if call.tool in allowed]


def _edit_call(case: InterventionContext, call: Call) -> ev.Modified:
    task, tool = case.task, case.flow.tools[call.tool]
    params = restored(task, case.msg.new_params, call.effective)
    step = case.flow.steps[task.visit.step]
    assert isinstance(step, AgentStep)
    declared = {*tool.parameters.get("properties", ()), *call.arguments}
    allowed = declared if tool.modifiable is None else set(tool.modifiable)
    _require_modifiable(params, allowed - set(pinned(case.flow, step.agent, call.tool)))
    params = _without_untouched(params, call)
    changed = call.arguments | params
    _require_valid(tool.schema.fault(changed))
    calls = _agent_calls(case)
    later = {other.id for other in calls[calls.index(call) :]}
    effects = _undoable(case, later)
    edit = ev.Modified(
        by=case.sender.name,
        step=task.visit.step,
        params=params,
        call=call.id,
        visit=len(task.past),
        undo=effects,
    )
    return _with_approval(case, edit, call.id, changed)


def _without_untouched(params: JsonObject, call: Call) -> JsonObject:
    """A form sends back what validators made of an argument, and they must not run on it twice."""
    made = {k: v for k, v in call.effective.items() if call.arguments.get(k, v) != v}
    return {name: value for name, value in params.items() if made.get(name, ...) != value}


def _edit_step(case: InterventionContext, name: str) -> ev.Modified:
    flow, task = case.flow, case.task
    params = restored(task, case.msg.new_params, task.values.data)
    _require_modifiable(params, flow.modifiable)
    case.require_valid_state(params)
    visits = task.visits
    index = next((n for n in reversed(range(len(visits))) if visits[n].step == name), None)
    if index is None and name not in graph.reachable(flow, task.visit.step):
        raise Refusal("unknown_step", f"this task has not been to {name}, and will not get there")
    asked = task.request if index == len(task.past) else None
    use = next((u for u in graph.uses(flow.steps[name]) if asked and u.tool == asked.tool), None)
    changed = arguments(flow, task, use, params) if use else {}
    if use:
        _require_valid(flow.tools[use.tool].schema.fault(changed))
    effects = () if index is None else _undoable(case, task.effects[visits[index].effects_before :])
    skipped = (
        v.step for v in visits[index or 0 :] if index is not None and v.skip and v.step != name
    )
    by_hand = tuple(step for step in dict.fromkeys(skipped) if _writes(flow, step))
    edit = ev.Modified(
        by=case.sender.name,
        step=name,
        params=params,
        call=None,
        visit=index,
        undo=effects,
        still_skipped=by_hand,
    )
    return _with_approval(case, edit, asked.call if asked and use else None, changed)


def _writes(flow: Flow, step: str) -> bool:
    return any(flow.tools[tool].level != "read" for tool in graph.tools(flow.steps[step]))


def _with_approval(
    case: InterventionContext, edit: ev.Modified, call_id: str | None, changed: JsonObject
) -> ev.Modified:
    """An approver may approve their own edit: what they were shown, with what they changed."""
    if case.msg.decision is None:
        return edit
    request = case.request()
    if request.kind != "approval" or request.call != call_id or request.tool is None:
        raise Refusal("wrong_decision", "only the call that awaits approval can be approved")
    case.require_entitled(request, "approve")
    case.require_unmistakable(request, "approve")
    assert call_id
    call = case.task.calls[call_id]
    edited = {k: v for k, v in changed.items() if k in edit.params or call.arguments.get(k) != v}
    approves, shown = ev.ModelCall(request.tool, changed), call.effective | edited
    return replace(edit, approves=approves, shown=shown, approval_step=request.approval_step)


def _undoable(case: InterventionContext, calls: Collection[str]) -> tuple[str, ...]:
    effects = [effect for effect in case.task.standing if effect.id in calls]
    for effect in reversed(effects):
        if case.flow.tools[effect.tool].final:
            raise Refusal("point_of_no_return", f"{effect.tool} cannot be taken back")
        if not undo.can_undo(case.flow, effect):
            raise Refusal("cannot_undo", f"{effect.tool} has run and cannot be undone")
    return tuple(effect.id for effect in effects)


def _require_modifiable(params: JsonObject, allowed: Collection[str]) -> None:
    for name in params:
        if name not in allowed:
            raise Refusal("not_modifiable", f"{name!r} is not modifiable; {suggest(name, allowed)}")


def _require_valid(fault: str | None) -> None:
    if fault:
        raise Refusal("invalid", fault)
