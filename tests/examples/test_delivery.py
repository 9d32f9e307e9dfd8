"""Tests the delivery example by sending the same address change at each stage of a delivery."""

import pytest

from handrail.config import load
from handrail_examples import delivery
from handrail_examples.delivery import carrier
from support.rig import KEYS
from support.waiting import until

ORDER, OLD, NEW = "ord_12345", "上海市静安区YY路2号", "北京市朝阳区XX路1号"
CHANGE = """\
{"agent_id": "ord_12345", "intervention_type": "modify", "target_step": "update_shipping",
 "new_params": {"address": "北京市朝阳区XX路1号"}}""".encode()


@pytest.fixture
async def client(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("CARRIER_DATABASE", str(tmp_path / "carrier.db"))
    text = delivery.CONFIG.read_text().replace(
        "alice: {}", "alice: {api_key: alice-key-0123456789}"
    )
    rig.config.write_text(text.replace("  shop:\n", f"  shop:\n    api_keys: [{KEYS['app']}]\n"))
    rig.project = load(rig.config)
    for service in ("intake", "intervention"):
        await rig.run(service)
    await rig.client("app").submit("delivery", {"order_id": ORDER, "address": OLD}, task_id=ORDER)
    return rig.client()


async def waits_at(client, step):
    async def view_there():
        view = await client.get(ORDER)
        return (view.status, view.step) == ("waiting", step) and view

    return await until(view_there)


async def move_on(client, step):
    """Waits until the task is at `step`, and then approves its request or skips its sleep."""
    view = await waits_at(client, step)
    assert await (client.approve(ORDER) if view.requests else client.override(ORDER))


@pytest.mark.parametrize(
    ("stage", "undone"),
    [
        ("queued", []),
        ("pack", []),
        ("update_shipping", []),
        ("await_courier", [("label", OLD), ("void", OLD)]),
    ],
)
async def test_the_parcel_goes_to_the_new_address(rig, client, stage, undone):
    steps, sender = ["pack", "update_shipping", "await_courier"], await rig.amqp()
    if stage != "queued":
        await rig.run("worker")
        for step in steps[: steps.index(stage)]:
            await move_on(client, step)
        await waits_at(client, stage)

    assert await sender.ask("interventions", CHANGE, message_id="m1") == {"applied": True}

    if stage == "queued":
        await rig.run("worker")
    if stage in ("queued", "pack"):
        await move_on(client, "pack")
    (request,) = (await waits_at(client, "update_shipping")).requests
    told = [f'amqp:anonymous changed address from "{OLD}" to "{NEW}".', f"Ship {ORDER} to {NEW}?"]
    assert (request.arguments["address"], request.text.splitlines()[-2:]) == (NEW, told)
    assert await sender.ask("interventions", CHANGE, message_id="m1") == {"applied": True}
    assert (await client.get(ORDER)).requests == [request]
    for step in steps[1:]:
        await move_on(client, step)
    assert (await rig.at_rest(ORDER)).output == {"order_id": ORDER, "address": NEW}
    assert carrier.history(ORDER) == [*undone, ("label", NEW), ("hand_over", NEW)]


async def test_it_is_too_late_once_the_courier_has_the_parcel(rig, client):
    await rig.run("worker")
    for step in ("pack", "update_shipping", "await_courier"):
        await move_on(client, step)
    await rig.at_rest(ORDER)
    assert (await (await rig.amqp()).ask("interventions", CHANGE))["reason"] == "finished"
    assert carrier.history(ORDER) == [("label", OLD), ("hand_over", OLD)]
