"""Judges a `confirm`, which decides the task's open request."""

from handrail.api.messages import Refusal
from handrail.core.calls.undo import takes_result
from handrail.core.model import events as ev
from handrail.core.model.flow import AskStep, ToolStep
from handrail.judge.context import InterventionContext
from handrail.judge.masked_values import require_unmasked


def confirm(context: InterventionContext) -> list[ev.AnyEvent]:
    """Returns the event that records the decision. Raises Refusal."""
    task, msg, name = context.task, context.msg, context.sender.name
    request = context.require_open_request()
    if msg.decision is None or msg.decision not in request.decisions:
        choices = ", ".join(request.decisions)
        raise Refusal("wrong_decision", f"this {request.kind} takes {choices}; not {msg.decision}")
    if msg.target_step not in (None, request.tool, request.call, task.visit.step):
        subject = request.tool or task.visit.step
        raise Refusal("no_open_request", f"target_step: the open request is about {subject}")
    context.require_entitled(request, msg.decision)
    context.require_unambiguous(request, msg.decision)
    approved_by = task.calls[request.call].approved_by if request.call else ()
    if msg.decision == "approve" and name in approved_by:
        detail = f"{name} has approved; it needs {request.required} people"
        raise Refusal("already_approved", detail)
    _require_valid_result(context, request)
    decided = ev.RequestDecided(request.id, msg.decision, name, msg.result, msg.comment)
    return [context.with_sender_rights(decided)]


def _require_valid_result(context: InterventionContext, request: ev.Request) -> None:
    """Refuses a `result` that is masked, would be ignored, or does not fit its state field."""
    task, decision, result = context.task, context.msg.decision, context.msg.result
    step = context.flow.steps[task.visit.step]
    call = task.calls[request.call] if request.call else None
    # Only the result of the step's own call goes into the state field `into`. An undo's result does
    # not, and a stopping task sets no state.
    sets_state = call and not call.of and not task.stop and isinstance(step, AskStep | ToolStep)
    into = step.into if sets_state else None
    if decision == "answer":
        # Without `into`, a masked answer is allowed: only the model reads it, and "****1111" can
        # tell the model which payment card is meant.
        if into:
            require_unmasked(task, into, result)
    elif decision == "happened" or (call and takes_result(task, call)):
        require_unmasked(task, "result", result)
    else:
        context.require_no_result(f"{decision} of this {request.kind}")
    is_stored = result is not None and not (step.if_empty and result in ("", [], {}))
    if into and is_stored and decision in ("answer", "happened"):
        context.require_valid_state({into: result})
