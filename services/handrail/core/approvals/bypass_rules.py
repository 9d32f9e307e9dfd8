"""Lists the rules by which a write counts as bypassing the approval of another step.

Each rule's docstring ends with an example of what it stops. In the examples, the CFO approves
`authorize`, the intern is an operator who may not, and `pay` and `wire` have no approval of their
own. `docs/reference/interventions.md` lists the rules under the same names.

The package's docstring defines *others*, *approved field*, *covered field* and *stale*, and
`tracker` defines *choice*. An *amount* is a value that `amounts` takes for a sum of money.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from handrail.core.approvals.amounts import amounts_in, is_amount
from handrail.core.approvals.taint import INTERVENTION_KINDS, Taint, TaintKind
from handrail.core.approvals.tracker import TaintTracker, calls_in, fields_read
from handrail.core.calls import repeats
from handrail.core.model.events import ApprovalStep
from handrail.core.model.flow import AgentStep, Flow
from handrail.core.model.state import Call, Change, TaskState, Visit
from handrail.util.json import Json, leaves


@dataclass
class Write:
    """Holds what the rules need to know about one write in relation to one approval step."""

    flow: Flow
    task: TaskState
    call: Call
    approval_step: ApprovalStep
    tracker: TaintTracker
    # The write's step can come after the approval step, other than by way of a rejection.
    follows_approval_step: bool

    @cached_property
    def fields(self) -> set[str]:
        """Returns the state fields that the write uses."""
        return fields_read(self.flow, self.flow.steps[self.task.visit.step])

    @cached_property
    def taint_kinds(self) -> set[TaintKind]:
        """Returns the kinds of taint on any field that the write uses, covered or not."""
        return {taint.kind for taint in self.tracker.taints.of(self.fields)}

    @cached_property
    def all_covered_fields(self) -> set[str]:
        return self.tracker.covered_fields()

    @cached_property
    def covered_fields(self) -> set[str]:
        """Returns the covered fields that the write uses."""
        return self.fields & self.all_covered_fields

    @cached_property
    def covered_taints(self) -> set[Taint]:
        """Returns the taints on the covered fields that the write uses."""
        return self.tracker.taints.of(self.covered_fields) if self.taint_kinds else set()

    @cached_property
    def covered_amounts(self) -> set[Json]:
        """Returns the amounts in the covered fields that the write uses."""
        return self.amounts(self.covered_fields)

    @cached_property
    def approval_visit(self) -> Visit | None:
        """Returns the latest visit to the approval step, which may be the current visit."""
        task, step_name = self.task, self.approval_step[0]
        if task.visit.step != step_name and step_name not in task.visits_to:
            return None
        return next(v for v in chain([task.visit], reversed(task.past)) if v.step == step_name)

    @cached_property
    def approval_calls(self) -> list[Call]:
        """Returns the calls of the tool that needs approval, in the latest visit to its step."""
        calls = calls_in(self.flow, self.task, self.approval_visit) if self.approval_visit else []
        return [call for call in calls if call.tool == self.approval_step[1]]

    @cached_property
    def does_the_approved_work(self) -> bool:
        """Returns True if the write may be doing what the approval is meant to control.

        That is so if the write can follow the approval step, calls the same tool, or uses every
        field that the approval step reads.
        """
        step_name, tool_name = self.approval_step
        if self.follows_approval_step or self.call.tool == tool_name:
            return True
        step_fields = fields_read(self.flow, self.flow.steps[step_name])
        return bool(step_fields) and step_fields <= self.fields

    @property
    def has_only_rejected_answers(self) -> bool:
        """Returns True on a rejection branch, if all the write's taints are requester's answers."""
        return self.tracker.state.on_rejection_branch and self.taint_kinds == {"requester_answer"}

    def amounts(self, fields: set[str]) -> set[Json]:
        """Returns the amounts that these fields hold now."""
        return amounts_in({name: self.task.values.data.get(name) for name in fields})

    def has_tainted_new_amount(self, fields: set[str]) -> bool:
        """Returns True if one of the fields is tainted, and holds a new amount.

        An amount is new if none of the approved fields holds it.
        """
        approved = self.amounts(self.tracker.approved_fields)
        with_new_amount = {name for name in fields if self.amounts({name}) - approved}
        return bool(self.tracker.taints.of(with_new_amount))


# Rules about the call itself.


def agent_call_edited(write: Write) -> bool:
    """Matches if others edited an agent's write after the call that needed approval.

    The edit must have changed an amount, or an argument that has the name or the value of one of
    that call's arguments.

    Example: after the agent's approved `authorize(500)`, an intern edits its `pay(500)` to 9000.
    """
    call = write.call
    if not call.edit:
        return False
    edits = [c for c in write.task.visit.changes if (c.kind, c.subject) == ("call", call.tool)]
    by_others = write.tracker.by_others(edits)
    return any(_touches_approved_argument(e, call, write.approval_calls) for e in by_others)


def fallback_after_change(write: Write) -> bool:
    """Matches a fallback in the approval step if others made a change and no approver decided.

    Example: an intern sets a `cents` that `authorize` refuses, so that its fallback `pay` runs.
    """
    task, tracker = write.task, write.tracker
    is_agent = isinstance(write.flow.steps[task.visit.step], AgentStep)
    if is_agent or not write.approval_calls or tracker.was_decided_in(task.visit):
        return False
    return bool(tracker.by_others(task.changes))


# Rules about the data that the write uses.


def changed_after_comparison(write: Write) -> bool:
    """Matches if the write uses a field that a rule checked and an intervention has tainted.

    A rule has checked a field if it read it together with an approved field to make a choice.

    Example: a rule checks that `payout <= cents`, and an intern then raises `payout`.
    """
    taints = write.tracker.taints.of(write.fields & write.tracker.state.compared_fields)
    return any(taint.kind in INTERVENTION_KINDS for taint in taints)


def covered_field_changed(write: Write) -> bool:
    """Matches if the write uses a covered field tainted by an intervention or operator's answer.

    Example: the CFO approves `cents=500`, and an intern sets `cents` to 9000 before `pay`.
    """
    kinds = (*INTERVENTION_KINDS, "operator_answer")
    return any(taint.kind in kinds for taint in write.covered_taints)


def covered_field_stale(write: Write) -> bool:
    """Matches if the write uses a covered field that derives from a value since replaced.

    Example: the CFO lowers `cents` to 5, and `pay` takes the `payout` computed from the old 500.
    """
    return any(taint.kind == "stale" for taint in write.covered_taints)


def answer_replaced_covered_field(write: Write) -> bool:
    """Matches if the write uses a covered field that the requester's answer has tainted.

    The answer must have been stored directly in a covered field, or have passed through an approved
    field.

    On a rejection branch, `rejected_answer_with_amount` decides instead.

    Example: the CFO approves `cents=500`, and the requester's later answer sets `cents` to 9000.
    """
    return not write.has_only_rejected_answers and any(
        taint.kind == "requester_answer"
        and (taint.reached_approved_field or taint.origin in write.all_covered_fields)
        for taint in write.covered_taints
    )


def rejected_answer_with_amount(write: Write) -> bool:
    """Matches a write after a rejection that uses an answer, a covered field and an amount.

    Example: the requester asks for 9000, the CFO rejects it, and `on_reject` leads to `pay(9000)`.
    """
    return write.has_only_rejected_answers and bool(
        write.covered_fields and write.amounts(write.fields)
    )


def answer_became_new_amount(write: Write) -> bool:
    """Matches if the write uses a covered field that is tainted and holds a new amount.

    An amount is new if none of the approved fields holds it.

    Example: after the approval the requester answers `postage`, and `pay` takes `cents + postage`.
    """
    return bool(write.covered_taints) and write.has_tainted_new_amount(write.covered_fields)


def typed_result_beside_covered_field(write: Write) -> bool:
    """Matches if the write uses both a covered field and a result that others typed.

    Example: an intern skips `find_account` with their own account, and `wire(cents, account)` runs.
    """
    return "typed_result" in write.taint_kinds and bool(write.covered_fields)


def operator_answer_beside_amount(write: Write) -> bool:
    """Matches if the write uses both a covered amount and an operator's answer.

    Example: after the approval an intern answers "Which account?", and `wire(cents, account)` runs.
    """
    return "operator_answer" in write.taint_kinds and bool(write.covered_amounts)


# Rules about the route by which the task reached the write.


def routed_past_approval(write: Write) -> bool:
    """Matches if a tainted choice avoided the approval step, and the write does that step's job.

    Example: an intern raises `limit`, so that a rule goes straight to `pay`, not to `authorize`.
    """
    return write.tracker.state.upstream_choice_tainted and write.does_the_approved_work


def answer_routed_to_other_amount(write: Write) -> bool:
    """Matches if an answer chose the route after the approval, and the values have changed.

    They have changed if an approved field was set again, or if the write uses a tainted field with
    an amount that no approved field holds.

    Example: after the approval the requester picks "full refund", whose branch overwrites `cents`.
    """
    state = write.tracker.state
    if not (state.upstream_choice_tainted_after_approval and write.does_the_approved_work):
        return False
    return not state.approval_in_effect or write.has_tainted_new_amount(write.fields)


def intervention_routed_to_amount(write: Write) -> bool:
    """Matches if an intervention tainted any choice, and the write uses a covered amount.

    Example: after the approval an intern skips a check, with a `next_step` that pays `cents`.
    """
    return write.tracker.state.choice_tainted_by_intervention and bool(write.covered_amounts)


# Rules about doing the approved work twice.


def amount_spent_again(write: Write) -> bool:
    """Matches if any choice was tainted, and an earlier write has spent the same covered amount.

    It compares amounts rather than calls, because the tool, a note or a counter may differ.

    Example: after `wire(500)` the requester answers "Nothing came", which leads to `pay(500)`.
    """
    if not (write.follows_approval_step and write.tracker.state.choice_tainted):
        return False
    if not (amounts := write.covered_amounts):
        return False
    spent = (e for e in write.task.writes_in_effect if _spends(write.flow, e, write.approval_step))
    return any(value in amounts for effect in spent for _, value in leaves(effect.effective))


def write_repeated_after_change(write: Write) -> bool:
    """Matches if the write repeats an earlier one, after a change that the approvers have not seen.

    Example: an intern reruns `pay`, and skips the undo of the first payment.
    """
    return (
        write.follows_approval_step
        and write.tracker.has_unseen_changes()
        and _may_be_duplicate(write.task, write.call)
    )


def write_repeated_by_fork(write: Write) -> bool:
    """Matches if a fork would use its parent's approval for a write that the parent has made.

    Example: a task has paid, and someone forks it from `pay` to pay again.
    """
    task, visit = write.task, write.approval_visit
    if not (write.follows_approval_step and visit):
        return False
    was_skipped_in_parent = visit.skip and visit.skip.event.at < task.accepted.at
    was_decided_in_parent = visit.inherited or was_skipped_in_parent
    return bool(was_decided_in_parent and repeats.inherited(write.flow, task, write.call))


Rule = Callable[[Write], bool]

# For a write by another tool of the approval step itself: a fallback, or an agent's other tool.
RULES_IN_APPROVAL_STEP: tuple[Rule, ...] = (agent_call_edited, fallback_after_change)
RULES_IN_OTHER_STEPS: tuple[Rule, ...] = (
    agent_call_edited,
    changed_after_comparison,
    covered_field_changed,
    covered_field_stale,
    answer_replaced_covered_field,
    rejected_answer_with_amount,
    answer_became_new_amount,
    typed_result_beside_covered_field,
    operator_answer_beside_amount,
    routed_past_approval,
    answer_routed_to_other_amount,
    intervention_routed_to_amount,
    amount_spent_again,
    write_repeated_after_change,
    write_repeated_by_fork,
)


def _touches_approved_argument(edit: Change, call: Call, approval_calls: list[Call]) -> bool:
    """Returns True if an edit changed an amount, or an argument shared with `approval_calls`.

    An argument is shared if a settled call among them had the same name or the same value.
    """
    approved = [leaf for c in approval_calls if c.settled for leaf in leaves(c.effective)]
    if not approved:
        return False
    names = {name for name, _ in approved}
    values = {value for _, value in approved}
    old = Counter(leaves(edit.before))
    new = Counter(leaves({name: call.effective.get(name) for name in edit.before}))
    changed = (old - new) + (new - old)
    # Any amount counts, because it may have another name and unit, such as "5.00" for 500 cents.
    return any(n in names or v in values or is_amount(n, v) for n, v in changed)


def _spends(flow: Flow, effect: Call, approval_step: ApprovalStep) -> bool:
    """Returns True if an effect counts as paying its amounts.

    A write by a `final` tool always counts. Otherwise a notice does not count. Nor does the
    approved call, unless it is `critical`, because it may only authorise the payment.
    """
    tool = flow.tools[effect.tool]
    only_authorises = (effect.step, effect.tool) == approval_step and tool.level != "critical"
    return tool.final or not (tool.notice or only_authorises)


def _may_be_duplicate(task: TaskState, call: Call) -> bool:
    """Returns True if the same call is in effect, or a person settled an undo of the same tool.

    A person who skips an undo, or says that it happened, may have left the first write in effect.
    """
    effects = (task.calls[name] for name in task.effects)
    undos = (task.calls.get(effect.undo_id) for effect in effects if effect.tool == call.tool)
    return any(undo and undo.by for undo in undos) or bool(repeats.identical_writes(task, call))
