"""Says which calls need a person's consent."""

from typing import NamedTuple

from handrail.core.approvals import approval_steps, provenance
from handrail.core.calls import repeats
from handrail.core.model.events import ApprovalStep
from handrail.core.model.flow import Approval, Flow
from handrail.core.model.state import Call, TaskState, person, signatures

_FOR_A_FORK = Approval(on_expiry="wait")  # A bulk retry can open more than people settle in time.
FOR_A_REPEAT = Approval(on_expiry="reject")  # The first write was wanted, so nothing is undone.


class Need(NamedTuple):
    approval: Approval
    approval_step: ApprovalStep | None = None  # Set if the approval is that of an earlier step.


def policy(flow: Flow, task: TaskState, call: Call) -> Approval | None:
    """Return the rules for approving a call of the present step, whether or not they are waived."""
    if declared := approval_steps.declared(flow, (task.visit.step, call.tool)):
        return declared
    if flow.tools[call.tool].level == "read":
        return None
    if _goes_back_on_a_person(task, call):
        return approval_steps.BY_ANY_OPERATOR
    if repeats.own(flow, task, call):
        return FOR_A_REPEAT
    return _FOR_A_FORK if repeats.inherited(flow, task, call) else None


def governing(flow: Flow, task: TaskState, call: Call) -> Need | None:
    """Return the approval whose approvers decide about a call now."""
    if call.voting_on and (earlier := approval_steps.declared(flow, call.voting_on)):
        return Need(earlier, call.voting_on)
    is_ungated = not approval_steps.declared(flow, (task.visit.step, call.tool))
    # To retry such a write can pay a second time on the strength of one approval.
    if is_ungated and call.phase == "unknown" and (found := provenance.relied_on(flow, task, call)):
        return Need(found[1], found[0])
    return Need(own) if (own := policy(flow, task, call)) else None


def outstanding(flow: Flow, task: TaskState, call: Call) -> Need | None:
    """Return the next approval that this call lacks."""
    if flow.tools[call.tool].level == "read":
        return None
    own = policy(flow, task, call)
    if own and _is_waived(flow, task, call, own):
        own = None
    for step, earlier in provenance.owed(flow, task, call):
        is_covered = own and approval_steps.stands_for(
            task, (task.visit.step, call.tool), own, step, earlier
        )
        if not is_covered and len(call.votes.get(step, ())) < earlier.required:
            return Need(earlier, step)
    return Need(own) if own and len(call.votes.get(None, ())) < own.required else None


def _goes_back_on_a_person(task: TaskState, call: Call) -> bool:
    """Say whether the model asks again for a write that a person changed or skipped."""
    return bool(task.overruled) and not call.edit and bool(signatures(call) & task.overruled)


def _is_waived(flow: Flow, task: TaskState, call: Call, approval: Approval) -> bool:
    """Only a rule can waive an approval, and only for a first call that no person has shaped."""
    flag, sources, step = approval.unless, task.values.sources, (task.visit.step, call.tool)
    if flag not in sources or task.values.data[flag] is not True or task.tier(step):
        return False
    setter, *later = list(sources.values())[list(sources).index(flag) :]
    if not setter.startswith("rule:") or any(by.startswith(person("")) for by in later):
        return False
    if provenance.others_shaped(flow, task, step, approval):
        return False
    is_repeat = repeats.own(flow, task, call) or repeats.inherited(flow, task, call)
    return not (is_repeat or call.edit or _goes_back_on_a_person(task, call))
