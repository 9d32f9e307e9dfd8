"""How requests, and people's answers and edits, change a task."""

from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.fold.calls import close_request, happened
from handrail.core.fold.turns import forgive
from handrail.core.state import Call, TaskState, person, signature


def opened(task: TaskState, event: ev.RequestOpened) -> TaskState:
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
        return task.having(replace(call, phase="failed", cause="unanswered", error=error))
    if event.then == "reject":
        return _rejected(task, call, "nobody approved it in time")
    return _escalated(task, call) if event.then == "escalate" else task


def decided(task: TaskState, event: ev.RequestDecided) -> TaskState:
    request, closed = task.request, close_request(task, event.at)
    assert request
    if request.call is None:
        return forgive(closed, event.comment)
    call = task.calls[request.call]
    match event.decision:
        case "approve":
            call = replace(call, approved_by=(*call.approved_by, event.by))
            return (closed if len(call.approved_by) >= request.required else task).having(call)
        case "reject":
            comment = f": {event.comment}" if event.comment else ""
            return _rejected(closed, call, f"{event.by} rejected it{comment}")
        case "escalate":
            return _escalated(closed, call)
        case "happened" | "answer":
            note = "A person confirmed that this took effect." if call.wrote else None
            call = replace(call, result=event.result, by=event.by, note=note)
            return happened(closed, call, event.at)
        case "retry" if call.phase == "done" and call.wrote:
            return closed  # The step failed after its write, which must not run twice.
        case "retry":
            if call.phase == "unknown":
                call = replace(call, denial=event)
            elif call.role == "undo" and call.of and event.result not in (None, "", {}, []):
                closed = closed.having(replace(task.calls[call.of], result=event.result))
            call = replace(
                call, phase="planned", failures=0, began_at=0, retry_after=0, doubt=False
            )
            return closed.having(replace(call, revivals=call.revivals + 1, cause=None))


def intervened(task: TaskState, event: ev.Intervened) -> TaskState:
    name = event.by, event.intervention_id  # The first verdict under it stands.
    return task if name in task.verdicts else replace(task, verdicts=task.verdicts | {name: event})


def modified(task: TaskState, event: ev.Modified) -> TaskState:
    if event.call:
        task = _overruled(task, task.calls[event.call])
    else:
        sources = dict.fromkeys(event.params, person(event.by))
        fields = task.changes.get(event.step, frozenset()).union(event.params)
        last_word = task.last_word.updated(event.params, sources)
        task = replace(task, changes=task.changes | {event.step: fields}, last_word=last_word)
    skips = {step: skip for step, skip in task.skips.items() if step != event.step}
    if event.visit is None:
        return replace(task, skips=skips)
    task = close_request(task, event.at)
    return replace(task, skips=skips, rewind=event, generation=task.generation + 1)


def call_overridden(task: TaskState, event: ev.CallOverridden) -> TaskState:
    call = task.calls[event.call]
    if task.request and task.request.call in (call.id, None):
        task = close_request(task, event.at)
    note = f"A person ({event.by}) skipped this call, so it was not run. Do not repeat it."
    call = replace(call, phase="skipped", result=event.result, by=event.by, note=note)
    return _overruled(task, call).having(call)


def step_overridden(task: TaskState, event: ev.StepOverridden) -> TaskState:
    if event.step == task.visit.step:
        task = close_request(task, event.at)
    return replace(task, skips=task.skips | {event.step: event})


def _rejected(task: TaskState, call: Call, error: str) -> TaskState:
    return task.having(replace(call, phase="failed", cause="rejected", error=error, approved_by=()))


def _escalated(task: TaskState, call: Call) -> TaskState:
    tiers = task.tiers | {(task.visit.step, call.tool): task.tier(call) + 1}
    return replace(task, tiers=tiers).having(replace(call, approved_by=()))


def _overruled(task: TaskState, call: Call) -> TaskState:
    return replace(task, overruled=task.overruled | {signature(call)})
