"""Tests that a breaker stops calls to a failing service, probes it, and resumes calls gradually."""

import asyncio
import json

import pytest
from aiohttp import web

from support.rig import ACME
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

TENANTS = {"acme": ACME, "other": {"api_keys": ["other"]}}
STAYS_OPEN = {"pause": "1h"}
HAIR_TRIGGER = STAYS_OPEN | {"above": 0}
OPEN = "work to recover: its breaker is open"


def down(_):
    return web.Response(status=503)


@pytest.fixture
def start(rig, world):
    def model(body):
        last = body["messages"][-1]
        tool = "spare" if last["content"] == "spare" else "work"
        return says("Done.") if last["role"] == "tool" else calls(tool)

    async def with_tool(workers=1, python=None, **settings):
        world.model = model
        tools = rig.tool("work", "read", **{"retries": 0} | settings) | rig.tool("spare", "read")
        await rig.start(tools, tenants=TENANTS, workers=workers, python=python)

    return with_tool


@pytest.mark.parametrize(
    ("statuses", "opens"),
    [
        ([503, 200, 503, 200, 200, 503, 200, 200, 200, 503], True),
        ([503, 200, 503, 200, 200, 503, 200, 200, 200, 200, 503], False),
        ([400, 404, 422, 400, 409], False),
    ],
)
async def test_a_breaker_opens_above_three_failures_in_ten(rig, world, start, statuses, opens):
    world.tools["work"] = lambda _: web.Response(status=[*statuses, 200][len(world.requests) - 1])
    await start(breaker=STAYS_OPEN, workers=2)
    for number in range(len(statuses)):
        await rig.submit(task_id=str(number))
    await rig.enqueue("t")
    view = await rig.reaches("waiting", "succeeded")
    assert (view.waiting_for and view.waiting_for.reason) == (OPEN if opens else None)
    assert len(world.requests) == len(statuses) + (not opens)


async def test_successes_that_began_before_a_failure_count(rig, world, start):
    replies = {}

    async def work(request):
        replies[request.task_id] = asyncio.get_running_loop().create_future()
        return web.Response(status=await replies[request.task_id])

    world.tools["work"] = work
    await start(breaker=STAYS_OPEN)
    await rig.enqueue(range(20))
    await until(lambda: len(replies) == 20)
    for number in range(20):
        replies[str(number)].set_result(200 if number % 5 else 503)
        await rig.at_rest(str(number))
    del world.tools["work"]
    await rig.enqueue("t")
    assert (await rig.reaches("waiting", "succeeded")).status == "succeeded"


async def test_an_open_breaker_stops_no_other_tenant_and_no_other_tool(rig, world, start):
    world.tools["work"] = down
    await start(breaker=HAIR_TRIGGER)
    await rig.submit()
    await rig.enqueue(["held"])
    assert (await rig.parked(1))[0].waiting_for.until
    await rig.submit("spare", task_id="spare")
    await rig.client("other").submit("agent", "Go.", task_id="theirs", wait=30)
    assert [request.task_id for request in world.requests] == ["t", "spare", "theirs"]


async def test_a_backlog_is_parked_probed_and_released_gradually(rig, world, start):
    inside, rounds, failed = [], [], []

    async def outage(request):
        inside.append(request)
        failed.append(len(inside))
        await asyncio.sleep(0.02)
        inside.remove(request)
        return down(request)

    async def recovered(_):
        inside.append(done := asyncio.Event())
        await done.wait()

    world.tools["work"] = outage
    await start(breaker={"pause": "100ms"}, retries=3, workers=2)
    await rig.enqueue(range(4))
    await until(lambda: rig.redis.hexists(rig.key("breaker:acme:tool:work"), "allow"))
    await asyncio.gather(*(rig.enqueue(range(n, 500, 20)) for n in range(4, 24)))
    await until(lambda: len(world.prompts) >= 500 and len(failed) >= 7 and not inside)
    assert set(failed[4:]) == {1}
    assert len(failed) < 100
    assert (await rig.submit("spare", task_id="spare")).status == "succeeded"

    await until(lambda: not inside)
    world.tools["work"] = recovered
    for width in (1, 2, 4, 8):
        await until(lambda width=width: len(inside) >= width)
        await rig.submit("spare", task_id=f"spare{width}")  # Extra calls could start by now.
        rounds.append(len(inside))
        while inside:
            inside.pop().set()
    del world.tools["work"]
    assert rounds == [1, 2, 4, 8]
    await rig.all_succeed(505, timeout=60)
    assert len(world.requests_to("work")) == len(failed) + 500
    assert await rig.stored.keys("breaker:*") == []


async def test_a_workflow_takes_its_fallback_while_a_breaker_is_open(rig, world, start):
    source = """
    from handrail import *
    from handrail.sdk.tools import Use

    flow = Workflow("flow", State)
    flow.step("fetch", Use("work", "spare"))
    flow.step("done", End("done"))
    """
    world.tools["work"] = down
    await start(breaker=HAIR_TRIGGER, python=source)
    for name in "ab":
        assert (await rig.submit({}, "flow", name)).outcome == "done"
    assert world.called == ["work", "spare", "spare"]


async def test_the_cache_answers_with_its_age_while_a_breaker_is_open(rig, world, start):
    world.tools["work"] = lambda _: {"price": 7}
    await start(breaker=HAIR_TRIGGER, cache={"fresh": "1ms", "if_error": "1h"})
    await rig.submit(task_id="fills")
    world.tools["work"] = down
    await rig.submit(task_id="opens")
    await rig.submit()
    (result,) = await rig.events("call_succeeded")
    assert (result["result"], len(world.requests)) == ({"price": 7}, 2)
    assert result["stale_for"] > 0


async def test_a_model_has_a_breaker(rig, world):
    world.model = lambda _: web.Response(status=500)
    await rig.start(model={"breaker": HAIR_TRIGGER})
    await rig.enqueue("a")
    await until(lambda: rig.events("model_failed", task_id="a"))
    await rig.enqueue("t")
    view = await rig.reaches("waiting")
    assert view.waiting_for.reason == "default to recover: its breaker is open"
    assert len(world.prompts) == 1


async def test_a_model_with_an_open_breaker_yields_to_its_fallback_whose_quota_applies(rig, world):
    world.model = lambda body: says("Done.") if body["model"] == "b" else web.Response(status=500)
    server = {"kind": "openai", "url": f"{world.url}/v1"}
    first = server | {"name": "a", "fallback": "spare", "breaker": HAIR_TRIGGER}
    models = {"default": first, "spare": server | {"name": "b"}}
    await rig.start(models=models, tenants={"acme": ACME | {"quotas": {"spare": "1/200ms"}}})
    await rig.submit()
    await rig.enqueue(range(4))
    await rig.all_succeed(5)
    assert [prompt["model"] for prompt in world.prompts] == list("abbbbb")


@pytest.mark.parametrize("breaker", [{"above": 1}, HAIR_TRIGGER], ids=["retrying", "parked"])
async def test_a_deadline_ends_the_retries(rig, world, start, breaker):
    world.tools["work"] = down
    await start(retries=99, deadline="1s", breaker=breaker)
    assert (await rig.submit()).status == "succeeded"
    assert len(world.requests) <= 2
    assert "503" in json.dumps(await rig.events("call_abandoned"))
