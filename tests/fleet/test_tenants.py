"""Tests that tenants are isolated from each other, and share the workers fairly."""

import pytest

from handrail import HandrailError
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

TASK = {"task_id": "t", "agent": "agent", "input": "Go."}


def tenants(**shop):
    def tenant(name):
        operators = {"alice": {"api_key": f"{name}-alice"}}
        return {"api_keys": [name], "operators": operators, "amqp_users": [name]}

    return {"shop": tenant("shop") | shop, "bank": tenant("bank")}


async def queue_up(rig, tenant, count):
    for number in range(count):
        await rig.client(tenant).submit("agent", "Go.", task_id=f"{tenant}{number}")


async def test_one_id_names_a_different_task_in_each_tenant(rig, world):
    world.script(calls("price"), calls("pay"), says("Done."))
    tools = rig.tool("price", "read", cache={"fresh": "1h"}) | rig.tool("pay")
    await rig.start(tools, agent={"merge_within": "1h"}, tenants=tenants())
    for name in ("shop", "bank"):
        view = await rig.client(name).submit("agent", "Go.", task_id="t", wait=30)
        assert (view.tenant, await rig.tasks(who=name)) == (name, [view])

    for tool in ("price", "pay"):
        assert [r.http.headers["Handrail-Tenant"] for r in world.requests_to(tool)] == [
            "shop",
            "bank",
        ]
    assert len({request.key for request in world.requests_to("pay")}) == 2


async def test_a_key_reaches_nothing_of_another_tenant(rig, world):
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay", "critical"), tenants=tenants())
    view = await rig.client("shop").submit("agent", "Go.", task_id="t", wait=30)

    stranger = rig.client("bank-alice")
    for task_id in ("t", "shop:t"):
        for read in (stranger.get, stranger.events, lambda name: anext(stranger.watch(name))):
            with pytest.raises(HandrailError, match="there is no task"):
                await read(task_id)
        assert (await stranger.approve(task_id)).reason == "unknown_task"
    posing = await rig.request("POST", "/v1/tasks", "bank", json=TASK | {"tenant": "shop"})
    assert posing.status_code == 403
    assert (await rig.tasks(who="bank"), await rig.tasks(who="shop")) == ([], [view])


async def test_over_amqp_the_brokers_user_decides(rig):
    await rig.start(tenants=tenants())
    shop, bank = await rig.amqp("shop"), await rig.amqp("bank")
    news = await shop.subscribe("shop.#")
    for caller, tenant, user_id, reason in [
        (bank, "shop", "bank", "wrong_tenant"),
        (shop, "shop", None, "wrong_tenant"),
        (shop, "nobody", "shop", "wrong_tenant"),
        (shop, None, "shop", "invalid"),
    ]:
        answer = await caller.ask("tasks", TASK | {"tenant": tenant}, user_id=user_id)
        assert answer["error"]["reason"] == reason
        assert (await caller.rejected()).headers["x-handrail-user"] == (user_id or "")
    assert await rig.tasks(who="shop") == []

    for caller in (bank, shop):
        result = await caller.ask("tasks", TASK | {"tenant": caller.user})
        assert (result["tenant"], result["status"]) == (caller.user, "succeeded")
    assert await shop.reply(news) == result


async def test_a_sole_tenant_that_lists_amqp_users_admits_no_other(rig):
    await rig.start(tenants={"shop": tenants()["shop"]})
    answers = [await (await rig.amqp(user)).ask("tasks", TASK) for user in ("bank", "shop")]
    assert [answer["status"] for answer in answers] == ["rejected", "succeeded"]


async def test_max_running_holds_across_workers_and_delays_no_other_tenant(rig, world):
    world.script(calls("work"), says("Done."))
    release = world.hold("work")
    await rig.start(rig.tool("work"), tenants=tenants(max_running=2), workers=2)
    await queue_up(rig, "shop", 10)
    await queue_up(rig, "bank", 3)

    await until(lambda: len(world.requests) >= 5)
    assert [view.task_id for view in await rig.tasks("running", "shop")] == ["shop1", "shop0"]
    assert len(await rig.tasks("running", "bank")) == 3
    release.set()
    await rig.all_succeed(10, "shop")


async def test_a_waiting_task_takes_none_of_max_running(rig, world):
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay", "critical"), tenants=tenants(max_running=1))
    for _ in range(3):
        assert (await rig.client("shop").submit("agent", "Go.", wait=30)).status == "waiting"


async def test_tenants_alternate_and_each_keeps_its_order(rig, world):
    world.script(calls("work"), says("Done."))
    await rig.start(rig.tool("work"), tenants=tenants(), workers=0)
    await queue_up(rig, "shop", 5)
    await queue_up(rig, "bank", 2)
    await rig.run("worker", concurrency=1)

    await rig.all_succeed(5, "shop")
    order = " ".join(request.task_id for request in world.requests)
    assert order == "bank0 shop0 bank1 shop1 shop2 shop3 shop4"
