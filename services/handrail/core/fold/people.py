"""Folds the events of requests and interventions."""

from msgspec.structs import replace

from handrail.core.fold.calls import close_request, mark_done
from handrail.core.fold.turns import reset_limits
from handrail.core.model import events as ev
from handrail.core.model.state import Call, Change, Skip, TaskState, signatures
from handrail.util.json import encode


def opened(task: TaskState, event: ev.RequestOpened) -> TaskState:
    if (request := event.request).kind == "approval" and request.call:
        task = task.with_call(replace(task.calls[request.call], voting_on=request.approval_step))
    return replace(
        task,
        request_event=event,
        reminded=False,
        undelivered=None,
        requests_opened=task.requests_opened + 1,
    )


def reminded(task: TaskState, event: ev.RequestReminded) -> TaskState:
    return replace(task, reminded=True)


def card_sent(task: TaskState, event: ev.CardSent) -> TaskState:
    is_open = task.request and task.request.id == event.request_id
    return replace(task, undelivered=event.problem) if is_open else task


def expired(task: TaskState, event: ev.RequestExpired) -> TaskState:
    """Closes an expired request. If the expiry aborts the task, a separate event does that."""
    assert task.request and task.request.call
    call, kind = task.calls[task.request.call], task.request.kind
    task = replace(close_request(task, event.at), expired=(*task.expired, event.request_id))
    if kind == "question":
        error = "nobody answered the question in time"
        return task.with_call(replace(call, phase="failed", cause="unanswered", error=error))
    if event.then == "reject":
        return _rejected(task, call, "nobody approved it in time")
    return _escalated(task, call) if event.then == "escalate" else task


def decided(task: TaskState, event: ev.RequestDecided) -> TaskState:
    """Applies a person's decision to the open request and to the call that it is about."""
    request = task.request
    assert request
    closed = close_request(task, event.at, event.by)
    if request.call is None:  # An agent failed as a whole, and the person lets it go on.
        rerun = Change(ev.author(event), "rerun", task.visit.step)
        return reset_limits(closed.with_change(rerun), event.comment)
    call = task.calls[request.call]
    match event.decision:
        case "approve":
            call = _with_votes(call, (*call.approved_by, event.by))
            has_enough_votes = len(call.approved_by) >= request.required
            return (closed if has_enough_votes else task).with_call(call)
        case "reject":
            comment = f": {event.comment}" if event.comment else ""
            return _rejected(closed, call, f"{event.by} rejected it{comment}")
        case "escalate":
            return _escalated(closed, call)
        case "happened" | "answer":
            return _settled_by_person(closed, call, event)
        case "retry" if call.wrote and call.phase in ("done", "skipped"):
            # The step failed after its write was made or assumed. Only the request is closed,
            # because the write must not run twice.
            return closed
        case "retry":
            return _retried_by_person(closed, call, event)


def intervened(task: TaskState, event: ev.Intervened) -> TaskState:
    """Records a verdict, unless the sender's intervention id already has one."""
    if not event.applied:
        task = replace(task, refused_bytes=task.refused_bytes + len(encode(event)))
    key = event.by, event.intervention_id
    return task if key in task.verdicts else replace(task, verdicts=task.verdicts | {key: event})


def modified(task: TaskState, event: ev.Modified) -> TaskState:
    """Records an edit, and begins a rewind unless the edited step is still ahead.

    The new values are applied later: by the rewind, or when the task enters the step.
    """
    who = ev.author(event)
    if event.call:
        call = task.calls[event.call]
        before = {name: call.effective.get(name) for name in event.params}
        task = _overruled(task, call).with_change(
            Change(who, "call", call.tool, event.params, before)
        )
    else:
        fields = task.pending_edits.get(event.step, frozenset()).union(event.params)
        task = replace(
            task,
            pending_edits=task.pending_edits | {event.step: fields},
            last_edit=task.last_edit | dict.fromkeys(event.params, event),
        )
        if event.visit is not None:  # Each field gets its own `Change` when the step is entered.
            task = task.with_change(Change(who, "rerun", event.step))
    skips = {step: skip for step, skip in task.skips.items() if step != event.step}
    if event.visit is None:
        return replace(task, skips=skips)
    skipped = (visit for visit in task.past[event.visit :] if visit.step in event.still_skipped)
    skips = {visit.step: visit.skip for visit in skipped if visit.skip} | skips
    task = close_request(task, event.at, event.by)
    generation = task.generation + 1
    return replace(task, skips=skips, rewind=event, undo_position=None, generation=generation)


def skip_proposed(task: TaskState, event: ev.SkipProposed) -> TaskState:
    """Records a vote to skip, in place of the person's earlier vote on the same target."""
    others = (
        vote for vote in task.skip_votes if (vote.by, vote.target) != (event.by, event.target)
    )
    return replace(task, skip_votes=(*others, event))


def skip_lapsed(task: TaskState, event: ev.SkipLapsed) -> TaskState:
    for who in task.skips[event.step].people:
        task = task.with_change(Change(who, "lapsed_skip", event.step))
    return replace(task, skips={step: s for step, s in task.skips.items() if step != event.step})


def call_overridden(task: TaskState, event: ev.CallOverridden) -> TaskState:
    call = task.calls[event.call]
    if task.request and task.request.call in (call.id, None):
        task = close_request(task, event.at, event.by)
    if call.role == "tool":
        given = {} if event.result is None else {"result": event.result}
        task = task.with_change(Change(ev.author(event), "skip", call.tool, given))
    note = f"A person ({event.by}) skipped this call, so it was not run. Do not repeat it."
    call = replace(call, phase="skipped", result=event.result, by=event.by, note=note)
    return _overruled(task, call).with_call(call)


def step_overridden(task: TaskState, event: ev.StepOverridden) -> TaskState:
    """Records the skip. The workflow driver acts on it when the task is at that step."""
    if event.step == task.visit.step:
        task = close_request(task, event.at, event.by)
    return replace(task, skips=task.skips | {event.step: Skip(event, len(task.changes))})


def _settled_by_person(task: TaskState, call: Call, event: ev.RequestDecided) -> TaskState:
    """Marks the call as done, with the answer or the result that the person gave."""
    who = ev.author(event)
    note = "A person confirmed that this took effect." if call.wrote else None
    call = replace(call, result=event.result, by=event.by, note=note)
    if event.decision == "answer":
        task = task.with_change(Change(who, "answer", call.tool, {"answer": event.result}))
    elif call.role == "tool" and event.result is not None:
        task = task.with_change(Change(who, "result", call.tool, {"result": event.result}))
    return mark_done(task, call, event.at)


def _retried_by_person(task: TaskState, call: Call, event: ev.RequestDecided) -> TaskState:
    """Plans the call again, with its retries and the clock for the tool's `deadline` reset."""
    if call.phase == "unknown":
        call = replace(call, denial=event)
    elif call.role == "undo" and call.of and event.result not in (None, "", {}, []):
        # The person has supplied the result of the write, which its undo needs.
        task = task.with_call(replace(task.calls[call.of], result=event.result))
    call = replace(
        call,
        phase="planned",
        failures=0,
        began_at=0,
        retry_after=0,
        outcome_in_doubt=False,
        manual_retries=call.manual_retries + 1,
        cause=None,
    )
    return task.with_call(call)


def _rejected(task: TaskState, call: Call, error: str) -> TaskState:
    return task.with_call(replace(call, phase="failed", cause="rejected", error=error, votes={}))


def _escalated(task: TaskState, call: Call) -> TaskState:
    """Moves the call's approval to the next tier, and discards the votes given so far."""
    approval_step = call.voting_on or (task.visit.step, call.tool)
    tiers = task.tiers | {approval_step: task.tier(approval_step) + 1}
    return replace(task, tiers=tiers).with_call(_with_votes(call, ()))


def _with_votes(call: Call, names: tuple[str, ...]) -> Call:
    return replace(call, votes=call.votes | {call.voting_on: names})


def _overruled(task: TaskState, call: Call) -> TaskState:
    """Notes that a person edited or skipped the call, so the same write now needs approval."""
    return replace(task, overruled=task.overruled | signatures(call))
