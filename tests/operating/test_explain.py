"""Tests that `explain` says why a task is not making progress."""

from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from support.rig import ACME
from support.waiting import until
from support.world import calls, says


async def because(rig, *causes, task_id="t"):
    """Waits until `explain` gives exactly these causes, and returns the first reason."""

    async def explained():
        reasons = (await rig.client().explain(task_id)).reasons
        return [reason.cause for reason in reasons] == list(causes) and reasons[0]

    return await until(explained)


@pytest.mark.parametrize(
    ("limits", "options", "causes", "words"),
    [
        ({"max_running": 1}, {}, ["queued", "max_running"], "behind 0"),
        ({}, {"conversation_id": "c"}, ["lane"], "behind a,"),
        ({"quotas": {"look": {"concurrency": 1}}}, {}, ["quota"], "concurrency quota of look"),
        ({"quotas": {"look": "1/hour"}}, {}, ["quota"], "rate quota of look"),
        ({"budgets": [{"per": "1w", "tokens": 1}]}, {}, ["budget"], "is spent"),
    ],
)
async def test_a_task_behind_another_task_is_explained(rig, world, limits, options, causes, words):
    world.script(calls("look"), says("Done."))
    release = world.hold("look")
    await rig.start(rig.tool("look", "read", timeout="1m"), tenants={"acme": ACME | limits})
    await rig.enqueue("a", **options)
    await until(lambda: world.called)
    await rig.enqueue("t", **options)
    assert words in (await because(rig, *causes)).detail
    running = await because(rig, "running", task_id="a")
    assert running.since <= datetime.now(UTC) < running.until
    release.set()


@pytest.mark.parametrize(
    ("settings", "reply", "cause", "words"),
    [
        ({"level": "critical", "approval": {"approvers": ["bob"]}}, {}, "person", "waits for bob"),
        ({"level": "write", "approval": {"required": 2}}, {}, "person", "2 of the operators"),
        ({}, {"headers": {"Retry-After": "30"}}, "back_off", "a retry of look"),
        ({"breaker": {"last": 1, "pause": "1m"}}, {}, "breaker", "breaker of look"),
    ],
)
async def test_a_task_that_waits_for_a_tool_is_explained(rig, world, settings, reply, cause, words):
    world.script(calls("look"))
    world.tools["look"] = lambda _: web.Response(status=503, **reply)
    await rig.start(rig.tool("look", **{"level": "read"} | settings))
    await rig.enqueue("t")
    reason = await because(rig, cause)
    assert (words in reason.detail, reason.until > datetime.now(UTC)) == (True, True)


async def test_each_wait_from_no_worker_to_finished_is_explained(rig, world):
    world.script(calls("look"), says("Done."))
    await rig.start(rig.tool("look", "read"), workers=0)
    await rig.enqueue("t")
    await rig.enqueue(["later"], start_at=datetime.now(UTC) + timedelta(days=1))
    await because(rig, "queued", "no_worker")

    await rig.client().pause("agent", comment="bad prompt")
    await rig.reconfigure()
    await rig.run("worker")
    paused = await because(rig, "paused")
    assert (paused.detail, paused.remedy) == (
        "alice has paused agent: bad prompt",
        "handrail resume agent",
    )
    await rig.client().resume("agent")
    assert "tool look" in (await because(rig, "missing_code")).detail
    await because(rig, "timer", task_id="later")
    assert await rig.client().abort("t")
    assert (await because(rig, "finished")).remedy == "handrail retry t"


async def test_a_suspect_and_a_newer_format_are_explained(rig):
    await rig.start(workers=0)
    await rig.enqueue("tn")
    await rig.stored.set_fields("t", lapses=2)
    await rig.stored.expire_lease()
    assert "lost 2 workers" in (await because(rig, "suspect", "no_worker")).detail
    await rig.stored.append_newer_format("n")
    await because(rig, "newer_format", task_id="n")
    await rig.enqueue("o")
    await rig.stored.set_fields("o", unread=1)
    assert (
        "earlier release" in (await because(rig, "newer_format", "no_worker", task_id="o")).detail
    )
