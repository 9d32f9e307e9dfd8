"""Opens requests to people, and decides what silence means."""

from handrail.core import approval as approvals
from handrail.core import events as ev
from handrail.core import repeats
from handrail.core.commands import Command, Wait
from handrail.core.flow import Approval, Flow
from handrail.core.state import Call, TaskState
from handrail.core.templates import fill
from handrail.core.values import Instant, digest


def for_approval(task: TaskState, call: Call, approval: Approval, now: Instant) -> ev.RequestOpened:
    tier, deadline = task.tier(call), now + approval.expires_in
    decisions: tuple[ev.Decision, ...] = ("approve", "reject", "escalate")
    lines = [fill(approval.card, task, call.arguments)] if approval.card else []
    lines += repeats.warnings(task, call)
    request = ev.Request(
        _next_id(task, call),
        "approval",
        decisions if tier + 1 < len(approval.tiers) else decisions[:2],
        call.id,
        call.tool,
        call.arguments,
        text="\n".join(lines) or None,
        approvers=approval.approvers(tier),
        required=approval.required,
        expires_at=None if approval.on_expiry == "wait" else deadline,
        remind_at=deadline - approval.remind_before if approval.remind_before else None,
        via=approval.via,
        buttons=approval.buttons,
    )
    return ev.RequestOpened(request)


def for_answer(task: TaskState, call: Call, text: str, deadline: Instant) -> ev.RequestOpened:
    return ev.RequestOpened(
        ev.Request(
            _next_id(task, call), "question", ("answer",), call.id, text=text, expires_at=deadline
        )
    )


def for_unknown_outcome(flow: Flow, task: TaskState, call: Call) -> ev.RequestOpened:
    approval = approvals.policy(flow, task, call)
    then = "sent again" if call.role == "undo" else "sent again, or dropped if the task is stopping"
    text = (
        f"Did {call.name} happen? To retry is to say that it did not: it is {then}.\n"
        f"Its idempotency key was {task.key(call)}. ({call.error})"
    )
    request = ev.Request(
        _next_id(task, call),
        "unknown_outcome",
        ("happened", "retry"),
        call.id,
        call.tool,
        call.arguments,
        text,
        approvers(flow, task, call),
        via=approval.via if approval else None,
    )
    return ev.RequestOpened(request)


def for_failure(task: TaskState, text: str, call: Call | None) -> ev.RequestOpened:
    if call is None:
        return ev.RequestOpened(ev.Request(_next_id(task, None), "failure", ("retry",), text=text))
    decisions: tuple[ev.Decision, ...] = (
        ("retry", "happened") if call.role == "undo" else ("retry",)
    )
    return ev.RequestOpened(
        ev.Request(
            _next_id(task, call), "failure", decisions, call.id, call.tool, call.arguments, text
        )
    )


def approvers(flow: Flow, task: TaskState, call: Call) -> tuple[str, ...]:
    """Who decides about a call today. Saying `retry` can repeat it, so that is theirs too."""
    approval = approvals.policy(flow, task, call) if call.role == "tool" else None
    return approval.approvers(task.tier(call)) if approval else ()


def wait(task: TaskState, request: ev.Request, now: Instant) -> Command:
    remind_at = None if task.reminded else request.remind_at
    if remind_at is not None and now >= remind_at:
        return ev.RequestReminded(request.id)
    return Wait(remind_at or request.expires_at)


def has_expired(request: ev.Request, now: Instant) -> bool:
    return request.expires_at is not None and now >= request.expires_at


def expire(flow: Flow, task: TaskState, request: ev.Request) -> ev.RequestExpired:
    assert request.call
    if request.kind == "question":
        return ev.RequestExpired(request.id, "reject")
    approval = approvals.policy(flow, task, task.calls[request.call])
    then = approval.on_expiry if approval else "abort"
    at_last_tier = then == "escalate" and "escalate" not in request.decisions
    return ev.RequestExpired(request.id, "abort" if at_last_tier else then)


def _next_id(task: TaskState, call: Call | None) -> str:
    """A failover can lose a request that was shown. Its answer must not fit another call."""
    return digest(task.accepted.run_id, task.requests_opened, call and task.key(call))[:20]
