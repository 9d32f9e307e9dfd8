"""Tests that the services survive outages of Redis and the broker."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from handrail.bus import BrokerUnavailable
from handrail.dev.processes import StackError
from support.servers import real_servers
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

TASK = {"task_id": "t", "agent": "agent", "input": "Go."}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    impatient = {"consumer_timeout": "1000", "channel_tick_interval": "100"}
    with real_servers(tmp_path_factory.mktemp("outages"), impatient) as running:
        yield running


async def checks(rig):
    """Returns the problems that each service's /readyz reports."""
    replicas = (rig.intake, rig.intervention, *rig.workers)
    responses = [await rig.http.get(f"{replica.url}/readyz") for replica in replicas]
    faults = [{name for name, ok in response.json().items() if not ok} for response in responses]
    assert [r.status_code for r in responses] == [503 if found else 200 for found in faults]
    return faults


@asynccontextmanager
async def killed(rig, server):
    async def all_report(*faults):
        return all(found == set(faults) for found in await checks(rig))

    faults = ["redis"] if server is rig.servers.redis else ["publisher", "consumer"]
    await asyncio.to_thread(server.kill)
    try:
        await until(lambda: all_report(*faults))
        yield
    finally:
        await asyncio.to_thread(server.start)
    await until(all_report)


async def outlast_the_consumer_timeout(rig):
    """Returns once the broker has taken back a delivery that was left unacknowledged."""
    caller, given_up = await rig.amqp(), asyncio.Event()
    queue = await caller.channel.declare_queue(
        f"{rig.namespace}.canary", durable=True, arguments={"x-queue-type": "quorum"}
    )
    channel = await caller.channel.get_underlay_channel()
    channel.on_consumer_cancel_callbacks.add(lambda _: given_up.set())
    caller.channel.close_callbacks.add(lambda *_: given_up.set())
    await channel.basic_consume(queue.name, lambda _: None)
    await channel.basic_publish(b"", routing_key=queue.name)
    await until(given_up.is_set)


async def test_a_task_and_an_approval_outlast_the_consumer_timeout(rig, world):
    world.script(calls("work"), calls("pay"), says("Done."))
    release = world.hold("work")
    await rig.start(rig.tool("work", timeout="1m") | rig.tool("pay", "critical"))
    caller = await rig.amqp()
    await caller.send("tasks", TASK)
    await until(lambda: world.requests)
    await outlast_the_consumer_timeout(rig)
    release.set()
    await rig.at_rest()
    await outlast_the_consumer_timeout(rig)

    assert await rig.client().approve("t")
    assert (await caller.reply())["status"] == "succeeded"
    assert (world.called, await checks(rig)) == (["work", "pay"], [set()] * 3)
    assert await caller.consumers(f"{rig.namespace}.work") == 1


def is_on_disk(rabbit, queue):
    """Returns whether the broker has saved a declaration.

    RabbitMQ 3 confirms a declaration some seconds before Mnesia has saved it.
    """
    stores = getattr(rabbit, "directory", None) and list(rabbit.directory.glob("data/*/LATEST.LOG"))
    files = [file for log in stores or () for file in (log, *log.parent.glob("*.DC[DL]"))]
    return not files or any(queue.encode() in file.read_bytes() for file in files)


async def test_consumers_and_due_results_come_back_after_each_of_three_broker_kills(rig, world):
    world.script(calls("work"), says("Done."))
    await rig.start(rig.tool("work", timeout="1m"))
    results = f"{rig.namespace}.results"
    for name in "abc":
        caller, release = await rig.amqp(), world.hold("work")
        queue = await caller.channel.declare_queue(results, durable=True)
        await until(lambda: is_on_disk(rig.servers.rabbit, results))
        await caller.send("tasks", TASK | {"task_id": name}, reply_to=results)
        await until(lambda: world.requests and world.requests[-1].task_id == name)  # noqa: B023

        async with killed(rig, rig.servers.rabbit):
            release.set()
            assert (await rig.at_rest(name)).status == "succeeded"
            assert (await rig.submit(task_id=f"{name} by HTTP")).status == "succeeded"

        caller = await rig.amqp()
        queue = await caller.channel.get_queue(results)
        while (await caller.reply(queue))["task_id"] != name:
            pass  # An earlier result may come again.
        for consumed in ("tasks", "interventions", "work"):
            assert await caller.consumers(f"{rig.namespace}.{consumed}") == 1
    assert (await caller.ask("tasks", TASK))["status"] == "succeeded"
    assert set(Counter(request.task_id for request in world.requests).values()) == {1}


async def test_a_resend_is_answered_although_the_first_result_is_marked_sent_meanwhile(rig):
    await rig.start()
    caller, intake = await rig.amqp(), rig.apps[0]
    first = await caller.ask("tasks", TASK)

    async def fail_once(queue, body, message_id, correlation_id):
        del intake.publisher.reply
        await intake.store.outbox.mark_sent([message_id])
        raise BrokerUnavailable("the connection was lost")

    intake.publisher.reply = fail_once
    assert await caller.ask("tasks", TASK) == first


async def test_a_redis_restart_loses_no_task_and_no_outcome(rig, world):
    world.script(calls("pay"), says("Done."))
    release, rig.lease = world.hold("pay"), "1s"
    await rig.start(rig.tool("pay", timeout="1m"), workers=2)
    caller = await rig.amqp()
    waiting = asyncio.gather(*(rig.submit(task_id=str(number)) for number in range(10)))
    await until(lambda: len(world.requests) == 10)

    async with killed(rig, rig.servers.redis):
        release.set()
        refused = await rig.request("POST", "/v1/tasks", json=TASK)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        await caller.send("tasks", TASK)
        assert (await rig.http.get(f"{rig.intake.url}/healthz")).is_success
        await outlast_the_consumer_timeout(rig)  # Every lease expires in this time too.

    assert (await caller.reply())["status"] == "succeeded"
    assert [view.status for view in await waiting] == ["succeeded"] * 10
    assert len(world.requests) == len({request.task_id for request in world.requests}) == 11


async def test_a_worker_stops_while_redis_is_down(rig, world, monkeypatch):
    monkeypatch.setattr("handrail.worker.service.WAIT_FOR_REDIS", 0.1)
    world.script(calls("look"), says("Done."))
    release, rig.lease = world.hold("look"), "1s"
    await rig.start(rig.tool("look", "read", timeout="1m"))
    await rig.enqueue(["t"])
    await until(lambda: world.requests)

    async with killed(rig, rig.servers.redis):
        await rig.workers.pop().stop()

    release.set()
    await rig.run("worker")
    assert (await rig.at_rest()).status == "succeeded"


async def test_messages_without_ids_that_are_redelivered_while_redis_is_down_run_once(rig, world):
    await rig.start()
    caller = await rig.amqp()
    async with killed(rig, rig.servers.redis):
        for number in range(20):
            await caller.send_without_id("tasks", {"agent": "agent", "input": str(number)})
        await outlast_the_consumer_timeout(rig)
        await outlast_the_consumer_timeout(rig)

    await rig.all_succeed(20)
    await rig.intake.stop()  # This waits for any message that intake is still handling.
    assert await rig.stored.count() == 20


async def test_scripts_are_loaded_again_after_a_flush(rig, world):
    async def flush(_):
        await rig.redis.script_flush()

    world.script(calls("flush"), says("Done."))
    world.tools["flush"] = flush
    await rig.start(rig.tool("flush"))
    for name in "abc":
        await rig.redis.script_flush()
        response = await rig.request("POST", "/v1/tasks?wait=30", json=TASK | {"task_id": name})
        assert response.json()["status"] == "succeeded"
    assert len(world.requests) == 3


@pytest.mark.parametrize(
    ("setting", "unsafe", "safe"),
    [("maxmemory-policy", "volatile-lru", "noeviction"), ("appendonly", "no", "yes")],
)
async def test_a_redis_that_may_evict_or_lose_data_is_refused(rig, setting, unsafe, safe):
    rig.configure()
    await rig.redis.config_set(setting, unsafe)
    try:
        with pytest.raises(StackError, match="exited with code 1") as refusal:
            await rig.spawn("worker")
    finally:
        await rig.redis.config_set(setting, safe)
    assert f"set `{setting} {safe}`" in str(refusal.value)
    assert "Traceback" not in str(refusal.value)
