"""Finds the earlier approvals that a write would get round.

An approver who lets `authorize(cents=5)` through also lets through the `pay(cents)` that follows.
If someone else then changes `cents`, or steers the task past `authorize`, the same approvers must
see `pay`.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from handrail.core.approvals import approval_steps
from handrail.core.approvals.amounts import is_amount
from handrail.core.approvals.influence import Influence, calls_in, fields_read
from handrail.core.calls import repeats
from handrail.core.model import graph
from handrail.core.model.events import ApprovalStep
from handrail.core.model.flow import AgentStep, Approval, Flow, ToolStep
from handrail.core.model.state import Call, Change, TaskState
from handrail.util.json import Json, leaves


def owed(flow: Flow, task: TaskState, call: Call) -> Iterator[tuple[ApprovalStep, Approval]]:
    """Yield the other steps whose approvers must see this write of the present step."""
    if not flow.tools[call.tool].notice and (task.changes or task.inherited or task.denied):
        for step, approval in approval_steps.within(flow, flow.steps).items():
            if step != (task.visit.step, call.tool) and _is_owed(flow, task, call, step, approval):
                yield step, approval


def relied_on(flow: Flow, task: TaskState, call: Call) -> tuple[ApprovalStep, Approval] | None:
    """Return the approval, if any, that a write of the present step carries out."""
    read = fields_read(flow, flow.steps[task.visit.step])
    values = {value for _, value in leaves(call.effective) if value and value is not True}
    standing = task.standing
    for step, approval in reversed(
        approval_steps.within(flow, [*task.visits_to, task.visit.step]).items()
    ):
        made = [write for write in standing if (write.step, write.tool) == step]
        if any(value in values for write in made for _, value in leaves(write.effective)):
            return step, approval
        is_passed = step[0] in task.visits_to and (
            made or isinstance(flow.steps[step[0]], ToolStep)
        )
        if is_passed and read & Influence(flow, task, step, approval).covered():
            return step, approval
    return None


def others_shaped(flow: Flow, task: TaskState, step: ApprovalStep, approval: Approval) -> bool:
    """Say whether anyone but its approvers has touched what the waiver of a step rests on."""
    others = approval_steps.by_others(task, step, approval, task.changes)
    # An intervention counts even if it was rewound, and an answer only where it was read.
    if any(change.kind != "answer" or change in task.visit.changes for change in others):
        return True
    if not others:
        return False
    influence = Influence(flow, task, step, approval, rules_vet_input=False)
    rests_on = {approval.unless or "", *fields_read(flow, flow.steps[step[0]])}
    return influence.was_ever_steered or influence.reaches(rests_on)


def _is_owed(
    flow: Flow, task: TaskState, call: Call, step: ApprovalStep, approval: Approval
) -> bool:
    (name, tool), here = step, task.visit.step
    follows = here in approval_steps.following(flow, name)
    if here != name and not follows and name in graph.normally_after(flow, here):
        return False  # The approval is still to come.
    influence = Influence(flow, task, step, approval)
    if influence.is_declined:  # The approvers have refused whatever a rule let through.
        influence = Influence(flow, task, step, approval, rules_vet_input=False)
    newest_first = chain([task.visit], reversed(task.past))
    was_there = here == name or name in task.visits_to
    visits = [next(v for v in newest_first if v.step == name)] if was_there else []
    made = [c for visit in visits for c in calls_in(flow, task, visit) if c.tool == tool]
    edits = [c for c in task.visit.changes if (c.kind, c.subject) == ("call", call.tool)]
    if call.edit and any(_alters(e, call, made) for e in influence.by_others(edits)):
        return True
    if here == name:
        # The call may be a fallback, and the gated tool may have been made to fail.
        is_fallback = made and not isinstance(flow.steps[name], AgentStep)
        is_unseen = is_fallback and not influence.was_decided_in(task.visit)
        return bool(is_unseen and influence.by_others(task.changes))
    read = fields_read(flow, flow.steps[here])
    stands_in = follows or call.tool == tool or _takes_the_same(flow, step, read)
    # The approval was for the first such write, and a fork would make another.
    is_inherited = any(
        visit.inherited or (visit.skip and visit.skip.event.at < task.accepted.at)
        for visit in visits
    )
    amounts = influence.amounts(read) if influence.chose else set()
    return (
        influence.has_altered(read)
        or (stands_in and influence.is_steered_to(read))
        or (influence.is_diverted and bool(amounts))
        or (follows and _were_spent(flow, task, step, amounts))
        or (follows and influence.has_unseen_changes and _repeats(task, call))
        or (follows and is_inherited and bool(repeats.inherited(flow, task, call)))
    )


def _were_spent(flow: Flow, task: TaskState, step: ApprovalStep, amounts: set[Json]) -> bool:
    """A second payment of an amount may use another tool, or differ in a note or a counter."""

    def spends(write: Call) -> bool:
        tool = flow.tools[write.tool]
        only_authorises = (write.step, write.tool) == step and tool.level != "critical"
        return tool.final or not (tool.notice or only_authorises)

    writes = filter(spends, task.standing if amounts else ())
    return any(value in amounts for write in writes for _, value in leaves(write.effective))


def _repeats(task: TaskState, call: Call) -> bool:
    """Say whether the call was made before, and stands unless a person's word is believed."""
    effects = (task.calls[name] for name in task.effects)
    undos = (task.calls.get(effect.undo_id) for effect in effects if effect.tool == call.tool)
    return any(undo and undo.by for undo in undos) or bool(repeats.twins(task, call))


def _takes_the_same(flow: Flow, step: ApprovalStep, read: set[str]) -> bool:
    approved = fields_read(flow, flow.steps[step[0]])
    return bool(approved) and approved <= read


def _alters(edit: Change, call: Call, approved_calls: list[Call]) -> bool:
    """Say whether an edit of an agent's call changed a number, or an approved name or value."""
    approved = [
        leaf for other in approved_calls if other.settled for leaf in leaves(other.effective)
    ]
    names, values = {name for name, _ in approved}, {value for _, value in approved}
    old = Counter(leaves(edit.before))
    new = Counter(leaves({name: call.effective.get(name) for name in edit.before}))
    # The same amount may go by another name and in another unit, such as "5.00" for 500 cents.
    changed = (old - new) + (new - old) if approved else ()
    return any(n in names or v in values or is_amount(n, v) for n, v in changed)
