"""Tests who may skip, change, approve and answer.

`tests/core/test_authority.py` tries the same interventions in random order.
"""

import pytest
from aiohttp import web

from handrail.config import ConfigError
from support.rig import ACME, KEYS
from support.world import calls, says

WEB, RENEWED = "web-key-0123456789abcdef", "renewed-key-0123456789abcdef"
APP_KEYS = [{"key": key, "name": "app"} for key in (KEYS["app"], RENEWED)]
TENANTS = {"acme": ACME | {"api_keys": [*APP_KEYS, WEB], "groups": {"finance": ["alice", "bob"]}}}
CENTS = {"properties": {"cents": {"type": "integer"}}}
APPROVE = {"task_id": "t", "intervention_type": "confirm", "decision": "approve"}
FLOWS = """
    from pydantic import field_validator
    from handrail import Approval, Ask, End, Next, Sleep, State, Workflow

    class Claim(State):
        cents: int
        limit: int = 0
        small: bool = False
        total: int = 0
        note: str = ""
        receipt: str = ""

        @field_validator("receipt")
        @classmethod
        def _has_no_space(cls, text):
            assert " " not in text, "a receipt has no space"
            return text

    def weigh(s):
        return Next().set(small=s.cents <= s.limit)

    def route(s):
        return Next("add" if s.cents <= s.limit else "check")

    waivable = Workflow("waivable", Claim, modifiable=["limit"])
    waivable.step("limit", "look", into="limit")
    waivable.step("weigh", weigh)
    waivable.step("pay", "pay", approval=Approval(approvers=["finance"], unless="small"))
    waivable.step("done", End("paid"))

    routed = Workflow("routed", Claim, modifiable=["cents", "limit", "total", "note"])
    routed.step("limit", "look", into="limit")
    routed.step("route", route, to=["check", "add"])
    routed.step("check", "authorize")
    routed.step("add", lambda s: Next().set(total=s.cents + 1))
    routed.step("pay", "pay", args={"cents": "total"}, into="receipt")
    routed.step("done", End("paid"))

    asking = Workflow("asking", Claim)
    asking.step("first", Ask("Why?"), into="note")
    asking.step("second", Ask("Sure?"), into="note")
    asking.step("third", Ask("Really?", answerers=["finance"]), into="note")
    asking.step("done", End("asked"))
"""


@pytest.fixture
def start(rig, world):
    world.tools |= {"look": lambda _: 100, "pay": lambda _: "R-1"}

    async def start(workers=1, **approval):
        approval = {"approvers": ["finance"], **approval}
        tools = rig.tool("look", "read") | rig.tool("pay", parameters=CENTS, timeout="100ms")
        tools |= rig.tool("authorize", parameters=CENTS, approval=approval, undo="release")
        await rig.start(tools, python=FLOWS, tenants=TENANTS, workers=workers)

    return start


async def queue(rig, flow, cents):
    await rig.client("app").submit(flow, {"cents": cents}, task_id="t")


async def approve(rig, who="alice"):
    (request,) = (await rig.at_rest()).requests
    assert await rig.client(who).approve("t", request_id=request.request_id)
    return request


def paid(world):
    return [request.body["cents"] for request in world.requests_to("pay")]


@pytest.mark.parametrize(
    ("who", "asks"), [("carol", "carol skipped limit and set limit to 9000000."), ("alice", None)]
)
async def test_a_waiver_counts_only_if_nobody_else_touched_the_task(rig, world, start, who, asks):
    await start(workers=0)
    await queue(rig, "waivable", 9_000_000)
    assert await rig.client(who).override("t", 9_000_000, target_step="limit")
    await rig.run("worker")
    view = await rig.at_rest()
    assert [request.text.splitlines()[0] for request in view.requests] == [asks] * bool(asks)
    assert paid(world) == ([] if asks else [9_000_000])


async def test_a_change_still_needs_approval_after_a_fork(rig, world, start):
    await start(workers=0)
    await queue(rig, "waivable", 5000)
    carol = rig.client("carol")
    assert await carol.modify("t", {"limit": 9000}, target_step="weigh")
    assert await carol.abort("t")
    fork = await carol.fork("t")
    await rig.run("worker")
    (request,) = (await rig.at_rest(fork.task_id)).requests
    told = "carol changed limit from 100 to 9000.\nSo small does not waive this approval."
    assert (request.text, paid(world)) == (told, [])


async def test_skipping_an_approval_step_takes_as_many_approvers_as_it_requires(rig, world, start):
    await start(required=2)
    await rig.submit({"cents": 500}, "routed")
    assert (await rig.client("carol").override("t")).reason == "not_entitled"
    assert "More approvers" in (await rig.client("alice").override("t")).detail
    assert (await rig.client("alice").override("t")).reason == "already_approved"
    assert ((await rig.at_rest()).step, paid(world)) == ("check", [])
    assert await rig.client("bob").override("t")
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["look", "pay"])


async def test_only_approvers_skip_an_agents_call_that_needs_approval_or_its_step(
    rig, world, start
):
    world.script(calls("authorize", cents=5), says("Done."))
    await start()
    await rig.submit()
    for target in (None, "authorize", "agent"):
        verdict = await rig.client("carol").override("t", "Paid.", target_step=target)
        assert verdict.reason == "not_entitled"
    assert await rig.client("bob").override("t", "Paid by hand.")
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", [])


async def test_only_its_approvers_jump_over_an_approval_step(rig, start):
    await start(workers=0)
    await queue(rig, "routed", 500)
    carol = rig.client("carol")
    assert (
        await carol.override("t", target_step="route", next_step="add")
    ).reason == "not_entitled"
    assert await carol.override("t", target_step="route", next_step="check")


async def test_a_skip_is_cancelled_if_someone_else_changes_the_task_before_it(rig, world, start):
    await start(workers=0)
    await queue(rig, "routed", 500)
    assert await rig.client("alice").override("t", target_step="check")
    assert await rig.client("carol").modify("t", {"cents": 900}, target_step="route")
    await rig.run("worker")
    (request,) = (await rig.at_rest()).requests
    assert (request.tool, request.arguments) == ("authorize", {"cents": 900})
    assert "alice had skipped check" in request.text


@pytest.mark.parametrize(
    ("step", "change", "cents"), [("add", {"cents": 900}, 901), ("pay", {"total": 900}, 900)]
)
async def test_changing_an_approved_value_later_asks_again(rig, world, start, step, change, cents):
    await start()
    await rig.submit({"cents": 500}, "routed")
    assert await rig.client("carol").modify("t", change, target_step=step)
    assert (await approve(rig)).arguments == {"cents": 500}
    (again,) = (await rig.at_rest()).requests
    assert (again.tool, again.arguments, again.approvers) == ("pay", {"cents": cents}, ["finance"])
    assert again.text.startswith("carol changed") and paid(world) == []
    assert (await rig.client("carol").override("t")).reason == "not_entitled"
    await approve(rig, "bob")
    assert ((await rig.at_rest()).status, paid(world)) == ("succeeded", [cents])


@pytest.mark.parametrize(("who", "change"), [("carol", {"note": "Urgent."}), ("bob", {"cents": 7})])
async def test_other_later_changes_ask_nobody(rig, start, who, change):
    await start()
    await rig.submit({"cents": 500}, "routed")
    assert await rig.client(who).modify("t", change, target_step="add")
    await approve(rig)
    assert (await rig.at_rest()).status == "succeeded"


async def test_steering_a_rule_past_an_approval_asks_its_approvers(rig, world, start):
    await start(workers=0)
    await queue(rig, "routed", 500)
    assert await rig.client("carol").modify("t", {"limit": 900}, target_step="route")
    await rig.run("worker")
    (request,) = (await rig.at_rest()).requests
    assert (request.tool, request.approvers, paid(world)) == ("pay", ["finance"], [])


async def test_changing_an_approved_value_in_an_agents_next_call_asks_again(rig, world, start):
    world.script(calls("authorize", cents=5), calls("pay", cents=5), says("Done."))
    await start()
    world.tools["pay"] = lambda _: web.Response(status=429, headers={"Retry-After": "60"})
    await rig.submit()
    await approve(rig)
    await rig.parked(1)
    assert await rig.client("carol").modify("t", {"cents": 900})
    (request,) = (await rig.at_rest()).requests
    assert (request.arguments, request.approvers, paid(world)) == ({"cents": 900}, ["finance"], [5])


@pytest.mark.parametrize(
    ("submitter", "requester"), [("alice", None), ("alice", "someone else"), ("app", "Alice")]
)
async def test_nobody_approves_their_own_task(rig, world, start, submitter, requester):
    await start()
    await rig.client(submitter).submit(
        "routed", {"cents": 500}, task_id="t", requester=requester, wait=30
    )
    alice = rig.client("alice")
    for verdict in (
        await alice.approve("t"),
        await alice.override("t"),
        await alice.modify("t", {"cents": 501}, approve=True),
    ):
        assert (verdict.reason, "alice's own" in verdict.detail) == ("not_entitled", True)
    assert await rig.client("bob").approve("t")


async def test_an_approval_that_lists_the_requester_lets_them_approve(rig, start):
    await start(approvers=["requester"])
    await rig.client().submit("routed", {"cents": 500}, task_id="t", wait=30)
    assert await rig.client().approve("t")


async def test_an_approval_without_request_id_counts_only_if_it_is_unambiguous(rig, world, start):
    await start()
    await rig.submit({"cents": 500}, "routed")
    assert await rig.client("carol").modify("t", {"cents": 900})
    await rig.at_rest()
    system = await rig.amqp()
    assert (await system.ask("interventions", APPROVE | {"approver_id": "bob"}))[
        "reason"
    ] == "ambiguous_request"
    assert (await rig.client("bob").approve("t")).reason == "ambiguous_request"
    await rig.client("bob").get("t")
    assert await rig.client("bob").approve("t")


async def answer(rig, who="app", **body):
    return (
        await rig.request("POST", "/v1/tasks/t/answers", who, json={"answer": "yes"} | body)
    ).json()


async def test_an_answer_that_came_too_early_counts_when_it_is_sent_again(rig, start):
    await start(workers=0)
    await queue(rig, "asking", 1)
    assert (await answer(rig))["reason"] == "no_open_request"
    await rig.run("worker")
    await rig.at_rest()
    assert await answer(rig) == {"applied": True}
    assert (await rig.at_rest()).step == "second"


@pytest.mark.parametrize("ids", [{}, {"intervention_id": "another"}])
async def test_the_same_answer_counts_again_only_once_the_next_question_was_read(rig, start, ids):
    await start()
    await rig.submit({"cents": 1}, "asking")
    assert await answer(rig) == {"applied": True}
    assert (await rig.at_rest()).step == "second"
    assert (await answer(rig, **{name: f"{id} copy" for name, id in ids.items()}))[
        "reason"
    ] == "ambiguous_request"
    await rig.client("app").get("t")
    assert await answer(rig, **ids) == {"applied": True}
    assert (await rig.at_rest()).step == "third"


async def test_a_question_names_who_may_answer(rig, start):
    await start()
    (request,) = (await rig.submit({"cents": 1}, "asking")).requests
    assert request.approvers == ["submitter", "requester", "any operator"]
    assert (await answer(rig, WEB))["reason"] == "not_entitled"
    assert (await answer(rig, RENEWED))["applied"]
    for who, applied in [("carol", True), ("carol", False), ("app", False), ("bob", True)]:
        (request,) = (await rig.at_rest()).requests
        assert (await answer(rig, who, request_id=request.request_id))["applied"] == applied


async def test_a_typed_result_is_checked_while_its_request_is_open(rig, world, start):
    await start()
    world.tools["pay"] = lambda request: request.drop()
    await rig.submit({"cents": 5}, "routed")
    for wrong in (20270102001, "R 1"):
        assert (await rig.client().confirm("t", "happened", result=wrong)).reason == "invalid"
    assert await rig.client().confirm("t", "happened", result="20270102001")
    assert ((await rig.at_rest()).status, paid(world)) == ("succeeded", [6])


def test_a_waiver_on_a_standalone_agents_tool_is_refused_at_load(rig):
    with pytest.raises(ConfigError, match="only a workflow's rule can set that flag"):
        rig.configure(rig.tool("pay", approval={"unless": "small"}))
