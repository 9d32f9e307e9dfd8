"""Tests that a full queue or a stuck webhook affects only its owner."""

import json

import aio_pika
import pytest

from handrail.bus import inbox
from handrail.channels import signed
from handrail.engine import outbox
from handrail.engine.outgoing import webhook_queue
from handrail.intervention.delivery import worker
from support.rig import ACME
from support.waiting import until

TASK = {"task_id": "t", "agent": "agent", "input": "Go."}
LIMIT = {"x-max-length": 1, "x-overflow": "reject-publish"}
BAD = {
    "tasks": TASK | {"agent": "typo"},
    "interventions": {"task_id": "nobody", "intervention_type": "abort"},
}


async def full_queue(caller):
    """Returns a queue that refuses all messages until its one message has been consumed."""
    queue = await caller.channel.declare_queue(exclusive=True, arguments=LIMIT)
    await caller.channel.default_exchange.publish(aio_pika.Message(b"{}"), queue.name)
    return queue


def logged(caplog, event):
    return [r.getMessage() for r in caplog.records if getattr(r, "event", None) == event]


@pytest.mark.parametrize("exchange", BAD)
async def test_a_full_reply_queue_holds_up_no_other_sender(rig, monkeypatch, caplog, exchange):
    monkeypatch.setattr(inbox, "PREFETCH", 4)
    await rig.start()
    caller = await rig.amqp()
    full = await full_queue(caller)
    for _ in range(8):
        await caller.send(exchange, BAD[exchange], reply_to=full.name)

    assert await caller.ask(exchange, BAD[exchange])
    assert full.name in (await until(lambda: logged(caplog, "queue_refused")))[0]


@pytest.mark.parametrize(
    ("exchange", "body", "word"),
    [
        ("tasks", TASK, "succeeded"),
        ("tasks", BAD["tasks"], "unknown_agent"),
        ("interventions", BAD["interventions"], "unknown_task"),
    ],
)
async def test_a_reply_is_delivered_once_its_queue_has_room(
    rig, caplog, no_leftovers, exchange, body, word
):
    await rig.start()
    caller = await rig.amqp()
    full = await full_queue(caller)
    await caller.send(exchange, body, reply_to=full.name, correlation_id="c")
    await until(lambda: logged(caplog, "queue_refused"))

    await caller.take(full)
    answer = await caller.take(full)
    assert (word in answer.body.decode(), answer.correlation_id) == (True, "c")


async def test_a_reply_to_a_full_queue_is_eventually_given_up(rig, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "REPLY_ATTEMPTS", 2)
    await rig.start()
    caller = await rig.amqp()
    await caller.send("tasks", TASK, reply_to=(await full_queue(caller)).name)
    await until(lambda: logged(caplog, "message_dropped"))
    await until(rig.outbox_is_empty)


async def test_a_full_subscriber_costs_the_others_one_duplicate_at_most(rig, caplog):
    await rig.start()
    caller = await rig.amqp()
    await (await full_queue(caller)).bind(f"{rig.namespace}.events", "#")
    healthy = await caller.subscribe("#")
    await rig.submit()
    await until(rig.outbox_is_empty, 15)

    copies = [await healthy.get(no_ack=True, fail=False) for _ in range(3)]
    assert [copy and json.loads(copy.body)["task_id"] for copy in copies] == ["t", "t", None]
    assert "acme.agent.succeeded" in logged(caplog, "message_dropped")[0]


async def test_a_full_queue_of_rejected_messages_blocks_nobody_and_loses_nothing(rig, monkeypatch):
    monkeypatch.setattr(inbox, "PREFETCH", 2)
    # An operator would set this limit by a policy.
    declare = aio_pika.Channel.declare_queue

    def with_a_limit(channel, name=None, **options):
        if name and name.endswith(".rejected") and not options.get("passive"):
            options["arguments"] = options["arguments"] | LIMIT
        return declare(channel, name, **options)

    monkeypatch.setattr(aio_pika.Channel, "declare_queue", with_a_limit)
    await rig.start()
    caller, bodies = await rig.amqp(), {b"\xff bad %d" % number for number in range(6)}
    for body in bodies:
        assert (await caller.ask("tasks", body))["status"] == "rejected"
    assert await rig.redis.hlen(rig.key("letters"))
    assert (await caller.ask("tasks", TASK))["status"] == "succeeded"

    assert {(await caller.rejected()).body for _ in bodies} == bodies


async def test_a_webhook_that_hangs_delays_no_other(rig, world, monkeypatch):
    monkeypatch.setattr(worker, "CONCURRENCY_PER_QUEUE", 2)
    monkeypatch.setattr(signed, "TIMEOUT", 3_600_000)
    release = world.hold("stuck")
    webhooks = {"secret": "whsec_" + "A" * 32, "allow": [world.url]}
    await rig.start(tenants={"acme": ACME | {"webhooks": webhooks}})
    await rig.enqueue("abc", webhook=f"{world.url}/tools/stuck")
    await until(lambda: len(world.requests_to("stuck")) == 2)

    await rig.submit(webhook=f"{world.url}/tools/healthy")
    await until(lambda: world.requests_to("healthy"), 10)
    release.set()
    await until(lambda: len(world.requests_to("stuck")) == 3)


def test_urls_that_name_their_tasks_share_a_few_queues():
    assert len({webhook_queue("acme", f"https://shop.test/{n}?n={n}") for n in range(999)}) == 16
