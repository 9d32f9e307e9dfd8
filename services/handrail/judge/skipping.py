"""Counts the votes to skip something that needs approval. To skip it is to decide it."""

from collections.abc import Mapping

from handrail.api.messages import Refusal
from handrail.core.approvals import approval_steps
from handrail.core.model import events as ev
from handrail.core.model.flow import Approval
from handrail.judge.context import InterventionContext


def vote_to_skip(
    case: InterventionContext, vote: ev.SkipProposed, decided: Mapping[ev.ApprovalStep, Approval]
) -> tuple[bool, tuple[ev.Person, ...]]:
    """Return whether the vote carries the skip, and who else voted for it. Raises Refusal."""
    task, sender = case.task, case.sender.person
    request = task.request
    request = request if request and vote.target in (request.call, task.visit.step) else None
    if (
        request
        and request.approval_step
        and (earlier := approval_steps.declared(case.flow, request.approval_step))
    ):
        decided = {**decided, request.approval_step: earlier}
    if not decided:
        return True, ()
    if not any(
        approval_steps.votes(task, step, approval, [sender]) for step, approval in decided.items()
    ):
        raise case.not_entitled(approval_steps.approvers(task, *next(iter(decided.items()))))
    if request:
        case.require_unmistakable(case.request(), "approve")
    since = case.now - min(approval.expires_in for approval in decided.values())
    others = tuple(
        ev.author(other)
        for other in task.skip_votes
        if (other.target, other.next_step, other.result)
        == (vote.target, vote.next_step, vote.result)
        and other.at > since
    )
    if any(other.name == sender.name for other in others):
        raise Refusal("already_approved", f"{sender.name} has voted for this skip; others must too")
    is_carried = all(
        approval_steps.votes(task, step, approval, [*others, sender]) >= approval.required
        for step, approval in decided.items()
    )
    return is_carried, others
