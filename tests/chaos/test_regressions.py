"""Reproduces, without randomness, the bugs that chaos runs have found."""

import asyncio

import aiohttp
import pytest
import redis

from handrail.core.calls import machine
from handrail.core.model.events import ReplyAddress, ReplyRequested
from handrail.dev.servers import RedisServer
from handrail.store import StoreUnavailable
from handrail.store.formats import FORMAT
from handrail.store.journal import JournalEntry
from handrail.store.redis.connection import Connection
from handrail.util.json import encode
from support.rig import ACME, Rig
from support.sentinel import redis_group
from support.waiting import until
from support.world import calls, says


@pytest.mark.parametrize("method", ["POST", "DELETE"])
async def test_a_write_whose_deadline_passes_as_it_connects_is_not_sent(
    rig, world, monkeypatch, method
):
    connect, delays = aiohttp.BaseConnector.connect, [1.1]

    async def connect_slowly_once(connector, request, *args, **kwargs):
        connection = await connect(connector, request, *args, **kwargs)
        if request.url.path == "/tools/pay" and delays:
            await asyncio.sleep(delays.pop())
        return connection

    monkeypatch.setattr(aiohttp.BaseConnector, "connect", connect_slowly_once)
    monkeypatch.setattr(machine, "SEND_WINDOW", 1000)
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay", retries=0, http={"method": method}))
    assert (await rig.submit()).status == "succeeded"
    failures = {event["error"] for event in await rig.events("call_failed", "call_unknown")}
    assert (failures, world.called) == ({"its deadline passed before it could be sent"}, ["pay"])
    assert ("Content-Type" in world.requests[0].http.headers) == (method == "POST")


async def test_a_worker_that_lost_its_lease_frees_no_slot_of_the_next_owner(rig, world):
    world.script(calls("look"), says("Done."))
    release, rig.lease = world.hold("look"), "1h"
    tenants = {"acme": ACME | {"quotas": {"look": {"concurrency": 1}}}}
    await rig.start(rig.tool("look", "read", timeout="1m"), tenants=tenants, workers=0)
    former = await rig.run("worker", concurrency=1)
    await rig.enqueue("t")
    await until(lambda: world.requests)
    await rig.run("worker")
    await rig.stored.expire_lease()
    await until(lambda: len(world.requests) == 2)

    await former.stop()
    await rig.enqueue("u")
    await until(lambda: len(world.requests) > 2 or rig.tasks("waiting"))
    assert [request.task_id for request in world.requests] == ["t", "t"]
    release.set()
    await rig.all_succeed(2)


async def test_a_request_that_a_failover_lost_lends_its_approval_to_no_other(rig, world):
    world.script(calls("pay", cents=10), says("Done."))
    await rig.start(rig.tool("pay", "critical"))
    (shown,) = (await rig.submit()).requests

    async def it_asks_for_more():
        return [r for r in (await rig.at_rest()).requests if r.arguments == {"cents": 900}]

    world.script(calls("pay", cents=900), says("Done."))
    await rig.redis.ltrim(rig.key("journal:acme:t"), 0, 0)  # A failover loses these entries.
    await rig.stored.expire_lease()
    await until(it_asks_for_more)
    verdict = await rig.client().approve("t", request_id=shown.request_id)
    assert (verdict.reason, world.called) == ("no_open_request", [])


async def test_a_result_is_not_published_until_a_replica_has_it(servers, world, tmp_path):
    def waits():
        return group.primary.ask("INFO", "commandstats").get("cmdstat_wait", {}).get("calls", 0)

    release = world.hold("look")
    world.script(calls("look"), says("Done."))
    with redis_group(tmp_path, 1, 1, down_after=60_000) as group:
        async with Rig(group.with_broker(servers, "replicas=1"), world, tmp_path) as rig:
            await rig.start(rig.tool("look", "read", timeout="1m"))
            caller = await rig.amqp()
            await caller.send("tasks", {"task_id": "t", "agent": "agent", "input": "Go."})
            await until(lambda: world.requests)
            await asyncio.to_thread(group.replicas[0].kill)
            before = waits()
            release.set()

            async def it_waits_or_publishes():
                return await caller.replies.get(no_ack=True, fail=False) or waits() > before

            assert await until(it_waits_or_publishes) is True
            await asyncio.to_thread(group.replicas[0].start)
            assert (await caller.reply())["status"] == "succeeded"


async def test_a_redis_that_is_still_loading_is_waited_for_and_not_refused(tmp_path):
    server = RedisServer(tmp_path, "key-load-delay 200")
    connection, complaints = Connection(server.url, "test"), set()

    async def it_opens():
        try:
            await connection.open()
        except StoreUnavailable as error:
            complaints.add(str(error))
            return False
        return True

    server.start()
    with redis.Redis.from_url(server.url) as client:
        client.eval("for n = 1, 5000 do redis.call('SET', n, n) end", 0)
    server.kill()
    starting = asyncio.create_task(asyncio.to_thread(server.start))
    try:
        await until(it_opens)
    finally:
        await starting
        await connection.close()
        server.kill()
    assert any("loading" in complaint for complaint in complaints)


@pytest.mark.parametrize("others", [1, 2])
async def test_a_worker_adds_nothing_to_a_journal_whose_end_a_failover_replaced(rig, world, others):
    world.script(calls("look"), calls("pay"), says("Done."))
    release, rig.lease = world.hold("look"), "2s"
    await rig.start(rig.tool("look", "read", timeout="1m") | rig.tool("pay"))
    await rig.enqueue("t")
    await until(lambda: world.requests)

    # The worker's last commit is lost. Other commits restore the journal's length, or exceed it.
    journal, event = rig.key("journal:acme:t"), ReplyRequested(ReplyAddress("nobody"))
    entries = (encode(JournalEntry(FORMAT, f"other{n}", [event])) for n in range(others))
    await rig.redis.pipeline().rpop(journal).rpush(journal, *entries).execute()
    release.set()

    assert (await rig.at_rest()).status == "succeeded"
    assert (world.called, len(await rig.events("model_replied"))) == (["look", "look", "pay"], 3)
