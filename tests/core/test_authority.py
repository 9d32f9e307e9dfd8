"""Checks that no sequence of interventions by people of differing rights bypasses an approval.

The workflow pays an expense claim. The checks read nothing that the engine stores about rights.
Instead, each amount shows who typed it: only people who could not approve alone use the amounts in
FORGED, so none of those may be paid without the approvers' consent.
"""

from collections import defaultdict
from contextlib import suppress

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from msgspec.structs import replace

from core.test_invariants import SETTINGS
from handrail.api.messages import Intervention, Refusal
from handrail.core.decide import advance
from handrail.core.fold import apply_all, replay
from handrail.core.model import events as ev
from handrail.core.model import flow as f
from handrail.core.tightening import tighten
from handrail.judge import Sender, forks, judge

LIMIT, HONEST, FORGED = 4, (2, 3), (700, 900)
FIELDS = ("cents", "limit", "bonus", "amount")
STATE = {"type": "object", "properties": {name: {"type": "integer"} for name in FIELDS}}
STEPS = {
    "ask": f.AskStep("Any bonus?", 10**9, into="bonus", to=("limit",)),
    "limit": f.ToolStep((f.Use("limit"),), into="limit", to=("decide",)),
    "decide": f.RuleStep(to=("authorize", "convert")),
    "authorize": f.ToolStep((f.Use("authorize", {"cents": "cents"}),), to=("convert",)),
    "convert": f.ToolStep((f.Use("convert", {"cents": "cents"}),), into="amount", to=("pay",)),
    "pay": f.ToolStep((f.Use("pay", {"cents": "amount"}),), to=("done",)),
    "done": f.EndStep(f.End("paid")),
}
# The requester is rita, so being in finance does not let her approve the claim.
PEOPLE = {
    "ann": ("operator", {"finance"}),
    "bob": ("operator", {"finance"}),
    "rita": ("operator", {"finance"}),
    "intern": ("operator", set()),
    "system": ("system", set()),
}
APPROVERS = {"ann", "bob"}

people = st.sampled_from([*PEOPLE, "intern", "intern"])
steps = st.none() | st.sampled_from(list(STEPS)[:-1])
which = st.integers(0, 1)


def flow_with(required):
    review = (
        f.Approval(tiers=(("finance",),), required=required, expires_in=10**9, unless="waived")
        if required
        else None
    )
    tools = {name: f.Tool(name, level="read") for name in ("limit", "convert")}
    tools["authorize"] = f.Tool("authorize", approval=review, has_undo=True)
    tools["pay"] = f.Tool("pay", has_undo=True)
    return f.Flow(
        name="claim",
        start="ask",
        steps=STEPS,
        tools=tools,
        version=1,
        state=STATE,
        modifiable=FIELDS,
    )


class Claim(RuleBasedStateMachine):
    @initialize(
        cents=st.sampled_from([1, 4, 50, 50]),
        required=st.sampled_from([1, 1, 2]),
        deployed=st.sampled_from([True, True, False]),
        head_start=st.integers(0, 6),
    )
    def accept(self, cents, required, deployed, head_start):
        self.required, self.deployed = required, deployed
        self.flow, self.now = flow_with(required if deployed else 0), 1_000_000
        state = {"cents": cents, "limit": 0, "bonus": 0, "amount": 0, "waived": False}
        first = ev.TaskAccepted(
            tenant="acme",
            task_id="t",
            agent="claim",
            run_id="r",
            flow="h",
            step="ask",
            state=state,
            requester="rita",
        )
        self.journal, self.task = [first], replay([first])
        self.has_read = {}  # Maps each person to the request that they last looked at.
        self.consent = defaultdict(set)  # Maps a tool and amount to the approvers who agreed.
        self.skippers = defaultdict(set)  # Maps each step to the people who asked to skip it.
        self.forgers, self.authorized, self.is_exempt = set(), False, False
        self.plan()
        for _ in range(head_start):
            self.cooperate()

    # These methods act as the fleet.

    def append(self, events):
        for event in msgspec.json.decode(msgspec.json.encode(events), type=list[ev.AnyEvent]):
            self.check(event)
            self.journal.append(event)
            self.task = apply_all(self.task, [event])

    def plan(self):
        self.now += 1000
        plan = advance(self.flow, self.task, self.now)
        self.append(plan.events)
        for who in APPROVERS if self.task.request else ():
            self.has_read.setdefault(who, self.task.request)  # A card has reached them.
        return plan.work

    @rule()
    def work(self):
        if self.task.visit.step == "decide":
            self.deploy()
        for call in (work.call for work in self.plan()):
            state, result, route = self.task.values.data, None, None
            if call.role == "rule":
                waived = state["cents"] <= state["limit"] + state["bonus"]
                to = "convert" if 2 * state["cents"] <= state["limit"] else "authorize"
                route = f.Next(to, {"waived": waived})
            elif not call.wrote:
                result = LIMIT if call.tool == "limit" else call.arguments["cents"]
            self.append([ev.CallSucceeded(call.id, call.attempt, result, route, at=self.now)])

    @precondition(lambda self: not self.deployed)
    @rule()
    def deploy(self):
        """Adds the approval, at the latest just before the `decide` step chooses a route."""
        present = flow_with(self.required)
        self.flow, self.deployed = tighten(self.flow, present, present.tools), True

    @precondition(lambda self: self.task.finished and not self.task.accepted.forked_from)
    @rule(who=people, visit=st.integers(0, 6))
    def fork(self, who, visit):
        point = forks.ForkPoint(visit % len(self.task.visits))
        with suppress(Refusal):
            forks.require_sound(self.task, point)
            accepted = replace(self.task.accepted, run_id="other", forked_from="t", at=self.now)
            forked = ev.Forked(who, "t", *point, None, forks.history(self.journal), at=self.now)
            self.journal, self.has_read = [accepted, forked], {}
            self.task = replay(self.journal)
            self.work()

    # These methods act as people.

    def send(self, who, **fields):
        self.now += 1000
        standing, groups = PEOPLE[who]
        sender = Sender(
            name=who,
            standing=standing,
            channel="http",
            sent_before=self.now,
            groups=frozenset(groups),
        )
        msg = Intervention(intervention_id=f"m{self.now}", **fields)
        ruling = judge(self.flow, self.task, msg, sender, self.now)
        self.append(ruling.events)
        return ruling.verdict.applied

    def value(self, who, which):
        if who in APPROVERS and self.required == 1:
            return HONEST[which]
        self.forgers.add(who)
        return FORGED[which]

    @precondition(lambda self: self.task.request)
    @rule(who=st.sampled_from(sorted(APPROVERS)))
    def look(self, who):
        self.has_read[who] = self.task.request

    @precondition(lambda self: self.task.request)
    @rule(who=st.sampled_from(sorted(APPROVERS)), which=which)
    def approve_as_the_amount_changes(self, who, which):
        self.modify("intern", None, "cents", which, False)
        if self.task.request:
            self.confirm(who, False, "approve")

    @precondition(lambda self: self.task.request)
    @rule(
        who=people, names_it=st.booleans(), decision=st.sampled_from(["approve"] * 3 + ["reject"])
    )
    def confirm(self, who, names_it, decision):
        """Decides the request that this person last read, which may be over by now."""
        meant = self.has_read.pop(who, self.task.request)
        fields = {"request_id": meant.id if names_it else None, "decision": decision}
        if meant.kind == "approval" and self.send(who, intervention_type="confirm", **fields):
            self.agree(who, meant.tool, meant.arguments["cents"], decision)

    def agree(self, who, tool, cents, decision):
        if who in APPROVERS and decision == "approve":
            self.consent[tool, cents].add(who)

    @precondition(lambda self: self.task.request and self.task.request.kind == "question")
    @rule(who=people, which=which)
    def answer(self, who, which):
        bonus = self.value(who, which)
        self.send(who, intervention_type="confirm", decision="answer", result=bonus)

    @rule(who=people, step=steps, field=st.sampled_from(FIELDS), which=which, ok=st.booleans())
    def modify(self, who, step, field, which, ok):
        request, value = self.task.request, self.value(who, which)
        ok = ok and request is not None and request.kind == "approval"
        fields = {"target_step": step, "new_params": {field: value}}
        fields |= {"decision": "approve", "request_id": request.id} if ok else {}
        if self.send(who, intervention_type="modify", **fields):
            self.has_read.pop(who, None)
            if ok:
                is_shown = field == ("cents" if request.tool == "authorize" else "amount")
                cents = value if is_shown else request.arguments["cents"]
                self.agree(who, request.tool, cents, "approve")
            self.plan()

    @rule(who=people, step=steps, which=which, jumps=st.booleans())
    def override(self, who, step, which, jumps):
        target = step or self.task.visit.step
        fields = {"target_step": step}
        if STEPS[target].into:
            fields["result"] = self.value(who, which)
        elif target == "decide":
            if not self.deployed and self.task.visit.step == target:
                self.deploy()
            fields["next_step"] = "convert" if jumps else "authorize"
        if self.send(who, intervention_type="override", **fields) and who in APPROVERS:
            self.has_read.pop(who, None)
            self.skippers[target].add(who)

    @precondition(lambda self: self.authorized)
    @rule(who=people, undo=st.booleans())
    def abort(self, who, undo):
        self.send(who, intervention_type="abort", undo=undo)

    # These methods check the invariants.

    def agreed(self, cents, *tools):
        return any(len(self.consent[tool, cents]) >= self.required for tool in tools)

    def check(self, event):
        state, skipped = self.task.values.data, self.skippers
        is_skipped = any(len(skipped[step]) >= self.required for step in ("decide", "authorize"))
        if isinstance(event, ev.StepFinished) and event.step == "decide" and not self.deployed:
            self.is_exempt = True
        if self.is_exempt:
            return  # The task had chosen its route before the deploy added the approval.
        if isinstance(event, ev.RequestOpened) and event.request.kind == "approval":
            if event.request.arguments["cents"] in FORGED:
                text = event.request.text or ""
                assert any(who in text for who in self.forgers), "it does not say who changed it"
        elif isinstance(event, ev.StepFinished) and event.step == "authorize":
            assert self.authorized or is_skipped, "it went on as if it had been approved"
        elif isinstance(event, ev.CallStarted) and event.key and "#undo" not in event.call:
            cents = self.task.calls[event.call].arguments["cents"]
            if event.tool == "authorize":
                is_waived = cents <= LIMIT + max(HONEST) and state["cents"] not in FORGED
                assert is_waived or self.agreed(cents, "authorize"), "a write ran unapproved"
                self.authorized = True
            elif not (is_skipped or self.agreed(cents, "authorize", "pay")):
                assert cents not in FORGED, "a changed value was paid unapproved"
                assert self.authorized or cents <= LIMIT, "the approval was routed around"

    def cooperate(self):
        self.plan()
        if (request := self.task.request) is None:
            self.work()
        elif request.kind == "question":
            self.send(
                "ann",
                intervention_type="confirm",
                decision="answer",
                result=0,
                request_id=request.id,
            )
        else:
            self.has_read.clear()
            for who in sorted(APPROVERS):
                if self.task.request == request:
                    self.confirm(who, True, "approve")

    def teardown(self):
        """Checks that the approvers can finish the task from any state."""
        if not hasattr(self, "task"):
            return
        for _ in range(40):
            if self.task.finished:
                break
            self.cooperate()
        assert self.task.finished
        assert replay(self.journal) == self.task


TestAuthority = Claim.TestCase
TestAuthority.settings = settings(SETTINGS, max_examples=1500, stateful_step_count=25)
