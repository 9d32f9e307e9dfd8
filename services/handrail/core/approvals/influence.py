"""Follows people's changes through a workflow's visits, as the approvers of one step see them.

A field depends on a change if a person set it, or if a step set it after reading such a field. The
route depends on a change if a step that chose the way did. A change stops counting once the
approvers have approved something with it in front of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from handrail.core.approvals import approval_steps, changes, rights
from handrail.core.approvals.amounts import amounts_in
from handrail.core.approvals.causes import Cause, Causes, Kind
from handrail.core.drivers.interpolation import fields_in, steps_in
from handrail.core.model import graph
from handrail.core.model.events import ApprovalStep
from handrail.core.model.flow import AgentStep, AnyStep, Approval, Flow, RuleStep
from handrail.core.model.state import Call, Change, TaskState, Visit
from handrail.util.json import Json

_MEDDLING = ("intervention", "made_up")


@dataclass
class _Trace:
    """What is known after some of a task's visits."""

    causes: Causes
    is_steered: bool = False  # A change has chosen the way since the task was last at the step.
    was_ever_steered: bool = False
    chose: bool = False  # A change has chosen any way since the approvers' last decision.
    is_diverted: bool = False  # That change was an intervention, and no answer.
    stands: bool = False  # The step was approved, and no approved field has been set since.
    is_excused: bool = False  # An answer has chosen the way while the approval stood.
    is_declined: bool = False  # The step was rejected, and the task is on a branch of its own.
    visited: frozenset[str] = frozenset()
    compared: frozenset[str] = frozenset()  # The fields that a choice weighed with an approved one.
    explained: frozenset[str] = frozenset()  # The fields behind a `{why[step]}` on the card.
    changes_seen: int | None = None  # How many changes the approvers' last decision knew of.

    def copy(self) -> "_Trace":
        return replace(self, causes=replace(self.causes))


class Influence:
    """With `rules_vet_input`, an answer counts as plain input once a rule has routed on it."""

    def __init__(
        self,
        flow: Flow,
        task: TaskState,
        step: ApprovalStep,
        approval: Approval,
        *,
        rules_vet_input: bool = True,
    ) -> None:
        self._flow, self._task, self._step, self._approval = flow, task, step, approval
        self._rules_vet_input = rules_vet_input
        self._approved = fields_read(flow, flow.steps[step[0]]) | fields_in(approval.card)
        # Each visit keeps the trace up to its end, or a loop would be followed anew at every turn.
        key, past = (step, task.tier(step), rules_vet_input), task.past
        known = len(past)
        while known and past[known - 1].traces.get(key, (None,))[0] is not flow:
            known -= 1
        blank = _Trace(causes=Causes(frozenset(self._approved), {}))
        self._trace: _Trace = past[known - 1].traces[key][1].copy() if known else blank
        self._causes = self._trace.causes
        for visit in past[known:]:
            self._enter(visit)
            self._leave(visit)
            visit.traces[key] = flow, self._trace.copy()
        self._enter(task.visit)

    @property
    def chose(self) -> bool:
        return self._trace.chose

    @property
    def is_diverted(self) -> bool:
        return self._trace.is_diverted

    @property
    def is_declined(self) -> bool:
        return self._trace.is_declined

    @property
    def was_ever_steered(self) -> bool:
        return self._trace.was_ever_steered

    @property
    def has_unseen_changes(self) -> bool:
        """An answer from the person that the task is for counts only if it chose a way."""
        unseen = self.by_others(self._task.changes[self._trace.changes_seen :])
        return self._trace.chose or any(self._cause(c, None).kind != "input" for c in unseen)

    def covered(self) -> set[str]:
        """Return the approved fields, their sources, and whatever is computed from either."""
        return self._causes.related(self._approved | self._trace.explained)

    def reaches(self, fields: Iterable[str]) -> bool:
        return bool(self._causes.of(fields))

    def is_steered_to(self, fields: set[str]) -> bool:
        """Say whether a change has led the task past the step to a write of these fields."""
        trace = self._trace
        is_unapproved = not trace.stands or self.reaches(self._new_amounts(fields))
        return trace.is_steered or (trace.is_excused and is_unapproved)

    def has_altered(self, fields: set[str]) -> bool:
        """Say whether a change has altered any of these fields that the approval covers."""
        if any(cause.kind in _MEDDLING for cause in self._causes.of(fields & self._trace.compared)):
            return True
        beside = {cause.kind for cause in self._causes.of(fields)}
        covered = self.covered() if beside else set()
        if not (used := fields & covered):
            return False
        if self._trace.is_declined and beside == {"input"}:
            return bool(self._numbers(fields))
        causes = self._causes.of(used)
        return (
            any(c.kind != "input" or c.was_approved_value or c.field in covered for c in causes)
            or self.reaches(self._new_amounts(used))
            or "made_up" in beside
            or ("answer" in beside and bool(self._numbers(used)))
        )

    def amounts(self, fields: set[str]) -> set[Json]:
        """Return the numbers in those of these fields that the approval covers."""
        return self._numbers(fields & self.covered())

    def by_others(self, found: Iterable[Change]) -> list[Change]:
        return approval_steps.by_others(self._task, self._step, self._approval, found)

    def was_decided_in(self, visit: Visit) -> bool:
        """Say whether the step's approvers approved or skipped something in a visit."""
        flow, task = self._flow, self._task
        if visit.skip:
            return self._step in approval_steps.skipped(
                flow, visit.step, visit.skip.event.next.step
            )
        for call in calls_in(flow, task, visit):
            own = visit.step, call.tool
            rules = approval_steps.declared(flow, own)
            is_theirs = rules and approval_steps.stands_for(
                task, own, rules, self._step, self._approval
            )
            votes = call.votes.get(self._step) or (call.votes.get(None, ()) if is_theirs else ())
            if len(votes) >= self._approval.required:
                return True
        return False

    def _enter(self, visit: Visit) -> None:
        for edit in (change for change in visit.changes if change.kind == "state"):
            replaced = {name for name, value in edit.after.items() if value != edit.before[name]}
            self._causes.outdate(self._causes.computed_from(replaced))
            # A lowered `payout` must not vouch for the `cents` that it was computed from.
            lowered = {n for n in replaced & self._approved if amounts_in({n: edit.before[n]})}
            sources = self._causes.related(lowered) - replaced
            self._causes.outdate(n for n in sources if amounts_in({n: visit.entered_with.get(n)}))
            for name in edit.after:
                self._set([name], {self._cause(c, name) for c in self.by_others([edit])})

    def _leave(self, visit: Visit) -> None:
        trace, step = self._trace, self._flow.steps[visit.step]
        rule = self._task.calls.get(visit.path)
        known_reads = rule.read if rule and not visit.skip else None
        read = fields_read(self._flow, step) if known_reads is None else set(known_reads)
        is_decided = self._note_decision(visit, read)
        by_hand = self.by_others(c for c in visit.changes if c.kind not in ("state", "rerun"))
        # A result is typed after the votes, but the result of a skip is what was voted for.
        typed = set() if is_decided and visit.skip else {self._cause(c, step.into) for c in by_hand}
        if graph.chooses(step):
            self._note_choice(visit, read, typed, is_rule=known_reads is not None)
        causes = self._causes.of(read) | typed
        # A field that a skip left at its default is that person's doing too.
        written = {*visit.updated, *([step.into] if step.into and visit.skip else ())}
        self._causes.outdate(self._left_behind(visit, read, written))
        self._set(written, causes)
        self._causes.link(read, written)
        if visit.step in steps_in(self._approval.card):
            trace.explained |= read
        if self._may_have_set_more(visit):
            self._note_omissions(visit, read, written, causes)
        trace.visited |= {visit.step}

    def _note_decision(self, visit: Visit, read: set[str]) -> bool:
        trace, is_decided = self._trace, self.was_decided_in(visit)
        if visit.step == self._step[0]:
            trace.is_steered = trace.is_excused = False
            trace.stands, read = is_decided, read | self._approved
            made = calls_in(self._flow, self._task, visit)
            is_rejected = any(call.cause == "rejected" for call in made)
            trace.is_declined = is_rejected and self._rejection_ends_apart()
        if is_decided:
            trace.is_steered = trace.is_excused = trace.chose = trace.is_diverted = False
            trace.changes_seen = visit.changes_by_end
            self._causes.forget_seen(read)
        return is_decided

    def _rejection_ends_apart(self) -> bool:
        """Say whether a rejection leads to none of the writes that follow an approval."""
        flow, name, target = self._flow, self._step[0], self._approval.on_reject
        after = graph.reachable(flow, target, avoiding=[name]) if target else set()
        shared = after & approval_steps.following(flow, name)
        tools = (flow.tools[tool] for step in shared for tool in graph.tools(flow.steps[step]))
        return bool(target) and all(tool.notice or tool.level == "read" for tool in tools)

    def _note_choice(self, visit: Visit, read: set[str], typed: set[Cause], is_rule: bool) -> None:
        trace, gate = self._trace, self._step[0]
        if is_rule and read & self._approved:
            trace.compared |= read
        kinds = {cause.kind for cause in self._causes.of(read) | typed} - {"stale"}
        is_meddling = not kinds.isdisjoint(_MEDDLING)
        trace.chose |= bool(kinds)
        trace.is_diverted |= is_meddling
        if not kinds or gate not in graph.reachable(self._flow, visit.step):
            return
        trace.was_ever_steered = True
        can_vet = is_rule and self._rules_vet_input and trace.changes_seen is None
        earlier = {name for name in trace.visited if graph.chooses(self._flow.steps[name])}
        # A rule that reaches the step only through an earlier choice is not the one that guards it.
        if can_vet and gate in graph.reachable(self._flow, visit.step, avoiding=earlier):
            self._causes.forget_input(read)
            kinds.discard("input")
        trace.is_steered |= is_meddling if trace.stands else bool(kinds)
        trace.is_excused |= trace.stands

    def _note_omissions(
        self, visit: Visit, read: set[str], written: set[str], causes: set[Cause]
    ) -> None:
        """Nobody knows what else the step would have set, had people left it alone."""
        kinds = _MEDDLING if self._trace.stands else (*_MEDDLING, "answer")
        if meddled := {replace(c, kind="intervention") for c in causes if c.kind in kinds}:
            for name in self._flow.fields.keys() - written:
                self._causes.add(name, meddled)
            if visit.skip:
                self._causes.link(read, self._flow.fields)

    def _may_have_set_more(self, visit: Visit) -> bool:
        step = self._flow.steps[visit.step]
        tools = (self._flow.tools[use.tool] for use in graph.uses(step) if visit.skip)
        return isinstance(step, RuleStep) or any(
            tool.steers
            or (tool.untyped and not tool.notice)
            or (tool.level == "read" and not step.into)
            for tool in tools
        )

    def _left_behind(self, visit: Visit, read: set[str], written: set[str]) -> set[str]:
        """Return the fields that still rest on a value which a person replaced in this visit."""
        edits = (c for c in visit.changes if (c.kind, c.subject) == ("call", self._step[1]))
        old = [v for edit in edits for name, v in edit.before.items() if v != edit.after[name]]
        copies = {name for name in read if visit.entered_with.get(name) in old}
        # To ask the same question again gathers another value, and corrects none.
        kinds = {"skip", "result", *(() if visit.step in self._trace.visited else ["answer"])}
        is_typed = any(change.kind in kinds for change in visit.changes)
        return copies | self._causes.computed_from(copies | written if is_typed else copies)

    def _set(self, fields: Iterable[str], causes: set[Cause]) -> None:
        for name in fields:
            self._causes.put(name, causes)
            self._trace.stands &= name not in self._approved

    def _numbers(self, fields: set[str]) -> set[Json]:
        return amounts_in({name: self._task.values.data.get(name) for name in fields})

    def _new_amounts(self, fields: set[str]) -> set[str]:
        """Return the fields that hold a number which is in no approved field."""
        approved = self._numbers(self._approved)
        return {name for name in fields if self._numbers({name}) - approved}

    def _cause(self, change: Change, name: str | None) -> Cause:
        who = change.by
        kind: Kind = "intervention"
        if change.kind == "answer":
            is_caller = who.standing != "operator" or rights.is_requester(who, self._task.accepted)
            kind = "input" if is_caller else "answer"
        elif change.kind in ("skip", "result") and name and name not in self._flow.modifiable:
            kind = "made_up"
        return Cause(kind, name, changes.is_legible(change))


def calls_in(flow: Flow, task: TaskState, visit: Visit) -> list[Call]:
    turns = task.loop.turns if visit is task.visit else ()
    calls = (*task.calls_of(visit), *(task.calls[name] for turn in turns for name in turn.calls))
    return [call for call in calls if call.tool in flow.tools]


def fields_read(flow: Flow, step: AnyStep) -> set[str]:
    """Return the state fields on which a step's answer may depend."""
    if isinstance(step, RuleStep):
        return set(flow.fields)
    if isinstance(step, AgentStep):
        return {*step.agent.pin, *fields_in(step.agent.input)}
    return {name for use in graph.uses(step) for name in use.args.values()}
