"""Propagates taint through a task's visits, for the approvers of one step.

The package's docstring defines the terms. Two more are used here. A *choice* is a visit to a step
that has several possible next steps, and it is tainted if it read a tainted field or if others
supplied its outcome. An *upstream choice* is one from which the approval step can be reached.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from handrail.core.approvals import approval_steps, changes, rights
from handrail.core.approvals.amounts import amounts_in
from handrail.core.approvals.taint import INTERVENTION_KINDS, Taint, TaintKind, TaintMap
from handrail.core.drivers.interpolation import fields_in, steps_in
from handrail.core.model import graph
from handrail.core.model.events import ApprovalStep
from handrail.core.model.flow import AgentStep, AnyStep, Approval, Flow, RuleStep
from handrail.core.model.state import Call, Change, TaskState, Visit


@dataclass
class TaintState:
    """Holds what the tracker knows after some number of visits."""

    taints: TaintMap
    visited_steps: frozenset[str] = frozenset()
    # The fields that a rule read together with an approved field when it made a choice.
    compared_fields: frozenset[str] = frozenset()
    # The approval's card can quote a step's reason with `{why[step]}`. These are the fields that
    # the quoted steps read.
    quoted_fields: frozenset[str] = frozenset()

    # The approvers approved or skipped their step, and no approved field has been set since.
    approval_in_effect: bool = False
    # The approvers rejected the step, and `on_reject` leads to none of the writes that follow an
    # approval, except notices.
    on_rejection_branch: bool = False
    # The length of `TaskState.changes` at the approvers' last decision, or None if they have made
    # none. Here and below, a *decision* is an approval or a skip, and not a rejection.
    changes_seen: int | None = None

    # Some choice was tainted since the approvers' last decision.
    choice_tainted: bool = False
    # Some choice was tainted by an intervention, not an answer, since their last decision.
    choice_tainted_by_intervention: bool = False
    # An upstream choice was tainted since both their last decision and the last visit to the
    # approval step. While the approval is in effect, only an intervention sets this flag.
    upstream_choice_tainted: bool = False
    # An upstream choice was tainted while the approval was in effect, even if only by an answer.
    # This flag is reset together with `upstream_choice_tainted`.
    upstream_choice_tainted_after_approval: bool = False
    # An upstream choice was tainted at any time. Nothing resets this flag.
    upstream_choice_ever_tainted: bool = False

    def copy(self) -> "TaintState":
        return replace(self, taints=replace(self.taints))


class TaintTracker:
    """Computes the `TaintState` of a task on its way into the current step.

    With `rules_sanitize_answers`, a requester's answer is trusted like the task's input once it has
    been read by the rule that chooses whether to go to the approval step. For example, the
    requester answers 5 and the rule sends amounts under 100 past the approval, as it was written to
    do.
    """

    def __init__(
        self,
        flow: Flow,
        task: TaskState,
        approval_step: ApprovalStep,
        approval: Approval,
        *,
        rules_sanitize_answers: bool = True,
    ) -> None:
        self._flow = flow
        self._task = task
        self._approval_step = approval_step
        self._step_name, self._tool_name = approval_step
        self._approval = approval
        self._rules_sanitize_answers = rules_sanitize_answers
        step = flow.steps[self._step_name]
        self.approved_fields = fields_read(flow, step) | fields_in(approval.card)

        # Each past visit caches the `TaintState` at its end. Without the cache, every pass through
        # a loop would replay all the earlier passes.
        cache_key = (approval_step, task.tier(approval_step), rules_sanitize_answers)
        cached_visits, self.state = self._load_cached(cache_key)
        self.taints = self.state.taints
        for visit in task.past[cached_visits:]:
            self._enter(visit)
            self._leave(visit)
            visit.taint_cache[cache_key] = flow, self.state.copy()
        self._enter(task.visit)

    def covered_fields(self) -> set[str]:
        """Returns the approved fields, `quoted_fields`, and all related to them by data flow."""
        return self.taints.related_to(self.approved_fields | self.state.quoted_fields)

    def by_others(self, candidates: Iterable[Change]) -> list[Change]:
        """Returns the changes by people who could not have approved the step on their own."""
        return approval_steps.changes_by_others(
            self._task, self._approval_step, self._approval, candidates
        )

    def has_unseen_changes(self) -> bool:
        """Returns True if others have changed the task since the approvers' last decision.

        A requester's answer counts only if it has tainted a choice.
        """
        unseen = self.by_others(self._task.changes[self.state.changes_seen :])
        return self.state.choice_tainted or any(
            self._taint_of(change, None).kind != "requester_answer" for change in unseen
        )

    def was_decided_in(self, visit: Visit) -> bool:
        """Returns True if the step's approvers approved a call in the visit, or skipped it."""
        flow, task = self._flow, self._task
        if visit.skip:
            next_step = visit.skip.event.next.step
            decided = approval_steps.decided_by_skip(flow, visit.step, next_step)
            return self._approval_step in decided
        for call in calls_in(flow, task, visit):
            own_step = visit.step, call.tool
            own = approval_steps.declared(flow, own_step)
            own_counts = own and approval_steps.counts_for(
                task, own_step, own, self._approval_step, self._approval
            )
            own_votes = call.votes.get(None, ()) if own_counts else ()
            votes = call.votes.get(self._approval_step) or own_votes
            if len(votes) >= self._approval.required:
                return True
        return False

    def _load_cached(self, cache_key: object) -> tuple[int, TaintState]:
        """Returns `(n, state)`: the latest cached state, which covers the first `n` past visits."""
        past = self._task.past
        for count in range(len(past), 0, -1):
            flow, state = past[count - 1].taint_cache.get(cache_key, (None, None))
            if flow is self._flow:  # A deploy can tighten the flow, which voids the cache.
                return count, state.copy()
        return 0, TaintState(TaintMap(frozenset(self.approved_fields), {}))

    def _enter(self, visit: Visit) -> None:
        """Applies the edits that people made to the state on the way into a visit."""
        taints = self.taints
        for edit in (change for change in visit.changes if change.kind == "state"):
            replaced = {name for name, value in edit.after.items() if value != edit.before[name]}
            taints.mark_stale(taints.computed_from(replaced))
            # Editing an approved amount also makes the related amounts stale. Otherwise someone
            # could lower `payout` to get it approved, and have its larger source `cents` paid.
            approved = replaced & self.approved_fields
            edited_amounts = {name for name in approved if amounts_in({name: edit.before[name]})}
            related = taints.related_to(edited_amounts) - replaced
            taints.mark_stale(n for n in related if amounts_in({n: visit.entered_with.get(n)}))
            for name in edit.after:
                self._assign([name], {self._taint_of(c, name) for c in self.by_others([edit])})

    def _leave(self, visit: Visit) -> None:
        """Applies a finished visit: the approvers' decision, then its choice, then its updates."""
        step = self._flow.steps[visit.step]
        # A rule that ran has recorded which fields it read. Otherwise assume all that it could.
        rule_call = self._task.calls.get(visit.path)
        recorded_reads = rule_call.read if rule_call and not visit.skip else None
        read = fields_read(self._flow, step) if recorded_reads is None else set(recorded_reads)

        is_decided = self.was_decided_in(visit)
        self._track_decision(visit, read, is_decided)

        # If the approvers skipped the step, they voted for the skip's result too, so that result is
        # clean. Any other result that others supply is tainted, because no vote has covered it.
        supplied: set[Taint] = set()
        if not (is_decided and visit.skip):
            outcomes = (change for change in visit.changes if change.kind not in ("state", "rerun"))
            supplied = {self._taint_of(change, step.into) for change in self.by_others(outcomes)}

        if graph.chooses(step):
            self._track_choice(visit, read, supplied, is_rule=recorded_reads is not None)

        incoming = self.taints.of(read) | supplied
        written = set(visit.updated)
        if step.into and visit.skip:
            # A skip counts as setting the `into` field, even if it supplied no result.
            written.add(step.into)
        self.taints.mark_stale(self._made_stale_by(visit, read, written))
        self._assign(written, incoming)
        self.taints.add_data_flow(read, written)
        if visit.step in steps_in(self._approval.card):
            self.state.quoted_fields |= read
        if self._could_have_set_other_fields(visit):
            self._taint_other_fields(visit, read, written, incoming)
        self.state.visited_steps |= {visit.step}

    def _track_decision(self, visit: Visit, read: set[str], is_decided: bool) -> None:
        """Records how a visit to the approval step ended, and clears what the approvers saw."""
        state = self.state
        is_approval_step = visit.step == self._step_name
        if is_approval_step:
            calls = calls_in(self._flow, self._task, visit)
            is_rejected = any(call.cause == "rejected" for call in calls)
            state.approval_in_effect = is_decided
            state.on_rejection_branch = is_rejected and self._has_separate_rejection_branch()
        if is_approval_step or is_decided:
            state.upstream_choice_tainted = False
            state.upstream_choice_tainted_after_approval = False
        if is_decided:
            state.choice_tainted = False
            state.choice_tainted_by_intervention = False
            state.changes_seen = visit.changes_by_end
            self.taints.clear_shown(read | self.approved_fields if is_approval_step else read)

    def _has_separate_rejection_branch(self) -> bool:
        """Returns True if a rejection and an approval lead to no common write except notices."""
        flow, on_reject = self._flow, self._approval.on_reject
        if not on_reject:
            return False
        after_rejection = graph.reachable(flow, on_reject, avoiding=[self._step_name])
        shared = after_rejection & approval_steps.steps_after(flow, self._step_name)
        tools = (flow.tools[tool] for step in shared for tool in graph.tools(flow.steps[step]))
        return all(tool.notice or tool.level == "read" for tool in tools)

    def _track_choice(
        self, visit: Visit, read: set[str], supplied: set[Taint], is_rule: bool
    ) -> None:
        """Propagates taint to the route, from what a choice read and what others supplied."""
        state = self.state
        if is_rule and read & self.approved_fields:
            state.compared_fields |= read
        kinds = {taint.kind for taint in self.taints.of(read) | supplied} - {"stale"}
        if not kinds:
            return
        by_intervention = not kinds.isdisjoint(INTERVENTION_KINDS)
        state.choice_tainted = True
        state.choice_tainted_by_intervention |= by_intervention

        if self._step_name not in graph.reachable(self._flow, visit.step):
            return
        state.upstream_choice_ever_tainted = True
        if is_rule and self._sanitizes_answers(visit.step):
            self.taints.clear_requester_answers(read)
            kinds.discard("requester_answer")
        if state.approval_in_effect:
            state.upstream_choice_tainted |= by_intervention
            state.upstream_choice_tainted_after_approval = True
        else:
            state.upstream_choice_tainted |= bool(kinds)

    def _sanitizes_answers(self, rule_name: str) -> bool:
        """Returns True if a requester's answer is trusted once this rule has read it.

        That is so if the approvers have not yet approved or skipped their step, and the rule can
        reach that step without going back through an earlier choice.
        """
        if not self._rules_sanitize_answers or self.state.changes_seen is not None:
            return False
        flow = self._flow
        earlier = {name for name in self.state.visited_steps if graph.chooses(flow.steps[name])}
        return self._step_name in graph.reachable(flow, rule_name, avoiding=earlier)

    def _could_have_set_other_fields(self, visit: Visit) -> bool:
        """Returns True for a rule, and for a skipped step whose tool might have set any field."""
        step = self._flow.steps[visit.step]
        skipped_tools = (self._flow.tools[use.tool] for use in graph.uses(step) if visit.skip)
        return isinstance(step, RuleStep) or any(
            tool.steers
            or (tool.untyped and not tool.notice)
            or (tool.level == "read" and not step.into)
            for tool in skipped_tools
        )

    def _taint_other_fields(
        self, visit: Visit, read: set[str], written: set[str], incoming: set[Taint]
    ) -> None:
        """Taints the fields that a step did not set, but might have set had nobody interfered.

        For example, skipping the rule that converts `cents` to another currency leaves it wrong.
        """
        kinds = INTERVENTION_KINDS
        if not self.state.approval_in_effect:
            kinds = (*kinds, "operator_answer")
        implicit = {replace(t, kind="intervention") for t in incoming if t.kind in kinds}
        if not implicit:
            return
        for name in self._flow.fields.keys() - written:
            self.taints.add(name, implicit)
        if visit.skip:
            self.taints.add_data_flow(read, self._flow.fields)

    def _made_stale_by(self, visit: Visit, read: set[str], written: set[str]) -> set[str]:
        """Returns the fields that still rest on a value which a person replaced in this visit."""
        # When a person edits an agent's call, the state fields that supplied its arguments keep the
        # old values. Find those fields by value, so that they are marked stale.
        edits = (c for c in visit.changes if (c.kind, c.subject) == ("call", self._tool_name))
        old_values = [v for edit in edits for n, v in edit.before.items() if v != edit.after[n]]
        holding_old_value = {name for name in read if visit.entered_with.get(name) in old_values}

        replacing_kinds = {"skip", "result"}
        # A question that is asked again in a loop collects a further value, and replaces none.
        if visit.step not in self.state.visited_steps:
            replacing_kinds.add("answer")
        is_supplied = any(change.kind in replacing_kinds for change in visit.changes)
        replaced = holding_old_value | written if is_supplied else holding_old_value
        return holding_old_value | self.taints.computed_from(replaced)

    def _assign(self, fields: Iterable[str], taints: set[Taint]) -> None:
        """Records that these fields got new values, which carry exactly these taints."""
        for name in fields:
            self.taints.put(name, taints)
            if name in self.approved_fields:
                self.state.approval_in_effect = False

    def _taint_of(self, change: Change, field: str | None) -> Taint:
        """Returns the taint that a change by others puts on the field that it sets."""
        who = change.by
        kind: TaintKind = "intervention"
        if change.kind == "answer":
            is_requester = rights.is_requester(who, self._task.accepted)
            is_other_operator = who.standing == "operator" and not is_requester
            kind = "operator_answer" if is_other_operator else "requester_answer"
        elif change.kind in ("skip", "result") and field and field not in self._flow.modifiable:
            kind = "typed_result"
        return Taint(kind, field, changes.is_shown_in_full(change))


def calls_in(flow: Flow, task: TaskState, visit: Visit) -> list[Call]:
    """Returns the tool calls of a visit, including those of an agent that is still running."""
    turns = task.loop.turns if visit is task.visit else ()
    calls = (*task.calls_of(visit), *(task.calls[name] for turn in turns for name in turn.calls))
    return [call for call in calls if call.tool in flow.tools]


def fields_read(flow: Flow, step: AnyStep) -> set[str]:
    """Returns the state fields that a step may read. A rule may read them all."""
    if isinstance(step, RuleStep):
        return set(flow.fields)
    if isinstance(step, AgentStep):
        return {*step.agent.pin, *fields_in(step.agent.input)}
    return {name for use in graph.uses(step) for name in use.args.values()}
