"""Tests interventions that revise an earlier decision, and misspellings of `dry_run`."""

import pytest
from aiohttp import web

from support.rig import KEYS
from support.world import calls, says

SHIPPING = """
from handrail import End, State, Workflow

class Order(State):
    cents: int

order = Workflow("order", Order, modifiable=["cents"])
order.step("hold", "hold")
order.step("ship", "ship")
order.step("done", End("shipped"))
"""
CENTS = {"type": "object", "properties": {"cents": {"type": "integer"}}}


@pytest.fixture
async def order(rig):
    hold = rig.tool("hold", parameters=CENTS, undo="release", timeout="100ms")
    await rig.start(hold | rig.tool("ship", "critical", parameters=CENTS), python=SHIPPING)
    await rig.submit({"cents": 900}, "order")


async def post(rig, service, path, body):
    headers = {"Authorization": f"Bearer {KEYS['alice']}"}
    return (
        await rig.http.post(f"{rig.urls[service]}/v1/{path}", json=body, headers=headers)
    ).json()


async def modify(rig, **fields):
    body = {"intervention_type": "modify", **fields}
    return await post(rig, "intervention", "tasks/t/interventions", body)


async def asked_for(rig):
    return (await rig.at_rest()).requests[0].arguments["cents"]


async def test_the_last_value_given_for_a_field_wins(rig, world, order):
    assert await rig.client().modify("t", {"cents": 800}, target_step="ship")
    assert await asked_for(rig) == 800
    assert await rig.client().modify("t", {"cents": 700}, target_step="hold")
    assert await asked_for(rig) == 700
    assert [request.body["cents"] for request in world.requests_to("hold")] == [900, 700]


async def test_a_change_back_with_no_id_is_not_taken_for_a_resend(rig, order):
    verdicts = [await modify(rig, new_params={"cents": cents}) for cents in (1, 2, 2, 1)]
    assert [verdict.get("reason") for verdict in verdicts] == [None, None, None, "id_reused"]
    assert await asked_for(rig) == 2


@pytest.mark.parametrize("fields", [{"params": {"cents": 1}}, {"new_params": {}}])
async def test_a_modify_that_changes_nothing_approves_nothing(rig, order, fields):
    verdict = await modify(rig, decision="approve", **fields)
    assert (verdict["reason"], "new_params" in verdict["detail"]) == ("invalid", True)
    assert await asked_for(rig) == 900


async def test_an_undo_of_unknown_outcome_can_be_skipped(rig, world, order):
    world.tools["release"] = lambda _: web.Response(status=500)
    assert await rig.client().abort("t")
    assert "the undo of hold" in (await rig.at_rest()).requests[0].text
    assert await rig.client().override("t")
    assert [left.why for left in (await rig.at_rest()).not_undone] == ["alice skipped its undo"]


async def test_another_spelling_of_dry_run_performs_no_write(rig, world):
    world.script(calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay"))
    task = {"Agent": "agent", "input": "Go.", "taskId": "t", "dryrun": True}
    view = await post(rig, "intake", "tasks?wait=30", task)
    assert (view["task_id"], view["status"], world.called) == ("t", "succeeded", [])
