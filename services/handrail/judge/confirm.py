"""Rules on `confirm` and `abort`."""

from handrail.api.messages import Refusal
from handrail.core.calls.undo import point_of_no_return, takes_result
from handrail.core.model import events as ev
from handrail.core.model.flow import AskStep, ToolStep
from handrail.judge.context import InterventionContext
from handrail.judge.masked import require_unmasked


def confirm(case: InterventionContext) -> list[ev.AnyEvent]:
    request, msg, name = case.request(), case.msg, case.sender.name
    if msg.decision is None or msg.decision not in request.decisions:
        choices = ", ".join(request.decisions)
        raise Refusal("wrong_decision", f"this {request.kind} takes {choices}; not {msg.decision}")
    if msg.target_step not in (None, request.tool, request.call, case.task.visit.step):
        what = request.tool or case.task.visit.step
        raise Refusal("no_open_request", f"target_step: the open request is about {what}")
    case.require_entitled(request, msg.decision)
    case.require_unmistakable(request, msg.decision)
    approved_by = case.task.calls[request.call].approved_by if request.call else ()
    if msg.decision == "approve" and name in approved_by:
        raise Refusal(
            "already_approved", f"{name} has approved; it needs {request.required} people"
        )
    _check_result(case, request)
    return [case.signed(ev.RequestDecided(request.id, msg.decision, name, msg.result, msg.comment))]


def _check_result(case: InterventionContext, request: ev.Request) -> None:
    task, decision, result = case.task, case.msg.decision, case.msg.result
    step = case.flow.steps[task.visit.step]
    is_steps = request.call and not task.calls[request.call].of and not task.stop
    into = step.into if is_steps and isinstance(step, AskStep | ToolStep) else None
    if decision == "answer":
        if into:  # Otherwise only the model reads it, and may well have asked which card.
            require_unmasked(task, into, result)
    elif decision == "happened" or (request.call and takes_result(task, task.calls[request.call])):
        require_unmasked(task, "result", result)
    else:
        case.require_no_result(f"{decision} of this {request.kind}")
    is_kept = result is not None and not (step.if_empty and result in ("", [], {}))
    if into and is_kept and decision in ("answer", "happened"):
        case.require_valid_state({into: result})


def abort(case: InterventionContext) -> list[ev.AnyEvent]:
    task, msg = case.task, case.msg
    case.require_no_result("abort")
    if msg.request_id:
        case.request()
    if task.stop and (msg.undo or not task.stop.undo):
        raise Refusal("stopping", "the task is already stopping")
    if msg.undo and (final := point_of_no_return(case.flow, task)):
        detail = f'{final.tool} cannot be taken back; "undo": false stops the task where it is'
        raise Refusal("point_of_no_return", detail)
    comment = f": {msg.comment}" if msg.comment else ""
    error = ev.Problem("aborted", f"aborted by {case.sender.name}{comment}")
    return [ev.Stopping(ev.Ending("aborted", error=error), msg.undo)]
