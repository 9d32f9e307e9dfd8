"""Checks that this release can read and finish the tasks that earlier releases stored."""

import json
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest
from aiohttp import web

from handrail.api.responses import STATUSES
from handrail.core.model.events import RequestKind
from handrail.engine.context import AppContext, ServiceSettings
from handrail.engine.task_handle import TaskHandle
from support.waiting import until
from upgrades import shop, snapshots
from upgrades.shop import SAMPLES

FILES = sorted(Path(__file__).with_name("samples").glob("*.json"))
TWO_HOURS = 7_200_000  # By then every timer and lease has expired, except the 30-day approvals.
DECISIONS = {"approval": "approve", "unknown_outcome": "happened", "failure": "retry"}


@pytest.fixture(params=FILES, ids=lambda file: file.stem)
def snapshot(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def test_there_is_a_sample_of_every_status_and_request():
    stored = {name for file in FILES for name in json.loads(file.read_bytes())["tasks"]}
    assert stored == SAMPLES.keys()
    assert {sample.status for sample in SAMPLES.values()} == set(STATUSES)
    assert {sample.waits_for for sample in SAMPLES.values()} >= set(get_args(RequestKind))


async def test_each_sample_is_read_in_the_state_it_was_stored_in(rig, snapshot):
    shop.configure(rig)
    await snapshots.load(rig, snapshot, age=0)
    app = AppContext(
        rig.project,
        ServiceSettings(rig.servers.amqp_url, rig.servers.redis_url, rig.namespace, 10_000),
    )
    try:
        await app.store.open()
        for name in snapshot["tasks"]:
            view = await app.store.views.get(f"acme:{name}")
            task = await TaskHandle.read(app, f"acme:{name}")
            assert shop.matches(SAMPLES[name], view), view
            assert bool(task.state.finished) == view.final
    finally:
        await app.store.close()


async def test_each_sample_finishes_and_repeats_no_write(rig, world, snapshot, no_leftovers):
    def model(body):
        _, action, _ = shop.next_action(body)
        return web.Response(status=400) if action == "refuse" else shop.reply(action)

    world.model = model
    shop.configure(rig)
    await rig.run("intake")
    results = await (await rig.amqp()).subscribe("acme.agent.aborted")
    await snapshots.load(rig, snapshot, age=TWO_HOURS)
    await rig.run("intervention")
    await rig.run("worker")
    bob = rig.client("bob")
    await bob.resume("paused")

    async def all_have_ended():
        views = await rig.tasks()
        for view in (v for v in views if v.requests and v.task_id != "expiring"):
            request = view.requests[0]
            decision = DECISIONS.get(request.kind, "answer")
            result = "That one." if decision == "answer" else None
            assert await bob.confirm(
                view.task_id, decision, result=result, request_id=request.request_id
            )
        return all(view.final for view in views) and views

    views = await until(all_have_ended, timeout=60)
    samples = {name: SAMPLES[name] for name in snapshot["tasks"]}
    assert {v.task_id: v.status for v in views} == {
        name: s.final_status for name, s in samples.items()
    }
    sent = [(r.task_id, r.tool, r.key) for r in world.requests if r.key]
    expected = [
        (name, tool) for name, sample in samples.items() for tool in sample.remaining_writes.split()
    ]
    assert Counter(write[:2] for write in sent) == Counter(expected)
    repeated = set(sent) & set(map(tuple, snapshot["effects"]))
    assert [tool for _, tool, _ in repeated] == [shop.IDEMPOTENT]

    await until(lambda: world.requests_to("hook"))

    async def the_outbox_message_is_published():
        message = await results.get(no_ack=True, fail=False)
        return message and json.loads(message.body)["task_id"] == "letter"

    await until(the_outbox_message_is_published)
