"""Tests that running services reload the configuration file, and ignore an invalid change."""

import pytest

from handrail.engine import config_reload
from support.rig import ACME, KEYS
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")


@pytest.fixture(autouse=True)
def look_often(monkeypatch):
    monkeypatch.setattr(config_reload, "POLL_INTERVAL_SECONDS", 0.05)


@pytest.fixture
def all_three_say(caplog):
    caplog.set_level("INFO", config_reload.log.name)

    async def wait(event):
        await until(lambda: sum(getattr(r, "event", "") == event for r in caplog.records) == 3)
        said = caplog.text
        caplog.clear()
        return said

    return wait


async def works(rig, key):
    return (await rig.request("GET", "/v1/tasks", key)).is_success


async def test_keys_rotate(rig, all_three_say):
    def holding(*ages):
        operators = {"alice": {"api_key": [f"alice-{age}" for age in ages]}}
        return {"acme": {"api_keys": list(ages), "operators": operators}}

    await rig.start(tenants=holding("old"))
    for ages in (["old", "new"], ["new"]):
        rig.configure(tenants=holding(*ages))
        await all_three_say("config_reloaded")
        for prefix in ("", "alice-"):
            assert [age for age in ("old", "new") if await works(rig, prefix + age)] == ages


async def test_a_new_tenant_uses_a_new_tool(rig, world, all_three_say):
    world.script(calls("pay"), says("Done."))
    await rig.start()
    rig.configure(rig.tool("pay"), tenants={"acme": ACME, "new": {"api_keys": ["new"]}})
    await all_three_say("config_reloaded")
    view = await rig.client("new").submit("agent", "Go.", wait=30)
    assert (view.status, world.called) == ("succeeded", ["pay"])


@pytest.mark.parametrize("limit", [{"quotas": {"work": {"concurrency": 1}}}, {"max_running": 1}])
async def test_lifting_a_limit_frees_the_tasks_behind_it(rig, world, limit):
    world.script(calls("work"), says("Done."))
    release = world.hold("work")
    await rig.start(rig.tool("work"), tenants={"acme": ACME | limit})
    await rig.enqueue(range(4))
    await until(lambda: len(world.requests) == 1)
    rig.configure(rig.tool("work"))
    await until(lambda: len(world.requests) == 4)
    release.set()
    await rig.all_succeed(4)


async def test_a_bad_change_is_refused_and_a_later_good_one_is_applied(rig, all_three_say):
    await rig.start()
    good = rig.config.read_text()
    for text, complaint in [
        ("tenants: [", "line"),
        ("", "it is empty"),
        (good.replace('"api_keys"', '"quotas": {"gone": "1/hour"}, "api_keys"'), "gone"),
        (good.replace('"api_keys"', '"weight": "inf", "api_keys"'), "weight"),
        ("a: &a [*a]", "the old configuration stays"),
    ]:
        rig.config.write_text(text)
        assert complaint in await all_three_say("config_refused")
        assert (await rig.client("app").submit("agent", "Go.", wait=30)).status == "succeeded"

    rig.configure(tenants={"acme": {"api_keys": ["new"]}})
    await all_three_say("config_reloaded")
    assert (await works(rig, "app"), await works(rig, "new")) == (False, True)


async def test_a_read_that_is_made_critical_does_not_run_again_unapproved(rig, world):
    world.script(calls("send"), says("Done."))
    release = world.hold("send")
    await rig.start(rig.tool("send", "read"))
    await rig.enqueue("t")
    await until(lambda: world.requests)
    await rig.workers[0].stop()
    release.set()
    await rig.reconfigure(rig.tool("send", "critical"))
    await rig.run("worker")

    assert (await rig.at_rest()).requests[0].kind == "unknown_outcome"
    assert await rig.client().confirm("t", "retry")
    assert ([r.kind for r in (await rig.at_rest()).requests], world.called) == (
        ["approval"],
        ["send"],
    )
    assert await rig.client().approve("t")
    await rig.reaches("succeeded")
    assert [bool(request.key) for request in world.requests] == [False, True]


async def test_an_event_stream_ends_when_its_key_is_removed(rig):
    await rig.start(workers=0)
    await rig.enqueue("t")
    headers = {"Authorization": f"Bearer {KEYS['app']}", "Accept": "text/event-stream"}
    url = f"{rig.urls['intake']}/v1/tasks/t/events"
    async with rig.http.stream("GET", url, headers=headers) as stream:
        frames = stream.aiter_text()
        assert "task_accepted" in await anext(frames)
        await rig.reconfigure(tenants={"acme": ACME | {"api_keys": []}})
        await rig.run("worker")
        assert "model_replied" not in "".join([frame async for frame in frames])
