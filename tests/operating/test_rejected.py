"""Tests that a dead letter keeps its tenant, its sender and its deadline."""

import asyncio
from contextlib import suppress

import aio_pika
import pytest

from handrail import HandrailError
from handrail.intervention.admin import rejected
from support.rig import ACME
from support.waiting import until
from support.world import calls, says

TENANTS = {
    "acme": ACME | {"amqp_users": ["shop"]},
    "bank": {"operators": {"bob": {"api_key": "bank-key-0123456789"}}, "amqp_users": ["bank"]},
}
TASK = {"tenant": "acme", "agent": "new", "input": "Go."}


async def kept(rig, who="alice"):
    return (await rig.client(who).rejected()).messages


async def resend(rig, message, who="alice"):
    (outcome,) = (await rig.client(who).resend(message.id)).outcomes
    return outcome.reason


async def test_a_tenant_has_only_what_its_own_users_sent(rig):
    await rig.start(rig.tool("pay", sensitive=["card"]), tenants=TENANTS)
    shop, bank = await rig.amqp("shop"), await rig.amqp("bank")
    await shop.ask("tasks", TASK | {"input": {"card": "4111111111111111"}})
    await shop.ask("tasks", b'{"card": "4111111111111111"')
    await bank.ask("tasks", TASK | {"agent": "agent"})
    forged = aio_pika.Message(b"{}", headers={"x-handrail-user": "shop"})
    await bank.channel.default_exchange.publish(forged, f"{rig.namespace}.rejected")

    ours, theirs, again = await asyncio.gather(
        kept(rig), kept(rig, "bank-key-0123456789"), kept(rig)
    )
    assert ([m.reason for m in ours], again) == (["unknown_agent", "invalid"], ours)
    assert (ours[0].body["input"], "41111" in str(ours)) == ({"card": "****1111"}, False)
    assert [(m.user, m.reason) for m in theirs] == [("bank", "wrong_tenant")]
    assert await resend(rig, ours[0], "bank-key-0123456789") == "unknown_message"
    assert await resend(rig, theirs[0], "bank-key-0123456789") == "wrong_tenant"
    assert (await rig.client().discard(ours[1].id)).outcomes[0].applied
    assert (await kept(rig), await kept(rig, "bank-key-0123456789")) == (ours[:1], theirs)


async def test_a_resend_that_dies_before_its_ack_loses_and_repeats_nothing(rig, monkeypatch):
    await rig.start(tenants=TENANTS)
    shop = await rig.amqp("shop")
    await shop.ask("tasks", TASK)
    (message,) = await kept(rig)
    assert await resend(rig, message) == "unknown_agent"
    await rig.reconfigure(agents={"new": {}}, tenants=TENANTS)
    resend_one = rejected._resend

    async def dies(*arguments):
        await resend_one(*arguments)
        raise RuntimeError("killed")

    with monkeypatch.context() as patch, suppress(HandrailError):
        patch.setattr(rejected, "_resend", dies)
        await resend(rig, message)
    assert await kept(rig) == [message]
    assert await resend(rig, message) is None
    assert (await shop.reply())["status"] == "succeeded"
    assert (len(await rig.tasks()), await kept(rig)) == (1, [])


async def test_a_task_that_asked_for_a_dry_run_in_a_header_is_never_resent(rig):
    await rig.start(workers=0)
    await (await rig.amqp()).ask("tasks", TASK, headers={"x-dry-run": True})
    await rig.reconfigure(agents={"new": {}})
    (message,) = await kept(rig)
    assert (await resend(rig, message), await rig.tasks()) == ("invalid", [])


async def test_a_shared_login_finds_its_tenant_in_any_spelling(rig):
    shared = {name: tenant | {"amqp_users": ["shop"]} for name, tenant in TENANTS.items()}
    await rig.start(tenants=shared, workers=0)
    await (await rig.amqp("shop")).ask("tasks", {"Tenant": "acme", "Agent": "new", "Input": "Go."})
    assert [message.reason for message in await kept(rig)] == ["unknown_agent"]


async def test_a_task_with_no_id_at_all_is_resent_as_one_task(rig):
    await rig.start()
    sender = await rig.amqp()
    await sender.send_without_id("tasks", TASK)
    await sender.reply()
    await rig.reconfigure(agents={"new": {}})
    (message,) = await kept(rig)
    assert await resend(rig, message) is None
    assert (await sender.reply())["status"] == "succeeded"


@pytest.mark.parametrize(
    ("fields", "lifetime", "reason"),
    [
        ({"intervention_type": "abort"}, 300_000, None),
        ({"intervention_type": "abort"}, 200, "expired"),
        ({"intervention_type": "abort", "approver_id": "mallory"}, 300_000, "not_entitled"),
        ({"decision": "approve", "approver_id": "alice"}, 300_000, "ambiguous_request"),
    ],
)
async def test_resending_an_intervention_gains_it_no_time_and_no_rights(
    rig, world, monkeypatch, fields, lifetime, reason
):
    monkeypatch.setattr("handrail.judge.ruling.DEFAULT_LIFETIME", lifetime)
    world.script(calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay", "critical"))
    early = {"task_id": "t", "intervention_type": "confirm"} | fields
    assert (await (await rig.amqp()).ask("interventions", early))["reason"] == "unknown_task"
    (message,) = await kept(rig)

    async def is_old():
        seconds, micros = await rig.redis.time()
        return seconds + micros / 1e6 > message.rejected_at.timestamp() + 0.3

    await until(is_old)
    await rig.submit()
    assert (await resend(rig, message), world.called) == (reason, [])
