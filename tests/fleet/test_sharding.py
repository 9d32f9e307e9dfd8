"""Tests splitting a fleet by namespace over several Redis servers, with one broker."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from handrail.dev.servers import RedisServer
from support.rig import Rig
from support.waiting import until
from support.world import calls, says

APPROVAL = {"intervention_type": "confirm", "decision": "approve", "approver_id": "alice"}


@pytest.fixture
async def shards(servers, world, tmp_path):
    """Yields two fleets, each with its own Redis in `servers.redis`."""
    world.script(calls("refund", cents=500), says("Refunded."))
    async with AsyncExitStack() as stack:
        rigs = []
        for name in ("east", "west"):
            store = RedisServer(tmp_path / name)
            stack.callback(store.kill)
            store.start()
            own = SimpleNamespace(amqp_url=servers.amqp_url, redis_url=store.url, redis=store)
            rigs.append(rig := await stack.enter_async_context(Rig(own, world, tmp_path / name)))
            await rig.start(rig.tool("refund", "critical"))
        yield rigs


async def test_two_namespaces_work_on_their_own_redis_through_one_broker(shards, world):
    east, west = shards
    callers = {rig: await rig.amqp() for rig in shards}

    async def refund(rig):
        verdict = await (await rig.amqp()).ask("interventions", APPROVAL | {"task_id": "t"})
        assert verdict == {"applied": True}
        result = await callers[rig].reply()
        assert (result["output"], result["labels"]) == ("Refunded.", {"shard": rig.namespace})

    for rig, caller in callers.items():
        task = {"task_id": "t", "agent": "agent", "input": "Go."}
        await caller.send("tasks", task | {"labels": {"shard": rig.namespace}})
    for rig in shards:
        await until(rig.tasks)
        assert len((await rig.at_rest()).requests) == 1
        keys = await rig.redis.keys()
        assert {key.decode().partition(":")[0] for key in keys} == {rig.namespace}

    west.servers.redis.kill()
    await refund(east)
    assert world.called == ["refund"]

    west.servers.redis.start()
    await refund(west)
    assert world.called == ["refund", "refund"]
    assert len({request.key for request in world.requests}) == 2


async def test_a_namespace_is_not_consumed_from_two_redis_servers_at_once(shards, caplog):
    east, west = shards
    await west.intake.stop()
    west.namespace = east.namespace
    starting = asyncio.create_task(west.run("intake"))
    await until(lambda: "give each Redis a HANDRAIL_NAMESPACE" in caplog.text)
    assert await (await east.amqp()).consumers(f"{east.namespace}.tasks") == 1

    await east.intake.stop()
    await east.intervention.stop()

    await starting
