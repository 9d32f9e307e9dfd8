"""Tests that quotas hold across the fleet, and that waiting for one costs no slot or retry."""

import asyncio
import random
from datetime import timedelta

import pytest

from support.rig import ACME
from support.waiting import until
from support.world import both, calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")


def limited(**quotas):
    return {"acme": ACME | {"quotas": quotas}, "other": {"api_keys": ["other"]}}


@pytest.fixture
def start(rig, world):
    async def with_quota(quota, workers=1, **settings):
        world.script(calls("work"), says("Done."))
        tools = rig.tool("work", **settings)
        await rig.start(tools, tenants=limited(work=quota), workers=workers)
        return tools

    return with_quota


async def test_a_rate_holds_across_workers_and_waiting_spends_no_retry(rig, world, start):
    tools = await start("3/hour", workers=2, retries=0)
    await rig.enqueue(range(10))
    waiting = await rig.parked(7)
    await until(lambda: len(world.requests) == 3)
    assert {view.waiting_for.reason for view in waiting} == {"the rate quota of work"}
    hours = [(view.waiting_for.until - view.created_at) / timedelta(hours=1) for view in waiting]
    assert round(min(hours)) == 1

    await rig.reconfigure(tools, tenants=limited(work="10/hour"))
    await rig.all_succeed(10)
    assert len(world.requests) == 10
    started = await rig.events("call_started", "call_failed", task_id=waiting[-1].task_id)
    assert [event["attempt"] for event in started] == [1]


async def test_the_estimated_wait_counts_the_tasks_ahead(rig, start):
    await start("1/hour")
    await rig.submit()
    for count in (1, 2, 3):
        await rig.enqueue([count])
        last = (await rig.parked(count))[-1]
        assert round((last.waiting_for.until - last.created_at) / timedelta(hours=1)) == count


async def test_a_rate_lets_tasks_through_as_its_window_moves(rig, world, start):
    await start("2/200ms")
    await rig.enqueue(range(8))
    await rig.all_succeed(8)
    assert len(world.requests) == 8


async def test_a_throttled_backlog_holds_up_no_other_tenant(rig, world, start):
    await start("1/hour", workers=0)
    await asyncio.gather(*(rig.enqueue(range(n, 1000, 20)) for n in range(20)))
    await rig.enqueue(["quiet"], "other")
    worker = await rig.run("worker", concurrency=1)

    assert (await rig.client("other").get("quiet", wait=30)).status == "succeeded"
    await worker.stop()
    assert "quiet" in [prompt["messages"][1]["content"] for prompt in world.prompts[:3]]
    assert len(world.requests) <= 2


async def test_a_wait_queue_wakes_by_priority_then_in_order_and_one_at_a_time(rig, world, start):
    release = world.hold("work")
    await start({"concurrency": 1}, workers=2)
    await rig.enqueue(["first"])
    await until(lambda: world.requests)
    for count, (name, priority) in enumerate([("low", -1), ("a", 0), ("b", 0), ("high", 1)], 1):
        await rig.enqueue([name], priority=priority)
        waiting = await rig.parked(count)
    assert {view.waiting_for.reason for view in waiting} == {"the concurrency quota of work"}
    turned_back = 'handrail_throttled_total{why="concurrency"}'
    before = await rig.metric(rig.workers[0], turned_back)

    release.set()
    await rig.all_succeed(5)
    assert [request.task_id for request in world.requests] == ["first", "high", "a", "b", "low"]
    assert await rig.metric(rig.workers[0], turned_back) == before


async def test_concurrency_holds_for_parallel_reads_across_workers(rig, world, start):
    release, inside, peaks = asyncio.Event(), set(), []

    async def work(request):
        inside.add(id(request))
        peaks.append(len(inside))
        await release.wait()
        inside.remove(id(request))

    await start({"concurrency": 3}, workers=2, level="read")
    world.tools["work"] = work
    world.script(both(calls("work", n=1), calls("work", n=2)), says("Done."))
    await rig.enqueue(range(12))
    await until(lambda: len(inside) == 3)
    await until(lambda: len(world.prompts) == 12)
    release.set()
    await rig.all_succeed(12)
    assert (len(peaks), max(peaks)) == (24, 3)


async def test_a_model_has_a_quota_too(rig, world):
    await rig.start(tenants=limited(default="2/hour"))
    await rig.enqueue(range(3))
    assert (await rig.parked(1))[0].waiting_for.reason == "the rate quota of default"
    await until(lambda: len(world.prompts) == 2)


async def test_an_undo_waits_for_no_quota(rig, world, start):
    await start("1/hour", undo="unwork")
    world.script(calls("work", n=1), calls("work", n=2), says("Done."))
    await rig.enqueue("t")
    await rig.parked(1)
    await rig.client().abort("t")
    await rig.reaches("aborted")
    assert world.called == ["work", "unwork"]


async def test_a_refresh_of_the_cache_keeps_its_slot(rig, world, start):
    await start({"concurrency": 1}, level="read", cache={"fresh": "1ms", "stale": "1h"})
    await rig.submit()
    release = world.hold("work")
    await rig.enqueue(["refresher"])
    await until(lambda: len(world.requests) == 2)
    assert (await rig.submit(task_id="served")).status == "succeeded"

    world.script(calls("work", other=1), says("Done."))
    await rig.enqueue(["uncached"])
    await rig.parked(1)
    release.set()
    await rig.all_succeed(4)


async def test_kills_and_aborts_at_random_moments_leak_nothing(rig, world):
    async def work(request):
        await asyncio.sleep(dice.random() / 10)
        if request.task_id == "last":  # This ensures that a kill interrupts at least one call.
            await all_killed.wait()

    dice, rig.lease, all_killed = random.Random(1), "1s", asyncio.Event()
    world.script(calls("work"), says("Done."))
    world.tools["work"] = work
    limits = {"quotas": {"work": {"concurrency": 2}}, "budgets": [{"cost": 999, "per": "week"}]}
    tenants = {"acme": ACME | limits | {"max_running": 6}}
    await rig.start(rig.tool("work", "read", cost=1), tenants=tenants, workers=0)
    doomed = await asyncio.gather(rig.spawn("worker"), rig.spawn("worker"))
    await rig.enqueue([*range(60), "last"])
    for worker in doomed:
        for name in dice.sample(range(60), 12):
            await asyncio.sleep(dice.random() / 50)
            await rig.client().abort(str(name))
        await until(lambda: rig.stored.keys("holders:*:work"))
        worker.process.kill()
    all_killed.set()
    await rig.run("worker")
    for name in (*range(60), "last"):
        assert (await rig.at_rest(str(name))).status in ("succeeded", "aborted")
    assert await rig.stored.keys("hold*") == []

    release, before = world.hold("work"), len(world.requests)
    await rig.enqueue("abc")
    await rig.parked(1)
    await until(lambda: len(world.requests) == before + 2)
    release.set()
    assert {(await rig.at_rest(name)).status for name in "abc"} == {"succeeded"}
