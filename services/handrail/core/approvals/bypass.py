"""Finds the approvals of other steps that a write would bypass, or that it relies on."""

from collections.abc import Iterator

from handrail.core.approvals import approval_steps, bypass_rules
from handrail.core.approvals.tracker import TaintTracker, fields_read
from handrail.core.model import graph
from handrail.core.model.events import ApprovalStep
from handrail.core.model.flow import Approval, Flow, ToolStep
from handrail.core.model.state import Call, TaskState
from handrail.util.json import leaves


def bypassed_approvals(
    flow: Flow, task: TaskState, call: Call
) -> Iterator[tuple[ApprovalStep, Approval]]:
    """Yields the other approval steps whose approvers must approve a write of the current step."""
    may_be_tainted = task.changes or task.inherited or task.denied
    if flow.tools[call.tool].notice or not may_be_tainted:
        return
    for step, approval in approval_steps.declared_in(flow, flow.steps).items():
        if step != (task.visit.step, call.tool) and _bypasses(flow, task, call, step, approval):
            yield step, approval


def relied_on(flow: Flow, task: TaskState, call: Call) -> tuple[ApprovalStep, Approval] | None:
    """Returns the approval, if any, that a write of the current step relies on.

    A write relies on an approval if it shares an argument's value with the approved call, or if it
    reads a covered field after the task has passed the approval step. The package's docstring
    defines *covered*.
    """
    read = fields_read(flow, flow.steps[task.visit.step])
    values = {value for _, value in leaves(call.effective) if value and value is not True}
    effects = task.writes_in_effect
    visited = approval_steps.declared_in(flow, [*task.visits_to, task.visit.step])
    for step, approval in reversed(visited.items()):
        step_name, _ = step
        approved_writes = [write for write in effects if (write.step, write.tool) == step]
        if any(v in values for write in approved_writes for _, v in leaves(write.effective)):
            return step, approval
        # An agent may finish its step without calling the tool that needs approval.
        is_passed = step_name in task.visits_to and (
            approved_writes or isinstance(flow.steps[step_name], ToolStep)
        )
        if is_passed and read & TaintTracker(flow, task, step, approval).covered_fields():
            return step, approval
    return None


def is_waiver_tainted(flow: Flow, task: TaskState, step: ApprovalStep, approval: Approval) -> bool:
    """Returns True if a non-approver has changed anything that an approval's waiver rests on.

    An approver who could not give the approval alone counts as a non-approver here.

    Any change other than an answer counts, even one that was rewound. An answer counts if it was
    given in the current visit. It also counts if it affected the `unless` flag, the step's
    arguments, or a choice of route that can lead to the approval step.
    """
    by_others = approval_steps.changes_by_others(task, step, approval, task.changes)
    if not by_others:
        return False
    if any(change.kind != "answer" or change in task.visit.changes for change in by_others):
        return True
    tracker = TaintTracker(flow, task, step, approval, rules_sanitize_answers=False)
    rests_on = {approval.unless or "", *fields_read(flow, flow.steps[step[0]])}
    return tracker.state.upstream_choice_ever_tainted or bool(tracker.taints.of(rests_on))


def _bypasses(
    flow: Flow, task: TaskState, call: Call, step: ApprovalStep, approval: Approval
) -> bool:
    """Returns True if any rule matches the write in relation to one approval step."""
    step_name, _ = step
    current = task.visit.step
    follows = current in approval_steps.steps_after(flow, step_name)
    if current != step_name and not follows and step_name in graph.normally_after(flow, current):
        return False  # The approval step is still to come.
    tracker = TaintTracker(flow, task, step, approval)
    if tracker.state.on_rejection_branch:
        # An answer is normally trusted once the rule that leads to the approval step has read it.
        # But the approvers rejected the call, so track again without that trust.
        tracker = TaintTracker(flow, task, step, approval, rules_sanitize_answers=False)
    write = bypass_rules.Write(flow, task, call, step, tracker, follows)
    if current == step_name:
        return any(rule(write) for rule in bypass_rules.RULES_IN_APPROVAL_STEP)
    return any(rule(write) for rule in bypass_rules.RULES_IN_OTHER_STEPS)
