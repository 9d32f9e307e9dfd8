"""Tests that an approved call runs once, as it was shown, and only on a timely, valid approval."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from support.rig import ACME, Rig
from support.servers import real_servers
from support.waiting import until
from support.world import both, calls, says

TENANTS = {"acme": ACME | {"groups": {"desk": ["alice", "bob"], "chiefs": ["carol"]}}}
APPROVE = {"task_id": "t", "intervention_type": "confirm", "decision": "approve"}


def pay_and_tell(rig, level="critical", guard=None, **approval):
    settings = ({"approval": approval} if approval else {}) | ({"guard": guard} if guard else {})
    return rig.tool("pay", level, **settings) | rig.tool("tell")


@pytest.fixture
def asked(rig, world):
    """Returns a function that starts a task, and returns its request to approve `pay`."""
    world.script(calls("pay", cents=10), calls("tell"), says("Done."))

    async def start(requester=None, **settings):
        await rig.start(pay_and_tell(rig, **settings), tenants=TENANTS)
        (request,) = (await rig.submit(requester=requester)).requests
        return request

    return start


async def restart(rig):
    await rig.workers.pop().stop()
    rig.workers.append(await rig.run("worker"))


async def redeploy(rig, tools, tenants=TENANTS):
    for replica in (rig.intake, rig.intervention, *rig.workers):
        await replica.stop()
    await rig.start(tools, tenants=tenants)


def last_told(world):
    return world.prompts[-1]["messages"][-1]["content"]


async def test_work_before_a_pause_inside_a_workflows_agent_is_not_repeated(rig, world):
    world.script(calls("tell"), calls("pay", cents=10), says("Done."))
    flow = """
        from handrail import Agent, End, State, Workflow
        flow = Workflow("flow", State)
        flow.step("work", Agent("clerk", tools=["tell", "pay"], input="Go."))
        flow.step("done", End("done"))
    """
    await rig.start(pay_and_tell(rig), python=flow)
    await rig.submit({}, "flow")
    await restart(rig)
    assert await rig.client().approve("t")
    assert ((await rig.at_rest()).outcome, world.called) == ("done", ["tell", "pay"])
    assert len(await rig.events("request_opened")) == 1


async def test_the_arguments_shown_run_and_a_second_click_settles_nothing(rig, world, asked):
    shown = await asked()
    world.script(*[calls("pay", cents=900)] * 2, says("Done."))
    await restart(rig)
    assert await rig.client().approve("t", request_id=shown.request_id)
    (second,) = (await rig.at_rest()).requests
    again = await rig.client().approve("t", request_id=shown.request_id)
    assert (again.reason, second.arguments) == ("no_open_request", {"cents": 900})
    assert (await rig.at_rest()).requests == [second]
    assert [request.body for request in world.requests] == [{"cents": 10}]


async def test_the_model_is_told_of_an_edit_and_cannot_revert_it(rig, world, asked):
    await asked()
    world.script(*[calls("pay", cents=10)] * 2, says("Done."))
    assert await rig.client().modify("t", {"cents": 7}, approve=True)
    (request,) = (await rig.at_rest()).requests
    assert 'A person (alice) changed this call\'s arguments to {"cents":7}' in last_told(world)
    assert (request.arguments, [r.body for r in world.requests]) == ({"cents": 10}, [{"cents": 7}])


@pytest.mark.parametrize("pay_first", [True, False])
async def test_rejecting_one_of_two_calls_leaves_each_a_result(rig, world, pay_first):
    pair = [calls("pay", cents=10), calls("tell")]
    world.script(both(*(pair if pay_first else pair[::-1])), says("Not paid."))
    await rig.start(pay_and_tell(rig))
    await rig.submit()
    assert await rig.client().reject("t", comment="too dear")
    assert ((await rig.at_rest()).output, world.called) == ("Not paid.", ["tell"])
    results = [m["content"] for m in world.prompts[-1]["messages"] if m["role"] == "tool"]
    assert ["alice rejected it: too dear" in r for r in results] == [pay_first, not pay_first]


async def test_an_approval_holds_on_another_process_for_a_task_with_context(rig, world):
    world.script(calls("pay", cents=10), says("Done."))
    await rig.start(pay_and_tell(rig))
    await rig.submit(context={"crm": {"tier": "gold"}})
    await rig.workers[0].stop()
    assert await rig.client().approve("t")
    await rig.spawn("worker")
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["pay"])
    assert len(await rig.events("request_opened")) == 1


async def test_an_approval_given_while_workers_and_broker_are_down_is_kept(world, tmp_path):
    world.script(calls("pay", cents=10), says("Done."))
    with real_servers(tmp_path / "servers") as servers:
        async with Rig(servers, world, tmp_path) as rig:
            await rig.start(pay_and_tell(rig))
            await rig.submit()
            await rig.workers[0].stop()
            await asyncio.to_thread(servers.rabbit.kill)
            assert await rig.client().approve("t")
            await asyncio.to_thread(servers.rabbit.start)
            await rig.run("worker")
            assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["pay"])


@pytest.mark.parametrize("worker_is_back", [True, False])
async def test_an_approval_after_the_deadline_does_not_count(rig, world, asked, worker_is_back):
    request = await asked(expires_in="1s")
    await rig.workers[0].stop()
    if worker_is_back:
        await rig.run("worker")
        await rig.reaches("aborted")
    await until(lambda: datetime.now(UTC) > request.expires_at + timedelta(milliseconds=100))
    assert (await rig.client().approve("t", request_id=request.request_id)).reason == "expired"
    await rig.run("worker")
    view = await rig.reaches("aborted")
    assert (view.error.reason, view.requests, world.called) == ("approval_expired", [], [])
    assert [e["request_id"] for e in await rig.events("request_expired")] == [request.request_id]


async def test_expiry_may_be_a_rejection_that_the_model_is_told_of(rig, world, asked):
    await asked(expires_in="500ms", on_expiry="reject")
    await rig.reaches("succeeded")
    assert "nobody approved it in time" in world.prompts[1]["messages"][-1]["content"]
    assert world.called == ["tell"]


async def test_expiry_may_escalate_and_aborts_at_the_last_tier(rig, world, asked):
    await asked(
        approvers=["desk"], escalate_to=["chiefs"], expires_in="500ms", on_expiry="escalate"
    )
    assert ((await rig.reaches("aborted")).error.reason, world.called) == ("approval_expired", [])
    tiers = [event["request"]["approvers"] for event in await rig.events("request_opened")]
    assert tiers == [["desk"], ["chiefs"]]


async def test_expiry_may_mean_waiting_on_for_a_late_answer(rig, world, asked):
    request = await asked(expires_in="200ms", on_expiry="wait")
    late = datetime.now(UTC) + timedelta(seconds=1)
    await until(lambda: datetime.now(UTC) > late)
    assert (request.expires_at, (await rig.at_rest()).requests, world.called) == (
        None,
        [request],
        [],
    )
    assert await rig.client().approve("t")
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["pay", "tell"])


@pytest.mark.parametrize(("approval", "seconds"), [({}, 300), ({"expires_in": "1w"}, 604_800)])
async def test_a_request_lasts_five_minutes_or_as_long_as_asked(rig, asked, approval, seconds):
    request = await asked(**approval)
    (opened,) = await rig.events("request_opened")
    assert round(request.expires_at.timestamp() * 1000) - opened["at"] == seconds * 1000
    await restart(rig)
    assert await rig.client("carol").approve("t")
    assert (await rig.at_rest()).status == "succeeded"


async def test_one_reminder_comes_before_expiry_and_the_request_stays_open(rig, asked):
    request = await asked(expires_in="60s", remind_before="59.5s")
    await until(lambda: rig.events("request_reminded"))
    assert await rig.client().approve("t", request_id=request.request_id)
    await rig.reaches("succeeded")
    opened, reminded = await rig.events("request_opened", "request_reminded")
    assert reminded["at"] >= opened["at"] + 500


@pytest.mark.parametrize(
    ("approvers", "refused", "entitled"),
    [
        ([], ["app"], "carol"),
        (["alice"], ["app", "bob"], "alice"),
        (["desk"], ["carol"], "bob"),
        (["alice", "chiefs"], ["bob"], "carol"),
        (["requester"], ["app", "alice"], "bob"),
    ],
)
async def test_only_the_approvers_decide(rig, world, asked, approvers, refused, entitled):
    await asked(requester="bob" if "requester" in approvers else None, approvers=approvers)
    for who in refused:
        for decision in ("approve", "reject"):
            assert (await rig.client(who).confirm("t", decision)).reason == "not_entitled"
        assert (
            await rig.client(who).modify("t", {"cents": 9}, approve=True)
        ).reason == "not_entitled"
    assert await rig.client(entitled).approve("t")
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["pay", "tell"])


async def test_a_requester_need_not_be_an_operator(rig, asked):
    await asked(requester="customer-7", approvers=["requester"])
    system = await rig.amqp()
    for impostor in (None, "customer-8", "requester", "alice"):
        verdict = await system.ask("interventions", APPROVE | {"approver_id": impostor})
        assert verdict["reason"] == "not_entitled"
    assert (await system.ask("interventions", APPROVE | {"approver_id": "customer-7"}))["applied"]
    assert (await rig.at_rest()).status == "succeeded"


@pytest.mark.parametrize(("second", "ran"), [("approve", ["pay", "tell"]), ("reject", ["tell"])])
async def test_two_required_approvers_are_two_people(rig, world, asked, second, ran):
    await asked(approvers=["desk"], required=2)
    assert await rig.client().approve("t")
    assert (await rig.client().approve("t")).reason == "already_approved"
    assert ((await rig.at_rest()).requests[0].approved_by, world.called) == (["alice"], [])
    assert await rig.client("bob").confirm("t", second)
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ran)


async def test_an_edit_voids_the_approvals_given_so_far(rig, world, asked):
    await asked(required=2)
    assert await rig.client().approve("t")
    assert await rig.client("bob").modify("t", {"cents": 900}, approve=True)
    (request,) = (await rig.at_rest()).requests
    assert (request.arguments, request.approved_by, world.called) == ({"cents": 900}, ["bob"], [])


async def test_escalation_climbs_the_tiers_and_survives_an_edit(rig, world, asked):
    await asked(approvers=["alice"], escalate_to=[["bob"], ["chiefs"]])
    for who in ("alice", "bob"):
        assert await rig.client(who).confirm("t", "escalate")
        await rig.at_rest()
    assert (await rig.client("carol").confirm("t", "escalate")).reason == "wrong_decision"
    assert await rig.client().modify("t", {"cents": 9})
    assert (await rig.at_rest()).requests[0].approvers == ["chiefs"]
    assert (await rig.client().approve("t")).reason == "not_entitled"
    assert await rig.client("carol").approve(
        "t", request_id=(await rig.at_rest()).requests[0].request_id
    )
    assert ((await rig.at_rest()).status, world.requests[0].body) == ("succeeded", {"cents": 9})


@pytest.mark.parametrize("later", [True, False, "the account is closed", {"allowed": False}])
async def test_the_guard_is_asked_again_after_approval(rig, world, asked, later):
    world.tools["is_due"] = lambda _: True
    await asked(guard="is_due")
    world.tools["is_due"] = lambda _: later
    assert await rig.client().approve("t")
    await rig.at_rest()
    assert world.called == ["is_due", "is_due", *["pay"] * (later is True), "tell"]
    assert world.requests[1].body == {"arguments": {"cents": 10}}
    told = world.prompts[1]["messages"][-1]["content"]
    assert ("the account is closed" in told) == isinstance(later, str)


@pytest.mark.parametrize(
    ("approvers", "desk"), [(["carol"], ["alice"]), (["desk"], ["carol"])], ids=["list", "group"]
)
async def test_approvers_come_from_the_current_configuration(rig, asked, approvers, desk):
    await asked(approvers=["desk"])
    await redeploy(
        rig, pay_and_tell(rig, approvers=approvers), {"acme": ACME | {"groups": {"desk": desk}}}
    )
    assert (await rig.client("alice").approve("t")).reason == "not_entitled"
    assert await rig.client("carol").approve("t")
    assert (await rig.at_rest()).status == "succeeded"


@pytest.mark.parametrize(
    "levels", [("write", "critical"), ("critical", "write"), ("read", "critical")]
)
async def test_the_stricter_of_the_snapshots_level_and_the_current_level_applies(
    rig, world, levels
):
    world.script(calls("pay", cents=10), says("Done."))
    await rig.start(pay_and_tell(rig, levels[0]), workers=0)
    await rig.client().submit("agent", "Go.", task_id="t")
    await redeploy(rig, pay_and_tell(rig, levels[1]))
    assert ([r.kind for r in (await rig.at_rest()).requests], world.called) == (["approval"], [])


WAIVABLE = """
    from handrail import Approval, End, Next, State, Workflow

    class Payment(State):
        cents: int
        small: bool = False

    flow = Workflow("flow", Payment, modifiable=["cents", "small"])
    flow.step("look", "look")
    flow.step("rule", lambda s: Next().set(small=True) if s.cents < 100 else Next())
    flow.step("sign", "tell", approval=Approval())
    flow.step("pay", "pay", approval=Approval(unless="small"))
    flow.step("done", End("paid"))
"""


@pytest.mark.parametrize(
    ("cents", "meddling", "waived"),
    [
        (10, None, True),
        (500, None, False),
        (500, "tool", False),
        (10, "skip", False),
        (500, {"small": True}, False),
        (10, {"cents": 500}, False),
    ],
)
async def test_only_a_rule_waives_an_approval(rig, world, cents, meddling, waived):
    world.tools["look"] = lambda _: {"state_updates": {"small": meddling == "tool"}}
    tools = pay_and_tell(rig) | rig.tool("look", "read", http={"envelope": True})
    await rig.start(tools, python=WAIVABLE, workers=0)
    await rig.client("app").submit("flow", {"cents": cents}, task_id="t")
    if meddling == "skip":
        assert await rig.client().override("t", target_step="rule")
    await rig.run("worker")
    await rig.at_rest()
    if isinstance(meddling, dict):
        assert await rig.client().modify("t", meddling, target_step="pay")
        await rig.at_rest()
    assert await rig.client().approve("t")
    view = await rig.at_rest()
    assert (view.status, "pay" in world.called) == ("succeeded" if waived else "waiting", waived)


async def test_a_card_shows_the_calls_arguments(rig, world):
    world.script(calls("pay", payee="{cents} & co", cents=10))
    parameters = {"properties": {"payee": {}, "cents": {}}}
    approval = {"card": "Pay {cents} to {payee}?"}
    await rig.start(rig.tool("pay", parameters=parameters, approval=approval))
    assert (await rig.submit()).requests[0].text == "Pay 10 to {cents} & co?"
