"""How requests, and people's answers and edits, change a task."""

from msgspec.structs import replace

from handrail.core.fold.calls import close_request, happened
from handrail.core.fold.turns import forgive
from handrail.core.model import events as ev
from handrail.core.model.state import Call, Change, Skip, TaskState, signatures


def opened(task: TaskState, event: ev.RequestOpened) -> TaskState:
    if (request := event.request).kind == "approval" and request.call:
        task = task.with_call(replace(task.calls[request.call], voting_on=request.approval_step))
    return replace(
        task,
        asking=event,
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
    request, closed = task.request, close_request(task, event.at, event.by)
    assert request
    who = ev.author(event)
    if request.call is None:
        return forgive(closed.changed(Change(who, "rerun", task.visit.step)), event.comment)
    call = task.calls[request.call]
    match event.decision:
        case "approve":
            call = _with_votes(call, (*call.approved_by, event.by))
            return (closed if len(call.approved_by) >= request.required else task).with_call(call)
        case "reject":
            comment = f": {event.comment}" if event.comment else ""
            return _rejected(closed, call, f"{event.by} rejected it{comment}")
        case "escalate":
            return _escalated(closed, call)
        case "happened" | "answer":
            note = "A person confirmed that this took effect." if call.wrote else None
            call = replace(call, result=event.result, by=event.by, note=note)
            if event.decision == "answer":
                closed = closed.changed(Change(who, "answer", call.tool, {"answer": event.result}))
            elif call.role == "tool" and event.result is not None:
                closed = closed.changed(Change(who, "result", call.tool, {"result": event.result}))
            return happened(closed, call, event.at)
        case "retry" if call.phase == "done" and call.wrote:
            return closed  # The step failed after its write, which must not run twice.
        case "retry":
            if call.phase == "unknown":
                call = replace(call, denial=event)
            elif call.role == "undo" and call.of and event.result not in (None, "", {}, []):
                closed = closed.with_call(replace(task.calls[call.of], result=event.result))
            call = replace(
                call, phase="planned", failures=0, began_at=0, retry_after=0, outcome_in_doubt=False
            )
            return closed.with_call(
                replace(call, manual_retries=call.manual_retries + 1, cause=None)
            )


def intervened(task: TaskState, event: ev.Intervened) -> TaskState:
    name = event.by, event.intervention_id  # The first verdict under it stands.
    return task if name in task.verdicts else replace(task, verdicts=task.verdicts | {name: event})


def modified(task: TaskState, event: ev.Modified) -> TaskState:
    who = ev.author(event)
    if event.call:
        call = task.calls[event.call]
        before = {name: call.effective.get(name) for name in event.params}
        task = _overruled(task, call).changed(Change(who, "call", call.tool, event.params, before))
    else:
        fields = task.pending_edits.get(event.step, frozenset()).union(event.params)
        task = replace(
            task,
            pending_edits=task.pending_edits | {event.step: fields},
            last_edit=task.last_edit | dict.fromkeys(event.params, event),
        )
        if event.visit is not None:  # The fields are recorded when the step is entered again.
            task = task.changed(Change(who, "rerun", event.step))
    skips = {step: skip for step, skip in task.skips.items() if step != event.step}
    if event.visit is None:
        return replace(task, skips=skips)
    kept = (visit for visit in task.past[event.visit :] if visit.step in event.still_skipped)
    skips = {visit.step: visit.skip for visit in kept if visit.skip} | skips
    task = close_request(task, event.at, event.by)
    generation = task.generation + 1
    return replace(task, skips=skips, rewind=event, undone_above=None, generation=generation)


def skip_proposed(task: TaskState, event: ev.SkipProposed) -> TaskState:
    kept = (vote for vote in task.skip_votes if (vote.by, vote.target) != (event.by, event.target))
    return replace(task, skip_votes=(*kept, event))


def skip_lapsed(task: TaskState, event: ev.SkipLapsed) -> TaskState:
    for who in task.skips[event.step].people:
        task = task.changed(Change(who, "lapsed_skip", event.step))
    return replace(task, skips={step: s for step, s in task.skips.items() if step != event.step})


def call_overridden(task: TaskState, event: ev.CallOverridden) -> TaskState:
    call = task.calls[event.call]
    if task.request and task.request.call in (call.id, None):
        task = close_request(task, event.at, event.by)
    if call.role == "tool":
        given = {} if event.result is None else {"result": event.result}
        task = task.changed(Change(ev.author(event), "skip", call.tool, given))
    note = f"A person ({event.by}) skipped this call, so it was not run. Do not repeat it."
    call = replace(call, phase="skipped", result=event.result, by=event.by, note=note)
    return _overruled(task, call).with_call(call)


def step_overridden(task: TaskState, event: ev.StepOverridden) -> TaskState:
    if event.step == task.visit.step:
        task = close_request(task, event.at, event.by)
    return replace(task, skips=task.skips | {event.step: Skip(event, len(task.changes))})


def _rejected(task: TaskState, call: Call, error: str) -> TaskState:
    return task.with_call(replace(call, phase="failed", cause="rejected", error=error, votes={}))


def _escalated(task: TaskState, call: Call) -> TaskState:
    approval_step = call.voting_on or (task.visit.step, call.tool)
    tiers = task.tiers | {approval_step: task.tier(approval_step) + 1}
    return replace(task, tiers=tiers).with_call(_with_votes(call, ()))


def _with_votes(call: Call, names: tuple[str, ...]) -> Call:
    return replace(call, votes=call.votes | {call.voting_on: names})


def _overruled(task: TaskState, call: Call) -> TaskState:
    return replace(task, overruled=task.overruled | signatures(call))
