"""Tests weights between tenants, priorities within one, delayed starts and `max_queued`."""

from datetime import UTC, datetime, timedelta

import pytest

from support.rig import ACME
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

TASK = {"agent": "agent", "input": "Go."}


def started(world):
    return [prompt["messages"][1]["content"] for prompt in world.prompts]


async def test_tenants_share_the_workers_by_weight(rig, world):
    tenants = {"big": {"api_keys": ["big"], "weight": 3}, "small": {"api_keys": ["small"]}}
    await rig.start(tenants=tenants, workers=0)
    for name in tenants:
        await rig.enqueue([f"{name}{number}" for number in range(16)], name)
    await rig.run("worker", concurrency=1)
    await rig.all_succeed(16, "small")
    assert sum(name.startswith("big") for name in started(world)[:16]) == 12


@pytest.mark.parametrize("quiet", ["aardvark", "zebra"])
async def test_a_quiet_tenant_gets_the_next_free_slot(rig, world, quiet):
    world.script(calls("work"), says("Done."))
    release = world.hold("work")
    tenants = {"acme": ACME | {"weight": 10}, quiet: {"api_keys": [quiet]}}
    await rig.start(rig.tool("work"), tenants=tenants, workers=0)
    await rig.enqueue(range(4))
    await rig.run("worker", concurrency=1)
    await until(lambda: world.requests)
    await rig.enqueue([quiet], quiet)
    release.set()
    await rig.all_succeed(4)
    assert [request.task_id for request in world.requests] == ["0", quiet, "1", "2", "3"]


async def test_within_a_tenant_priority_comes_before_age(rig, world):
    await rig.start(workers=0)
    for name, priority in [("e", -9), ("c", 0), ("a", 9), ("d", 0), ("b", 9)]:
        await rig.enqueue(name, priority=priority)
    await rig.run("worker", concurrency=1)
    await rig.all_succeed(5)
    assert started(world) == list("abcde")


async def test_a_task_waits_for_its_start_time_without_a_slot(rig, world):
    await rig.start(tenants={"acme": ACME | {"max_running": 1}})
    now = datetime.now(UTC).replace(microsecond=0)
    await rig.enqueue(["tomorrow"], start_at=now + timedelta(days=1))
    wait = (await rig.parked(1))[0].waiting_for
    assert (wait.reason, wait.until) == ("its start time", now + timedelta(days=1))

    soon = await rig.submit("soon", start_at=now + timedelta(seconds=1))
    assert soon.finished_at >= now + timedelta(seconds=1)
    assert started(world) == ["soon"]


@pytest.mark.parametrize(
    "field", [{"start_at": "9999-12-31T23:59:59-10:00"}, {"start_at": "soon"}, {"priority": 10}]
)
async def test_an_impossible_schedule_is_refused(rig, field):
    await rig.start(workers=0)
    reply = await rig.request("POST", "/v1/tasks", json=TASK | field)
    assert (reply.status_code, reply.json()["detail"].split(":")[0]) == (422, *field)


async def test_intake_refuses_tasks_past_max_queued(rig):
    acme = ACME | {"max_queued": 2, "amqp_users": ["shop"]}
    await rig.start(tenants={"acme": acme, "other": {"api_keys": ["other"]}}, workers=0)
    await rig.enqueue("abb")  # The second "b" is a resend, which is never refused.
    await rig.enqueue("abc", "other")
    full = await rig.request("POST", "/v1/tasks", json=TASK)
    assert (full.status_code, full.json()["reason"]) == (429, "queue_full")
    caller = await rig.amqp("shop")
    assert (await caller.ask("tasks", TASK | {"tenant": "acme"}))["error"]["reason"] == "queue_full"
    assert await caller.rejected()

    await rig.run("worker")
    await rig.all_succeed(2)
    assert (await rig.submit()).status == "succeeded"


async def test_tasks_behind_a_quota_count_as_queued(rig):
    await rig.start(tenants={"acme": ACME | {"max_queued": 2, "quotas": {"default": "1/hour"}}})
    await rig.submit()
    await rig.enqueue("ab")
    await rig.parked(2)
    assert (await rig.request("POST", "/v1/tasks", json=TASK)).status_code == 429
    await rig.client().abort("a")
    assert (await rig.request("POST", "/v1/tasks", json=TASK)).status_code == 202
