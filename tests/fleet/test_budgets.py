"""Tests that tokens and cost are reserved before a call, and corrected after it."""

import asyncio

import pytest
from aiohttp import web

from support.rig import ACME
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

LONG = "3650d"  # This period is too long to end during a test.


def budgeted(**budget):
    return {"acme": ACME | {"budgets": [{"per": LONG, **budget}]}, "other": {"api_keys": ["other"]}}


def using(tokens, reply):
    choice = {"message": {"role": "assistant", **reply}, "finish_reason": "stop"}
    usage = {"prompt_tokens": tokens // 2, "completion_tokens": tokens // 2}
    return web.json_response({"choices": [choice], "usage": usage})


async def used(rig):
    (key,) = await rig.stored.keys("budget:*")
    return int(await rig.redis.hget(key, "used"))


async def test_simultaneous_calls_cannot_share_the_same_tokens(rig, world, caplog):
    release = asyncio.Event()

    async def model(_):
        await release.wait()
        return using(1000, says("Done."))

    world.model = model
    await rig.start(model={"max_tokens": 1000}, tenants=budgeted(tokens=2000), workers=2)
    await asyncio.gather(*(rig.enqueue([n]) for n in range(20)))
    assert "reserved" in (await rig.parked(18))[0].waiting_for.reason
    release.set()
    await until(lambda: "budget of tokens is spent" in caplog.text)

    await rig.enqueue(["late"])
    wait = (await rig.reaches("waiting", task_id="late")).waiting_for
    assert (wait.reason, bool(wait.until)) == ("the tenant's next token budget", True)
    assert (len(world.prompts), await used(rig)) == (2, 2000)
    assert (await rig.client("other").submit("agent", "Go.", wait=30)).status == "succeeded"
    alerts = [r.tenant for r in caplog.records if getattr(r, "event", "") == "budget_spent"]
    assert alerts == ["acme"]

    await rig.reconfigure(model={"max_tokens": 1000}, tenants=budgeted(tokens=99_000))
    await rig.all_succeed(21)


async def test_what_a_call_did_not_use_goes_back(rig, world):
    world.model = lambda _: using(10, says("Done."))
    await rig.start(tenants=budgeted(tokens=1000), workers=2)
    await rig.enqueue(range(10))
    await rig.all_succeed(10)
    assert await used(rig) == 100


async def test_a_failed_call_gives_its_reservation_back(rig, world):
    world.model = lambda _: web.json_response({"error": "no"}, status=401)
    await rig.start(tenants=budgeted(tokens=100))
    assert [(await rig.submit(task_id=name)).status for name in "ab"] == ["failed"] * 2
    assert (len(world.prompts), await used(rig)) == (2, 0)


async def test_a_spent_budget_can_fail_tasks_even_those_in_its_wait_queue(rig, world):
    release = asyncio.Event()

    async def model(_):
        await release.wait()
        return using(100, says("Done."))

    world.model = model
    await rig.start(tenants=budgeted(tokens=100, on_spent="fail"))
    await rig.enqueue("ab")
    await rig.parked(1)
    release.set()
    assert "budget of tokens is spent" in (await rig.at_rest("b")).error.detail
    assert ((await rig.at_rest("a")).status, len(world.prompts)) == ("succeeded", 1)


async def test_read_only_goes_on_reading_and_refuses_writes(rig, world):
    world.script(calls("pay", n=1), calls("pay", n=2), calls("look"), says("Done."))
    tools = rig.tool("pay", cost=2) | rig.tool("look", "read", cost=0.5)
    await rig.start(tools, tenants=budgeted(cost=2, on_spent="read_only"))
    assert (await rig.submit()).status == "succeeded"
    assert (world.called, await used(rig)) == (["pay", "look"], 2_500_000)
    assert "budget of cost is spent" in world.prompts[2]["messages"][-1]["content"]


async def test_a_model_costs_its_price(rig, world):
    world.model = lambda _: using(2000, says("Done."))
    await rig.start(model={"price": {"input": 1000, "output": 3000}}, tenants=budgeted(cost=3))
    await rig.submit()
    await rig.enqueue(["next"])
    assert (await rig.parked(1))[0].waiting_for.reason == "the tenant's next cost budget"
    assert await used(rig) == 4_000_000


async def test_the_next_period_brings_a_new_budget(rig, world):
    world.model = lambda _: using(100, says("Done."))
    await rig.start(tenants=budgeted(tokens=100))
    await rig.submit(task_id="first")
    await rig.enqueue(["second", "third"])
    await rig.parked(2)
    assert len(world.prompts) == 1

    await rig.stored.begin_next_budget_period()
    await rig.reaches("succeeded", task_id="second")
    (third,) = await rig.parked(1)
    assert (third.task_id, len(world.prompts), await used(rig)) == ("third", 2, 100)


@pytest.mark.parametrize("limits", [{"cost": 2}, {"tokens": 2000}])
async def test_a_task_has_a_budget_of_its_own(rig, world, limits):
    world.model = lambda _: using(1000, calls("look", n=len(world.prompts)))
    price = {"input": 1000, "output": 1000}
    agent = {"limits": limits, "on_stop": "fail"}
    await rig.start(rig.tool("look", "read"), model={"price": price}, agent=agent)
    view = await rig.submit()
    assert (view.status, len(world.prompts)) == ("failed", 2)


async def test_refreshing_a_stale_result_is_charged_however_long_it_takes(rig, world):
    async def slowly(_):
        await asyncio.sleep(0.5)  # A task that did not wait for the refresh would end meanwhile.
        return {}

    async def both_are_charged():
        return await used(rig) == 2_000_000

    world.script(calls("price"), says("Done."))
    cache = {"fresh": "1ms", "stale": "1h"}
    await rig.start(rig.tool("price", "read", cost=1, cache=cache), tenants=budgeted(cost=10))
    await rig.submit(task_id="first")
    world.tools["price"] = slowly
    await rig.submit()
    await until(both_are_charged, 5)
