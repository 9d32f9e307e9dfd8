"""Checks the core's invariants under any order of outcomes, crashes, deploys and interventions.

Time also passes, so deadlines expire. A ledger outside the task records what really happened to
each idempotency key, and the task's journal is checked against it.
"""

from collections import Counter
from itertools import pairwise

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from handrail.api.messages import Intervention
from handrail.core.decide import advance, recover
from handrail.core.drivers.agent import check_model_call
from handrail.core.fold import apply_all, replay
from handrail.core.model import events as ev
from handrail.core.model import flow as f
from handrail.core.model.commands import AskModel
from handrail.core.tightening import tighten
from handrail.judge import Sender, judge

AMOUNT = {"type": "object", "properties": {"cents": {"type": "integer"}}}
REVIEW = f.Approval(tiers=(("alice",), ("carol",)), expires_in=60_000, on_expiry="escalate")
TOOLS = {
    name: f.Tool(name, parameters=AMOUNT, retries=1, **options)
    for name, options in {
        "look": {"level": "read"},
        "peek": {"level": "read"},
        "hold": {"idempotent": True, "has_undo": True},
        "book": {"has_undo": True, "has_reconcile": True},
        "send": {},
        "lock": {"level": "critical", "approval": REVIEW, "has_undo": True, "has_guard": True},
        "pay": {"level": "critical", "approval": REVIEW, "final": True},
    }.items()
}
ORDER = ["look", "hold", "book", "lock", "pay", "send", "done"]
STEPS = {
    name: f.ToolStep((f.Use(name, {"cents": "cents"}),), to=(following,))
    for name, following in pairwise(ORDER)
}
STEPS["look"] = f.ToolStep((f.Use("look"), f.Use("peek")), to=("hold",))
WORKFLOW = f.Flow(
    name="workflow",
    start="look",
    steps=STEPS | {"done": f.EndStep(f.End("paid"))},
    tools=TOOLS,
    version=1,
    state=AMOUNT,
    modifiable=("cents",),
)
AGENT = f.Flow(
    "agent",
    "agent",
    {"agent": f.AgentStep(f.Agent(name="agent", model="m", instructions="", tools=tuple(TOOLS)))},
    TOOLS,
)
FLOWS = {"workflow": WORKFLOW, "agent": AGENT}

cents = st.integers(1, 3)
asked = st.lists(st.tuples(st.sampled_from(list(TOOLS)), cents), min_size=1, max_size=3)
FATES = ["works"] * 6 + ["refuses", "is busy", "loses the reply", "loses the request"]
FATES += ["is still running"]


class Machine(RuleBasedStateMachine):
    @initialize(flow=st.sampled_from(list(FLOWS)), head_start=st.integers(0, 9), calls=asked)
    def accept(self, flow, head_start, calls):
        flow = FLOWS[flow]
        self.flow, self.now = flow, 1_000_000
        state = {"cents": 1, "input": "Go."}
        first = ev.TaskAccepted(
            tenant="acme",
            task_id="t",
            agent=flow.name,
            run_id="run",
            flow="hash",
            step=flow.start,
            state=state,
            at=self.now,
        )
        self.journal, self.task = [first], replay([first])
        self.busy, self.strays, self.outcomes, self.owned = {}, [], [], False
        self.lingering = []
        self.effects, self.landed, self.undone = {}, Counter(), []
        self.consent, self.messages = Counter(), []
        self.work()
        for _ in range(head_start):
            self.cooperate(calls)

    # These methods act as the worker.

    def append(self, events):
        # Events pass through their stored form, which is how any other worker would get them.
        events = msgspec.json.decode(msgspec.json.encode(events), type=list[ev.AnyEvent])
        for event in events:
            self.check_event(event)
            self.journal.append(event)
            self.task = apply_all(self.task, [event])

    @rule()
    def work(self):
        self.append(self.outcomes if self.owned else recover(self.flow, self.task, self.now))
        plan = advance(self.flow, self.task, self.now)
        self.append(plan.events)
        assert plan.work or plan.wait or self.task.finished, "the task is stuck"
        wanted = {work.id: work for work in plan.work}
        assert all(name in wanted for name, work in self.busy.items() if is_write(work))
        assert sum(map(is_write, plan.work)) == 0 or len(plan.work) == 1
        self.busy, self.outcomes, self.owned = wanted, [], bool(wanted)

    @precondition(lambda self: self.busy)
    @rule(
        which=st.integers(0, 3),
        fate=st.sampled_from(FATES),
        calls=asked | st.just([]),
        commit=st.sampled_from([True, True, False]),
    )
    def finish_work(self, which, fate, calls, commit):
        work = self.busy.pop(list(self.busy)[which % len(self.busy)])
        asks = isinstance(work, AskModel)
        outcome = self.answer(work, calls) if asks else self.perform(work.call, fate)
        self.outcomes.append(ev.stamp(outcome, self.now))
        if commit:
            self.work()

    @precondition(lambda self: self.owned)
    @rule(replaced=st.booleans(), frozen=st.booleans())
    def crash(self, replaced, frozen):
        """Loses the worker and its uncommitted outcomes. Its writes may still arrive."""
        writes = [work.call for work in self.busy.values() if is_write(work)]
        # A frozen worker has checked its write's deadline, and sends it whenever it wakes.
        self.lingering += [call for call in writes if frozen and self.can_linger(call)]
        self.strays += [call for call in writes if call not in self.lingering]
        self.busy, self.outcomes, self.owned = {}, [], False
        if replaced:
            self.work()

    @precondition(lambda self: self.strays)
    @rule(fate=st.sampled_from(FATES), reports=st.booleans())
    def stray_write_arrives(self, fate, reports):
        outcome = self.perform(self.strays.pop(), fate)
        if reports and not isinstance(outcome, ev.CallUnknown):
            self.append([ev.stamp(outcome, self.now)])

    @precondition(lambda self: self.lingering)
    @rule()
    def lingering_write_lands(self):
        self.land(self.lingering.pop())

    def can_linger(self, call):
        return call.role == "tool" and not TOOLS[call.tool].idempotent

    @rule(commit=st.booleans())
    def deploy(self, commit):
        """Deploys a configuration in which the two parallel reads have become writes."""
        corrected = {name: f.Tool(name, parameters=AMOUNT) for name in ("look", "peek")}
        self.flow = tighten(self.flow, None, corrected)
        if commit:
            self.work()

    @rule(span=st.sampled_from([100, 2_000, 14_000, 61_000]), commit=st.booleans())
    def time_passes(self, span, commit):
        self.now += span
        if commit:
            self.work()

    # These methods act as the outside world.

    def answer(self, work, calls):
        turn = work.id.split()[0]
        reply = ev.ModelReplied(
            turn=turn, text="Done.", calls=tuple(ev.ModelCall(t, {"cents": n}) for t, n in calls)
        )
        return check_model_call(self.flow, self.task, work.agent, reply)

    def perform(self, call, fate):
        attempt = call.id, call.attempt
        if call.wrote and self.now > call.started.send_by:
            return ev.CallFailed(*attempt, "late", retryable=True, charged=False)
        if fate in ("refuses", "is busy") or (fate != "works" and not call.wrote):
            return ev.CallFailed(*attempt, fate, retryable=fate != "refuses")
        if fate == "is still running" and self.can_linger(call):
            self.lingering.append(call)
            return ev.CallUnknown(*attempt, fate, may_land_later=True)
        if call.wrote and fate != "loses the request":
            self.land(call)
        if fate != "works":
            return ev.CallUnknown(*attempt, fate)
        if call.role == "reconcile":
            return ev.CallSucceeded(*attempt, {"happened": call.of in self.effects})
        return ev.CallSucceeded(*attempt, True)

    def land(self, call):
        assert call.started in self.journal, "a write went out with no recorded intent"
        self.landed[call.started.key] += 1
        if self.landed[call.started.key] > 1:
            assert TOOLS[call.tool].idempotent, "a write was repeated"
        elif call.role == "undo":
            self.check_undo(call.of)
            self.undone.append(call.of)
        else:
            assert call.id not in self.effects, "one call had two keys"
            self.effects[call.id] = call
            if TOOLS[call.tool].level == "critical":
                what = call.tool, call.arguments["cents"]
                self.consent[what] -= 1
                assert self.consent[what] >= 0, "a critical write ran without its own approval"

    # These methods act as people, who report outcomes truthfully but may ask for anything.

    @precondition(lambda self: self.task.request)
    @rule(
        who=st.sampled_from(["alice", "alice", "carol", "mallory"]),
        decision=st.sampled_from(["approve", "approve", "reject", "escalate"]),
        commit=st.booleans(),
    )
    def confirm(self, who, decision, commit):
        request = self.task.request
        if request and request.kind != "approval":
            call = self.task.calls.get(request.call)
            # A person who says that a write did not happen has made sure that it has stopped.
            self.lingering = [other for other in self.lingering if other.id != request.call]
            happened = call and call.wrote and self.landed[call.started.key]
            decision = "happened" if happened and "happened" in request.decisions else "retry"
        self.intervene(
            who, commit, intervention_type="confirm", decision=decision, request_id=request.id
        )

    @rule(
        who=st.sampled_from(["alice", "mallory"]),
        step=st.none() | st.sampled_from(ORDER),
        amount=cents,
        decision=st.sampled_from([None, None, "approve"]),
        commit=st.booleans(),
    )
    def modify(self, who, step, amount, decision, commit):
        fields = {"target_step": step, "new_params": {"cents": amount}, "decision": decision}
        self.intervene(who, commit, intervention_type="modify", **fields)

    @rule(step=st.none() | st.sampled_from(ORDER), commit=st.booleans())
    def override(self, step, commit):
        self.intervene("alice", commit, intervention_type="override", target_step=step)

    @precondition(lambda self: self.task.has_written)  # An abort before any write tests little.
    @rule(undo=st.sampled_from([True, True, False]), commit=st.booleans())
    def abort(self, undo, commit):
        self.intervene("alice", commit, intervention_type="abort", undo=undo)

    @rule(which=st.integers(0, 9))
    def resend(self, which):
        if self.messages:
            msg, sender, verdict = self.messages[which % len(self.messages)]
            ruling = judge(self.flow, self.task, msg, sender, self.now)
            assert (ruling.verdict, ruling.events) == (verdict, [])

    def intervene(self, who, commit, **fields):
        msg = Intervention(intervention_id=f"m{len(self.messages)}", **fields)
        sender, request = (
            Sender(name=who, standing="operator", channel="test", sent_before=self.now),
            self.task.request,
        )
        ruling = judge(self.flow, self.task, msg, sender, self.now)
        self.messages.append((msg, sender, ruling.verdict))
        assert [type(event) for event in ruling.events].count(ev.Intervened) == 1
        assert ruling.verdict.applied or len(ruling.events) == 1
        if ruling.verdict.applied and msg.decision == "approve":
            assert who in (request.approvers or [who]) and self.now < request.expires_at
            self.consent[request.tool, (request.arguments | msg.new_params)["cents"]] += 1
        self.append(ruling.events)
        if commit:
            self.work()

    # These methods check the invariants.

    def check_event(self, event):
        earlier = [
            e for e in self.journal if getattr(e, "call", None) == getattr(event, "call", "")
        ]
        if isinstance(event, ev.CallStarted):
            assert (
                len(
                    {e.key for e in earlier if isinstance(e, ev.CallStarted) and e.key}
                    - {event.key}
                )
                == 0
            )
            call = self.task.calls[event.call]
            succeeded = any(isinstance(e, ev.CallSucceeded) for e in earlier)
            assert not succeeded or call.manual_retries, "a recorded step ran again"
            stopped = any(isinstance(e, ev.Stopping) for e in self.journal)
            assert not (stopped and call.role == "tool"), "a step ran after the task was stopped"
        if isinstance(event, ev.Rewound):
            self.check_rewind(self.task.rewind)
        if isinstance(event, ev.TaskFinished):
            self.check_ending(event)

    def in_effect(self):
        waived = {e.call for e in self.journal if isinstance(e, ev.CallOverridden)}
        return [
            c
            for name, c in self.effects.items()
            if name not in self.undone and c.undo_id not in waived
        ]

    def check_undo(self, effect):
        assert effect in self.effects, "something that never happened was undone"
        later = list(self.effects)[list(self.effects).index(effect) + 1 :]
        for call in (call for call in self.in_effect() if call.id in later):
            assert not TOOLS[call.tool].has_undo, "undo did not run newest first"
            assert not TOOLS[call.tool].final, "undo went back past a point of no return"

    def check_rewind(self, edit):
        if self.flow.version:
            again = ORDER[ORDER.index(edit.step) :]
            assert not [call for call in self.in_effect() if call.tool in again]
        assert edit.call not in [call.id for call in self.in_effect()]

    def check_ending(self, finished):
        if finished.ending.status == "succeeded":
            return
        left = {leftover.call for leftover in finished.not_undone}
        assert self.effects.keys() - self.undone <= left, "an effect was neither undone nor named"
        in_effect = self.in_effect()
        if self.task.stop.undo and not any(TOOLS[call.tool].final for call in in_effect):
            assert not [call for call in in_effect if TOOLS[call.tool].has_undo]

    @invariant()
    def a_write_that_happened_never_looks_like_a_failure(self):
        assert all(self.task.calls[name].phase != "failed" for name in self.effects)

    def cooperate(self, calls):
        if self.busy:
            self.finish_work(0, "works", calls, True)
        elif request := self.task.request:
            self.confirm(next(iter(request.approvers), "alice"), "approve", True)
        else:
            self.now += 5_000

    def teardown(self):
        """Checks that the task can finish from any state, if tools and people cooperate."""
        if not hasattr(self, "task"):
            return
        for _ in range(200):
            self.work()
            if self.task.finished:
                break
            self.cooperate([])
        assert self.task.finished
        assert replay(self.journal) == self.task


def is_write(work):
    return not isinstance(work, AskModel) and work.call.wrote


SETTINGS = settings(
    max_examples=1500,
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    report_multiple_bugs=False,
    database=None,
)
TestInvariants = Machine.TestCase
TestInvariants.settings = SETTINGS
