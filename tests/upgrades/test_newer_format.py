"""Checks that, during a rolling upgrade, this release leaves a later release's data unchanged."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from handrail.engine.outgoing import webhook_queue
from handrail.intervention import retention
from support.rig import ACME, KEYS
from support.waiting import until
from support.world import calls, says
from upgrades.snapshots import now

# Each pair is an (old, new) replacement that makes a journal entry look like a later release's.
NEWER = {
    "format": (b'"format":1', b'"format":2'),
    "event": (b'"events":[', b'"events":[{"type":"vetoed"},'),
    "event-field": (b'"tenant":', b'"needs_two_keys":true,"tenant":'),
    "entry-field": (b'"commit":', b'"sealed":true,"commit":'),
}
NEWER_ENTRY = '{"format":2,"commit":"c","events":[]}'
WAIT_REASON = "a worker of a later release"


async def rewrite(rig, task_id, old, new):
    """Replaces bytes in the first entry of a task's journal."""
    entry, *_ = await rig.stored.entries(task_id)
    assert old in entry
    await rig.stored.replace_first_entry(entry.replace(old, new, 1), task_id)


async def stored(rig, task_id):
    """Returns a task's journal, and its stored view and count of expired leases (`lapses`)."""
    journal = await rig.stored.entries(task_id)
    return journal, await rig.redis.hmget(rig.key(f"task:acme:{task_id}"), "view", "lapses")


async def parked_until(rig, task_id, after=0):
    """Waits until the task is parked with a timer later than `after`, and returns that time."""

    async def due():
        pipeline = rig.redis.pipeline().hget(rig.key(f"task:acme:{task_id}"), "status")
        status, score = await pipeline.zscore(rig.key("due"), f"acme:{task_id}").execute()
        return status == b"waiting" and (score or 0) > after and score

    return await until(due)


async def until_it_waits_for_a_later_release(rig, task_id):
    async def view_names_the_release():
        view = await rig.client().get(task_id)
        return view.waiting_for and view.waiting_for.reason == WAIT_REASON

    await until(view_names_the_release, timeout=10)


async def test_a_worker_parks_a_newer_task_unchanged_and_counts_no_lost_lease(
    rig, world, no_leftovers
):
    world.script(calls("pay"), says("Paid."))
    rig.configure(rig.tool("pay"), agents={n: {"tools": ["pay"]} for n in ("agent", "other")})
    await rig.run("intake")
    await rig.enqueue(["flow-field"], agent="other")
    (flow_key,) = await rig.stored.keys("flow:*")
    flow = await rig.redis.get(flow_key)
    await rig.redis.set(flow_key, flow.replace(b'"name":"pay"', b'"name":"pay","two_keys":true'))
    await rig.enqueue(NEWER)
    for name, change in NEWER.items():
        await rewrite(rig, name, *change)
    before = {name: await stored(rig, name) for name in (*NEWER, "flow-field")}

    await rig.run("worker")
    assert (await rig.submit(task_id="ordinary")).status == "succeeded"
    first = {name: await parked_until(rig, name) for name in before}
    for name in before:
        assert await parked_until(rig, name, after=first[name]) - first[name] >= 1000
        await until_it_waits_for_a_later_release(rig, name)
        assert await stored(rig, name) == before[name]
    assert [request.task_id for request in world.requests] == ["ordinary"]

    # Undoing the changes has the same effect as starting a worker of the later release.
    await rig.redis.set(flow_key, flow)
    for name, (old, new) in NEWER.items():
        await rewrite(rig, name, new, old)
    await rig.all_succeed(len(before) + 1)
    assert len(world.requests) == len(before) + 1


async def test_a_newer_task_whose_timer_has_fired_says_that_it_waits_for_a_later_release(
    rig, world
):
    await rig.start()
    await rig.enqueue(["t"], start_at=datetime.now(UTC) + timedelta(days=1))
    await rig.parked(1)
    await rewrite(rig, "t", *NEWER["format"])
    await rig.redis.zadd(rig.key("due"), {"acme:t": await now(rig)})
    await until_it_waits_for_a_later_release(rig, "t")


async def test_a_worker_that_meets_a_newer_entry_mid_step_parks_the_task_unchanged(rig, world):
    rig.lease, release = "1h", world.hold("look")
    world.script(calls("look"), calls("pay"), says("Paid."))
    await rig.start(rig.tool("look", "read") | rig.tool("pay"))
    await rig.enqueue(["t"])
    await until(lambda: world.requests)
    await rig.stored.append(NEWER_ENTRY)
    before = await stored(rig, "t")
    release.set()
    await until_it_waits_for_a_later_release(rig, "t")
    assert (await stored(rig, "t"), world.called) == (before, ["look"])


async def test_a_conversation_waits_for_a_worker_that_can_read_its_earlier_tasks(rig, world):
    await rig.start()
    await rig.submit("One.", task_id="first", conversation_id="c")
    await rewrite(rig, "first", *NEWER["event-field"])
    await rig.enqueue(["second"], conversation_id="c")
    await until_it_waits_for_a_later_release(rig, "second")
    assert (len(world.prompts), (await stored(rig, "second"))[1][1]) == (1, None)


async def test_the_services_answer_newer_format_and_store_no_verdict(rig, world):
    world.script(calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay", "critical"))
    amqp, approval = await rig.amqp(), {"intervention_type": "confirm", "decision": "approve"}
    alice = {"Authorization": f"Bearer {KEYS['alice']}"}
    for name, change in NEWER.items():
        await rig.submit(task_id=name)
        await rewrite(rig, name, *change)
        before, path = await stored(rig, name), f"/v1/tasks/{name}"
        url = f"{rig.urls['intervention']}{path}/interventions"
        replies = [
            await rig.request("GET", f"{path}/events"),
            await rig.request("GET", f"{path}/events", headers={"Accept": "text/event-stream"}),
            await rig.request("GET", f"{path}/prompts", "alice"),
            await rig.request("POST", f"{path}/answers", json={"answer": "yes"}),
            await rig.http.post(url, json=approval, headers=alice),
            await rig.http.post(url, json={"intervention_type": "abort"}, headers=alice),
        ]
        assert [(r.status_code, "newer_format" in r.text) for r in replies] == [(503, True)] * 6
        verdict = await amqp.ask(
            "interventions", approval | {"task_id": name, "approver_id": "bob"}
        )
        assert verdict["reason"] == "newer_format"
        assert json.loads((await amqp.rejected()).body)["task_id"] == name
        assert (await rig.submit(task_id=name)).status == "waiting"
        assert (await rig.client().explain(name)).reasons[0].cause == "newer_format"
        assert await stored(rig, name) == before

        await rewrite(rig, name, *reversed(change))
        assert (await rig.http.post(url, json=approval, headers=alice)).json() == {"applied": True}
    await rig.all_succeed(len(NEWER))


@pytest.mark.parametrize("change", [(b'"step":', b'"mood":1,"step":'), (b'"approval"', b'"vote"')])
async def test_a_newer_view_does_not_hide_other_tasks(rig, world, change):
    world.script(calls("pay"))
    await rig.start(rig.tool("pay", "critical"))
    for name in ("newer", "ordinary"):
        await rig.submit(task_id=name)
    key = rig.key("task:acme:newer")
    await rig.redis.hset(key, "view", (await rig.redis.hget(key, "view")).replace(*change))
    assert "ordinary" in [view.task_id for view in await rig.tasks()]
    reply = await rig.request("GET", "/v1/tasks/newer")
    assert reply.status_code == 200 or reply.json()["reason"] == "newer_format"


async def test_a_result_webhook_is_kept_for_a_later_release(rig, world):
    hook = f"{world.url}/tools/hook"
    tenant = ACME | {"webhooks": {"secret": "whsec_" + "A" * 32, "allow": [hook]}}
    rig.configure(tenants={"acme": tenant})
    await rig.run("intake")
    await rig.run("worker")
    await rig.submit(webhook=hook)
    await rewrite(rig, "t", *NEWER["format"])
    queue = webhook_queue("acme", hook)
    deliveries, delivery = rig.key(f"errands:{queue}"), rig.key(f"errand:{queue}:acme:t")
    due = await rig.redis.zscore(deliveries, "acme:t")
    await rig.run("intervention")

    async def is_postponed():
        held = await rig.redis.hexists(delivery, "holder")
        return not held and await rig.redis.zscore(deliveries, "acme:t") >= due + 1000

    await until(is_postponed)
    assert await rig.redis.hget(delivery, "failures") is None
    await rewrite(rig, "t", *reversed(NEWER["format"]))
    await until(lambda: world.requests_to("hook"))


async def test_retention_keeps_newer_tasks_and_erases_the_others(rig):
    await rig.start()
    for name in (*NEWER, "ordinary"):
        await rig.submit(task_id=name)
    for name, change in NEWER.items():
        await rewrite(rig, name, *change)
    before = {name: await stored(rig, name) for name in NEWER}
    await until(rig.outbox_is_empty)
    await rig.redis.zadd(rig.key("finished"), {f"acme:{n}": 1 for n in (*NEWER, "ordinary")})

    async def nothing_is_due():
        return not await retention.sweep(rig.apps[0]) and len(await rig.tasks()) == len(NEWER)

    await until(nothing_is_due)
    assert {name: await stored(rig, name) for name in NEWER} == before
