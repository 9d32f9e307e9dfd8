"""Shows what the call machine does, one behaviour at a time and with no servers.

Together, these examples make every move in `CALL_TRANSITIONS`. The last test checks that.
"""

import pytest

from handrail.core.calls.machine import GUARD_LIFETIME, SEND_WINDOW
from handrail.core.drivers import builtins
from handrail.core.model import events as ev
from handrail.core.model import flow as f
from support.journals import LEGAL_MOVES, SimulatedTask, agent, tool, workflow

LOOK = tool("look", "read")
PAY = tool("pay")
IDEMPOTENT_PAY = tool("pay", idempotent=True)
RECONCILED_PAY = tool("pay", has_reconcile=True)
SHIP = tool("ship", final=True)


def approved_pay(**approval):
    return tool("pay", approval=f.Approval(**approval))


@pytest.fixture
def start():
    return SimulatedTask


# Reads and retries.


def test_a_read_runs_without_a_key_and_its_result_is_recorded(start):
    task = start(workflow(LOOK))
    assert task.running.started.key is None
    task.succeed("found")
    assert (task.call("look").phase, task.call("look").result) == ("done", "found")
    assert task.ending.status == "succeeded"
    assert not task.state.effects


def test_a_read_whose_worker_is_lost_just_runs_again(start):
    task = start(workflow(LOOK))
    interrupted = task.lose_worker()
    assert task.running.started == interrupted


def test_the_back_off_doubles_until_the_retries_run_out(start):
    task = start(workflow(tool("look", "read", retries=3)))
    for delay in (500, 1000, 2000):
        task.fail(retryable=True)
        assert task.call("look").phase == "retrying"
        assert delay <= task.wait() < delay * 1.25
    task.fail(retryable=True)
    assert (task.call("look").phase, task.call("look").attempt) == ("failed", 4)
    assert task.ending.error.reason == "tool_failed"


def test_a_retry_waits_as_long_as_the_tool_asks(start):
    task = start(workflow(LOOK))
    task.fail(retryable=True, retry_after=60_000)
    assert task.wait() == 60_000


def test_no_retry_is_made_past_the_tools_deadline(start):
    task = start(workflow(tool("look", "read", deadline=30_000)))
    task.fail(retryable=True, retry_after=60_000)
    assert task.call("look").phase == "failed"


def test_a_permanent_error_is_not_retried(start):
    task = start(workflow(LOOK))
    task.fail(retryable=False)
    assert (task.call("look").phase, task.call("look").attempt) == ("failed", 1)


def test_a_failure_that_handrail_caused_costs_no_retry(start):
    task = start(workflow(tool("look", "read", retries=0)))
    task.fail(retryable=True, charged=False)
    assert task.running.attempt == 2


# Writes.


def test_a_write_has_a_start_record_with_deadlines_before_it_runs(start):
    task = start(workflow(PAY))
    [record] = task.events(ev.CallStarted)
    assert task.running.started == record
    assert record.send_by == task.now + SEND_WINDOW
    assert record.settles_at > record.send_by + PAY.timeout


def test_attempts_share_a_key_and_other_calls_do_not(start):
    task = start(workflow(PAY, SHIP))
    task.fail(retryable=True)
    task.wait()
    task.succeed()
    first, retry, other = (record.key for record in task.events(ev.CallStarted))
    assert first and other and first == retry != other


def test_a_forbidden_call_never_starts(start):
    task = start(workflow(tool("pay", needs_requester=True)))
    assert task.call("pay").cause == "forbidden"
    assert not task.events(ev.CallStarted)


def test_a_dry_run_makes_reads_and_only_records_writes(start):
    task = start(workflow(LOOK, approved_pay()), dry_run=True)
    task.succeed()
    [simulated] = task.events(ev.CallSimulated)
    assert (simulated.tool, simulated.needs_approval) == ("pay", True)
    assert [record.tool for record in task.events(ev.CallStarted)] == ["look"]
    assert task.ending.status == "succeeded"


# Approvals and guards.


def test_a_write_waits_until_enough_people_approve(start):
    task = start(workflow(approved_pay(required=2)))
    assert (task.request.kind, task.request.arguments) == ("approval", {"cents": 1})
    task.decide("approve", by="alice")
    assert not task.running
    task.decide("approve", by="bob")
    assert task.running.tool == "pay"


def test_one_approval_covers_the_retries(start):
    task = start(workflow(approved_pay()))
    task.decide("approve")
    task.fail(retryable=True)
    task.wait()
    assert task.running.attempt == 2


def test_a_rejected_write_never_starts(start):
    task = start(workflow(approved_pay()))
    task.decide("reject")
    assert (task.call("pay").cause, task.ending.status) == ("rejected", "aborted")
    assert not task.events(ev.CallStarted)


def test_an_expired_approval_can_count_as_a_rejection(start):
    task = start(workflow(approved_pay(expires_in=60_000, on_expiry="reject")))
    assert task.wait() == 60_000
    assert task.call("pay").cause == "rejected"


def test_a_guard_that_refuses_fails_the_call_with_its_reason(start):
    task = start(workflow(tool("pay", has_guard=True)))
    assert task.running.role == "guard"
    task.succeed("the account is frozen")
    call = task.call("pay")
    assert (call.cause, call.error, call.attempt) == ("guard", "the account is frozen", 0)


def test_a_guard_runs_both_before_and_after_the_approval(start):
    task = start(workflow(tool("pay", "critical", has_guard=True)))
    assert (task.running.role, task.request) == ("guard", None)
    task.succeed(True)
    task.decide("approve")
    assert task.running.role == "guard"
    task.succeed(True)
    assert task.running.role == "tool"


def test_a_guard_runs_again_once_its_permission_is_old(start):
    task = start(workflow(tool("pay", has_guard=True)))
    task.succeed(True)
    task.fail(retryable=True, retry_after=GUARD_LIFETIME + 1)
    task.wait()
    assert task.running.role == "guard"


# Unknown outcomes.


def ask_whether_it_happened(task):
    """Loses the running write's reply, and waits until a person is asked about the write."""
    task.lose_reply()
    task.wait()
    assert task.request.kind == "unknown_outcome"


def test_an_idempotent_write_of_unknown_outcome_is_resent_with_the_same_key(start):
    task = start(workflow(IDEMPOTENT_PAY))
    task.lose_reply()
    task.wait()
    first, second = task.events(ev.CallStarted)
    assert first.key == second.key
    assert task.running.outcome_in_doubt


def test_a_failed_resend_does_not_prove_that_the_first_attempt_failed(start):
    task = start(workflow(IDEMPOTENT_PAY))
    task.lose_reply()
    task.wait()
    task.fail(retryable=False)
    assert task.call("pay").phase == "unknown"


def test_any_other_write_of_unknown_outcome_goes_to_a_person_once_it_has_had_time(start):
    task = start(workflow(PAY))
    record = task.lose_worker()
    assert (task.call("pay").phase, task.request) == ("unknown", None)
    task.wait()
    assert (task.now, task.request.kind) == (record.settles_at, "unknown_outcome")
    assert task.events(ev.CallStarted) == [record]


def test_a_person_can_say_that_the_write_happened(start):
    task = start(workflow(PAY))
    ask_whether_it_happened(task)
    task.decide("happened")
    assert list(task.state.effects) == [task.call("pay").id]
    assert task.ending.status == "succeeded"


def test_a_person_can_say_that_the_write_did_not_happen(start):
    task = start(workflow(PAY))
    ask_whether_it_happened(task)
    task.decide("retry")
    call = task.running
    assert (call.attempt, call.manual_retries, call.denial.by) == (2, 1, "alice")


def test_reconcile_can_find_the_write_and_its_result(start):
    task = start(workflow(RECONCILED_PAY))
    task.lose_reply()
    task.wait()
    assert task.running.role == "reconcile"
    task.succeed({"happened": True, "result": "receipt"})
    assert (task.call("pay").phase, task.call("pay").result) == ("done", "receipt")


def test_a_write_that_reconcile_does_not_find_is_retried(start):
    task = start(workflow(RECONCILED_PAY))
    task.lose_reply()
    task.wait()
    task.succeed({"happened": False})
    assert (task.running.role, task.running.attempt) == ("tool", 2)


def test_reconcile_cannot_rule_out_a_write_that_may_still_be_running(start):
    task = start(workflow(RECONCILED_PAY))
    task.lose_reply(may_land_later=True)
    task.wait()
    task.succeed({"happened": False})
    assert task.request.kind == "unknown_outcome"


def test_reconcile_looks_once_more_before_such_a_write_is_resent(start):
    task = start(workflow(RECONCILED_PAY))
    task.lose_reply(may_land_later=True)
    task.wait()
    task.succeed({"happened": False})
    task.decide("retry")
    assert task.running.role == "reconcile"
    task.succeed({"happened": True})
    assert (task.call("pay").phase, task.call("pay").attempt) == ("done", 1)


def test_on_unknown_continue_goes_on_and_counts_the_write_as_an_effect(start):
    task = start(workflow(tool("pay", on_unknown="continue"), LOOK))
    task.lose_reply()
    assert (task.call("pay").phase, task.running.tool) == ("skipped", "look")
    assert list(task.state.effects) == [task.call("pay").id]


# Late outcomes, from a worker that has lost its lease.


def test_a_late_success_settles_the_write_and_closes_the_request(start):
    task = start(workflow(PAY, LOOK))
    lost = task.lose_worker()
    task.wait()
    task.succeed(attempt=lost)
    assert (task.call("pay").phase, task.request, task.running.tool) == ("done", None, "look")


def test_a_late_failure_counts_like_any_other(start):
    for retryable, phase in ((True, "retrying"), (False, "failed")):
        task = start(workflow(PAY))
        lost = task.lose_worker()
        task.fail(attempt=lost, retryable=retryable)
        assert task.call("pay").phase == phase


def test_a_late_success_waits_for_the_running_attempt_however_that_ends(start):
    for end_attempt in (SimulatedTask.succeed, SimulatedTask.fail, SimulatedTask.lose_reply):
        task = start(workflow(IDEMPOTENT_PAY))
        lost = task.lose_worker()
        task.succeed(attempt=lost)
        assert (task.running.attempt, task.running.late_success) == (2, True)
        end_attempt(task)
        assert task.call("pay").phase == "done"


def test_a_late_success_outweighs_a_later_attempts_failure(start):
    for retryable, phase in ((True, "retrying"), (False, "failed")):
        task = start(agent(PAY))
        task.model_calls("pay")
        lost = task.lose_worker()
        task.wait()
        task.decide("retry")
        task.fail(retryable=retryable)
        assert task.call("pay").phase == phase
        task.succeed(attempt=lost)
        assert task.call("pay").phase == "done"


def test_a_late_success_makes_an_assumed_write_certain(start):
    task = start(workflow(tool("pay", on_unknown="continue"), LOOK))
    lost = task.lose_worker()
    task.succeed(attempt=lost)
    assert (task.call("pay").phase, len(task.state.effects)) == ("done", 1)


# The calls of an agent.


def test_a_call_of_an_unknown_tool_fails_at_once(start):
    task = start(agent(LOOK))
    task.model_calls("guess")
    assert task.call("guess").cause == "invalid_arguments"


def test_a_model_that_repeats_its_last_write_gets_the_first_result(start):
    task = start(agent(PAY))
    task.model_calls("pay", "pay")
    task.succeed("receipt")
    assert (task.call("pay").phase, task.call("pay").result) == ("skipped", "receipt")
    assert len(task.events(ev.CallStarted)) == 1


def test_a_built_in_tool_needs_no_attempt(start):
    task = start(agent(builtins.TOOLS["take_note"]))
    task.model_calls("take_note", note="The order is late.")
    assert (task.call("take_note").phase, task.call("take_note").attempt) == ("done", 0)


def test_a_persons_answer_is_the_result_of_the_question(start):
    task = start(agent(builtins.TOOLS["ask_user"]))
    task.model_calls("ask_user", question="Which order?")
    task.decide("answer", result="The second.")
    assert (task.call("ask_user").phase, task.call("ask_user").result) == ("done", "The second.")


def test_a_person_can_skip_a_call_that_awaits_approval(start):
    task = start(agent(approved_pay()))
    task.model_calls("pay")
    task.intervene("override")
    assert (task.call("pay").phase, task.request) == ("skipped", None)


def test_a_person_can_skip_a_running_read_and_its_result_is_then_ignored(start):
    task = start(agent(LOOK))
    task.model_calls("look")
    attempt = task.running.started
    task.intervene("override", result="by hand")
    task.succeed("from the tool", attempt=attempt)
    assert (task.call("look").phase, task.call("look").result) == ("skipped", "by hand")


def test_a_person_can_skip_a_call_between_its_attempts(start):
    task = start(agent(PAY))
    task.model_calls("pay")
    task.fail(retryable=True)
    task.intervene("override")
    assert task.call("pay").phase == "skipped"


def test_an_edit_plans_the_call_and_the_rest_of_its_turn_under_new_ids(start):
    task = start(agent(approved_pay()))
    task.model_calls("pay", "guess")
    old_ids = {task.call("pay").id, task.call("guess").id}
    task.intervene("modify", new_params={"cents": 2})
    assert old_ids.isdisjoint({task.call("pay").id, task.call("guess").id})
    assert (task.request.arguments, task.call("guess").phase) == ({"cents": 2}, "failed")


def test_a_fork_plans_a_failed_call_again(start):
    parent = start(agent(LOOK))
    parent.model_calls("look")
    parent.fail()
    parent.intervene("abort")
    fork = start(parent.flow, events=[parent.forked(turn=1)])
    assert fork.running.tool == "look"
    assert fork.running.id != parent.call("look").id


# A deploy between two attempts.


def test_an_approval_that_a_deploy_adds_applies_to_the_next_retry(start):
    for refuse in (lambda task: task.decide("reject"), SimulatedTask.wait):
        task = start(workflow(PAY))
        task.fail(retryable=True)
        task.deploy(approved_pay(on_expiry="reject"))
        refuse(task)
        assert (task.call("pay").cause, task.call("pay").attempt) == ("rejected", 1)


def test_a_dry_run_does_not_retry_a_read_that_has_become_a_write(start):
    task = start(workflow(LOOK), dry_run=True)
    task.fail(retryable=True)
    task.deploy(tool("look", "write"))
    assert (task.call("look").phase, task.call("look").attempt) == ("skipped", 1)


def test_a_repeat_is_not_retried_once_its_tool_is_no_longer_repeatable(start):
    task = start(agent(tool("pay", repeatable=True)))
    task.model_calls("pay", "pay")
    task.succeed("receipt")
    task.fail(retryable=True)
    task.deploy(PAY)
    assert (task.call("pay").phase, task.call("pay").result) == ("skipped", "receipt")


# Undos, and failures past a point of no return.


def start_undo(start):
    """Returns a task that is undoing `pay` because its next step failed."""
    task = start(workflow(tool("pay", has_undo=True), LOOK))
    task.succeed()
    task.fail()
    assert task.running.role == "undo"
    return task


def test_an_undo_is_a_write_with_a_key_of_its_own(start):
    task = start_undo(start)
    assert task.running.started.key not in (None, task.call("pay").started.key)
    task.succeed()
    assert (task.ending.status, task.state.finished.not_undone) == ("failed", ())


def test_a_person_can_retry_a_failed_undo(start):
    task = start_undo(start)
    task.fail()
    task.decide("retry")
    assert (task.running.role, task.running.attempt) == ("undo", 2)


def test_a_person_can_say_that_a_failed_undo_was_done_by_hand(start):
    task = start_undo(start)
    task.fail()
    task.decide("happened")
    assert task.state.finished.not_undone == ()


def test_a_person_can_skip_a_stuck_undo_and_the_write_is_then_reported(start):
    for get_stuck in (SimulatedTask.fail, ask_whether_it_happened):
        task = start_undo(start)
        get_stuck(task)
        task.intervene("override")
        [leftover] = task.state.finished.not_undone
        assert (leftover.tool, leftover.why) == ("pay", "alice skipped its undo")


def test_past_a_point_of_no_return_an_expired_approval_can_be_asked_for_again(start):
    task = start(workflow(SHIP, PAY))
    task.succeed()
    task.fail(retryable=True)
    task.deploy(approved_pay(on_expiry="abort"))
    task.wait()
    assert task.request.kind == "failure"
    task.decide("retry")
    assert task.request.kind == "approval"


def start_with_bad_result(start, last_tool):
    """Returns a task that is past `ship`, and whose `last_tool` puts its result into `cents`."""
    step = f.ToolStep((f.Use(last_tool.name),), into="cents", to=("end",))
    task = start(workflow(SHIP, last_tool, **{last_tool.name: step}))
    task.succeed()
    task.succeed("not a number")
    assert task.request.kind == "failure"
    return task


def test_retrying_a_failed_step_runs_its_read_again(start):
    task = start_with_bad_result(start, LOOK)
    task.decide("retry")
    assert (task.running.tool, task.running.attempt) == ("look", 2)


def test_retrying_a_failed_step_does_not_repeat_its_write(start):
    task = start_with_bad_result(start, PAY)
    task.decide("retry")
    assert (task.call("pay").phase, task.call("pay").attempt) == ("done", 1)


def test_retrying_a_failed_step_does_not_repeat_a_write_that_was_assumed(start):
    loop = f.ToolStep((f.Use("pay"),), to=("pay",), max_visits=1)
    task = start(workflow(SHIP, tool("pay", on_unknown="continue"), pay=loop))
    task.succeed()
    task.lose_reply()
    assert task.request.kind == "failure"
    task.decide("retry")
    assert (task.call("pay").phase, task.call("pay").attempt) == ("skipped", 1)


def test_retrying_a_failed_step_of_a_dry_run_simulates_its_write_again(start):
    loop = f.ToolStep((f.Use("pay"),), to=("pay",), max_visits=1)
    parent = start(workflow(SHIP, PAY, pay=loop))
    parent.succeed()
    parent.fail()
    parent.intervene("abort", undo=False)
    fork = start(parent.flow, dry_run=True, events=[parent.forked(visit=1)])
    assert fork.request.kind == "failure"
    fork.decide("retry")
    assert len(fork.events(ev.CallSimulated)) == 2
    assert not fork.events(ev.CallStarted)


def test_the_examples_above_make_every_move_in_the_table():
    tasks = []

    def start(*args, **options):
        tasks.append(SimulatedTask(*args, **options))
        return tasks[-1]

    for name, example in globals().items():
        if name.startswith("test_") and not name.startswith("test_the_examples"):
            example(start)
    assert {move for task in tasks for move in task.moves} == LEGAL_MOVES
