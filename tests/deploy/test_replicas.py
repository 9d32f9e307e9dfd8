"""Tests that nothing is sent or confirmed until the Redis replicas in the URL have stored it."""

import asyncio
from dataclasses import replace

import pytest

from handrail.api.admin import Pause
from handrail.config.changes import ToolChange
from handrail.engine.context import AppContext
from handrail.engine.outgoing import webhook_queue
from handrail.http_client import HttpClient
from handrail.intervention.delivery.channel_manager import ChannelManager
from handrail.intervention.delivery.worker import DeliveryWorker
from handrail.store import StoreUnavailable
from handrail.store.redis import connection
from handrail.util.time import to_datetime
from support.rig import ACME
from support.waiting import until


@pytest.fixture
async def unconfirmed(rig, world, monkeypatch):
    """Yields an AppContext whose URL requires one Redis replica, on a Redis that has none."""
    monkeypatch.setattr(connection, "REPLICA_TIMEOUT", 1)
    webhooks = {"secret": "whsec_" + "a" * 32, "allow": [f"{world.url}/tools/"]}
    rig.configure(tenants={"acme": ACME | {"webhooks": webhooks}})
    for service in ("intake", "worker"):
        await rig.run(service)
    settings = rig.apps[0].settings
    app = AppContext(rig.project, replace(settings, redis_url=f"{settings.redis_url}?replicas=1"))
    await app.open()
    yield app
    await app.store.close()


async def test_an_erasure_is_not_confirmed(rig, unconfirmed):
    await rig.submit()
    version = await rig.redis.llen(rig.key("journal:acme:t"))
    with pytest.raises(StoreUnavailable, match="0 of 1 replicas"):
        await unconfirmed.store.admin.erase("acme:t", version, replicated=True)


async def test_a_result_webhook_is_not_sent(rig, world, unconfirmed):
    await rig.submit(webhook=(hook := f"{world.url}/tools/hook"))
    http_client = HttpClient()
    delivery_key = rig.key(f"errand:{webhook_queue('acme', hook)}:acme:t")
    delivery_worker = DeliveryWorker(
        unconfirmed, ChannelManager(unconfirmed, http_client), http_client, None
    )
    running = asyncio.create_task(delivery_worker.run())
    try:
        await until(lambda: world.requests or rig.redis.hget(delivery_key, "failures"))
    finally:
        running.cancel()
        await delivery_worker.drain()
        await http_client.close()
    assert world.requests == []


async def test_no_dead_letter_is_signed_with_a_secret_that_may_be_lost(unconfirmed):
    with pytest.raises(StoreUnavailable, match="0 of 1 replicas"):
        await unconfirmed.store.signing_secret.get_or_create()


async def test_a_pause_or_a_changed_tool_is_not_confirmed_and_the_outbox_is_not_swept(unconfirmed):
    store, since = unconfirmed.store, to_datetime(unconfirmed.now())
    outcomes = await asyncio.gather(
        store.gates.pause("acme", Pause(agent=None, by="alice", since=since, comment=None)),
        unconfirmed.overlay.changes.add(ToolChange("pay", "alice", 0, None), after=0),
        store.outbox.claim_overdue(1, 1),
        return_exceptions=True,
    )
    assert list(map(type, outcomes)) == [StoreUnavailable] * 3
