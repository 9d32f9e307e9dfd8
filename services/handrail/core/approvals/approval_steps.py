"""Finds the steps that need approval, and says whose word counts for them."""

from collections.abc import Iterable

from handrail.core.approvals import rights
from handrail.core.model import graph
from handrail.core.model.events import ApprovalStep, Person
from handrail.core.model.flow import Approval, Flow, ToolStep
from handrail.core.model.state import Change, Skip, TaskState

BY_ANY_OPERATOR = Approval()


def declared(flow: Flow, approval_step: ApprovalStep) -> Approval | None:
    """Return the approval that the configuration asks for, whether or not a rule waives it."""
    step, tool = flow.steps[approval_step[0]], flow.tools[approval_step[1]]
    approval = (step.approval if isinstance(step, ToolStep) else None) or tool.approval
    return approval or (BY_ANY_OPERATOR if tool.level == "critical" else None)


def within(flow: Flow, names: Iterable[str]) -> dict[ApprovalStep, Approval]:
    """Return the approvals of all the tools that these steps can call."""
    steps = ((name, tool) for name in names for tool in graph.tools(flow.steps[name]))
    found = {step: declared(flow, step) for step in steps}
    return {approval_step: approval for approval_step, approval in found.items() if approval}


def approvers(task: TaskState, approval_step: ApprovalStep, approval: Approval) -> tuple[str, ...]:
    return approval.approvers(task.tier(approval_step))


def votes(
    task: TaskState, approval_step: ApprovalStep, approval: Approval, people: Iterable[Person]
) -> int:
    names = approvers(task, approval_step, approval)
    return len({who.name for who in people if rights.may_approve(who, names, task.accepted)})


def by_others(
    task: TaskState, approval_step: ApprovalStep, approval: Approval, changes: Iterable[Change]
) -> list[Change]:
    """Return the changes by people who could not have approved the step on their own."""
    return [c for c in changes if votes(task, approval_step, approval, [c.by]) < approval.required]


def stands_for(
    task: TaskState, step: ApprovalStep, approval: Approval, other: ApprovalStep, others: Approval
) -> bool:
    """Say whether whoever gives the one approval today could also give the other."""
    same = approvers(task, step, approval) == approvers(task, other, others)
    return same and approval.required >= others.required


def following(flow: Flow, name: str) -> set[str]:
    """Return the steps that can come after a step that was not rejected."""
    return set().union(*(graph.reachable(flow, to) for to in graph.ways_on(flow.steps[name])))


def skipped(flow: Flow, name: str, next_step: str | None) -> dict[ApprovalStep, Approval]:
    """Return the approvals that skipping a step decides: its own, and any that it jumps over."""
    found = within(flow, [name])
    if next_step and graph.chooses(flow.steps[name]):
        ahead = {next_step, *graph.normally_after(flow, next_step, avoiding=name)}
        for approval_step, approval in within(
            flow, sorted(graph.reachable(flow, name) - ahead)
        ).items():
            # To go where a rejection would lead passes nothing off as approved.
            if next_step != approval.on_reject and ahead & following(flow, approval_step[0]):
                found[approval_step] = approval
    return found


def why_lapsed(flow: Flow, task: TaskState, skip: Skip) -> str | None:
    """Say why a skip no longer counts when the task reaches its step, if it does not."""
    for approval_step, approval in skipped(flow, skip.event.step, skip.event.next.step).items():
        if votes(task, approval_step, approval, skip.people) < approval.required:
            return f"only the approvers of {approval_step[1]} may skip it"
        if later := by_others(task, approval_step, approval, task.changes[skip.changes_before :]):
            return f"{later[0].by.name} changed the task afterwards"
    return None
