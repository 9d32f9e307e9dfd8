"""Finds the approvals that a call needs before it may run."""

from typing import NamedTuple

from handrail.core.approvals import approval_steps, bypass
from handrail.core.calls import repeats
from handrail.core.model.events import ApprovalStep
from handrail.core.model.flow import Approval, Flow
from handrail.core.model.state import Call, TaskState, person, signatures

# For a fork that may repeat its parent's write. The request never expires, because a bulk retry
# can open more requests than people can decide in time.
_FOR_A_FORK = Approval(on_expiry="wait")
# For a model that asks for the same write twice. Expiry rejects only the repeat, because an abort
# would undo the first write, which was wanted.
FOR_A_REPEAT = Approval(on_expiry="reject")


class Need(NamedTuple):
    """Names an approval that a call needs."""

    approval: Approval
    # Set if the call needs the approval of another step. None for the call's own approval.
    approval_step: ApprovalStep | None = None


def policy(flow: Flow, task: TaskState, call: Call) -> Approval | None:
    """Returns the approval that a call of the current step itself needs, even if it is waived.

    A write that declares no approval still needs one if it may be a duplicate, or if a person has
    edited or skipped the same call before.
    """
    if declared := approval_steps.declared(flow, (task.visit.step, call.tool)):
        return declared
    if flow.tools[call.tool].level == "read":
        return None
    if _was_overruled(task, call):
        return approval_steps.BY_ANY_OPERATOR
    if repeats.own(flow, task, call):
        return FOR_A_REPEAT
    return _FOR_A_FORK if repeats.inherited(flow, task, call) else None


def governing(flow: Flow, task: TaskState, call: Call) -> Need | None:
    """Returns the approval whose approvers decide the current request about a call."""
    if call.voting_on and (earlier := approval_steps.declared(flow, call.voting_on)):
        return Need(earlier, call.voting_on)
    declared = approval_steps.declared(flow, (task.visit.step, call.tool))
    # Retrying a write of unknown outcome could pay twice for one approval, so the approvers of the
    # step that the write relies on must settle it.
    if not declared and call.phase == "unknown" and (found := bypass.relied_on(flow, task, call)):
        step, approval = found
        return Need(approval, step)
    own = policy(flow, task, call)
    return Need(own) if own else None


def outstanding(flow: Flow, task: TaskState, call: Call) -> Need | None:
    """Returns the next approval that the call lacks, or None if it may run.

    The approvals of other steps that the call would bypass come before the call's own.
    """
    if flow.tools[call.tool].level == "read":
        return None
    own_step = (task.visit.step, call.tool)
    own = policy(flow, task, call)
    if own and _is_waived(flow, task, call, own):
        own = None
    for step, bypassed in bypass.bypassed_approvals(flow, task, call):
        own_is_enough = own and approval_steps.counts_for(task, own_step, own, step, bypassed)
        if not own_is_enough and len(call.votes.get(step, ())) < bypassed.required:
            return Need(bypassed, step)
    return Need(own) if own and len(call.votes.get(None, ())) < own.required else None


def _was_overruled(task: TaskState, call: Call) -> bool:
    """Returns True if the model asks again for a write that a person changed or skipped."""
    return bool(task.overruled) and not call.edit and bool(signatures(call) & task.overruled)


def _is_waived(flow: Flow, task: TaskState, call: Call, approval: Approval) -> bool:
    """Returns True if a rule has set the approval's `unless` flag, and the waiver still counts.

    The waiver does not count in any of these cases: the approval was escalated; a person has set a
    state field since the rule ran; `bypass.is_waiver_tainted` is true; the call may be a duplicate;
    or a person has edited this call, or edited or skipped an identical one.
    """
    step = (task.visit.step, call.tool)
    flag, sources = approval.unless, task.values.sources
    if flag not in sources or task.values.data[flag] is not True or task.tier(step):
        return False
    # `sources` lists the fields in the order in which they were last set.
    flag_source, *later_sources = list(sources.values())[list(sources).index(flag) :]
    if not flag_source.startswith("rule:"):
        return False
    if any(source.startswith(person("")) for source in later_sources):
        return False
    if bypass.is_waiver_tainted(flow, task, step, approval):
        return False
    is_repeat = repeats.own(flow, task, call) or repeats.inherited(flow, task, call)
    return not (is_repeat or call.edit or _was_overruled(task, call))
