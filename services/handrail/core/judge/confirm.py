"""Rules on `confirm` and `abort`."""

from handrail.core import events as ev
from handrail.core.flow import AskStep
from handrail.core.judge.case import Case
from handrail.core.messages import Refusal
from handrail.core.undo import point_of_no_return


def confirm(case: Case) -> list[ev.AnyEvent]:
    request, msg, name = case.request(), case.msg, case.sender.name
    if msg.decision is None or msg.decision not in request.decisions:
        choices = ", ".join(request.decisions)
        raise Refusal("wrong_decision", f"this {request.kind} takes {choices}; not {msg.decision}")
    case.require_entitled(request)
    approved_by = case.task.calls[request.call].approved_by if request.call else ()
    if msg.decision == "approve" and name in approved_by:
        raise Refusal(
            "already_approved", f"{name} has approved; it needs {request.required} people"
        )
    step = case.flow.steps[case.task.visit.step]
    into = step.into if isinstance(step, AskStep) else None
    answer = {into: msg.result} if into and msg.decision == "answer" else {}
    if fault := case.flow.state_schema.fault(answer):
        raise Refusal("invalid", fault)
    return [ev.RequestDecided(request.id, msg.decision, name, msg.result, msg.comment)]


def abort(case: Case) -> list[ev.AnyEvent]:
    task, msg = case.task, case.msg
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
