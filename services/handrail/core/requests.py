"""Builds the requests that a task puts to people, and handles their reminders and expiry."""

from handrail.core.approvals import approval_steps, changes
from handrail.core.approvals import policy as approvals
from handrail.core.calls import repeats
from handrail.core.drivers.interpolation import fill
from handrail.core.model import events as ev
from handrail.core.model.commands import Command, Wait
from handrail.core.model.flow import ANY_OPERATOR, REQUESTER, SUBMITTER, Flow
from handrail.core.model.state import Call, TaskState
from handrail.util.hashing import digest
from handrail.util.time import Instant

# Who may answer a question that names no answerers.
DEFAULT_ANSWERERS = (SUBMITTER, REQUESTER, ANY_OPERATOR)


def for_approval(
    flow: Flow, task: TaskState, call: Call, need: approvals.Need, now: Instant
) -> ev.RequestOpened:
    """Returns the event that asks the current tier of approvers to approve the call."""
    approval, earlier_step = need
    tier = task.tier(earlier_step or (task.visit.step, call.tool))
    can_escalate = tier + 1 < len(approval.tiers)
    deadline = now + approval.expires_in
    decisions: tuple[ev.Decision, ...] = ("approve", "reject", "escalate")
    lines = changes.summary(task)
    if lines and not earlier_step and task.values.data.get(approval.unless or "") is True:
        lines.append(f"So {approval.unless} does not waive this approval.")
    if earlier_step:
        lines.append(f"So the approvers of step {earlier_step[0]} must approve this too.")
    # The card of another step's approval would describe another call, so the call's own is shown.
    if (own := approvals.policy(flow, task, call)) and own.card:
        lines.append(fill(own.card, task, call.effective))
    lines += repeats.warnings(flow, task, call)
    request = ev.Request(
        id=_next_id(task, call),
        kind="approval",
        decisions=decisions if can_escalate else ("approve", "reject"),
        call=call.id,
        tool=call.tool,
        arguments=call.effective,
        text="\n".join(lines) or None,
        approvers=approval.approvers(tier),
        required=approval.required,
        expires_at=None if approval.on_expiry == "wait" else deadline,
        remind_at=deadline - approval.remind_before if approval.remind_before else None,
        via=approval.via,
        buttons=approval.buttons,
        approval_step=earlier_step,
    )
    return ev.RequestOpened(request)


def for_answer(
    task: TaskState,
    call: Call,
    text: str,
    deadline: Instant,
    answerers: tuple[str, ...] = (),
    into: str | None = None,
) -> ev.RequestOpened:
    """Returns the event that asks a person a question."""
    request = ev.Request(
        id=_next_id(task, call),
        kind="question",
        decisions=("answer",),
        call=call.id,
        text=text,
        approvers=answerers or DEFAULT_ANSWERERS,
        expires_at=deadline,
        into=into,
    )
    return ev.RequestOpened(request)


def for_unknown_outcome(flow: Flow, task: TaskState, call: Call) -> ev.RequestOpened:
    """Returns the event that asks a person whether a write took place."""
    need = approvals.governing(flow, task, call)
    then = "sent again" if call.role == "undo" else "sent again, or dropped if the task is stopping"
    text = (
        f"Did {call.name} happen? To retry is to say that it did not: it is {then}.\n"
        f"Its idempotency key was {task.key(call)}. ({call.error})"
    )
    if call.may_still_run:
        text += "\nIt may still be running, so make sure that it has stopped before you retry."
    request = ev.Request(
        id=_next_id(task, call),
        kind="unknown_outcome",
        decisions=("happened", "retry"),
        call=call.id,
        tool=call.tool,
        arguments=call.effective,
        text=text,
        approvers=approvers(flow, task, call),
        via=need.approval.via if need else None,
    )
    return ev.RequestOpened(request)


def for_failure(task: TaskState, text: str, call: Call | None) -> ev.RequestOpened:
    """Returns the event that asks a person how to go on after a failure.

    `call` is the call that a retry would run again. It is None if an agent failed as a whole.
    """
    if call is None:
        return ev.RequestOpened(
            ev.Request(id=_next_id(task, None), kind="failure", decisions=("retry",), text=text)
        )
    decisions: tuple[ev.Decision, ...] = (
        ("retry", "happened") if call.role == "undo" else ("retry",)
    )
    return ev.RequestOpened(
        ev.Request(
            id=_next_id(task, call),
            kind="failure",
            decisions=decisions,
            call=call.id,
            tool=call.tool,
            arguments=call.effective,
            text=text,
        )
    )


def approvers(flow: Flow, task: TaskState, call: Call) -> tuple[str, ...]:
    """Returns who may now decide about a call. An empty tuple means any operator.

    If the call's outcome is unknown, its approvers decide that request too, because the decision
    `retry` can repeat the write.
    """
    if call.role != "tool" or not (need := approvals.governing(flow, task, call)):
        return ()
    return approval_steps.approvers(
        task, need.approval_step or (task.visit.step, call.tool), need.approval
    )


def wait(task: TaskState, request: ev.Request, now: Instant) -> Command:
    """Returns the reminder event if it is due, or else a wait until the reminder or the expiry."""
    remind_at = None if task.reminded else request.remind_at
    if remind_at is not None and now >= remind_at:
        return ev.RequestReminded(request.id)
    return Wait(remind_at or request.expires_at)


def has_expired(request: ev.Request, now: Instant) -> bool:
    return request.expires_at is not None and now >= request.expires_at


def expire(flow: Flow, task: TaskState, request: ev.Request) -> ev.RequestExpired:
    """Returns the event for an expired request. Escalating from the last tier means `abort`."""
    assert request.call
    if request.kind == "question":
        return ev.RequestExpired(request.id, "reject")
    need = approvals.governing(flow, task, task.calls[request.call])
    then = need.approval.on_expiry if need else "abort"
    at_last_tier = then == "escalate" and "escalate" not in request.decisions
    return ev.RequestExpired(request.id, "abort" if at_last_tier else then)


def _next_id(task: TaskState, call: Call | None) -> str:
    """Returns the id for the task's next request.

    The id is a hash of the call as well as a counter. A Redis failover can lose a request that a
    person has already seen, and their decision must not then match a request about a different
    call.
    """
    return digest(task.accepted.run_id, task.requests_opened, call and task.key(call))[:20]
