"""Tests the statistics about the fleet that the console and Prometheus get."""

import pytest
from aiohttp import web

from handrail.intervention.admin.overview import overview
from support.rig import ACME
from support.waiting import until
from support.world import calls, says


async def seen(rig, ready=lambda _: True, tenant="acme"):
    async def once_ready():
        shown = await overview(rig.apps[0], tenant)
        return ready(shown) and shown

    return await until(once_ready)


async def test_a_tenant_sees_its_own_health_costs_and_limits(rig, world):
    world.script(calls("look"), calls("pay"), says("Done."))
    world.tools["look"] = lambda _: web.Response(status=503)
    look = rig.tool("look", "read", retries=0, breaker={"above": 0, "pause": "1h"})
    limits = {"quotas": {"pay": "10/hour"}, "budgets": [{"per": "3650d", "cost": 5}]}
    tenants = {"acme": ACME | limits, "other": {"api_keys": ["other"]}}
    await rig.start(look | rig.tool("pay", "critical", cost=0.25), tenants=tenants)
    await rig.submit()
    assert (await seen(rig)).backlog.open_requests == 1
    await rig.client().approve("t")
    await rig.reaches("succeeded")

    def is_complete(shown):
        hour, called = shown.last_hour, sum(row.calls for row in shown.spend_today)
        return hour.steps == called == 5 and hour.interventions_per_1000

    mine, theirs = await seen(rig, is_complete), await seen(rig, tenant="other")

    hour = mine.last_hour
    assert (hour.step_success, hour.drift, hour.interventions_per_1000) == (0.8, 0, 1000)
    assert sum(minute.steps for minute in mine.minutes) == 5
    assert [(s.name, s.calls, s.cost) for s in mine.spend_30_days] == [
        ("pay", 1, 0.25),
        ("default", 3, 0),
        ("look", 1, 0),
    ]
    assert [(q.name, q.used, q.limit) for q in mine.quotas] == [("pay", 1, 10)]
    assert [(b.used, b.limit) for b in mine.budgets] == [(0.25, 5)]
    assert [(b.name, b.state) for b in mine.breakers] == [("look", "open")]
    assert (theirs.spend_today, theirs.breakers, theirs.last_hour.step_success) == ([], [], None)


RULES = """
    from handrail import End, Next, State, Workflow

    class Order(State):
        n: int

    flow = Workflow("rules", Order)
    for n in range(20):
        flow.step(f"rule{n}", lambda order: Next())
    flow.step("look", "look")
    flow.step("done", End("done"))
"""


async def test_rules_are_not_steps(rig, world):
    world.tools["look"] = lambda _: web.Response(status=400)
    await rig.start(rig.tool("look", "read"), python=RULES)
    sample = 'handrail_steps_total{kind="tool",result="succeeded"}'
    before = await rig.metric(rig.workers[0], sample)
    assert (await rig.submit({"n": 1}, "rules")).status == "failed"

    hour = (await seen(rig, lambda shown: shown.last_hour.step_success not in (None, 1))).last_hour
    assert (hour.steps, hour.step_success) == (1, 0)
    assert await rig.metric(rig.workers[0], sample) == before


async def test_an_intervention_in_a_running_task_can_show_as_drift(rig, world):
    world.script(calls("pay"), says("Done."))
    release = world.hold("pay")
    await rig.start(rig.tool("pay"))
    await rig.enqueue(["t"])
    await until(lambda: world.requests)
    await rig.client().abort("t")
    release.set()
    await rig.reaches("aborted")

    assert 0 < (await seen(rig, lambda shown: shown.last_hour.drift)).last_hour.drift < 1


async def test_workers_are_listed_until_they_stop(rig):
    await rig.start(workers=2)
    await seen(rig, lambda shown: len(shown.workers) == 2)
    assert await rig.metric(rig.intake, "handrail_capacity") == 200

    await rig.workers[0].stop()

    assert len((await seen(rig)).workers) == 1


@pytest.mark.parametrize(("cap", "demand"), [({}, 5), ({"max_running": 2}, 2)])
async def test_demand_counts_only_what_more_workers_could_run(rig, cap, demand):
    await rig.start(workers=0, tenants={"acme": ACME | cap})
    await rig.enqueue(range(5))

    for replica in (rig.intake, rig.intervention):
        assert await rig.metric(replica, "handrail_demand") == demand
