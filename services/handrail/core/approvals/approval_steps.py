"""Finds the steps that need approval, and counts the votes of their approvers."""

from collections.abc import Iterable

from handrail.core.approvals import rights
from handrail.core.model import graph
from handrail.core.model.events import ApprovalStep, Person
from handrail.core.model.flow import Approval, Flow, ToolStep
from handrail.core.model.state import Change, Skip, TaskState

BY_ANY_OPERATOR = Approval()


def declared(flow: Flow, approval_step: ApprovalStep) -> Approval | None:
    """Returns the approval that the configuration asks for, whether or not a rule waives it."""
    step_name, tool_name = approval_step
    step, tool = flow.steps[step_name], flow.tools[tool_name]
    if isinstance(step, ToolStep) and step.approval:
        return step.approval
    return tool.approval or (BY_ANY_OPERATOR if tool.level == "critical" else None)


def declared_in(flow: Flow, step_names: Iterable[str]) -> dict[ApprovalStep, Approval]:
    """Returns the declared approvals of all the tools that these steps can call."""
    candidates = ((name, tool) for name in step_names for tool in graph.tools(flow.steps[name]))
    return {step: approval for step in candidates if (approval := declared(flow, step))}


def approvers(task: TaskState, approval_step: ApprovalStep, approval: Approval) -> tuple[str, ...]:
    """Returns the approvers of the tier that the step has been escalated to in this task."""
    return approval.approvers(task.tier(approval_step))


def count_votes(
    task: TaskState, approval_step: ApprovalStep, approval: Approval, people: Iterable[Person]
) -> int:
    """Returns how many different people among `people` may approve the step."""
    names = approvers(task, approval_step, approval)
    return len({who.name for who in people if rights.may_approve(who, names, task.accepted)})


def changes_by_others(
    task: TaskState, approval_step: ApprovalStep, approval: Approval, changes: Iterable[Change]
) -> list[Change]:
    """Returns the changes by people who could not have approved the step on their own."""
    return [
        change
        for change in changes
        if count_votes(task, approval_step, approval, [change.by]) < approval.required
    ]


def counts_for(
    task: TaskState,
    step: ApprovalStep,
    approval: Approval,
    other_step: ApprovalStep,
    other_approval: Approval,
) -> bool:
    """Returns True if giving `approval` also satisfies `other_approval`.

    Both must have the same approvers now, and `approval` must need at least as many votes.
    """
    same_approvers = approvers(task, step, approval) == approvers(task, other_step, other_approval)
    return same_approvers and approval.required >= other_approval.required


def steps_after(flow: Flow, step_name: str) -> set[str]:
    """Returns the steps that can come after this step if it is not rejected."""
    next_steps = graph.successors(flow.steps[step_name])
    return set().union(*(graph.reachable(flow, next_step) for next_step in next_steps))


def decided_by_skip(
    flow: Flow, step_name: str, next_step: str | None
) -> dict[ApprovalStep, Approval]:
    """Returns the approvals whose approvers must vote for a skip of the step.

    Those are the step's own approvals, and any that going to `next_step` would jump over.
    """
    decided = declared_in(flow, [step_name])
    if next_step and graph.chooses(flow.steps[step_name]):
        ahead = {next_step, *graph.normally_after(flow, next_step, avoiding=step_name)}
        left_out = sorted(graph.reachable(flow, step_name) - ahead)
        for approval_step, approval in declared_in(flow, left_out).items():
            # A jump to the `on_reject` step needs no votes, because it acts as a rejection.
            if next_step != approval.on_reject and ahead & steps_after(flow, approval_step[0]):
                decided[approval_step] = approval
    return decided


def why_lapsed(flow: Flow, task: TaskState, skip: Skip) -> str | None:
    """Returns why a skip is no longer valid when the task reaches its step, or None if it is."""
    decided = decided_by_skip(flow, skip.event.step, skip.event.next.step)
    for approval_step, approval in decided.items():
        if count_votes(task, approval_step, approval, skip.people) < approval.required:
            return f"only the approvers of {approval_step[1]} may skip it"
        since_skip = task.changes[skip.changes_before :]
        if by_others := changes_by_others(task, approval_step, approval, since_skip):
            return f"{by_others[0].by.name} changed the task afterwards"
    return None
