"""Judges an `abort`, which stops the task and by default undoes its effects."""

from handrail.api.messages import Refusal
from handrail.core.calls.undo import point_of_no_return
from handrail.core.model import events as ev
from handrail.judge.context import InterventionContext


def abort(context: InterventionContext) -> list[ev.AnyEvent]:
    """Returns the event that stops the task. Raises Refusal."""
    task, msg = context.task, context.msg
    context.require_no_result("abort")
    if msg.request_id:
        context.require_open_request()
    # A stopping task takes only one further abort: `"undo": false`, which gives up its undo.
    if task.stop and (msg.undo or not task.stop.undo):
        raise Refusal("stopping", "the task is already stopping")
    if msg.undo and (final := point_of_no_return(context.flow, task)):
        detail = f'{final.tool} cannot be taken back; "undo": false stops the task where it is'
        raise Refusal("point_of_no_return", detail)
    comment = f": {msg.comment}" if msg.comment else ""
    error = ev.Problem("aborted", f"aborted by {context.sender.name}{comment}")
    return [ev.Stopping(ev.Ending("aborted", error=error), msg.undo)]
