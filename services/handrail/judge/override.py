"""Judges an `override`, which skips a workflow's step, an agent's call or an undo.

Skipping something that needs approval counts as deciding that approval, so the skip needs the
approvers' votes.
"""

from collections.abc import Mapping

from handrail.api.messages import Refusal
from handrail.core.approvals import approval_steps
from handrail.core.model import events as ev
from handrail.core.model import graph
from handrail.core.model.flow import Approval, EndStep, Next, Step
from handrail.core.model.state import Call
from handrail.judge.context import InterventionContext
from handrail.judge.masked_values import require_unmasked
from handrail.judge.targets import find_target, require_changeable, require_modifiable
from handrail.util.errors import misspelt, suggest
from handrail.util.json import JsonObject


def override(context: InterventionContext) -> list[ev.AnyEvent]:
    """Returns the event that records the skip, or a vote if it needs more votes. Raises Refusal."""
    task = context.task
    waiting_call = task.calls[task.request.call] if task.request and task.request.call else None
    if waiting_call and waiting_call.role == "undo":
        return [context.with_sender_rights(_skip_undo(context, waiting_call))]
    require_changeable(task)
    target = find_target(context)
    event = _skip_call(context, target) if isinstance(target, Call) else _skip_step(context, target)
    return [context.with_sender_rights(event)]


def _skip_undo(context: InterventionContext, undo: Call) -> ev.CallOverridden:
    if context.msg.target_step not in (None, undo.tool, undo.id):
        raise Refusal("undoing", f"only the undo of {undo.tool} can be skipped now")
    context.require_unambiguous(context.require_open_request(), "retry")
    context.require_no_result("skipping an undo")
    _require_no_next_step(context)
    return ev.CallOverridden(context.sender.name, undo.id)


def _skip_call(context: InterventionContext, call: Call) -> ev.CallOverridden | ev.SkipProposed:
    task, result, by = context.task, context.msg.result, context.sender.name
    if call.settled:
        raise Refusal(
            "already_done", f"{call.tool} has already ended; send a modify to run it again"
        )
    _require_no_next_step(context)
    require_unmasked(task, "result", result)
    own_step = task.visit.step, call.tool
    approval = approval_steps.declared(context.flow, own_step)
    vote = ev.SkipProposed(by, call.id, None, result)
    has_enough_votes, _ = _count_vote(context, vote, {own_step: approval} if approval else {})
    return ev.CallOverridden(by, call.id, result) if has_enough_votes else vote


def _skip_step(context: InterventionContext, name: str) -> ev.StepOverridden | ev.SkipProposed:
    flow, msg, by = context.flow, context.msg, context.sender.name
    step = flow.steps[name]
    if isinstance(step, EndStep):
        raise Refusal("invalid", f"{name} ends the workflow, so it cannot be skipped")
    if name not in graph.reachable(flow, context.task.visit.step):
        raise Refusal("already_done", f"{name} is no longer ahead of this task")
    if msg.next_step and msg.next_step not in step.to:
        raise Refusal("invalid", f"next_step {msg.next_step!r}: {suggest(msg.next_step, step.to)}")
    updates = _state_updates(context, step)
    next_step = msg.next_step or next(iter(step.to), None)
    vote = ev.SkipProposed(by, name, next_step, msg.result)
    approvals = approval_steps.decided_by_skip(flow, name, next_step)
    has_enough_votes, other_voters = _count_vote(context, vote, approvals)
    if not has_enough_votes:
        return vote
    outcome = Next(next_step, updates, f"skipped by {by}")
    return ev.StepOverridden(by, name, outcome, msg.result, other_voters)


def _state_updates(context: InterventionContext, step: Step) -> JsonObject:
    """Returns the state fields that the message's `result` sets. Raises Refusal.

    The result goes into the step's `into` field. If the step has none and the result is an object,
    its keys name the modifiable fields to set.
    """
    flow, result = context.flow, context.msg.result
    require_unmasked(context.task, step.into or "result", result)
    updates: JsonObject = {}
    if step.into and result is not None:
        updates = {step.into: result}
    elif isinstance(result, dict):
        if problem := misspelt(result, flow.modifiable):
            raise Refusal("invalid", problem)
        updates = {key: value for key, value in result.items() if key in flow.fields}
        require_modifiable(updates, flow.modifiable)
    context.require_valid_state(updates)
    return updates


def _count_vote(
    context: InterventionContext,
    vote: ev.SkipProposed,
    approvals: Mapping[ev.ApprovalStep, Approval],
) -> tuple[bool, tuple[ev.Person, ...]]:
    """Returns whether the skip now has enough votes, and who else has voted for it.

    `approvals` are those whose approvers must vote for the skip. Raises Refusal if the sender is an
    approver of none of them, or has voted already.
    """
    task, voter = context.task, context.sender.person
    request = task.request
    if request and vote.target not in (request.call, task.visit.step):
        request = None
    # If the skipped write is waiting for another step's approvers, they must vote for the skip too.
    other_step = request.approval_step if request else None
    if other_step and (other_approval := approval_steps.declared(context.flow, other_step)):
        approvals = {**approvals, other_step: other_approval}
    if not approvals:
        return True, ()

    if not any(approval_steps.count_votes(task, s, a, [voter]) for s, a in approvals.items()):
        step, approval = next(iter(approvals.items()))
        raise context.not_entitled(approval_steps.approvers(task, step, approval))
    if request:
        context.require_unambiguous(context.require_open_request(), "approve")

    since = context.now - min(approval.expires_in for approval in approvals.values())
    same_skip = (vote.target, vote.next_step, vote.result)
    other_voters = tuple(
        ev.author(other)
        for other in task.skip_votes
        if (other.target, other.next_step, other.result) == same_skip and other.at > since
    )
    if any(other.name == voter.name for other in other_voters):
        raise Refusal(
            "already_approved",
            f"{voter.name} has already voted for this skip; other approvers must vote too",
        )
    voters = [*other_voters, voter]
    has_enough_votes = all(
        approval_steps.count_votes(task, step, approval, voters) >= approval.required
        for step, approval in approvals.items()
    )
    return has_enough_votes, other_voters


def _require_no_next_step(context: InterventionContext) -> None:
    if context.msg.next_step:
        raise Refusal("invalid", "next_step: it is only for a workflow's step, and this is a call")
