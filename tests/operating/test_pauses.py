"""Tests that a pause holds back model calls and writes, and that paused tasks take no slot."""

import asyncio

import pytest
from aiohttp import web

from handrail import HandrailError
from handrail.api.filters import TaskFilter
from support.rig import ACME
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")


async def test_paused_tasks_wait_without_a_slot_and_others_go_on(rig, world):
    agents, tenants = (
        {"one": {}, "two": {}},
        {"acme": ACME, "bank": {"api_keys": ["bank-key-0123456789"]}},
    )
    await rig.start(agents=agents, tenants=tenants, workers=0)
    await rig.run("worker", concurrency=1)
    client = rig.client()
    await client.pause("one", comment="bad prompt")
    await rig.enqueue(range(120), agent="one")
    await rig.parked(120)
    assert ((await rig.submit(agent="two")).status, len(world.prompts)) == ("succeeded", 1)

    await client.pause()
    assert (
        await rig.client("bank-key-0123456789").submit("one", "Go.", wait=30)
    ).status == "succeeded"
    assert [pause.agent for pause in (await client.resume("one")).pauses] == [None]

    async def all_wait_for_the_tenant():
        return {v.waiting_for.reason for v in await rig.parked(120)} == {"its tenant to be resumed"}

    await until(all_wait_for_the_tenant)
    assert len(world.prompts) == 2
    await client.resume()
    await rig.all_succeed(121)


@pytest.mark.parametrize("nudged", [True, False])
async def test_a_reply_that_comes_during_a_pause_starts_no_write(rig, world, nudged):
    answer = asyncio.Event()

    async def slow(body):
        await answer.wait()
        return says("Paid.") if len(body["messages"]) > 2 else calls("pay")

    world.model, rig.lease = slow, "60s"
    await rig.start(rig.tool("pay", retries=0))
    await rig.enqueue("t")
    await until(lambda: world.prompts)
    if not nudged:  # This keeps the pause from nudging the worker, as if the nudge were lost.
        await rig.redis.zrem(rig.key("index:acme:running"), "acme:t")
    await rig.client().pause("agent")
    answer.set()
    await rig.parked(1)
    assert world.called == []
    await rig.client().resume("agent")
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["pay"])


async def test_a_pause_holds_back_undos_and_never_expires(rig, world):
    world.script(calls("hold"), calls("look"), says("Done."))
    fail = asyncio.Event()

    async def look(_):
        await fail.wait()
        return web.Response(status=503)

    world.tools["look"] = look
    await rig.start(rig.tool("hold", undo="release") | rig.tool("look", "read", retries=0))
    await rig.enqueue("t")
    await until(lambda: world.requests_to("look"))
    await rig.client().pause()
    fail.set()
    await rig.parked(1)
    assert await rig.redis.ttl(rig.key("troubled:acme")) == -1
    assert await rig.client().abort("t")
    await rig.parked(1)
    assert not world.requests_to("release")
    await rig.client().resume()
    assert ((await rig.reaches("aborted")).not_undone, len(world.requests_to("release"))) == ([], 1)


async def test_a_misspelt_agent_is_refused(rig):
    await rig.start(workers=0)
    with pytest.raises(HandrailError, match="did you mean 'agent'"):
        await rig.client().pause("agnet")


async def test_a_command_that_finds_nothing_says_why(rig):
    await rig.start(workers=0)
    client = rig.client()
    await client.pause()
    assert [(await client.resume(agent)).lifted for agent in ("agent", None)] == [False, True]
    with pytest.raises(HandrailError, match="did you mean 'agent'"):
        await client.abort_all(TaskFilter(agent="agnet"))
