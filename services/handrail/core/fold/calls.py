"""Folds the events of calls. `calls.machine` explains the phases and flags that they set."""

from msgspec.structs import replace

from handrail.core.model import events as ev
from handrail.core.model.state import Call, ClosedRequest, TaskState
from handrail.util.time import Instant


def planned(task: TaskState, event: ev.CallPlanned) -> TaskState:
    if event.role == "undo" and event.of:
        task = replace(task, undo_position=task.calls[event.of].position)
    return add(task, Call(event.call, event.tool, event.arguments, event.role, event.of))


def add(task: TaskState, call: Call) -> TaskState:
    """Adds a new call to the task.

    If a person approved their own edit, that vote goes to the first call that matches the edit
    exactly.
    """
    edit = task.last_rewind
    if edit and call.role == "tool" and edit.approves == ev.ModelCall(call.tool, call.arguments):
        votes = {edit.approval_step: (edit.by,)}
        call = replace(call, votes=votes, voting_on=edit.approval_step, resolved=edit.shown)
        task = replace(task, last_rewind=None)
    return task.with_call(call)


def resolved(task: TaskState, event: ev.CallResolved) -> TaskState:
    """Records the call's new arguments, and discards the votes that were given for the old ones."""
    return task.with_call(replace(task.calls[event.call], resolved=event.arguments, votes={}))


def started(task: TaskState, event: ev.CallStarted) -> TaskState:
    call = task.calls[event.call]
    call = replace(
        call,
        phase="running",
        started=event,
        outcome_in_doubt=call.phase == "unknown",
        began_at=call.began_at or event.at,
    )
    if event.key:
        others = (write.id for write in task.unsettled_writes if write.id != call.id)
        task = replace(task, has_written=True, open_writes=(*others, call.id))
    return task.with_call(call)


def succeeded(task: TaskState, event: ev.CallSucceeded) -> TaskState:
    """Records a success. For a write, it counts even after the call has failed or been skipped."""
    call = task.calls[event.call]
    if call.phase == "done" or (call.settled and not call.wrote):
        return task
    call = replace(
        call, result=event.result, next=event.next, cleaned=event.cleaned, ended_at=event.at
    )
    if event.read is not None:
        call = replace(call, read=event.read)
    if event.result_lost:
        note = f"Its result could not be recorded: {event.result_lost}"
        call = replace(call, result_lost=True, note=note)
    if call.phase == "running" and event.attempt != call.attempt:
        # This is an earlier attempt's success. The call stays running until its current attempt
        # ends, or else that attempt could take effect after a later step or after the undo.
        return task.with_call(replace(call, late_success=True))
    if event.stale_for is not None:
        call = replace(call, note=f"This is not live: it is {event.stale_for // 1000} s old.")
    return mark_done(task, call, event.at)


def failed(task: TaskState, event: ev.CallFailed) -> TaskState:
    """Records a failed attempt. The call fails only if no earlier attempt can have succeeded."""
    call = task.calls[event.call]
    if not _is_awaited(call, event):
        return task
    call = replace(_with_failure(call, event), retry_after=event.retry_after)
    if call.outcome_in_doubt or call.late_success:
        return _mark_unknown(task, call, event.at)
    phase = "retrying" if event.retryable else "failed"
    call = replace(call, phase=phase, cause="tool_failed")
    return _close_request_about(task, call, event.at).with_call(call)


def unknown(task: TaskState, event: ev.CallUnknown) -> TaskState:
    call = task.calls[event.call]
    if not _is_awaited(call, event):
        return task
    if call.id not in task.open_writes:  # It started as a read, and a deploy made it a write.
        task = replace(task, open_writes=(*task.open_writes, call.id))
    may_still_run = call.may_still_run or event.may_land_later
    call = replace(_with_failure(call, event), retry_after=0, may_still_run=may_still_run)
    return _mark_unknown(task, call, event.at)


def reconciled(task: TaskState, event: ev.CallReconciled) -> TaskState:
    call = task.calls[event.call]
    if event.happened:
        return mark_done(task, replace(call, result=event.result, next=event.next), event.at)
    return task.with_call(replace(call, phase="retrying", outcome_in_doubt=False))


def assumed(task: TaskState, event: ev.CallAssumed) -> TaskState:
    """Skips a write of unknown outcome, and counts it as an effect because it may be one."""
    note = "This was sent, but whether it took effect is not known. Do not repeat it."
    call = replace(task.calls[event.call], phase="skipped", outcome_in_doubt=True, note=note)
    return _with_effect(task, call)


def simulated(task: TaskState, event: ev.CallSimulated) -> TaskState:
    note = "This is a dry run: the action was recorded and not performed. Go on as if it worked."
    return task.with_call(replace(task.calls[event.call], phase="skipped", note=note))


def reused(task: TaskState, event: ev.CallReused) -> TaskState:
    first = task.calls[event.of]
    note = "You have just made exactly this call. It was not run again; this is that one's result."
    note = f"{note} {first.note}" if first.note else note
    call = replace(task.calls[event.call], phase="skipped", note=note)
    return task.with_call(
        replace(call, result=first.result, next=first.next, cleaned=first.cleaned)
    )


def abandoned(task: TaskState, event: ev.CallAbandoned) -> TaskState:
    call = task.calls[event.call]
    return task.with_call(replace(call, phase="failed", cause=event.cause, error=event.error))


def mark_done(task: TaskState, call: Call, now: Instant) -> TaskState:
    """Marks the call as done, and closes any request about it."""
    call = replace(call, phase="done", outcome_in_doubt=False, error=None, cause=None)
    return _with_effect(_close_request_about(task, call, now), call)


def close_request(task: TaskState, now: Instant, by: str | None = None) -> TaskState:
    """Closes the open request, if there is one. `by` is the person who caused that."""
    if (request := task.request) is None:
        return task
    closed = ClosedRequest(request, by)
    return replace(
        task,
        request_event=None,
        request_closed_at=now,
        closed_requests=task.closed_requests.plus(closed),
    )


def _mark_unknown(task: TaskState, call: Call, now: Instant) -> TaskState:
    """Marks the call as unknown, or as done if an earlier attempt has reported success."""
    if call.late_success:
        return mark_done(task, call, now)
    return task.with_call(replace(call, phase="unknown"))


def _with_effect(task: TaskState, call: Call) -> TaskState:
    """Stores the call and, if it is a write but not an undo, lists it among the task's effects."""
    if not call.wrote or call.role != "tool":
        return task.with_call(call)
    if call.position is None:
        call = replace(call, position=len(task.effects))
        tools = task.effect_tools | {call.tool}
        task = replace(task, effects=task.effects.plus(call.id), effect_tools=tools)
    # An undo that is under way starts again from the newest effect, so that it includes this one.
    return replace(task, undo_position=None).with_call(call)


def _close_request_about(task: TaskState, call: Call, now: Instant) -> TaskState:
    """Closes the open request if it is about this call, whose outcome is now known."""
    return close_request(task, now) if task.request and task.request.call == call.id else task


def _is_awaited(call: Call, event: ev.CallOutcome) -> bool:
    """Returns True if the outcome is for the latest attempt, and that attempt is not settled."""
    return event.attempt == call.attempt and call.phase in ("running", "unknown")


def _with_failure(call: Call, event: ev.CallFailed | ev.CallUnknown) -> Call:
    """Returns the call with the attempt's error recorded and, if charged, counted as a failure."""
    failures = call.failures + event.charged
    call = replace(call, error=event.error, past_errors=call.past_errors | {event.error})
    return replace(call, failures=failures, ended_at=event.at)
