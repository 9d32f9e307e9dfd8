"""Shows what `judge` does with each kind of message, one behaviour per test and with no servers."""

import pytest
from msgspec.structs import replace

from handrail.api.messages import Intervention
from handrail.core.decide import advance
from handrail.core.drivers import limits
from handrail.core.fold import apply_all, replay
from handrail.core.model import events as ev
from handrail.core.model import flow as f
from handrail.judge import Sender, forks, judge
from handrail.judge.ruling import DEFAULT_LIFETIME
from handrail.util.time import to_datetime

MINUTE = 60_000
APPROVE = {"intervention_type": "confirm", "decision": "approve"}


class Refund:
    """Runs a workflow in memory, up to its first approval: `hold`, then `pay`, then `tip`.

    `pay` and `tip` need the approval of ann or bob. `has_undo` and `final` are options of `hold`.
    """

    def __init__(self, *, required=1, has_undo=True, final=False, tip_needs_approval=True):
        approval = f.Approval(tiers=(("ann", "bob"),), required=required, expires_in=60 * MINUTE)
        arguments = {"cents": "cents"}
        self.flow = f.Flow(
            name="refund",
            start="hold",
            steps={
                "hold": f.ToolStep((f.Use("hold", arguments),), to=("pay",)),
                "pay": f.ToolStep((f.Use("pay", arguments),), to=("tip",)),
                "tip": f.ToolStep((f.Use("tip", arguments),), to=("done",)),
                "done": f.EndStep(f.End("paid")),
            },
            tools={
                "hold": f.Tool("hold", has_undo=has_undo, final=final),
                "pay": f.Tool("pay", approval=approval),
                "tip": f.Tool("tip", approval=approval if tip_needs_approval else None),
            },
            version=1,
            state={"properties": {"cents": {"type": "integer"}, "account": {"type": "string"}}},
            modifiable=("cents",),
        )
        self.now = 1_000_000_000
        accepted = ev.TaskAccepted(
            tenant="acme",
            task_id="t",
            agent="refund",
            run_id="run",
            flow="hash",
            step="hold",
            state={"cents": 500, "account": "A-1"},
            at=self.now,
        )
        self.journal = [accepted]
        self.task = replay(self.journal)
        self.writes = []
        self.last_events = []
        self.run()

    def commit(self, events):
        self.journal += events
        self.task = apply_all(self.task, events)

    def start_calls(self):
        """Commits the task's next decisions, and returns the calls that are then running."""
        self.now += 1000
        plan = advance(self.flow, self.task, self.now)
        self.commit(plan.events)
        return [work.call for work in plan.work]

    def run(self):
        """Lets every call succeed, until the task waits or ends."""
        while calls := self.start_calls():
            for call in calls:
                name = f"undo {call.tool}" if call.role == "undo" else call.tool
                self.writes.append((name, call.arguments["cents"]))
                succeeded = ev.CallSucceeded(call.id, call.attempt, at=self.now)
                self.commit([succeeded])

    def fork(self, step):
        """Replaces the task with a fork of it that begins at `step`, and runs the fork."""
        point = forks.point_at(self.task, step, None)
        accepted = replace(self.task.accepted, run_id="fork", forked_from="t", at=self.now)
        forked = ev.Forked("intern", "t", *point, None, forks.history(self.journal), at=self.now)
        self.journal = [accepted, forked]
        self.task = replay(self.journal)
        self.run()

    def send(self, by="ann", *, kind="operator", age=0, has_fetched=False, **fields):
        """Judges a message that is `age` ms old, commits its events and returns the verdict."""
        self.now += 1000
        sender = Sender(
            name=by,
            standing=kind,
            channel="http",
            sent_before=self.now - age,
            shown_request_id=self.task.request.id if has_fetched else None,
        )
        ruling = judge(self.flow, self.task, Intervention(**fields), sender, self.now)
        self.commit(ruling.events)
        self.last_events = ruling.events
        return ruling.verdict

    def approve(self, by="ann", **fields):
        """Approves the open request, naming it unless `request_id` is given."""
        if "request_id" not in fields:
            fields["request_id"] = self.task.request.id
        return self.send(by, **APPROVE, **fields)

    def modify(self, new_params, by="ann", **fields):
        return self.send(by, intervention_type="modify", new_params=new_params, **fields)

    def override(self, by="ann", **fields):
        return self.send(by, intervention_type="override", **fields)

    def abort(self, by="ann", **fields):
        return self.send(by, intervention_type="abort", **fields)


@pytest.fixture
def refund():
    return Refund()


# The four interventions.


def test_confirm_lets_the_approved_call_run(refund):
    assert refund.approve().applied
    refund.run()
    assert refund.writes == [("hold", 500), ("pay", 500)]


def test_modify_asks_for_approval_of_the_new_arguments(refund):
    assert refund.modify({"cents": 300}).applied
    refund.run()
    assert (refund.task.request.tool, refund.task.request.arguments) == ("pay", {"cents": 300})


def test_modify_of_an_earlier_step_undoes_it_and_runs_it_again(refund):
    assert refund.modify({"cents": 300}, target_step="hold").applied
    refund.run()
    assert refund.writes == [("hold", 500), ("undo hold", 500), ("hold", 300)]


def test_an_approver_can_modify_and_approve_in_one_message(refund):
    assert refund.modify({"cents": 300}, decision="approve").applied
    refund.run()
    assert refund.writes == [("hold", 500), ("pay", 300)]


def test_override_skips_the_step(refund):
    assert refund.override().applied
    refund.run()
    assert (refund.task.visit.step, refund.writes) == ("tip", [("hold", 500)])


def test_override_takes_as_many_approvers_as_the_approval():
    refund = Refund(required=2)
    assert "More approvers" in refund.override("ann").detail
    refund.run()
    assert refund.task.visit.step == "pay"
    assert refund.override("bob").applied
    refund.run()
    assert refund.task.visit.step == "tip"


def test_abort_undoes_the_effects_and_ends_the_task(refund):
    assert refund.abort().applied
    refund.run()
    assert refund.writes == [("hold", 500), ("undo hold", 500)]
    assert refund.task.finished.ending.status == "aborted"


def test_abort_without_undo_leaves_the_effects(refund):
    assert refund.abort(undo=False).applied
    refund.run()
    assert [leftover.tool for leftover in refund.task.finished.not_undone] == ["hold"]


# Refusals, in the order of the manual's table. `wrong_tenant` and `unknown_task` are missing
# because a message gets them before it reaches `judge`.


def test_a_refusal_is_journalled_and_changes_nothing_else(refund):
    refund.approve("intern")
    (record,) = refund.last_events
    assert isinstance(record, ev.Intervened)
    assert (record.by, record.applied, record.reason) == ("intern", False, "not_entitled")


def test_not_entitled_for_an_operator_who_is_no_approver(refund):
    assert refund.approve("intern").reason == "not_entitled"


def test_not_entitled_for_a_key_that_only_submits(refund):
    assert refund.abort(kind="submitter").reason == "not_entitled"


def test_expired_for_a_message_past_its_deadline(refund):
    assert refund.approve(expires_at=to_datetime(refund.now)).reason == "expired"


def test_expired_for_an_old_message_without_a_deadline(refund):
    assert refund.approve(age=DEFAULT_LIFETIME).reason == "expired"


def test_expired_for_a_request_past_its_deadline(refund):
    refund.now = refund.task.request.expires_at
    assert refund.approve().reason == "expired"


def test_invalid_for_a_value_of_the_wrong_type(refund):
    verdict = refund.modify({"cents": "many"})
    assert verdict.reason == "invalid"
    assert "cents" in verdict.detail


def test_unknown_step_for_a_target_that_does_not_exist(refund):
    assert refund.override(target_step="ship").reason == "unknown_step"


def test_not_modifiable_for_a_field_that_is_not_listed(refund):
    assert refund.modify({"account": "B-2"}).reason == "not_modifiable"


def test_wrong_decision_for_one_that_the_request_does_not_offer(refund):
    assert refund.send(intervention_type="confirm", decision="retry").reason == "wrong_decision"


def test_no_open_request_for_a_request_that_was_decided(refund):
    request_id = refund.task.request.id
    refund.approve("ann")
    assert refund.approve("bob", request_id=request_id).reason == "no_open_request"


def test_already_approved_for_a_second_vote_by_the_same_person():
    refund = Refund(required=2)
    refund.approve(intervention_id="first")
    assert refund.approve(intervention_id="second").reason == "already_approved"


def test_already_done_for_skipping_a_step_that_has_run(refund):
    assert refund.override(target_step="hold").reason == "already_done"


def test_finished_for_a_task_that_has_ended(refund):
    refund.abort()
    refund.run()
    assert refund.override().reason == "finished"


def test_write_unsettled_while_a_write_is_in_flight(refund):
    refund.approve()
    refund.start_calls()
    assert refund.modify({"cents": 300}).reason == "write_unsettled"


def test_cannot_undo_for_a_rewind_past_a_write_without_an_undo():
    refund = Refund(has_undo=False)
    assert refund.modify({"cents": 300}, target_step="hold").reason == "cannot_undo"


def test_point_of_no_return_for_an_abort_after_a_final_write():
    assert Refund(final=True).abort().reason == "point_of_no_return"


def test_undoing_until_an_earlier_modify_has_rewound_the_task(refund):
    refund.modify({"cents": 300}, target_step="hold")
    assert refund.modify({"cents": 200}).reason == "undoing"


def test_stopping_after_an_abort(refund):
    refund.abort()
    assert refund.modify({"cents": 300}).reason == "stopping"


def test_id_reused_for_a_different_message_under_the_same_id(refund):
    refund.approve(intervention_id="one")
    assert refund.abort(intervention_id="one").reason == "id_reused"


@pytest.mark.parametrize("ids", [["one"] * 20, map(str, range(20))], ids=["reused", "distinct"])
def test_refusals_stop_being_journalled_at_their_cap(refund, monkeypatch, ids):
    monkeypatch.setattr(limits, "MAX_REFUSED_BYTES", 1000)
    refund.approve(intervention_id="one")
    size = refund.task.size
    for number, name in enumerate(ids):
        assert not refund.modify({"no_such_field": number}, intervention_id=name)
    assert 1000 <= refund.task.size - size < 1500


def test_id_reused_for_a_modify_without_an_id_that_may_be_a_change_back(refund):
    refund.modify({"cents": 300})
    refund.modify({"cents": 200})
    assert refund.modify({"cents": 300}).reason == "id_reused"


# Resends.


def test_a_resend_gets_the_same_verdict_and_does_not_decide_the_next_request(refund):
    first = refund.send(**APPROVE, intervention_id="one")
    refund.run()
    assert refund.send(**APPROVE, intervention_id="one") == first
    assert (first.applied, refund.last_events) == (True, [])


def test_a_resend_may_have_other_metadata(refund):
    refund.abort(intervention_id="one", metadata={"try": 1})
    assert refund.abort(intervention_id="one", metadata={"try": 2}).applied
    assert refund.last_events == []


def test_a_resend_without_an_id_is_recognised_by_its_content(refund):
    refund.modify({"cents": 300})
    assert refund.modify({"cents": 300}).applied
    assert refund.last_events == []


def test_a_message_without_an_id_that_came_too_early_is_judged_again(refund):
    refund.approve()
    refund.start_calls()
    assert refund.modify({"cents": 300}).reason == "write_unsettled"
    refund.run()
    assert refund.modify({"cents": 300}).applied


# Decisions without `request_id`.


def test_a_decision_without_request_id_counts_for_the_first_request(refund):
    assert refund.approve(request_id=None).applied


def test_ambiguous_request_if_the_message_is_older_than_the_request(refund):
    verdict = refund.approve(request_id=None, age=MINUTE)
    assert verdict.reason == "ambiguous_request"


def test_ambiguous_request_if_someone_else_decided_an_earlier_request(refund):
    refund.approve("bob")
    refund.run()
    assert refund.approve("ann", request_id=None).reason == "ambiguous_request"


def test_a_decision_without_request_id_counts_if_the_key_fetched_the_request(refund):
    refund.approve("bob")
    refund.run()
    assert refund.approve("ann", request_id=None, has_fetched=True).applied


def test_a_decision_without_request_id_counts_if_the_sender_decided_the_earlier_one(refund):
    refund.approve("ann")
    refund.run()
    assert refund.approve("ann", request_id=None).applied


def test_ambiguous_request_if_an_identical_message_decided_the_earlier_request(refund):
    refund.approve(request_id=None)
    refund.run()
    assert refund.approve(request_id=None).reason == "ambiguous_request"
