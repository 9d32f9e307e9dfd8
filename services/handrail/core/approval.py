"""Which calls need a person's consent, and who can give it."""

from handrail.core import repeats
from handrail.core.flow import Approval, Flow, ToolStep
from handrail.core.state import Call, TaskState, person, signature

_ANY_OPERATOR = Approval()
_FOR_A_FORK = Approval(on_expiry="wait")  # A bulk retry can open more than people settle in time.
FOR_A_REPEAT = Approval(on_expiry="reject")  # The first write was wanted, so nothing is undone.


def policy(flow: Flow, task: TaskState, call: Call) -> Approval | None:
    """The rules for approving a call of the present step, whether or not they are waived."""
    step, tool = flow.steps[task.visit.step], flow.tools[call.tool]
    declared = (step.approval if isinstance(step, ToolStep) else None) or tool.approval
    if declared or tool.level == "critical" or _goes_back_on_a_person(flow, task, call):
        return declared or _ANY_OPERATOR
    if tool.level == "read":
        return None
    if repeats.own(flow, task, call):
        return FOR_A_REPEAT
    return _FOR_A_FORK if repeats.inherited(task, call) else None


def outstanding(flow: Flow, task: TaskState, call: Call) -> Approval | None:
    """The approval that this call still lacks."""
    approval = policy(flow, task, call)
    if approval is None or len(call.approved_by) >= approval.required:
        return None
    untouched = call.edit is None and not _goes_back_on_a_person(flow, task, call)
    waived = untouched and not task.tier(call) and _waived(approval, task)
    is_first = waived and not (repeats.own(flow, task, call) or repeats.inherited(task, call))
    return None if is_first else approval


def _goes_back_on_a_person(flow: Flow, task: TaskState, call: Call) -> bool:
    """The model asks again for a write that a person changed or skipped."""
    if not task.overruled or call.edit or flow.tools[call.tool].level == "read":
        return False
    return signature(call) in task.overruled


def _waived(approval: Approval, task: TaskState) -> bool:
    """Only a rule can waive an approval, and only until a person changes the state."""
    flag, sources = approval.unless, task.values.sources
    if flag not in sources or task.values.data[flag] is not True:
        return False
    setter, *later = list(sources.values())[list(sources).index(flag) :]
    return setter.startswith("rule:") and not any(by.startswith(person("")) for by in later)
