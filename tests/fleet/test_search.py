"""Tests how tasks are listed and filtered."""

from datetime import timedelta

import pytest

from handrail import HandrailError
from support.world import calls, says

ODD = 'a=b "c" \\ %s *{北京}'


async def submit(rig, task_id, agent="agent", who="app", **labels):
    body = {"task_id": task_id, "agent": agent, "input": task_id, "labels": labels}
    return (await rig.request("POST", "/v1/tasks?wait=30", who, json=body)).json()


async def found(rig, **conditions):
    ids, cursor = [], ""
    while cursor is not None:
        page = await rig.client("app").tasks(cursor=cursor, **conditions)
        ids += [task.task_id for task in page.tasks]
        cursor = page.next
    return ids


async def test_tasks_are_found_by_agent_label_status_and_time(rig):
    agents = {name: {"instructions": "Help."} for name in ("agent", "other")}
    tenants = {"acme": {"api_keys": ["app-key-0123456789"]}, "rival": {"api_keys": ["rival-key"]}}
    await rig.start(agents=agents, tenants=tenants)
    await submit(rig, "a", shop=ODD, tier=1)
    await submit(rig, "b", "other", shop=ODD)
    await submit(rig, "theirs", who="rival-key", shop=ODD)
    await submit(rig, "c", shop="x", tier=1)
    middle = (await rig.client("app").get("b")).created_at

    assert await found(rig, agent="agent", limit=1) == ["c", "a"]
    assert await found(rig, labels={"shop": ODD}) == ["b", "a"]
    assert await found(rig, labels={"shop": ODD, "tier": "1"}, status="succeeded") == ["a"]
    assert await found(rig, agent="other", status="failed") == []
    assert await found(rig, since=middle, limit=1) == ["c", "b"]
    assert await found(rig, until=middle) == ["a"]
    assert await found(rig, since=middle + timedelta(hours=1)) == []
    assert await found(rig, until=middle - timedelta(hours=1)) == []


async def test_a_search_goes_on_past_a_thousand_tasks_that_do_not_match(rig):
    rig.configure()
    await rig.run("intake")
    for number in range(1100):
        await rig.redis.zadd(rig.key("index:acme:label=x=1"), {f"acme:x{number}": 10 + number})
        await rig.redis.zadd(rig.key("index:acme:label=y=1"), {f"acme:y{number}": 10 + number})
        await rig.redis.zadd(
            rig.key("index:acme"), {f"acme:{k}{number}": 10 + number for k in "xy"}
        )
    body = {"task_id": "both", "agent": "agent", "input": "Go.", "labels": {"x": 1, "y": 1}}
    await rig.request("POST", "/v1/tasks", json=body)

    assert await found(rig, labels={"x": "1", "y": "1"}) == ["both"]


async def test_only_tasks_with_an_open_request_need_a_person(rig, world):
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay", "critical"))
    for task_id in "abc":
        await submit(rig, task_id)
    await rig.client().approve("a")
    await rig.client().abort("c")

    assert await found(rig, needs_person=True) == ["b"]


@pytest.mark.parametrize(
    ("query", "field"),
    [("label=shop", "label"), ("since=2027-01-02T10:00:00", "since"), ("status=lost", "status")],
)
async def test_an_invalid_filter_is_refused_by_name(rig, query, field):
    rig.configure()
    await rig.run("intake")
    answer = await rig.request("GET", f"/v1/tasks?{query}")
    assert (answer.status_code, answer.json()["detail"].split(":")[0]) == (422, field)


async def test_a_misspelt_agent_is_distinguished_from_one_with_no_tasks(rig):
    await rig.start(workers=0)
    assert await found(rig, agent="agent") == []
    with pytest.raises(HandrailError, match="did you mean 'agent'"):
        await found(rig, agent="agnet")
