"""Tests the main path: a task is submitted, a person approves its call, and a result comes back."""

import pytest

from support.world import calls, says


@pytest.fixture
async def printer(rig, world):
    world.script(
        calls("check", printer_id="PRN-001"),
        calls("restart", printer_id="PRN-001"),
        says("It is back."),
    )
    restart = rig.tool("restart", "critical", approval={"approvers": ["alice"]})
    await rig.start(rig.tool("check", "read") | restart)


async def test_a_task_is_approved_and_finishes_over_http(rig, world, printer):
    view = await rig.submit("PRN-001 will not connect")
    (request,) = view.requests
    assert (view.status, request.kind, request.tool) == ("waiting", "approval", "restart")
    assert request.arguments == {"printer_id": "PRN-001"}
    assert world.called == ["check"]

    assert await rig.client("alice").approve("t", request_id=request.request_id)

    view = await rig.at_rest()
    assert (view.status, view.output, view.error) == ("succeeded", "It is back.", None)
    assert world.called == ["check", "restart"]
    assert [bool(request.key) for request in world.requests] == [False, True]
    assert [event async for event in rig.client().watch("t")] == await rig.events()


async def test_a_task_is_approved_and_finishes_over_amqp(rig, world, printer):
    caller = await rig.amqp()
    news = await caller.subscribe("acme.agent.*")
    task = {"task_id": "ticket-42", "tenant": "acme", "agent": "agent", "input": "PRN-001 is down"}
    await caller.send("tasks", task, correlation_id="c1")

    waiting = await caller.take(news)
    assert waiting.routing_key == "acme.agent.waiting"
    approver = await rig.amqp()
    approval = {"intervention_type": "confirm", "decision": "approve", "approver_id": "alice"}
    assert await approver.ask("interventions", approval | {"agent_id": "ticket-42"}) == {
        "applied": True
    }

    result, announced = await caller.take(), await caller.take(news)
    assert (result.correlation_id, announced.routing_key) == ("c1", "acme.agent.succeeded")
    assert result.body == announced.body
    assert b'"output":"It is back."' in result.body
    assert world.called == ["check", "restart"]
